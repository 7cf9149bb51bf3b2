"""The shapes of the layers that a sweep times."""

from typing import NamedTuple

from tdtools import wording
from tdtools.errors import UsageError
from tdtools.notch.splits import Layer

# With this many outputs, every 2048 inputs add 1 MiB to a lane.
OUT_CHANNELS = 4096
LANE_BYTES_PER_INPUT = Layer(1, OUT_CHANNELS).lane_bytes
_MAX_SHAPES = 1024
MAX_SWEEP_CHANNELS = 65_536
MAX_WEIGHT_BYTES = 1 << 30

# With 4096 outputs: on the notch for periods of 0.5, 1 and 2 MiB, on its slope, and beside it.
_DEFAULT_INPUTS = (1024, 1152, 1920, 2048, 2056, 2064, 2176, 3072, 3584, 4096, 4104, 4224, 6272)


class Channels(NamedTuple):
    """The channels of one fp16 layer."""

    inputs: int
    outputs: int

    @property
    def weight_bytes(self) -> int:
        return 2 * self.inputs * self.outputs

    @property
    def name(self) -> str:
        return f"d{self.inputs}.mlpackage"

    @property
    def title(self) -> str:
        return f"the layer of {wording.channels(*self)}"


def sweep_shapes(sweep: str | None, outputs: int) -> list[Channels]:
    """Return the shapes of a sweep such as "1536:2560:32,4096", or the default ones for None."""
    if sweep is None:
        scale = LANE_BYTES_PER_INPUT / Layer(1, outputs).lane_bytes
        inputs = {round(size * scale) for size in _DEFAULT_INPUTS}
    else:
        inputs = {size for part in sweep.split(",") for size in _range(part)}
    shapes = [Channels(size, outputs) for size in sorted(inputs)]
    if len(shapes) > _MAX_SHAPES:
        raise UsageError(f"--sweep has {len(shapes):,} sizes, and the limit is {_MAX_SHAPES:,}")
    largest, limit = shapes[-1], wording.byte_size(MAX_WEIGHT_BYTES)
    if largest.inputs > MAX_SWEEP_CHANNELS:
        raise UsageError(f"--out-channels {outputs} is too few to reach the notch; raise it")
    if largest.weight_bytes > MAX_WEIGHT_BYTES:
        raise UsageError(f"{largest.title} is past the limit of {limit}")
    return shapes


def _range(text: str) -> range:
    try:
        numbers = [int(each) for each in text.split(":")]
        first, last, step = (numbers[0], numbers[0], 1) if len(numbers) == 1 else numbers
    except ValueError:
        first = last = step = 0
    if not (1 <= first <= last <= MAX_SWEEP_CHANNELS and step > 0):
        raise UsageError(
            f"--sweep {text}: write sizes from 1 to {MAX_SWEEP_CHANNELS:,}, as FIRST:LAST:STEP or"
            " one by one, such as 1536:2560:32 or 2048,2176"
        )
    return range(first, last + 1, step)
