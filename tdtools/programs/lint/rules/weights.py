"""Rules about the weights that a task reads."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from math import prod

from tdtools import wording
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.evidence import traits_of
from tdtools.programs.operations import Lane
from tdtools.programs.program import Task

_FP16 = 2
_KERNEL = (
    "ne.kernel_format",
    "common.in_channels",
    "common.out_channels",
    "common.kernel_width",
    "common.kernel_height",
    # With any of the rest, the lanes may hold the kernel in another form, or only its first part.
    "common.upsample_x",
    "common.upsample_y",
    "common.winograd_1d",
    "kernel_dma.aligned_coeff_size",
    "kernel_dma.kernel_ocg_stride",
)
_CORES = (
    "common.task_type",
    "common.active_cores",
    "header.core_enable",
    "common.out_channels",
    "common.fill_lower_cores",
    "common.upsample_x",
    "common.upsample_y",
)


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


@rule("missing-weights", severity="error", default=False)
def missing_weights(task: Task) -> Iterator[Problem]:
    """A task's lanes hold less than its convolution or look-up table needs.

    What goes wrong: A core would wait for weights that never come. A patched lane size is reported
    to have wedged the Linux driver. The size is not judged for sparse weights, palettes, or
    grouped and depthwise convolutions.

    Evidence: Each of 38 real dense convolutions has an active lane, and each of 24 look-up
    activations has one or lut_enable. In the 33 that are not sparse, the lanes hold at least
    inputs × outputs × kernel area × bytes per weight. No active lane has a size of 0.

    Example: An fp16 layer of 512 → 512 channels needs 16 lanes of 0x8000 bytes, and one has 0x40.

    Fix: Enable a lane per core in kernel_dma.coeff_enable, and give coeff_size the bytes of that
    core's output channels, rounded up to 64.
    """
    if not task.lanes:
        traits = traits_of(task)
        if traits.is_dense_conv or (traits.uses_table and not task.get("kernel_dma.lut_enable")):
            need = (
                "a convolution needs weights"
                if traits.is_dense_conv
                else "the activation needs a look-up table"
            )
            yield Problem(f"{need}, but no lane is active. Set kernel_dma.coeff_enable.")
        return
    needed, (held, smallest) = _kernel_bytes(*task.get_many(_KERNEL)), _lane_bytes(task.lanes)
    size_field = f"kernel_dma.coeff_size[{smallest.core}]"
    if held < needed and (traits := traits_of(task)).is_dense_conv and not traits.packs_weights:
        layer = wording.channels(task.input_shape.channels, task.output_shape.channels)
        suspect = "kernel_dma.coeff_enable, coeff_size and the channel counts"
        if smallest.size * len(task.lanes) < held:
            suspect = f"{size_field}, which is the smallest at {smallest.size:#x}"
        yield Problem(
            f"{layer}: the weights take {needed:#x} bytes, but the lanes hold {held:#x}."
            f" Check {suspect}.",
            data={"needed_bytes": needed, "lane_bytes": held},
        )
    elif not smallest.size and not task.get("kernel_dma.aligned_coeff_size"):
        yield Problem(f"lane {smallest.core} is active, but {size_field} is 0. Give it a size.")


@lru_cache(1 << 12)
def _kernel_bytes(kernel_format: int | None, *values: int | None) -> int:
    """Return the least that a dense convolution's weights can take, or 0 if that is not known."""
    *sizes, upsample_x, upsample_y, winograd, aligned_size, step = (value or 0 for value in values)
    needed = prod(sizes) * (2 if kernel_format == _FP16 else 1)
    if max(upsample_x, upsample_y) > 1 or winograd or aligned_size or 0 < step < needed:
        return 0
    return needed


@lru_cache(1 << 12)
def _lane_bytes(lanes: tuple[Lane, ...]) -> tuple[int, Lane]:
    """Return the bytes of all the lanes, and the smallest lane."""
    return sum(lane.size for lane in lanes), min(lanes, key=lambda lane: lane.size)


@rule("overlapping-lanes", severity="warning", default=False)
def overlapping_lanes(task: Task) -> Iterator[Problem]:
    """Two lanes read some of the same bytes.

    What goes wrong: Two cores would compute with the same weights. Lanes may share a base where
    the task is no dense convolution, as those that load one look-up table are reported to.

    Evidence: No two lanes overlap in the 61 real tasks that have any.

    Example: kernel_dma.coeff_base[0] and coeff_base[1] are both 0.

    Fix: Start each lane's kernel_dma.coeff_base where the lane before it ends.
    """
    for first, second in _overlaps(task.lanes) if task.lanes else ():
        if first.base != second.base or traits_of(task).is_dense_conv:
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

    Evidence: In 139 real tasks, header.core_enable is active_cores + 1 in an ne task, and
    otherwise 0. In 60, the active lanes are those of cores 0 to n - 1, where n is the smaller of
    2^active_cores and the output channels. The lanes are judged only for dense convolutions.

    Example: common.active_cores is 4, which means 16 cores, but lane 7 is idle.

    Fix: Set active_cores to the base-2 logarithm of the cores in use, core_enable to one more,
    and enable a lane for each core that has an output channel.
    """
    task_type, log2_cores, enabled, channels, fills_lower, *upsampling = task.get_many(_CORES)
    if log2_cores is None:
        return
    expected = 0 if task_type else log2_cores + 1
    if enabled not in (None, expected) and traits_of(task).has_known_geometry:
        cause = f"common.active_cores is {log2_cores}" if expected else "this is no ne task"
        yield Problem(f"header.core_enable is {enabled}, but {cause}. Set it to {expected}.")
    lanes, count = task.lanes, min(1 << log2_cores, channels or 0)
    if not lanes or not count or len(lanes) == count == lanes[-1].core + 1:
        return
    shares_differently = fills_lower or any((factor or 1) > 1 for factor in upsampling)
    if traits_of(task).is_dense_conv and not shares_differently:
        cores = [lane.core for lane in lanes]
        yield Problem(
            f"the task uses {wording.count(count, 'core')} from core 0, but has lanes for"
            f" core{'s' * (len(cores) > 1)} {wording.ranges(cores)}."
            " Check kernel_dma.coeff_enable and common.active_cores.",
            data={"lanes": cores, "cores": count},
        )
