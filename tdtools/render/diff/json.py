"""Shows a diff as JSON."""

from typing import Any

from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task
from tdtools.render.jsonout import errors_json, exposure_json


def diff_json(diff: Diff) -> dict[str, Any]:
    chip = diff.options.chip
    return {
        "files": [program.path for program in diff.programs],
        "task_counts": [len(program.tasks) for program in diff.programs],
        "positional_left_out": diff.positional_left_out,
        "tasks": map(_entry, diff.tasks),
        "splits": (_split(diff, split) for split in diff.splits),
        "container": ({"name": name, "values": values} for name, values in diff.container),
        "chip": chip and {"name": chip.name, "verdict": chip.verdict},
        "estimates_for": diff.profile.estimates_for,
        "estimates": map(exposure_json, diff.estimates),
        "errors": errors_json(diff.programs),
    }


def _entry(entry: TaskDiff) -> dict[str, Any]:
    changes = [{"name": name, "values": values} for name, values in entry.changes]
    return {"indices": entry.indices, "changes": changes, "one_sided": entry.one_sided}


def _split(diff: Diff, split: Split) -> dict[str, Any]:
    def member(task: Task) -> dict[str, int]:
        return {"file": diff.file_of(task), "index": task.index}

    return {
        "axis": split.axis,
        "whole": member(split.whole),
        "pieces": list(map(member, split.pieces)),
    }
