"""Buffers of bytes that remember which of them were written, and strided arrays within them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdtools.errors import RunError
from tdtools.programs.flow.ports import Footprint, Port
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

    def bits_of(self, data: Array) -> Array:
        """Return the view with each element as an unsigned integer."""
        return self.of(data).view(f"u{self.dtype.itemsize}")


def cast(x: Array, dtype: "np.dtype[Any]") -> Array:
    """Return an array in another type. Integers are rounded to even, and saturate."""
    if dtype.kind != "f" and x.dtype != dtype:
        limits = np.iinfo(dtype)
        x = np.nan_to_num(np.rint(x, dtype=np.float32)).clip(limits.min, limits.max)
    return x.astype(dtype, copy=False)


def spans_of(
    port: Port, footprint: Footprint, base: int, groups: int
) -> Iterator[tuple[slice, Span]]:
    """Yield where a port's group, channel, depth, height and width lie.

    There is a span for each of the channels that are interleaved, with the slice that it holds.
    """
    step = {axis.name: axis.stride for axis in footprint.axes}
    interleave = port.interleave if footprint is port.dram else 1
    dtype = TYPES[port.element_type]
    channels, depth, height, width = (size or 0 for size in port.shape)
    strides = [step.get(name, 0) for name in ("group", "channel", "depth", "row")]
    for first in range(min(interleave, channels)):
        shape = groups, len(range(first, channels, interleave)), depth, height, width
        span = Span(
            base + first * dtype.itemsize, shape, (*strides, interleave * dtype.itemsize), dtype
        )
        yield slice(first, None, interleave), span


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
            span.bits_of(self._written)[...] = (1 << 8 * span.dtype.itemsize) - 1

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
