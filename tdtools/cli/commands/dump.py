import sys
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import (
    FieldOption,
    FileArgument,
    Format,
    FormatOption,
    RawOption,
    SchemaOption,
    TaskOption,
)
from tdtools.program.selection import selector, tasks_in
from tdtools.render.dump import dump_json, fields_text, packets_text
from tdtools.render.terminal import has_colour


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    fields: FieldOption = None,
    packets: Annotated[bool, typer.Option("--packets", help="Show the raw packets.")] = False,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = Format.TEXT,
) -> None:
    """Show every register and field that the tasks write."""
    program = common.open_program(path, raw, overlays)
    tasks = tasks_in(program, ranges or ())
    wanted = selector([program], common.split_commas(fields)) if fields else None
    if output is Format.JSON:
        common.show(dump_json(program, tasks, wanted, packets))
    elif packets:
        common.show(packets_text(tasks, wanted, has_colour(sys.stdout)))
    else:
        common.show(fields_text(program, tasks, wanted, has_colour(sys.stdout)))
    common.finish(program)
