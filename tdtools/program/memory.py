"""Remembers which task last wrote each byte of one buffer."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from sortedcontainers import SortedList  # type: ignore[import-untyped]

from tdtools.program.ports import Axis, Footprint

_ENDLESS = 1 << 64


class History(NamedTuple):
    """The tasks that last wrote a span, or None if they are unknown, and the unwritten parts."""

    producers: tuple[int, ...] | None
    gaps: tuple[range, ...] = ()


_UNKNOWN = History(None)
_NEVER_WRITTEN = History(())


# A span's last writer is a task's index, a group of interleaved writes, or None if it is in doubt.
Writer: TypeAlias = "int | _Interleaved | None"


class Memory:
    """Disjoint spans of bytes, each with its last writer.

    Bases are multiples of `line_bytes`, so a shorter gap is only padding and is not reported.
    """

    __slots__ = ("_bounds", "_line_bytes", "_spans", "_starts", "_wide_read")

    def __init__(self, line_bytes: int) -> None:
        self._line_bytes = line_bytes
        self._starts = SortedList()
        self._spans: dict[int, tuple[int, Writer]] = {}
        self._bounds = _ENDLESS, 0
        # Many tasks may read one tensor that many tasks wrote, and they can share the answer.
        self._wide_read: tuple[int, Footprint, History] | None = None

    @property
    def is_empty(self) -> bool:
        return not self._spans

    def write(self, task: int, start: int, footprint: Footprint | None) -> None:
        """Record a write. One of unknown size leaves everything after its first byte in doubt."""
        if footprint is None:
            self._assign(start, start + 1, task)
            self._assign(start + 1, _ENDLESS, None)
            return
        end = start + footprint.size
        if footprint.axes and footprint.axes[-1].stride - footprint.item_bytes >= self._line_bytes:
            group = self._interleaved(start, end, footprint.axes[-1])
            group.write(task, start, footprint.item_bytes)
            self._assign(start, end, group)
        else:
            self._assign(start, end, task)

    def read(self, start: int, footprint: Footprint | None) -> History:
        """Return the history of the bytes that a read touches."""
        if footprint is None:
            return self._read_unknown_size(start)
        end = start + footprint.size
        last, writer = self._spans.get(start, (0, None))
        if last >= end:
            return _history(writer, start, footprint)
        if self._wide_read and self._wide_read[:2] == (start, footprint):
            return self._wide_read[2]
        found, gaps, position = set(), [], start
        overlapping = self._overlapping(start, end)
        for first in overlapping:
            if first - position >= self._line_bytes:
                gaps.append(range(position, first))
            position, writer = self._spans[first]
            found.add(writer)
        if end - position >= self._line_bytes:
            gaps.append(range(position, end))
        producers: set[int] = set()
        for writer in found:
            history = _history(writer, start, footprint)
            if history.producers is None:
                return _UNKNOWN
            producers.update(history.producers)
        history = History(tuple(sorted(producers)), tuple(gaps))
        if len(overlapping) > 2:
            self._wide_read = start, footprint, history
        return history

    def writers_at(self, position: int) -> tuple[int, ...]:
        """Return the task that last wrote one byte, if there is one and it is known."""
        found = self._overlapping(position, position + 1)
        writer = self._spans[found[0]][1] if found else None
        return _history(writer, position, Footprint.dense(1)).producers or ()

    def _read_unknown_size(self, start: int) -> History:
        """Return the history that a read from `start` has, if it is the same for every size."""
        if start >= self._bounds[1]:
            return _NEVER_WRITTEN
        first = self._starts[-1]
        writer = self._spans[first][1]
        return History((writer,)) if first <= start and isinstance(writer, int) else _UNKNOWN

    def _interleaved(self, start: int, end: int, axis: Axis) -> "_Interleaved":
        """Return the group of writes that a new one lies between, or else a new group."""
        for first in self._overlapping(start, end):
            group = self._spans[first][1]
            if isinstance(group, _Interleaved) and group.takes(start, axis):
                return group
        return _Interleaved(start, axis)

    def _overlapping(self, start: int, end: int) -> list[int]:
        """Return the starts of the spans that reach into a range, in ascending order."""
        found = []
        if start < self._bounds[1] and end > self._bounds[0]:
            for first in self._starts.irange(maximum=end - 1, reverse=True):
                if self._spans[first][0] <= start:
                    break
                found.append(first)
        return found[::-1]

    def _assign(self, start: int, end: int, writer: Writer) -> None:
        if (wide := self._wide_read) and start < wide[0] + wide[1].size and wide[0] < end:
            self._wide_read = None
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


def _history(writer: Writer, start: int, footprint: Footprint) -> History:
    """Return the history of a read, as far as it lies in one writer's span."""
    if isinstance(writer, int):
        return History((writer,))
    return writer.read(start, footprint) if writer else _UNKNOWN


class _Interleaved:
    """Writes that leave room for each other, so that their spans overlap and their bytes do not.

    A concatenation of channels does this when rows are the outer axis. The writes share that axis,
    so one step of it shows who wrote what.
    """

    __slots__ = ("_axis", "_pending", "_start", "_step")

    def __init__(self, start: int, axis: Axis) -> None:
        self._start, self._axis = start, axis
        self._pending: list[tuple[int, int, int]] = []
        # Most groups have one write, which is read back whole. They never need a memory.
        self._step: Memory | None = None

    def takes(self, start: int, axis: Axis) -> bool:
        """Return whether a write has this group's outer axis, and begins in its first step."""
        return axis[1:] == self._axis[1:] and abs(start - self._start) < axis.stride

    def write(self, task: int, start: int, item_bytes: int) -> None:
        self._pending.append((task, start, item_bytes))

    def read(self, start: int, footprint: Footprint) -> History:
        """Return who wrote the part of each step that a read touches."""
        in_step = bool(footprint.axes) and footprint.axes[-1].stride == self._axis.stride
        size = footprint.item_bytes if in_step else footprint.size
        if self._pending and self._pending[-1][1:] == (start, size):
            return History(self._pending[-1][:1])
        self._step = step = self._step or Memory(1)
        for task, *place in self._pending:
            for part in self._within_step(*place):
                step.write(task, *part)
        self._pending.clear()
        parts = (step.read(*part).producers for part in self._within_step(start, size))
        producers = {task for part in parts for task in part or ()}
        # What lay between the group's writes before they came is not remembered.
        return History(tuple(sorted(producers))) if producers else _UNKNOWN

    def _within_step(self, start: int, size: int) -> Iterator[tuple[int, Footprint]]:
        """Yield a range modulo the stride, in two parts if it wraps round."""
        stride = self._axis.stride
        first, size = start % stride, min(size, stride)
        yield first, Footprint.dense(min(size, stride - first))
        if first + size > stride:
            yield 0, Footprint.dense(first + size - stride)
