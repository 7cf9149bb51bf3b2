from collections import deque
from pathlib import Path
from typing import Annotated

import typer

from tdtools import wording
from tdtools.cli import common
from tdtools.cli.programs import FileArgument, RawOption, SchemaOption, TargetOption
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
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
) -> None:
    """Write a program as text that `asm` reads back."""
    with disassembling(path, output, raw=raw, target=target, schema=overlays or ()) as result:
        if output:
            deque(result.text, maxlen=0)
        else:
            common.show(map(Rendered, result.text))
    if output:
        names = wording.listing([str(each) for each in (output, *result.files)])
        common.show([f"Wrote {names}: {wording.count(len(result.program.tasks), 'task')}."])
    common.conclude((f"{result.program.path}: {each}" for each in result.warnings), found=False)
