"""Computes the look-up tables of the activations that a `table` line can name."""

from collections.abc import Callable
from math import erf, exp, inf, sqrt, tanh

from tdtools.programs.operations.table import KNOTS, Table, TableMode

# The table of exp holds 2^x, so the task first multiplies by this.
LOG2_E = 1.4426950408889634


def _table(
    function: Callable[[float], float],
    mode: TableMode,
    shift: int,
    limits: list[float],
    beyond: list[float],
) -> bytes:
    """Return a table whose knots lie on a function. Lines lead from them to its finite limits."""
    table = Table(limits, beyond, [], [], shift, mode)
    places = [(knot - table.zero_knot) / 2**shift for knot in range(KNOTS)]
    table.knots.extend(map(function, places))
    for x, limit, result in zip((places[0], places[-1]), limits, beyond, strict=True):
        if mode != TableMode.CENTRED:  # the knots reach as far as the limits
            table.lines.append([0, 0])
        elif limit == inf:
            table.lines.append([1, 0])
        else:
            slope = (result - function(x)) / (limit - x)
            table.lines.append([slope, result - slope * limit])
    return table.build()


def _sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


def _gelu(x: float) -> float:
    return x / 2 * (1 + erf(x / sqrt(2)))


# The modes, shifts and limits are Apple's, except for silu, of which no real table is at hand.
TABLES = {
    "sigmoid": _table(_sigmoid, TableMode.CENTRED, 1, [-9.9375, 8.3203125], [0, 1]),
    "tanh": _table(tanh, TableMode.ODD, 3, [0, 4], [0, 1]),
    "gelu": _table(_gelu, TableMode.CENTRED, 2, [-4.3984375, inf], [0, inf]),
    "silu": _table(lambda x: x * _sigmoid(x), TableMode.CENTRED, 1, [-10.5, inf], [0, inf]),
    "exp": _table(lambda x: 2**x, TableMode.EXP2, 5, [-25, 16], [0, inf]),
}
