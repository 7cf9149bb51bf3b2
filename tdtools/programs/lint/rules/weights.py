"""Rules about the weights that a task reads."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from math import prod

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.lint.rules.evidence import TRAIT_FIELDS, traits_of
from tdtools.programs.operations import UPSAMPLE_FIELDS, Lane, lane_cores, lane_span, upsamples
from tdtools.programs.program import Task, descriptor_of

_KERNEL_SIZES = (
    "common.in_channels",
    "common.out_channels",
    "common.kernel_width",
    "common.kernel_height",
)
# With any of these, the lanes may hold the kernel in another form, or only its first part.
_KERNEL_FORMS = (
    *UPSAMPLE_FIELDS,
    "common.winograd_1d",
    "kernel_dma.aligned_coeff_size",
    "kernel_dma.kernel_ocg_stride",
)
_CORE_FIELDS = (
    "common.active_cores",
    "common.fill_lower_cores",
    "common.out_channels",
    "header.core_enable",
    "kernel_dma.coeff_enable",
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
        traits = traits_of(descriptor_of(task))
        advice = "but no lane is active. Set kernel_dma.coeff_enable."
        if traits.is_dense_conv:
            yield Problem(f"a convolution needs weights, {advice}")
        elif traits.uses_table and not task.get("kernel_dma.lut_enable"):
            yield Problem(f"the activation needs a look-up table, {advice}")
        return
    needed = _kernel_bytes(descriptor_of(task))
    held, smallest = _lane_bytes(task.lanes)
    size_field = f"kernel_dma.coeff_size[{smallest.core}]"
    if (
        held < needed
        and (traits := traits_of(descriptor_of(task))).is_dense_conv
        and not traits.packs_weights
    ):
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


@depends_on([*_KERNEL_SIZES, *_KERNEL_FORMS, "ne.kernel_format"])
def _kernel_bytes(task: Descriptor) -> int:
    """Return the least that a dense convolution's weights can take, or 0 if that is not known."""
    if (
        upsamples(task)
        or task.get("common.winograd_1d")
        or task.get("kernel_dma.aligned_coeff_size")
    ):
        return 0
    weights = prod(task.get(name) or 0 for name in _KERNEL_SIZES)
    needed = weights * (2 if task.label("ne.kernel_format") == "fp16" else 1)
    return 0 if 0 < (task.get("kernel_dma.kernel_ocg_stride") or 0) < needed else needed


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
        if first.base != second.base or traits_of(descriptor_of(task)).is_dense_conv:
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
    yield from _core_problems(descriptor_of(task))


@depends_on([*_CORE_FIELDS, *UPSAMPLE_FIELDS, *TRAIT_FIELDS])
def _core_problems(task: Descriptor) -> list[Problem]:
    log2_cores, enabled = task.get("common.active_cores"), task.get("header.core_enable")
    if log2_cores is None:
        return []
    problems = []
    expected = 0 if task.get("common.task_type") else log2_cores + 1
    if enabled not in (None, expected) and traits_of(task).has_known_geometry:
        cause = f"common.active_cores is {log2_cores}" if expected else "this is no ne task"
        message = f"header.core_enable is {enabled}, but {cause}. Set it to {expected}."
        problems.append(Problem(message))
    cores, count = lane_cores(task), min(1 << log2_cores, task.get("common.out_channels") or 0)
    if not cores or not count or cores == tuple(range(count)):
        return problems
    shares_differently = task.get("common.fill_lower_cores") or upsamples(task)
    if traits_of(task).is_dense_conv and not shares_differently:
        message = (
            f"the task uses {wording.count(count, 'core')} from core 0, but has lanes for"
            f" core{'s' * (len(cores) > 1)} {wording.ranges(cores)}."
            " Check kernel_dma.coeff_enable and common.active_cores."
        )
        problems.append(Problem(message, data={"lanes": list(cores), "cores": count}))
    return problems
