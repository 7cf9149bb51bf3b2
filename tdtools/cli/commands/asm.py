from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import SchemaOption
from tdtools.programs.assembly.assemble import assemble
from tdtools.programs.lint.rule import any_harmful
from tdtools.programs.writing.report import written_json, written_text


def run(
    path: Annotated[
        str, typer.Argument(metavar="IN.tds", help="Assembly text, or - for standard input.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "-o",
            "--output",
            metavar="OUT",
            help="An .anec, .ane or .hwx. Any other name gives a bare stream.",
        ),
    ],
    overlays: SchemaOption = None,
    form: FormatOption = "text",
) -> None:
    """Assemble text into a program.

    The status is 1 if the result has an error or a warning of the validity rules; it is written
    all the same.
    """
    written = assemble(path if path == "-" else Path(path), output, schema=overlays or ())
    common.show(written_json(written) if form == "json" else written_text(written))
    common.conclude(written.warnings, found=any_harmful(written.findings))
