"""Says which tasks are like those that the validity rules were checked on.

The rules come from 143 real tasks. None of them pools, uses a palette or is a grouped convolution,
and a rule stays silent where such a task might differ.
"""

from __future__ import annotations

from collections import Counter
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tdtools.programs.program import Procedure, Program, Task

if TYPE_CHECKING:
    from tdtools.programs.flow.trace import Access

# Values of common.task_type, ne.op_mode, ne.nonlinear_mode, ne.kernel_format and PORT_mem_format.
_POOL, _GAIN_OFFSET, _LAST_TASK_TYPE = 1, 4, 6
_CONV, _MULTIPLY, _BYPASS = 0, 2, 4
_LUT = 2
_FP16 = 2
_16_BITS = 2

_FIELDS = (
    "common.task_type",
    "common.num_groups",
    "common.unicast_enable",
    "common.elem_mult_mode",
    "ne.op_mode",
    "ne.kernel_mode",
    "ne.nonlinear_mode",
    "ne.max_pool_enable",
    "ne.kernel_format",
    "ne.passthrough_enable",
    "ne.group_kernel_reuse",
    "kernel_dma.master_group_reuse",
    "ne.palette_enable",
    "ne.sparse_enable",
    "ne.sparse_binary",
    "kernel_dma.palette_enable",
    "kernel_dma.master_sparse",
)


class Traits(NamedTuple):
    """What the rules need to know of a task's operation."""

    on_cores: bool
    is_dense_conv: bool
    uses_table: bool
    only_looks_up: bool
    packs_weights: bool
    slides_window: bool
    has_known_geometry: bool


def traits_of(task: Task) -> Traits:
    """Return a task's traits."""
    return _traits(*task.get_many(_FIELDS))


@lru_cache(1 << 10)
def _traits(*values: int | None) -> Traits:
    task_type, groups, unicast, elementwise, mode, unity, nonlinear, pools, *rest = values
    kernel_format, passes_through, reuses, reuses_lanes, *packings = rest
    # With any of these, a convolution might need fewer weights than a dense one, or none.
    is_special = any((unity, unicast, elementwise, passes_through, reuses, reuses_lanes))
    task_type = task_type or 0
    on_cores = task_type == 0
    if on_cores:
        known = (mode or 0) in (_CONV, _MULTIPLY, _BYPASS) and (groups or 1) == 1 and not pools
    else:
        known = task_type != _POOL and task_type <= _LAST_TASK_TYPE
    return Traits(
        on_cores,
        is_dense_conv=on_cores and known and mode == _CONV and not is_special,
        uses_table=on_cores and nonlinear == _LUT,
        only_looks_up=on_cores and nonlinear == _LUT and (mode == _BYPASS or bool(unity)),
        packs_weights=on_cores and (any(packings) or (kernel_format or 0) > _FP16),
        slides_window=known and task_type < _GAIN_OFFSET,
        has_known_geometry=known,
    )


def dma_field(port: str, name: str) -> str:
    """Return the full name of one of a port's DMA fields."""
    return f"tile_dma_{port[:3]}.{port}_{name}"


def l2_field(port: str, name: str) -> str:
    """Return the full name of one of a port's L2 fields."""
    return f"l2.{'result' if port == 'dst' else port}_{name}"


def port_phrase(access: Access) -> str:
    """Return the start of a sentence about a port, such as "src1 reads"."""
    return {"weights": "the lanes read", "dst": "dst writes"}.get(
        access.port, f"{access.port} reads"
    )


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


def doubtful_row_bytes(task: Task, access: Access) -> int:
    """Return how much shorter a row may be than its footprint says, if DRAM has 8-bit elements."""
    if access.footprint is None or task.get(dma_field(access.port, "mem_format")) == _16_BITS:
        return 0
    return access.footprint.row_bytes // 2


def has_ended(program: Program, procedure: Procedure) -> bool:
    """Return whether a procedure is there to its end. A bare stream may be only the start."""
    if program.errors or not procedure.tasks:
        return False
    return program.container != "bare" or procedure.tasks[-1].get("header.next_pointer") == 0


def procedures_stand_alone(program: Program) -> bool:
    """Return whether each procedure is a function, and no stage that prepares data for another."""
    if len(program.procedures) == 1:
        return True
    task_sections = sum(section.holds_tasks for section in program.sections)
    return task_sections == 1 and bool(program.tasks and program.tasks[0].slots)


def count_partly_checked(program: Program) -> int:
    """Return the number of tasks on which some validity rule has to stay silent."""
    if program.errors or not procedures_stand_alone(program):
        return len(program.tasks)
    return sum(not _is_fully_checked(task) for task in program.tasks)


def _is_fully_checked(task: Task) -> bool:
    traits = traits_of(task)
    has_known_lanes = not traits.packs_weights if traits.is_dense_conv else traits.only_looks_up
    if not traits.has_known_geometry or (task.lanes and not has_known_lanes):
        return False
    for access in (*task.sources, task.result):
        if access.place == "unknown" or access.producers is None:
            return False
        if access.size is None and access.route != "l2_chain":
            return False
    return True
