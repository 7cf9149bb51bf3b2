"""Rules about the order of tasks: where a program ends, and how one task leads to the next."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod

from tdtools.programs.flow.trace import Access
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.evidence import has_ended
from tdtools.programs.operations.ports import DMA_ROUTES
from tdtools.programs.program import Program, Task, descriptor_of

_WAIT = "tile_dma_src.src1_dependency_mode"


@rule("end-of-network", severity="error", scope="program", default=False)
def end_of_network(program: Program) -> Iterator[Problem]:
    """The flag that ends a program is missing from its last task, or set on an earlier one.

    What goes wrong: Without it, the engine is presumably never seen to finish. Set too early, it
    would leave the later tasks out. Only generations through h13 have the flag.

    Evidence: In every real program seen, the flag is set on the last task and on no other.

    Example: Tasks are added behind a compiled program, whose old last task keeps the flag.

    Fix: Set header.end_of_network to 1 on each procedure's last task, and to 0 on the others.
    """
    if "header.end_of_network" not in program.schema.values:
        return
    for procedure in program.procedures:
        for task in procedure.tasks:
            ends = task["header.end_of_network"]
            if ends and task["header.next_pointer"]:
                message = "ends the network, but more tasks follow. Set header.end_of_network to 0."
                yield Problem(message, task=task.index)
            elif not ends and task is procedure.tasks[-1] and has_ended(program, procedure):
                message = "the last task does not end the network. Set header.end_of_network to 1."
                yield Problem(message, task=task.index)


@rule("bad-dependency", severity="error", scope="program", default=False)
def bad_dependency(program: Program) -> Iterator[Problem]:
    """A task waits for a task that does not come before it.

    What goes wrong: It would wait for ever.

    Evidence: Each of the few real dependencies seen names an earlier task.

    Example: The task with id 2 has header.dependency_task_id 2.

    Fix: Name the header.task_id of the earlier task that writes what this one needs.
    """
    for procedure in program.procedures:
        dependencies = [task.get("header.dependency_task_id") for task in procedure.tasks]
        if all(awaited is None for awaited in dependencies):
            continue
        earlier = set()
        for task, awaited in zip(procedure.tasks, dependencies, strict=True):
            if awaited is not None and awaited not in earlier:
                yield Problem(
                    f"waits for task id {awaited}, which no earlier task has."
                    " Correct header.dependency_task_id.",
                    data={"dependency_task_id": awaited},
                    task=task.index,
                )
            earlier.add(task.get("header.task_id"))


@rule("broken-chain", severity="error", scope="program", default=False)
def broken_chain(program: Program) -> Iterator[Problem]:
    """Two tasks disagree about a result that one hands straight to the next.

    What goes wrong: A chained result is not stored. If only one of the two tasks expects the
    chain, or they differ in its place or shape, the data is lost or a task waits for it in vain.

    Evidence: In every real pair seen, l2.result_type is l2_chain exactly when the next task's
    l2.src1_type is, and their bases and shapes agree.

    Example: A task is inserted between the two tasks of a chain.

    Fix: Give both tasks the type l2_chain, with one base and one shape, or pass the data through
    L2 or scratch memory.
    """
    for procedure in program.procedures:
        for before, after in pairwise([None, *procedure.tasks, None]):
            given = before.result if before and before.result.route == "l2_chain" else None
            taken = after and _chained_source(after)
            if before and after and given and taken:
                if mismatch := _mismatch(before, given, after, taken):
                    yield Problem(mismatch, task=after.index)
            elif after and taken:
                yield Problem(
                    f"{taken.port} is chained, but the task before does not chain its result."
                    f" Correct l2.{taken.port}_type, or that task's l2.result_type.",
                    task=after.index,
                )
            elif before and given and (after or has_ended(program, procedure)):
                yield Problem(
                    "its result is chained, but no next task takes it."
                    " Correct l2.result_type, or the next task's l2.src1_type.",
                    task=before.index,
                )


def _chained_source(task: Task) -> Access | None:
    for source in task.sources:
        if source.route == "l2_chain":
            return source
    return None


def _mismatch(before: Task, given: Access, after: Task, taken: Access) -> str | None:
    if given.offset == taken.offset and before.output_shape == after.input_shape:
        return None
    if before.op.is_opaque or after.op.is_opaque:
        return None
    if given.offset != taken.offset:
        return (
            f"{taken.port} is chained at {taken.offset:#x}, but the task before puts its result at"
            f" {given.offset:#x}. Make l2.{taken.port}_base equal to that task's l2.result_base."
        )
    # The same elements may be seen in another shape.
    source = next(each for each in after.op.sources if each.port == taken.port)
    gives, takes = before.output_shape, after.input_shape
    counts = [prod(size or 0 for size in e.shape) * e.groups for e in (before.op.result, source)]
    if all(counts) and counts[0] != counts[1]:
        return (
            f"{taken.port} is chained as {takes}, but the task before gives {gives}."
            " Make the two shapes agree."
        )
    return None


@rule("missing-wait", severity="error", scope="program", default=False)
def missing_wait(program: Program) -> Iterator[Problem]:
    """A task reads by DMA what the task just before it wrote, and does not wait for that.

    What goes wrong: The engine starts a task's transfers while the task before still runs, so it
    would compute with whatever the memory held earlier.

    On an engine: aurora-silicon/mil-hwx-compiler reports that such a task computed on zeros on an
    M2.

    Evidence: Every real task seen whose src1 reads such data has a src1_dependency_mode other
    than 0. A task need not wait for its src2.

    Example: A layer writes scratch memory, and the next one reads it with a mode of 0.

    Fix: Set tile_dma_src.src1_dependency_mode to 1.
    """
    for task in program.tasks if _WAIT in program.schema.values else ():
        source = task.sources[0]
        is_fresh = source.known_producers[-1:] == (task.index - 1,)
        if is_fresh and source.route in DMA_ROUTES and not descriptor_of(task).get(_WAIT):
            message = f"src1 reads what the task before wrote, but does not wait. Set {_WAIT} to 1."
            yield Problem(message, data={"field": _WAIT}, task=task.index)
