"""The options and the ending that the commands on compiled programs share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tdtools.cli.common import conclude
from tdtools.programs.load import load_partial
from tdtools.programs.program import Program

FileArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="A .hwx or .anec file, or - for standard input.")
]
PathsArgument = Annotated[
    list[str], typer.Argument(metavar="PATH...", help="Files, or folders to search.")
]
RawOption = Annotated[
    str | None,
    typer.Option(
        "--raw", metavar="TARGET", help="Read a bare task stream of a target such as h14."
    ),
]
TargetOption = Annotated[
    str | None,
    typer.Option(
        "--target", metavar="TARGET", help="The generation of an .anec, if its tasks fit several."
    ),
]
SchemaOption = Annotated[
    list[Path] | None,
    typer.Option("--schema", metavar="FILE.toml", help="Lay your own registers over a target's."),
]
TaskOption = Annotated[
    list[str] | None,
    typer.Option("--task", metavar="RANGE", help="Only these tasks, such as 3, 0-5 or 1,7-."),
]
FieldOption = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="GLOB", help="Only these values, such as 'kernel_dma.*'."),
]
ArraysOption = Annotated[
    Path | None, typer.Option("-o", "--output", metavar="OUT.npz", help="Save the arrays.")
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE.py", help="Load rules from a file, or a module by name."
    ),
]


def open_program(
    path: str, raw: str | None, target: str | None, overlays: Sequence[Path] | None
) -> Program:
    """Decode as much of a file as can be. `finish` reports the rest."""
    return load_partial(path, raw=raw, target=target, schema=overlays or ())


def finish(*programs: Program, found: bool = False) -> NoReturn:
    """Conclude with the warnings and errors of these programs."""
    warnings = [f"{each.path}: {warning}" for each in programs for warning in each.warnings]
    conclude(warnings, [str(error) for each in programs for error in each.errors], found=found)
