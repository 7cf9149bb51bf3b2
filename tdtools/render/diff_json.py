"""`tdtools diff` as JSON."""

from typing import Any

from tdtools import notch
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task
from tdtools.render.jsonout import errors_json, exposure_json


def diff_json(diff: Diff) -> dict[str, Any]:
    return {
        "files": [program.path for program in diff.programs],
        "task_counts": [len(program.tasks) for program in diff.programs],
        "positional_left_out": diff.positional_left_out,
        "tasks": map(_entry, diff.tasks),
        "splits": (_split(diff, split) for split in diff.splits),
        "container": (change._asdict() for change in diff.container),
        "estimates_for": notch.ESTIMATES_FOR,
        "estimates": (exposure_json(notch.exposure(program.tasks)) for program in diff.programs),
        "errors": errors_json(diff.programs),
    }


def _entry(entry: TaskDiff) -> dict[str, Any]:
    changes = [change._asdict() for change in entry.changes]
    return {"indices": entry.indices, "changes": changes, "one_sided": entry.one_sided}


def _split(diff: Diff, split: Split) -> dict[str, Any]:
    def place(task: Task) -> dict[str, int]:
        return {"file": diff.file_of(task), "index": task.index}

    return {
        "axis": split.axis,
        "whole": place(split.whole),
        "pieces": list(map(place, split.pieces)),
    }
