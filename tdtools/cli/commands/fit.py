from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tdtools.cli import common
from tdtools.cli.common import ReportFormatOption
from tdtools.timing.fit import fit, fit_and_save
from tdtools.timing.fit.report import fit_json, fit_text

FIT_STATUSES = {"no dip": common.CLEAN, "affected": common.FOUND, "unknown": common.TROUBLE}


def run(
    path: Annotated[
        str,
        typer.Argument(
            metavar="TIMINGS.csv",
            help="A table with in_channels, out_channels and time_us, or - for standard input.",
        ),
    ],
    target: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="CHIP.toml", help="Write a profile for --chip."),
    ] = None,
    output: ReportFormatOption = "text",
) -> NoReturn:
    """Say from measured times whether a chip has the notch, and fit its figures.

    Exit status 0: no dip. 1: affected. 2: the sizes cannot tell, or trouble.
    """
    result, written = fit_and_save(path, target) if target else (fit(path), None)
    if output == "html":
        from tdtools.timing.fit.html import fit_html

        common.show(fit_html(result, written))
    else:
        common.show(fit_json(result, written) if output == "json" else fit_text(result, written))
    if target and not written:
        common.warn(f"{target} was not written, since the verdict is unknown")
    raise typer.Exit(FIT_STATUSES[result.verdict])
