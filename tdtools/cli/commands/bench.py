import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tdtools.cli import common
from tdtools.cli.commands.fit import FIT_STATUSES
from tdtools.cli.common import FormatOption
from tdtools.errors import UsageError
from tdtools.extras import needing_extra
from tdtools.notch.profiles import chip_name
from tdtools.output.terminal import write_lines
from tdtools.timing.bench.mac import this_mac
from tdtools.timing.fit import fit
from tdtools.timing.fit.report import fit_json, fit_text
from tdtools.timing.shapes import MAX_SWEEP_CHANNELS, OUT_CHANNELS, sweep_shapes

_STATUSES = {"better": common.CLEAN, "not better": common.FOUND, "unknown": common.TROUBLE}


def run(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[A B]", help="A model and its split, as .mlpackage or .mlmodelc."),
    ] = None,
    sweep: Annotated[
        str | None,
        typer.Option(
            "--sweep",
            metavar="SIZES",
            help="The input channels to time, such as 1536:2560:32 or 2048,2176.",
        ),
    ] = None,
    outputs: Annotated[
        int | None,
        typer.Option(
            "--out-channels",
            metavar="N",
            min=1,
            max=MAX_SWEEP_CHANNELS,
            help=f"The output channels of every size.  [default: {OUT_CHANNELS}]",
        ),
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="TIMINGS.csv",
            help="The table that each sample is appended to.  [default: timings-CHIP.csv]",
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--build-only", metavar="DIR", help="Write the sweep's packages, on any system."
        ),
    ] = None,
    functions: Annotated[
        list[str] | None,
        typer.Option("--function", metavar="NAME", help="Compare only these functions of A and B."),
    ] = None,
    rounds: Annotated[
        int,
        typer.Option(
            "--rounds", metavar="N", min=6, max=10_000, help="Samples per size or per model."
        ),
    ] = 40,
    timeout: Annotated[
        int,
        typer.Option(
            "--timeout",
            metavar="SECONDS",
            min=1,
            max=86_400,
            help="How long one call into Core ML may take.",
        ),
    ] = 900,
    output: FormatOption = "text",
) -> NoReturn:
    """Time this Mac's Neural Engine, or a model against its split (experimental).

    It has been tested only against a stand-in for Core ML, never on a Mac. A sweep ends with the
    answer and the exit status of `fit`. For A and B, status 0: B is faster, with the same outputs,
    and its layers stayed on the engine. 1: it is not. 2: that cannot be told, or trouble.
    """
    if paths and len(paths) != 2:
        raise UsageError("pass two models, A and its split B, or none to time the chip")
    if paths and (sweep is not None or outputs or table or folder):
        raise UsageError("--sweep, --out-channels, -o and --build-only do not go with two models")
    if functions and not paths:
        raise UsageError("--function needs two models")
    if folder and table:
        raise UsageError("--build-only times nothing, so it does not go with -o")
    if paths:
        _compare(paths, common.split_commas(functions), rounds, timeout, output)
    if folder:
        _build(sweep, outputs or OUT_CHANNELS, folder, output)
    _time(sweep, outputs or OUT_CHANNELS, table, rounds, timeout, output)


def _compare(
    paths: list[str], functions: tuple[str, ...], rounds: int, timeout: int, output: str
) -> NoReturn:
    mac = this_mac()
    with needing_extra("coreml", "bench"):
        from tdtools.timing.bench.compare import compare_models
        from tdtools.timing.bench.report import comparison_json, comparison_text

    comparison = compare_models(paths, functions, mac, rounds, timeout, common.with_progress)
    common.show(comparison_json(comparison) if output == "json" else comparison_text(comparison))
    raise typer.Exit(_STATUSES[comparison.verdict])


def _build(sweep: str | None, outputs: int, folder: Path, output: str) -> NoReturn:
    with needing_extra("coreml", "bench"):
        from tdtools.timing.bench.report import packages_json, packages_text
        from tdtools.timing.bench.sweep import build_packages

    packages = build_packages(sweep_shapes(sweep, outputs), folder, common.with_progress)
    common.show(packages_json(packages) if output == "json" else packages_text(packages))
    raise typer.Exit(common.CLEAN)


def _time(
    sweep: str | None, outputs: int, table: Path | None, rounds: int, timeout: int, output: str
) -> NoReturn:
    shapes, mac = sweep_shapes(sweep, outputs), this_mac()
    with needing_extra("coreml", "bench"):
        import tdtools.timing.fit.fitting  # noqa: F401  (to report a missing SciPy early)
        from tdtools.timing.bench.sweep import time_sweep

    table = table or Path(f"timings-{chip_name(mac.chip)}.csv")
    write_lines([f"tdtools: timing the {mac.chip}; samples are appended to {table}"], sys.stderr)
    warnings = time_sweep(shapes, table, mac, rounds, timeout, common.with_progress)
    result = fit(table)
    common.show(fit_json(result) if output == "json" else fit_text(result))
    for warning in warnings:
        common.warn(warning)
    raise typer.Exit(FIT_STATUSES[result.verdict])
