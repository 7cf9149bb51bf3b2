from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FileArgument, Format, FormatOption, RawOption, SchemaOption
from tdtools.programs.load import decode, reading_program, symbols_of
from tdtools.programs.program import totals_of
from tdtools.programs.show.info import info_json, info_text

_VIEWS = {Format.TEXT: info_text, Format.JSON: info_json}


def run(
    path: FileArgument,
    symbols: Annotated[
        bool, typer.Option("--symbols", help="Add symbols and relocations.")
    ] = False,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = Format.TEXT,
) -> None:
    """Show a file's target, compiler, procedures, tensors and totals."""
    with reading_program(path) as file:
        program = decode(file, raw=raw, schema=overlays or ())
        tables = symbols_of(file, program) if symbols else None
    common.show(_VIEWS[output](totals_of(program), tables))
    common.finish(program)
