"""A sweep's forecast of the notch in words, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from tdtools import notch, wording
from tdtools.comparing.sweeps.crossings import Crossing, period
from tdtools.comparing.sweeps.fits import Fit, Formula
from tdtools.comparing.sweeps.forecasts import Forecast, Trend
from tdtools.comparing.sweeps.growth import Growth
from tdtools.comparing.sweeps.variables import Variable
from tdtools.render.sweep_rows import (
    formula_text,
    no_formula_text,
    span_text,
    support_text,
    where_text,
)
from tdtools.render.values import ZONES, zone_of

COLUMNS = ("lane size", "on the notch", "inside it", "clear below", "clear above", "")
CAVEAT = (
    "A formula is known to hold only at the points that it fits. The compiler may pad or cut a"
    " layer of another size, so compile the size that you choose, and lint it."
)


class Prediction(NamedTuple):
    """For the lanes of one trend: what their size is, and a row of COLUMNS for each notch."""

    summary: str
    rows: list[tuple[str, ...]]


def predictions(variable: Variable, forecast: Forecast) -> Iterator[Prediction]:
    for trend in forecast.trends:
        lanes = f"{'Lane' if len(trend.cores) == 1 else 'Lanes'} {wording.ranges(trend.cores)}"
        crossings = forecast.crossings.get(trend, [])
        rows = [_row(crossing, trend.fit) for crossing in crossings if trend.fit]
        yield Prediction(f"{lanes}: {_size(variable, trend)}", rows)


def no_forecast_text(filtered: bool) -> str:
    """A filter hides the tasks that differ only in other values, such as their lanes."""
    tasks = "tasks that differ in the chosen values" if filtered else "chosen tasks"
    return f"Nothing is predicted of the notch: no lane of the {tasks} changes size."


def files_text(variable: Variable, forecast: Forecast) -> str:
    """Where the files themselves stand, which takes no formula."""
    places: dict[str, list[int]] = {"on": [], "near": [], "clear": []}
    for d, task in zip(variable.values, forecast.entries[0].tasks, strict=True):
        if task:
            places[zone_of(notch.estimate(task.lanes))].append(d)
    parts = [f"{ZONES[place]} {where_text(variable, ds)}" for place, ds in places.items() if ds]
    return f"The files: {'; '.join(parts)}."


def _size(variable: Variable, trend: Trend) -> str:
    if trend.fit is None or trend.growth is None:
        return f"{no_formula_text(variable, trend.sizes)}, so nothing is predicted for them."
    formula, steps = trend.growth
    support = support_text(variable, trend.fit)
    if trend.fit.exceptions:
        support += f"; wrong {where_text(variable, trend.fit.exceptions)}"
    sentences = [
        f"{formula_text(variable, formula)} bytes ({support}).",
        _landing(variable.name, formula),
        steps and f"The table rounds the output channels up to a multiple of {steps.cores}.",
    ]
    return " ".join(filter(None, sentences))


def _landing(name: str, formula: Formula) -> str:
    if repeats := period(formula):
        first, step = repeats
        series = f"{name} = {first}, {first + step}, {first + 2 * step}, ..."
        return f"On the notch at {f'multiples of {step}' if first == step else series}."
    if formula.slope == 0:
        standing = Growth(formula).standing_at(0)
        place = "on" if standing.on_notch else "inside"
        return f"That is {place} the notch, so no {name} is clear." if standing.in_notch else ""
    return f"No {name} makes that a whole number of MiB." if formula.slope > 0 else ""


def _row(crossing: Crossing, fit: Fit) -> tuple[str, ...]:
    laps, on, inside, *_ = crossing
    clear = ("-" if d is None else str(d) for d in (crossing.clear_below, crossing.clear_above))
    beyond = inside[0] > fit.points[-1] or inside[-1] < fit.points[0]
    note = "beyond the files" if beyond else ""
    return f"{laps} MiB", span_text(on) if on else "-", span_text(inside), *clear, note
