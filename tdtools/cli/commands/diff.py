import sys
from typing import TYPE_CHECKING, Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import (
    FieldOption,
    RawOption,
    ReportFormat,
    ReportFormatOption,
    SchemaOption,
)
from tdtools.comparing.differences import Diff, diff
from tdtools.errors import UsageError
from tdtools.files import STDIN
from tdtools.program.selection import unmatched
from tdtools.render.diff import diff_text
from tdtools.render.diff_json import diff_json

if TYPE_CHECKING:
    from tdtools.comparing.sweeps import Sweep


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
    programs = [common.open_program(path, raw, overlays) for path in paths]
    chosen, ignored = common.split_commas(fields), common.split_commas(ignore)
    for complaint in unmatched(programs, ignored):
        common.warn(f"--ignore: {complaint}")
    view = {"everything": everything, "filtered": bool(fields or ignore)}
    if spec is None:
        result = diff(*programs, fields=chosen, ignore=ignored, everything=everything)
        _show_diff(result, output, view)
    else:
        from tdtools.comparing.sweeps import sweep

        swept = sweep(programs, spec, task, fields=chosen, ignore=ignored, everything=everything)
        result = swept.diff
        _show_sweep(swept, output, view)
    common.finish(*programs, found=bool(result))


def _show_diff(result: Diff, output: ReportFormat, view: dict[str, bool]) -> None:
    if output is ReportFormat.HTML:
        from tdtools.render.html.diff import diff_html

        sys.stdout.write(diff_html(result, **view))
    elif output is ReportFormat.JSON:
        common.show(diff_json(result))
    else:
        common.show(diff_text(result, **view))


def _show_sweep(result: "Sweep", output: ReportFormat, view: dict[str, bool]) -> None:
    if output is ReportFormat.HTML:
        from tdtools.render.html.sweep import sweep_html

        sys.stdout.write(sweep_html(result, **view))
    elif output is ReportFormat.JSON:
        from tdtools.render.sweep_json import sweep_json

        common.show(sweep_json(result))
    else:
        from tdtools.render.sweep import sweep_text

        common.show(sweep_text(result, **view))
