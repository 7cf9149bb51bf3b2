import sys
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import (
    FieldOption,
    FileArgument,
    RawOption,
    SchemaOption,
    TargetOption,
    TaskOption,
    finish,
    open_program,
)
from tdtools.output.terminal import has_colour
from tdtools.programs.selection import selector, tasks_in
from tdtools.programs.show.dump import fields_text, packets_text
from tdtools.programs.show.dump_json import dump_json


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    fields: FieldOption = None,
    packets: Annotated[bool, typer.Option("--packets", help="Show the raw packets.")] = False,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = "text",
) -> None:
    """Show every register and field that the tasks write."""
    program = open_program(path, raw, target, overlays)
    tasks = tasks_in(program, ranges or ())
    wanted = selector([program], common.split_commas(fields)) if fields else None
    if output == "json":
        common.show(dump_json(program, tasks, wanted, packets=packets))
    elif packets:
        common.show(packets_text(tasks, wanted, colour=has_colour(sys.stdout)))
    else:
        common.show(fields_text(program, tasks, wanted, colour=has_colour(sys.stdout)))
    finish(program)
