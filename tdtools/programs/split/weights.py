"""Lays the weights of each layer's pieces end to end, where those of the layer lay."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from tdtools.programs.containers.contents import Section
from tdtools.programs.operations.lanes import Kernel, Lane, lane_span, whole_lines
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import Operand
from tdtools.programs.parts import FileRange
from tdtools.programs.program import Task
from tdtools.programs.split.pieces import Piece, lane_size

Lanes = tuple[Lane, ...]


class Cut(NamedTuple):
    """A kernel and its pieces. Its lanes count from `offset` bytes into a section, or a slot."""

    section: Section | None
    offset: int
    lanes: Lanes
    kernel: Kernel
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, task: Task, pieces: tuple[Piece, ...]) -> "Cut":
        weights, kernel = task.op.weights, task.op.kernel
        assert weights and kernel
        section = weights.buffer.section if weights.buffer else None
        return cls(section, weights.section_offset, task.lanes, kernel, pieces)

    @property
    def span(self) -> range:
        start, end = lane_span(self.lanes)
        return range(self.offset + start, self.offset + end)

    def slices(self, piece: Piece) -> Lanes:
        """Return where a piece's tiles lie in the section as it was."""
        kernel, skipped = self.kernel, self.kernel.header_bytes
        sizes = (lane_size(kernel, piece.outputs, e.core // kernel.group_cores) for e in self.lanes)
        return tuple(
            Lane(core, self.offset + base + skipped + piece.start, size - skipped)
            for (core, base, _), size in zip(self.lanes, sizes, strict=True)
        )

    def parts(self) -> Iterator[range]:
        """Yield the old bytes that make up the pieces, each packed as a layer of its own."""
        for piece in self.pieces:
            for whole, (_, base, size) in zip(self.lanes, self.slices(piece), strict=True):
                start = self.offset + whole.base
                yield range(start, start + self.kernel.header_bytes)
                yield range(base, base + size)


class Relayout:
    """A section of weights in which some cuts are packed anew, as parts of the old section.

    Those that are `moved` replace their layer's bytes, and those that are `copied` follow the end.
    """

    def __init__(self, size: int, moved: Iterable[Cut], copied: Iterable[Cut]) -> None:
        self.parts: list[range] = []
        self._firsts: dict[Cut, int] = {}
        self._old_ends, self._growth, self.size = [0], [0], 0
        for cut in sorted(moved, key=lambda cut: cut.span.start):
            self._add([range(self._old_ends[-1], cut.span.start)])
            self._firsts[cut] = self._add(cut.parts())
            self._old_ends.append(cut.span.stop)
            self._growth.append(self.size - cut.span.stop)
        self._add([range(self._old_ends[-1], size)])
        for cut in copied:
            self._add([range(whole_lines(self.size) - self.size)])  # any bytes will do as padding
            self._firsts[cut] = self._add(cut.parts())
        self._starts = list(accumulate(map(len, self.parts), initial=0))

    @property
    def has_grown(self) -> bool:
        return bool(self._growth[-1])

    def _add(self, parts: Iterable[range]) -> int:
        start, added = self.size, list(filter(None, parts))
        self.parts += added
        self.size += sum(map(len, added))
        return start

    def moved(self, offset: int) -> int:
        """Return where a byte lies now that belongs to no moved cut."""
        return offset + self._growth[bisect_right(self._old_ends, offset) - 1]

    def lanes(self, cut: Cut) -> list[Lanes]:
        """Return the lanes of each piece, from the section's start. Unpacked ones stay slices."""
        slices = list(map(cut.slices, cut.pieces))
        if cut not in self._firsts:
            return [tuple(e._replace(base=self.moved(e.base)) for e in each) for each in slices]
        header = cut.kernel.header_bytes
        sizes = [lane.size + header for each in slices for lane in each]
        bases = accumulate(sizes, initial=self._firsts[cut])
        return [tuple(Lane(e.core, next(bases), e.size + header) for e in each) for each in slices]

    def origin(self, start: int, size: int) -> Iterator[range]:
        """Yield the old bytes that some new ones are."""
        at = bisect_right(self._starts, start) - 1
        while size > 0 and at < len(self.parts):
            yield (part := self.parts[at][start - self._starts[at] :][:size])
            start, size, at = start + len(part), size - len(part), at + 1

    def chunks(self, old: FileRange) -> Iterator[bytes]:
        for part in self.parts:
            yield from old.file.chunks(old.start + part.start, old.start + part.stop)


Relayouts = Mapping[Section | None, Relayout]


class _Read(NamedTuple):
    """Bytes of a section that are read, as the lanes of a `cut` or in any other way."""

    start: int
    end: int
    cut: Cut | None


def other_readers(tasks: Iterable[Task], cuts: Mapping[Task, Cut]) -> dict[Cut, Task]:
    """Return, for each cut whose bytes cannot be rearranged, a task that reads them otherwise."""
    readers = defaultdict[Section, dict[_Read, Task]](dict)
    for task in tasks:
        for section, read in _constants_read(task.op, cuts.get(task)):
            readers[section].setdefault(read, task)
    found = {}
    for reads in readers.values():
        # In the order of their starts, a read meets an earlier one only if it meets the longest.
        longest, *others = sorted(reads, key=attrgetter("start", "end"))
        for read in others:
            if read.start < longest.end:
                found[read.cut] = reads[longest]
                found[longest.cut] = reads[read]
            longest = max(longest, read, key=attrgetter("end"))
    return {cut: task for cut, task in found.items() if cut}


def _constants_read(op: Operation, cut: Cut | None) -> Iterator[tuple[Section, _Read]]:
    """Yield each span of a weight section that a task may read."""
    if (weights := op.weights) and (buffer := weights.buffer):
        start, end = (weights.section_offset + at for at in lane_span(weights.extents))
        yield buffer.section, _Read(start, end if weights.is_sized else buffer.section.size, cut)
    for each in operands_read(op):
        if (buffer := each.buffer) and buffer.place == "weights":
            start = each.section_offset
            end = start + each.footprint.size if each.footprint else buffer.section.size
            yield buffer.section, _Read(start, end, None)


def operands_read(op: Operation) -> tuple[Operand, ...]:
    """Return a task's sources, and its table if that lies in no lane."""
    return (*op.sources, table) if (table := op.separate_table) else op.sources


def lie_end_to_end(lanes: Sequence[Lane]) -> bool:
    in_order = sorted(lanes, key=lambda lane: lane.base)
    return all(first.base + first.size == second.base for first, second in pairwise(in_order))
