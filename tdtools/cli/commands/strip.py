from pathlib import Path
from typing import Annotated

import typer

from tdtools import wording
from tdtools.cli import common
from tdtools.cli.programs import FileArgument, SchemaOption, TargetOption
from tdtools.programs.edit.strip import strip


def run(
    path: FileArgument,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT", help="The new file.")],
    target: TargetOption = None,
    overlays: SchemaOption = None,
) -> None:
    """Copy a file without its weights, for baselines and reports."""
    strip(path, output, target=target, schema=overlays or ())
    common.show([f"Wrote {output}: {wording.byte_size(output.stat().st_size)}, without weights."])
