"""Folds the equal differences of repeated layers into groups, for any view to show."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task, descriptor_of
from tdtools.program.work import work_of

Item = TypeVar("Item")

# More tasks than this that differ only by position are one line, not a list.
_FEW = 3


@dataclass(frozen=True)
class Groups:
    """Each group is in the order of its tasks; its first member stands for all."""

    tasks: list[list[TaskDiff]]
    splits: list[list[Split]]
    shifted: list[TaskDiff]  # they differ only in values that follow from position


def group(diff: Diff, *, everything: bool = False) -> Groups:
    splits = diff.splits if len(diff.programs) == 2 else ()
    in_splits = {task for split in splits for task in (split.whole, *split.pieces)}
    shifted = [entry for entry in diff.tasks if entry.only_position]
    if everything or len(shifted) <= _FEW:
        shifted = []
    entries = [
        entry
        for entry in diff.tasks
        if in_splits.isdisjoint(entry.tasks) and not (shifted and entry.only_position)
    ]

    def split_key(split: Split) -> Hashable:
        return diff.file_of(split.whole), tuple(map(_kind, (split.whole, *split.pieces)))

    return Groups(
        _folded(((tuple(map(_kind, e.tasks)), e.changes, e.one_sided), e) for e in entries),
        _folded((split_key(split), split) for split in splits),
        shifted,
    )


def _folded(keyed: Iterable[tuple[Hashable, Item]]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for key, item in keyed:
        groups.setdefault(key, []).append(item)
    return list(groups.values())


def _kind(task: Task | None) -> Hashable:
    if task is None:
        return None
    return task.procedure, work_of(descriptor_of(task)), tuple([lane.size for lane in task.lanes])
