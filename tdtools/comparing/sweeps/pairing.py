"""Pairs the tasks of a sweep, whose sizes say nothing of which task is which."""

from collections.abc import Sequence

from tdtools.comparing.alignment import Key, Row, align
from tdtools.comparing.splits import Split
from tdtools.program import Program


def align_sweep(programs: Sequence[Program], identity: Key) -> tuple[list[Row], list[Split]]:
    """By position, if every program runs the same operations in the same order.

    A diff pairs equal shapes first, and one file's D → 2·D may be another's 2·D → 4·D.
    """
    rows, splits = align(programs, identity)
    all_paired = not any(None in row for row in rows)
    if all_paired or len({tuple(t.operation for t in each.tasks) for each in programs}) > 1:
        return rows, splits
    return list(zip(*(program.tasks for program in programs), strict=True)), []
