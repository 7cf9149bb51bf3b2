from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import ArraysOption, FileArgument, RawOption, SchemaOption, TargetOption
from tdtools.extras import needing_extra
from tdtools.programs.load import load


def run(
    path: FileArgument,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="NAME=FILE.npy",
            help="An input, by its name in `info` or as slotN. The file may be a pipe, or -.",
        ),
    ] = None,
    output: ArraysOption = None,
    trace: Annotated[bool, typer.Option("--trace", help="Add each task's result.")] = False,
    expect: Annotated[
        str | None,
        typer.Option(
            "--expect",
            metavar="FILE.npz",
            help="Compare with these outputs and taskN arrays, and name the first that differs.",
        ),
    ] = None,
    rtol: Annotated[float, typer.Option("--rtol", min=0, help="The relative tolerance.")] = 0.005,
    atol: Annotated[float, typer.Option("--atol", min=0, help="The absolute tolerance.")] = 0.001,
    buffers: Annotated[
        bool,
        typer.Option("--buffers", help="Take and give whole slots' bytes, as a driver holds them."),
    ] = False,
    procedure: Annotated[
        str | None,
        typer.Option("--procedure", metavar="NAME", help="The one to run, if there are several."),
    ] = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    form: FormatOption = "text",
) -> None:
    """Compute a program's outputs, on any machine.

    The simulator is functional, not bit-exact. It refuses what it does not understand: the status
    is then 2, and nothing is written. It is 1 if the results are not those of --expect.
    """
    with needing_extra("run", "run"):
        from tdtools.programs.simulator.jobs import run_files
        from tdtools.programs.simulator.report import saved_json, saved_text

    program = load(path, raw=raw, target=target, schema=overlays or ())
    saved = run_files(
        program,
        inputs or (),
        output,
        procedure=procedure,
        trace=trace,
        buffers=buffers,
        expect=expect,
        tolerances=(rtol, atol),
        progress=common.with_progress,
    )
    common.show(saved_json(saved) if form == "json" else saved_text(saved))
    common.conclude(
        saved.warnings, saved.errors, found=bool(saved.comparison and saved.comparison.first)
    )
