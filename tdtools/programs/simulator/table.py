"""Applies a look-up table to an array."""

from functools import lru_cache

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.operations.table import KNOTS, Table, TableMode
from tdtools.programs.simulator.memory import Array


def _results(table: Table, inputs: Array) -> Array:
    """Return a table's results for some float64 inputs."""
    x = abs(inputs) if table.is_odd else inputs
    y = np.select([x <= table.limits[0], x >= table.limits[1]], table.beyond, _within(table, x))
    is_undefined = (x < 0) & (table.mode in (TableMode.SQRT, TableMode.RSQRT, TableMode.LOG2))
    y[is_undefined | np.isnan(y)] = 0  # as measured on an M1, whatever the table says of them
    return np.where(np.signbit(inputs), -y, y) if table.is_odd else y


def _within(table: Table, x: Array) -> Array:
    mantissa, exponent = np.frexp(x)  # x = m × 2^e, with ½ ≤ m < 1
    half = exponent // 2  # x = m × 4^e, with ½ ≤ m < 2
    match table.mode:
        case TableMode.CENTRED | TableMode.NEGATIVE | TableMode.ODD:
            return _curve(table, x)
        case TableMode.FRACTION:
            return x - np.floor(x)
        case TableMode.FLOOR:
            return np.floor(x)
        case TableMode.RECIPROCAL:
            return np.ldexp(_curve(table, mantissa - 0.5), -exponent)
        case TableMode.LOG2:
            return _curve(table, mantissa - 0.5) + exponent
        case TableMode.SQRT | TableMode.RSQRT:
            root = _curve(table, np.ldexp(x, -2 * half))
            return np.ldexp(root, half if table.mode == TableMode.SQRT else -half)
        case TableMode.EXP2:
            return _curve(table, x - np.floor(x)) * np.exp2(np.floor(x))
    known = ", ".join(f"{mode:#x}" for mode in TableMode)
    raise RunError(
        f"its look-up table has the mode {table.mode:#x}, but only {known} are understood"
    )


def _curve(table: Table, x: Array) -> Array:
    position = np.ldexp(x, table.shift) + table.zero_knot
    left, right = (slope * x + intercept for slope, intercept in table.lines)
    between = np.interp(position, np.arange(KNOTS), table.knots)
    return np.select([position < 0, position > KNOTS - 1], [left, right], between)


def look_up(data: bytes, values: Array) -> Array:
    """Return a table's results for some values, which it takes as fp16."""
    return _tabulated(data)[values.astype("float16", copy=False).view(np.uint16)]


@lru_cache(32)
def _tabulated(data: bytes) -> Array:
    """Return the result for every fp16 number, which is quicker than working each out."""
    inputs = np.arange(1 << 16, dtype=np.uint16).view("float16").astype(float)
    return _results(Table.parse(data), inputs).astype("float16")
