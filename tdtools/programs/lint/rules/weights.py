"""Rules about the weights that a task reads."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from math import prod
from operator import attrgetter
from typing import NamedTuple

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.flow.ports import GEOMETRY_FIELDS, unknown_geometry
from tdtools.programs.lanes import (
    BIAS_BYTES,
    ELEMENT_BYTES,
    KERNEL_FIELDS,
    LANE_LINE_BYTES,
    TABLE_BYTES,
    Kernel,
    Lane,
    convolves,
    kernel_of,
    lane_cores,
    lane_extents,
    lane_span,
    looks_up,
)
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.evidence import KIND_FIELDS
from tdtools.programs.program import Task, descriptor_of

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
    lanes = task.lanes
    if not lanes or (location := task.weight_location) is None:
        return
    section, offset = location
    lanes = lane_extents(descriptor_of(task), lanes)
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


@rule("missing-weights", severity="error", default=False)
def missing_weights(task: Task) -> Iterator[Problem]:
    """A task's lanes hold less than its convolution or look-up table needs.

    What goes wrong: A core would wait for weights that never come. The size is not judged for
    sparse weights or palettes.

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
        if reason := _why_lanes(descriptor_of(task)):
            yield Problem(f"{reason}, but no lane is active. Set kernel_dma.coeff_enable.")
        return
    need = _need(descriptor_of(task))
    held, smallest, _ = _lane_bytes(task.lanes)
    if held < need.least:
        suspect = "kernel_dma.coeff_enable, coeff_size and the channel counts"
        if smallest.size * len(task.lanes) < held:
            core, _, size = smallest
            suspect = f"kernel_dma.coeff_size[{core}], which is the smallest at {size:#x}"
        layer = wording.channels(task.input_shape.channels, task.output_shape.channels)
        yield Problem(
            f"{layer}: the weights take {need.least:#x} bytes, but the lanes hold {held:#x}."
            f" Check {suspect}.",
            data={"needed_bytes": need.least, "lane_bytes": held},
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
    if task.lanes and (most := _need(descriptor_of(task)).most_per_lane):
        _, _, (core, _, size) = _lane_bytes(task.lanes)
        if size > _EXCESS_FACTOR * most + _EXCESS_BYTES:
            yield Problem(
                f"kernel_dma.coeff_size[{core}] is {size:#x}, but a core uses at most {most:#x}"
                " bytes. Check it, and the channel counts.",
                data={"lanes": [core], "needed_bytes": most, "lane_bytes": size},
            )


@depends_on(KIND_FIELDS)
def _why_lanes(task: Descriptor) -> str | None:
    """Return why a task needs lanes, if it is known to."""
    if unknown_geometry(task) or task.get("ne.passthrough_enable"):
        return None
    if convolves(task):
        return "a convolution needs weights"
    has_table = looks_up(task) and not task.get("kernel_dma.lut_enable")
    return "the activation needs a look-up table" if has_table else None


class _Need(NamedTuple):
    """Bounds on the bytes of a task's lanes, which are 0 where none is known."""

    least: int = 0
    most_per_lane: int = 0


@depends_on([*KIND_FIELDS, *KERNEL_FIELDS, *_PER_CHANNEL, "kernel_dma.coeff_enable"])
def _need(task: Descriptor) -> _Need:
    """Return the bounds for a task that has lanes."""
    kernel, lanes = kernel_of(task), len(lane_cores(task))
    if unknown_geometry(task) or task.get("ne.passthrough_enable") or (kernel and kernel.unknown):
        return _Need()
    if not kernel:
        least = lanes * TABLE_BYTES if _why_lanes(task) else 0
        return _Need(least, _most_without_kernel(task, lanes))
    table = kernel.has_table * TABLE_BYTES
    channels = kernel.groups * kernel.outputs
    if kernel.ocg_stride:
        channels = sum(len(next(kernel.tiles(core), ())) for core in range(kernel.cores))
    least = 0 if kernel.is_sparse else lanes * table + channels * kernel.output_bytes
    return _Need(least, table + _most_bytes(kernel, min(lanes, kernel.cores)))


def _most_without_kernel(task: Descriptor, lanes: int) -> int:
    """Return a lane's bytes with a table, biases and scales, or 0 if it may hold weights too."""
    on_cores = not task.get("common.task_type")
    if on_cores and not task.get("ne.kernel_mode") and task.label("ne.op_mode") != "bypass":
        return 0
    channels = -(-(task.get("common.out_channels") or 0) // (lanes or 1))
    size = channels * BIAS_BYTES * sum(bool(task.get(name)) for name in _PER_CHANNEL)
    return TABLE_BYTES + (task.get("common.num_groups") or 1) * (size + -size % LANE_LINE_BYTES)


def _most_bytes(kernel: Kernel, lanes: int) -> int:
    """Return a lane's bytes with whole tiles in fp16, and the kernel padded to its stride."""
    sides = zip((kernel.height, kernel.width), kernel.stride, strict=True)
    weights = kernel.inputs * prod(side + -side % stride for side, stride in sides)
    channels = -(-kernel.outputs // (lanes * kernel.tile_size)) * kernel.tile_size
    size = channels * (BIAS_BYTES + weights * ELEMENT_BYTES["fp16"])
    return kernel.groups * (size + -size % LANE_LINE_BYTES)


@lru_cache(1 << 12)
def _lane_bytes(lanes: tuple[Lane, ...]) -> tuple[int, Lane, Lane]:
    """Return the bytes of all the lanes, the smallest lane and the largest."""
    size = attrgetter("size")
    return sum(map(size, lanes)), min(lanes, key=size), max(lanes, key=size)


@rule("overlapping-lanes", severity="warning", default=False)
def overlapping_lanes(task: Task) -> Iterator[Problem]:
    """Two lanes read some of the same bytes.

    What goes wrong: Two cores would compute with the same weights. Lanes may share a base where
    the task is no convolution, as those that load one look-up table do.

    Evidence: No two lanes of a real convolution seen overlap.

    Example: kernel_dma.coeff_base[0] and coeff_base[1] are both 0.

    Fix: Start each lane's kernel_dma.coeff_base where the lane before it ends.
    """
    for first, second in _overlaps(task.lanes) if task.lanes else ():
        kernel = kernel_of(descriptor_of(task))
        if first.base != second.base or (kernel and not kernel.unknown):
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

    Evidence: In every real task seen, header.core_enable is active_cores + 1 in an ne task, and
    otherwise 0. A convolution's active lanes are those of cores 0 to n - 1, where n is the smaller
    of 2^active_cores and the output channels.

    Example: common.active_cores is 4, which means 16 cores, but lane 7 is idle.

    Fix: Set active_cores to the base-2 logarithm of the cores in use, core_enable to one more,
    and enable a lane for each core that has an output channel.
    """
    yield from _header_problems(descriptor_of(task))
    if task.lanes:
        yield from _lane_problems(descriptor_of(task))


@depends_on([*GEOMETRY_FIELDS, "common.active_cores", "header.core_enable"])
def _header_problems(task: Descriptor) -> list[Problem]:
    log2_cores, enabled = task.get("common.active_cores"), task.get("header.core_enable")
    if log2_cores is None or unknown_geometry(task):
        return []
    expected = 0 if task.get("common.task_type") else log2_cores + 1
    if enabled in (None, expected):
        return []
    cause = f"common.active_cores is {log2_cores}" if expected else "this is no ne task"
    return [Problem(f"header.core_enable is {enabled}, but {cause}. Set it to {expected}.")]


@depends_on([*KERNEL_FIELDS, "kernel_dma.coeff_enable"])
def _lane_problems(task: Descriptor) -> list[Problem]:
    kernel, cores = kernel_of(task), lane_cores(task)
    if (
        not kernel
        or kernel.unknown
        or kernel.keeps_tile_size
        or task.get("common.active_cores") is None
    ):
        return []
    count = min(kernel.cores, kernel.outputs)
    # Cores might share out groups that have too few channels for them all.
    if cores == tuple(range(count)) or (kernel.groups > 1 and count < kernel.cores):
        return []
    message = (
        f"the task uses {wording.count(count, 'core')} from core 0, but has lanes for"
        f" core{'s' * (len(cores) > 1)} {wording.ranges(cores)}."
        " Check kernel_dma.coeff_enable and common.active_cores."
    )
    return [Problem(message, data={"lanes": list(cores), "cores": count})]
