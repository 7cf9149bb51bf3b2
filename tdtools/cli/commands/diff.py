from typing import TYPE_CHECKING, Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import ChipOption, ReportFormatOption
from tdtools.cli.programs import FieldOption, RawOption, SchemaOption, TargetOption
from tdtools.errors import UsageError
from tdtools.programs.diff.compare import Diff, compare_programs, diff_options, programs_to_compare
from tdtools.programs.diff.report import diff_json, diff_text
from tdtools.programs.selection import unmatched

if TYPE_CHECKING:
    from tdtools.programs.diff.sweep import Sweep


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
        bool, typer.Option("--weights", help="Also compare the weights and other constants.")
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
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: ReportFormatOption = "text",
) -> None:
    """Compare the tasks of two or more files, value by value."""
    if task is not None and spec is None:
        raise UsageError("--task chooses the task of a sweep, so it needs --sweep")
    options = diff_options(
        common.split_commas(fields), common.split_commas(ignore), everything, weights, chip
    )
    programs = programs_to_compare(paths, raw, target, overlays or ())
    for complaint in unmatched(programs, options.ignore):
        common.warn(f"--ignore: {complaint}")
    if spec is None:
        result = compare_programs(programs, options)
        common.show(_diff_view(result, output))
    else:
        from tdtools.programs.diff.sweep import parse_variable, sweep_programs

        swept = sweep_programs(programs, *parse_variable(spec), task, options)
        result = swept.diff
        common.show(_sweep_view(swept, output))
    common.conclude(result.warnings, list(map(str, result.errors)), found=bool(result))


def _diff_view(result: Diff, output: str) -> common.View:
    if output == "html":
        from tdtools.programs.diff.html import diff_html

        return diff_html(result)
    return diff_json(result) if output == "json" else diff_text(result)


def _sweep_view(swept: "Sweep", output: str) -> common.View:
    if output == "html":
        from tdtools.programs.diff.html import sweep_html

        return sweep_html(swept)
    from tdtools.programs.diff.sweep_report import sweep_json, sweep_text

    return sweep_json(swept) if output == "json" else sweep_text(swept)
