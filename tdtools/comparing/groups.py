"""Folds the equal differences of repeated layers into groups, for any view to show."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.program.signatures import signature_of
from tdtools.program.tasks import Task, descriptor_of

Item = TypeVar("Item")

# A resized layer moves all later weights. Beyond this many tasks, that would bury the change.
_FEW = 3


@dataclass(frozen=True)
class Groups:
    """Each group is in the order of its tasks; its first member stands for all."""

    tasks: list[list[TaskDiff]]
    splits: list[list[Split]]
    shifted: list[TaskDiff]  # their values that follow from position differ, and are left out

    @property
    def listed(self) -> list[list[TaskDiff]]:
        """Those of `tasks` that have something to show. One-sided values are only counted."""
        return [each for each in self.tasks if each[0].changes or None in each[0].tasks]


def group(diff: Diff, *, everything: bool = False) -> Groups:
    splits = diff.splits if len(diff.programs) == 2 else ()
    in_splits = {task for split in splits for task in (split.whole, *split.pieces)}
    entries = [entry for entry in diff.tasks if in_splits.isdisjoint(entry.tasks)]
    shifted = [] if everything else [e for e in entries if set(e.changes) != set(e.own_changes)]
    if len(shifted) > _FEW:
        entries = [e._replace(changes=e.own_changes) for e in entries if _has_more(e)]
    else:
        shifted = []

    def split_key(split: Split) -> Hashable:
        return diff.file_of(split.whole), tuple(map(_kind, (split.whole, *split.pieces)))

    return Groups(
        _folded(((tuple(map(_kind, e.tasks)), e.changes, e.one_sided), e) for e in entries),
        _folded((split_key(split), split) for split in splits),
        shifted,
    )


def _has_more(entry: TaskDiff) -> bool:
    return bool(entry.own_changes or entry.one_sided or None in entry.tasks)


def _folded(keyed: Iterable[tuple[Hashable, Item]]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for key, item in keyed:
        groups.setdefault(key, []).append(item)
    return list(groups.values())


def _kind(task: Task | None) -> Hashable:
    if task is None:
        return None
    return (
        task.procedure,
        signature_of(descriptor_of(task)),
        tuple([lane.size for lane in task.lanes]),
    )
