"""Rules about how a task reaches DRAM: its switches, slots and strides."""

from collections.abc import Iterator

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.flow.trace import Access
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.evidence import (
    port_phrase,
    state_tensors,
    uncertain_row_bytes,
)
from tdtools.programs.operations.lanes import active_lanes
from tdtools.programs.operations.ports import (
    DMA_ROUTES,
    DRAM_LINE_BYTES,
    ELEMENT_BYTES,
    PORTS,
    ROUTE_FIELDS,
    Footprint,
    Operand,
    StridedAxis,
    dma_field,
    l2_field,
    routes_of,
)
from tdtools.programs.program import Program, Task, descriptor_of

_MASTER, _SRC2_SWITCH = "kernel_dma.master_enable", "common.src2_dma_enable"
_L2_FORMAT = "l2.src1_dma_format"
_L2_STRIDES: dict[str, str] = {port: l2_field(port, "channel_stride") for port in PORTS[:2]}
_SWITCHES = (
    *(dma_field(port, name) for port in PORTS for name in ("enable", "interleave", "format")),
    *(l2_field(port, "interleave") for port in PORTS),
    "kernel_dma.coeff_enable",
    "l2.index_type",
    "common.in_format",
    "common.in2_format",
    _L2_FORMAT,
    _SRC2_SWITCH,
    _MASTER,
)
_RESULT_PLACES = ("l2", "scratch", "output")
_SOURCE_PLACES = ("l2", "scratch", "input", "weights")
_CONTENTS = {
    "input": "an input",
    "output": "an output that no earlier task wrote",
    "weights": "the weights",
    "tasks": "the tasks",
}


@rule("dma-mismatch", severity="error", default=False)
def dma_mismatch(task: Task) -> Iterator[Problem]:
    """A DMA engine's settings disagree with what the task expects of it.

    What goes wrong: A task whose data should come or go by DMA would wait for an engine that is
    switched off, or that has no format. An engine that is on for no port would move data that
    nobody asked for. Unequal interleaves would scramble the channels, which is a warning.

    On an engine: allbilly/ane reports that an M1 hung with src1_enable off, with dst_enable on for
    a result in L2, and with a format word of 0 for either.

    Evidence: In every real task seen, dst_enable is set exactly when the result goes by DMA,
    src1_enable exactly when either source comes by DMA, and on h13 src2_dma_enable only if the
    second does. Active lanes imply master_enable. A DMA port's format word is not 0, and its
    interleave is that of its L2 buffer. l2.src1_dma_format has the width of the elements that come.

    Example: l2.result_type is dma, and tile_dma_dst.dst_enable is 0.

    Fix: Set the field that the finding names, or change the port's type in the l2 block.
    """
    yield from _mismatches(descriptor_of(task))


@depends_on([*ROUTE_FIELDS, *_SWITCHES])
def _mismatches(task: Descriptor) -> list[Problem]:
    ports = [port for port, route in routes_of(task).items() if route in DMA_ROUTES]
    src1, src2, dst = (dma_field(port, "enable") for port in PORTS)
    # Later generations give src2 a switch of its own, and no real task shows it alone at work.
    needs_src1 = "src1" in ports or ("src2" in ports and not task.get(src2))
    may_use_src1 = any(task.label(name) in DMA_ROUTES for name in ("l2.src2_type", "l2.index_type"))
    problems = []
    for name, is_needed, is_allowed, reason in (
        (src1, needs_src1, may_use_src1, "source comes by DMA"),
        (dst, "dst" in ports, False, "result goes by DMA"),
        (_SRC2_SWITCH, False, "src2" in ports, "second source comes by DMA"),
        (_MASTER, bool(active_lanes(task)), True, "lane is active"),
    ):
        value = task.get(name) or 0
        if (
            task.layout.schema.find(name)
            and is_needed != bool(value)
            and (is_needed or not is_allowed)
        ):
            state = f"{'a' if is_needed else 'no'} {reason}, but {name} is {value}"
            problems.append(Problem(f"{state}. Set it to {int(is_needed)}.", data={"field": name}))
    size = ELEMENT_BYTES.get(task.label("common.in_format") or "", 0)
    width = f"bits{8 * size}"
    is_converted = task.get(dma_field("src1", "mem_format")) == 3  # to or from fp32
    if "src1" in ports and size and not is_converted and task.label(_L2_FORMAT) != width:
        message = (
            f"src1 brings {8 * size} bits, but {task.describe(_L2_FORMAT)}. Set it to {width}."
        )
        problems.append(Problem(message, data={"field": _L2_FORMAT}))
    for port in ports:
        # On h13 src2 has no interleave of its own, which might leave nothing set for 8 bits.
        may_be_empty = port == "src2" and task.label("common.in2_format") != "fp16"
        if task.get(name := dma_field(port, "format")) == 0 and not may_be_empty:
            message = f"{port} uses DMA, but {name} is 0. Give it a format and an interleave."
            problems.append(Problem(message, data={"field": name}))
        outer, inner = dma_field(port, "interleave"), l2_field(port, "interleave")
        in_dram, in_l2 = task.get(outer), task.get(inner)
        if in_dram and in_l2 and in_dram != in_l2:
            message = f"{outer} is {in_dram}, but {inner} is {in_l2}. Make them equal."
            problems.append(Problem(message, "warning", {"field": outer}))
    return problems


@rule("bad-slot", severity="error", scope="program", default=False)
def bad_slot(program: Program) -> Iterator[Problem]:
    """A port or the lanes use DMA with no slot, an empty slot, or a buffer of the wrong kind.

    What goes wrong: The engine would use an address that nothing has set, overwrite an input or
    the weights, or read an output that is not there yet. A bare stream has no slot table, so only
    a missing slot is found in one. A task may read an output that an earlier task wrote.

    Evidence: Each DMA port of every real task seen has a slot. Where there is a slot table,
    results go to an output or scratch memory, and sources are inputs, scratch memory or weights.

    Example: header.dst_slot is 1, so the result would overwrite the weights.

    Fix: `tdtools tasks --flow` shows what each slot is. Through h13, set header.src1_slot,
    src2_slot, dst_slot or kernel0_slot, and its _enable. From h14, the slot is in the packet that
    writes the port's base.
    """
    state = state_tensors(program)
    for task in program.tasks:
        for access in (*task.sources, task.result):
            if fault := slot_fault(task, access, state):
                yield Problem(
                    f"{port_phrase(access)} {fault}. {_slot_advice(task, access)}.",
                    data={"port": access.port, "slot": access.slot},
                    task=task.index,
                )


def slot_fault(task: Task, access: Access, state: set[str]) -> str | None:
    """Return what is wrong with a port's slot. Other rules leave the consequences unreported."""
    if access.place in _usual_places(access) or access.name in state:
        return None
    if access.slot is None:
        return "by DMA, but no slot is named"
    if task.slots and access.slot not in task.slots:
        return f"slot {access.slot}, which holds no buffer"
    buffer = task.slots.get(access.slot)
    if buffer is None or access.producers != ():
        return None
    # The weights may lie right behind the tasks, within reach of their slot.
    beyond = buffer.offset + (access.offset or 0) >= buffer.section.size
    if buffer.place == "tasks" and access.port != "dst" and beyond:
        return None
    return f"slot {access.slot}, which is {_CONTENTS[buffer.place]}"


def _usual_places(access: Access) -> tuple[str, ...]:
    return _RESULT_PLACES if access.port == "dst" else _SOURCE_PLACES


def _slot_advice(task: Task, access: Access) -> str:
    """Return the field to correct, with the slots that it could name."""
    port = access.port
    if port == "table":
        field = "kernel_dma.lut_base.slot"
    elif "header.src1_slot" in task:
        field = f"header.{'kernel0' if port == 'weights' else port}_slot"
        field += " and its _enable" if access.slot is None else ""
    else:
        field = "kernel_dma.kernel_base.slot" if port == "weights" else dma_field(port, "base.slot")
    choices = {
        place: [slot for slot, buffer in task.slots.items() if buffer and buffer.place == place]
        for place in _usual_places(access)
    }
    hints = [
        f"{place} {wording.ranges(sorted(slots))}" for place, slots in choices.items() if slots
    ]
    return f"Correct {field}" + (f" (slots: {'; '.join(hints)})" if hints else "")


@rule("aliased-strides", severity="warning", default=False)
def aliased_strides(task: Task) -> Iterator[Problem]:
    """A stride is so short that different elements of a tensor share bytes.

    What goes wrong: A result would overwrite parts of itself, and a source would be read with
    the wrong layout. Groups that all read one source are allowed. A source that comes by DMA
    passes through L2, and it is an error if its channels have too little room there.

    On an engine: allbilly/ane reports that an M1 hung on an l2.src1_channel_stride of 0 or 16 with
    rows of 154 bytes.

    Evidence: In every real task seen, with the axes in DRAM sorted by stride, each steps past the
    extent of those below it. A DMA source's channel stride in L2 is at least its row's bytes or
    its share of a line of 64, whichever is less.

    Example: Rows of 77 fp16 values take 154 bytes, but tile_dma_dst.dst_row_stride is 128.

    Fix: Raise the stride to at least the extent that the finding gives, in steps of 64 bytes.
    """
    for source in task.op.sources:
        stride = task.get(_L2_STRIDES[source.port]) if source.is_in_dram else None
        if stride is not None and stride < DRAM_LINE_BYTES and source.footprint:
            yield from _cramped_source(source, stride)
    for access in (*task.sources, task.result):
        if access.slot is None or not access.footprint or not _aliased_axis(access.footprint):
            continue
        if found := _aliased_axis(access.footprint, uncertain_row_bytes(task, access)):
            axis, extent = found
            if (axis.name, axis.stride) != ("group", 0) or access.port == "dst":
                field = dma_field(access.port, f"{axis.name}_stride")
                yield Problem(
                    f"{field} is {axis.stride:#x}, but each {axis.name} spans {extent:#x} bytes,"
                    " so they overlap. Raise the stride.",
                    data={"field": field, "stride": axis.stride, "extent": extent},
                )


def _cramped_source(port: Operand, stride: int) -> Iterator[Problem]:
    # It is not known on which side of L2 a source is transposed.
    channels, _, _, width = (size or 0 for size in port.shape)
    width = min(width, channels) if port.is_transposed else width
    needed = min(width * ELEMENT_BYTES[port.element_type or ""], DRAM_LINE_BYTES // port.interleave)
    if stride < needed:
        field = _L2_STRIDES[port.port]
        yield Problem(
            f"{field} is {stride:#x}, but {port.port} comes by DMA and needs at least {needed:#x}"
            " there. Raise the stride.",
            "error",
            {"field": field, "stride": stride, "extent": needed},
        )


def _aliased_axis(footprint: Footprint, uncertain_bytes: int = 0) -> tuple[StridedAxis, int] | None:
    """Return the first axis that steps less far than the extent below it, with that extent."""
    extent = footprint.row_bytes - uncertain_bytes
    for axis in footprint.axes:
        if axis.stride < extent:
            return axis, extent
        extent += (axis.length - 1) * axis.stride
    return None
