import sys
from enum import StrEnum
from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import Format, FormatOption
from tdtools.errors import UsageError
from tdtools.models.coreml.packages import is_package
from tdtools.notch.splits import MOST_CHANNELS, Axis, Layer
from tdtools.planning.configs import plan_config
from tdtools.planning.plans import Plan, plan_shape
from tdtools.planning.summaries import plan_package
from tdtools.render.plan import plan_json, plan_text


class Bits(StrEnum):
    FP16 = "16"
    EIGHT = "8"
    SIX = "6"
    FOUR = "4"


class Along(StrEnum):
    OUT = "out"
    IN = "in"

    @property
    def axis(self) -> Axis:
        return "out" if self is Along.OUT else "in"


AxisOption = Annotated[Along, typer.Option("--axis", help="Cut the output or the input channels.")]


def run(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH]...", help="A config.json or its folder, or one or more .mlpackage."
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
        typer.Option("--bits", help="Bits a weight, for a shape or a config.  [default: 16]"),
    ] = None,
    shards: Annotated[
        int | None,
        typer.Option(
            "--lm-head-shards",
            metavar="N",
            help="How many layers your converter cuts the output head into.  [default: 1]",
        ),
    ] = None,
    along: AxisOption = Along.OUT,
    output: FormatOption = Format.TEXT,
) -> None:
    """Predict the notch from shapes, before compiling."""
    numbers = {"--in": in_channels, "--out": out_channels, "--lm-head-shards": shards}
    for flag, number in numbers.items():
        if number is not None and not 1 <= number <= MOST_CHANNELS:
            raise UsageError(f"{flag} must be from 1 to {MOST_CHANNELS}, not {number}")
    paths = list(dict.fromkeys(paths or ()))
    if in_channels and out_channels and not paths:
        layer = Layer(in_channels, out_channels, int(bits or 16))
        plans = [plan_shape(layer, along.axis, shards or 1)]
    elif in_channels or out_channels or not paths:
        raise UsageError("pass one of: both --in and --out, a config.json, or some .mlpackage")
    elif len(paths) == 1 and not is_package(paths[0]):
        plans = [plan_config(paths[0], along.axis, int(bits or 16), shards)]
    elif any(path.lower().endswith(".json") for path in paths):
        raise UsageError("a config.json is planned on its own; only packages go together")
    elif bits or shards:
        raise UsageError("--bits and --lm-head-shards do not apply: a package holds its own")
    else:
        plans = [plan_package(path, along.axis) for path in paths]
    _report(plans, output)


def _report(plans: list[Plan], output: Format) -> None:
    if output is Format.JSON:
        common.show(plan_json(plans))
    else:
        common.show(plan_text(plans))
    sys.stdout.flush()
    errors = [f"{plan.path}: {error}" for plan in plans for error in plan.errors]
    for error in errors:
        common.complain(error)
    if errors or any(plan.has_loss for plan in plans):
        raise typer.Exit(common.TROUBLE if errors else common.FOUND)
