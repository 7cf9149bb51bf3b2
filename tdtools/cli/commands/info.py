from itertools import chain
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FileArgument, Format, FormatOption, RawOption, SchemaOption
from tdtools.errors import UsageError
from tdtools.loading import decode, reading_program
from tdtools.render.info import info_json, info_text, symbols_json, symbols_text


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
    if symbols and raw:
        raise UsageError("a bare stream has no symbols; leave out --symbols or --raw")
    tables = None
    with reading_program(path) as file:
        program = decode(file, raw=raw, schema=overlays or ())
        if symbols:
            from tdtools.containers.hwx.symbols import read_symbols

            tables = read_symbols(file)
    if output is Format.JSON:
        document = info_json(program) | (symbols_json(*tables) if tables else {})
        common.show(document)
    else:
        common.show(chain(info_text(program), symbols_text(*tables) if tables else ()))
    common.finish(program)
