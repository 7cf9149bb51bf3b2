from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import (
    FileArgument,
    RawOption,
    SchemaOption,
    TargetOption,
    finish,
    open_program,
)
from tdtools.programs.load import symbols_of
from tdtools.programs.program import totals_of
from tdtools.programs.show.info import info_json, info_text


def run(
    path: FileArgument,
    symbols: Annotated[
        bool, typer.Option("--symbols", help="Add symbols and relocations.")
    ] = False,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = "text",
) -> None:
    """Show a file's target, compiler, procedures, tensors and totals."""
    program = open_program(path, raw, target, overlays)
    tables = symbols_of(program) if symbols else None
    totals = totals_of(program)
    common.show(info_json(totals, tables) if output == "json" else info_text(totals, tables))
    finish(program)
