"""Shows a diff as a page, with one column per file. A sweep's page shares its tables."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple

from tdtools import wording
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task
from tdtools.registers.fields import Field
from tdtools.render.diff import words
from tdtools.render.html.charts import Chart
from tdtools.render.html.page import Excerpt, excerpt, render
from tdtools.render.terminal import Span, Styled, text_of
from tdtools.render.values import Run, lanes_text, standing_text, work_text

# More files than this do not fit side by side on paper.
MOST_COLUMNS = 5

# Stretches of binary digits, and whether each has changed.
MarkedDigits = Sequence[tuple[str, bool]]


class Cell(NamedTuple):
    text: str
    style: str = ""
    digits: MarkedDigits = ()
    note: str = ""


class TableRow(NamedTuple):
    offsets: str
    name: str
    cells: Sequence[Cell]
    chart: Chart | None = None


class Table(NamedTuple):
    title: str
    operations: str
    note: str
    rows: Sequence[TableRow]


def diff_html(diff: Diff) -> str:
    labels = words.file_labels([program.path for program in diff.programs])

    def contents(budget: int) -> dict[str, Any]:
        splits, _ = excerpt(diff.summary.split_groups, budget // 32)
        facts, more_facts = excerpt(diff.container, budget // 16)
        describe = partial(_describe, diff, labels)
        return {
            **shared_contents(diff, budget, 2 * budget // len(labels), describe),
            "subject": wording.listing(labels) if len(labels) <= 3 else f"{len(labels):,} files",
            "labels": labels,
            "stacked": len(labels) > MOST_COLUMNS,
            "programs": diff.programs,
            "estimates": [_fact_row(*row) for row in words.estimate_rows(diff).items()],
            "splits": Excerpt(
                [_split_group(diff, each, labels) for each in splits],
                diff.summary.split - sum(map(len, splits)),
            ),
            "container": Excerpt([_fact_row(*fact) for fact in facts], more_facts),
        }

    return render("diff.html", contents)


def shared_contents(
    diff: Diff,
    budget: int,
    most_rows: int,
    describe: Callable[[TaskDiff], tuple[str, Iterable[TableRow]]],
) -> dict[str, Any]:
    """Return the verdict, and the tables that fit. `describe` gives a task's note and rows."""
    groups, rows_left_out = diff.summary.task_groups, 0
    tables: list[Table] = []
    for entries in groups:
        note, every_row = describe(entries[0])
        rows, rows_left_out = excerpt(every_row, most_rows)
        title = words.entries_title(diff, entries)
        tables.append(Table(title, words.operations_text(entries[0]), note, rows))
        most_rows -= len(rows) + 1
        if most_rows <= 0:
            break
    weights = list(islice(words.weight_groups(diff), budget // 4 + 1))
    return {
        "profile": diff.profile,
        "chip": words.chip_text(diff),
        "verdict": words.outcome_text(diff),
        "mood": "trouble" if diff.errors else "note" if diff else "good",
        "errors": excerpt(map(str, diff.errors), budget // 16),
        "warnings": excerpt(diff.warnings, budget // 16),
        "notes": [words.weights_hint(diff), *words.omissions(diff)],
        "weights": Excerpt(weights, sum(map(len, diff.summary.weight_groups[len(weights) :]))),
        "tables": tables,
        "rows_left_out": rows_left_out,
        "tasks_left_out": sum(map(len, groups[len(tables) :])),
    }


def _describe(diff: Diff, labels: list[str], entry: TaskDiff) -> tuple[str, list[TableRow]]:
    present = {label: task for label, task in zip(labels, entry.tasks, strict=True) if task}
    note = ""
    if len(present) < len(labels):
        task = _task_text(diff, next(iter(present.values())))
        note = f"Only in {wording.listing(list(present))}: {task}"
    if not entry.changes:
        return note, []
    rows = [value_row(run, entry) for run in words.runs_of(entry)]
    if len(set(entry.indices) - {None}) > 1:
        rows.insert(0, _fact_row("index of the task", entry.indices))
    if standings := words.standings_of(diff, entry):
        rows.append(TableRow("", diff.profile.notch_name, list(map(_cell, standings))))
    return note, rows


def _task_text(diff: Diff, task: Task) -> str:
    if not task.lanes:
        return work_text(task)
    standing = text_of(standing_text(diff.estimate_of(task)))
    return f"{work_text(task)}, {lanes_text(task.lanes)} bytes, notch: {standing}"


def _split_group(diff: Diff, splits: Sequence[Split], labels: list[str]) -> dict[str, Any]:
    whole, pieces, axis = splits[0]
    members = [
        (labels[diff.file_of(t)], t.index, words.layers_text([t]), _task_text(diff, t))
        for t in (whole, *pieces)
    ]
    return {
        "title": words.tasks_title(diff, [(split.whole,) for split in splits]),
        "how": f"split in {len(pieces)} along the {axis}put channels",
        "members": members,
    }


def _fact_row(name: str, values: Sequence[str | int | None]) -> TableRow:
    return TableRow("", name, [Cell(words.fact_text(value)) for value in values])


def value_row(run: Run, entry: TaskDiff) -> TableRow:
    """Return a run's row. Where a cell is a formula in i, its digits are the first element's."""
    first = run.values[0]
    digits, note = marked_digits(first.field, run.rows[0]), f"at i = {first.word.index}"
    cells = [
        _cell(words.cell_text(run, n, task), digits[n], note if run.formula(n) else "")
        for n, task in enumerate(entry.tasks)
    ]
    return TableRow(words.run_offsets_text(run, entry), run.name, cells)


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
        ("".join(digit for digit, _ in stretch), marked)
        for marked, stretch in groupby(digits, lambda each: each[1])
    ]
