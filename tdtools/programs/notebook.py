"""What a notebook shows of a task and a program: short tables, and completions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tdtools import wording
from tdtools.output.notebook import MAX_ROWS, html_table, more
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.operations.words import lanes_text
from tdtools.programs.registers.runs import fold
from tdtools.programs.registers.vocabulary import fields_if_any, text_for

if TYPE_CHECKING:
    from tdtools.programs.program import Program, Task


def task_html(task: Task, descriptor: Descriptor) -> str:
    """Return what a task reads and writes, and then each block's values that are not defaults."""
    rows: list[Sequence[object]] = [("lanes", lanes_text(task.lanes))] if task.lanes else []
    for access in (*task.sources, task.result):
        size = "" if access.size is None else f", {access.size:,} bytes"
        offset = "" if access.offset is None else f" at {access.offset:#x}"
        rows.append((access.port, f"{access.memory}{offset}{size}"))
    blocks: dict[str, list[str]] = {}
    for run in fold((r, (n,)) for r, n in descriptor.written() if n != (r.default or 0)):
        block, _, name = run.name.partition(".")
        text = run.formula(0) or text_for(run.values[0].field, run.rows[0][0] or 0)
        blocks.setdefault(block, []).append(f"{name}={text}")
    rows += ((block, " ".join(items)) for block, items in blocks.items())
    caption = f"task {task.index}: {task.op.signature}{wording.layers(task.layers)}"
    return html_table(caption, ("part", "values"), rows)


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
        for t in program.tasks[:MAX_ROWS]
    ]
    caption = f"{program.path}: {program.target}, {wording.count(len(program.tasks), 'task')}"
    notes = [*(f"Incomplete: {error.message}" for error in program.errors), *program.warnings]
    headings = "task", "operation", "in", "out", "lanes × bytes", "layers"
    html = html_table(caption, headings, tasks, more(len(program.tasks)), notes)
    return html + (
        html_table("tensors", ("name", "direction", "type", "NxCxHxW"), tensors) if tensors else ""
    )


def completions(task: Descriptor) -> list[str]:
    """Return the keys of a task: full names, and then the short ones that are not ambiguous."""
    schema = task.layout.schema
    names = dict.fromkeys([*schema.values, *(value.name for value, _ in task.written())])
    shorts = [name.partition(".")[2] for name in names]
    return list(names | dict.fromkeys(name for name in shorts if fields_if_any(schema, name)))
