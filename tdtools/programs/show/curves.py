"""The tasks' look-up tables as curves, with axes that say what each mode makes of the knots."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite, ldexp
from typing import Any, NamedTuple

from tdtools.errors import RunError
from tdtools.programs.operations.constants import read_constants
from tdtools.programs.operations.table import KNOTS, TABLE_BYTES, Table, TableMode
from tdtools.programs.program import Program, Task

# With a larger shift, the knots' arguments are no longer floats.
_MAX_SHIFT = 1000


class _Axes(NamedTuple):
    """What the knots are a function of, and the result. `first` is the argument at the zero knot.

    An argument that is reduced from the input stays within `reach`.
    """

    argument: str
    result: str
    reach: tuple[float, float] | None = None
    first: float = 0


_BINARY, _QUATERNARY = "m, where {x} = m × 2^e and ½ ≤ m < 1", "m, where x = m × 4^e and ½ ≤ m < 2"
_MODES: dict[int, _Axes] = {
    **dict.fromkeys((TableMode.CENTRED, TableMode.NEGATIVE, TableMode.ODD), _Axes("{x}", "f({x})")),
    TableMode.RECIPROCAL: _Axes(_BINARY, "f(m) × 2^−e", (0.5, 1), 0.5),
    TableMode.LOG2: _Axes(_BINARY, "f(m) + e", (0.5, 1), 0.5),
    TableMode.SQRT: _Axes(_QUATERNARY, "f(m) × 2^e", (0.5, 2)),
    TableMode.RSQRT: _Axes(_QUATERNARY, "f(m) × 2^−e", (0.5, 2)),
    TableMode.EXP2: _Axes("r, where r = x − ⌊x⌋", "f(r) × 2^⌊x⌋", (0, 1)),
}
_WITHOUT_KNOTS: dict[int, str] = {TableMode.FRACTION: "|x| − ⌊|x|⌋", TableMode.FLOOR: "⌊|x|⌋"}


def stored_tables(program: Program, tasks: Sequence[Task]) -> Iterator[tuple[Task, bytes | str]]:
    """Yield each task that uses a table, with the table's bytes or why the file gives none."""
    tables = {task: table for task in tasks if (table := task.op.table)}
    if not tables:
        return
    with program.reopen() as file:
        for task, table in tables.items():
            try:
                yield task, read_constants(file, table.buffer, table.offset, TABLE_BYTES)
            except RunError as error:
                yield task, str(error)


def curve_of(data: bytes | str) -> dict[str, Any]:
    """Return a table's caption and, if it has knots, those with their axes."""
    if isinstance(data, str):
        return {"caption": f"The table cannot be drawn: {data}."}
    table = Table.parse(data)
    x, mode = "|x|" if table.is_odd else "x", _MODES.get(table.mode)
    (low, high), (below, above) = table.limits, table.beyond
    rule = f"Mode {table.mode:#04x}. For an input x, the result is {{}}."
    rule += f" It is {below:g} for {x} ≤ {low:g}, and {above:g} for {x} ≥ {high:g}."
    rule += " It then takes the sign of x." * table.is_odd
    if table.mode in _WITHOUT_KNOTS:
        return {"caption": rule.format(_WITHOUT_KNOTS[table.mode]) + " No knots are used."}
    if mode and abs(table.shift) <= _MAX_SHIFT:
        places = [mode.first + ldexp(k - table.zero_knot, -table.shift) for k in range(KNOTS)]
        argument, caption = mode.argument.format(x=x), rule.format(mode.result.format(x=x))
        titles = argument, f"f({argument.partition(',')[0]})"
        low, high = mode.reach or table.limits
        sides = zip(("Left", "Right"), (low < places[0], high > places[-1]), strict=True)
        for (side, is_reached), (slope, intercept) in zip(sides, table.lines, strict=True):
            if is_reached:
                caption += (
                    f" {side} of the knots, f has slope {slope:g} and intercept {intercept:g}."
                )
    else:
        places, titles, (low, high) = list(range(KNOTS)), ("knot", "stored value"), (-inf, inf)
        caption = f"Mode {table.mode:#04x} with a shift of {table.shift} is not understood."
    knots = [float(f"{knot:.5g}") if isfinite(knot) else None for knot in table.knots]
    # A knot counts if the argument can reach a segment that ends at it.
    last = KNOTS - 1
    used = [
        k for k in range(KNOTS) if places[min(k + 1, last)] > low and places[max(k - 1, 0)] < high
    ]
    if len(used) < KNOTS:
        caption += " Hollow knots are never reached."
    if None in knots:
        caption += " Knots that are not finite are left out."
    return {
        "caption": caption,
        "titles": titles,
        "ticks": [f"{place:.4g}" for place in places[:: last // 4]],
        "knots": knots,
        "used": used,
    }
