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
            "--input", metavar="NAME=FILE.npy", help="An input, by its name in `info` or as slotN."
        ),
    ] = None,
    output: ArraysOption = None,
    trace: Annotated[bool, typer.Option("--trace", help="Add each task's result.")] = False,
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
    is then 2, and nothing is written.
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
        progress=common.with_progress,
    )
    common.show(saved_json(saved) if form == "json" else saved_text(saved))
    common.conclude(saved.warnings, saved.errors, found=False)
