"""What every view of a diff says in the same words."""

from collections.abc import Iterator, Sequence

from tdtools import notch, wording
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.groups import Groups
from tdtools.program.tasks import Task


def tasks_title(diff: Diff, tasks: Sequence[Task]) -> str:
    title = wording.tasks([task.index for task in tasks])
    if all(len(program.procedures) == 1 for program in diff.programs):
        return title
    names = {task.procedure for task in tasks}
    return f"{wording.count(len(names), 'procedure') if len(names) > 1 else names.pop()}: {title}"


def entries_title(diff: Diff, entries: Sequence[TaskDiff]) -> str:
    """Tasks go by their index in the first file that has them."""
    return tasks_title(diff, [next(filter(None, entry.tasks)) for entry in entries])


def operations_text(entry: TaskDiff) -> str:
    return " / ".join(dict.fromkeys(task.operation for task in entry.tasks if task))


def omissions(diff: Diff, groups: Groups) -> Iterator[str]:
    """What a view without --all does not list."""
    one_sided, shifted = sum(entry.one_sided for entry in diff.tasks), len(groups.shifted)
    left_out = {
        f"{wording.count(one_sided, 'value')} that only some files have or know": one_sided,
        "ids, links and weight addresses, since tasks have moved": diff.positional_left_out,
        f"ids, links or weight addresses that differ in {shifted:,} tasks": shifted,
    }
    return (f"Not shown: {what}; --all lists them." for what, some in left_out.items() if some)


def outcome_text(diff: Diff, groups: Groups, filtered: bool) -> str:
    unpaired = sum(None in entry.tasks for entry in diff.tasks)
    changed, scope = len(diff.tasks) - unpaired, " in the chosen fields" if filtered else ""
    tasks = wording.count(len(diff.programs[0].tasks), "task")
    if unpaired:
        splits = [split for alike in groups.splits for split in alike]
        counts = {
            "split": len(splits),
            f"changed{scope}": changed,
            "not in every file": unpaired - sum(1 + len(split.pieces) for split in splits),
        }
        parts = [f"{wording.count(n, 'task')} {how}" for how, n in counts.items() if n]
        text = wording.listing(parts)
    elif changed:
        text = f"{changed:,} of {tasks} changed{scope}"
    elif diff:
        text = "No difference was found in the tasks that could be read"
    else:
        text = f"No difference{scope}, in {tasks}"
    if failed := sum(bool(program.errors) for program in diff.programs):
        return f"Incomplete: {wording.count(failed, 'file')} could not be decoded in full. {text}."
    return f"{text}."


def estimate_rows(diff: Diff) -> dict[str, list[str]]:
    """The notch findings and times of each file; nothing if no file has any."""
    sides = [notch.exposure(program.tasks) for program in diff.programs] if diff.tasks else []
    if not any(side.tasks_on_notch or side.tasks_near_notch for side in sides):
        return {}
    return {
        "kernel-dma-notch": [f"{side.tasks_on_notch:,}" for side in sides],
        "kernel-dma-near-notch": [f"{side.tasks_near_notch:,}" for side in sides],
        "time streaming weights": [wording.duration(side.time_us) for side in sides],
        "of which lost": [wording.duration(side.lost_us) for side in sides],
    }
