"""The totals of a program and of its procedures."""

from typing import NamedTuple

from tdtools.program import Program


class ProcedureTotals(NamedTuple):
    """`cycles` is the compiler's own time estimate, or 0 if it gave none."""

    name: str
    task_count: int
    cycles: int


class Totals(NamedTuple):
    """A program, with its cycles in all and per procedure."""

    program: Program
    cycles: int
    procedures: tuple[ProcedureTotals, ...]


def totals_of(program: Program) -> Totals:
    """Return the totals that `tdtools info` shows."""
    procedures = tuple(
        ProcedureTotals(
            procedure.name,
            len(procedure.tasks),
            sum(task.get("header.exe_cycles") or 0 for task in procedure.tasks),
        )
        for procedure in program.procedures
    )
    return Totals(program, sum(procedure.cycles for procedure in procedures), procedures)
