"""The diff of two or more programs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tdtools.comparing.alignment import Row, align
from tdtools.comparing.changes import Change, Comparer
from tdtools.comparing.containers import ContainerChange, container_changes
from tdtools.comparing.identity import Identities
from tdtools.comparing.splits import Split
from tdtools.errors import UsageError
from tdtools.program import Program
from tdtools.program.selection import selector
from tdtools.program.tasks import Task, descriptor_of
from tdtools.registers.names import Value


class TaskDiff(NamedTuple):
    """Paired tasks that differ, or a task that some program lacks. `one_sided` counts the values
    that are left out of `changes` because only some generations have or know them.
    `only_position` says that the tasks do the same work, and differ in ids or addresses."""

    tasks: Row
    changes: tuple[Change, ...] = ()
    one_sided: int = 0
    only_position: bool = False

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
    identities = Identities()
    numbers = {task: identities.number(descriptor_of(task)) for p in programs for task in p.tasks}
    rows, splits = align(programs, numbers.__getitem__)
    left_out = not everything and any(None in row for row in rows)
    compare = _RowComparer(selector(programs, fields, ignore), identities, numbers, left_out)
    mixed = not everything and len({program.schema for program in programs}) > 1
    differing = []
    for row in rows:
        changes = compare(row)
        if changes or None in row:
            shown = _two_sided(changes) if mixed else changes
            alike = len({task and numbers[task] for task in row}) == 1
            differing.append(TaskDiff(row, shown, len(changes) - len(shown), alike))
    return Diff(programs, tuple(differing), tuple(splits), container_changes(programs), left_out)


class _RowComparer:
    """What does not follow from position is compared once for each kind of layer."""

    def __init__(
        self,
        wanted: Callable[[Value], bool],
        identities: Identities,
        numbers: dict[Task, int],
        positional_left_out: bool,
    ) -> None:
        # Left out, a field with a positional part still counts for the rest.
        fixed = (False, "common part") if positional_left_out else (False,)
        work = Comparer(lambda value: value.field.positional in fixed and wanted(value))
        self._work = cache(lambda kinds: tuple(work.changes(list(map(identities.task, kinds)))))
        self._position = Comparer(lambda value: bool(value.field.positional) and wanted(value))
        self._numbers = numbers
        self._left_out = positional_left_out

    def __call__(self, row: Row) -> tuple[Change, ...]:
        tasks = [task for task in row if task]
        kinds = tuple(map(self._numbers.__getitem__, tasks))
        alike = len(set(kinds)) == 1
        changes: tuple[Change, ...] = () if alike else self._work(kinds)
        if not self._left_out and not (alike and len({task.raw for task in tasks}) == 1):
            changes += tuple(self._position.changes(list(map(descriptor_of, tasks))))
        return changes if len(tasks) == len(row) else _widened(changes, row)


def _widened(changes: Sequence[Change], row: Row) -> tuple[Change, ...]:
    """With None for the programs that lack the task."""

    def widen(values: tuple[int | None, ...]) -> tuple[int | None, ...]:
        remaining = iter(values)
        return tuple(next(remaining) if task else None for task in row)

    return tuple(Change(name, widen(values)) for name, values in changes)


def _two_sided(changes: Sequence[Change]) -> tuple[Change, ...]:
    return tuple(change for change in changes if len(set(change.values) - {None}) > 1)
