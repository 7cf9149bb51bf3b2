"""Remembers which task last wrote each byte of one buffer."""

from typing import NamedTuple

from sortedcontainers import SortedList  # type: ignore[import-untyped]

_ENDLESS = 1 << 64


class History(NamedTuple):
    """The tasks that last wrote a span, or None if they are unknown, and the unwritten parts."""

    producers: tuple[int, ...] | None
    gaps: tuple[range, ...] = ()


UNKNOWN_HISTORY = History(None)
NEVER_WRITTEN = History(())


class Memory:
    """Disjoint spans of bytes, each with the history that a read of it would have."""

    def __init__(self) -> None:
        self._starts = SortedList()
        self._spans: dict[int, tuple[int, History]] = {}
        # Many tasks may read one tensor that many tasks wrote, and they can share the answer.
        self._wide_read = 0, 0, NEVER_WRITTEN

    @property
    def is_empty(self) -> bool:
        return not self._spans

    def write(self, task: int, start: int, size: int | None) -> None:
        """Record a write. One of unknown size leaves everything after its first byte in doubt."""
        self._assign(start, start + (size or 1), History((task,)))
        if size is None:
            self._assign(start + 1, _ENDLESS, UNKNOWN_HISTORY)

    def read(self, start: int, size: int | None) -> History:
        """Return the history of a span."""
        if size is None:
            return self._read_unknown_size(start)
        end = start + size
        span = self._spans.get(start)
        if span and span[0] >= end:
            return span[1]
        if self._wide_read[:2] == (start, end):
            return self._wide_read[2]
        producers: set[int] = set()
        gaps, position = [], start
        overlapping = self._overlapping(start, end)
        for first in overlapping:
            last, history = self._spans[first]
            if history.producers is None:
                return UNKNOWN_HISTORY
            producers.update(history.producers)
            if first > position:
                gaps.append(range(position, first))
            position = last
        if position < end:
            gaps.append(range(position, end))
        history = History(tuple(sorted(producers)), tuple(gaps))
        if len(overlapping) > 2:
            self._wide_read = start, end, history
        return history

    def _read_unknown_size(self, start: int) -> History:
        """Return the history that a read from `start` has, if it is the same for every size."""
        if self.is_empty or self._spans[self._starts[-1]][0] <= start:
            return NEVER_WRITTEN
        return self._spans[self._starts[-1]][1] if self._starts[-1] <= start else UNKNOWN_HISTORY

    def _overlapping(self, start: int, end: int) -> list[int]:
        """Return the starts of the spans that reach into a range, in ascending order."""
        found = []
        for first in self._starts.irange(maximum=end - 1, reverse=True):
            if self._spans[first][0] <= start:
                break
            found.append(first)
        return found[::-1]

    def _assign(self, start: int, end: int, history: History) -> None:
        if start < self._wide_read[1] and self._wide_read[0] < end:
            self._wide_read = 0, 0, NEVER_WRITTEN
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
        self._spans[start] = end, history
