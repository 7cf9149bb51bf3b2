"""The look-up table, with which the cores apply any activation but ReLU."""

from enum import IntEnum
from typing import NamedTuple

from construct import Float16l, Int16sl, Int16ul, Struct

TABLE_BYTES, KNOTS = 128, 33
_TABLE = Struct(
    "limits" / Float16l[2],
    "beyond" / Float16l[2],
    "knots" / Float16l[KNOTS],
    "lines" / Float16l[2][2],
    "shift" / Int16sl,
    "mode" / Int16ul,
)


class TableMode(IntEnum):
    """How a table turns an input x into its knots' argument, and their value into a result."""

    CENTRED = 0x01  # x, with 0 at the middle knot
    NEGATIVE = 0x02  # x, with 0 at the last knot
    EXP2 = 0x0A
    ODD = 0x60  # |x|; this and the next three give the result the sign of x
    FRACTION = 0x63
    FLOOR = 0x64
    RECIPROCAL = 0x67
    SQRT = 0xC5
    RSQRT = 0xC6
    LOG2 = 0xC9


class Table(NamedTuple):
    """A table's halfwords. Each pair is for the lower side and the upper.

    At or beyond the `limits`, the result is that of `beyond`. Outside the knots, it follows the
    slope and the intercept of `lines`. The knots lie 2 ** -`shift` apart.
    """

    limits: list[float]
    beyond: list[float]
    knots: list[float]
    lines: list[list[float]]
    shift: int
    mode: int

    @classmethod
    def parse(cls, data: bytes) -> "Table":
        return cls._make(map(_TABLE.parse(data).__getitem__, cls._fields))

    def build(self) -> bytes:
        return _TABLE.build(self._asdict()).ljust(TABLE_BYTES, b"\0")

    @property
    def is_odd(self) -> bool:
        return self.mode & ~0xF == TableMode.ODD

    @property
    def zero_knot(self) -> int:
        """The knot at which the argument is 0."""
        knots: dict[int, int] = {TableMode.CENTRED: KNOTS // 2, TableMode.NEGATIVE: KNOTS - 1}
        return knots.get(self.mode, 0)
