"""Folds the elements of an array, such as the lanes, into runs with equal values or equal steps."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from tdtools.programs.registers.fields import FieldRef

_MIN_PROGRESSION = 3


class Run(NamedTuple):
    """Neighbouring elements of an array, or one value alone, with a row of numbers for each."""

    values: Sequence[FieldRef]
    rows: Sequence[Sequence[int | None]]

    @property
    def name(self) -> str:
        first, last = self.values[0], self.values[-1]
        return (
            first.name if first is last else f"{first.array}[{first.word.index}-{last.word.index}]"
        )

    def formula(self, column: int) -> str | None:
        """Return a column as "i*0x800" or "0x40+i*0x800", or None if it is constant."""
        first, last = self.rows[0][column], self.rows[-1][column]
        if first == last or first is None or last is None:
            return None
        step = (last - first) // (len(self.rows) - 1)
        start = first - step * (self.values[0].word.index or 0)
        return f"{start:#x}{'-' if step < 0 else '+'}i*{abs(step):#x}".removeprefix("0x0+")


def fold(items: Iterable[tuple[FieldRef, Sequence[int | None]]]) -> Iterator[Run]:
    """Yield runs of an array's elements in which each column is constant or has equal steps."""
    arrays: dict[str, list[tuple[FieldRef, Sequence[int | None]]]] = {}
    for item in items:
        arrays.setdefault(item[0].array, []).append(item)
    for elements in arrays.values():
        elements.sort(key=lambda item: item[0].word.index or 0)
        while elements:
            length = _run_length(elements)
            yield Run(*zip(*elements[:length], strict=True))
            del elements[:length]


def _run_length(elements: Sequence[tuple[FieldRef, Sequence[int | None]]]) -> int:
    def step(a: int | None, b: int | None) -> int | None:
        if a == b:
            return 0
        return None if a is None or b is None else b - a

    steps = (
        [*map(step, before, after)] if (a.word.index or 0) + 1 == b.word.index else [None]
        for (a, before), (b, after) in pairwise(elements)
    )
    for first, equal in groupby(steps):
        length = 1 + sum(1 for _ in equal)
        return 1 if None in first or (any(first) and length < _MIN_PROGRESSION) else length
    return 1
