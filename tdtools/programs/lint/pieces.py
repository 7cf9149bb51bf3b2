"""The layer that a task computes, and how to cut it so that it misses the notch."""

from tdtools import notch
from tdtools.notch.splits import Layer, split_layer
from tdtools.programs.program import Task

# What the compiler may add to a lane: biases, look-up tables, palettes and scales.
EXTRA_BYTES = 4 << 10


def suggest_split(task: Task, profile: notch.Profile = notch.M3) -> tuple[int, ...] | None:
    """Return the output channels to cut a task's layer into, as `tdtools plan` would.

    Return None if its channels do not account for the size of its lanes, or if no cut helps.
    """
    if not (kernel := task.op.kernel):
        return None
    layer = Layer(kernel.inputs, kernel.outputs, kernel.bits, kernel.height * kernel.width)
    extra = max((lane.size for lane in task.lanes), default=0) - layer.lane_bytes
    if not layer.lane_bytes or not 0 <= extra <= EXTRA_BYTES:
        return None
    pieces = split_layer(layer, profile=profile)
    return pieces if pieces and len(pieces) > 1 else None
