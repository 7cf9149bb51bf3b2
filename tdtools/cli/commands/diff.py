from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FieldOption, Format, FormatOption, RawOption, SchemaOption
from tdtools.comparing.differences import diff
from tdtools.errors import UsageError
from tdtools.render.diff import diff_text
from tdtools.render.diff_json import diff_json


def run(
    paths: Annotated[list[str], typer.Argument(metavar="A B [C ...]", help="Two or more files.")],
    fields: FieldOption = None,
    ignore: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="GLOB", help="Leave these values out.")
    ] = None,
    everything: Annotated[
        bool,
        typer.Option(
            "--all", help="Also list what follows from position, or only one generation has."
        ),
    ] = False,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = Format.TEXT,
) -> None:
    """Compare the tasks of two or more files, value by value."""
    if len(paths) < 2:
        raise UsageError("a diff needs two or more files")
    programs = [common.open_program(path, raw, overlays) for path in paths]
    result = diff(
        *programs,
        fields=common.split_commas(fields),
        ignore=common.split_commas(ignore),
        everything=everything,
    )
    if output is Format.JSON:
        common.show_json(diff_json(result))
    else:
        common.show(diff_text(result, everything=everything, filtered=bool(fields or ignore)))
    common.finish(*programs, found=bool(result))
