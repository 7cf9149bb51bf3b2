"""The rule about a task's dimensions."""

from collections.abc import Iterator

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.flow.ports import GEOMETRY_FIELDS, unknown_geometry
from tdtools.programs.lint.rule import Problem, rule
from tdtools.programs.operations import SIZE_FIELDS, UPSAMPLE_FIELDS, upsamples
from tdtools.programs.program import Task, descriptor_of

_COUNTS = (
    *SIZE_FIELDS,
    *(f"common.kernel_{axis}" for axis in ("depth", "height", "width")),
    *(f"common.stride_{axis}" for axis in "xyz"),
    "common.num_groups",
    "common.tile_height",
)
_WINDOW_FIELDS = (
    *(f"common.{name}_{axis}" for name in ("in", "out", "kernel") for axis in ("width", "height")),
    *UPSAMPLE_FIELDS,
    "common.stride_x",
    "common.stride_y",
    "common.pad_left",
    "common.pad_top",
    "common.patch_width",
    "tile_dma_src.texture_mode",
)


@rule("bad-shape", severity="error", default=False)
def bad_shape(task: Task) -> Iterator[Problem]:
    """A dimension is 0, or the output's size does not follow from the input's.

    What goes wrong: A dimension, kernel size, stride, group count or tile height of 0 describes no
    work, and is an error. So is a patch width in an ne task, since patches are the pe block's. It
    is a warning if the windows of the output skip the end of the input, or if one lies wholly in
    padding.

    On an engine: allbilly/ane reports that an M1 hung on a depth, kernel size, group count or tile
    height of 0, and on a patch width of 4 in an ne task.

    Evidence: No real task seen has such a value. In all of them, the padding on the left is
    less than the kernel's width, and that on the right lies between minus the stride and the
    kernel's width; likewise for the height. Only five have a kernel larger than 1x1.

    Example: A 1x1 convolution with a stride of 1 has common.in_width 64 and out_width 32.

    Fix: Give every count a value of 1 or more, and make each output size equal to
    (input + padding - kernel) / stride + 1, rounded down.
    """
    yield from _empty_counts(descriptor_of(task)) or _window_problems(descriptor_of(task))


@depends_on(_COUNTS)
def _empty_counts(task: Descriptor) -> list[Problem]:
    if zeros := [name for name in _COUNTS if task.get(name) == 0]:
        message = f"{wording.listing(zeros)} must be 1 or more, not 0."
        return [Problem(message, data={"fields": zeros})]
    return []


@depends_on([*_WINDOW_FIELDS, *GEOMETRY_FIELDS])
def _window_problems(task: Descriptor) -> list[Problem]:
    kind = task.label("common.task_type") or "ne"
    if unknown_geometry(task):
        return []
    if kind == "ne" and (width := task.get("common.patch_width")):
        message = f"common.patch_width is {width}, but an ne task has no patches. Set it to 0."
        return [Problem(message, data={"fields": ["common.patch_width"]})]
    windows = _window(task, "width", "x", "left"), _window(task, "height", "y", "top")
    # A task that resamples its source may size its output in another way.
    if not any(windows) or task.get("tile_dma_src.texture_mode") or upsamples(task):
        return []
    return list(filter(None, windows)) if kind.startswith(("ne", "elementwise")) else []


def _window(task: Descriptor, axis: str, letter: str, side: str) -> Problem | None:
    names = f"in_{axis}", f"out_{axis}", f"kernel_{axis}", f"stride_{letter}", f"pad_{side}"
    known = [number for name in names if (number := task.get(f"common.{name}")) is not None]
    if len(known) < len(names):
        return None
    size, output, kernel, stride, padding = known
    far_padding = (output - 1) * stride + kernel - padding - size
    if padding < kernel and -stride < far_padding < kernel:
        return None
    return Problem(
        f"an output {axis} of {output} does not follow from an input {axis} of {size}, a kernel of"
        f" {kernel}, a stride of {stride} and padding of {padding}. Check common.out_{axis} and"
        f" pad_{side}.",
        "warning",
        {"axis": axis},
    )
