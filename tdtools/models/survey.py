"""The advice for every layer that was found, under the names that a user knows them by.

`plan` and `split` both start from a Survey, so they give the same answer.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from tdtools import wording
from tdtools.errors import FormatError, UsageError
from tdtools.models.advice import MANY_ROWS, Advice, LayerGroup, Options, Usage, advise
from tdtools.models.coreml import constants
from tdtools.models.coreml.layers import LayerOperation, ProgramLayers, UnsizedOperation
from tdtools.models.coreml.load import CoreMLModel, ProgramFile, interpreting
from tdtools.models.coreml.rewrite import smallest_step
from tdtools.models.duplicates import identity
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.read import Found, Unread
from tdtools.notch.splits import Layer, may_reach_notch
from tdtools.severity import Severity
from tdtools.wording import DIGITS, shared_pattern

# What converters add to the name that a weight has in the model's source.
_DECORATION = re.compile(
    r"^(model_)+(?=\D)|(_weight(_\d+)?|_[xy]_\d+)?"
    r"(_(to_fp16|cast_fp16|promoted|palettized|quantized|sparsified|transposed))*"
    r"(?=(_piece_\d+)*$)"
)
_ANONYMOUS = re.compile(
    r"(const(expr\w*?)?|var|op|cast|concat|expand_dims|reshape|transpose)?_?\d+(_piece_\d+)*|"
)
# How converters cut an output head, as shards or a tile: ANEMLL's two ways, and ANEForge's.
_HEAD_CUTS = {
    "whole": (1, None),
    "in 8 shards": (8, None),
    "in 16 shards": (16, None),
    "in tiles of 16,384": (None, 16384),
}


class Unchecked(NamedTuple):
    """A layer whose lanes cannot be sized, or a model or a stage that could not be read.

    Only a layer of a Core ML model has a `function`.
    """

    path: str
    stage: str | None
    function: str | None
    name: str
    reason: str
    message: str


def unsized_layer(path: str, stage: str, function: str | None, name: str, reason: str) -> Unchecked:
    place = f" in {'/'.join(filter(None, [stage, function]))}" if function else ""
    message = f"{name}{place} was not checked: {reason}; `ignore` leaves it out"
    return Unchecked(path, stage or None, function, name, reason, message)


class AdvisedOperation(NamedTuple):
    """A layer's operation with its advice. `is_copied` says that its cut stores a weight twice."""

    file: ProgramFile
    stage: str
    layer: LayerOperation
    advice: Advice
    is_copied: bool


class Survey:
    """The advice for all that was found, and what could not be checked.

    `groups` counts a model that is there in both forms once, and `operations` has both, by their
    paths. `unchecked` begins with what is `unread`. `decoders` has the groups that each decoder
    reads for a token, and `left_out` counts what `only` and `ignore` excluded.
    """

    def __init__(self, found: Found, options: Options) -> None:
        self.groups: list[LayerGroup] = []
        self.operations: dict[str, list[AdvisedOperation]] = {}
        self.unread: list[Unchecked] = []
        self.decoders: list[list[LayerGroup]] = []
        self.notes: list[str] = []
        self.left_out = 0
        self._options = options
        self._unsized: list[Unchecked] = []
        self._names = set(found.ignored)
        self._with_twins = _with_twins(found.coreml.values(), options)
        self._has_several = len(found.coreml) - len(found.twins) + len(found.unconverted) > 1
        for each in found.unread:
            self._add_unread(each)
        for path, coreml in found.coreml.items():
            try:
                self._add_coreml(path, coreml, is_twin=path in found.twins)
            except FormatError as error:
                self._add_unread(Unread(path, error.message))
        for path, model in found.unconverted.items():
            self._add_unconverted(path, model)
        self.unchecked = [*self.unread, *self._unsized]
        self.notes += [*self._layer_notes(), *found.notes, *self._selection_notes()]

    def _chooses(self, names: Iterable[str | None], count: int = 1) -> bool:
        """Record the names of some layers, and say whether the options choose them."""
        known = set(filter(None, names))
        self._names |= known
        is_chosen = self._options.chooses(known)
        if not is_chosen:
            self.left_out += count
        return is_chosen

    def _note(self, path: str, note: str) -> None:
        self.notes.append(f"{path}: {note}" if self._has_several else note)

    def _add_unread(self, unread: Unread) -> None:
        """Record an unread model. `only` cannot leave it out, as it may hold a chosen layer."""
        path, reason, stage = unread
        names = {stage} if stage else {path, PurePath(path).name}
        self._names |= names
        if self._options.ignores(names):
            self.notes.append(f"`ignore` left out {stage or path}, which was not checked.")
            return
        message = f"its stage {stage} was not checked: {reason}" if stage else reason
        self.unread.append(
            Unchecked(path, stage, None, stage or PurePath(path).name, reason, message)
        )

    def _add_coreml(self, path: str, model: CoreMLModel, *, is_twin: bool) -> None:
        left_out, unsized = self.left_out, len(self._unsized)
        with interpreting(model.path):
            operations = self.operations[path] = [
                operation
                for file in model.files
                for stage in file.programs
                for operation in self._advised(path, file, stage, model.layers[stage])
            ]
        if is_twin:  # its compiled form reports the same layers
            self.left_out = left_out
            del self._unsized[unsized:]
            return
        self.groups += _grouped(operations, path)
        if any(each.layer.is_fp32 for each in operations):
            self.notes.append(
                f"{path} has layers that compute in fp32. The Neural Engine runs only fp16, so they"
                " meet the notch only once they are converted with compute_precision=FLOAT16."
            )

    def _advised(
        self, path: str, file: ProgramFile, stage: str, found: ProgramLayers
    ) -> list[AdvisedOperation]:
        for each in found.unsized:
            if not may_reach_notch(each.largest_lane, self._options.profile):
                self._names |= _names(each)
            elif self._chooses(_names(each)):
                self._unsized.append(
                    unsized_layer(path, stage, each.function.name, each.name, each.reason)
                )
        sharers = defaultdict(list)
        for layer in found.layers:
            sharers[layer.storage].append(layer)
        advised = {}
        for storage, layers in sharers.items():
            names = (name for layer in layers for name in _names(layer))
            if self._chooses(names, sum(each.function is layers[0].function for each in layers)):
                reader = found.other_readers.get(storage)
                has_twin = layers[0] in self._with_twins
                for layer, advice, is_copied in _advise_sharers(
                    layers, reader, has_twin, self._options
                ):
                    advised[layer] = AdvisedOperation(file, stage, layer, advice, is_copied)
        return [advised[layer] for layer in found.layers if layer in advised]

    def _add_unconverted(self, path: str, model: Model) -> None:
        options, left_out, per_token = self._options, self.left_out, []
        for note in model.notes:
            self._note(path, note)
        for layer in model.layers:
            groups = _converted(layer, path or None, options)
            if self._chooses([layer.name, layer.weight], sum(each.count for each in groups)):
                self.groups += groups
                if not layer.is_extra:
                    per_token += groups
        for name, reason in model.unsized:
            if self._chooses([name]):
                self._unsized.append(unsized_layer(path, "", None, name, reason))
        has_head = any(layer.is_head for layer in model.layers)
        if path and not has_head and (options.lm_head_shards or options.lm_head_tile):
            self._note(path, "No output head was found, so none was cut into shards or tiles.")
        # Only fp16 has been timed, and only one row per call is a token.
        is_timed = options.bits in (None, 16) and options.rows in (None, 1)
        if model.has_token_rate and is_timed and self.left_out == left_out:
            self.decoders.append(per_token)

    def _layer_notes(self) -> Iterator[str]:
        """Yield each note once, after the names of the layers and models that it is about."""
        groups = defaultdict(list)
        for group in self.groups:
            for note in group.notes:
                groups[note].append(group)
        for note, each in groups.items():
            names = wording.first_few([*dict.fromkeys(group.name for group in each)])
            paths = wording.first_few([*dict.fromkeys(group.path or "" for group in each)])
            yield f"{names}{f' in {paths}' if self._has_several else ''}: {note}."

    def _selection_notes(self) -> list[str]:
        """Return the notes on `only` and `ignore`. Their globs are checked if all was read."""
        options = self._options
        notes = [] if self.unread else options.check_globs(self._names)
        if self.left_out:
            keywords = {"`only`": options.only, "`ignore`": options.ignore}
            given = wording.listing([name for name, globs in keywords.items() if globs])
            notes.append(f"{given} left out {wording.count(self.left_out, 'layer')}.")
        return notes


def _converted(layer: NamedLayer, path: str | None, options: Options) -> list[LayerGroup]:
    """Return the advice for what a converter will make of a layer. A shape has no `path`."""
    shape = layer.shape._replace(bits=options.bits or 16, may_widen=options.bits == 4)
    usage = Usage(options.rows or 1, shape.kernel_area > 1, "unconverted" if path else "shape")

    def groups(shards: int | None, tile: int | None) -> list[LayerGroup]:
        return [
            LayerGroup(
                **vars(advise(part, options, usage)),
                name=layer.name,
                weight=layer.weight,
                path=path,
                count=count * layer.number,
            )
            for part, count in _parts(shape, shards, tile).items()
        ]

    if layer.is_head and (options.lm_head_shards or options.lm_head_tile):
        return groups(options.lm_head_shards, options.lm_head_tile)
    (whole,) = groups(1, None)
    if not layer.is_head:
        return [whole]
    cuts = {
        name: any(each.severity in ("warning", "error") for each in groups(shards, tile))
        for name, (shards, tile) in _HEAD_CUTS.items()
        if (shards or 1) <= shape.out_channels
    }
    if len(set(cuts.values())) < 2:
        return [whole]
    hit = wording.listing([name for name, is_hit in cuts.items() if is_hit])
    clear = wording.listing([name for name, is_hit in cuts.items() if not is_hit])
    note = (
        f"it is in the notch {hit}, and clear {clear}; say how your converter cuts it, with"
        " `lm_head_shards` (1 is whole) or `lm_head_tile`"
    )
    # Any other cut is only a guess at what a converter might do.
    is_likely = cuts["whole"] or cuts.get(f"in {layer.shards} shards")
    severity: Severity = "warning" if is_likely else "note"
    return [replace(whole, severity=severity, is_certain=False, notes=(note, *whole.notes))]


def _parts(head: Layer, shards: int | None, tile: int | None) -> dict[Layer, int]:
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


def _twin_key(layer: LayerOperation) -> tuple[str, Layer]:
    """Return what a layer shares with its twin in another model, such as the one for prefill."""
    return label("", layer.weight_name), layer.shape


def _with_twins(models: Collection[CoreMLModel], options: Options) -> set[LayerOperation]:
    """Return the layers of which another model has a chosen twin that runs on few rows."""
    layers, owners = [], defaultdict(set)
    for model in models:
        owner = hash(identity(model))  # a package and its compiled form are one model
        for layer in (each for found in model.layers.values() for each in found.layers):
            layers.append((owner, layer))
            if options.chooses(_names(layer)) and (rows_of(layer, options.rows) or 1) < MANY_ROWS:
                owners[_twin_key(layer)].add(owner)
    return {layer for owner, layer in layers if owners[_twin_key(layer)] - {owner}}


def _advise_sharers(
    layers: Sequence[LayerOperation], other_reader: str | None, has_twin: bool, options: Options
) -> Iterator[tuple[LayerOperation, Advice, bool]]:
    """Yield each use of one weight, with its advice and whether that copies the weight.

    The use with the fewest rows decides for all, so that they are cut alike.
    """
    each_rows = [rows_of(layer, options.rows) for layer in layers]
    rows = None if None in each_rows else min(each or 0 for each in each_rows)
    usages = {layer: _usage(layer, rows, options)._replace(has_twin=has_twin) for layer in layers}
    advice = {layer: advise(layer.shape, options, usages[layer]) for layer in layers}
    cuts = {
        (each.pieces, _stored_axis(layer, options)) if each.pieces else None
        for layer, each in advice.items()
    }
    reader = other_reader or ("a layer that needs other pieces" if len(cuts) > 1 else None)
    for layer in layers:
        if reader and advice[layer].pieces and not options.copy_shared:
            obstacle = (
                f"it shares its weights with {reader}, so they would be stored twice;"
                " split with `copy_shared` to allow that"
            )
            advice[layer] = advise(layer.shape, options, usages[layer]._replace(obstacle=obstacle))
        noted = replace(
            advice[layer], notes=(*advice[layer].notes, *layer.assumptions), is_fp32=layer.is_fp32
        )
        yield layer, noted, bool(reader and noted.pieces)


def rows_of(layer: LayerOperation, otherwise: int | None) -> int | None:
    """Return a layer's fewest rows if they are exact or known to be many, or else `otherwise`."""
    return layer.rows if layer.has_exact_rows or layer.rows >= MANY_ROWS else otherwise


def _usage(layer: LayerOperation, rows: int | None, options: Options) -> Usage:
    usage = Usage(rows, layer.op.type.startswith("conv"), "coreml")
    try:
        return usage._replace(step=smallest_step(layer, options.axis))
    except constants.UncuttableError as error:
        return usage._replace(obstacle=str(error))


def _stored_axis(layer: LayerOperation, options: Options) -> int:
    return constants.bulk_axis(layer.operands.weight, layer.operands.weight_axes[options.axis])


def _names(layer: LayerOperation | UnsizedOperation) -> set[str]:
    """Return the names by which `only` and `ignore` may choose a layer."""
    return set(filter(None, [layer.name, layer.weight_name, label(layer.name, layer.weight_name)]))


def label(name: str, weight: str | None) -> str:
    """Return what to call a layer: its weight's name, unless a converter made that up."""
    plain = _DECORATION.sub("", weight or "")
    return name if _ANONYMOUS.fullmatch(plain) else plain


def _grouped(operations: Iterable[AdvisedOperation], path: str) -> Iterator[LayerGroup]:
    """Group layers whose names differ only in numbers. A shared weight counts once."""
    groups: dict[tuple[Advice, object], list[tuple[str, str]]] = defaultdict(list)
    first_function: dict[object, object] = {}
    for file, _, layer, advice, _ in operations:
        use = file.path, layer.storage, advice
        if first_function.setdefault(use, layer.function) is layer.function:
            names = label(layer.name, layer.weight_name), layer.weight_name or ""
            groups[advice, tuple(DIGITS.sub("0", name) for name in names)].append(names)
    for (advice, _), each in groups.items():
        name, weight = map(shared_pattern, zip(*each, strict=True))
        yield LayerGroup(
            **vars(advice), name=name, weight=weight or None, path=path, count=len(each)
        )
