from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.commands.plan import (
    AxisOption,
    IgnoreOption,
    OnlyOption,
    RowsOption,
    naming_flags,
)
from tdtools.cli.common import ChipOption, FailOnOption, FormatOption
from tdtools.cli.programs import RawOption, SchemaOption, TargetOption
from tdtools.errors import UsageError
from tdtools.models.coreml.load import form_of
from tdtools.models.report import split_json, split_text, with_flags
from tdtools.models.split import IncompleteSplitError
from tdtools.splitting import split


def run(
    path: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="An .mlmodelc, an .mlpackage, a folder of them, a .hwx or an .anec.",
        ),
    ],
    destination: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="OUT", help="The new model, folder or program."),
    ] = None,
    axis: AxisOption = "out",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the changes, and write nothing.")
    ] = False,
    copy_shared: Annotated[
        bool,
        typer.Option(
            "--copy-shared", help="Also cut a weight that something else needs whole, as a copy."
        ),
    ] = False,
    rows: RowsOption = None,
    chip: ChipOption = None,
    only: OnlyOption = None,
    ignore: IgnoreOption = None,
    fail_on: FailOnOption = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = "text",
) -> None:
    """Cut the layers of a Core ML model or a program so that they miss the notch."""
    if not destination and not dry_run:
        raise UsageError(f"pass -o OUT{form_of(Path(path)) or ''}, or --dry-run")
    try:
        with naming_flags():
            result = split(
                path,
                destination,
                axis=axis,
                dry_run=dry_run,
                copy_shared=copy_shared,
                rows=rows,
                chip=chip,
                only=common.split_commas(only),
                ignore=common.split_commas(ignore),
                fail_on=fail_on or "warning",
                progress=partial(common.with_progress, description="writing weights"),
                raw=raw,
                target=target,
                schema=overlays or (),
            )
    except IncompleteSplitError as error:
        result = error.split
    common.show(split_json(result) if output == "json" else split_text(result))
    errors = [f"{each.path}: {with_flags(each.message)}" for each in result.unchecked]
    common.conclude((), errors, found=result.fails)
