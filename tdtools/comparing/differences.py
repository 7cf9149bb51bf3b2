"""The diff of two or more programs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tdtools.comparing.alignment import Aligner, Row, align
from tdtools.comparing.changes import Change, Comparer
from tdtools.comparing.containers import ContainerChange, container_changes
from tdtools.comparing.identity import Identities
from tdtools.comparing.splits import Split
from tdtools.errors import UsageError
from tdtools.program import Program
from tdtools.program.selection import selector
from tdtools.program.tasks import Task, descriptor_of
from tdtools.registers.maps import RegisterMap
from tdtools.registers.names import FieldRef


class TaskDiff(NamedTuple):
    """Paired tasks that differ, or a task that some program lacks. `one_sided` counts the values
    that are left out of `changes` because only some generations have or know them.
    `own_changes` is what `changes` would be without the values that follow from position."""

    tasks: Row
    changes: tuple[Change, ...] = ()
    one_sided: int = 0
    own_changes: tuple[Change, ...] = ()

    @property
    def indices(self) -> tuple[int | None, ...]:
        return tuple(task.index if task else None for task in self.tasks)


@dataclass(frozen=True, eq=False)
class Diff:
    """Falsy if the tasks are the same, and all were decoded. The container does not count."""

    programs: tuple[Program, ...]
    tasks: tuple[TaskDiff, ...] = field(repr=False)
    splits: tuple[Split, ...] = field(repr=False)
    container: tuple[ContainerChange, ...] = field(repr=False)
    positional_left_out: bool

    def __bool__(self) -> bool:
        return bool(self.tasks) or any(program.errors for program in self.programs)

    def file_of(self, task: Task) -> int:
        """The position in `programs` of the one that has this task."""
        place = slice(task.index, task.index + 1)
        return next(n for n, program in enumerate(self.programs) if task in program.tasks[place])


def diff(
    *programs: Program,
    fields: Iterable[str] = (),
    ignore: Iterable[str] = (),
    everything: bool = False,
) -> Diff:
    """Compare the values that match a pattern of `fields` (or all) and none of `ignore`.

    Unless `everything` is set, values that follow from position are left out if tasks have moved,
    and values that only some generations have or know are only counted.
    """
    if len(programs) < 2 or not all(isinstance(program, Program) for program in programs):
        raise UsageError("a diff needs two or more programs, as tdtools.load returns them")
    return diff_aligned(programs, align, fields, ignore, everything)


def diff_aligned(
    programs: tuple[Program, ...],
    aligner: Aligner,
    fields: Iterable[str],
    ignore: Iterable[str],
    everything: bool,
) -> Diff:
    """As `diff`, with the tasks paired by `aligner`."""
    identities = Identities()
    numbers = {task: identities.number(descriptor_of(task)) for p in programs for task in p.tasks}
    rows, splits = aligner(programs, numbers.__getitem__)
    left_out = not everything and any(None in row for row in rows)
    compare = _RowComparer(selector(programs, fields, ignore), identities, numbers)
    mixed = not everything and len({program.schema for program in programs}) > 1
    shown: Callable[[Sequence[Change]], tuple[Change, ...]] = _two_sided if mixed else tuple
    differing = []
    for row in rows:
        own = compare.own_changes(row)
        changes = own if left_out else compare.changes(row)
        if changes or None in row:
            listed = shown(changes)
            differing.append(TaskDiff(row, listed, len(changes) - len(listed), shown(own)))
    return Diff(programs, tuple(differing), tuple(splits), container_changes(programs), left_out)


class _RowComparer:
    """What does not follow from position is compared once for each kind of layer."""

    def __init__(
        self, wanted: Callable[[FieldRef], bool], identities: Identities, numbers: dict[Task, int]
    ) -> None:
        self._numbers = numbers
        own = Comparer(lambda value: value.field.positional is not True and wanted(value))
        self._own = cache(lambda kinds: tuple(own.changes(list(map(identities.task, kinds)))))
        self._position = Comparer(lambda value: bool(value.field.positional) and wanted(value))

    def own_changes(self, row: Row) -> tuple[Change, ...]:
        """A field with a positional part still counts for the rest."""
        kinds = tuple([self._numbers[task] for task in row if task])
        return _widened(self._own(kinds), row) if len(set(kinds)) > 1 else ()

    def changes(self, row: Row) -> tuple[Change, ...]:
        tasks = [descriptor_of(task) for task in row if task]
        if len({(task.layout, task.bits) for task in tasks}) == 1:
            return ()
        schemas = [task.layout.schema for task in tasks]
        fixed = (c for c in self.own_changes(row) if not _is_positional(c.name, schemas))
        return (*fixed, *_widened(tuple(self._position.changes(tasks)), row))


def _is_positional(name: str, schemas: Sequence[RegisterMap]) -> bool:
    return any(value.field.positional for each in schemas if (value := each.find(name)))


def _widened(changes: tuple[Change, ...], row: Row) -> tuple[Change, ...]:
    """With None for the programs that lack the task."""

    def widen(values: tuple[int | None, ...]) -> tuple[int | None, ...]:
        remaining = iter(values)
        return tuple(next(remaining) if task else None for task in row)

    return tuple(Change(name, widen(each)) for name, each in changes) if None in row else changes


def _two_sided(changes: Sequence[Change]) -> tuple[Change, ...]:
    return tuple(change for change in changes if len(set(change.values) - {None}) > 1)
