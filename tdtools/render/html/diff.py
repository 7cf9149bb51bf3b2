"""`tdtools diff` as a page: a column a file."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tdtools import notch, wording
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.groups import group
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task
from tdtools.render.diff import fact_text, runs_of
from tdtools.render.diff_words import (
    estimate_rows,
    tasks_title,
)
from tdtools.render.html import tables
from tdtools.render.html.page import Excerpt, excerpt, render
from tdtools.render.html.tables import Cell, TableRow
from tdtools.render.labels import file_labels
from tdtools.render.terminal import text_of
from tdtools.render.values import lanes_text, standing_text, work_text


def diff_html(diff: Diff, *, everything: bool = False, filtered: bool = False) -> str:
    labels = file_labels([program.path for program in diff.programs])
    groups = group(diff, everything=everything)
    fixed = {
        "subject": wording.listing(labels) if len(labels) <= 3 else f"{len(labels):,} files",
        "labels": labels,
        "stacked": len(labels) > tables.MOST_COLUMNS,
        "programs": diff.programs,
        "estimates": [_fact(*row) for row in estimate_rows(diff).items()],
    }

    def contents(budget: int) -> dict[str, Any]:
        splits, _ = excerpt(groups.splits, budget // 32)
        facts, more_facts = excerpt(diff.container, budget // 16)
        return {
            **fixed,
            **tables.verdict(diff, groups, filtered, budget),
            **tables.tables(diff, groups, 2 * budget // len(labels), partial(_describe, labels)),
            "splits": Excerpt(
                [_split(diff, each, labels) for each in splits],
                sum(map(len, groups.splits[len(splits) :])),
            ),
            "container": Excerpt([_fact(*fact) for fact in facts], more_facts),
        }

    return render("diff.html", contents)


def _describe(labels: list[str], entry: TaskDiff) -> tuple[str, list[TableRow]]:
    present = {label: task for label, task in zip(labels, entry.tasks, strict=True) if task}
    note = ""
    if len(present) < len(labels):
        note = f"Only in {wording.listing(list(present))}: {_work(next(iter(present.values())))}"
    if not entry.changes:
        return note, []
    rows = [tables.value_row(run, entry) for run in runs_of(entry)] + tables.notch_rows(entry)
    if len(set(entry.indices) - {None}) > 1:
        rows.insert(0, _fact("index of the task", entry.indices))
    return note, rows


def _work(task: Task) -> str:
    if not task.lanes:
        return work_text(task)
    standing = text_of(standing_text(notch.estimate(task.lanes)))
    return f"{work_text(task)}, {lanes_text(task.lanes)} bytes, notch: {standing}"


def _split(diff: Diff, splits: Sequence[Split], labels: list[str]) -> dict[str, Any]:
    whole, pieces, axis = splits[0]
    return {
        "title": tasks_title(diff, [split.whole for split in splits]),
        "how": f"split in {len(pieces)} along the {axis}put channels",
        "members": [(labels[diff.file_of(t)], t.index, _work(t)) for t in (whole, *pieces)],
    }


def _fact(name: str, values: Sequence[str | int | None]) -> TableRow:
    return TableRow("", name, [Cell(fact_text(value)) for value in values])
