from typing import Annotated, Literal

import typer

from tdtools.cli import common
from tdtools.cli.programs import (
    FileArgument,
    RawOption,
    SchemaOption,
    TaskOption,
    finish,
    open_program,
)
from tdtools.programs.selection import tasks_in
from tdtools.programs.show.tasks import tasks_dot, tasks_json, tasks_text


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    flow: Annotated[
        bool, typer.Option("--flow", help="Show what each task reads and writes, and who wrote it.")
    ] = False,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: Annotated[
        Literal["text", "json", "dot"],
        typer.Option("--format", help="How to print the result; dot is a graph for Graphviz."),
    ] = "text",
) -> None:
    """List the tasks: operation, shapes, weights, the notch and the flow of data."""
    program = open_program(path, raw, overlays)
    tasks = tasks_in(program, ranges or ())
    if output == "dot":
        common.show(tasks_dot(program, tasks))
    elif output == "json":
        common.show(tasks_json(program, tasks, flow=flow))
    else:
        common.show(tasks_text(program, tasks, flow=flow))
    finish(program)
