from typing import Annotated, Literal

import typer

from tdtools import notch
from tdtools.cli import common
from tdtools.cli.common import ChipOption
from tdtools.cli.programs import (
    FileArgument,
    RawOption,
    SchemaOption,
    TargetOption,
    TaskOption,
    finish,
    open_program,
)
from tdtools.programs.selection import tasks_in
from tdtools.programs.show.listing import Listing
from tdtools.programs.show.tasks import tasks_dot, tasks_json, tasks_text


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    flow: Annotated[
        bool, typer.Option("--flow", help="Show what each task reads and writes, and who wrote it.")
    ] = False,
    chip: ChipOption = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: Annotated[
        Literal["text", "json", "dot"],
        typer.Option("--format", help="How to print the result; dot is a graph for Graphviz."),
    ] = "text",
) -> None:
    """List the tasks: operation, shapes, weights, the notch and the flow of data."""
    profile = notch.profile_for(chip) if chip else None
    program = open_program(path, raw, target, overlays)
    listing = Listing(program, tasks_in(program, ranges or ()), profile)
    if output == "dot":
        common.show(tasks_dot(listing))
    elif output == "json":
        common.show(tasks_json(listing, flow=flow))
    else:
        common.show(tasks_text(listing, flow=flow))
    finish(program)
