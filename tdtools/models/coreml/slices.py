"""A range along one axis of a tensor, taken without unpacking its elements."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple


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
