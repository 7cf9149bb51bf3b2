import sys
from functools import partial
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
    overlays: SchemaOption = None,
    output: FormatOption = Format.TEXT,
) -> None:
    """Show every register and field that the tasks write."""
    program = common.open_program(path, raw, overlays)
    tasks = tasks_in(program, ranges or ())
    wanted = selector([program], common.split_commas(fields)) if fields else None
    text = packets_text if packets else partial(fields_text, program)
    views: common.Views = {
        Format.TEXT: partial(text, colour=has_colour(sys.stdout)),
        Format.JSON: partial(dump_json, program, packets=packets),
    }
    common.show(views[output](tasks, wanted))
    common.finish(program)
