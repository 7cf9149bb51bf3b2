"""The rows, predictions and sentences that the text and the page of a sweep share."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from tdtools import notch, wording
from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.forecasts import Crossing, Forecast, LaneGroup, LaneSize
from tdtools.comparing.sweeps.formulas import FEWEST_POINTS, Fit, Formula
from tdtools.comparing.sweeps.variables import INDEX, Variable
from tdtools.render.diff.words import cell_text, lanes_title, runs_of
from tdtools.render.terminal import text_of
from tdtools.render.values import ZONES, Run, zone_of

NOTCH_COLUMNS = ("lane size", "on the notch", "inside it", "clear below", "clear above", "")
CAVEAT = (
    "A formula is known to hold only at the points that it fits. The compiler may pad or cut a"
    " layer of another size, so compile the size that you choose, and lint it."
)

_MOST_VALUES = 6
_MOST_STRETCHES = 4
_MOST_LISTED = 4


class FormulaRow(NamedTuple):
    """A changing value in words. `fit` is that of the run's first element.

    `departures` are the values that `formula` does not give: all of them, if it only says why there
    is no formula.
    """

    run: Run
    fit: Fit | None
    formula: str
    support: str
    departures: str


def variable_text(variable: Variable) -> str:
    ds = list(dict.fromkeys(variable.values))
    listed = ", ".join(map(str, ds))
    values = listed if len(ds) <= _MOST_VALUES else f"{span_text(ds)} ({len(ds):,} points)"
    text = f"{variable.name} = {values} in {len(variable.values):,} files"
    if variable.field:
        tasks = sorted(set(variable.tasks))
        source = f"task {tasks[0]}"
        if len(tasks) > 1:
            source = (
                f"each file's heaviest task, which is not the same in all ({wording.ranges(tasks)};"
                " --task chooses one)"
            )
        text += f", read from {variable.field} of {source}"
    short = f" A formula takes {FEWEST_POINTS} distinct points." if len(ds) < FEWEST_POINTS else ""
    return f"{text}.{short}"


def absence_text(variable: Variable, entry: TaskDiff) -> str:
    """Return where the task is missing, if anywhere."""
    return _stretches_text(variable, [None if task else "no such task" for task in entry.tasks])


def rows_of(sweep: Sweep, entry: TaskDiff) -> Iterator[FormulaRow]:
    for folded in runs_of(entry):
        fits = [sweep.fit(tuple(numbers)) for numbers in folded.rows]
        start = 0
        # One formula in i needs the same points behind every element.
        for _, alike in groupby(fits, lambda fit: fit and fit.points):
            part = slice(start, start := start + len(list(alike)))
            run = Run(folded.values[part], folded.rows[part])
            yield _row(sweep.variable, entry, run, fits[part])


def _row(variable: Variable, entry: TaskDiff, run: Run, fits: Sequence[Fit | None]) -> FormulaRow:
    first, last = fits[0], fits[-1]
    exact = set(first.points if first else ())
    # That a file lacks the task is said once, not in each row.
    cells = [
        text_of(cell_text(run, column, task))
        if task and (number is None or d not in exact)
        else None
        for column, (d, number, task) in enumerate(
            zip(variable.values, run.rows[0], entry.tasks, strict=True)
        )
    ]
    departures = _stretches_text(variable, cells)
    if first is None or last is None:
        return FormulaRow(run, None, _no_formula_text(variable, run.rows[0]), "", departures)
    (slope, constant), (last_slope, last_constant) = _parts(first.formula), _parts(last.formula)
    steps, start = max(len(fits) - 1, 1), run.values[0].word.index or 0
    slope_step, constant_step = (last_slope - slope) / steps, (last_constant - constant) / steps
    formula = _sum(
        (slope_step, f"{variable.name}·{INDEX}"),
        (slope - start * slope_step, variable.name),
        (constant_step, INDEX),
        (constant - start * constant_step, ""),
    )
    support = _support_text(variable, first)
    return FormulaRow(run, first, formula, support, departures and f"except {departures}")


def predictions(sweep: Sweep, forecast: Forecast) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """Yield each group of lanes' size in words, with one row of NOTCH_COLUMNS per notch."""
    for group in forecast.groups:
        crossings = forecast.crossings.get(group, [])
        rows = [_notch_row(each, group.fit, forecast.profile) for each in crossings if group.fit]
        yield f"{lanes_title(group.cores)}: {_size_text(sweep.variable, group)}", rows


def no_forecast_text(sweep: Sweep) -> str:
    # A filter hides the tasks that differ only in other values, such as their lanes.
    filtered = sweep.diff.options.is_filtered
    tasks = "tasks that differ in the chosen values" if filtered else "chosen tasks"
    return f"Nothing is predicted of the notch: no lane of the {tasks} changes size."


def files_text(sweep: Sweep, forecast: Forecast) -> str:
    """Return where the files themselves stand to the notch, which takes no formula."""
    zones: dict[str, list[int]] = {"on": [], "near": [], "clear": []}
    for d, task in zip(sweep.variable.values, forecast.entries[0].tasks, strict=True):
        if task:
            zones[zone_of(sweep.diff.estimate_of(task))].append(d)
    parts = [f"{ZONES[zone]} {_where_text(sweep.variable, ds)}" for zone, ds in zones.items() if ds]
    return f"The files: {'; '.join(parts)}."


def _size_text(variable: Variable, group: LaneGroup) -> str:
    if group.fit is None or group.size is None:
        return f"{_no_formula_text(variable, group.sizes)}, so nothing is predicted for them."
    formula = _sum(*zip(_parts(group.size.formula), (variable.name, ""), strict=True))
    support, rounding = _support_text(variable, group.fit), group.size.rounding
    if group.fit.exceptions:
        support += f"; wrong {_where_text(variable, group.fit.exceptions)}"
    sentences = [
        f"{formula} bytes ({support}).",
        _period_text(variable.name, group.size),
        rounding and f"The table rounds the output channels up to a multiple of {rounding.cores}.",
    ]
    return " ".join(filter(None, sentences))


def _period_text(name: str, size: LaneSize) -> str:
    if size.period:
        first, step = size.period
        series = f"{name} = {first}, {first + step}, {first + 2 * step}, ..."
        return f"On the notch at {f'multiples of {step}' if first == step else series}."
    if size.formula.slope == 0:
        standing = size.standing_at(0)
        zone = "on" if standing.on_notch else "inside"
        return f"That is {zone} the notch, so no {name} is clear." if standing.in_notch else ""
    lap = size.profile.laps_text(1)
    return f"No {name} makes that a multiple of {lap}." if size.formula.slope > 0 else ""


def _notch_row(crossing: Crossing, fit: Fit, profile: notch.Profile) -> tuple[str, ...]:
    laps, on, inside, *_ = crossing
    clear = ("-" if d is None else str(d) for d in (crossing.clear_below, crossing.clear_above))
    beyond = inside[0] > fit.points[-1] or inside[-1] < fit.points[0]
    note = "beyond the files" if beyond else ""
    return profile.laps_text(laps), span_text(on) if on else "-", span_text(inside), *clear, note


def _no_formula_text(variable: Variable, numbers: Sequence[int | None]) -> str:
    points = {d for d, number in zip(variable.values, numbers, strict=True) if number is not None}
    return "not linear" if len(points) >= FEWEST_POINTS else "too few points"


def _support_text(variable: Variable, fit: Fit) -> str:
    """Return where a formula is exact, such as "3 points, D = 2044–2052"."""
    fitted, tried = len(fit.points), len(set(variable.values))
    points = f"{fitted:,} points" if fitted == tried else f"{fitted:,} of {tried:,} points"
    return f"{points}, {variable.name} = {span_text(fit.points)}"


def span_text(ds: Sequence[int]) -> str:
    return str(ds[0]) if ds[0] == ds[-1] else f"{ds[0]}–{ds[-1]}"


def _where_text(variable: Variable, ds: Sequence[int]) -> str:
    # A bare span would claim the sizes between the files too.
    distinct = list(dict.fromkeys(ds))
    if len(distinct) <= _MOST_LISTED:
        return f"at {variable.name} = {', '.join(map(str, distinct))}"
    return f"in {len(ds):,} files of {variable.name} = {span_text(ds)}"


def _stretches_text(variable: Variable, cells: Sequence[str | None]) -> str:
    """Return the cells with equal neighbours joined, as in "0x40 at D = 8, 16; 0x80 at D = 32"."""
    found = [
        (text, [d for d, _ in files])
        for text, files in groupby(zip(variable.values, cells, strict=True), lambda file: file[1])
        if text is not None
    ]
    shown = found if len(found) <= _MOST_STRETCHES else found[: _MOST_STRETCHES - 1]
    parts = [f"{text} {_where_text(variable, ds)}" for text, ds in shown]
    if rest := sum(len(ds) for _, ds in found[len(shown) :]):
        parts.append(f"and {wording.count(rest, 'more file')}")
    return "; ".join(parts)


def _parts(formula: Formula) -> tuple[Fraction, Fraction]:
    return Fraction(formula.slope, formula.divisor), formula.at(0)


def _sum(*terms: tuple[Fraction, str]) -> str:
    """Return a sum of factors and their symbols, such as "3·D/4 − 21"."""
    text = ""
    for factor, symbol in terms:
        if factor:
            product = f"{abs(factor.numerator)}·{symbol}".removeprefix("1·" if symbol else "")
            divisor = "" if factor.denominator == 1 else f"/{factor.denominator}"
            sign = (" − " if text else "−") if factor < 0 else (" + " if text else "")
            text += f"{sign}{product.removesuffix('·')}{divisor}"
    return text or "0"
