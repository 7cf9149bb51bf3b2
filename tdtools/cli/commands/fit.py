from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tdtools import timing
from tdtools.cli import common
from tdtools.cli.common import ReportFormat, ReportFormatOption
from tdtools.render.fit import fit_json, fit_text

VIEWS: common.Views = {
    ReportFormat.TEXT: fit_text,
    ReportFormat.JSON: fit_json,
    ReportFormat.HTML: common.lazy_view("tdtools.render.html.fit:fit_html"),
}
STATUSES = {"no dip": common.CLEAN, "affected": common.FOUND, "unknown": common.TROUBLE}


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
    output: ReportFormatOption = ReportFormat.TEXT,
) -> NoReturn:
    """Say from measured times whether a chip has the notch, and fit its figures.

    Exit status 0: no dip. 1: affected. 2: the sizes cannot tell, or trouble.
    """
    fit = timing.fit(path)
    written = target and timing.save_profile(fit, target)
    common.show(VIEWS[output](fit, written))
    if target and not written:
        common.warn(f"{target} was not written, since the verdict is unknown")
    raise typer.Exit(STATUSES[fit.verdict])
