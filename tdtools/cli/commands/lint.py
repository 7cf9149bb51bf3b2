from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import ChipOption, FailOnOption, ReportFormatOption
from tdtools.cli.programs import PathsArgument, PluginOption, RawOption, SchemaOption, TargetOption
from tdtools.programs.lint.report import lint_json, lint_text
from tdtools.programs.lint.run import lint_paths
from tdtools.programs.lint.settings import read_settings


def run(
    paths: PathsArgument,
    chip: ChipOption = None,
    strict: Annotated[
        bool | None,
        typer.Option(
            "--strict/--no-strict",
            help="Also check that the descriptors are valid, as is always done for an .anec.",
        ),
    ] = None,
    select: Annotated[
        list[str] | None, typer.Option("--select", metavar="RULE", help="Run only these rules.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="RULE", help="Do not run these rules.")
    ] = None,
    fail_on: FailOnOption = None,
    plugins: PluginOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every group of findings, not only the worst.")
    ] = False,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    output: ReportFormatOption = "text",
) -> None:
    """Find the tasks that hit the 1 MiB notch, and other problems."""
    settings = read_settings(Path.cwd()).with_flags(
        select=common.split_commas(select),
        ignore=common.split_commas(ignore),
        fail_on=fail_on,
        chip=chip,
        strict=strict,
        plugins=tuple(plugins or ()),
        raw=raw,
        target=target,
        overlays=tuple(overlays or ()),
    )
    result = lint_paths(paths, settings, common.with_progress, with_layers=output == "html")
    if output == "html":
        from tdtools.programs.lint.html import lint_html

        common.show(lint_html(result))
    else:
        common.show(lint_json(result) if output == "json" else lint_text(result, everything))
    common.conclude(result.warnings, result.errors, found=result.fails)
