from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import ChipOption, FailOnOption, FormatOption
from tdtools.errors import UsageError
from tdtools.models.advice import Bits
from tdtools.models.plan import IncompletePlanError, plan
from tdtools.models.report import plan_json, plan_text, with_flags
from tdtools.notch.splits import Axis

AxisOption = Annotated[Axis, typer.Option("--axis", help="Cut the output or the input channels.")]
RowsOption = Annotated[
    int | None,
    typer.Option(
        "--rows", metavar="N", help="Rows per call, where the model does not say.  [default: 1]"
    ),
]
OnlyOption = Annotated[
    list[str] | None,
    typer.Option(
        "--only",
        metavar="GLOB",
        help="Only these layers, by operation or weight name. They are cut even for a note.",
    ),
]
IgnoreOption = Annotated[
    list[str] | None, typer.Option("--ignore", metavar="GLOB", help="Leave these layers out.")
]


@contextmanager
def naming_flags() -> Iterator[None]:
    """Have the library's complaints name flags in place of keywords."""
    try:
        yield
    except UsageError as error:
        raise UsageError(with_flags(str(error))) from error


def run(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="An .mlmodelc or .mlpackage, a checkpoint, a config.json, a folder of them,"
            " or hf://ORG/NAME.",
        ),
    ] = None,
    in_channels: Annotated[
        int | None, typer.Option("--in", metavar="N", help="One layer's input channels.")
    ] = None,
    out_channels: Annotated[
        int | None, typer.Option("--out", metavar="N", help="One layer's output channels.")
    ] = None,
    bits: Annotated[
        Bits | None,
        typer.Option(
            "--bits", help="Bits per weight, for a model not yet converted.  [default: 16]"
        ),
    ] = None,
    shards: Annotated[
        int | None,
        typer.Option(
            "--lm-head-shards",
            metavar="N",
            help="How many layers your converter cuts the output head into; 1 is whole."
            "  [default: try the usual ways]",
        ),
    ] = None,
    tile: Annotated[
        int | None,
        typer.Option(
            "--lm-head-tile",
            metavar="N",
            help="Your converter cuts the output head into tiles of N channels and a remainder.",
        ),
    ] = None,
    rows: RowsOption = None,
    axis: AxisOption = "out",
    chip: ChipOption = None,
    only: OnlyOption = None,
    ignore: IgnoreOption = None,
    fail_on: FailOnOption = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every clear layer, however many there are.")
    ] = False,
    output: FormatOption = "text",
) -> None:
    """Predict which layers of a model will meet the notch."""
    try:
        with naming_flags():
            result = plan(
                paths,
                in_channels=in_channels,
                out_channels=out_channels,
                bits=bits,
                lm_head_shards=shards,
                lm_head_tile=tile,
                rows=rows,
                axis=axis,
                chip=chip,
                only=common.split_commas(only),
                ignore=common.split_commas(ignore),
                fail_on=fail_on or "warning",
            )
    except IncompletePlanError as error:
        result = error.plan
    common.show(plan_json(result) if output == "json" else plan_text(result, everything))
    errors = [f"{path}: {with_flags(message)}" for path, message in result.errors]
    common.conclude((), errors, found=result.fails)
