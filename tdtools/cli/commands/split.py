from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.commands.plan import Along, AxisOption
from tdtools.cli.common import Format, FormatOption
from tdtools.errors import UsageError
from tdtools.planning.splitting import split_package
from tdtools.render.split import split_json, split_text


def run(
    path: Annotated[str, typer.Argument(metavar="IN.mlpackage", help="It is only read.")],
    target: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="OUT.mlpackage", help="The new package."),
    ] = None,
    along: AxisOption = Along.OUT,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the changes, and write nothing.")
    ] = False,
    output: FormatOption = Format.TEXT,
) -> None:
    """Rewrite a Core ML package so that its layers miss the notch."""
    if not target and not dry_run:
        raise UsageError("pass -o OUT.mlpackage, or --dry-run")
    progress = partial(common.with_progress, description="writing weights")
    outcome = split_package(path, target, along.axis, dry_run, progress)
    if output is Format.JSON:
        common.show(split_json(outcome))
    else:
        common.show(split_text(outcome))
    common.finish(found=not outcome.is_complete)
