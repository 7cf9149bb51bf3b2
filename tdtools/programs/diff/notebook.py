"""What `print` and a notebook show of a diff and a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdtools.output.notebook import MAX_ROWS, html_table
from tdtools.output.terminal import as_text, plain_text
from tdtools.programs.diff.report import (
    diff_text,
    file_labels,
    omissions,
    outcome_text,
    runs_of,
    value_row,
)
from tdtools.programs.diff.sweep_report import sweep_text

if TYPE_CHECKING:
    from tdtools.programs.diff.compare import Diff
    from tdtools.programs.diff.sweep import Sweep


def diff_str(diff: Diff) -> str:
    return as_text(diff_text(diff))


def sweep_str(sweep: Sweep) -> str:
    return as_text(sweep_text(sweep))


def diff_html(diff: Diff) -> str:
    """Return the verdict of `tdtools diff`, what it leaves out, and the first differences."""
    rows: list[Sequence[object]] = []
    for each in diff.tasks[:MAX_ROWS]:
        label = " / ".join(dict.fromkeys("-" if n is None else str(n) for n in each.indices))
        if None in each.tasks:
            rows.append((label, "task", *(t.op.signature if t else "absent" for t in each.tasks)))
        for run in runs_of(each):
            rows.append((label, run.name, *map(plain_text, value_row(run, each).cells)))
    notes = [*map(str, diff.errors), *diff.warnings, *omissions(diff, "everything=True")]
    if not diff.weights:
        notes.append("Weights are not compared without weights=True.")
    headings = "task", "value", *file_labels([program.path for program in diff.programs])
    # A task has any number of rows, so those of the later tasks are not counted.
    rest = "and more" if diff.tasks[MAX_ROWS:] else ""
    return html_table(outcome_text(diff), headings, rows, rest, notes)
