"""Shows a sweep as a page: formulas, each value against D, and the bandwidth curve."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.forecasts import Forecast
from tdtools.comparing.sweeps.variables import Variable
from tdtools.render.diff.words import entries_title
from tdtools.render.html.charts import Axis, Chart, Point, around, chart
from tdtools.render.html.diff import MOST_COLUMNS, Cell, TableRow, shared_contents, value_row
from tdtools.render.html.page import Excerpt, excerpt, render
from tdtools.render.sweep import words
from tdtools.render.values import zone_of

_SAMPLES = 400


def sweep_html(sweep: Sweep) -> str:
    variable = sweep.variable
    # The formula takes the place of a file, and more.
    columns = variable.values if len(variable.values) < MOST_COLUMNS else ()

    def contents(budget: int) -> dict[str, Any]:
        forecasts, more = excerpt(sweep.forecasts, budget // 256)
        describe = partial(_describe, sweep, bool(columns), budget // 8)
        return {
            **shared_contents(sweep.diff, budget, budget // 8, describe),
            "subject": f"a sweep over {variable.name} = {words.span_text(variable.values)}",
            "variable": variable,
            "introduction": words.variable_text(variable),
            "labels": ["formula", *(f"{variable.name} = {d}" for d in columns)],
            "forecasts": Excerpt([_forecast(sweep, each, budget) for each in forecasts], more),
            "columns": words.NOTCH_COLUMNS,
            "no_forecast": words.no_forecast_text(sweep),
            "caveat": words.CAVEAT,
            "container": len(sweep.diff.container),
            "files": excerpt(zip(variable.values, sweep.diff.programs, strict=True), budget // 4),
        }

    return render("sweep.html", contents)


def _describe(
    sweep: Sweep, with_values: bool, most_dots: int, entry: TaskDiff
) -> tuple[str, Iterator[TableRow]]:
    def table_row(row: words.FormulaRow) -> TableRow:
        offsets, name, cells, _ = value_row(row.run, entry)
        notes = (row.support, row.departures if row.fit or not with_values else "")
        formula = Cell(
            row.formula, "formula" if row.fit else "note", note="; ".join(filter(None, notes))
        )
        plot = _value_chart(sweep.variable, row, most_dots)
        return TableRow(offsets, name, [formula, *(cells if with_values else ())], plot)

    return words.absence_text(sweep.variable, entry), map(table_row, words.rows_of(sweep, entry))


def _value_chart(variable: Variable, row: words.FormulaRow, most_dots: int) -> Chart | None:
    known = [(d, n) for d, n in zip(variable.values, row.run.rows[0], strict=True) if n is not None]
    if not known:
        return None
    fit = row.fit
    ends = [(d, float(fit.formula.at(d))) for d in (fit.points[0], fit.points[-1])] if fit else []
    styles = dict.fromkeys(fit.exceptions if fit else (), "exception")
    points = [
        Point(d, n, styles.get(d, "value"), f"{variable.name} = {d}: {n:#x} ({n})")
        for d, n in known
    ]
    x, y = around(variable.name, variable.values), around("", (n for _, n in known), "{:,}".format)
    return chart(row.run.values[0].name, x, y, points, most_dots, curve=ends)


def _forecast(sweep: Sweep, forecast: Forecast, budget: int) -> dict[str, Any]:
    return {
        "title": entries_title(sweep.diff, forecast.entries),
        "files": words.files_text(sweep, forecast),
        "predictions": [
            (summary, excerpt(rows, budget // 128))
            for summary, rows in words.predictions(sweep, forecast)
        ],
        "chart": _bandwidth_chart(sweep, forecast, budget // 4),
    }


def _bandwidth_chart(sweep: Sweep, forecast: Forecast, most_dots: int) -> Chart:
    name, files, notches = sweep.variable.name, sweep.variable.values, forecast.notches_reached
    points = []
    for d, task in zip(files, forecast.entries[0].tasks, strict=True):
        if task and task.lanes:
            speed, zone = forecast.bandwidth(task.lanes), zone_of(sweep.diff.estimate_of(task))
            points.append(Point(d, speed, zone, f"{name} = {d}: est. {speed:.1f} GB/s"))
    edges = [d for each in notches for d in (each[0] - len(each) // 2, each[-1] + len(each) // 2)]
    x = around(name, [*files, *edges])
    ds = _samples(x, notches) if forecast.has_every_formula else []
    curve = [(d, forecast.bandwidth(lanes)) for d in ds if (lanes := forecast.lanes_at(d))]
    y = Axis("estimated GB/s", 0, 1.08 * forecast.profile.bandwidth_gb_s)
    bands = [(each[0] - 0.5, each[-1] + 0.5) for each in notches]
    title = "Bandwidth: a model's estimate, not a measurement"
    return chart(title, x, y, points, most_dots, curve=curve, x_bands=bands)


def _samples(x: Axis, notches: list[range]) -> list[int]:
    """Return values of D that are evenly spread, and denser in each notch lest they miss it."""
    whole = range(max(int(x.low) + 1, 1), int(x.high) + 1)
    ds = set(whole[:: len(whole) // _SAMPLES + 1])
    for inside in notches:
        ds.update(inside[:: len(inside) * len(notches) // _SAMPLES + 1])
        ds.update((inside[0] - 1, inside[len(inside) // 2], inside[-1] + 1))
    return sorted(d for d in ds if d in whole)
