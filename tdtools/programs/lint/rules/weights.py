"""Rules about the weights that a task reads."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from math import prod
from operator import attrgetter

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.operations.lanes import (
    BIAS_BYTES,
    CORE_FIELDS,
    Kernel,
    Lane,
    core_counts,
    lane_span,
    whole_lines,
)
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import ELEMENT_BYTES
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.program import Program, Task, descriptor_of

# Real lanes have padding, masks and scales that the layout does not count, but never this much.
_EXCESS_FACTOR, _EXCESS_BYTES = 4, 1024
_PER_CHANNEL = ("ne.bias_enable", "ne.post_scale_enable", "ne.matrix_bias_enable")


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
    weights = task.op.weights
    if not weights or not weights.buffer or weights.buffer.place != "weights" or not task.slots:
        return
    section, offset, lanes = (
        weights.buffer.section,
        weights.section_offset,
        weights.extents,
    )
    excess = offset + lane_span(lanes)[1] - section.size
    if excess > 0:
        cores = [lane.core for lane in lanes if offset + lane.base + lane.size > section.size]
        layer = wording.channels(task.input_shape.channels, task.output_shape.channels)
        yield Problem(
            f"{layer}: {wording.count(len(cores), 'lane')} would read past the end of"
            f" {section} ({section.size:#x} bytes), by up to {excess:#x} bytes. The file was"
            " damaged or edited, or tdtools misreads it: compile it again.",
            data={"lanes": cores, "section": str(section), "excess_bytes": excess},
        )


@rule("kernel-dma-empty-lane", severity="error")
def kernel_dma_empty_lane(task: Task) -> Iterator[Problem]:
    """A lane is active, but has a size of 0.

    What goes wrong: The core would wait for weights that never come, and the rules about the notch
    cannot tell how much the task streams. It is a warning if kernel_dma.aligned_coeff_size is set,
    since that may stand in for the size.

    Evidence: No active lane of a real task seen has a size of 0.

    Example: kernel_dma.coeff_enable[3] is 1, and coeff_size[3] is 0.

    Fix: Compile the model again. If you edited the file, give coeff_size the bytes of that core's
    output channels, rounded up to 64.
    """
    if task.lanes and not _lane_bytes(task.lanes)[1].size:
        cores = [lane.core for lane in task.lanes if not lane.size]
        lanes = f"lanes {wording.ranges(cores)} are" if cores[1:] else f"lane {cores[0]} is"
        yield Problem(
            f"{lanes} active, but kernel_dma.coeff_size is 0 there. Give each lane a size.",
            "warning" if descriptor_of(task).get("kernel_dma.aligned_coeff_size") else None,
            {"lanes": cores},
        )


@rule("unwritten-lane-size", severity="error", scope="program", default=False)
def unwritten_lane_size(program: Program) -> Iterator[Problem]:
    """An active lane does not write its size, in a task that is not the first.

    What goes wrong: The lane would keep the size that it had in an earlier task.

    On an engine: aurora-silicon/mil-hwx-compiler reports that such a lane took the size of the task
    before on an M2, and not the default.

    Evidence: Real tasks leave out a size that equals the default only at the start of a program.

    Example: The second task enables lane 0 for 64 bytes, and has no kernel_dma.coeff_size[0].

    Fix: Write the size, even if it is 0x40.
    """
    for procedure in program.procedures:
        for task in procedure.tasks[1:]:
            if task.lanes and (cores := _unsized_cores(descriptor_of(task).layout, task.lanes)):
                yield Problem(
                    f"kernel_dma.coeff_size is not written for {_cores_text(cores)}, which would"
                    " keep an earlier task's size. Write it.",
                    data={"lanes": cores},
                    task=task.index,
                )


@lru_cache(1 << 12)
def _unsized_cores(layout: Layout, lanes: tuple[Lane, ...]) -> list[int]:
    sizes = {core: layout.schema.values[f"kernel_dma.coeff_size[{core}]"] for core, _, _ in lanes}
    return [core for core, size in sizes.items() if size.word not in layout.positions]


@rule("missing-weights", severity="error", default=False)
def missing_weights(task: Task) -> Iterator[Problem]:
    """A task's lanes hold less than its convolution or look-up table needs.

    What goes wrong: A core would wait for weights that never come. The size is not judged for
    sparse weights.

    On an engine: allbilly/ane reports that an M1 hung on a convolution, and on a look-up
    activation, that had no lane.

    Evidence: Every real convolution seen has an active lane, and every look-up activation has one
    or lut_enable. Unless the weights are sparse, the lanes hold at least groups × outputs × inputs
    × kernel area × bytes per weight, besides the biases and a table of 128 bytes in each.

    Example: An fp16 layer of 512 → 512 channels needs 16 lanes of 0x8000 bytes, and one has 0x40.

    Fix: Enable a lane per core in kernel_dma.coeff_enable, and give coeff_size the bytes of that
    core's output channels, rounded up to 64.
    """
    if not task.lanes:
        if reason := _why_lanes(task.op):
            yield Problem(f"{reason}, but no lane is active. Set kernel_dma.coeff_enable.")
        return
    least = _least_bytes(task.op)
    held, smallest, _ = _lane_bytes(task.lanes)
    if held < least:
        suspect = "kernel_dma.coeff_enable, coeff_size and the channel counts"
        if smallest.size * len(task.lanes) < held:
            core, _, size = smallest
            suspect = f"kernel_dma.coeff_size[{core}], which is the smallest at {size:#x}"
        layer = wording.channels(task.input_shape.channels, task.output_shape.channels)
        yield Problem(
            f"{layer}: the weights take {least:#x} bytes, but the lanes hold {held:#x}."
            f" Check {suspect}.",
            data={"needed_bytes": least, "lane_bytes": held},
        )


@rule("excess-weights", severity="warning", default=False)
def excess_weights(task: Task) -> Iterator[Problem]:
    """A lane holds many times what its core can use.

    What goes wrong: The transfer would wait for a core that has stopped taking weights. A lane is
    reported if it has over four times the bytes of its table, biases and weights in fp16, plus
    1 KiB, be the task a convolution or not.

    On an engine: joshuaswarren reports once that such a lane wedged an M1 Max.

    Evidence: No lane of a real task seen comes near that.

    Example: An fp16 layer of 64 → 64 channels needs lanes of 0x200 bytes, and one has 0x100000.

    Fix: Give kernel_dma.coeff_size the bytes of that core's output channels, rounded up to 64.
    """
    if task.lanes and (most := _most_bytes(task)):
        _, _, (core, _, size) = _lane_bytes(task.lanes)
        if size > _EXCESS_FACTOR * most + _EXCESS_BYTES:
            yield Problem(
                f"kernel_dma.coeff_size[{core}] is {size:#x}, but a core uses at most {most:#x}"
                " bytes. Check it, and the channel counts.",
                data={"lanes": [core], "needed_bytes": most, "lane_bytes": size},
            )


def _why_lanes(op: Operation) -> str | None:
    """Return why a task needs lanes, if it is known to."""
    if op.kernel:
        return "a convolution needs weights"
    has_table = op.lookup and op.lookup.is_in_lane and not op.is_opaque
    return "the activation needs a look-up table" if has_table else None


def _least_bytes(op: Operation) -> int:
    """Return what all of a task's lanes must hold, or 0 if that is not known."""
    if kernel := op.kernel:
        return 0 if kernel.unknown or kernel.is_sparse else _kernel_bytes(kernel)
    return len(op.lanes) * TABLE_BYTES if _why_lanes(op) else 0


@lru_cache(1 << 12)
def _kernel_bytes(kernel: Kernel) -> int:
    return sum(map(kernel.lane_bytes, kernel.shares))


def _most_bytes(task: Task) -> int:
    """Return what a lane can use, with whole tiles in fp16, or 0 if that is not known."""
    op, kernel = task.op, task.op.kernel
    if op.is_opaque or (kernel and kernel.unknown):
        return 0
    if kernel:
        step = min(len(op.lanes), kernel.core_groups) * kernel.tile_size
        columns = kernel.columns(-(-kernel.outputs // step) * kernel.tile_size)
        size = columns * (BIAS_BYTES + kernel.taps * ELEMENT_BYTES["fp16"])
        return kernel.header_bytes + kernel.groups * whole_lines(size)
    channels = -(-(task.output_shape.channels or 0) // len(op.lanes))
    size = channels * BIAS_BYTES * sum(bool(descriptor_of(task).get(name)) for name in _PER_CHANNEL)
    return TABLE_BYTES + op.result.groups * whole_lines(size)


@lru_cache(1 << 12)
def _lane_bytes(lanes: tuple[Lane, ...]) -> tuple[int, Lane, Lane]:
    """Return the bytes of all the lanes, the smallest lane and the largest."""
    size = attrgetter("size")
    return sum(map(size, lanes)), min(lanes, key=size), max(lanes, key=size)


@rule("overlapping-lanes", severity="warning", default=False)
def overlapping_lanes(task: Task) -> Iterator[Problem]:
    """Two lanes read some of the same bytes.

    What goes wrong: Two cores would compute with the same weights. Lanes may share a base if they
    hold only a look-up table, or a depthwise kernel, which may be the same for every channel.

    Evidence: No two lanes of a real convolution seen overlap, except in upsampling.

    Example: kernel_dma.coeff_base[0] and coeff_base[1] are both 0.

    Fix: Start each lane's kernel_dma.coeff_base where the lane before it ends.
    """
    for first, second in _overlaps(task.lanes) if task.lanes else ():
        kernel, conv = task.op.kernel, task.op.conv
        may_share = (
            not kernel or kernel.unknown or kernel.phases > 1 or (conv and conv.is_depthwise)
        )
        if first.base != second.base or not may_share:
            yield Problem(
                f"lane {second.core} starts at {second.base:#x}, but lane {first.core} reads"
                f" from {first.base:#x} to {first.base + first.size:#x}. Check"
                " kernel_dma.coeff_base and coeff_size.",
                data={"lanes": [first.core, second.core]},
            )
            return


@lru_cache(1 << 12)
def _overlaps(lanes: tuple[Lane, ...]) -> list[tuple[Lane, Lane]]:
    in_order = sorted((lane for lane in lanes if lane.size), key=lambda lane: lane.base)
    return [(a, b) for a, b in pairwise(in_order) if b.base < a.base + a.size]


@rule("core-mismatch", severity="warning", default=False)
def core_mismatch(task: Task) -> Iterator[Problem]:
    """The header, common.active_cores and the lanes disagree about which cores work.

    What goes wrong: A core that works may be switched off or get no weights.

    On an engine: allbilly/ane reports that an M1 hung when an ne task was made an elementwise one
    and kept its core_enable.

    Evidence: A real ne task has 2^active_cores groups of 2^(fat_tile_enable + work_unit_stack)
    cores, and header.core_enable is one more than the base-2 logarithm of them all. In any other
    task it is 0. A convolution has a lane for the first core of each group that has an output, and
    on h16 also for the others.

    Example: common.active_cores is 4, which means 16 cores, but lane 7 is idle.

    Fix: Set active_cores to the base-2 logarithm of the cores in use, core_enable to one more,
    and enable a lane for each core that has an output channel.
    """
    if not task.op.is_opaque:
        yield from _wrong_core_enable(descriptor_of(task))
        if task.lanes and (kernel := task.op.kernel):
            yield from _wrong_lanes(kernel, task.lanes)


@depends_on([*CORE_FIELDS, "header.core_enable", "common.task_type"])
def _wrong_core_enable(task: Descriptor) -> list[Problem]:
    enabled, count = task.get("header.core_enable"), prod(core_counts(task))
    expected = 0 if task.get("common.task_type") else count.bit_length()
    if enabled in (None, expected) or task.get("common.active_cores") is None:
        return []
    cause = f"the task uses {wording.count(count, 'core')}" if expected else "this is no ne task"
    return [Problem(f"header.core_enable is {enabled}, but {cause}. Set it to {expected}.")]


@lru_cache(1 << 12)
def _wrong_lanes(kernel: Kernel, lanes: tuple[Lane, ...]) -> list[Problem]:
    cores = [lane.core for lane in lanes]
    # Cores might share out groups that have too few channels for them all.
    may_spread = kernel.groups > 1 and kernel.outputs < kernel.core_groups
    if kernel.unknown or kernel.keeps_tile_size or may_spread or cores == kernel.cores:
        return []
    message = (
        f"the task needs lanes for {_cores_text(kernel.cores)}, but has them for"
        f" {_cores_text(cores)}. Check kernel_dma.coeff_enable and common.active_cores."
    )
    return [Problem(message, data={"lanes": cores, "cores": len(kernel.cores)})]


def _cores_text(cores: list[int]) -> str:
    return f"core{'s' if cores[1:] else ''} {wording.ranges(cores)}"
