"""Tells when two things in a folder are forms of one model, so that it is planned once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tdtools import filetypes
from tdtools.models.coreml.layers import LayerOperation
from tdtools.models.coreml.load import CoreMLModel
from tdtools.models.layers import Model, NamedLayer
from tdtools.notch.splits import Layer

# A whole model's name has only words for its format and precision, as in model_q4f16.onnx.
_WORD_OF_WHOLE_MODEL = re.compile(
    r".*\d.*|model|consolidated|weights|diffusion|pytorch|tf|flax|rust|openvino|onnx|data"
    r"|(en|de)coder|with|past|merged|quantized|vnni|of"
)
# An export in fp32 may store a tied weight twice.
_MOST_BYTES_PER_PARAMETER = 8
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


def is_export(file: Path, size: int, parameters: Mapping[Path, int]) -> bool:
    """Say whether a file's name, place and size show it to be another form of a model.

    `parameters` has the size of each checkpoint by its path without a suffix, and that of each
    whole model by its folder.
    """
    folder = file.parent
    # Exports may have a folder that is named for their format, and Meta's files are in original/.
    is_apart = folder.name in (file.suffix[1:], "onnx", "openvino", "original")
    places = [file.with_suffix("")]
    if is_whole_model(file):
        places += [folder, folder.parent] if is_apart else [folder]
    most = max(parameters.get(place, 0) for place in places) * _MOST_BYTES_PER_PARAMETER
    return filetypes.is_export(file.name) and size <= most


def is_whole_model(file: Path) -> bool:
    """Say whether a file is named as a whole model is, and not as an adapter or a part."""
    return all(map(_WORD_OF_WHOLE_MODEL.fullmatch, re.split(r"[._-]", file.stem)))


class HeldLayers:
    """The shapes of some models' layers, as matrices, whether they are whole or in pieces."""

    def __init__(self, coreml: Iterable[CoreMLModel], others: Iterable[Model] = ()) -> None:
        self._counts = Counter(_matrix(each.shape) for model in others for each in model.layers)
        self._heads: set[tuple[int, int]] = set()
        for found in (found for model in coreml for found in model.layers.values()):
            self._counts.update(_whole_layers(found.layers))
            shards: Counter[tuple[object, str, int]] = Counter()
            for each in found.layers:
                stem = re.sub(r"(_piece)?_?\d+", "", each.weight_name or each.name)
                shards[each.function, stem, each.shape.in_channels] += each.shape.out_channels
            self._heads |= {(inputs, outputs) for (_, _, inputs), outputs in shards.items()}

    def has_any(self, matrices: Iterable[tuple[int, int]]) -> bool:
        return any(matrix in self._counts for matrix in matrices)

    def has_shape_of(self, layer: NamedLayer) -> bool:
        return _matrix(layer.shape) in self._counts or self._has_head(layer)

    def lacking(self, layers: Iterable[NamedLayer]) -> list[NamedLayer]:
        """Return the layers that the models lack. A held layer cancels one layer of its shape."""
        used, left = Counter[tuple[int, int]](), []
        for layer in layers:
            matrix = _matrix(layer.shape)
            used[matrix] += layer.number
            number = min(layer.number, used[matrix] - self._counts[matrix])
            if number > 0 and not self._has_head(layer):
                left.append(layer._replace(number=number))
        return left

    def _has_head(self, layer: NamedLayer) -> bool:
        return layer.is_head and _matrix(layer.shape) in self._heads


def _matrix(layer: Layer) -> tuple[int, int]:
    return layer.in_channels * layer.kernel_area, layer.out_channels


def _whole_layers(layers: Iterable[LayerOperation]) -> Iterator[tuple[int, int]]:
    """Yield the shape that each weight may have had before `split` cut it along either axis."""
    pieces = defaultdict(list)
    for each in layers:
        name = _PIECE.sub("", each.name)
        pieces[each.function, name, each.operands.weight_parameter].append(each)
    # Functions may share a weight, which counts once.
    by_storage = {tuple(each.storage for each in parts): parts for parts in pieces.values()}
    for parts in by_storage.values():
        inputs, outputs = zip(*(_matrix(each.shape) for each in parts), strict=True)
        yield from {(inputs[0], sum(outputs)), (sum(inputs), outputs[0])}
