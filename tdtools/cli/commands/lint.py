import sys
from pathlib import Path
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import (
    PluginOption,
    RawOption,
    ReportFormat,
    ReportFormatOption,
    SchemaOption,
)
from tdtools.linting.batch import Report, lint_files
from tdtools.linting.discovery import find_programs
from tdtools.linting.settings import read_settings
from tdtools.render.lint import lint_json, lint_text


def run(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Files, or folders to search.")
    ],
    chip: Annotated[
        str | None,
        typer.Option("--chip", metavar="CHIP", help="The chip that you run on: m1, m3, m4, ..."),
    ] = None,
    select: Annotated[
        list[str] | None, typer.Option("--select", metavar="RULE", help="Run only these rules.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option("--ignore", metavar="RULE", help="Do not run these rules.")
    ] = None,
    fail_on: Annotated[
        str | None,
        typer.Option(
            "--fail-on",
            metavar="LEVEL",
            help="The least severity for exit status 1: note, warning (default), error or never.",
        ),
    ] = None,
    plugins: PluginOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every group of findings, not only the worst.")
    ] = False,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: ReportFormatOption = ReportFormat.TEXT,
) -> None:
    """Find the tasks that hit the 1 MiB notch, and other problems."""
    configured, warnings = read_settings(Path.cwd())
    settings = configured.with_flags(
        select=common.split_commas(select),
        ignore=common.split_commas(ignore),
        fail_on=fail_on,
        chip=chip,
        plugins=tuple(plugins or ()),
        raw=raw,
        overlays=tuple(overlays or ()),
    )
    warnings += settings.check()
    search = find_programs(paths, bare=bool(raw))
    reports = [Report(error.path or "", errors=[error.message]) for error in search.errors]
    results = lint_files(search.files, settings, with_layers=output is ReportFormat.HTML)
    reports += common.with_progress(results, len(search.files), "lint")
    warnings += search.warnings
    if output is ReportFormat.HTML:
        from tdtools.render.html.lint import lint_html

        sys.stdout.write(lint_html(reports, settings, warnings))
    elif output is ReportFormat.JSON:
        common.show(lint_json(reports, search.files, settings.chip))
    else:
        common.show(lint_text(reports, settings, everything))
    sys.stdout.flush()
    for warning in warnings:
        common.warn(warning)
    for report in reports:
        for warning in report.warnings:
            common.warn(f"{report.path}: {warning}")
        for error in report.errors:
            common.complain(f"{report.path}: {error}")
    if any(report.errors for report in reports):
        raise typer.Exit(common.TROUBLE)
    if any(settings.fails(finding.severity) for report in reports for finding in report.findings):
        raise typer.Exit(common.FOUND)
