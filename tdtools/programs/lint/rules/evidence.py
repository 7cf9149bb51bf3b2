"""What the validity rules know of a task or program, and which tasks they can check in full.

The rules come from 143 real tasks. None of them pools, uses a palette or is a grouped convolution,
and a rule stays silent where such a task might differ.
"""

from collections import Counter
from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.flow.ports import (
    GEOMETRY_FIELDS,
    MEM_FORMAT_16_BITS,
    dma_field,
    has_known_geometry,
)
from tdtools.programs.flow.trace import Access
from tdtools.programs.program import Procedure, Program, Task, descriptor_of

# With any of these, a convolution might need fewer weights than a dense one, or none.
_SPECIAL_FIELDS = (
    "common.unicast_enable",
    "common.elem_mult_mode",
    "ne.kernel_mode",
    "ne.passthrough_enable",
    "ne.group_kernel_reuse",
    "kernel_dma.master_group_reuse",
)
_COMPRESSION_FIELDS = (
    "ne.palette_enable",
    "ne.sparse_enable",
    "ne.sparse_binary",
    "kernel_dma.palette_enable",
    "kernel_dma.master_sparse",
)
TRAIT_FIELDS = (
    *GEOMETRY_FIELDS,
    *_SPECIAL_FIELDS,
    *_COMPRESSION_FIELDS,
    "ne.nonlinear_mode",
    "ne.kernel_format",
)


class Traits(NamedTuple):
    """What the rules need to know of a task's operation."""

    is_dense_conv: bool
    uses_table: bool
    only_looks_up: bool
    packs_weights: bool
    slides_window: bool
    has_known_geometry: bool


@depends_on(TRAIT_FIELDS)
def traits_of(task: Descriptor) -> Traits:
    on_cores, is_known = not task.get("common.task_type"), has_known_geometry(task)
    mode = task.label("ne.op_mode")
    is_special = any(map(task.get, _SPECIAL_FIELDS))
    uses_table = on_cores and task.label("ne.nonlinear_mode") == "lut"
    has_plain_format = task.label("ne.kernel_format") in ("uint8", "int8", "fp16")
    is_elementwise = (task.label("common.task_type") or "").startswith("elementwise")
    return Traits(
        is_dense_conv=on_cores and is_known and mode == "conv" and not is_special,
        uses_table=uses_table,
        only_looks_up=uses_table and (mode == "bypass" or bool(task.get("ne.kernel_mode"))),
        packs_weights=not has_plain_format or any(map(task.get, _COMPRESSION_FIELDS)),
        slides_window=is_known and (on_cores or is_elementwise),
        has_known_geometry=is_known,
    )


def port_phrase(access: Access) -> str:
    """Return the start of a sentence about a port, such as "src1 reads"."""
    if access.port == "weights":
        return "the lanes read"
    return "dst writes" if access.port == "dst" else f"{access.port} reads"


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
    if (
        access.footprint is None
        or task.get(dma_field(access.port, "mem_format")) == MEM_FORMAT_16_BITS
    ):
        return 0
    return access.footprint.row_bytes // 2


def has_ended(program: Program, procedure: Procedure) -> bool:
    """Return whether a procedure is there to its end. A bare stream may be only the start."""
    if program.errors or not procedure.tasks:
        return False
    return program.container != "bare" or procedure.tasks[-1].get("header.next_pointer") == 0


def has_independent_procedures(program: Program) -> bool:
    """Return whether each procedure is a function, and no stage that prepares data for another."""
    if len(program.procedures) == 1:
        return True
    task_sections = sum(section.holds_tasks for section in program.sections)
    return task_sections == 1 and bool(program.tasks and program.tasks[0].slots)


def count_partly_checked(program: Program) -> int:
    """Return the number of tasks on which some validity rule has to stay silent."""
    if program.errors or not has_independent_procedures(program):
        return len(program.tasks)
    return sum(not _is_fully_checked(task) for task in program.tasks)


def _is_fully_checked(task: Task) -> bool:
    traits = traits_of(descriptor_of(task))
    has_known_lanes = not traits.packs_weights if traits.is_dense_conv else traits.only_looks_up
    if not traits.has_known_geometry or (task.lanes and not has_known_lanes):
        return False
    for access in (*task.sources, task.result):
        if access.place == "unknown" or access.producers is None:
            return False
        if access.size is None and access.route != "l2_chain":
            return False
    return True
