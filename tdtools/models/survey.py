"""The advice for every layer of a model, under the names that a user knows them by."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tdtools import notch, wording
from tdtools.errors import FormatError
from tdtools.models.advice import MANY_ROWS, Advice, LayerGroup, Options, Usage, advise
from tdtools.models.coreml import constants
from tdtools.models.coreml.layers import LayerOperation, UnsizedOperation, find_layers
from tdtools.models.coreml.load import (
    COMPILED,
    PACKAGE,
    CoreMLModel,
    ProgramFile,
    form_of,
    interpreting,
)
from tdtools.models.coreml.rewrite import smallest_step
from tdtools.notch.splits import is_well_outside
from tdtools.wording import DIGITS, shared_pattern

# What converters add to the name that a weight has in the model's source.
_DECORATION = re.compile(
    r"^(model_)+(?=\D)|(_weight(_\d+)?|_[xy]_\d+)?"
    r"(_(to_fp16|cast_fp16|promoted|palettized|quantized|sparsified|transposed))*"
    r"(?=(_piece_\d+)*$)"
)
_ANONYMOUS = re.compile(
    r"(const(expr\w*?)?|var|op|cast|expand_dims|reshape|transpose)?_?\d+(_piece_\d+)*|"
)


class Unchecked(NamedTuple):
    """A layer whose lanes cannot be sized, or a model or stage that holds no program."""

    path: str
    stage: str | None
    function: str | None
    name: str
    reason: str


class AdvisedOperation(NamedTuple):
    """A use of a weight. It `is_copied` if cutting it stores that weight twice."""

    file: ProgramFile
    stage: str
    layer: LayerOperation
    advice: Advice
    is_copied: bool


@dataclass
class Survey:
    """What was found in one model.

    `names` are all those that `only` and `ignore` could match, and `left_out` counts the layers
    that they excluded. Only a Core ML model has `operations`.
    """

    groups: list[LayerGroup] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    left_out: int = 0
    operations: list[AdvisedOperation] = field(default_factory=list)

    def chooses(self, options: Options, names: Iterable[str | None], count: int = 1) -> bool:
        """Record the names of some layers, and say whether the options choose them."""
        known = set(filter(None, names))
        self.names |= known
        is_chosen = options.chooses(known)
        self.left_out += 0 if is_chosen else count
        return is_chosen


def selection_notes(surveys: Sequence[Survey], options: Options) -> list[str]:
    """Return notes on what `only` and `ignore` left out.

    Raises UsageError if `only` matches no layer.
    """
    notes = options.check_globs({name for each in surveys for name in each.names})
    if left_out := sum(each.left_out for each in surveys):
        given = ["`only`"] * bool(options.only) + ["`ignore`"] * bool(options.ignore)
        notes.append(f"{wording.listing(given)} left out {wording.count(left_out, 'layer')}.")
    return notes


def survey_coreml(model: CoreMLModel, path: str, options: Options) -> Survey:
    """Return the advice for a Core ML model, which is shown as `path`."""
    survey = Survey()
    for stage, reason in model.unread:
        if survey.chooses(options, [name := stage or model.path.name]):
            survey.unchecked.append(Unchecked(path, stage or None, None, name, reason))
    with interpreting(model.path):
        for file in model.files:
            for stage in file.programs:
                _add_program(survey, file, stage, path, options)
    survey.groups = _grouped(survey.operations, path)
    if any(each.layer.op.outputs[0].type.element == "fp32" for each in survey.operations):
        survey.notes.append(
            f"{path} has layers that compute in fp32. The Neural Engine runs only fp16, so they"
            " meet the notch only once they are converted with compute_precision=FLOAT16."
        )
    return survey


def require_program(model: CoreMLModel) -> CoreMLModel:
    """Return a model that was asked for by name, unless it holds no program at all."""
    if not model.files:
        raise FormatError(model.unread[0][1], path=str(model.path))
    return model


def _add_program(
    survey: Survey, file: ProgramFile, stage: str, path: str, options: Options
) -> None:
    found = find_layers(file.programs[stage])
    for each in found.unsized:
        if not _may_reach_notch(each, options.profile):
            survey.names.update(filter(None, _names(each)))
        elif survey.chooses(options, _names(each)):
            place = path, stage or None, each.function.name
            survey.unchecked.append(Unchecked(*place, each.name, each.reason))
    sharers = defaultdict(list)
    for layer in found.layers:
        sharers[layer.storage].append(layer)
    advised = {}
    for storage, layers in sharers.items():
        names = (name for layer in layers for name in _names(layer))
        count = sum(each.function is layers[0].function for each in layers)
        if survey.chooses(options, names, count):
            reader = found.other_readers.get(storage)
            for layer, advice, is_copied in _advise_sharers(layers, reader, options):
                advised[layer] = AdvisedOperation(file, stage, layer, advice, is_copied)
    survey.operations += (advised[layer] for layer in found.layers if layer in advised)


def _may_reach_notch(unsized: UnsizedOperation, profile: notch.Profile) -> bool:
    lane = unsized.largest_lane
    return lane > profile.period_bytes or not is_well_outside(lane, profile)


def _advise_sharers(
    layers: Sequence[LayerOperation], other_reader: str | None, options: Options
) -> Iterator[tuple[LayerOperation, Advice, bool]]:
    """Yield each use of one weight, with its advice and whether that copies the weight.

    The use with the fewest rows decides for all, so that they are cut alike.
    """
    each_rows = [rows_of(layer, options.rows) for layer in layers]
    rows = None if None in each_rows else min(each or 0 for each in each_rows)
    usages = {layer: _usage(layer, rows, options) for layer in layers}
    advice = {layer: advise(layer.shape, options, usages[layer]) for layer in layers}
    cuts = {
        (pieces := advice[each].pieces) and (pieces, _stored_axis(each, options)) for each in layers
    }
    reader = other_reader or ("a layer that needs other pieces" if len(cuts) > 1 else None)
    for layer in layers:
        if reader and advice[layer].pieces and not options.copy_shared:
            obstacle = (
                f"it shares its weights with {reader}, so they would be stored twice;"
                " split with `copy_shared` to allow that"
            )
            advice[layer] = advise(layer.shape, options, usages[layer]._replace(obstacle=obstacle))
        yield layer, advice[layer], bool(reader and advice[layer].pieces)


def rows_of(layer: LayerOperation, otherwise: int | None) -> int | None:
    """Return a layer's fewest rows, if they can be told or are many whatever the rest may be."""
    return layer.rows if layer.has_exact_rows or layer.rows >= MANY_ROWS else otherwise


def _usage(layer: LayerOperation, rows: int | None, options: Options) -> Usage:
    usage = Usage(rows, is_convolution=layer.op.type.startswith("conv"))
    try:
        return usage._replace(step=smallest_step(layer, options.axis))
    except constants.UncuttableError as error:
        return usage._replace(obstacle=str(error))


def _stored_axis(layer: LayerOperation, options: Options) -> int:
    return constants.bulk_axis(layer.operands.weight, layer.operands.weight_axes[options.axis])


def _names(layer: LayerOperation | UnsizedOperation) -> list[str | None]:
    return [layer.name, layer.weight_name, label(layer.name, layer.weight_name)]


def label(name: str, weight: str | None) -> str:
    """Return what to call a layer: its weight's name, unless a converter made that up."""
    plain = _DECORATION.sub("", weight or "")
    return name if _ANONYMOUS.fullmatch(plain) else plain


def _grouped(operations: Iterable[AdvisedOperation], path: str) -> list[LayerGroup]:
    """Group layers whose names differ only in numbers. What functions share counts once."""
    groups: dict[object, list[tuple[str, str]]] = defaultdict(list)
    advice_of: dict[object, Advice] = {}
    first_function: dict[object, object] = {}
    for file, _, layer, advice, _ in operations:
        use = file.path, layer.storage, advice
        if first_function.setdefault(use, layer.function) is layer.function:
            names = label(layer.name, layer.weight_name), layer.weight_name or ""
            key = *(DIGITS.sub("0", name) for name in names), advice
            groups[key].append(names)
            advice_of[key] = advice
    return [
        LayerGroup(
            **vars(advice_of[key]), name=name, weight=weight or None, path=path, count=len(each)
        )
        for key, each in groups.items()
        for name, weight in [map(shared_pattern, zip(*each, strict=True))]
    ]


def duplicate_packages(surveys: Mapping[Path, Survey]) -> dict[Path, Path]:
    """Return each package that another folder has compiled, with the same name and layers."""

    def identity(path: Path) -> object:
        return path.stem, *(replace(group, path=None) for group in surveys[path].groups)

    compiled = {identity(path): path for path in surveys if form_of(path) == COMPILED}
    packages = (path for path in surveys if form_of(path) == PACKAGE and surveys[path].groups)
    return {path: compiled[identity(path)] for path in packages if identity(path) in compiled}
