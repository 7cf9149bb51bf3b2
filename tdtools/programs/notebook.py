"""The short tables as which a notebook shows a task, a program and a diff."""

from collections.abc import Iterable, Sequence
from html import escape

from tdtools import wording
from tdtools.output.terminal import printable
from tdtools.programs.diff.compare import Diff
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.report import value_text
from tdtools.programs.registers.runs import fold
from tdtools.programs.registers.vocabulary import text_for
from tdtools.programs.show.values import lanes_text, work_text

_MAX_ROWS = 20


def _table(
    caption: str, headings: Sequence[str], rows: Sequence[Sequence[object]], more: int = 0
) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        style = 'style="text-align: left"'
        return f"<tr>{''.join(f'<{tag} {style}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    body = [line("td", row) for row in rows[:_MAX_ROWS]]
    if more := more + len(rows[_MAX_ROWS:]):
        body.append(f'<tr><td colspan="{len(headings)}">and {more:,} more</td></tr>')
    head = f"<thead>{line('th', headings)}</thead>" if rows else ""
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(caption)}</b></p>'
        f"<table>{head}<tbody>{''.join(body)}</tbody></table></div>"
    )


def _text(value: object) -> str:
    return escape(printable(str(value)))


def task_html(task: Task) -> str:
    """Return what a task reads and writes, and then each block's values that are not defaults."""
    rows: list[Sequence[object]] = [("lanes", lanes_text(task.lanes))] if task.lanes else []
    for access in (*task.sources, task.result):
        place = " ".join(filter(None, [access.place, access.name]))
        slot = "" if access.slot is None else f" (slot {access.slot})"
        size = "" if access.size is None else f", {access.size:,} bytes"
        offset = "" if access.offset is None else f" at {access.offset:#x}"
        rows.append((access.port, f"{place}{slot}{offset}{size}"))
    blocks: dict[str, list[str]] = {}
    for run in fold((r, (n,)) for r, n in descriptor_of(task).written() if n != (r.default or 0)):
        block, _, name = run.name.partition(".")
        text = run.formula(0) or text_for(run.values[0].field, run.rows[0][0] or 0)
        blocks.setdefault(block, []).append(f"{name}={text}")
    rows += ((block, " ".join(items)) for block, items in blocks.items())
    caption = f"task {task.index}: {work_text(task)}{wording.layers(task.layers)}"
    return _table(caption, ("part", "values"), rows)


def program_html(program: Program) -> str:
    """Return a program's tensors and its first tasks."""
    tensors = [
        (t.name, t.direction, t.element_type, "x".join(map(str, t.shape))) for t in program.tensors
    ]
    tasks = [
        (
            t.index,
            t.operation,
            t.input_shape,
            t.output_shape,
            lanes_text(t.lanes),
            ", ".join(t.layers),
        )
        for t in program.tasks[:_MAX_ROWS]
    ]
    caption = f"{program.path}: {program.target}, {wording.count(len(program.tasks), 'task')}"
    caption += "".join(f"; incomplete: {error.message}" for error in program.errors[:1])
    headings = "task", "operation", "in", "out", "lanes × bytes", "layers"
    html = _table(caption, headings, tasks, len(program.tasks) - len(tasks))
    return html + (
        _table("tensors", ("name", "direction", "type", "NxCxHxW"), tensors) if tensors else ""
    )


def diff_html(diff: Diff) -> str:
    """Return the first differences, with a column for each program."""
    rows: list[Sequence[object]] = [("", "not compared", error) for error in diff.errors]
    for each in diff.tasks[:_MAX_ROWS]:
        label = " / ".join(dict.fromkeys("-" if n is None else str(n) for n in each.indices))
        if None in each.tasks or not each.changes:
            rows.append((label, "task", *(work_text(t) if t else "absent" for t in each.tasks)))
        schemas = [descriptor_of(task).layout.schema for task in each.tasks if task]
        refs = (
            (next(filter(None, (s.find(c.name) for s in schemas))), c.values) for c in each.changes
        )
        for run in fold(refs):
            cells = (
                "-" if n is None else run.formula(column) or value_text(run.values[0].field, n)
                for column, n in enumerate(run.rows[0])
            )
            rows.append((label, run.name, *cells))
    if diff.weights and diff.weights.differing:
        rows.insert(0, (wording.count(diff.weights.differing, "task"), "weights", "differ"))
    caption = (
        f"{wording.count(len(diff.tasks), 'task')} with differences"
        if diff
        else "The tasks are the same"
    )
    headings = "task", "value", *(program.path for program in diff.programs)
    return _table(caption, headings, rows, len(diff.tasks[_MAX_ROWS:]))
