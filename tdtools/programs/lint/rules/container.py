"""Rules about an .anec: whether its header and its weights are as its tasks and a runtime need."""

import re
from collections.abc import Iterator
from functools import lru_cache

from tdtools import wording
from tdtools.errors import Error
from tdtools.files import Input
from tdtools.programs.containers.anec.header import Anec
from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, TASK_SLOT, Buffer
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.flow.slots import span_of, stray_row
from tdtools.programs.flow.trace import Access
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.evidence import port_phrase, uncertain_row_bytes
from tdtools.programs.operations.ports import DMA_STRIDES, DRAM_LINE_BYTES, PORTS
from tdtools.programs.program import Program, Task, buffers_of, descriptor_of

_BLOB_SENTINEL = re.compile(rb"\xef\xbe\xad\xde")


@rule("slot-order", severity="warning", scope="program", default=False)
def slot_order(program: Program) -> Iterator[Problem]:
    """The outputs of an .anec do not come first, or its header numbers them unlike its tasks.

    What goes wrong: eiln's libane gives slots their roles by position, outputs first, so the file
    computes zeros there. On the M1, omarchy-ane's libane takes the roles from the tasks. Its loader
    for the M2 guesses them from the registers, unless it is given a table of ports.

    Evidence: Newer compilers number the inputs first, and anecc does not renumber them. Three such
    files are reported to compute zeros under eiln's libane, and their kind to run under
    omarchy-ane's.

    Example: A task reads slot 4 and writes slot 5.

    Fix: `tdtools convert` numbers the outputs from slot 4 and the inputs behind them, in the tasks
    and in the header. From h14 it also gives the table of ports, and says if the file needs it.
    """
    if not (anec := program.anec) or program.errors:
        return
    outputs, inputs = _slots(program, "output"), _slots(program, "input")
    slots = outputs + inputs
    # From h15 on, compilers begin the tensors at a later slot.
    first = min(slots, default=0) if program.schema.framing == "packed" else FIRST_TENSOR_SLOT
    moved = [f"{slot} as {to}" for slot, to in anec.header_slots.items() if slot != to]
    data = {"outputs": outputs, "inputs": inputs}
    if moved:
        yield Problem(
            f"the header seems to number the tasks' slots differently: {wording.listing(moved)}."
            " A runtime that goes by position would compute zeros or wrong values. Renumber the"
            " slots with `tdtools convert`.",
            data=data,
        )
    elif outputs and slots != list(range(first, first + len(slots))):
        yield Problem(
            f"the outputs do not come first (slots: output {wording.ranges(outputs)}; input"
            f" {wording.ranges(inputs) or 'none'}). A runtime that goes by position, as eiln's"
            " libane does, would compute zeros. Renumber the slots with `tdtools convert`.",
            data=data,
        )


def _slots(program: Program, place: str) -> list[int]:
    return [slot for slot, buffer in buffers_of(program.tasks[0]).items() if buffer.place == place]


@rule("header-mismatch", severity="error", scope="program", default=False)
def header_mismatch(program: Program) -> Iterator[Problem]:
    """A size or a count in the header of an .anec is not that of its tasks or tensors.

    What goes wrong: The driver hands the engine the first task's size and the task count, and a
    runtime allocates and binds its buffers by the rest. Too small a size for the first task is a
    warning, since one converter caps it on purpose. From h14 on, the output count must be 1,
    since the M2's loader takes it for a version and refuses any other.

    On an engine: An overstated size of the first task is reported to have hung one, and slots that
    were counted in the wrong unit to have stalled one.

    Evidence: The header of every real .anec seen agrees with its tasks.

    Example: The header gives the first task 0x300 bytes, which include its padding.

    Fix: Write the value that the finding gives into the header, or convert the file again.
    """
    if not (anec := program.anec):
        return
    header = anec.header
    found = {"first_task_bytes": program.tasks[0].size}
    if not program.errors:
        found["task_count"] = len(program.tasks)
        found["input_count"] = len(_slots(program, "input"))
        found["output_count"] = len(_slots(program, "output"))
    if program.schema.framing == "packed":
        found.pop("output_count", None)
        if header.output_count != 1:
            yield Problem(
                f"the header gives the output count as {header.output_count}, but the M2's loader"
                " refuses any but 1. Convert the file again.",
                data={"field": "output_count", "stated": header.output_count, "actual": 1},
            )
    for name, right in found.items():
        if (stated := header[name]) != right:
            is_size = name == "first_task_bytes"
            what = "the first task's size" if is_size else f"the {name.replace('_', ' ')}"
            form = "{0:#x} ({0} bytes)" if is_size else "{0}"
            yield Problem(
                f"the header gives {what} as {form.format(stated)}, but it is"
                f" {form.format(right)}. Correct the header.",
                "warning" if is_size and stated < right else None,
                {"field": name, "stated": stated, "actual": right},
            )
    yield from _small_slots(program, anec)


def _small_slots(program: Program, anec: Anec) -> Iterator[Problem]:
    needs = [(TASK_SLOT, "the body", anec.header.body_bytes)]
    for slot, buffer in buffers_of(program.tasks[0]).items():
        if buffer.tensor:
            needs.append((anec.header_slots[slot], "its tensor", span_of(buffer.tensor)))
    for slot, what, size in needs:
        if (stated := anec.slot_bytes(slot)) < size:
            yield Problem(
                f"the header gives slot {slot} {stated:#x} bytes, but {what} takes {size:#x}."
                " Give the slot more tiles.",
                data={"field": f"tiles[{slot}]", "stated": stated, "actual": size},
            )
    if program.schema.framing == "linked" and anec.header.task_bytes == anec.slot_bytes(TASK_SLOT):
        message = "the tasks fill slot 0 exactly, which the driver refuses. Give it another tile."
        yield Problem(message, data={"field": f"tiles[{TASK_SLOT}]"})


@rule("header-strides", severity="warning", scope="program", default=False)
def header_strides(program: Program) -> Iterator[Problem]:
    """A task does not find a tensor's elements where the header of an .anec lays them out.

    What goes wrong: A runtime copies tensors in and out by the header's shape and strides, so the
    task would read or write padding in place of values. A task may slice or reshape a tensor. A
    slot for which the header gives no shape is not judged.

    Evidence: Every real task seen stays on the elements of its tensors. Header strides that were
    not the task's are reported to have given wrong values.

    Example: The header lays out 77 channels 64 bytes apart, and the task reads a row of 77.

    Fix: Give the header the shape and strides that `tdtools dump --field 'tile_dma*stride'` shows.
    """
    reported = set()
    for task, access, buffer in _accesses_in_bounds(program):
        tensor, footprint = buffer.tensor, access.footprint
        if not tensor or not footprint or not all(tensor.shape) or tensor in reported:
            continue
        if (start := _stray_row(tensor, access.offset or 0, footprint)) is not None:
            row_bytes = footprint.row_bytes - uncertain_row_bytes(task, access)
            start = _stray_row(tensor, access.offset or 0, footprint._replace(row_bytes=row_bytes))
        if start is not None:
            reported.add(tensor)
            _, channel, row, _ = tensor.strides
            yield Problem(
                f"{port_phrase(access)} {footprint.row_bytes:#x} bytes at {start:#x} of"
                f" {buffer.place} {tensor.name}, outside the elements that the header lays out:"
                f" {'x'.join(map(str, tensor.shape))} with a channel stride of {channel:#x} and a"
                f" row stride of {row:#x}. Give the header the task's shape and strides.",
                data={"port": access.port, "slot": access.slot, "offset": start},
                task=task.index,
            )


_stray_row = lru_cache(1 << 12)(stray_row)


@rule("stride-past-slot", severity="error", scope="program", default=False)
def stride_past_slot(program: Program) -> Iterator[Problem]:
    """A stride in an .anec is longer than its slot, though its axis has only one step.

    What goes wrong: libane is reported to refuse such a task. A stride that the task
    does step past the slot is left to buffer-out-of-bounds.

    Evidence: No stride of a real task seen is longer than its slot in tiles of 16 KiB.

    Example: tile_dma_src.src1_depth_stride is 0x8000, and the input has one tile of 0x4000 bytes.

    Fix: Lower the stride to the size of the tensor, or give the slot more tiles.
    """
    for task, access, buffer in _accesses_in_bounds(program):
        stride, field = _longest_strides(descriptor_of(task))[access.port]
        if stride > buffer.section.size:
            yield Problem(
                f"{field} is {stride:#x}, but slot {access.slot} has {buffer.section.size:#x}"
                " bytes, so libane refuses the task. Lower the stride.",
                data={"field": field, "stride": stride, "slot": access.slot},
                task=task.index,
            )


@depends_on(name for names in DMA_STRIDES.values() for name in names)
def _longest_strides(task: Descriptor) -> dict[str, tuple[int, str]]:
    return {port: max((task.get(n) or 0, n) for n in names) for port, names in DMA_STRIDES.items()}


def _accesses_in_bounds(program: Program) -> Iterator[tuple[Task, Access, Buffer]]:
    """Yield the ports of an .anec's tasks that stay within a tensor's slot or scratch memory."""
    for task in program.tasks if program.anec else ():
        for access in (*task.sources, task.result):
            if access.port in PORTS and access.place in ("input", "output", "scratch"):
                buffer = buffers_of(task)[access.slot or 0]
                if (access.offset or 0) + (access.size or 0) <= buffer.section.size:
                    yield task, access, buffer


@rule("misplaced-weights", severity="error", scope="program", default=False)
def misplaced_weights(program: Program) -> Iterator[Problem]:
    """The weights of an .anec do not begin where the driver looks for them.

    What goes wrong: The driver puts slot 1 at the tasks' bytes rounded up to 16, or to 64 from h14
    on, whatever the header says of the body. Every lane would read shifted weights.

    Evidence: The weights of every real .anec seen begin there.

    Example: The weights follow a task of 0x274 bytes directly, and are read 12 bytes late.

    Fix: Pad the tasks with zeros up to the offset that the finding gives, and no further.
    """
    if (anec := program.anec) and (shift := anec.weights.start - anec.stored_weights):
        yield Problem(
            f"the weights begin at {anec.stored_weights:#x} in the file, but the driver reads them"
            f" from {anec.weights.start:#x}, {wording.count(abs(shift), 'byte')}"
            f" {'late' if shift > 0 else 'early'}. Move them there.",
            data={"stored_at": anec.stored_weights, "read_at": anec.weights.start},
        )


@rule("blob-header", severity="warning", scope="program", default=False)
def blob_header(program: Program) -> Iterator[Problem]:
    """The weights of an .anec hold a header of Core ML's weight.bin.

    What goes wrong: The header would be taken for weights, and the weights would be shifted.

    Evidence: weight.bin has a header of 64 bytes, and each array has a record of 64 more that
    begins with 0xdeadbeef. No line of a real model's weights is known to begin with that word.

    Example: A model names offset 0 of weight.bin as its weights, and not the array's data.

    Fix: Put only the array's data among the weights, which for the first begins at byte 128.
    """
    if not (anec := program.anec) or anec.is_stripped or not anec.weights:
        return
    try:
        with program.reopen() as file:
            offset = _first_blob_record(file, anec.weights)
    except Error as error:  # the file may have gone since it was loaded
        yield Problem(f"the weights were not searched for a record of weight.bin: {error}")
        return
    if offset is not None:
        yield Problem(
            f"the weights have a record of Core ML's weight.bin at {offset:#x}, which the engine"
            " would take for values. Put only the array's data there.",
            data={"offset": offset},
        )


def _first_blob_record(file: Input, weights: range) -> int | None:
    offset = 0
    for chunk in file.chunks(weights.start, min(weights.stop, file.size())):
        for found in _BLOB_SENTINEL.finditer(chunk):
            if found.start() % DRAM_LINE_BYTES == 0:
                return offset + found.start()
        offset += len(chunk)
    return None
