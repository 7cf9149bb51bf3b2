"""What the tasks do with each slot. That gives the slots of an .anec their roles."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from tdtools.programs.containers.anec.header import SCRATCH_SLOTS, SLOT_COUNT, Anec
from tdtools.programs.containers.contents import (
    FIRST_TENSOR_SLOT,
    SECTION_NAMES,
    TASK_SLOT,
    UNNAMED_STREAM,
    WEIGHT_SLOT,
    Buffer,
    BufferPlace,
    Contents,
    Section,
    Tensor,
)
from tdtools.programs.operations.lanes import lane_span
from tdtools.programs.operations.operation import Operation, Weights
from tdtools.programs.operations.ports import ELEMENT_BYTES, Footprint, Operand

_USUAL_TYPE = "fp16"


@dataclass
class SlotUse:
    """What the tasks do with a slot. `reads` are those before any task wrote it.

    Each operand is there once, with an operation that has it. `end` is where the last byte ends.
    """

    reads: dict[Operand | Weights, Operation] = field(default_factory=dict)
    writes: dict[Operand | Weights, Operation] = field(default_factory=dict)
    element_type: str | None = None
    end: int = 0

    @property
    def is_written(self) -> bool:
        return bool(self.writes)


def slot_uses(ops: Iterable[Operation]) -> dict[int, SlotUse]:
    """Return what some tasks do with each slot that they name."""
    uses = defaultdict[int, SlotUse](SlotUse)
    for op in ops:
        for each in (op.table, op.weights, *op.operands):
            if each is None or each.slot is None:
                continue
            use = uses[each.slot]
            if isinstance(each, Weights):
                kind, size = op.kernel and op.kernel.element_type, lane_span(each.extents)[1]
            else:
                kind, size = each.element_type, each.footprint.size if each.footprint else 0
            if use.element_type not in ELEMENT_BYTES:
                use.element_type = kind or None
            use.end = max(use.end, each.offset + size)
            if each is op.result:
                use.writes[each] = op
            elif not use.writes:
                use.reads[each] = op
    return uses


def bind_slots(contents: Contents) -> Contents:
    """Return the contents of an .anec with buffers and tensors. Others have theirs already."""
    if not (anec := contents.anec):
        return contents
    header, (stream,) = anec.header, contents.decoded.streams
    uses = slot_uses(Operation(task, {}) for task in stream.tasks)
    reads_slot_1 = WEIGHT_SLOT in uses
    uses = {slot: uses[slot] for slot in sorted(uses) if slot >= FIRST_TENSOR_SLOT}
    slots = range(FIRST_TENSOR_SLOT, SLOT_COUNT)
    header_slots = {s: s for s in slots if header.tiles[s] or any(header.tensors[s].shape)}
    buffers = _own_buffers(anec)
    if contents.schema.framing == "packed":
        # Newer compilers give the weights the slot behind the tensors.
        if anec.weights and not reads_slot_1 and len(uses) == len(header_slots) + 1:
            last = max(uses)
            if last - 1 in uses and last not in header_slots and not uses[last].is_written:
                buffers[last] = buffers[WEIGHT_SLOT]
                del uses[last]
        header_slots = _renumbered(anec, uses, list(header_slots)) or header_slots
    for slot, place in _roles(anec, uses, header_slots).items():
        tensor = _tensor(anec, header_slots[slot], uses.get(slot, SlotUse()), f"slot{slot}", place)
        buffers[slot] = Buffer(
            place, tensor.name, _section(anec, header_slots[slot], place), 0, tensor
        )
    stream.buffers = buffers = dict(sorted(buffers.items()))
    tensors = (buffer.tensor for buffer in buffers.values() if buffer.tensor)
    return replace(
        contents,
        sections=tuple(dict.fromkeys(buffer.section for buffer in buffers.values())),
        tensors=tuple(sorted(tensors, key=lambda tensor: tensor.direction)),
        anec=replace(anec, header_slots=header_slots),
    )


def span_of(tensor: Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last, if it has any."""
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return (
        sum((n - 1) * stride for n, stride in steps) + tensor.strides[-1]
        if all(tensor.shape)
        else 0
    )


def stray_row(tensor: Tensor, offset: int, footprint: Footprint) -> int | None:
    """Return the offset of a port's row that is not all elements of a tensor, if one is found.

    Tasks may slice and reshape a tensor, so their strides need not be its own. Wrong ones lead
    into its padding or past its end, and the first, second and last step of each axis show that.
    """
    axes = sorted(zip(tensor.strides, tensor.shape, strict=True))
    run = tensor.strides[-1]
    outer: list[tuple[int, int]] = []
    for stride, length in axes:
        if stride <= run and not outer:  # these elements follow each other without padding
            run += (length - 1) * stride
        elif length > 1:
            outer.append((stride, length))
    steps = [(0, axis.stride, (axis.length - 1) * axis.stride) for axis in footprint.axes]
    for start in sorted({offset + sum(each) for each in product(*steps)}):
        within = start
        for stride, length in reversed(outer):
            within -= min(within // stride, length - 1) * stride
        if within + footprint.row_bytes > run:
            return start
    return None


def _renumbered(
    anec: Anec, uses: Mapping[int, SlotUse], stated: list[int]
) -> dict[int, int] | None:
    """Return the header's slot for each of the tasks', if its own numbers fit them worse.

    One converter numbers the header output first, and leaves the compiler's consecutive numbers in
    the tasks. Its table of both is not in the file, so tensors are matched by their layouts.
    """
    outputs = [slot for slot, use in uses.items() if use.is_written]
    if not outputs or not len(stated) == len(uses) == max(uses) - min(uses) + 1:
        return None
    fits = {(slot, to): _fit(anec, to, use) for slot, use in uses.items() for to in stated}
    found = {max(outputs, key=lambda slot: fits[slot, stated[0]]): stated[0]}
    for slot, to in sorted(fits, key=lambda pair: -fits[pair]):
        if slot not in found and to not in found.values():
            found[slot] = to
    as_numbered = sum(fits.get((slot, slot), 0) for slot in uses)
    is_better = sum(map(fits.__getitem__, found.items())) > as_numbered
    return dict(sorted(found.items())) if is_better else None


def _fit(anec: Anec, header_slot: int, use: SlotUse) -> int:
    """Return in how many ways one of the header's tensors suits what the tasks do with a slot."""
    tensor = _tensor(anec, header_slot, use, "", "input")
    size = tensor.shape[0] * tensor.strides[0]
    ports = (e for e in use.reads | use.writes if isinstance(e, Operand) and e.port != "table")
    strays = (stray_row(tensor, each.offset, each.footprint) for each in ports if each.footprint)
    has_layout = use.end <= size and all(stray is None for stray in strays)
    is_covered = has_layout and use.end >= span_of(tensor)
    return (use.end <= anec.slot_bytes(header_slot)) + has_layout + is_covered


def _roles(anec: Anec, uses: Mapping[int, SlotUse], slots: Iterable[int]) -> dict[int, BufferPlace]:
    """Return each slot's role. Those that no task names fill the counts, outputs first."""
    roles: dict[int, BufferPlace] = {}
    for slot in sorted(slots, key=lambda slot: slot not in uses):
        places = list(roles.values())
        lacks_output = places.count("output") < anec.header.output_count
        lacks_input = places.count("input") < anec.header.input_count
        is_output = uses[slot].is_written if slot in uses else lacks_output or not lacks_input
        roles[slot] = "output" if is_output else "input"
    return roles


def _tensor(anec: Anec, header_slot: int, use: SlotUse, name: str, place: BufferPlace) -> Tensor:
    stated = anec.header.tensors[header_slot]
    kind = use.element_type if use.element_type in ELEMENT_BYTES else _USUAL_TYPE
    batch_stride = stated.shape[1] * stated.channel_stride
    strides = batch_stride, stated.channel_stride, stated.row_stride, ELEMENT_BYTES[kind]
    element_type = kind.replace("fp", "float")
    return Tensor(name, UNNAMED_STREAM, place, element_type, tuple(stated.shape), strides)


def _own_buffers(anec: Anec) -> dict[int, Buffer]:
    """Return the buffers of the tasks, the weights and scratch memory."""
    header, tasks, weights = anec.header, anec.tasks, anec.weights
    address, offset = weights.start - tasks.start, 0 if anec.is_stripped else weights.start
    sections: dict[int, tuple[BufferPlace, Section]] = {
        TASK_SLOT: ("tasks", Section(*SECTION_NAMES["tasks"], 0, header.task_bytes, tasks.start)),
        WEIGHT_SLOT: (
            "weights",
            Section(*SECTION_NAMES["weights"], address, header.weight_bytes, offset),
        ),
    }
    for slot in filter(anec.slot_bytes, SCRATCH_SLOTS):
        sections[slot] = "scratch", _section(anec, slot, "scratch")
    return {slot: Buffer(place, None, section, 0) for slot, (place, section) in sections.items()}


def _section(anec: Anec, header_slot: int, place: BufferPlace) -> Section:
    """Return a slot's section. The file has no addresses, so slots are laid end to end from 0."""
    address = sum(map(anec.slot_bytes, range(header_slot)))
    return Section(*SECTION_NAMES[place], address, anec.slot_bytes(header_slot), 0)
