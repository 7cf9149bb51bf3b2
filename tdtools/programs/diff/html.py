"""The pages of a diff and of a sweep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from tdtools import wording
from tdtools.output.charts import Chart, ChartAxis, Point, around, chart
from tdtools.output.html import Excerpt, excerpt, render, task_ranges
from tdtools.output.terminal import Span, Styled, plain_text
from tdtools.programs.diff.compare import Diff, TaskDiff
from tdtools.programs.diff.report import (
    DiffRow,
    chip_note,
    container_rows,
    entries_title,
    estimate_rows,
    file_labels,
    omissions,
    only_in,
    operations_text,
    outcome_text,
    split_heading,
    split_rows,
    task_rows,
    weight_groups,
    weights_hint,
    written_words,
)
from tdtools.programs.diff.sweep import Forecast, Sweep, SweepVariable
from tdtools.programs.diff.sweep_report import (
    CAVEAT,
    NOTCH_COLUMNS,
    FormulaRow,
    absence_text,
    files_text,
    formula_rows,
    no_forecast_text,
    predictions,
    span_text,
    variable_text,
)
from tdtools.programs.diff.weights import TaskWeights
from tdtools.programs.registers.fields import Field
from tdtools.programs.show.values import zone_of

# More files than this do not fit side by side on paper.
_MAX_COLUMNS = 5
_CURVE_SAMPLES = 400

# Runs of binary digits, and whether each has changed.
MarkedDigits = Sequence[tuple[str, bool]]


class Cell(NamedTuple):
    text: str
    style: str = ""
    digits: MarkedDigits = ()
    note: str = ""


class TableRow(NamedTuple):
    """A row of values. The filter finds it by its `keys`: each lane's name, offset and address."""

    offsets: str
    name: str
    cells: Sequence[Cell]
    keys: Sequence[str] = ()
    chart: Chart | None = None


class TaskTable(NamedTuple):
    title: str
    operations: str
    tasks: str
    note: str
    rows: Sequence[TableRow]


def diff_html(diff: Diff) -> str:
    labels = file_labels([program.path for program in diff.programs])

    def contents(budget: int) -> dict[str, Any]:
        groups, _ = excerpt(diff.summary.split_groups, budget // 8)
        splits = [
            (*split_heading(diff, group, labels), split_rows(diff, group[:budget], labels))
            for group in groups
        ]
        splits_shown = sum(len(group[:budget]) for group in groups)
        describe = partial(_describe, diff, labels)
        return {
            **_shared_contents(diff, budget, 2 * budget // len(labels), describe),
            "subject": wording.listing(labels) if len(labels) <= 3 else f"{len(labels):,} files",
            "labels": labels,
            "stacked": len(labels) > _MAX_COLUMNS,
            "programs": diff.programs,
            "estimates": list(map(_table_row, estimate_rows(diff))),
            "splits": Excerpt(splits, diff.summary.split - splits_shown),
            "container": excerpt(map(_table_row, container_rows(diff)), budget // 16),
        }

    return render(Path(__file__).with_name("diff.html"), contents)


def _shared_contents(
    diff: Diff,
    budget: int,
    max_rows: int,
    describe: Callable[[TaskDiff], tuple[str, Iterable[TableRow]]],
) -> dict[str, Any]:
    """Return the verdict, and the tables that fit. `describe` gives a task's note and rows."""
    groups, rows_left_out = diff.summary.task_groups, 0
    tables: list[TaskTable] = []
    for entries in groups:
        note, every_row = describe(entries[0])
        rows, rows_left_out = excerpt(every_row, max_rows)
        title, operations = entries_title(diff, entries), operations_text(entries[0])
        tables.append(TaskTable(title, operations, _tasks_of(entries), note, rows))
        max_rows -= len(rows) + 1
        if max_rows <= 0:
            break
    mood = "note" if diff else "good"
    weighed, _ = excerpt(diff.summary.weight_groups, budget // 4)
    weights = list(zip(map(_tasks_of, weighed), weight_groups(diff), strict=False))
    return {
        "profile": diff.profile,
        "chip": chip_note(diff),
        "verdict": outcome_text(diff),
        "mood": "trouble" if diff.errors else mood,
        "errors": excerpt(map(str, diff.errors), budget // 16),
        "warnings": excerpt(diff.warnings, budget // 16),
        "notes": [weights_hint(diff), *omissions(diff)],
        "weights": Excerpt(weights, sum(map(len, diff.summary.weight_groups[len(weights) :]))),
        "tables": tables,
        "rows_left_out": rows_left_out,
        "tasks_left_out": sum(map(len, groups[len(tables) :])),
    }


def _tasks_of(entries: Sequence[TaskDiff | TaskWeights]) -> str:
    return task_ranges(task.index for entry in entries for task in entry.tasks if task)


def _describe(diff: Diff, labels: list[str], entry: TaskDiff) -> tuple[str, list[TableRow]]:
    rows = [_table_row(row, entry) for row in task_rows(diff, entry, "index of the task")]
    return "".join(map(plain_text, only_in(diff, entry, labels))), rows


def _table_row(row: DiffRow, entry: TaskDiff | None = None) -> TableRow:
    """Add binary digits to a task's values. For a formula in i, they are the first element's."""
    if (run := row.run) is None or entry is None:
        return TableRow(row.offsets, row.name, list(map(_cell, row.cells)))
    first = run.values[0]
    digits, note = marked_digits(first.field, run.rows[0]), f"at i = {first.word.index}"
    cells = [
        _cell(cell, digits[n], note if run.formula(n) else "") for n, cell in enumerate(row.cells)
    ]
    keys = [value.name for value in run.values]
    for task in entry.tasks:
        for at, word in written_words(run, task).items():
            keys.append(f"TD+{at:#05x}" if word.in_header else f"TD+{at:#05x} @{word.address:#07x}")
    return TableRow(row.offsets, row.name, cells, list(dict.fromkeys(keys)))


def _cell(span: Span, digits: MarkedDigits = (), note: str = "") -> Cell:
    text, style = span if isinstance(span, Styled) else (span, "")
    return Cell(text, style, digits, note)


def marked_digits(field: Field, numbers: Sequence[int | None]) -> list[MarkedDigits]:
    """Return each number in binary, marked against the first, and the first against all."""
    modulus = field.scale << field.width
    unsigned = [n + modulus if n is not None and n < 0 else n for n in numbers]
    known = [number for number in unsigned if number is not None]
    nibbles = -(-max(1, *(number.bit_length() for number in known)) // 4) if known else 0
    anywhere = 0
    for number in known:
        anywhere |= number ^ known[0]
    first = unsigned.index(known[0]) if known else None
    return [
        [] if n is None else _marked(n, anywhere if column == first else n ^ known[0], nibbles)
        for column, n in enumerate(unsigned)
    ]


def _marked(number: int, changed: int, nibbles: int) -> MarkedDigits:
    digits: list[tuple[str, bool]] = []
    for bit in reversed(range(4 * nibbles)):
        digits.append((str(number >> bit & 1), bool(changed >> bit & 1)))
        if bit and bit % 4 == 0:
            digits.append((" ", changed >> bit - 1 & 3 == 3))
    return [
        ("".join(digit for digit, _ in same), marked)
        for marked, same in groupby(digits, lambda each: each[1])
    ]


def sweep_html(sweep: Sweep) -> str:
    variable = sweep.variable
    # The formula takes the place of a file, and more.
    columns = variable.values if len(variable.values) < _MAX_COLUMNS else ()

    def contents(budget: int) -> dict[str, Any]:
        forecasts, more = excerpt(sweep.forecasts, budget // 256)
        describe = partial(_describe_sweep, sweep, bool(columns), budget // 8)
        return {
            **_shared_contents(sweep.diff, budget, budget // 8, describe),
            "subject": f"a sweep over {variable.name} = {span_text(variable.values)}",
            "variable": variable,
            "introduction": variable_text(variable),
            "labels": ["formula", *(f"{variable.name} = {d}" for d in columns)],
            "forecasts": Excerpt([_forecast(sweep, each, budget) for each in forecasts], more),
            "columns": NOTCH_COLUMNS,
            "no_forecast": no_forecast_text(sweep),
            "caveat": CAVEAT,
            "container": len(sweep.diff.container),
            "files": excerpt(zip(variable.values, sweep.diff.programs, strict=True), budget // 4),
        }

    return render(Path(__file__).with_name("sweep.html"), contents)


def _describe_sweep(
    sweep: Sweep, with_values: bool, max_dots: int, entry: TaskDiff
) -> tuple[str, Iterator[TableRow]]:
    def table_row(row: FormulaRow) -> TableRow:
        values = _table_row(row.values, entry)
        notes = (row.support, row.departures if row.fit or not with_values else "")
        formula = Cell(
            row.formula, "formula" if row.fit else "note", note="; ".join(filter(None, notes))
        )
        cells = [formula, *values.cells] if with_values else [formula]
        return values._replace(cells=cells, chart=_value_chart(sweep.variable, row, max_dots))

    return absence_text(sweep.variable, entry), map(table_row, formula_rows(sweep, entry))


def _value_chart(variable: SweepVariable, row: FormulaRow, max_dots: int) -> Chart | None:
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
    return chart(row.run.values[0].name, x, y, points, max_dots, curve=ends)


def _forecast(sweep: Sweep, forecast: Forecast, budget: int) -> dict[str, Any]:
    return {
        "title": entries_title(sweep.diff, forecast.entries),
        "files": files_text(sweep, forecast),
        "predictions": [
            (summary, excerpt(rows, budget // 128))
            for summary, rows in predictions(sweep, forecast)
        ],
        "chart": _bandwidth_chart(sweep, forecast, budget // 4),
    }


def _bandwidth_chart(sweep: Sweep, forecast: Forecast, max_dots: int) -> Chart:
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
    y = ChartAxis("estimated GB/s", 0, 1.08 * forecast.profile.bandwidth_gb_s)
    bands = [(each[0] - 0.5, each[-1] + 0.5) for each in notches]
    title = "Bandwidth: a model's estimate, not a measurement"
    return chart(title, x, y, points, max_dots, curve=curve, x_bands=bands)


def _samples(x: ChartAxis, notches: list[range]) -> list[int]:
    """Return evenly spread values of D, with more in each notch so that none is missed."""
    whole = range(max(int(x.low) + 1, 1), int(x.high) + 1)
    ds = set(whole[:: len(whole) // _CURVE_SAMPLES + 1])
    for inside in notches:
        ds.update(inside[:: len(inside) * len(notches) // _CURVE_SAMPLES + 1])
        ds.update((inside[0] - 1, inside[len(inside) // 2], inside[-1] + 1))
    return sorted(d for d in ds if d in whole)
