"""Rules about the weights that a task reads."""

from collections.abc import Iterator
from functools import lru_cache

from tdtools import wording
from tdtools.linting.rules import Problem, rule
from tdtools.program.lanes import Lane
from tdtools.program.tasks import Task


@rule("kernel-dma-out-of-bounds", severity="error")
def kernel_dma_out_of_bounds(task: Task) -> Iterator[Problem]:
    """A lane reaches outside the weight section that its base slot points into.

    What goes wrong: The core would read something other than its weights. The rule is silent where
    the slot is a run-time tensor, scratch memory or unknown, and so for bare streams.

    Evidence: No real file seen does this. What the engine would do is not known.

    Example: Lane 15 starts at 0x3c00 and is 0x400 bytes long, in a section of 0x3f00 bytes.

    Fix: Compile the model again. If you edited the file, check kernel_dma.kernel_base, coeff_base
    and coeff_size. If Apple's compiler wrote it, tdtools misreads it: please report that, with the
    output of `tdtools strip`.
    """
    lanes = task.lanes
    if not lanes or (location := task.weight_location) is None:
        return
    section, offset = location
    excess = offset + _reach(lanes) - section.size
    if excess > 0:
        cores = [lane.core for lane in lanes if offset + lane.base + lane.size > section.size]
        layer = wording.channels(task.input_shape.channels, task.output_shape.channels)
        yield Problem(
            f"{layer}: {wording.count(len(cores), 'lane')} would read past the end of"
            f" {section} ({section.size:#x} bytes), by up to {excess:#x} bytes. The file was"
            " damaged or edited, or tdtools misreads it: compile it again.",
            data={"lanes": cores, "section": str(section), "excess_bytes": excess},
        )


@lru_cache(1 << 12)
def _reach(lanes: tuple[Lane, ...]) -> int:
    return max(lane.base + lane.size for lane in lanes)
