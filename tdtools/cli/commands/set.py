from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import (
    FileArgument,
    RawOption,
    SchemaOption,
    TargetOption,
    TaskOption,
    finish,
)
from tdtools.programs.edit.patch import assignments_for, patch
from tdtools.programs.edit.report import edits_json, edits_text
from tdtools.programs.load import load


def run(
    path: FileArgument,
    assignments: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=VALUE...",
            help="Such as pe.operation=mul, pe.scale=0.5 or 'coeff_size[0-15]=0x8000'.",
        ),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The new file.")],
    ranges: TaskOption = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    form: FormatOption = "text",
) -> None:
    """Change values of tasks in a copy of a file.

    A file with several tasks needs --task. The status is 1 if the edit causes an error or a
    warning of the validity rules; the copy is written all the same.
    """
    program = load(path, raw=raw, target=target, schema=overlays or ())
    patched = patch(program, output, assignments_for(program, assignments, ranges or ()))
    common.show(edits_json(patched) if form == "json" else edits_text(patched))
    finish(program, found=patched.is_harmful)
