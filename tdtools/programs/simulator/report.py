"""The text and JSON views of `run` and `weights`."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.programs.simulator.compare import Comparison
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
    if saved.comparison:
        yield from _comparison_text(saved.comparison)


def _comparison_text(comparison: Comparison) -> Iterator[Line]:
    within = f"{comparison.path}, within rtol {comparison.rtol:g} and atol {comparison.atol:g}"
    if first := comparison.first:
        name, task, differing, size, place, value, expected = first
        what = f"Task {task.index} ({task.operation}{wording.layers(task.layers)})"
        yield [Styled(f"{what} is the first that does not agree", "error"), f" with {within}."]
        yield f"  It wrote {wording.count(size, 'value')} of {name}, and got {differing:,} wrong."
        yield f"  The worst is at {list(place)}: {value:.6g}, where {expected:.6g} is expected."
    else:
        yield from paragraph(
            f"No difference in {wording.first_few(comparison.compared)} from {within}."
        )
    if comparison.lacking:
        yield f"Not compared, since the file lacks them: {wording.first_few(comparison.lacking)}."


def saved_json(saved: Saved) -> dict[str, Any]:
    def number(value: float | None) -> float | str | None:
        return value if value is None or isfinite(value) else str(value)

    comparison = saved.comparison and {
        "compared": saved.comparison.compared,
        "not_compared": saved.comparison.lacking,
        "first_difference": (first := saved.comparison.first)
        and {
            "task": first.task.index,
            "array": first.name,
            "differing": first.differing,
            "size": first.size,
            "place": first.place,
            "value": number(first.value),
            "expected": number(first.expected),
        },
    }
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
        "warnings": saved.warnings,
        "comparison": comparison,
    }
