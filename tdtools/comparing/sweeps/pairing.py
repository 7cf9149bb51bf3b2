"""Pairs the tasks of a sweep, whose sizes say nothing of which task is which."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tdtools.comparing.differences import Diff
from tdtools.program import Procedure, Program


def paired(programs: Sequence[Program], compare: Callable[..., Diff]) -> Diff:
    """By position, if every program runs the same operations in the same order.

    A diff pairs equal shapes first, and one file's D → 2·D may be another's 2·D → 4·D.
    """
    result = compare(*programs)
    all_paired = not any(None in entry.tasks for entry in result.tasks)
    if all_paired or len({tuple(t.operation for t in each.tasks) for each in programs}) > 1:
        return result
    pinned = compare(*map(_pinned, programs))
    return replace(pinned, programs=result.programs, container=result.container)


def _pinned(program: Program) -> Program:
    """Tasks pair only within procedures of one name, so each gets a procedure to itself."""
    alone = tuple(Procedure(str(task.index), (task,)) for task in program.tasks)
    return replace(program, procedures=alone)
