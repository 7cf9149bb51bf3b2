"""Rules about the bytes that tasks read and write, in DRAM and in L2."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import permutations

from sortedcontainers import SortedDict  # type: ignore[import-untyped]

from tdtools.programs.containers.contents import SCRATCH_SLOT, Buffer
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.trace import Access, Writers
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.dma import slot_fault
from tdtools.programs.lint.rules.evidence import (
    has_ended,
    has_independent_procedures,
    port_phrase,
    state_tensors,
    uncertain_row_bytes,
)
from tdtools.programs.operations.lanes import lane_span
from tdtools.programs.operations.ports import (
    DRAM_LINE_BYTES,
    L2_BYTES,
    L2_LINE_BYTES,
    PORTS,
    Operand,
    dma_field,
    l2_field,
)
from tdtools.programs.program import Program, Task, descriptor_of

# A task can name a slot in these too, for data that its sources do not show.
_OTHER_SLOTS = (
    *(f"header.{name}_slot" for name in ("src2", "kernel1", "kernel2", "kernel3", "scratch")),
    *(f"kernel_dma.{name}_base.slot" for name in ("bias", "post_scale", "palette", "lut", "aux")),
    *(dma_field(port, "meta_base.slot") for port in PORTS),
    dma_field("src2", "base.slot"),
)


@rule("buffer-out-of-bounds", severity="error", scope="program", default=False)
def buffer_out_of_bounds(program: Program) -> Iterator[Problem]:
    """A source, the result or a lane reaches past the end of its buffer.

    What goes wrong: The engine would read or overwrite other memory, or fault. Lanes in a weight
    section are left to kernel-dma-out-of-bounds. On h13, a resident buffer that ends beyond the
    M1's 2 MiB of L2 is a warning; later chips may have more.

    On an engine: allbilly/ane reports that an M1 hung on a result with more channels than its
    buffer holds.

    Evidence: In every real task whose buffers are known, each extent lies within its buffer,
    run-time weights included. All resident buffers seen end within 2 MiB.

    Example: A result of 32,706 bytes has a tile_dma_dst.dst_base of 0x40, in an output of 32,768.

    Fix: Check the port's base, strides and shape against `tdtools tasks --flow`, or make the
    buffer larger.
    """
    l2_bytes = L2_BYTES if program.target == "h13" else None
    state = state_tensors(program)
    for task in program.tasks:
        slots = task.slots
        for access in (*task.sources, task.result):
            if access.place == "unknown" or access.port == access.place == "weights":
                continue
            buffer = None if access.slot is None else slots.get(access.slot)
            in_l2 = l2_bytes if access.place == "l2" else None
            capacity = buffer.section.size - buffer.offset if buffer else in_l2
            end = (access.offset or 0) + (access.size or 1)
            if capacity is None or end <= capacity:
                continue
            if buffer and end - uncertain_row_bytes(task, access) <= capacity:
                continue
            if not slot_fault(task, access, state):
                yield _overrun(task, access, end, capacity)


def _overrun(task: Task, access: Access, end: int, capacity: int) -> Problem:
    start, fields = access.offset or 0, _base_field(access)
    if start < capacity:
        fields += {"weights": " and coeff_size", "table": ""}.get(
            access.port, ", its strides and the shape"
        )
    span = f"from {start:#x}" + ("" if access.size is None else f" to {end:#x}")
    return Problem(
        f"{port_phrase(access)} {span}, past the end of {_buffer_name(access)} at {capacity:#x}."
        f" Check {fields}.",
        "warning" if access.place == "l2" else None,
        {"port": access.port, "slot": access.slot, "excess_bytes": end - capacity},
        task.index,
    )


@rule("unwritten-read", severity="error", scope="program", default=False)
def unwritten_read(program: Program) -> Iterator[Problem]:
    """A task reads scratch memory or L2 that no earlier task wrote.

    What goes wrong: It computes with whatever was left there. In a bare stream, slot 3 is taken
    to be scratch memory, as it is in all those seen. Up to 63 bytes of padding may be unwritten.

    Evidence: Earlier tasks wrote what every real task seen reads from scratch memory or from L2.
    A source that an earlier task loaded as dma_alt stays in L2.

    Example: A task writes its result at 0x4000 in scratch memory, and the next one reads from 0.

    Fix: `tdtools tasks --flow` shows where each task writes. Make the reader's base, slot and
    strides agree with the writer's.
    """
    if program.errors or not has_independent_procedures(program):
        return
    scratch_slot = SCRATCH_SLOT if program.container == "bare" else -1
    state = state_tensors(program)
    # A result that went to a bad slot is probably the data that is missing.
    is_misdirected = uses_scratch = False
    offsets: dict[Hashable, int | None] = {}
    for task in program.tasks:
        for source in task.sources:
            if source.producers is None or (source.producers and not source.gaps):
                continue
            # Lanes that read a slot which no task has written may be reading a weight section.
            is_scratch = source.place == "scratch" or (
                source.slot == scratch_slot and (uses_scratch or source.port in PORTS)
            )
            if source.route != "l2" and (is_misdirected or not is_scratch):
                continue
            # Reads of one wide span share their producers, which would take long even to hash.
            key = id(source.producers), source.offset, source.port == "weights" and task.lanes
            if key not in offsets:
                offsets[key] = _first_unwritten(program, task, source)
            if (offset := offsets[key]) is not None and _has_known_layout(task, source):
                yield Problem(
                    f"{port_phrase(source)} {_buffer_name(source)} at {offset:#x}, which no earlier"
                    f" task wrote. Check {_base_field(source)}, and the task that should write it.",
                    data={"port": source.port, "slot": source.slot, "offset": offset},
                    task=task.index,
                )
        result = task.result
        uses_scratch |= result.slot == scratch_slot
        is_misdirected |= bool(slot_fault(task, result, state))


def _first_unwritten(program: Program, task: Task, source: Access) -> int | None:
    """Return the first offset that is read and was surely not written."""
    if not source.producers:
        return source.offset
    # The layout in L2 is not known for a source that was kept.
    reads = (read for index in source.producers for read in program.tasks[index].sources)
    if source.place == "l2" and any(read.route == "dma_alt" for read in reads):
        return None
    return _first_read_in_a_gap(task, source)


def _has_known_layout(task: Task, source: Access) -> bool:
    """Return whether a source surely reads its footprint. In L2, a larger window might not."""
    is_resident, conv = source.place == "l2" and source.producers, task.op.conv
    has_window = is_resident and conv and max(*conv.kernel, *conv.stride) > 1
    return not task.op.is_opaque and not has_window


def _first_read_in_a_gap(task: Task, source: Access) -> int | None:
    for gap in source.gaps:
        if len(gap) >= DRAM_LINE_BYTES:
            offset = _next_read(task, source, gap.start + -gap.start % DRAM_LINE_BYTES)
            if offset is not None and offset < gap.stop:
                return offset
    return None


def _next_read(task: Task, source: Access, offset: int) -> int | None:
    """Return the first offset from `offset` on that a source reads. Its span may hold gaps."""
    start = source.offset or 0
    if source.footprint:
        found = source.footprint.next_byte(offset - start)
        return None if found is None else start + found
    if source.port == "table":
        return max(start, offset)
    start -= lane_span(task.lanes)[0]
    spans = ((start + lane.base, start + lane.base + lane.size) for lane in task.lanes)
    return min((max(first, offset) for first, end in spans if end > offset), default=None)


@rule("unused-tensor", severity="warning", scope="program", default=False)
def unused_tensor(program: Program) -> Iterator[Problem]:
    """An output is never written, an input is never read, or the last result stays in L2.

    What goes wrong: The caller gets an output that the program did not compute, or one that
    ignores an input. An input is reported on its procedure's first task, and an output on the
    last. A bare stream from h14 on is not judged, as it may be only a program's start.

    Evidence: In every real program seen, each output is written, each input is read, and the last
    task writes DRAM.

    Example: The last task's header.dst_slot is 3, which is scratch memory, in place of 4.

    Fix: Point a task at the slot, which `tdtools tasks --flow` shows, or remove the tensor.
    """
    if program.errors:
        return
    procedures = [each.tasks for each in program.procedures if has_ended(program, each)]
    explained = set()
    for tasks in procedures if has_independent_procedures(program) else ():
        if tasks[-1].result.route == "l2":
            explained.add("output")
            message = "the last task leaves its result in L2. Set l2.result_type to dma."
            yield Problem(message, task=tasks[-1].index)
    state = state_tensors(program)
    if not (unused := _unused_tensors(program, procedures, state)):
        return
    # A port with a bad slot was probably meant for the unused tensor, and has its own finding.
    explained |= {
        "output" if access.port == "dst" else "input"
        for task in program.tasks
        for access in (*task.sources, task.result)
        if slot_fault(task, access, state)
    }
    for slot, buffer, tasks in unused:
        if buffer.place not in explained:
            name = " ".join(filter(None, [buffer.place, buffer.name, f"(slot {slot})"]))
            is_output = buffer.place == "output"
            yield Problem(
                f"no task {'writes' if is_output else 'reads'} {name}. Check the tasks' slots.",
                data={"slot": slot, "name": buffer.name},
                task=tasks[-1 if is_output else 0].index,
            )


def _unused_tensors(
    program: Program, procedures: list[tuple[Task, ...]], state: set[str]
) -> list[tuple[int, Buffer, tuple[Task, ...]]]:
    """Return the slot, the buffer and the procedure's tasks of each tensor that no task uses."""
    unused = {
        buffer.section: (slot, buffer, tasks)
        for tasks in procedures
        for slot, buffer in tasks[-1].slots.items()
        if buffer and buffer.place in ("input", "output") and buffer.name not in state
    }
    for find_slots in (_port_slots, lambda task: _other_slots(descriptor_of(task))):
        for task in program.tasks if unused else ():
            for slot in find_slots(task):
                if buffer := task.slots.get(slot):
                    unused.pop(buffer.section, None)
    return list(unused.values())


def _port_slots(task: Task) -> list[int]:
    """Return the slots of the inputs that a task reads and of the output that it writes."""
    slots = [source.slot or 0 for source in task.sources if source.place == "input"]
    return [*slots, task.result.slot or 0] if task.result.place == "output" else slots


def _other_slots(task: Descriptor) -> list[int]:
    return list(filter(None, map(task.get, _OTHER_SLOTS)))


@rule("l2-overlap", severity="warning", default=False)
def l2_overlap(task: Task) -> Iterator[Problem]:
    """Two of a task's buffers in L2 start at one place, or one starts inside another.

    What goes wrong: The task would overwrite data that it has yet to read. Every port has a buffer
    in L2, even one that uses DMA. Two sources may share resident data, and a task that is no
    convolution may work in place.

    Evidence: In every real task seen, no buffer starts inside another's resident extent. Bases
    coincide only where a task works in place.

    Example: l2.src1_base and l2.result_base are both 0.

    Fix: Move l2.result_base, or a source's base, past the end of the other buffer.
    """
    op = task.op
    for inner, outer in permutations(op.operands, 2):
        in_place = inner.route == outer.route == "l2" and inner.offset == outer.offset
        if _collides(inner, outer) and not op.is_opaque and (not in_place or op.kernel):
            bases = inner.l2_offset, outer.l2_offset
            relation = "equals" if bases[0] == bases[1] else "lies inside the buffer at"
            fields = [l2_field(inner.port, "base"), l2_field(outer.port, "base")]
            yield Problem(
                f"{fields[0]} ({bases[0]:#x}) {relation} {fields[1]} ({bases[1]:#x})."
                " Move one of the two buffers.",
                data={"fields": fields},
            )


@rule("staging-overlap", severity="error", scope="program", default=False)
def staging_overlap(program: Program) -> Iterator[Problem]:
    """A DMA port is staged in L2 on top of a result that a later task still reads.

    What goes wrong: All that comes or goes by DMA passes through L2 at the port's base there, so
    the later task would read the wrong data.

    Evidence: No real task seen is staged inside such a result.

    Example: Task 0 leaves its result in L2 at 0 for task 2, and task 1 reads an input with an
    l2.src1_base of 0.

    Fix: Move the port's base in the l2 block past the end of that result.
    """
    for procedure in program.procedures:
        reads_l2 = (source.route == "l2" for task in procedure.tasks for source in task.sources)
        if any(reads_l2):
            yield from _staging_overlaps(procedure.tasks)


def _staging_overlaps(tasks: Sequence[Task]) -> Iterator[Problem]:
    results = Writers(L2_LINE_BYTES)
    # The first staging at each offset since a result was last written there.
    staged = SortedDict()

    def take(start: int, size: int) -> list[tuple[Task, Operand]]:
        return [staged.pop(offset) for offset in list(staged.irange(start, start + size - 1))]

    for task in tasks:
        for operand in task.op.operands:
            start, footprint = operand.l2_offset, operand.l2_footprint
            if operand.route == "l2" and footprint and operand.port != "dst":
                for earlier, port in take(start, footprint.size):
                    field = l2_field(port.port, "base")
                    if earlier is not task:  # that is left to l2-overlap
                        yield Problem(
                            f"{field} ({port.l2_offset:#x}) lies in a result that task {task.index}"
                            " still reads. Move it.",
                            data={"field": field, "reader": task.index},
                            task=earlier.index,
                        )
            elif footprint:
                results.write(task.index, start, footprint)
                take(start, footprint.size)
            elif operand.route == "dma" and start not in staged and results.writers_at(start):
                staged[start] = task, operand


def _collides(inner: Operand, outer: Operand) -> bool:
    """Say whether a port's place in L2 starts within another's. Only resident ones have a size."""
    are_sources, distance = "dst" not in (inner.port, outer.port), inner.l2_offset - outer.l2_offset
    if distance == 0:
        is_later = PORTS.index(inner.port) > PORTS.index(outer.port)
        return is_later and (not are_sources or inner.route == outer.route == "dma")
    resident = outer.footprint if outer.route == "l2" else None
    is_inside = resident is not None and resident.next_byte(distance) == distance
    return is_inside and (not are_sources or inner.route == "dma")


def _base_field(access: Access) -> str:
    if access.port not in PORTS:
        return f"kernel_dma.{'coeff' if access.port == 'weights' else 'lut'}_base"
    return (l2_field if access.place == "l2" else dma_field)(access.port, "base")


def _buffer_name(access: Access) -> str:
    if access.place == "l2":
        return "L2"
    place = "scratch" if access.place == "unknown" else access.place
    return f"{place} {access.name}" if access.name else f"{place} slot {access.slot}"
