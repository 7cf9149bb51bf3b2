"""Shows a diff as JSON."""

from typing import Any

from tdtools.comparing.alignment import Row
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.comparing.weights import TaskWeights, Weights
from tdtools.program.tasks import Task
from tdtools.render.jsonout import exposure_json


def diff_json(diff: Diff) -> dict[str, Any]:
    chip = diff.options.chip
    return {
        "files": [program.path for program in diff.programs],
        "task_counts": [len(program.tasks) for program in diff.programs],
        "positional_left_out": diff.positional_left_out,
        "tasks": map(_entry, diff.tasks),
        "splits": (_split(diff, split) for split in diff.splits),
        "container": ({"name": name, "values": values} for name, values in diff.container),
        "weights": diff.weights and _weights(diff.weights),
        "chip": chip and {"name": chip.name, "verdict": chip.verdict},
        "estimates_for": diff.profile.estimates_for,
        "estimates": map(exposure_json, diff.estimates),
        "errors": [{"path": error.path, "message": error.message} for error in diff.errors],
    }


def _entry(entry: TaskDiff) -> dict[str, Any]:
    changes = [{"name": name, "values": values} for name, values in entry.changes]
    return {
        "indices": entry.indices,
        "layers": _layers(entry.tasks),
        "changes": changes,
        "one_sided": entry.one_sided,
    }


def _layers(row: Row) -> list[tuple[str, ...] | None]:
    return [task.layers if task else None for task in row]


def _weights(weights: Weights) -> dict[str, Any]:
    return {
        "same": weights.same,
        "differing": weights.differing,
        "not_compared": weights.not_compared,
        "unpaired": weights.unpaired,
        "compared_bytes": weights.compared_bytes,
        "tasks": list(map(_task_weights, weights.tasks)),
    }


def _task_weights(entry: TaskWeights) -> dict[str, Any]:
    return {
        "indices": entry.indices,
        "layers": _layers(entry.tasks),
        "differing": entry.differing,
        "resized": entry.resized,
        "not_compared": entry.not_compared,
        "reasons": entry.reasons,
        "compared_bytes": entry.compared_bytes,
        "differing_bytes": entry.differing_bytes,
        "first_difference": entry.first_difference,
    }


def _split(diff: Diff, split: Split) -> dict[str, Any]:
    def member(task: Task) -> dict[str, Any]:
        return {"file": diff.file_of(task), "index": task.index, "layers": task.layers}

    return {
        "axis": split.axis,
        "whole": member(split.whole),
        "pieces": list(map(member, split.pieces)),
    }
