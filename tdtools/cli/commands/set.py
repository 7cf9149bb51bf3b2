from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import (
    FileArgument,
    Format,
    FormatOption,
    RawOption,
    SchemaOption,
    TaskOption,
)
from tdtools.programs.edit.patch import patch_tasks
from tdtools.programs.edit.report import edits_json, edits_text

_VIEWS = {Format.TEXT: edits_text, Format.JSON: edits_json}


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
    overlays: SchemaOption = None,
    form: FormatOption = Format.TEXT,
) -> None:
    """Change values of tasks in a copy of a file.

    A file with several tasks needs --task. The status is 1 if the edit causes an error or a
    warning of the validity rules; the copy is written all the same.
    """
    patched = patch_tasks(path, output, assignments, ranges or (), raw=raw, schema=overlays or ())
    common.show(_VIEWS[form](patched))
    common.finish(patched.program, found=patched.is_harmful)
