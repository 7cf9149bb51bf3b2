"""Compares the values of paired tasks, by name."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import compress
from typing import NamedTuple

from tdtools.comparing.alignment import Row
from tdtools.descriptors.descriptor import Descriptor, depends_on
from tdtools.descriptors.layouts import Layout
from tdtools.program import Program
from tdtools.program.lanes import active_lanes
from tdtools.program.tasks import descriptor_of
from tdtools.registers.fields import WORD_BITS
from tdtools.registers.maps import RegisterMap
from tdtools.registers.names import FieldRef, Word

_LANE_BASE = "kernel_dma.coeff_base"


class ValueChange(NamedTuple):
    """A value that differs, with one number per program.

    A number is None if the program lacks the task or the field, or if the value is not written and
    has no known default.
    """

    name: str
    values: tuple[int | None, ...]


class RowComparer:
    """Finds the changes in rows of tasks, among the values that `wanted` accepts.

    Tasks that are equal but for the values that follow from position have one number in `kinds`, so
    that the rest is compared only once per kind of task.
    """

    def __init__(self, programs: Sequence[Program], wanted: Callable[[FieldRef], bool]) -> None:
        numbers: dict[tuple[Layout, int], int] = {}
        self.kinds = {
            task: numbers.setdefault(_without_position(descriptor_of(task)), len(numbers))
            for program in programs
            for task in program.tasks
        }
        keys = list(numbers)
        own = _ValueComparer(lambda value: value.field.positional is not True and wanted(value))
        self._own = cache(
            lambda kinds: tuple(own.changes([Descriptor.from_bits(*keys[n]) for n in kinds]))
        )
        self._positional = _ValueComparer(lambda v: bool(v.field.positional) and wanted(v))

    def own_changes(self, row: Row) -> tuple[ValueChange, ...]:
        """Return the changes that do not follow from position, be it in only a part of a field."""
        kinds = tuple([self.kinds[task] for task in row if task])
        return _widened(self._own(kinds), row) if len(set(kinds)) > 1 else ()

    def changes(self, row: Row) -> tuple[ValueChange, ...]:
        """Return all the changes."""
        tasks = [descriptor_of(task) for task in row if task]
        if len({(task.layout, task.bits) for task in tasks}) == 1:
            return ()
        schemas = [task.layout.schema for task in tasks]
        fixed = (c for c in self.own_changes(row) if not _is_positional(c.name, schemas))
        return (*fixed, *_widened(tuple(self._positional.changes(tasks)), row))


def without_repeats(changes: tuple[ValueChange, ...], row: Row) -> tuple[ValueChange, ...]:
    """Return the changes, but for those of `unnamed` bits that the others also give by name."""
    schema = descriptor_of(next(filter(None, row))).layout.schema
    named: Counter[str] = Counter()
    for name, _ in changes:
        value = schema.find(name)
        if value and value.field.also_unnamed:
            named[value.word.unnamed.name] |= value.field.mask

    def is_repeat(name: str, values: tuple[int | None, ...]) -> bool:
        rest = (None if v is None else v & ~named[name] for v in compress(values, row))
        return name in named and len(set(rest)) == 1

    return tuple(change for change in changes if not is_repeat(*change))


def _is_positional(name: str, schemas: Sequence[RegisterMap]) -> bool:
    return any(value.field.positional for each in schemas if (value := each.find(name)))


def _widened(changes: tuple[ValueChange, ...], row: Row) -> tuple[ValueChange, ...]:
    """Return the changes with None for each program that lacks the task."""

    def widen(values: tuple[int | None, ...]) -> tuple[int | None, ...]:
        remaining = iter(values)
        return tuple(next(remaining) if task else None for task in row)

    return (
        tuple(ValueChange(name, widen(each)) for name, each in changes) if None in row else changes
    )


def _without_position(task: Descriptor) -> tuple[Layout, int]:
    """Return a task's layout and bits, with all that follows from position set to 0."""
    kept, bases_move = _position_in(task.layout)
    return task.layout, (task.bits & kept) - (_common_base(task) if bases_move else 0)


@lru_cache(1 << 14)
def _position_in(layout: Layout) -> tuple[int, bool]:
    """Return the bits that do not follow from position, and whether the lanes' bases partly do."""
    kept = ~layout.mask(lambda value: value.field.positional is True)
    return kept, layout.schema.values[f"{_LANE_BASE}[0]"].field.positional == "common part"


@depends_on([_LANE_BASE, "kernel_dma.coeff_enable"])
def _common_base(task: Descriptor) -> int:
    """Return the lowest base of an active lane, placed in the bits of every active lane's base."""
    lanes = active_lanes(task)
    lowest, bits = min((lane.base for lane in lanes), default=0), 0
    for lane in lanes:
        value = task.layout.schema.values[f"{_LANE_BASE}[{lane.core}]"]
        if (position := task.layout.positions.get(value.word)) is not None:
            bits |= lowest // value.field.scale << value.field.lsb + position * WORD_BITS
    return bits


class _Name(NamedTuple):
    name: str
    fields: tuple[FieldRef | None, ...]  # in each task's generation
    only_if_set: bool


class _Step(NamedTuple):
    """These names are compared, unless the tasks have equal words at `positions`."""

    positions: tuple[int, ...] | None
    names: list[_Name]


class _ValueComparer:
    """Compares descriptors by a plan that is made once per combination of layouts."""

    def __init__(self, wanted: Callable[[FieldRef], bool]) -> None:
        self._wanted = wanted
        self._plan = lru_cache(1 << 10)(self._make_plan)
        self._names_in = cache(lambda word, schemas: self._names(_values_in(word), schemas))

    def changes(self, tasks: Sequence[Descriptor]) -> Iterator[ValueChange]:
        words = [task.words.tolist() for task in tasks]
        for positions, names in self._plan(tuple(task.layout for task in tasks)):
            if positions and len(set(map(list.__getitem__, words, positions))) == 1:
                continue
            for name, fields, only_if_set in names:
                pairs = zip(tasks, fields, strict=True)
                values = tuple([task.read(value) if value else None for task, value in pairs])
                if len(set(values)) > 1 and (any(values) or not only_if_set):
                    yield ValueChange(name, values)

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
