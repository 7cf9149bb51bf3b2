"""The rule about a task's dimensions."""

from collections.abc import Iterator
from math import inf

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.operations.arithmetic import STEP_FIELDS, arithmetic_of
from tdtools.programs.operations.shapes import COUNT_FIELDS, SHAPE_FIELDS, shapes_of
from tdtools.programs.operations.steps import Conv, Reduce
from tdtools.programs.program import Task, descriptor_of

_COUNTS = (
    *COUNT_FIELDS,
    *(f"common.kernel_{axis}" for axis in ("depth", "height", "width")),
    *(f"common.stride_{axis}" for axis in "xyz"),
    *(f"common.upsample_{axis}" for axis in "xy"),
    "common.tile_height",
)
_NO_WINDOW = Conv()
_RESAMPLES = "tile_dma_src.texture_mode"


@rule("bad-shape", severity="error", default=False)
def bad_shape(task: Task) -> Iterator[Problem]:
    """A dimension is 0, or the output's size does not follow from the input's.

    What goes wrong: A dimension, kernel size, stride, upsampling, group count or tile height of 0
    describes no work, and is an error.
    So is a patch width in an ne task, since patches are the pe block's, and
    so are more output channels than inputs in any task but a convolution. It is a warning if the
    windows of the output skip the end of the input, or if one lies wholly in padding.

    On an engine: allbilly/ane reports that an M1 hung on a depth, kernel size, group count or tile
    height of 0, on a patch width of 4 in an ne task, and on a ReLU from 1 channel to 64.

    Evidence: No real task seen has such a value. In all of them, the padding on the left is
    less than the kernel's width, and that on the right lies between minus the stride and the
    kernel's width; likewise for the height.

    Example: A 1x1 convolution with a stride of 1 has common.in_width 64 and out_width 32.

    Fix: Give every count a value of 1 or more, and make each output size equal to
    (input + padding - kernel) / stride + 1, rounded down.
    """
    yield from _shape_problems(descriptor_of(task))


@depends_on([*_COUNTS, *STEP_FIELDS, *SHAPE_FIELDS, "common.patch_width", _RESAMPLES])
def _shape_problems(task: Descriptor) -> list[Problem]:
    unit, steps, _, conv, _, is_opaque = arithmetic_of(task)
    if zeros := [name for name in _COUNTS if task.get(name) == 0]:
        message = f"{wording.listing(zeros)} must be 1 or more, not 0."
        return [Problem(message, data={"fields": zeros})]
    if is_opaque:
        return []
    if unit == "ne" and (width := task.get("common.patch_width")):
        message = f"common.patch_width is {width}, but an ne task has no patches. Set it to 0."
        return [Problem(message, data={"fields": ["common.patch_width"]})]
    return [] if Reduce in map(type, steps) else list(_size_problems(task, conv))


def _size_problems(task: Descriptor, conv: Conv | None) -> Iterator[Problem]:
    source, result, _ = shapes_of(task)
    if not conv and (result.channels or 0) > (source.channels or inf):
        yield Problem(
            f"common.out_channels is {result.channels}, but in_channels is {source.channels}, and"
            " only a convolution makes more channels than it reads. Make them equal.",
            data={"fields": ["common.out_channels"]},
        )
    conv = conv or _NO_WINDOW
    for axis, side, size, output, kernel, stride, padding, factor in zip(
        ("height", "width"),
        ("top", "left"),
        source[2:],
        result[2:],
        conv.kernel,
        conv.stride,
        conv.padding,
        conv.upsampling,
        strict=True,
    ):
        if not (size and output and kernel and stride):
            continue
        output //= factor or 1
        far_padding = (output - 1) * stride + kernel - padding - size
        # A task that resamples its source may size its output in another way.
        is_regular = padding < kernel and -stride < far_padding < kernel
        if not is_regular and not task.get(_RESAMPLES):
            yield Problem(
                f"an output {axis} of {output} does not follow from an input {axis} of {size}, a"
                f" kernel of {kernel}, a stride of {stride} and padding of {padding}. Check"
                f" common.out_{axis} and pad_{side}.",
                "warning",
                {"axis": axis},
            )
