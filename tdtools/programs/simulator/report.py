"""The text and JSON views of `run` and `weights`."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.programs.simulator.jobs import Saved


def saved_text(saved: Saved) -> Iterator[Line]:
    """Yield a row for each array, and then what was written."""
    has_tasks = any(task for task, _ in saved.arrays)
    rows: list[Sequence[Span]] = [headings("array", "type", "shape", "min", "max", "NaNs", "task")]
    for task, (name, dtype, shape, low, high, nans) in saved.arrays:
        limits = ("-" if each is None else f"{each:.5g}" for each in (low, high))
        count = Styled(f"{nans:,}", "warning") if nans else "0"
        what = f"{task.operation}{wording.layers(task.layers)}" if task else ""
        rows.append([name, dtype, "x".join(map(str, shape)), *limits, count, what])
    if saved.arrays:
        yield from table([row if has_tasks else row[:-1] for row in rows], right=(3, 4, 5))
    for task, operand in saved.operands:
        yield from paragraph(f"Task {task.index} takes its weights from {operand}, at run time.")
    if saved.errors:
        return
    if not saved.arrays:
        yield "No task has weights in the file."
    if saved.output:
        yield f"Wrote {saved.output}: {wording.count(len(saved.arrays), 'array')}."


def saved_json(saved: Saved) -> dict[str, Any]:
    def number(value: float | None) -> float | str | None:
        return value if value is None or isfinite(value) else str(value)

    return {
        "path": saved.program.path,
        "output": str(saved.output) if saved.output and not saved.errors else None,
        "errors": saved.errors,
        "arrays": (
            {
                "name": name,
                "task": task and task.index,
                "type": dtype,
                "shape": shape,
                "min": number(low),
                "max": number(high),
                "nans": nans,
            }
            for task, (name, dtype, shape, low, high, nans) in saved.arrays
        ),
        "run_time_weights": [{"task": task.index, "from": name} for task, name in saved.operands],
    }
