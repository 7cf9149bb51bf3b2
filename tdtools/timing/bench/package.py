"""Writes a package of one 1×1 conv, without coremltools' converter, which needs native parts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from tdtools.files import CHUNK
from tdtools.models.coreml import mil
from tdtools.models.coreml.protobuf import proto, write_program, write_variables
from tdtools.models.coreml.save import Blob, write_blob
from tdtools.saving import write_folder
from tdtools.timing.shapes import Channels

# A 1×1 conv on this many rows is reported to reach the engine, where a lone `linear` does not.
ROWS = 32
SOURCE, RESULT = "x", "y"

_SPECIFICATION_VERSION, _OPSET = 7, "CoreML6"  # those of iOS 16
_FP16 = 1  # in a blob's record
_AUTHOR, _SPECIFICATION, _WEIGHTS = "com.apple.CoreML", "model.mlmodel", "weights"


def write_package(shape: Channels, folder: Path) -> Path:
    """Write a shape's package into a folder, and return its path."""

    def fill(draft: Path) -> None:
        data = draft / "Data" / _AUTHOR
        (data / _WEIGHTS).mkdir(parents=True)
        with (data / _WEIGHTS / "weight.bin").open("wb") as file:
            blob = Blob(_FP16, shape.weight_bytes, 0, 0, bytes(32))
            offset = write_blob(file, 1, blob, _weights(shape))
        weight = mil.Stored(f"@model_path/{_WEIGHTS}/weight.bin", offset)
        (data / _SPECIFICATION).write_bytes(_specification(shape, weight))
        (draft / "Manifest.json").write_text(json.dumps(_manifest(), indent=4), "utf-8")
        draft.chmod(data.stat().st_mode)  # a draft is private

    write_folder(folder / shape.name, fill)
    return folder / shape.name


def activations(channels: int) -> mil.Dims:
    """Return the shape of the layer's source or result."""
    return 1, channels, 1, ROWS


def _weights(shape: Channels) -> Iterator[bytes]:
    """Yield random weights, a few at a time. None is zero, since the engine skips zeros."""
    generator, count = np.random.default_rng(shape), shape.inputs * shape.outputs
    for start in range(0, count, CHUNK):
        noise = generator.random(min(CHUNK, count - start), np.float32)
        yield (np.copysign(noise + 0.5, noise - 0.5) / shape.inputs**0.5).astype("<f2").tobytes()


def _specification(shape: Channels, weight: mil.Stored) -> bytes:
    source = mil.Variable(SOURCE, mil.Type("fp16", activations(shape.inputs)))
    result = mil.Variable(RESULT, mil.Type("fp16", activations(shape.outputs)))
    constants = {
        "weight": mil.Value(mil.Type("fp16", (shape.outputs, shape.inputs, 1, 1)), weight),
        "strides": mil.new_value("int32", (2,), (1, 1)),
        "pad_type": mil.new_value("string", (), ["valid"]),
        "pad": mil.new_value("int32", (4,), (0, 0, 0, 0)),
        "dilations": mil.new_value("int32", (2,), (1, 1)),
        "groups": mil.new_value("int32", (), [1]),
    }
    names = {key: f"{RESULT}_{key}_0" for key in constants}
    operations = [
        mil.Operation("const", [mil.Variable(names[key], value.type)], {}, {"val": value})
        for key, value in constants.items()
    ]
    operations.append(mil.Operation("conv", [result], {"x": SOURCE, **names}, {}))
    for op in operations:
        op.attributes["name"] = mil.new_value("string", (), [op.name])

    spec = proto().Model_pb2.Model(specificationVersion=_SPECIFICATION_VERSION)
    for features, each in ((spec.description.input, source), (spec.description.output, result)):
        array = features.add(name=each.name).type.multiArrayType
        array.shape[:], array.dataType = each.type.shape, array.FLOAT16
    spec.mlProgram.version = 1
    main = spec.mlProgram.functions["main"]
    main.opset = _OPSET
    write_variables([source], main.inputs)
    bodies = {_OPSET: mil.MilBlock([], operations, [RESULT])}
    write_program(mil.MilProgram({}, [mil.Function("main", [source], {}, bodies, {})]), spec, {})
    return bytes(spec.SerializeToString(deterministic=True))


def _manifest() -> dict[str, Any]:
    items = {
        str(uuid4()): {
            "author": _AUTHOR,
            "description": f"CoreML Model {kind}",
            "name": name,
            "path": f"{_AUTHOR}/{name}",
        }
        for name, kind in ((_SPECIFICATION, "Specification"), (_WEIGHTS, "Weights"))
    }
    root = next(iter(items))
    return {"fileFormatVersion": "1.0.0", "itemInfoEntries": items, "rootModelIdentifier": root}
