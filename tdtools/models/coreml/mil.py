"""A program in MIL, Core ML's language, whether it came from text or from a package."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple


class Slice(NamedTuple):
    """A part of a row-major tensor whose elements are packed from the lowest bit up."""

    shape: tuple[int, ...]
    bits: int
    axis: int
    start: int
    stop: int

    @property
    def whole_bytes(self) -> int:
        return -(-prod(self.shape) * self.bits // 8)

    @property
    def kept_bits(self) -> int:
        return prod(self.shape) // self.shape[self.axis] * (self.stop - self.start) * self.bits

    def runs(self) -> Iterator[range]:
        """Yield the unbroken runs of elements that are kept."""
        inner = prod(self.shape[self.axis + 1 :])
        for row in range(0, prod(self.shape), self.shape[self.axis] * inner):
            yield range(row + self.start * inner, row + self.stop * inner)

    def take(self, read: Callable[[int, int], bytes]) -> Iterator[bytes]:
        """Yield the slice, packed likewise. `read` gives the tensor's bytes by offset and count."""
        spare = spare_bits = 0  # what did not fill a byte of the last run
        for run in self.runs():
            (offset, skip), length = divmod(run.start * self.bits, 8), len(run) * self.bits
            data = read(offset, -(-(skip + length) // 8))
            if skip or spare_bits or length % 8:
                number = int.from_bytes(data, "little") >> skip & (1 << length) - 1
                number = number << spare_bits | spare
                full, spare_bits = divmod(spare_bits + length, 8)
                data, spare = number.to_bytes(full + 1, "little")[:full], number >> 8 * full
            yield data
        if spare_bits:
            yield bytes([spare])


FLEXIBLE = -1

Dims = tuple[int, ...]
Element = bool | int | float | str


class Type(NamedTuple):
    """A tensor's type. Any other type, such as a state's, has the element "" and no shape.

    `source` is the type as its file encodes it, and is None for a new one.
    """

    element: str
    shape: Dims = ()
    source: str | bytes | None = None

    @property
    def bits(self) -> int:
        digits = re.search(r"\d{1,3}", self.element)
        return int(digits[0]) if digits else 8

    def resized(self, axis: int, size: int) -> "Type":
        shape = list(self.shape)
        shape[axis] = size
        return Type(self.element, tuple(shape))


class Stored(NamedTuple):
    """A blob in a file of weights, or a new blob that will be made from it.

    With `part`, the new blob is a slice of the old, and `is_flat` says that both are typed as
    bytes. With `is_zeroed`, it has the old one's size and holds zeros.
    """

    file: str
    offset: int
    part: Slice | None = None
    is_flat: bool = False
    is_zeroed: bool = False


class Encoded(NamedTuple):
    """Elements as their file encodes them. Few are ever read, so they are decoded on demand.

    If a list or the like refers to blobs, `parts` has them, and the text around them.
    """

    source: str | bytes
    decode: Callable[[Any, Type], Sequence[Element]]
    parts: tuple[str | Stored, ...] = ()


class Inline(NamedTuple):
    """The elements of a new value, in row-major order."""

    elements: tuple[Element, ...]


class Value(NamedTuple):
    type: Type
    content: Stored | Encoded | Inline

    @property
    def elements(self) -> Sequence[Element]:
        if isinstance(self.content, Stored):
            raise ValueError("a setting of an operation is kept in the file of weights")
        if isinstance(self.content, Inline):
            return self.content.elements
        elements = self.content.decode(self.content.source, self.type)
        if len(elements) != prod(self.type.shape):
            raise ValueError(f"a value of shape {list(self.type.shape)} has {len(elements)} items")
        return elements

    @property
    def blobs(self) -> list[Stored]:
        parts = self.content.parts if isinstance(self.content, Encoded) else [self.content]
        return [each for each in parts if isinstance(each, Stored)]


class Variable(NamedTuple):
    name: str
    type: Type


# An argument is a variable's name or a value. A parameter may be bound to a list of them.
Argument = str | Value
Binding = Argument | list[Argument]


@dataclass(slots=True, eq=False)
class Operation:
    """An operation. In text, `comments` stand above it, and a `line_comment` after it."""

    type: str
    outputs: list[Variable]
    inputs: dict[str, Binding]
    attributes: dict[str, Value]
    blocks: "Sequence[MilBlock]" = ()
    comments: tuple[str, ...] = ()
    line_comment: str = ""

    @property
    def name(self) -> str:
        if "name" in self.attributes:
            return str(self.attributes["name"].elements[0])
        return self.outputs[0].name if self.outputs else self.type

    def arguments(self, parameter: str) -> list[Argument]:
        binding = self.inputs.get(parameter, [])
        return binding if isinstance(binding, list) else [binding]

    def names_read(self) -> list[str]:
        return [each for key in self.inputs for each in self.arguments(key) if type(each) is str]

    def values(self) -> Iterator[Value]:
        """Yield the values that the operation itself holds, in a fixed order."""
        for key in sorted(self.inputs):
            yield from (each for each in self.arguments(key) if isinstance(each, Value))
        yield from (self.attributes[key] for key in sorted(self.attributes))

    def copy(self) -> "Operation":
        return Operation(self.type, [*self.outputs], {**self.inputs}, {**self.attributes})


@dataclass(slots=True, eq=False)
class MilBlock:
    inputs: list[Variable]
    operations: list[Operation]
    outputs: list[str]
    attributes: dict[str, Value] = field(default_factory=dict)
    last_comments: tuple[str, ...] = ()


class FlexibleInput(NamedTuple):
    """The smallest shape that an input may have, and its default, which is () if none is given."""

    smallest: Dims
    default: Dims


@dataclass(slots=True, eq=False)
class Function:
    """A function, with a body for each operation set that it supports.

    `flexible_inputs` has the shapes of each input that may have several.
    """

    name: str
    inputs: list[Variable]
    attributes: dict[str, Value]
    bodies: dict[str, MilBlock]
    flexible_inputs: Mapping[str, FlexibleInput]
    comments: tuple[str, ...] = ()

    def blocks(self) -> Iterator[MilBlock]:
        """Yield each body, and then the blocks of its branches and loops."""
        return _with_nested(self.bodies.values())

    def operations(self) -> Iterator[Operation]:
        return (op for block in self.blocks() for op in block.operations)


@dataclass(slots=True, eq=False)
class MilProgram:
    attributes: dict[str, Value]
    functions: list[Function]

    def values(self) -> Iterator[Value]:
        """Yield every value, in a fixed order."""
        yield from self.attributes.values()
        for function in self.functions:
            yield from function.attributes.values()
            for block in function.blocks():
                yield from block.attributes.values()
                yield from (value for op in block.operations for value in op.values())

    def blobs(self) -> dict[Stored, Type]:
        """Return everything that the program keeps in files of weights, in a fixed order."""
        return {blob: value.type for value in self.values() for blob in value.blobs}


# Where blobs lie in the new files of weights. One that is not listed has not moved.
Offsets = Mapping[Stored, int]


def new_value(element: str, shape: Dims, elements: Iterable[Element]) -> Value:
    return Value(Type(element, shape), Inline(tuple(elements)))


def _with_nested(blocks: Iterable[MilBlock]) -> Iterator[MilBlock]:
    for block in blocks:
        yield block
        for op in block.operations:
            yield from _with_nested(op.blocks)
