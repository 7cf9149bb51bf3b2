from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tdtools import wording
from tdtools.cli import common
from tdtools.cli.programs import FileArgument, RawOption, SchemaOption, TargetOption, TaskOption
from tdtools.output.terminal import Rendered
from tdtools.programs.assembly.disassemble import disassembling


def run(
    path: FileArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="OUT.tds", help="Save the text, with its constants beside it."
        ),
    ] = None,
    tasks: TaskOption = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
) -> None:
    """Write a program as text that `asm` reads back.

    With --task, the last of those ends the program, so that a hang can be bisected.
    """
    results = []

    # As a generator, this keeps a failure to print from passing for a fault of the input.
    def text() -> Iterator[Rendered]:
        with disassembling(
            path, output, tasks or (), raw=raw, target=target, schema=overlays or ()
        ) as result:
            results.append(result)
            for piece in result.text:  # taking the text also saves it
                yield Rendered("" if output else piece)

    common.show(text())
    program, _, count, _, files, warnings = results[0]
    if output:
        names = wording.listing([str(each) for each in (output, *files)])
        common.show([f"Wrote {names}: {wording.count(count, 'task')}."])
    common.conclude((f"{program.path}: {each}" for each in warnings), found=False)
