"""The tables of a diff's page, with or without a sweep."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.groups import Groups
from tdtools.render.diff import cell_text, place_text, standings_of
from tdtools.render.diff_words import entries_title, omissions, operations_text, outcome_text
from tdtools.render.html.bits import Bits, marked_bits
from tdtools.render.html.charts import Chart
from tdtools.render.html.page import excerpt
from tdtools.render.terminal import Span, Styled
from tdtools.render.values import Run

# More files than this do not fit side by side on paper.
MOST_COLUMNS = 5


class Cell(NamedTuple):
    text: str
    style: str = ""
    bits: Bits | None = None
    note: str = ""


class TableRow(NamedTuple):
    place: str
    name: str
    cells: Sequence[Cell]
    chart: Chart | None = None


class Table(NamedTuple):
    title: str
    operations: str
    note: str
    rows: Sequence[TableRow]


def cell(span: Span, bits: Bits | None = None, note: str = "") -> Cell:
    text, style = span if isinstance(span, Styled) else (span, "")
    return Cell(text, style, bits, note)


def value_row(run: Run, entry: TaskDiff) -> TableRow:
    """Where a cell is a formula in i, its bits are those of the run's first element."""
    first = run.values[0]
    bits = marked_bits(first.field, run.rows[0])
    cells = [
        cell(
            cell_text(run, n, task), bits[n], f"at i = {first.word.index}" if run.formula(n) else ""
        )
        for n, task in enumerate(entry.tasks)
    ]
    return TableRow(place_text(run, entry), run.name, cells)


def notch_rows(entry: TaskDiff) -> list[TableRow]:
    standings = standings_of(entry)
    return [TableRow("", "1 MiB notch", list(map(cell, standings)))] if standings else []


def tables(
    diff: Diff,
    groups: Groups,
    budget: int,
    describe: Callable[[TaskDiff], tuple[str, Iterable[TableRow]]],
) -> dict[str, Any]:
    """As many groups as there is budget for rows. `describe` gives a task's note and its rows."""
    wanted = groups.listed
    shown: list[Table] = []
    cut = 0
    for entries in wanted:
        note, every_row = describe(entries[0])
        rows, cut = excerpt(every_row, budget)
        shown.append(Table(entries_title(diff, entries), operations_text(entries[0]), note, rows))
        budget -= len(rows) + 1
        if budget <= 0:
            break
    untabled = sum(map(len, wanted[len(shown) :]))
    return {"tables": shown, "rows_left_out": cut, "tasks_left_out": untabled}


def verdict(diff: Diff, groups: Groups, filtered: bool, budget: int) -> dict[str, Any]:
    errors = [str(error) for program in diff.programs for error in program.errors]
    warnings = [f"{p.path}: {warning}" for p in diff.programs for warning in p.warnings]
    return {
        "verdict": outcome_text(diff, groups, filtered),
        "mood": "trouble" if errors else "note" if diff else "good",
        "errors": excerpt(errors, budget // 16),
        "warnings": excerpt(warnings, budget // 16),
        "omissions": list(omissions(diff, groups)),
    }
