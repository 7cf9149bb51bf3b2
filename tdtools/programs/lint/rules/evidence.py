"""What the validity rules know of a task or program, and which tasks they can check in full.

The rules come from real tasks. None of those pools or uses a palette, and a rule stays silent where
such a task might differ.
"""

from collections import Counter, defaultdict

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.flow.ports import (
    FORMAT_FIELDS,
    GEOMETRY_FIELDS,
    MEM_FORMAT_16_BITS,
    dma_field,
    ports_of,
    unknown_geometry,
)
from tdtools.programs.flow.trace import Access
from tdtools.programs.lanes import (
    CONVOLUTION_FIELDS,
    KERNEL_FIELDS,
    TABLE_BASES,
    TABLE_FIELDS,
    convolves,
    kernel_of,
    lane_cores,
    looks_up,
    table_source,
)
from tdtools.programs.program import Procedure, Program, Task, descriptor_of

# What kind of work a task does, whatever its size.
KIND_FIELDS = (*GEOMETRY_FIELDS, *CONVOLUTION_FIELDS, *TABLE_FIELDS, "ne.passthrough_enable")
_SUBJECTS = {"weights": "the lanes read", "table": "the look-up table reads", "dst": "dst writes"}


def has_known_geometry(task: Task) -> bool:
    """Return whether a task is of a kind that the rules were checked on."""
    return not unknown_geometry(descriptor_of(task))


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
    if not access.footprint or task.label(FORMAT_FIELDS[access.port]) != "fp16":
        return 0
    is_certain = task.get(dma_field(access.port, "mem_format")) == MEM_FORMAT_16_BITS
    return 0 if is_certain else access.footprint.row_bytes // 2


def has_ended(program: Program, procedure: Procedure) -> bool:
    """Return whether a procedure is there to its end. A bare stream may be only the start."""
    if program.errors or not procedure.tasks:
        return False
    last = descriptor_of(procedure.tasks[-1])
    return program.container != "bare" or last.get("header.next_pointer") == 0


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
        if reason := for_all or _unknown_operation(descriptor_of(task)) or _unknown_access(task):
            found[reason].append(task.index)
    return dict(found)


def _unknown_operation(task: Descriptor) -> str | None:
    reason, has_kernel = _unknown_kind(task)
    return (has_kernel and _unknown_weights(task)) or reason


@depends_on([*KIND_FIELDS, *TABLE_BASES, "kernel_dma.coeff_enable"])
def _unknown_kind(task: Descriptor) -> tuple[str | None, bool]:
    """Return what is unknown whatever a task's size, and whether it has a kernel to look at."""
    if field := unknown_geometry(task):
        return f"{task.describe(field)}, as in no real task seen", False
    reason = None
    if looks_up(task) and task.get("kernel_dma.lut_enable") and not table_source(task):
        reason = "kernel_dma.lut_base names no slot, so the look-up table was not found"
    elif lane_cores(task) and not (convolves(task) or looks_up(task)):
        reason = "it has lanes, but neither convolves nor looks up"
    return reason, convolves(task)


@depends_on(KERNEL_FIELDS)
def _unknown_weights(task: Descriptor) -> str | None:
    kernel = kernel_of(task)
    if kernel and kernel.unknown:
        return f"the size of its weights is not known, as {task.describe(kernel.unknown)}"
    if kernel and kernel.is_sparse:
        return "the size of sparse weights depends on their values"
    return None


def _unknown_access(task: Task) -> str | None:
    for index, access in enumerate((*task.sources, task.result)):
        if access.size is None and access.route != "l2_chain":
            descriptor = descriptor_of(task)
            field = ports_of(descriptor)[-1 if access.port == "dst" else index].unknown or ""
            return f"the size of {access.port} is not known, as {descriptor.describe(field)}"
        if access.place == "unknown" and not task.slots:
            return "the file has no table of slots, so the sizes of buffers are not known"
        if access.place == "unknown":
            return f"it is not known what {port_phrase(access)}"
        if access.producers is None:
            return f"it is not known which task wrote what {port_phrase(access)}"
    return None
