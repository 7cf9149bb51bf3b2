"""What to do about each layer of a model, and what that is estimated to gain."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from tdtools import notch
from tdtools.errors import UsageError
from tdtools.notch.splits import Axis, Layer, split_layer

Verdict = Literal["clear", "split", "unsplittable"]


class Advice(NamedTuple):
    """A layer with an estimated loss has `pieces`, or else the `reason` why it has none."""

    layer: Layer
    axis: Axis
    pieces: tuple[int, ...] | None = None
    reason: str | None = None

    @property
    def standing(self) -> notch.Standing:
        return notch.standing(self.layer.lane_bytes)

    @property
    def verdict(self) -> Verdict:
        return "split" if self.pieces else "unsplittable" if self.reason else "clear"

    @property
    def split_us(self) -> float:
        """The estimated time once the advice is followed."""
        layers = [self.layer.piece(self.axis, size) for size in self.pieces or ()] or [self.layer]
        return sum(notch.standing(layer.lane_bytes).time_us for layer in layers)

    def refused(self, reason: str) -> "Advice":
        """For a layer that cannot be cut. That is no matter if it is clear."""
        return self if self.verdict == "clear" else self._replace(pieces=None, reason=reason)


class Kind(NamedTuple):
    """Layers that have the same role and shape."""

    name: str
    number: int
    advice: Advice


class Change(NamedTuple):
    """A figure as the model is, and once it is split."""

    now: float
    split: float


class Plan(NamedTuple):
    """`errors` name what could not be checked, and `notes` what was assumed."""

    path: str | None
    kinds: Sequence[Kind] = ()
    tokens_per_second: Change | None = None
    notes: Sequence[str] = ()
    errors: Sequence[str] = ()

    @property
    def has_loss(self) -> bool:
        return any(kind.advice.verdict != "clear" for kind in self.kinds)


def advise(layer: Layer, axis: Axis = "out", block: int = 1) -> Advice:
    """A layer with no estimated loss is left alone, however near the notch it is."""
    if not notch.standing(layer.lane_bytes).lost_us:
        return Advice(layer, axis)
    if pieces := split_layer(layer, axis, block):
        return Advice(layer, axis, pieces)
    blocks = f" between its compressed blocks of {block}" if block > 1 else ""
    other = "in" if axis == "out" else "out"
    hint = f"; try --axis {other}" if split_layer(layer, other) else ""
    reason = f"no near-equal cut of its {axis}put channels{blocks} clears the notch{hint}"
    return Advice(layer, axis, reason=reason)


def plan_shape(layer: Layer, axis: Axis, shards: int = 1) -> Plan:
    """One layer, or an output head in several shards."""
    return Plan(None, sharded("layer" if shards == 1 else "lm_head", layer, axis, shards))


def sharded(name: str, layer: Layer, axis: Axis, shards: int) -> list[Kind]:
    """The layer as `shards` layers. If they cannot be equal, the first have one channel more."""
    size, larger = divmod(layer.out_channels, shards)
    if not size:
        raise UsageError(f"cannot cut {layer.out_channels} output channels into {shards} shards")
    return [
        Kind(name, number, advise(layer.piece("out", channels), axis))
        for number, channels in ((larger, size + 1), (shards - larger, size))
        if number
    ]


def streaming_us(kinds: Iterable[Kind]) -> Change:
    """The estimated time to read every layer's weights once."""
    now = split = 0.0
    for _, number, advice in kinds:
        now += number * advice.standing.time_us
        split += number * advice.split_us
    return Change(now, split)


def tokens_per_second(kinds: Iterable[Kind]) -> Change:
    """Of a decoder, which reads every weight once a token."""
    return Change(*(1e6 / time for time in streaming_us(kinds)))
