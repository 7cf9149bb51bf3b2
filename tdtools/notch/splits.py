"""How large a layer's lanes are, and how to cut it so that they miss the notch."""

from functools import lru_cache
from math import lcm
from typing import TYPE_CHECKING, Literal, NamedTuple

from tdtools import notch

if TYPE_CHECKING:
    from fractions import Fraction  # slow to import, and only Core ML models need it

Axis = Literal["out", "in"]

PREFERRED_STEP = 256
# Far beyond any useful split. It bounds the search, whatever the size of the layer.
MAX_PIECES = 1024
# Core ML holds a dimension in 32 signed bits.
MAX_CHANNELS = (1 << 31) - 1


class BlockTable(NamedTuple):
    """Palettes or scales, of which each block of input and output channels has `bits`."""

    bits: int
    in_block: int
    out_block: int


class Layer(NamedTuple):
    """A dense layer or a convolution.

    `in_channels` are those that one output channel reads. `bits` may be a fraction, as one index
    of a vector palette stands for several weights. The compiler `may_widen` some quantised weights.
    """

    in_channels: int
    out_channels: int
    bits: "int | Fraction" = 16
    kernel_area: int = 1
    may_widen: bool = False
    tables: tuple[BlockTable, ...] = ()
    has_palette: bool = False

    @property
    def lane_bytes(self) -> int:
        """The size of one core's share of the weights, as they are stored."""
        return -(-self._lane_channels * self.in_channels * self.kernel_area * self.bits // 8)

    @property
    def possible_lanes(self) -> set[int]:
        """Every size that a lane may have: widened or not, and with its tables or without."""
        widths = [bits for bits in (8, 16) if self.may_widen and bits > self.bits]
        sizes = {self._replace(bits=bits).lane_bytes for bits in (self.bits, *widths)}
        table_bits = sum(
            bits * -(-self.in_channels // in_block) * -(-self._lane_channels // out_block)
            for bits, in_block, out_block in self.tables
        )
        return sizes | {size + table_bits // 8 for size in sizes}

    @property
    def _lane_channels(self) -> int:
        return -(-self.out_channels // notch.CORES)

    def channels(self, axis: Axis) -> int:
        return self.out_channels if axis == "out" else self.in_channels

    def piece(self, axis: Axis, channels: int) -> "Layer":
        if axis == "out":
            return self._replace(out_channels=channels)
        return self._replace(in_channels=channels)


def max_channels(axis: Axis, profile: notch.Profile) -> int:
    return profile.most_out_channels if axis == "out" else profile.most_in_channels


def is_well_outside(lane_bytes: int, profile: notch.Profile = notch.M3) -> bool:
    """Say whether a lane is outside the notch, with room to spare for what the compiler adds."""
    nearest = notch.standing(lane_bytes, profile).laps * profile.period_bytes
    return abs(lane_bytes - nearest) >= 2 * profile.notch_lines * notch.LINE_BYTES


def may_reach_notch(largest_lane: int, profile: notch.Profile) -> bool:
    """Say whether a lane of up to this many bytes may be in the notch."""
    return largest_lane > profile.period_bytes or not is_well_outside(largest_lane, profile)


@lru_cache(1 << 10)
def split_layer(
    layer: Layer, axis: Axis = "out", block: int = 1, profile: notch.Profile = notch.M3
) -> tuple[int, ...] | None:
    """Return the fewest near-equal pieces that miss the notch, largest first, or None.

    No piece is past the chip's limit along `axis`, and piece sizes are multiples of `block`, the
    channels that share a scale or a palette.
    """
    if preferred := _fewest_pieces(layer, axis, lcm(PREFERRED_STEP, block), profile):
        return preferred
    # Equal shares for the cores are worth having, but not at the price of another piece.
    splits = (
        _fewest_pieces(layer, axis, step, profile) for step in (lcm(notch.CORES, block), block)
    )
    return min(filter(None, splits), key=len, default=None)


def _fewest_pieces(
    layer: Layer, axis: Axis, step: int, profile: notch.Profile
) -> tuple[int, ...] | None:
    """Return pieces in multiples of `step` that differ by at most one step."""
    units, rest = divmod(layer.channels(axis), step)
    if rest:
        return None
    for count in range(1, min(units, MAX_PIECES) + 1):
        size, larger = divmod(units, count)
        sizes = {size * step, (size + 1) * step} if larger else {size * step}
        lanes = (lane for piece in sizes for lane in layer.piece(axis, piece).possible_lanes)
        is_allowed = max(sizes) <= max_channels(axis, profile)
        if is_allowed and all(is_well_outside(lane, profile) for lane in lanes):
            return ((size + 1) * step,) * larger + (size * step,) * (count - larger)
    return None
