"""What the validity rules know of a task or program, and which tasks they can check in full.

The rules come from real tasks, and a rule stays silent where a task is unlike all of those.
"""

from collections import Counter, defaultdict

from tdtools.programs.flow.trace import Access
from tdtools.programs.operations.ports import dma_field
from tdtools.programs.program import Procedure, Program, Task, descriptor_of

_SUBJECTS = {"weights": "the lanes read", "table": "the look-up table reads", "dst": "dst writes"}


def port_phrase(access: Access) -> str:
    """Return the start of a sentence about a port, such as "src1 reads"."""
    return _SUBJECTS.get(access.port, f"{access.port} reads")


def state_tensors(program: Program) -> set[str]:
    """Return the names of the tensors that may be state, which is both read and written."""
    kinds = {(t.name.removesuffix("@output"), t.direction) for t in program.tensors}
    directions = Counter(name for name, _ in kinds)
    return {
        tensor.name
        for tensor in program.tensors
        if directions[tensor.name.removesuffix("@output")] > 1
        or tensor.direction not in ("input", "output")
    }


def uncertain_row_bytes(task: Task, access: Access) -> int:
    """Return how much shorter a row may be than its footprint says, if DRAM has 8-bit elements."""
    is_uncertain = any(e.field == dma_field(access.port, "mem_format") for e in task.op.unknown)
    return access.footprint.row_bytes // 2 if access.footprint and is_uncertain else 0


def has_ended(program: Program, procedure: Procedure) -> bool:
    """Return whether a procedure is there to its end. A bare stream may be only the start."""
    if program.errors or not procedure.tasks:
        return False
    return (
        program.container != "bare"
        or descriptor_of(procedure.tasks[-1]).get("header.next_pointer") == 0
    )


def has_independent_procedures(program: Program) -> bool:
    """Return whether each procedure is a function, and no stage that prepares data for another."""
    if len(program.procedures) == 1:
        return True
    task_sections = sum(section.holds_tasks for section in program.sections)
    return task_sections == 1 and bool(program.tasks and program.tasks[0].slots)


def partly_checked(program: Program) -> dict[str, list[int]]:
    """Return the tasks on which some validity rule has to stay silent, by the reason."""
    for_all = None
    if program.errors:
        for_all = "the file could not be read in full"
    elif not has_independent_procedures(program):
        for_all = "one procedure may prepare data for another"
    found = defaultdict(list)
    for task in program.tasks:
        if reason := for_all or _unchecked(task):
            found[reason].append(task.index)
    return dict(found)


def _unchecked(task: Task) -> str | None:
    if unknown := task.op.unknown:
        return unknown[0].reason
    if task.lanes and (kernel := task.op.kernel) and kernel.is_sparse:
        return "the size of sparse weights depends on their values"
    for access in (*task.sources, task.result):
        if access.place == "unknown" and not task.slots:
            return "the file has no table of slots, so the sizes of buffers are not known"
        if access.place == "unknown":
            return f"it is not known what {port_phrase(access)}"
        if access.producers is None:
            return f"it is not known which task wrote what {port_phrase(access)}"
    return None
