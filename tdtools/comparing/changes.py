"""Compares the values of paired tasks, by name."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from tdtools.hwx.descriptors import Descriptor
from tdtools.hwx.layouts import Layout
from tdtools.registers.names import Value


class Change(NamedTuple):
    """One value a program: None if the program lacks the task or the field, or if the value is
    not written and has no known default."""

    name: str
    values: tuple[int | None, ...]


class _Name(NamedTuple):
    name: str
    meanings: tuple[Value | None, ...]  # in each task's generation
    positions: tuple[int, ...] | None  # of its word in each task, if equal words prove equal values
    only_if_set: bool


class Comparer:
    """Finds the changes among the values that `wanted` accepts, in the order of the first task."""

    def __init__(self, wanted: Callable[[Value], bool]) -> None:
        self._wanted = wanted
        self._plan = lru_cache(1 << 10)(self._make_plan)

    def changes(self, tasks: Sequence[Descriptor]) -> Iterator[Change]:
        words = [task.words.tolist() for task in tasks]
        for positions, names in self._plan(tuple(task.layout for task in tasks)):
            if positions and len(set(map(list.__getitem__, words, positions))) == 1:
                continue
            for name, meanings, _, only_if_set in names:
                values = tuple(
                    [
                        task.read(value) if value else None
                        for task, value in zip(tasks, meanings, strict=True)
                    ]
                )
                if len(set(values)) > 1 and (any(values) or not only_if_set):
                    yield Change(name, values)

    def _make_plan(
        self, layouts: tuple[Layout, ...]
    ) -> list[tuple[tuple[int, ...] | None, list[_Name]]]:
        one_schema = len({layout.schema for layout in layouts}) == 1
        found: dict[str, Value] = {}
        for layout in dict.fromkeys(layouts):
            for value in _values_of(layout, with_defaults=not one_schema):
                found.setdefault(value.name, value)
        names = [
            _Name(
                name,
                tuple(layout.schema.find(name) for layout in layouts),
                _positions(value, layouts) if one_schema else None,
                only_if_set=value is value.word.unnamed,
            )
            for name, value in found.items()
            if self._wanted(value)
        ]
        return [(key, list(group)) for key, group in groupby(names, lambda name: name.positions)]


def _values_of(layout: Layout, with_defaults: bool) -> Iterator[Value]:
    for word in layout.positions:
        yield from word.fields
        if word.register.unnamed.mask:
            yield word.unnamed
        yield from (value for value in (word.slot, word.head_bits) if value in layout.head_values)
    if with_defaults:  # two generations may read the same silence differently
        yield from (value for value in layout.schema.values.values() if value.default is not None)


def _positions(value: Value, layouts: tuple[Layout, ...]) -> tuple[int, ...] | None:
    if value.in_head or any(value.word not in layout.positions for layout in layouts):
        return None
    return tuple(layout.positions[value.word] for layout in layouts)
