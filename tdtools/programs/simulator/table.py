"""The look-up table, with which the cores apply any activation but ReLU."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.simulator.memory import Array

_KNOTS = 33
# Modes of this family work on the magnitude, and give the result the input's sign.
_ODD_FAMILY = 0x6


class Table(NamedTuple):
    """A table's halfwords. Each pair is for the lower side and the upper.

    At or beyond the `limits`, the result is that of `beyond`. Outside the knots, it follows the
    slope and the intercept of `lines`. The knots lie 2 ** -`shift` apart.
    """

    limits: Array
    beyond: Array
    knots: Array
    lines: Array
    shift: int
    mode: int

    @classmethod
    def parse(cls, data: bytes) -> "Table":
        halves, integers = np.frombuffer(data, "<f2"), np.frombuffer(data, "<i2")
        lines = halves[37:41].reshape(2, 2)
        return cls(
            halves[:2],
            halves[2:4],
            halves[4:37],
            lines,
            int(integers[41]),
            int(integers[42]) & 0xFFFF,
        )

    def __call__(self, inputs: Array) -> Array:
        """Return the results for some float64 inputs."""
        is_odd = self.mode >> 4 == _ODD_FAMILY
        x = abs(inputs) if is_odd else inputs
        y = np.select(
            [x <= self.limits[0], x >= self.limits[1]], list(self.beyond), self._within(x)
        )
        return np.where(np.signbit(inputs), -y, y) if is_odd else y

    def _within(self, x: Array) -> Array:
        mantissa, exponent = np.frexp(x)  # x = m × 2^e, with ½ ≤ m < 1
        half = exponent // 2  # x = m × 4^e, with ½ ≤ m < 2
        match self.mode:
            case 0x01 | 0x02 | 0x60:
                return self._curve(x, {0x01: 16, 0x02: 32, 0x60: 0}[self.mode])
            case 0x63:
                return x - np.floor(x)
            case 0x64:
                return np.floor(x)
            case 0x67:
                return np.ldexp(self._curve(mantissa - 0.5), -exponent)
            case 0xC9:
                return self._curve(mantissa - 0.5) + exponent
            case 0xC5 | 0xC6:
                return np.ldexp(
                    self._curve(np.ldexp(x, -2 * half)), half if self.mode == 0xC5 else -half
                )
            case 0x0A:
                return self._curve(x - np.floor(x)) * np.exp2(np.floor(x))
        raise RunError(f"its look-up table has the mode {self.mode:#x}, which is not understood")

    def _curve(self, x: Array, zero_knot: int = 0) -> Array:
        position = np.ldexp(x, self.shift) + zero_knot
        left, right = (slope * x + intercept for slope, intercept in self.lines.astype(float))
        between = np.interp(position, np.arange(_KNOTS), self.knots.astype(float))
        return np.select([position < 0, position > _KNOTS - 1], [left, right], between)


def look_up(data: bytes, values: Array) -> Array:
    """Return a table's results for some values, which it takes as fp16."""
    return _tabulated(data)[values.astype("float16", copy=False).view(np.uint16)]


@lru_cache(32)
def _tabulated(data: bytes) -> Array:
    """Return the result for every fp16 number, which is quicker than working each out."""
    inputs = np.arange(1 << 16, dtype=np.uint16).view("float16").astype(float)
    return Table.parse(data)(inputs).astype("float16")
