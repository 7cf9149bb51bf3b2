"""What a notebook shows of a task, a program and a diff: short tables, and completions."""

from collections.abc import Iterable, Sequence
from html import escape

from tdtools import wording
from tdtools.output.terminal import plain_text, printable
from tdtools.programs.diff.compare import Diff
from tdtools.programs.diff.report import file_labels, omissions, outcome_text, runs_of, value_row
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.runs import fold
from tdtools.programs.registers.vocabulary import fields_if_any, text_for
from tdtools.programs.show.tasks import memory_text
from tdtools.programs.show.values import lanes_text, work_text

_MAX_ROWS = 20


def _table(
    caption: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    rest: str = "",
    notes: Sequence[str] = (),
) -> str:
    """Return the first rows, under a caption and notes. `rest` stands for rows not given."""

    def line(tag: str, cells: Iterable[object]) -> str:
        style = 'style="text-align: left"'
        return f"<tr>{''.join(f'<{tag} {style}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    body = [line("td", row) for row in rows[:_MAX_ROWS]]
    if rest := rest or _more(len(rows)):
        body.append(f'<tr><td colspan="{len(headings)}">{rest}</td></tr>')
    lines = [f"<b>{_text(caption)}</b>", *map(_text, notes[:_MAX_ROWS]), _more(len(notes))]
    head = f"<thead>{line('th', headings)}</thead>" if rows else ""
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br/>".join(filter(None, lines))}</p>'
        f"<table>{head}<tbody>{''.join(body)}</tbody></table></div>"
    )


def _more(count: int) -> str:
    return f"and {count - _MAX_ROWS:,} more" if count > _MAX_ROWS else ""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def task_html(task: Task) -> str:
    """Return what a task reads and writes, and then each block's values that are not defaults."""
    rows: list[Sequence[object]] = [("lanes", lanes_text(task.lanes))] if task.lanes else []
    for access in (*task.sources, task.result):
        size = "" if access.size is None else f", {access.size:,} bytes"
        offset = "" if access.offset is None else f" at {access.offset:#x}"
        rows.append((access.port, f"{memory_text(access)}{offset}{size}"))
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
    notes = [*(f"Incomplete: {error.message}" for error in program.errors), *program.warnings]
    headings = "task", "operation", "in", "out", "lanes × bytes", "layers"
    html = _table(caption, headings, tasks, _more(len(program.tasks)), notes)
    return html + (
        _table("tensors", ("name", "direction", "type", "NxCxHxW"), tensors) if tensors else ""
    )


def diff_html(diff: Diff) -> str:
    """Return the verdict of `tdtools diff`, what it leaves out, and the first differences."""
    rows: list[Sequence[object]] = []
    for each in diff.tasks[:_MAX_ROWS]:
        label = " / ".join(dict.fromkeys("-" if n is None else str(n) for n in each.indices))
        if None in each.tasks:
            rows.append((label, "task", *(work_text(t) if t else "absent" for t in each.tasks)))
        for run in runs_of(each):
            rows.append((label, run.name, *map(plain_text, value_row(run, each).cells)))
    notes = [*map(str, diff.errors), *diff.warnings, *omissions(diff, "everything=True")]
    if not diff.weights:
        notes.append("Weights are not compared without weights=True.")
    headings = "task", "value", *file_labels([program.path for program in diff.programs])
    # A task has any number of rows, so those of the later tasks are not counted.
    rest = "and more" if diff.tasks[_MAX_ROWS:] else ""
    return _table(outcome_text(diff), headings, rows, rest, notes)


def completions(task: Task) -> list[str]:
    """Return the keys of a task: full names, and then the short ones that are not ambiguous."""
    schema = descriptor_of(task).layout.schema
    names = dict.fromkeys([*schema.values, *task.fields])
    shorts = [name.partition(".")[2] for name in names]
    return list(names | dict.fromkeys(name for name in shorts if fields_if_any(schema, name)))
