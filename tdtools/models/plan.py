"""Plans a model of any kind: a shape, a config, a checkpoint, or Core ML models."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple, cast

from tdtools import notch
from tdtools.errors import FormatError, UsageError
from tdtools.models.advice import (
    BeforeAfter,
    Globs,
    LayerGroup,
    check_keywords,
    make_options,
    streaming_us,
)
from tdtools.models.coreml.load import form_of
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.read import Found, is_module, read
from tdtools.models.survey import Survey
from tdtools.notch.profiles import Chip
from tdtools.notch.splits import Axis, Layer
from tdtools.severity import FailLevel, Severity, reaches

ModelPath = str | PathLike[str]


class PlanError(NamedTuple):
    """A model or a layer that was not checked."""

    path: str
    message: str


@dataclass(frozen=True)
class Plan:
    """The advice for a model's layers.

    `counts` gives the number of layers of each severity, and under None of those without one.
    `left_out` counts those that `only` and `ignore` excluded.
    `streaming_us` is the estimated time to read the weights once. `notes` say what was assumed.
    The plan `fails` if a layer is at least as severe as `fail_on`, or if it has `errors`, which
    say what was not checked.
    """

    profile: notch.Profile
    layers: tuple[LayerGroup, ...]
    counts: Mapping[Severity | None, int]
    left_out: int
    streaming_us: BeforeAfter
    tokens_per_second: BeforeAfter | None
    notes: tuple[str, ...]
    errors: tuple[PlanError, ...]
    fails: bool


class IncompletePlanError(FormatError):
    """Something could not be read. `plan` has the rest, and every error."""

    plan: Plan


def plan(
    path: ModelPath | Iterable[ModelPath] | None = None,
    *,
    in_channels: int | None = None,
    out_channels: int | None = None,
    bits: int | None = None,
    lm_head_shards: int | None = None,
    lm_head_tile: int | None = None,
    rows: int | None = None,
    axis: Axis = "out",
    chip: Chip = None,
    only: Globs = None,
    ignore: Globs = None,
    fail_on: FailLevel = "warning",
) -> Plan:
    """Return which layers of a model will meet the notch, and how to cut them.

    `path` is a Core ML model, a checkpoint, a config.json, a folder, hf://ORG/NAME, an MLModel, or
    several of them, or else a torch.nn.Module.
    Without it, `in_channels` and `out_channels` give one layer's shape.
    """
    check_keywords(in_channels=in_channels, out_channels=out_channels)
    options = make_options(
        chip,
        only,
        ignore,
        axis=axis,
        rows=rows,
        fail_on=fail_on,
        bits=bits,
        lm_head_shards=lm_head_shards,
        lm_head_tile=lm_head_tile,
    )
    is_several = (
        isinstance(path, Iterable) and not isinstance(path, str | bytes) and not is_module(path)
    )
    given = cast(Iterable[object], path) if is_several else [path]
    paths = [each for each in given if each is not None]
    if in_channels and out_channels and not paths:
        is_head = (lm_head_shards or 1) > 1 or bool(lm_head_tile)
        shape = Layer(in_channels, out_channels)
        layer = NamedLayer("lm_head" if is_head else "layer", shape, is_head=is_head)
        found = Found(unconverted={"": Model([layer])})
    elif in_channels or out_channels or not paths:
        raise UsageError("pass one of: a model, or both `in_channels` and `out_channels`")
    elif is_module(path):
        from tdtools.models.pytorch import Layers

        found = Found(unconverted={type(path).__name__: Layers(path, options.profile).as_model()})
    else:
        found = read(paths, options.profile, options.ignore)
    has_coreml = found.coreml or any(form_of(Path(each.path)) for each in found.unread)
    if (bits or lm_head_shards or lm_head_tile) and has_coreml and not found.unconverted:
        raise UsageError(
            "`bits`, `lm_head_shards` and `lm_head_tile` do not apply: a package holds its own,"
            " and so does a compiled model"
        )
    survey = Survey(found, options)
    if len(survey.unread) == 1 and not has_coreml and not found.unconverted:
        raise FormatError(survey.unread[0].reason, path=survey.unread[0].path)
    counts: Counter[Severity | None] = Counter()
    for group in survey.groups:
        counts[group.severity] += group.count
    result = Plan(
        profile=options.profile,
        layers=tuple(survey.groups),
        counts=dict(counts),
        left_out=survey.left_out,
        streaming_us=streaming_us(survey.groups),
        tokens_per_second=None if survey.unread else _token_rate(survey.decoders),
        notes=tuple(survey.notes),
        errors=tuple(PlanError(each.path, each.message) for each in survey.unchecked),
        fails=reaches(counts, options.fail_on) or bool(survey.unchecked),
    )
    if survey.unread:
        error = IncompletePlanError(result.errors[0].message, path=result.errors[0].path)
        error.plan = result
        raise error
    return result


def _token_rate(decoders: Sequence[Sequence[LayerGroup]]) -> BeforeAfter | None:
    """Return the tokens per second of the one decoder, which reads every weight once per token."""
    times = {streaming_us(layers) for layers in decoders}
    if len(times) != 1 or not all(layer.time_us for layer in decoders[0]):
        return None
    return BeforeAfter(*(1e6 / time for time in times.pop()))
