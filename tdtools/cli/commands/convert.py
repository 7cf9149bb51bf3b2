from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import FileArgument, SchemaOption, TargetOption
from tdtools.programs.assembly.convert import convert
from tdtools.programs.lint.rule import any_harmful
from tdtools.programs.writing.report import written_json, written_text


def run(
    path: FileArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.anec", help="The new file.")
    ],
    target: TargetOption = None,
    overlays: SchemaOption = None,
    form: FormatOption = "text",
) -> None:
    """Turn a .hwx into an .anec for the Linux driver.

    The status is 1 if the result has an error or a warning of the validity rules; it is written
    all the same.
    """
    written = convert(path, output, target=target, schema=overlays or ())
    common.show(written_json(written) if form == "json" else written_text(written))
    common.conclude(written.warnings, found=any_harmful(written.findings))
