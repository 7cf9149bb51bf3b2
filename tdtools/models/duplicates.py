"""Tells when two things in a folder are forms of one model, so that it is planned once."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from tdtools import filetypes
from tdtools.models.coreml.layers import LayerOperation
from tdtools.models.coreml.load import CoreMLModel
from tdtools.models.layers import NamedLayer
from tdtools.notch.splits import Layer

# The checkpoint that a config describes, as transformers, diffusers, Mistral and MLX name it.
_MAIN = re.compile(r"((diffusion_pytorch_)?model|consolidated|weights)[.-]")
# What Trainer saves beside it, which is no model.
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state(_\d+)?)\.pth?")
# An export is named for no part of a model, as tf_model.h5 and 64-fp16.tflite are.
_EXPORT = re.compile(r"((diffusion_)?(pytorch|tf|flax)_)?model|consolidated|\d+[.-]")
_PIECE = re.compile(r"(_piece_\d+)+$")


def identity(model: CoreMLModel) -> object:
    """Return what a package and the model that was compiled from it have in common."""
    layers = (
        (stage, each.function.name, each.name, each.shape, each.rows, each.is_fp32)
        for stage, found in model.layers.items()
        for each in found.layers
    )
    unsized = (each.name for found in model.layers.values() for each in found.unsized)
    return model.path.stem, tuple(layers), tuple(unsized)


def is_main(checkpoint: Path) -> bool:
    """Say whether a checkpoint is named as a whole model is, and not as an adapter or a part."""
    return bool(_MAIN.match(checkpoint.name))


def is_copy(file: Path, checkpoints: Collection[Path]) -> bool:
    """Say whether a file in a format that is not read holds one of these checkpoints again."""
    name, folder = file.name, file.parent
    if not (filetypes.is_pytorch(name) or filetypes.is_export(name)):
        return False
    # Exports may have a folder that is named for their format, and Meta's files are in original/.
    is_apart = folder.name in (file.suffix[1:], "original")
    for each in checkpoints:
        is_beside = folder == each.parent
        if is_beside and (file.stem == each.stem or _TRAINING_STATE.fullmatch(name)):
            return True
        is_export = _EXPORT.match(name) if is_beside else is_apart and folder.parent == each.parent
        if is_export and is_main(each):
            return True
    return False


def not_converted(layers: Iterable[NamedLayer], models: Sequence[CoreMLModel]) -> list[NamedLayer]:
    """Return the layers that these models lack. Each of theirs stands for one of its shape."""
    converted: Counter[tuple[int, int]] = Counter()
    heads = set()
    for found in (found for model in models for found in model.layers.values()):
        converted.update(_whole_layers(found.layers))
        shards: Counter[tuple[object, str, int]] = Counter()
        for each in found.layers:
            stem = re.sub(r"(_piece)?_?\d+", "", each.weight_name or each.name)
            shards[each.function, stem, each.shape.in_channels] += each.shape.out_channels
        heads |= {(inputs, outputs) for (_, _, inputs), outputs in shards.items()}
    left = []
    for layer in layers:
        matrix = _matrix(layer.shape)
        number = layer.number - converted[matrix]
        converted[matrix] = max(-number, 0)
        if number > 0 and not (layer.is_head and matrix in heads):
            left.append(layer._replace(number=number))
    return left


def _matrix(layer: Layer) -> tuple[int, int]:
    return layer.in_channels * layer.kernel_area, layer.out_channels


def _whole_layers(layers: Iterable[LayerOperation]) -> Iterator[tuple[int, int]]:
    """Yield the shape that each weight may have had before `split` cut it along either axis."""
    pieces = defaultdict(list)
    for each in layers:
        name = _PIECE.sub("", each.name)
        pieces[each.function, name, each.operands.weight_parameter].append(each)
    # Functions may share a weight.
    for parts in {
        tuple(each.storage for each in parts): parts for parts in pieces.values()
    }.values():
        inputs, outputs = zip(*(_matrix(each.shape) for each in parts), strict=True)
        yield from {(inputs[0], sum(outputs)), (sum(inputs), outputs[0])}
