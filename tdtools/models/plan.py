"""Plans a model of any kind: a shape, a config, a checkpoint, or Core ML models."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tdtools import filetypes, notch, wording
from tdtools.errors import FormatError, UsageError
from tdtools.models import hub
from tdtools.models.advice import (
    BeforeAfter,
    Chip,
    Globs,
    LayerGroup,
    Options,
    Usage,
    advise,
    check_keywords,
    make_options,
    notes_on,
    streaming_us,
)
from tdtools.models.checkpoint import is_checkpoint, read_checkpoint
from tdtools.models.config import read_config
from tdtools.models.coreml.load import COMPILED, find_models, form_of, open_model, second_forms
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.survey import (
    Survey,
    Unchecked,
    duplicate_packages,
    require_program,
    selection_notes,
    survey_coreml,
)
from tdtools.notch.splits import Axis, Layer
from tdtools.severity import FailLevel, Severity, reaches

ModelPath = str | os.PathLike[str]


_EXTRA = "only a note, as the config lacks it; pass the .safetensors file or its index to count it"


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
    The plan `fails` if a layer is at least as severe as `fail_on`, and is incomplete if it has
    `errors`.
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
    """A Core ML model could not be read. `plan` has the others, and every error."""

    plan: Plan


class _Conversion(NamedTuple):
    """What a converter will do to a model that is not in Core ML's form yet."""

    bits: int | None
    shards: int | None
    tile: int | None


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

    `path` is a Core ML model, several or a folder of them, a checkpoint, a config.json or
    hf://ORG/NAME. Without it, `in_channels` and `out_channels` give one layer's shape.
    """
    options = make_options(chip, axis, rows, only, ignore, fail_on)
    check_keywords(
        bits=bits,
        in_channels=in_channels,
        out_channels=out_channels,
        lm_head_shards=lm_head_shards,
        lm_head_tile=lm_head_tile,
    )
    if lm_head_shards and lm_head_tile:
        raise UsageError("pass `lm_head_shards` or `lm_head_tile`, not both")
    given = [path] if isinstance(path, str | os.PathLike) else path or ()
    paths = list(dict.fromkeys(os.fspath(each) for each in given))
    planner = _Planner(options, _Conversion(bits, lm_head_shards, lm_head_tile), len(paths) > 1)
    if in_channels and out_channels and not paths:
        is_head = (lm_head_shards or 1) > 1 or bool(lm_head_tile)
        shape = Layer(in_channels, out_channels)
        layer = NamedLayer("lm_head" if is_head else "layer", shape, is_head=is_head)
        planner.add_model(Model("", [layer]))
    elif in_channels or out_channels or not paths:
        raise UsageError("pass one of: a model, or both `in_channels` and `out_channels`")
    for each in paths:
        planner.add_path(each)
    return planner.finish()


class _Planner:
    """Gathers the surveys of one call."""

    def __init__(self, options: Options, conversion: _Conversion, has_several: bool) -> None:
        self._options = options
        self._conversion = conversion
        self._has_several = has_several
        self._surveys: list[Survey] = []
        self._notes: list[str] = []
        self._failures: list[PlanError] = []
        self._per_token: list[LayerGroup] = []

    def add_path(self, path: str) -> None:
        place = Path(path)
        if hub.is_hub(path):
            with hub.fetch(path) as found:
                if isinstance(found, Model):
                    self.add_model(found)
                else:
                    self._add_coreml(found, lambda each: _hub_path(path, each.relative_to(found)))
        elif form_of(place):
            self._add_coreml(place, lambda _: path)
        elif mistake := filetypes.not_a_model(path):
            self._refuse(path, mistake)
        elif self._has_several:
            self._add_one_of_several(path)
        elif not _is_source(place) and find_models(place):
            self._add_coreml(place, str)
        else:
            self._add_source(path)

    def _add_one_of_several(self, path: str) -> None:
        if find_models(Path(path)):
            self._add_coreml(Path(path), str)
        elif path.lower().endswith(".json") or is_checkpoint(path):
            self._add_source(path)
        elif os.path.lexists(path):
            self._refuse(path, "not an .mlmodelc, an .mlpackage or a folder of them")
        else:
            self._refuse(path, "cannot read it: No such file or directory")

    def _add_source(self, path: str) -> None:
        """Add a model that is not converted yet: a checkpoint or a config."""
        read = read_checkpoint if is_checkpoint(path) else read_config
        self.add_model(read(path))
        with suppress(FormatError):
            if models := find_models(Path(path)):
                self._notes.append(
                    f"The Core ML models in this folder, such as {models[0]}, were not read."
                    " To plan them, name them."
                )

    def _refuse(self, path: str, cause: str) -> None:
        if not self._has_several:
            raise FormatError(cause, path=path)
        self._failures.append(PlanError(path, cause))

    def _add_coreml(self, root: Path, shown: Callable[[Path], str]) -> None:
        if any(self._conversion):
            raise UsageError(
                "`bits`, `lm_head_shards` and `lm_head_tile` do not apply: a package holds its own,"
                " and so does a compiled model"
            )
        paths = [root] if form_of(root) else find_models(root)
        twins = second_forms(paths)
        surveys = {}
        for path in (each for each in paths if each not in twins):
            try:
                model = open_model(path)
                model = require_program(model) if path == root else model
                surveys[path] = survey_coreml(model, shown(path), self._options)
            except FormatError as error:
                inner = Path(error.path or path)
                prefix = f"{inner.relative_to(path)}: " if path in inner.parents else ""
                self._failures.append(PlanError(shown(path), prefix + error.message))
            except UsageError as error:  # a package needs an extra, but the others may not
                if COMPILED not in map(form_of, paths):
                    raise
                self._failures.append(PlanError(shown(path), str(error)))
        twins |= duplicate_packages(surveys)
        self._surveys += (survey for path, survey in surveys.items() if path not in twins)
        if names := wording.listing([path.name for path in twins.values()]):
            self._notes.append(f"A model that is there in both forms counts once: {names}.")

    def add_model(self, model: Model) -> None:
        if self._has_several:
            raise UsageError(
                "a checkpoint or a config.json is planned on its own;"
                " only Core ML models go together"
            )
        options, (bits, shards, tile) = self._options, self._conversion
        survey = Survey(notes=list(model.notes))
        per_token = []
        for layer in model.layers:
            groups = list(self._converted(layer, model.path or None))
            count = sum(group.count for group in groups)
            if survey.chooses(options, [layer.name, layer.weight], count):
                survey.groups += groups
                per_token += [] if layer.is_extra else groups
        for name, reason in model.unsized:
            if survey.chooses(options, [name]):
                survey.unchecked.append(Unchecked(model.path, None, None, name, reason))
        head = next((layer.name for layer in model.layers if layer.is_head), None)
        if head and not shards and not tile:  # one that is clear whole may not be in parts
            survey.notes.append(
                f"{head} was taken whole. If your converter cuts it, pass `lm_head_shards` or"
                " `lm_head_tile`."
            )
        elif not head and (shards or tile) and model.path:
            survey.notes.append("No output head was found, so none was cut into shards or tiles.")
        # Only fp16 has been timed, and only one row per call is a token.
        is_timed = bits in (None, 16) and options.rows in (None, 1)
        if model.has_token_rate and is_timed and not survey.left_out:
            self._per_token = per_token
        self._surveys.append(survey)

    def _converted(self, layer: NamedLayer, path: str | None) -> Iterator[LayerGroup]:
        """Yield the advice for what a converter will make of a layer. A shape has no `path`."""
        bits, shards, tile = self._conversion
        shape = layer.shape._replace(bits=bits or 16, may_widen=bits == 4)
        parts = _head_parts(shape, shards, tile) if layer.is_head else {shape: 1}
        usage = Usage(self._options.rows or 1, shape.kernel_area > 1, is_converted=not path)
        for part, count in parts.items():
            advice = advise(part, self._options, usage)
            if layer.is_extra and advice.severity not in (None, "note"):
                advice = replace(advice, severity="note", notes=(*advice.notes, _EXTRA))
            count *= layer.number
            yield LayerGroup(
                **vars(advice), name=layer.name, weight=layer.weight, path=path, count=count
            )

    def finish(self) -> Plan:
        surveys, options = self._surveys, self._options
        layers = tuple(group for survey in surveys for group in survey.groups)
        notes = [*(note for survey in surveys for note in survey.notes), *self._notes]
        notes += notes_on(layers)
        if not self._failures:  # a name may be in what could not be read
            notes += selection_notes(surveys, options)
        counts: Counter[Severity | None] = Counter()
        for layer in layers:
            counts[layer.severity] += layer.count
        unchecked = (_as_error(each) for survey in surveys for each in survey.unchecked)
        result = Plan(
            profile=options.profile,
            layers=layers,
            counts=dict(counts),
            left_out=sum(survey.left_out for survey in surveys),
            streaming_us=streaming_us(layers),
            tokens_per_second=_token_rate(self._per_token),
            notes=tuple(notes),
            errors=(*self._failures, *unchecked),
            fails=reaches(counts, options.fail_on),
        )
        if self._failures:
            error = IncompletePlanError(self._failures[0].message, path=self._failures[0].path)
            error.plan = result
            raise error
        return result


def _token_rate(layers: Sequence[LayerGroup]) -> BeforeAfter | None:
    """Return a decoder's tokens per second, given that it reads every weight once per token."""
    if not layers or not all(layer.time_us for layer in layers):
        return None
    return BeforeAfter(*(1e6 / time for time in streaming_us(layers)))


def _is_source(path: Path) -> bool:
    """Say whether to read a config or a checkpoint, even if its folder holds Core ML models."""
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return True
    with suppress(FormatError):
        return bool(read_config(str(path)))
    return is_checkpoint(str(path)) and not any(map(form_of, path.iterdir()))


def _hub_path(url: str, inner: Path) -> str:
    repository, at, revision = url.partition("@")
    return f"{repository.rstrip('/')}/{inner.as_posix()}{at}{revision}" if inner.parts else url


def _head_parts(head: Layer, shards: int | None, tile: int | None) -> dict[Layer, int]:
    """Return the layers that a converter makes of an output head, and how many of each."""
    if tile:
        tiles, rest = divmod(head.out_channels, tile)
        sizes = (tile, tiles), (rest, 1)
    else:
        size, larger = divmod(head.out_channels, shards or 1)
        if not size:
            raise UsageError(f"cannot cut {head.out_channels} output channels into {shards} shards")
        sizes = (size + 1, larger), (size, (shards or 1) - larger)
    return {head.piece("out", size): count for size, count in sizes if size and count}


def _as_error(unchecked: Unchecked) -> PlanError:
    path, stage, function, name, reason = unchecked
    place = f" in {'/'.join(filter(None, [stage, function]))}" if function else ""
    return PlanError(path, f"{name}{place} was not checked: {reason}; `ignore` leaves it out")
