"""Buffers of bytes that remember which of them were written, and strided arrays within them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdtools.errors import RunError
from tdtools.programs.containers.image import Binding, Region
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.ports import DMA_ROUTES, Port
from tdtools.programs.operations import Shape
from tdtools.programs.parts import Stored

Array = NDArray[Any]

# By the names that the registers and the containers give them.
TYPES: dict[str | None, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in ("int8", "uint8", "int16", "float16")},
    "fp16": np.dtype("float16"),
    "float": np.dtype("float32"),
}


class Span(NamedTuple):
    """An array in a buffer. An element lies at `offset` plus each index times its stride."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((n - 1) * stride for n, stride in steps) + self.dtype.itemsize

    def moved(self, distance: int) -> "Span":
        return self._replace(offset=self.offset + distance)

    def of(self, data: Array) -> Array:
        """Return the array, as a view of a buffer's bytes."""
        return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)

    def mark(self, marks: Array) -> None:
        """Set every bit of the array, in a buffer's bytes."""
        bits = self.bits_of(marks)
        bits[...] = np.iinfo(bits.dtype).max

    def bits_of(self, data: Array) -> Array:
        """Return the view with each element as an unsigned integer."""
        return self.of(data).view(f"u{self.dtype.itemsize}")


def cast(x: Array, dtype: "np.dtype[Any]") -> Array:
    """Return an array in another type. Integers are rounded to even, and saturate."""
    if dtype.kind != "f" and x.dtype != dtype:
        limits = np.iinfo(dtype)
        x = np.nan_to_num(np.rint(x, dtype=np.float32)).clip(limits.min, limits.max)
    with np.errstate(over="ignore"):
        return x.astype(dtype, copy=False)


def full_shape(task: Descriptor, shape: Shape) -> tuple[int, ...]:
    """Return the lengths of group, channel, depth, height and width."""
    return task.get("common.num_groups") or 1, *(size or 0 for size in shape)


def nchw(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a full shape without a depth of 1."""
    return shape if shape[2] > 1 else shape[:2] + shape[3:]


def spans_of(task: Descriptor, port: Port) -> Iterator[Span]:
    """Yield where a port lies in its slot or in L2: a span for each channel that is interleaved."""
    if port.route in DMA_ROUTES:
        footprint, bases, interleave = port.dram, port.dram_bases, port.interleave
    else:
        footprint, bases, interleave = port.l2, (port.l2_base,), 1
    assert footprint
    base, dtype = sum(task.read(each) or 0 for each in bases), TYPES[port.element_type]
    step = {axis.name: axis.stride for axis in footprint.axes}
    outer = (step.get(name, 0) for name in ("group", "channel", "depth", "row"))
    strides = *outer, interleave * dtype.itemsize
    groups, channels, *space = full_shape(task, port.shape)
    for first in range(min(interleave, channels)):
        shape = groups, len(range(first, channels, interleave)), *space
        yield Span(base + first * dtype.itemsize, shape, strides, dtype)


class Memory:
    """A buffer in DRAM, or L2. `name` is what messages call it."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.data = np.zeros(size, np.uint8)
        self._written: Array | None = np.zeros(size, np.uint8)

    def fill(self, array: Array | None = None) -> None:
        """Count every byte as written, as an input's are. They are those of `array`, if given."""
        self._written = None
        if array is not None:
            given = np.frombuffer(array.tobytes(), np.uint8)[: self.size]
            self.data[: len(given)] = given

    def read(self, span: Span, reader: str = "kernel_dma") -> Array:
        """Return a view of the bytes. Raises RunError unless all of them were written."""
        self._check_bounds(span, f"{reader} reads")
        full = (1 << 8 * span.dtype.itemsize) - 1
        if self._written is not None and (marks := span.bits_of(self._written)).min() != full:
            place = np.unravel_index(marks.argmin(), span.shape)
            offset = span.offset + int(np.dot(place, span.strides))
            raise RunError(f"{reader} reads {self.name} at {offset:#x}, which nothing wrote")
        return span.of(self.data)

    def write(self, span: Span, values: Array) -> None:
        self._check_bounds(span, "the task writes")
        span.of(self.data)[...] = values
        if self._written is not None:
            span.mark(self._written)

    def _check_bounds(self, span: Span, access: str) -> None:
        if span.end > self.size:
            raise RunError(
                f"{access} {self.name} up to {span.end:#x}, past its end at {self.size:#x}"
            )


class Constants(Memory):
    """Weights that are read from their file as a task needs them, unless it is stripped."""

    def __init__(self, name: str, size: int, stored: Stored | None) -> None:
        self.name, self.size, self._stored = name, size, stored

    def read(self, span: Span, reader: str = "kernel_dma") -> Array:
        self._check_bounds(span, f"{reader} reads")
        if not self._stored:
            raise RunError(f"{reader} reads {self.name}, which the file does not hold")
        data = self._stored.file.read(self._stored.start + span.offset, span.end - span.offset)
        return span._replace(offset=0).of(np.frombuffer(data, np.uint8))

    def write(self, span: Span, values: Array) -> None:
        raise RunError(f"the task writes {self.name}, which are constant")


class Slots:
    """The memory that each base slot points into. Slots may share a region."""

    def __init__(self, bindings: Iterable[Binding]) -> None:
        self._bindings = {binding.slot: binding for binding in bindings}
        self._memories: dict[Region, Memory] = {}

    def rebound(self, bindings: Iterable[Binding]) -> "Slots":
        """Return the same memory, as a stream with other bindings sees it."""
        other = Slots(bindings)
        other._memories = self._memories
        return other

    def at(self, slot: int | None, user: str = "kernel_dma") -> tuple[Memory, int]:
        """Return the memory that a slot points into, and how far."""
        if slot is None:
            raise RunError(f"{user} names no slot")
        if slot not in self._bindings:
            raise RunError(f"{user} names slot {slot}, which holds no buffer")
        _, region, offset, _ = binding = self._bindings[slot]
        if region not in self._memories:
            self._memories[region] = memory_of(binding)
        return self._memories[region], offset

    def replace(self, binding: Binding, weights: Array) -> None:
        """Use these bytes for a region of weights, whatever its file holds."""
        memory = Memory(f"the weights in slot{binding.slot}", weights.nbytes)
        memory.fill(weights)
        self._memories[binding.region] = memory


def memory_of(binding: Binding) -> Memory:
    """Return the weights of a slot, or else a buffer in which nothing is written yet."""
    slot, region, _, tensor = binding
    if region.place == "weights":
        stored = region.content if isinstance(region.content, Stored) else None
        return Constants(f"the weights in slot{slot}", region.size, stored)
    return Memory(f"{region.place} {tensor.name}" if tensor else f"slot{slot}", region.size)
