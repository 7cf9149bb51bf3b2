"""Reads and writes the programs of a package's specification, which is a protobuf message."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, TypeAlias

from tdtools.errors import FormatError
from tdtools.extras import needing_extra, quietly
from tdtools.models.coreml.mil import (
    FLEXIBLE,
    Argument,
    Binding,
    Element,
    Encoded,
    FlexibleInput,
    Function,
    MilBlock,
    MilProgram,
    Offsets,
    Operation,
    Stored,
    Type,
    Value,
    Variable,
)

# coremltools has no types for its messages.
Message: TypeAlias = Any

# The field that holds each type of element. Core ML packs all the others into bytes.
_FIELDS = {
    "bool": "bools",
    "string": "strings",
    "fp32": "floats",
    "fp64": "doubles",
    **dict.fromkeys(("int16", "uint16", "int32"), "ints"),
    **dict.fromkeys(("int64", "uint64"), "longInts"),
}
_FLOAT_CODES = {"fp16": "e", "fp32": "f", "fp64": "d"}


@cache
def proto() -> Any:
    """Return `coremltools.proto`. coremltools is optional, and takes seconds to load."""
    # It warns of every framework and macOS library that it lacks, none of which is used here.
    with needing_extra("coreml", "an .mlpackage"), quietly():
        import coremltools
    return coremltools.proto


def stages(spec: Message, name: str = "") -> Iterator[tuple[str, Message]]:
    """Yield the model, or each stage of a pipeline under the name of its compiled folder."""
    kind = spec.WhichOneof("Type") or ""
    if not kind.startswith("pipeline"):
        yield name, spec
        return
    pipeline = spec.pipeline if kind == "pipeline" else getattr(spec, kind).pipeline
    for number, stage in enumerate(pipeline.models):
        yield from stages(stage, f"{name}/model{number}".lstrip("/"))


def read_program(spec: Message) -> MilProgram:
    described = {each.name: each for each in spec.description.functions}
    functions = [
        Function(
            name,
            _read_variables(function.inputs),
            _read_attributes(function),
            {
                key: _read_block(body)
                for key, body in sorted(function.block_specializations.items())
            },
            dict(_flexible_inputs(described.get(name, spec.description))),
        )
        for name, function in sorted(spec.mlProgram.functions.items())
    ]
    return MilProgram(_read_attributes(spec.mlProgram), functions)


def _flexible_inputs(description: Message) -> Iterator[tuple[str, FlexibleInput]]:
    for feature in description.input:
        array, image = feature.type.multiArrayType, feature.type.imageType
        shapes = [tuple(each.shape) for each in array.enumeratedShapes.shapes]
        if ranges := array.shapeRange.sizeRanges:
            shapes.append(tuple(each.lowerBound for each in ranges))
        shapes += [(1, 1, each.height, each.width) for each in image.enumeratedSizes.sizes]
        if image.HasField("imageSizeRange"):
            sizes = image.imageSizeRange
            shapes.append((1, 1, sizes.heightRange.lowerBound, sizes.widthRange.lowerBound))
        if shapes:
            yield feature.name, FlexibleInput(min(shapes, key=prod), tuple(array.shape))


def _read_block(block: Message) -> MilBlock:
    operations = [
        Operation(
            op.type,
            _read_variables(op.outputs),
            {key: _read_binding(op.inputs[key]) for key in sorted(op.inputs)},
            _read_attributes(op),
            [_read_block(inner) for inner in op.blocks],
        )
        for op in block.operations
    ]
    inputs = _read_variables(block.inputs)
    return MilBlock(inputs, operations, list(block.outputs), _read_attributes(block))


def _read_variables(variables: Sequence[Message]) -> list[Variable]:
    return [Variable(each.name, _read_type(each.type.SerializeToString())) for each in variables]


def _read_attributes(owner: Message) -> dict[str, Value]:
    return {key: _read_value(owner.attributes[key]) for key in sorted(owner.attributes)}


def _read_binding(binding: Message) -> Binding:
    arguments: list[Argument] = [each.name or _read_value(each.value) for each in binding.arguments]
    return arguments[0] if len(arguments) == 1 else arguments


def _read_value(value: Message) -> Value:
    kind = _read_type(value.type.SerializeToString())
    if value.HasField("blobFileValue"):
        return Value(kind, Stored(value.blobFileValue.fileName, value.blobFileValue.offset))
    source = value.SerializeToString(deterministic=True)
    if not kind.element and b"@model_path/" in source:  # it would be lost when the blobs move
        raise FormatError("it keeps weights inside a list or a tuple, which tdtools does not read")
    return Value(kind, Encoded(source, _decode))


@lru_cache(1 << 12)
def _read_type(source: bytes) -> Type:
    kind = proto().MIL_pb2.ValueType.FromString(source)
    if not kind.HasField("tensorType"):
        return Type("", (), source)
    shape = tuple(
        size.constant.size if size.HasField("constant") else FLEXIBLE
        for size in kind.tensorType.dimensions
    )
    number = kind.tensorType.dataType
    return Type(_elements().get(number, "unknown"), shape, source)


@cache
def _elements() -> dict[int, str]:
    """Return the name that MIL's text has for each type of element."""
    return {
        number: name.lower().replace("bfloat", "bf").replace("float", "fp")
        for name, number in proto().MIL_pb2.DataType.items()
    }


def _decode(source: bytes, kind: Type) -> Sequence[Element]:
    tensor = proto().MIL_pb2.Value.FromString(source).immediateValue.tensor
    data = getattr(tensor, tensor.WhichOneof("value") or "bytes").values
    if not isinstance(data, bytes):
        return list(data)
    bits = kind.bits
    count = min(prod(kind.shape), 8 * len(data) // bits)
    if kind.element in _FLOAT_CODES:
        return struct.unpack_from(f"<{count}{_FLOAT_CODES[kind.element]}", data)
    sign = 1 << bits - 1 if kind.element.startswith("int") else 0
    fields = (
        int.from_bytes(data[at // 8 : (at + bits + 7) // 8], "little") >> at % 8
        for at in range(0, count * bits, bits)
    )
    return [((field & (1 << bits) - 1) ^ sign) - sign for field in fields]


def write_program(program: MilProgram, spec: Message, offsets: Offsets) -> None:
    """Put `program` in the place of the one that `spec` holds."""
    _write_attributes(program.attributes, spec.mlProgram, offsets)
    for function in program.functions:
        message = spec.mlProgram.functions[function.name]
        _write_attributes(function.attributes, message, offsets)
        for opset, body in function.bodies.items():
            message.block_specializations[opset].Clear()
            _write_block(body, message.block_specializations[opset], offsets)


def _write_block(block: MilBlock, message: Message, offsets: Offsets) -> None:
    write_variables(block.inputs, message.inputs)
    _write_attributes(block.attributes, message, offsets)
    message.outputs.extend(block.outputs)
    for op in block.operations:
        new = message.operations.add(type=op.type)
        write_variables(op.outputs, new.outputs)
        _write_attributes(op.attributes, new, offsets)
        for key in op.inputs:
            arguments = new.inputs[key].arguments
            for each in op.arguments(key):
                if isinstance(each, str):
                    arguments.add(name=each)
                else:
                    _write_value(each, arguments.add().value, offsets)
        for inner in op.blocks:
            _write_block(inner, new.blocks.add(), offsets)


def write_variables(variables: Sequence[Variable], messages: Message) -> None:
    """Add variables to a list of inputs or outputs."""
    for name, kind in variables:
        _write_type(kind, messages.add(name=name).type)


def _write_attributes(attributes: Mapping[str, Value], owner: Message, offsets: Offsets) -> None:
    for key, value in attributes.items():
        _write_value(value, owner.attributes[key], offsets)


def _write_value(value: Value, message: Message, offsets: Offsets) -> None:
    kind, content = value
    if isinstance(content, Encoded):
        message.ParseFromString(content.source)
        return
    _write_type(kind, message.type)
    if isinstance(content, Stored):
        message.blobFileValue.fileName = content.file
        message.blobFileValue.offset = offsets.get(content, content.offset)
    elif kind.element in _FIELDS:
        getattr(message.immediateValue.tensor, _FIELDS[kind.element]).values[:] = content.elements
    else:
        message.immediateValue.tensor.bytes.values = _packed(content.elements, kind)


def _write_type(kind: Type, message: Message) -> None:
    if kind.source is not None:
        message.ParseFromString(kind.source)
        return
    tensor = message.tensorType
    tensor.dataType = next((n for n, name in _elements().items() if name == kind.element), 0)
    tensor.rank = len(kind.shape)
    for size in kind.shape:
        tensor.dimensions.add(
            **{"unknown": {}} if size == FLEXIBLE else {"constant": {"size": size}}
        )


def _packed(elements: Sequence[Element], kind: Type) -> bytes:
    if kind.element in _FLOAT_CODES:
        return struct.pack(f"<{len(elements)}{_FLOAT_CODES[kind.element]}", *elements)
    bits = kind.bits
    digits = "".join(f"{int(each) & (1 << bits) - 1:0{bits}b}" for each in reversed(elements))
    return int(digits, 2).to_bytes(-(-len(digits) // 8), "little")
