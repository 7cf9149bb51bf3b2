"""Follows the data through a procedure: what each task reads and writes, and who wrote it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from sortedcontainers import SortedList  # type: ignore[import-untyped]

from tdtools.programs.containers.contents import Buffer, Section
from tdtools.programs.operations.lanes import lane_span
from tdtools.programs.operations.operation import Operation, Weights
from tdtools.programs.operations.ports import (
    DRAM_LINE_BYTES,
    L2_LINE_BYTES,
    Footprint,
    Operand,
    PortName,
    Route,
    StridedAxis,
)
from tdtools.programs.operations.table import TABLE_BYTES

_END_OF_MEMORY = 1 << 64
# A read with more spans and producers than this is quicker to look up than to work out again.
_WIDE = 16


Place = Literal["input", "output", "scratch", "weights", "l2", "unknown"]


class Access(NamedTuple):
    """The bytes that a task reads or writes at one port. What cannot be worked out is None.

    `offset` counts from the slot's address, or from the start of L2, and `size` is the span from
    there to the last byte. For a source, `producers` has the indices of the tasks that last wrote
    that span, and `known_producers` those of them that are certain even where it is None. `gaps`
    has the parts of the span that no earlier task of the procedure wrote, apart from padding.
    Inputs and weights have none, since they are filled before the program runs. Reads of the same
    bytes by many producers share one tuple of them, until the bytes are written again.
    """

    port: Literal[PortName, "weights", "table"]
    place: Place
    name: str | None
    slot: int | None
    offset: int | None
    size: int | None
    producers: tuple[int, ...] | None
    known_producers: tuple[int, ...]
    gaps: tuple[range, ...]
    route: Route
    footprint: Footprint | None

    @property
    def memory(self) -> str:
        """What is read or written, such as "input x (slot 4)" or "L2"."""
        if self.place == "l2":
            return "L2 chain" if self.route == "l2_chain" else "L2"
        if self.place == "unknown":
            return "no slot" if self.slot is None else f"slot {self.slot}"
        return " ".join(filter(None, [self.place, self.name, f"(slot {self.slot})"]))


class StreamFlow(NamedTuple):
    """The sources and the result of each task of a stream."""

    sources: list[tuple[Access, ...]]
    results: list[Access]


class History(NamedTuple):
    """The tasks that last wrote a span, or None if they are unknown, and the unwritten parts."""

    producers: tuple[int, ...] | None
    gaps: tuple[range, ...] = ()


_UNKNOWN = History(None)
_NEVER_WRITTEN = History(())


# A span's last writer is a task's index, a group of interleaved writes, or None if it is unknown.
Writer: TypeAlias = "int | _Interleaved | None"
# The arguments of Writers.read.
_Read: TypeAlias = tuple[int, Footprint, int]


class _WideReads:
    """The histories of reads that span many writes, which later reads of the same bytes share.

    A history holds until a write overlaps it. The writes that overlap a range are those that start
    before its end, less those that end by its start, so two searches count them.
    """

    __slots__ = ("_ends", "_histories", "_starts")

    def __init__(self) -> None:
        self._starts, self._ends = SortedList(), SortedList()
        self._histories: dict[_Read, tuple[int, History]] = {}

    def note_write(self, start: int, end: int) -> None:
        self._starts.add(start)
        self._ends.add(end)

    def get(self, read: _Read) -> History | None:
        found = self._histories.get(read)
        return found[1] if found and found[0] == self._writes_to(read) else None

    def put(self, read: _Read, history: History) -> None:
        self._histories[read] = self._writes_to(read), history

    def _writes_to(self, read: _Read) -> int:
        start, footprint, _ = read
        return int(
            self._starts.bisect_left(start + footprint.size) - self._ends.bisect_right(start)
        )


class Writers:
    """Disjoint spans of bytes, each with its last writer.

    Bases are multiples of `line_bytes`, so a shorter gap is only padding and is not reported.
    """

    __slots__ = ("_bounds", "_line_bytes", "_spans", "_starts", "_wide_reads")

    def __init__(self, line_bytes: int) -> None:
        self._line_bytes = line_bytes
        self._starts = SortedList()
        self._spans: dict[int, tuple[int, Writer]] = {}
        self._bounds = _END_OF_MEMORY, 0
        self._wide_reads: _WideReads | None = None

    def write(self, task: int, start: int, footprint: Footprint | None) -> None:
        """Record a write. One of unknown size makes the writer of each later byte unknown."""
        if footprint is None:
            self._assign(start, start + 1, task)
            self._assign(start + 1, _END_OF_MEMORY, None)
            return
        end = start + footprint.size
        if footprint.axes and footprint.axes[-1].stride - footprint.item_bytes >= self._line_bytes:
            group = self._interleaved(start, end, footprint.axes[-1])
            group.write(task, start, footprint.item_bytes)
            self._assign(start, end, group)
        else:
            self._assign(start, end, task)

    def read(self, start: int, footprint: Footprint | None, origin: int = 0) -> History:
        """Return the history of the bytes that a read touches. Its gaps count from `origin`."""
        if footprint is None:
            return self._read_unknown_size(start)
        end = start + footprint.size
        last, writer = self._spans.get(start, (0, None))
        if last >= end and not isinstance(writer, _Interleaved):
            return _UNKNOWN if writer is None else History((writer,))
        if self._wide_reads and (history := self._wide_reads.get((start, footprint, origin))):
            return history
        writers, gaps, position = set(), [], start
        overlapping = self._overlapping(start, end)
        for first in overlapping:
            if first - position >= self._line_bytes:
                gaps.append(range(position - origin, first - origin))
            position, writer = self._spans[first]
            writers.add(writer)
        if end - position >= self._line_bytes:
            gaps.append(range(position - origin, end - origin))
        parts = [_producers(writer, start, footprint) for writer in writers]
        producers = tuple(sorted({task for part in parts for task in part or ()}))
        history = _UNKNOWN if None in parts else History(producers, tuple(gaps))
        if len(overlapping) + len(producers) > _WIDE:
            self._wide_reads = self._wide_reads or _WideReads()
            self._wide_reads.put((start, footprint, origin), history)
        return history

    def writers_at(self, position: int) -> tuple[int, ...]:
        """Return the task that last wrote one byte, if there is one and it is known."""
        found = self._overlapping(position, position + 1)
        writer = self._spans[found[0]][1] if found else None
        return _producers(writer, position, Footprint.dense(1)) or ()

    def _read_unknown_size(self, start: int) -> History:
        """Return the history that a read from `start` has, if it is the same for every size."""
        if start >= self._bounds[1]:
            return _NEVER_WRITTEN
        first = self._starts[-1]
        writer = self._spans[first][1]
        return History((writer,)) if first <= start and isinstance(writer, int) else _UNKNOWN

    def _interleaved(self, start: int, end: int, axis: StridedAxis) -> "_Interleaved":
        """Return the group of writes that a new one lies between, or else a new group."""
        for first in self._overlapping(start, end):
            group = self._spans[first][1]
            if isinstance(group, _Interleaved) and group.accepts(start, axis):
                return group
        return _Interleaved(start, axis)

    def _overlapping(self, start: int, end: int) -> list[int]:
        """Return the starts of the spans that reach into a range, in ascending order."""
        if (span := self._spans.get(start)) and span[0] >= end:
            return [start]
        found = []
        if start < self._bounds[1] and end > self._bounds[0]:
            for first in self._starts.irange(maximum=end - 1, reverse=True):
                if self._spans[first][0] <= start:
                    break
                found.append(first)
        return found[::-1]

    def _assign(self, start: int, end: int, writer: Writer) -> None:
        if self._wide_reads:
            self._wide_reads.note_write(start, end)
        span = self._spans.get(start)
        if not span or span[0] != end:
            for first in self._overlapping(start, end):
                last, older = self._spans[first]
                if first < start:
                    self._spans[first] = start, older
                elif first > start:
                    del self._spans[first]
                    self._starts.remove(first)
                if last > end:
                    self._spans[end] = last, older
                    self._starts.add(end)
            if not span:
                self._starts.add(start)
            low, high = self._bounds
            self._bounds = start if start < low else low, end if end > high else high
        self._spans[start] = end, writer


def _producers(writer: Writer, start: int, footprint: Footprint) -> tuple[int, ...] | None:
    """Return the producers of a read, as far as it lies in one writer's span."""
    if isinstance(writer, int):
        return (writer,)
    return writer.read(start, footprint) if writer else None


class _Interleaved:
    """Writes that leave room for each other, so that their spans overlap and their bytes do not.

    A concatenation of channels does this when rows are the outer axis. The writes share that axis,
    so one step of it shows who wrote what.
    """

    __slots__ = ("_axis", "_pending", "_start", "_step")

    def __init__(self, start: int, axis: StridedAxis) -> None:
        self._start, self._axis = start, axis
        self._pending: list[tuple[int, int, int]] = []
        # Most groups have one write, which is read back whole. They never need a memory.
        self._step: Writers | None = None

    def accepts(self, start: int, axis: StridedAxis) -> bool:
        """Return whether a write has this group's outer axis, and begins in its first step."""
        return axis[1:] == self._axis[1:] and abs(start - self._start) < axis.stride

    def write(self, task: int, start: int, item_bytes: int) -> None:
        self._pending.append((task, start, item_bytes))

    def read(self, start: int, footprint: Footprint) -> tuple[int, ...] | None:
        """Return who wrote the part of each step that a read touches."""
        in_step = bool(footprint.axes) and footprint.axes[-1].stride == self._axis.stride
        size = footprint.item_bytes if in_step else footprint.size
        if self._pending and self._pending[-1][1:] == (start, size):
            return self._pending[-1][:1]
        self._step = step = self._step or Writers(1)
        for task, *place in self._pending:
            for part in self._within_step(*place):
                step.write(task, *part)
        self._pending.clear()
        parts = (step.read(*part).producers for part in self._within_step(start, size))
        producers = {task for part in parts for task in part or ()}
        # What lay between the group's writes before they came is not remembered.
        return tuple(sorted(producers)) or None

    def _within_step(self, start: int, size: int) -> Iterator[tuple[int, Footprint]]:
        """Yield a range modulo the stride, in two parts if it wraps round."""
        stride = self._axis.stride
        first, size = start % stride, min(size, stride)
        yield first, Footprint.dense(min(size, stride - first))
        if first + size > stride:
            yield 0, Footprint.dense(first + size - stride)


class _Binding(NamedTuple):
    """What a slot is bound to. The slot points `start` bytes into `memory`."""

    place: Place
    name: str | None
    memory: Writers
    start: int

    def read(
        self, offset: int, footprint: Footprint | None
    ) -> tuple[tuple[int, ...] | None, tuple[int, ...], tuple[range, ...]]:
        """Return a source's producers, known producers, and gaps from the slot's address."""
        place, _, memory, start = self
        if self is _UNBOUND:
            return None, (), ()
        producers, gaps = memory.read(start + offset, footprint, start)
        if producers is None:
            return None, memory.writers_at(start + offset), ()
        return producers, producers, () if place in ("input", "weights") else gaps


# The binding of a port that uses DMA and names no slot.
_UNBOUND = _Binding("unknown", None, Writers(DRAM_LINE_BYTES), 0)


class Tracer:
    """Follows a procedure's tasks, and records which last wrote each part of DRAM and of L2."""

    def __init__(self) -> None:
        # Two slots may point into one section. A slot that no table explains stands for itself.
        self._dram = defaultdict[Section | int, Writers](partial(Writers, DRAM_LINE_BYTES))
        self._l2 = _Binding("l2", None, Writers(L2_LINE_BYTES), 0)
        self._chained: tuple[int, ...] = ()
        self._bindings: dict[int | None, _Binding] = {}

    def trace(self, ops: Iterable[Operation], first_index: int) -> StreamFlow:
        """Return the accesses of the procedure's next stream."""
        flow, self._bindings = StreamFlow([], []), {None: _UNBOUND}
        for index, op in enumerate(ops, first_index):
            *operands, result = op.operands
            sources = [self._access(index, each) for each in operands]
            if weights := op.weights:
                start, end = lane_span(weights.extents)
                sources.append(self._read("weights", weights, start, end - start))
            if table := op.separate_table:
                sources.append(self._read("table", table, 0, TABLE_BYTES))
            for each in op.operands:
                if each.route == "dma_alt":
                    self._l2.memory.write(index, each.l2_offset, each.l2_footprint)
            if (offset := op.second_result) is not None:
                self._l2.memory.write(index, offset, None)
            flow.sources.append(tuple(sources))
            flow.results.append(self._access(index, result))
            self._chained = (index,) if result.route == "l2_chain" else ()
        return flow

    def _binding(self, slot: int | None, buffer: Buffer | None) -> _Binding:
        if slot not in self._bindings:
            place, name, section, offset, _ = buffer or ("tasks", None, slot or 0, 0, None)
            known: Place = "unknown" if place == "tasks" else place
            self._bindings[slot] = _Binding(known, name, self._dram[section], offset)
        return self._bindings[slot]

    def _access(self, index: int, operand: Operand) -> Access:
        """Look up who wrote a source, or record who wrote a result."""
        offset, _, buffer, port, route, slot = operand[:6]
        footprint = operand.footprint
        binding = self._binding(slot, buffer) if operand.is_in_dram else self._l2
        producers: tuple[int, ...] | None = ()
        known: tuple[int, ...] = ()
        gaps: tuple[range, ...] = ()
        if port == "dst":
            if binding is not _UNBOUND and route != "l2_chain":
                binding.memory.write(index, binding.start + offset, footprint)
        elif route == "l2_chain":
            producers = known = self._chained
        else:
            producers, known, gaps = binding.read(offset, footprint)
        size = footprint.size if footprint else None
        place, name, _, _ = binding
        return Access(
            port, place, name, slot, offset, size, producers, known, gaps, route, footprint
        )

    def _read(
        self, port: Literal["weights", "table"], read: Weights | Operand, start: int, size: int
    ) -> Access:
        binding, slot = self._binding(read.slot, read.buffer), read.slot
        producers, known, gaps = binding.read(read.offset + start, Footprint.dense(size))
        place, name, offset = (
            binding.place,
            binding.name,
            None if slot is None else read.offset + start,
        )
        return Access(port, place, name, slot, offset, size, producers, known, gaps, "dma", None)
