"""Compares the values of paired tasks, by name."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from tdtools.descriptors.descriptor import Descriptor
from tdtools.descriptors.layouts import Layout
from tdtools.registers.maps import RegisterMap
from tdtools.registers.names import FieldRef, Word


class Change(NamedTuple):
    """One value a program: None if the program lacks the task or the field, or if the value is
    not written and has no known default."""

    name: str
    values: tuple[int | None, ...]


class _Name(NamedTuple):
    name: str
    meanings: tuple[FieldRef | None, ...]  # in each task's generation
    only_if_set: bool


class _Step(NamedTuple):
    """Names to compare, unless the tasks have equal words at `positions`."""

    positions: tuple[int, ...] | None
    names: list[_Name]


class Comparer:
    """Finds the changes among the values that `wanted` accepts."""

    def __init__(self, wanted: Callable[[FieldRef], bool]) -> None:
        self._wanted = wanted
        self._plan = lru_cache(1 << 10)(self._make_plan)
        self._names_in = cache(lambda word, schemas: self._names(_values_in(word), schemas))

    def changes(self, tasks: Sequence[Descriptor]) -> Iterator[Change]:
        words = [task.words.tolist() for task in tasks]
        for positions, names in self._plan(tuple(task.layout for task in tasks)):
            if positions and len(set(map(list.__getitem__, words, positions))) == 1:
                continue
            for name, meanings, only_if_set in names:
                pairs = zip(tasks, meanings, strict=True)
                values = tuple([task.read(value) if value else None for task, value in pairs])
                if len(set(values)) > 1 and (any(values) or not only_if_set):
                    yield Change(name, values)

    def _make_plan(self, layouts: tuple[Layout, ...]) -> list[_Step]:
        schemas = tuple(layout.schema for layout in layouts)
        words = dict.fromkeys(word for layout in layouts for word in layout.positions)
        others = [value for layout in layouts for value in layout.head_values]
        if len(set(schemas)) == 1:
            named = ((word, self._names_in(word, schemas)) for word in words)
            steps = [_Step(_positions(word, layouts), names) for word, names in named if names]
            return [*steps, _Step(None, self._names(others, schemas))]
        # Across generations equal words prove nothing, and the same silence may mean other values.
        written = [value for word in words for value in _values_in(word)]
        others += (
            v
            for each in dict.fromkeys(schemas)
            for v in each.values.values()
            if v.default is not None
        )
        return [_Step(None, self._names(written + others, schemas))]

    def _names(self, values: Sequence[FieldRef], schemas: Sequence[RegisterMap]) -> list[_Name]:
        # Where generations differ on whether a value follows from position, it does.
        positional = [value for value in values if value.field.positional]
        by_name = {value.name: value for value in (*values, *positional)}
        return [
            _Name(name, tuple(each.find(name) for each in schemas), value is value.word.unnamed)
            for name, value in by_name.items()
            if self._wanted(value)
        ]


def _values_in(word: Word) -> tuple[FieldRef, ...]:
    return (*word.fields, word.unnamed) if word.register.unnamed.mask else word.fields


def _positions(word: Word, layouts: tuple[Layout, ...]) -> tuple[int, ...] | None:
    positions = tuple(layout.positions[word] for layout in layouts if word in layout.positions)
    return positions if len(positions) == len(layouts) else None
