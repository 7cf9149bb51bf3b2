"""A sweep as text and as JSON."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from typing import Any, NamedTuple

from tdtools import notch, wording
from tdtools.output.charts import ZONES
from tdtools.output.terminal import (
    Line,
    Span,
    Styled,
    headings,
    paragraph,
    plain_text,
    table,
    titled_table,
)
from tdtools.programs.diff.compare import TaskDiff
from tdtools.programs.diff.report import (
    DiffRow,
    chip_note,
    diff_json,
    entries_title,
    lanes_title,
    omissions,
    operations_text,
    outcome_text,
    runs_of,
    value_row,
    weight_lines,
    weights_hint,
)
from tdtools.programs.diff.sweep import (
    INDEX,
    MIN_POINTS,
    Crossing,
    Forecast,
    Formula,
    LaneGroup,
    LaneSize,
    LineFit,
    Sweep,
    SweepVariable,
)
from tdtools.programs.registers.runs import Run
from tdtools.programs.show.values import zone_of

NOTCH_COLUMNS = ("lane size", "on the notch", "inside it", "clear below", "clear above", "")
CAVEAT = (
    "A formula is known to hold only at the points that it fits. The compiler may pad or cut a"
    " layer of another size, so compile the size that you choose, and lint it."
)

_MAX_VALUES = 6
_MAX_RANGES = 4
_MAX_LISTED = 4
_MAX_FORECASTS = 5
_MAX_CROSSINGS = 8
_UNDER_NAME = " " * len("  TD+0x000-0x000    ")


class FormulaRow(NamedTuple):
    """A row of values with its formula in words. `fit` is that of an array's first element.

    `departures` are the values that `formula` does not give: all of them, if it only says why there
    is no formula.
    """

    run: Run
    values: DiffRow
    fit: LineFit | None
    formula: str
    support: str
    departures: str


def variable_text(variable: SweepVariable) -> str:
    ds = list(dict.fromkeys(variable.values))
    listed = ", ".join(map(str, ds))
    values = listed if len(ds) <= _MAX_VALUES else f"{span_text(ds)} ({len(ds):,} points)"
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
    short = f" A formula takes {MIN_POINTS} distinct points." if len(ds) < MIN_POINTS else ""
    return f"{text}.{short}"


def absence_text(variable: SweepVariable, entry: TaskDiff) -> str:
    """Return where the task is missing, if anywhere."""
    return _ranges_text(variable, [None if task else "no such task" for task in entry.tasks])


def formula_rows(sweep: Sweep, entry: TaskDiff) -> Iterator[FormulaRow]:
    for folded in runs_of(entry):
        fits = [sweep.fit(tuple(numbers)) for numbers in folded.rows]
        start = 0
        # One formula in i needs the same points behind every element.
        for _, alike in groupby(fits, lambda fit: fit and fit.points):
            part = slice(start, start := start + len(list(alike)))
            run = Run(folded.values[part], folded.rows[part])
            yield _row(sweep.variable, entry, run, fits[part])


def _row(
    variable: SweepVariable, entry: TaskDiff, run: Run, fits: Sequence[LineFit | None]
) -> FormulaRow:
    first, last = fits[0], fits[-1]
    exact = set(first.points if first else ())
    # That a file lacks the task is said once, not in each row.
    row = value_row(run, entry)
    files = zip(variable.values, run.rows[0], entry.tasks, row.cells, strict=True)
    cells = [
        plain_text(cell) if task and (number is None or d not in exact) else None
        for d, number, task, cell in files
    ]
    departures = _ranges_text(variable, cells)
    if first is None or last is None:
        return FormulaRow(run, row, None, _no_formula_text(variable, run.rows[0]), "", departures)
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
    return FormulaRow(run, row, first, formula, support, departures and f"except {departures}")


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
    """Return where the files stand to the notch, from their own lanes and not from a formula."""
    zones: dict[str, list[int]] = {"on": [], "near": [], "clear": []}
    for d, task in zip(sweep.variable.values, forecast.entries[0].tasks, strict=True):
        if task:
            zones[zone_of(sweep.diff.estimate_of(task))].append(d)
    parts = [f"{ZONES[zone]} {_where_text(sweep.variable, ds)}" for zone, ds in zones.items() if ds]
    return f"The files: {'; '.join(parts)}."


def _size_text(variable: SweepVariable, group: LaneGroup) -> str:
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


def _notch_row(crossing: Crossing, fit: LineFit, profile: notch.Profile) -> tuple[str, ...]:
    laps, on, inside, *_ = crossing
    clear = ("-" if d is None else str(d) for d in (crossing.clear_below, crossing.clear_above))
    beyond = inside[0] > fit.points[-1] or inside[-1] < fit.points[0]
    note = "beyond the files" if beyond else ""
    return profile.laps_text(laps), span_text(on) if on else "-", span_text(inside), *clear, note


def _no_formula_text(variable: SweepVariable, numbers: Sequence[int | None]) -> str:
    points = {d for d, number in zip(variable.values, numbers, strict=True) if number is not None}
    return "not linear" if len(points) >= MIN_POINTS else "too few points"


def _support_text(variable: SweepVariable, fit: LineFit) -> str:
    """Return where a formula is exact, such as "3 points, D = 2044–2052"."""
    fitted, tried = len(fit.points), len(set(variable.values))
    points = f"{fitted:,} points" if fitted == tried else f"{fitted:,} of {tried:,} points"
    return f"{points}, {variable.name} = {span_text(fit.points)}"


def span_text(ds: Sequence[int]) -> str:
    return str(ds[0]) if ds[0] == ds[-1] else f"{ds[0]}–{ds[-1]}"


def _where_text(variable: SweepVariable, ds: Sequence[int]) -> str:
    # A bare span would claim the sizes between the files too.
    distinct = list(dict.fromkeys(ds))
    if len(distinct) <= _MAX_LISTED:
        return f"at {variable.name} = {', '.join(map(str, distinct))}"
    return f"in {len(ds):,} files of {variable.name} = {span_text(ds)}"


def _ranges_text(variable: SweepVariable, cells: Sequence[str | None]) -> str:
    """Return the cells with equal neighbours joined, as in "0x40 at D = 8, 16; 0x80 at D = 32"."""
    found = [
        (text, [d for d, _ in files])
        for text, files in groupby(zip(variable.values, cells, strict=True), lambda file: file[1])
        if text is not None
    ]
    shown = found if len(found) <= _MAX_RANGES else found[: _MAX_RANGES - 1]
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
            plus, minus = (" + ", " − ") if text else ("", "−")
            sign = minus if factor < 0 else plus
            text += f"{sign}{product.removesuffix('·')}{divisor}"
    return text or "0"


def sweep_text(sweep: Sweep) -> Iterator[Line]:
    yield from paragraph(variable_text(sweep.variable))
    yield ""
    for entries in sweep.diff.summary.task_groups:
        yield from _task_group(sweep, entries)
        yield ""
    yield from weight_lines(sweep.diff)
    shown = sweep.forecasts if sweep.diff.options.everything else sweep.forecasts[:_MAX_FORECASTS]
    for forecast in shown:
        yield from _forecast(sweep, forecast)
        yield ""
    if rest := len(sweep.forecasts) - len(shown):
        yield f"Not shown: {wording.count(rest, 'more prediction')}; --all lists them."
    for note in _notes(sweep):
        yield from paragraph(note)


def _task_group(sweep: Sweep, entries: Sequence[TaskDiff]) -> Iterator[Line]:
    entry, tasks = entries[0], entries_title(sweep.diff, entries)
    title = Styled(f"{tasks}  {operations_text(entry)}", "heading")
    rows: list[Sequence[Span]] = []
    for _, row, fit, formula, support, departures in formula_rows(sweep, entry):
        start: list[Span] = [Styled(row.offsets, "dim"), row.name]
        rows.append([*start, formula, support] if fit else [*start, Styled(formula, "note"), ""])
        rows += [["", f"  {line.lstrip()}"] for line in paragraph(departures, indent=_UNDER_NAME)]
    if rows:
        yield from titled_table(title, [headings("", "", "formula", "exact at"), *rows])
    else:
        yield title
    yield from paragraph(absence_text(sweep.variable, entry), indent="  ")


def _forecast(sweep: Sweep, forecast: Forecast) -> Iterator[Line]:
    tasks = entries_title(sweep.diff, forecast.entries)
    yield Styled(f"{forecast.profile.notch_name}, {tasks}", "heading")
    yield from paragraph(files_text(sweep, forecast), indent="  ")
    for summary, rows in predictions(sweep, forecast):
        yield from paragraph(summary, indent="  ")
        shown = rows if sweep.diff.options.everything else rows[:_MAX_CROSSINGS]
        if shown:
            yield from table([headings(*NOTCH_COLUMNS), *shown], indent="    ")
        if rest := len(rows) - len(shown):
            yield f"    and {rest:,} more; --all lists them"


def _notes(sweep: Sweep) -> Iterator[str]:
    yield from omissions(sweep.diff)
    if sweep.diff.tasks and not sweep.forecasts:
        yield no_forecast_text(sweep)
    if sweep.diff.tasks:
        yield CAVEAT
    yield chip_note(sweep.diff)
    yield f"{outcome_text(sweep.diff)} {weights_hint(sweep.diff)}"
    if facts := len(sweep.diff.container):
        what = wording.count(facts, "difference")
        yield f"Not shown: {what} between the containers; a diff without --sweep lists them."


def sweep_json(sweep: Sweep) -> dict[str, Any]:
    def with_fits(entry: dict[str, Any]) -> dict[str, Any]:
        changes = [change | _fit(sweep.fit(change["values"])) for change in entry["changes"]]
        return entry | {"changes": changes}

    document = diff_json(sweep.diff)
    name, values, field, tasks = sweep.variable
    return document | {
        "tasks": map(with_fits, document["tasks"]),
        "sweep": {"name": name, "values": values, "field": field, "indices": tasks or None},
        "predictions": (each for forecast in sweep.forecasts for each in _predictions(forecast)),
    }


def _fit(fit: LineFit | None) -> dict[str, Any]:
    # "fit" is always exact, so a formula with exceptions has another key.
    formula = fit and fit.formula._asdict()
    exceptions = fit.exceptions if fit else ()
    return {
        "fit": None if exceptions else formula,
        "partial_fit": formula if exceptions else None,
        "points": len(fit.points) if fit else 0,
        "range": fit and _ends(fit.points),
        "exceptions": exceptions,
    }


def _predictions(forecast: Forecast) -> Iterator[dict[str, Any]]:
    for group in forecast.groups:
        period = group.size and group.size.period
        yield {
            "tasks": [entry.indices for entry in forecast.entries],
            "lanes": group.cores,
            **_fit(group.fit),
            "period": period and {"first": period[0], "step": period[1]},
            "notches": list(map(_notch, forecast.crossings.get(group, ()))),
        }


def _notch(crossing: Crossing) -> dict[str, Any]:
    return {
        "laps": crossing.laps,
        "on": _ends(crossing.on),
        "inside": _ends(crossing.inside),
        "clear_below": crossing.clear_below,
        "clear_above": crossing.clear_above,
    }


def _ends(ds: Sequence[int]) -> tuple[int, int] | None:
    return (ds[0], ds[-1]) if ds else None
