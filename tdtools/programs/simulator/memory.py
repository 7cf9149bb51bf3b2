"""Buffers of bytes that remember which of them were written, and strided arrays within them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdtools.errors import RunError
from tdtools.files import Input
from tdtools.programs.containers.contents import Buffer
from tdtools.programs.operations.constants import read_constants
from tdtools.programs.operations.ports import Operand

Array = NDArray[Any]

MAX_MEMORY_BYTES = 4 << 30
# By the names that the operations and the containers give them.
TYPES: dict[str | None, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ("int8", "uint8", "int16", "float16")},
    "fp16": np.dtype("float16"),
    "float": np.dtype("float32"),
}


class View(NamedTuple):
    """An array in a buffer. An element lies at `offset` plus each index times its stride."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of_bytes(cls, offset: int, size: int) -> "View":
        return cls(offset, (size,), (1,), TYPES["uint8"])

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((n - 1) * stride for n, stride in steps) + self.dtype.itemsize

    def moved(self, distance: int) -> "View":
        return self._replace(offset=self.offset + distance)

    def of(self, data: Array) -> Array:
        """Return the array within a buffer's bytes, without a copy."""
        return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)

    def mark(self, marks: Array) -> None:
        """Set every bit of the array, in a buffer's bytes."""
        bits = self.bits_of(marks)
        bits[...] = np.iinfo(bits.dtype).max

    def bits_of(self, data: Array) -> Array:
        """Return the array with each element as an unsigned integer."""
        return self.of(data).view(f"u{self.dtype.itemsize}")


def as_array(given: object) -> Array:
    """Return what a caller passes as an array. Bytes are uint8."""
    return np.frombuffer(given, np.uint8) if isinstance(given, bytes) else np.asarray(given)


def cast(x: Array, dtype: "np.dtype[Any]") -> Array:
    """Return an array in another type. Integers are rounded to even, and saturate."""
    if dtype.kind != "f" and x.dtype != dtype:
        limits = np.iinfo(dtype)
        x = np.nan_to_num(np.rint(x, dtype=np.float32)).clip(limits.min, limits.max)
    with np.errstate(over="ignore"):
        return x.astype(dtype, copy=False)


def full_shape(operand: Operand) -> tuple[int, ...]:
    """Return the lengths of group, channel, depth, height and width, as they lie in memory."""
    return operand.groups, *(size or 0 for size in operand.shape)


def nchw(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a full shape without a depth of 1."""
    return shape if shape[2] > 1 else shape[:2] + shape[3:]


def views_of(operand: Operand) -> Iterator[View]:
    """Yield where an operand lies in its slot or in L2: a view for each interleaved channel."""
    dtype, interleave = TYPES[operand.element_type], operand.interleave
    strides = *(operand.strides or ()), interleave * dtype.itemsize
    groups, channels, *space = full_shape(operand)
    for first in range(min(interleave, channels)):
        shape = groups, len(range(first, channels, interleave)), *space
        yield View(operand.offset + first * dtype.itemsize, shape, strides, dtype)


class Memory:
    """A buffer in DRAM, or L2. `name` is what messages call it."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.data = np.zeros(size, np.uint8)
        self._written: Array | None = np.zeros(size, np.uint8)

    def fill(self, data: bytes = b"", start: int = 0) -> "Memory":
        """Count every byte as written, as an input's are, with as much of `data` as fits."""
        self._written = None
        given = np.frombuffer(data, np.uint8)[: self.size - start]
        self.data[start : start + len(given)] = given
        return self

    def read(self, view: View, reader: str = "a lane") -> Array:
        """Return the array without a copy. Raises RunError unless all of it was written."""
        self._check_bounds(view, f"{reader} reads")
        full = (1 << 8 * view.dtype.itemsize) - 1
        if self._written is not None and (marks := view.bits_of(self._written)).min() != full:
            place = np.unravel_index(marks.argmin(), view.shape)
            offset = view.offset + int(np.dot(place, view.strides))
            raise RunError(f"{reader} reads {self.name} at {offset:#x}, which nothing wrote")
        return view.of(self.data)

    def write(self, view: View, values: Array) -> None:
        self._check_bounds(view, "the task writes")
        view.of(self.data)[...] = values
        if self._written is not None:
            view.mark(self._written)

    def _check_bounds(self, view: View, access: str) -> None:
        if view.end > self.size:
            raise RunError(
                f"{access} {self.name} up to {view.end:#x}, past its end at {self.size:#x}"
            )


class StoredMemory(Memory):
    """Constants that are read from their file as a task needs them."""

    def __init__(self, file: Input, buffer: Buffer | None) -> None:
        self._file, self._buffer = file, buffer

    def read(self, view: View, reader: str = "a lane") -> Array:
        data = read_constants(self._file, self._buffer, view.offset, view.end - view.offset)
        return view._replace(offset=0).of(np.frombuffer(data, np.uint8))

    def write(self, view: View, values: Array) -> None:
        raise RunError("the task writes the weights, which are constant")


class Slots:
    """The memory that each slot points into. `sizes` are those of the slots with no buffer."""

    def __init__(self, file: Input, sizes: dict[int, int]) -> None:
        self._file, self._sizes = file, sizes
        self._memories: dict[object, Memory] = {}

    def at(self, slot: int | None, buffer: Buffer | None, user: str) -> tuple[Memory, int]:
        """Return the memory that a slot points into, and how far. Slots may share a section."""
        if slot is None:
            raise RunError(f"{user} names no slot")
        if not buffer and slot not in self._sizes:
            raise RunError(f"{user} names slot {slot}, which holds no buffer")
        key = buffer.section if buffer else slot
        if key not in self._memories:
            if buffer and buffer.place in ("weights", "tasks"):
                return StoredMemory(self._file, buffer), 0
            name = f"{buffer.place} {buffer.name}" if buffer and buffer.name else f"slot{slot}"
            self._memories[key] = Memory(name, buffer.section.size if buffer else self._sizes[slot])
        return self._memories[key], buffer.offset if buffer else 0

    def replace(self, slot: int, buffer: Buffer, data: bytes) -> None:
        """Use these bytes for a slot's weights, whatever the file holds."""
        memory = Memory(f"the weights in slot{slot}", buffer.offset + len(data))
        self._memories[buffer.section] = memory.fill(data, buffer.offset)
