"""`tdtools diff`."""

from typing import Annotated

import typer

from tdtools import notch
from tdtools.cli import common
from tdtools.cli.common import (
    ChipOption,
    FieldOption,
    RawOption,
    ReportFormat,
    ReportFormatOption,
    SchemaOption,
)
from tdtools.errors import UsageError
from tdtools.files import STDIN
from tdtools.programs.diff.compare import Options, compare
from tdtools.programs.load import load_partial
from tdtools.programs.selection import unmatched

# The view of a diff, and that of a sweep.
_VIEWS = {
    ReportFormat.TEXT: ("report:diff_text", "sweep_report:sweep_text"),
    ReportFormat.JSON: ("report:diff_json", "sweep_report:sweep_json"),
    ReportFormat.HTML: ("html:diff_html", "html:sweep_html"),
}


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
    weights: Annotated[
        bool, typer.Option("--weights", help="Also compare the bytes that each lane reads.")
    ] = False,
    spec: Annotated[
        str | None,
        typer.Option(
            "--sweep",
            metavar="D=1,2,3|FIELD",
            help="Find formulas in a size, given for each file or read from a field such as"
            " common.in_channels.",
        ),
    ] = None,
    task: Annotated[
        int | None,
        typer.Option(
            "--task",
            metavar="INDEX",
            help="In a sweep: the task to read FIELD from, and to predict the notch for.",
        ),
    ] = None,
    chip: ChipOption = None,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: ReportFormatOption = ReportFormat.TEXT,
) -> None:
    """Compare the tasks of two or more files, value by value."""
    if len(paths) < 2:
        raise UsageError("a diff needs two or more files")
    if paths.count(STDIN) > 1:
        raise UsageError("standard input can be read only once")
    if task is not None and spec is None:
        raise UsageError("--task chooses the task of a sweep, so it needs --sweep")
    profile = notch.profile_for(chip) if chip else None
    programs = [
        load_partial(path, raw=raw, schema=overlays or (), raw_if_bare=True) for path in paths
    ]
    options = Options(
        common.split_commas(fields), common.split_commas(ignore), everything, profile, weights
    )
    for complaint in unmatched(programs, options.ignore):
        common.warn(f"--ignore: {complaint}")
    diff_view, sweep_view = (
        common.lazy_view(f"tdtools.programs.diff.{name}") for name in _VIEWS[output]
    )
    if spec is None:
        result = compare(programs, options)
        common.show(diff_view(result))
    else:
        from tdtools.programs.diff.sweep import sweep

        swept = sweep(programs, spec, task, options)
        result = swept.diff
        common.show(sweep_view(swept))
    common.conclude(result.warnings, list(map(str, result.errors)), found=bool(result))
