"""How large a layer's lanes are, and how to cut it so that they miss the notch."""

from functools import lru_cache
from typing import Literal, NamedTuple

from tdtools import notch
from tdtools.program.tasks import Task

Axis = Literal["out", "in"]

CLEARANCE_BYTES = 32 << 10
PREFERRED_STEP = 256
# What the compiler may add to a lane: biases, look-up tables, palettes and scales.
EXTRA_BYTES = 4 << 10

_FORMAT_BITS = {"fp16": 16, "int8": 8, "uint8": 8, "e4m3": 8}


class Layer(NamedTuple):
    """A dense layer or a convolution without groups."""

    in_channels: int
    out_channels: int
    bits: int = 16
    kernel_area: int = 1

    @property
    def lane_bytes(self) -> int:
        channels = -(-self.out_channels // notch.CORES)
        return -(-channels * self.in_channels * self.kernel_area * self.bits // 8)

    def channels(self, axis: Axis) -> int:
        return self.out_channels if axis == "out" else self.in_channels

    def piece(self, axis: Axis, channels: int) -> "Layer":
        if axis == "out":
            return self._replace(out_channels=channels)
        return self._replace(in_channels=channels)


def is_clear(lane_bytes: int) -> bool:
    """Whether a lane has room to spare for what the compiler adds."""
    nearest = notch.standing(lane_bytes).laps * notch.LAP_BYTES
    return abs(lane_bytes - nearest) >= CLEARANCE_BYTES


@lru_cache(1 << 10)
def split_layer(layer: Layer, axis: Axis = "out") -> tuple[int, ...] | None:
    """The fewest near-equal pieces that are all clear, largest first; None if there are none."""
    channels = layer.channels(axis)
    for step in (PREFERRED_STEP, 1):
        units, rest = divmod(channels, step)
        for count in range(1, 0 if rest else units + 1):
            size, larger = divmod(units, count)
            sizes = {size * step, (size + bool(larger)) * step}
            if all(is_clear(layer.piece(axis, piece).lane_bytes) for piece in sizes):
                return ((size + 1) * step,) * larger + (size * step,) * (count - larger)
    return None


def suggest_split(task: Task) -> tuple[int, ...] | None:
    """Output channels to cut a task's layer into, as `tdtools plan` would. None if its channels
    do not account for the size of its lanes, or if no cut helps."""
    bits = _FORMAT_BITS.get(task.label("ne.kernel_format") or "")
    bits = task.get("ne.palette_bits") if task.get("ne.palette_enable") else bits
    area = (task.get("common.kernel_width") or 1) * (task.get("common.kernel_height") or 1)
    channels = task.get("common.in_channels") or 0, task.get("common.out_channels") or 0
    layer = Layer(*channels, bits or 0, area)
    extra = max((lane.size for lane in task.lanes), default=0) - layer.lane_bytes
    pieces = split_layer(layer) if layer.lane_bytes and 0 <= extra <= EXTRA_BYTES else None
    return pieces if pieces and len(pieces) > 1 else None
