"""The tasks' look-up tables as curves, with axes that say what each mode makes of the knots."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, isfinite, ldexp
from typing import Any, NamedTuple

from tdtools.errors import FormatError, RunError
from tdtools.programs.containers.image import Binding
from tdtools.programs.lanes import TABLE_BYTES, looks_up
from tdtools.programs.parts import Stored, bindings_by_task
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.tables import KNOTS, Table, table_place

# With a larger shift, the knots' arguments are no longer floats.
_MAX_SHIFT = 1000


class _Mode(NamedTuple):
    """What the knots are a function of, and the result. `first` is the argument at the zero knot.

    An argument that is reduced from the input stays within `reach`.
    """

    argument: str
    result: str
    reach: tuple[float, float] | None = None
    first: float = 0


_BINARY, _QUATERNARY = "m, where {x} = m × 2^e and ½ ≤ m < 1", "m, where x = m × 4^e and ½ ≤ m < 2"
_MODES = {
    **dict.fromkeys((0x01, 0x02, 0x60), _Mode("{x}", "f({x})")),
    0x67: _Mode(_BINARY, "f(m) × 2^−e", (0.5, 1), 0.5),
    0xC9: _Mode(_BINARY, "f(m) + e", (0.5, 1), 0.5),
    0xC5: _Mode(_QUATERNARY, "f(m) × 2^e", (0.5, 2)),
    0xC6: _Mode(_QUATERNARY, "f(m) × 2^−e", (0.5, 2)),
    0x0A: _Mode("r, where r = x − ⌊x⌋", "f(r) × 2^⌊x⌋", (0, 1)),
}
_WITHOUT_KNOTS = {0x63: "|x| − ⌊|x|⌋", 0x64: "⌊|x|⌋"}


def stored_tables(program: Program, tasks: Sequence[Task]) -> Iterator[tuple[Task, bytes | str]]:
    """Yield each task that uses a table, with the table's bytes or why the file gives none."""
    users = [task for task in tasks if looks_up(descriptor_of(task))]
    if not users or not program.reopen:
        return
    with program.reopen() as file:
        try:
            if program.errors and program.container == "bare":
                raise FormatError("the stream's end, where its constants begin, was not found")
            slots = bindings_by_task(program, file)
        except FormatError as error:
            yield from ((task, f"the file cannot be read whole: {error.cause}") for task in users)
            return
        for task in users:
            try:
                yield task, _read(task, slots[task])
            except RunError as error:
                yield task, str(error)


def _read(task: Task, slots: Mapping[int | None, Binding]) -> bytes:
    slot, offset = table_place(task) or (None, 0)
    binding = slots.get(slot)
    if binding and binding.region.place != "weights":
        raise RunError(f"it lies in slot {slot}, which is filled only as the program runs")
    if not binding or not isinstance(content := binding.region.content, Stored):
        raise RunError(f"the file has no table bytes, as slot {slot} is stripped or was not stored")
    if binding.offset + offset + TABLE_BYTES > content.size:
        raise RunError(f"it reaches past the end of the weights in slot {slot}")
    return content.file.read(content.start + binding.offset + offset, TABLE_BYTES)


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
            line = f" {side} of the knots, f has slope {slope:g} and intercept {intercept:g}."
            caption += line * is_reached
    else:
        places, titles, (low, high) = list(range(KNOTS)), ("knot", "stored value"), (-inf, inf)
        caption = f"Mode {table.mode:#04x} with a shift of {table.shift} is not understood."
    knots = [float(f"{knot:.5g}") if isfinite(knot) else None for knot in table.knots]
    # A knot counts if the argument can reach a segment that ends at it.
    last = KNOTS - 1
    used = [
        k for k in range(KNOTS) if places[min(k + 1, last)] > low and places[max(k - 1, 0)] < high
    ]
    caption += " Hollow knots are never reached." * (len(used) < KNOTS)
    caption += " Knots that are not finite are left out." * (None in knots)
    return {
        "caption": caption,
        "titles": titles,
        "ticks": [f"{place:.4g}" for place in places[:: last // 4]],
        "knots": knots,
        "used": used,
    }
