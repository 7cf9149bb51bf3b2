"""The layer that a task computes, and how to cut it so that it misses the notch."""

from tdtools import notch
from tdtools.notch.splits import Layer, split_layer
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.program import Task, descriptor_of

# What the compiler may add to a lane: biases, look-up tables, palettes and scales.
EXTRA_BYTES = 4 << 10
_FORMAT_BITS = {"fp16": 16, "int8": 8, "uint8": 8, "e4m3": 8}


def suggest_split(task: Task, profile: notch.Profile = notch.M3) -> tuple[int, ...] | None:
    """Return the output channels to cut a task's layer into, as `tdtools plan` would.

    Return None if its channels do not account for the size of its lanes, or if no cut helps.
    """
    layer = _layer_of(descriptor_of(task))
    extra = max((lane.size for lane in task.lanes), default=0) - layer.lane_bytes
    if not layer.lane_bytes or not 0 <= extra <= EXTRA_BYTES:
        return None
    pieces = split_layer(layer, profile=profile)
    return pieces if pieces and len(pieces) > 1 else None


@depends_on(
    [f"common.{name}" for name in ("in_channels", "out_channels", "kernel_width", "kernel_height")]
    + [f"ne.{name}" for name in ("kernel_format", "palette_enable", "palette_bits")]
)
def _layer_of(task: Descriptor) -> Layer:
    bits = _FORMAT_BITS.get(task.label("ne.kernel_format") or "")
    bits = task.get("ne.palette_bits") if task.get("ne.palette_enable") else bits
    area = (task.get("common.kernel_width") or 1) * (task.get("common.kernel_height") or 1)
    channels = task.get("common.in_channels") or 0, task.get("common.out_channels") or 0
    return Layer(*channels, bits or 0, area)
