"""`tdtools tasks`: a row a task."""

from collections.abc import Iterator, Sequence
from typing import Any

from tdtools import notch
from tdtools.program import Program
from tdtools.program.tasks import Task
from tdtools.render.jsonout import errors_json
from tdtools.render.terminal import Line, Span, Styled, headings, table
from tdtools.render.values import lanes_text, standing_text


def tasks_text(program: Program, tasks: Sequence[Task]) -> Iterator[Line]:
    names = ["task", "operation", "in", "out", "weights", "lanes × bytes", "cycles", "1 MiB notch"]
    rows = [headings(*names), *map(_row, tasks)]
    if len(program.procedures) > 1:
        procedures = [*headings("procedure"), *(task.procedure for task in tasks)]
        for row, procedure in zip(rows, procedures, strict=True):
            row.insert(1, procedure)
    yield from table(rows, right=(0, len(rows[0]) - 2))
    yield Styled("Shapes are channels x height x width. Cycles are the compiler's estimate.", "dim")


def _row(task: Task) -> list[Span]:
    estimate = notch.estimate(task.lanes)
    return [
        str(task.index),
        task.operation,
        str(task.input_shape),
        str(task.output_shape),
        task.weight_format or "-",
        lanes_text(task.lanes),
        str(task.get("header.exe_cycles")),
        standing_text(estimate) if estimate and estimate.severity else "",
    ]


def tasks_json(program: Program, tasks: Sequence[Task]) -> dict[str, Any]:
    return {
        "path": program.path,
        "target": program.target,
        "tasks": map(_entry, tasks),
        "errors": errors_json([program]),
    }


def _entry(task: Task) -> dict[str, Any]:
    estimate = notch.estimate(task.lanes)
    return {
        "index": task.index,
        "procedure": task.procedure,
        "operation": task.operation,
        "input": task.input_shape._asdict(),
        "output": task.output_shape._asdict(),
        "weight_format": task.weight_format,
        "lanes": [lane._asdict() for lane in task.lanes],
        "exe_cycles": task.get("header.exe_cycles"),
        "notch": estimate.worst._asdict() if estimate and estimate.severity else None,
    }
