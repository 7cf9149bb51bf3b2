"""`tdtools diff --sweep` as a page: formulas, each value against D, and the bandwidth curve."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tdtools import notch
from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.forecasts import Forecast, call_bandwidth
from tdtools.comparing.sweeps.variables import Variable
from tdtools.render import sweep_notch
from tdtools.render.diff_words import entries_title
from tdtools.render.html import tables
from tdtools.render.html.charts import Axis, Chart, Point, around, chart
from tdtools.render.html.page import Excerpt, excerpt, render
from tdtools.render.html.tables import Cell, TableRow
from tdtools.render.sweep import absence_text, variable_text
from tdtools.render.sweep_rows import Row, rows_of, span_text
from tdtools.render.values import zone_of

_SAMPLES = 400
# The formula takes the place of a file, and more.
_MOST_COLUMNS = tables.MOST_COLUMNS - 1


def sweep_html(sweep: Sweep, *, everything: bool = False, filtered: bool = False) -> str:
    variable, groups = sweep.variable, sweep.groups(everything)
    columns = variable.values if len(variable.values) <= _MOST_COLUMNS else ()

    def contents(budget: int) -> dict[str, Any]:
        forecasts, more = excerpt(sweep.forecasts, budget // 256)
        describe = partial(_describe, sweep, bool(columns), budget // 8)
        return {
            **tables.verdict(sweep.diff, groups, filtered, budget),
            **tables.tables(sweep.diff, groups, budget // 8, describe),
            "subject": f"a sweep over {variable.name} = {span_text(variable.values)}",
            "variable": variable,
            "introduction": variable_text(variable),
            "labels": ["formula", *(f"{variable.name} = {d}" for d in columns)],
            "forecasts": Excerpt([_forecast(sweep, each, budget) for each in forecasts], more),
            "columns": sweep_notch.COLUMNS,
            "no_forecast": sweep_notch.no_forecast_text(filtered),
            "caveat": sweep_notch.CAVEAT,
            "call_us": notch.CALL_US,
            "container": len(sweep.diff.container),
            "files": excerpt(zip(variable.values, sweep.diff.programs, strict=True), budget // 4),
        }

    return render("sweep.html", contents)


def _describe(
    sweep: Sweep, with_values: bool, most_dots: int, entry: TaskDiff
) -> tuple[str, Iterator[TableRow]]:
    def table_row(row: Row) -> TableRow:
        place, name, cells, _ = tables.value_row(row.run, entry)
        notes = (row.support, row.departures if row.fit or not with_values else "")
        formula = Cell(
            row.formula, "formula" if row.fit else "note", note="; ".join(filter(None, notes))
        )
        plot = _value_chart(sweep.variable, row, most_dots)
        return TableRow(place, name, [formula, *(cells if with_values else ())], plot)

    return absence_text(sweep.variable, entry), map(table_row, rows_of(sweep, entry))


def _value_chart(variable: Variable, row: Row, most_dots: int) -> Chart | None:
    known = [(d, n) for d, n in zip(variable.values, row.run.rows[0], strict=True) if n is not None]
    if not known:
        return None
    fit = row.fit
    ends = [(d, float(fit.formula.at(d))) for d in (fit.points[0], fit.points[-1])] if fit else []
    points = [
        Point(
            d,
            n,
            "near" if fit and d in fit.exceptions else "clear",
            f"{variable.name} = {d}: {n:#x} ({n})",
        )
        for d, n in known
    ]
    x, y = around(variable.name, variable.values), around("", (n for _, n in known), "{:,}".format)
    return chart(row.run.values[0].name, x, y, points, most_dots, curve=ends)


def _forecast(sweep: Sweep, forecast: Forecast, budget: int) -> dict[str, Any]:
    return {
        "title": entries_title(sweep.diff, forecast.entries),
        "files": sweep_notch.files_text(sweep.variable, forecast),
        "predictions": [
            (summary, excerpt(rows, budget // 128))
            for summary, rows in sweep_notch.predictions(sweep.variable, forecast)
        ],
        "chart": _bandwidth_chart(sweep.variable, forecast, budget // 4),
    }


def _bandwidth_chart(variable: Variable, forecast: Forecast, most_dots: int) -> Chart:
    points = []
    for d, task in zip(variable.values, forecast.entries[0].tasks, strict=True):
        if task and task.lanes:
            speed, style = (
                call_bandwidth(task.lanes),
                zone_of(notch.estimate(task.lanes)),
            )
            points.append(Point(d, speed, style, f"{variable.name} = {d}: est. {speed:.1f} GB/s"))
    notches = [
        crossing.inside
        for trend, crossings in forecast.crossings.items()
        for crossing in crossings
        if crossing.laps <= notch.standing(max(size or 0 for size in trend.sizes)).laps
    ]
    edges = [d for each in notches for d in (each[0] - len(each) // 2, each[-1] + len(each) // 2)]
    x = around(variable.name, [*variable.values, *edges])
    ds = _samples(x, notches) if forecast.complete else []
    curve = [(d, call_bandwidth(lanes)) for d in ds if (lanes := forecast.lanes_at(d))]
    y = Axis("estimated GB/s", 0, 1.08 * notch.BYTES_PER_US / 1000)
    bands = [(each[0] - 0.5, each[-1] + 0.5) for each in notches]
    title = "Bandwidth: a model's estimate, not a measurement"
    return chart(title, x, y, points, most_dots, curve=curve, x_bands=bands)


def _samples(x: Axis, notches: list[range]) -> list[int]:
    """Evenly spread, and denser in each notch, which even steps would miss."""
    whole = range(max(int(x.low) + 1, 1), int(x.high) + 1)
    ds = set(whole[:: len(whole) // _SAMPLES + 1])
    for inside in notches:
        ds.update(inside[:: len(inside) * len(notches) // _SAMPLES + 1])
        ds.update((inside[0] - 1, inside[len(inside) // 2], inside[-1] + 1))
    return sorted(d for d in ds if d in whole)
