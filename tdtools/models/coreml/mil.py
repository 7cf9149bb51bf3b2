"""Reading and making the protobuf messages of MIL, the language of an ML program."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tdtools.models.coreml.library import Message, proto

Shape = tuple[int, ...]


def shape_of(typed: Message) -> Shape:
    """Of a value or a variable. A flexible dimension is 0."""
    return tuple(dimension.constant.size for dimension in typed.type.tensorType.dimensions)


def element_of(typed: Message) -> str:
    """Such as "FLOAT16" or "UINT4"."""
    return str(proto().MIL_pb2.DataType.Name(typed.type.tensorType.dataType))


def bits_of(typed: Message) -> int:
    digits = re.search(r"\d+", element_of(typed))
    return int(digits[0]) if digits else 8


def name_of(op: Message) -> str:
    given = elements(op.attributes["name"]) if "name" in op.attributes else ()
    return str(given[0] if given else op.outputs[0].name)


def set_name(op: Message, name: str) -> None:
    op.attributes["name"].CopyFrom(literal("STRING", (), strings=[name]))


def elements(value: Message) -> Message:
    """Of a value that is held in the specification: a list, or packed bytes."""
    tensor = value.immediateValue.tensor
    return getattr(tensor, tensor.WhichOneof("value") or "bytes").values


def set_elements(value: Message, items: Sequence[object]) -> None:
    tensor = value.immediateValue.tensor
    if isinstance(items, bytes):
        tensor.bytes.values = items
    else:
        elements(value)[:] = items


def bodies(function: Message) -> list[Message]:
    """A function has a block for each operation set that it supports."""
    return [block for _, block in sorted(function.block_specializations.items())]


def with_nested(blocks: Iterable[Message]) -> Iterator[Message]:
    """Each block, and then those of its branches and loops."""
    for block in blocks:
        yield block
        for op in block.operations:
            yield from with_nested(op.blocks)


def names_read(op: Message) -> list[str]:
    return [each.name for input in op.inputs.values() for each in input.arguments if each.name]


def stored_values(message: Message) -> Iterator[Message]:
    """Every value below `message` that is kept in a file of weights, in a fixed order."""
    for field, content in message.ListFields():
        if field.name == "blobFileValue":
            yield message
        elif field.message_type and field.name not in ("type", "outputs", "tensor"):
            if isinstance(content, Mapping):
                content = [content[key] for key in sorted(content)]
            for child in [content] if hasattr(content, "ListFields") else content:
                if hasattr(child, "ListFields"):
                    yield from stored_values(child)


def copy(message: Message) -> Message:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


def resized(typed: Message, axis: int, size: int) -> Message:
    """A copy of a value or a variable, whose type has another size along `axis`."""
    duplicate = copy(typed)
    duplicate.type.tensorType.dimensions[axis].constant.size = size
    return duplicate


def bind(op: Message, parameter: str, *names: str) -> None:
    del op.inputs[parameter].arguments[:]
    for name in names:
        op.inputs[parameter].arguments.add(name=name)


def literal(element: str, shape: Shape, **content: Sequence[object]) -> Message:
    """`content` is one field of a TensorValue, such as `ints=[1, 2]`."""
    dimensions = [{"constant": {"size": size}} for size in shape]
    return proto().MIL_pb2.Value(
        type={"tensorType": {"dataType": element, "rank": len(shape), "dimensions": dimensions}},
        immediateValue={"tensor": {field: {"values": items} for field, items in content.items()}},
    )


def zeros(element: str, size: int) -> Message:
    if element == "FLOAT16":
        return literal(element, (size,), bytes=bytes(2 * size))
    return literal(element, (size,), **{"floats" if "FLOAT" in element else "ints": [0] * size})


def const(value: Message) -> Message:
    """As yet unnamed."""
    outputs = [{"type": value.type}]
    return proto().MIL_pb2.Operation(type="const", outputs=outputs, attributes={"val": value})


def operation(kind: str, outputs: Sequence[Message], **inputs: Sequence[str]) -> Message:
    op = proto().MIL_pb2.Operation(type=kind, outputs=outputs)
    for parameter, names in inputs.items():
        bind(op, parameter, *names)
    return op
