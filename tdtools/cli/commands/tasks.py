from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FileArgument, RawOption, SchemaOption, TaskOption
from tdtools.programs.program import Program, Task
from tdtools.programs.selection import tasks_in
from tdtools.programs.show.tasks import tasks_dot, tasks_json, tasks_text


class TasksFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    DOT = "dot"


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    flow: Annotated[
        bool, typer.Option("--flow", help="Show what each task reads and writes, and who wrote it.")
    ] = False,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: Annotated[
        TasksFormat,
        typer.Option("--format", help="How to print the result; dot is a graph for Graphviz."),
    ] = TasksFormat.TEXT,
) -> None:
    """List the tasks: operation, shapes, weights, the notch and the flow of data."""
    views: dict[TasksFormat, Callable[[Program, Sequence[Task]], common.View]] = {
        TasksFormat.TEXT: partial(tasks_text, flow=flow),
        TasksFormat.JSON: partial(tasks_json, flow=flow),
        TasksFormat.DOT: tasks_dot,
    }
    program = common.open_program(path, raw, overlays)
    common.show(views[output](program, tasks_in(program, ranges or ())))
    common.finish(program)
