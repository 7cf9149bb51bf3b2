"""What to do about a layer under the caller's options, and what that is estimated to gain.

Messages name an option as its keyword in backquotes, and the commands show its flag instead.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from tdtools import notch
from tdtools.documents import bounded, checked
from tdtools.errors import UsageError, did_you_mean
from tdtools.notch.profiles import Chip
from tdtools.notch.splits import MAX_CHANNELS, Axis, Layer, max_channels, split_layer
from tdtools.severity import FailLevel, Severity

Bits = Literal[16, 8, 6, 4]
Globs = str | Iterable[str] | None


class Options(NamedTuple):
    """The keywords of `plan` and `split`."""

    profile: notch.Profile
    only: tuple[str, ...]
    ignore: tuple[str, ...]
    axis: Axis
    rows: int | None
    fail_on: FailLevel
    copy_shared: bool = False
    bits: int | None = None
    lm_head_shards: int | None = None
    lm_head_tile: int | None = None

    def chooses(self, names: Collection[str]) -> bool:
        """Say whether to consider the layer that has these names."""
        return (not self.only or _matches(names, self.only)) and not self.ignores(names)

    def ignores(self, names: Collection[str]) -> bool:
        return _matches(names, self.ignore)

    def check_globs(self, names: Collection[str]) -> list[str]:
        """Raise UsageError for an unmatched `only`, and return a note for an unmatched `ignore`."""
        for glob in self.only:
            if not _matches(names, [glob]):
                parts = [name for name in names if glob in name]
                hint = f"; did you mean '*{glob}*'?" if parts else did_you_mean(glob, sorted(names))
                raise UsageError(f"`only` names no layer with {glob!r}{hint}")
        unmatched = (glob for glob in self.ignore if not _matches(names, [glob]))
        return [f"`ignore` names no layer with {glob!r}." for glob in unmatched]


def make_options(chip: Chip, only: Globs, ignore: Globs, **others: Any) -> Options:
    check_keywords(**others)
    options = Options(notch.profile_for(chip), _globs(only), _globs(ignore), **others)
    if options.lm_head_shards and options.lm_head_tile:
        raise UsageError("pass `lm_head_shards` or `lm_head_tile`, not both")
    return options


def check_keywords(**given: object) -> None:
    """Raise UsageError for a keyword of `plan` or `split` whose value is neither valid nor None."""
    count = bounded(int, 1, MAX_CHANNELS)
    choices = {"axis": Axis, "bits": Bits, "copy_shared": bool, "fail_on": FailLevel}
    values = {f"`{key}`": value for key, value in given.items() if value is not None}
    checked(values, {f"`{key}`": choices.get(key, count) for key in given})


def _globs(given: Globs) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _matches(names: Collection[str], globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in names)


LayerVerdict = Literal["clear", "split", "unsplittable"]

# From this many rows, Apple's compiler is reported to cut a layer into small tasks by itself.
MANY_ROWS = 256
# The largest lane that a real task has shown to follow from its layer's shape.
_CONFIRMED_LANE_BYTES = 8 << 20
_CUT_ANYWAY = "name it with `only` to cut it all the same"
_UNCONFIRMED = (
    "nothing confirms a lane past 8 MiB, and the one timing of such a layer shows no dip, so it has"
    " no estimated loss"
)


@dataclass(frozen=True)
class Advice:
    """A layer's shape, where its lanes stand, and what to do about it.

    With the verdict "split" it has `pieces` along `axis`, and with "unsplittable" a `reason`.
    `time_us` and `split_us` are the estimated times to read its weights now and once the advice is
    followed, and are None for a layer that leaves the Neural Engine. `notes` say why it is left
    alone, or which limit it is past. `is_certain` is false if the layer is in the notch in only
    some of its possible forms. A layer that `is_fp32` is judged as it will be in fp16.
    """

    in_channels: int
    out_channels: int
    bits: float
    kernel_area: int
    rows: int | None
    lane_bytes: int
    laps: int
    distance_lines: int
    severity: Severity | None
    lost_us: float
    time_us: float | None
    split_us: float | None
    verdict: LayerVerdict
    axis: Axis
    pieces: tuple[int, ...] | None
    reason: str | None
    notes: tuple[str, ...]
    is_certain: bool
    is_fp32: bool


@dataclass(frozen=True)
class LayerGroup(Advice):
    """`count` layers of one role and shape. In their names, * stands for a number that varies."""

    name: str
    weight: str | None
    path: str | None
    count: int


class BeforeAfter(NamedTuple):
    """A figure as the model is now, and once it is split."""

    now: float
    split: float


class Usage(NamedTuple):
    """What is known of a layer besides its shape.

    Piece sizes must be multiples of `step`, and there can be no pieces if there is an `obstacle`. A
    layer of a config or a checkpoint is not converted yet, so a converter may still change it.
    `has_twin` says that another model runs the same layer on few rows.
    """

    rows: int | None
    is_convolution: bool
    source: Literal["coreml", "unconverted", "shape"]
    step: int = 1
    obstacle: str | None = None
    has_twin: bool = False


@lru_cache(1 << 10)
def advise(layer: Layer, options: Options, usage: Usage) -> Advice:
    """Return the advice for a layer. If a cut gains nothing, it is advised only with `only`."""
    profile, axis = options.profile, options.axis
    standing = notch.standing(layer.lane_bytes, profile)
    has_many_rows = (usage.rows or 1) >= MANY_ROWS
    leaves_engine = layer.in_channels > profile.most_in_channels and not usage.is_convolution
    # Only in a Core ML model is it known that no converter will turn the layer into a convolution.
    must_be_cut = leaves_engine and usage.source == "coreml"
    doubt = _palette_doubt(layer, profile)
    is_hit = bool(doubt) or _has_loss(layer.lane_bytes, profile)
    if is_hit and _is_unconfirmed(standing):
        doubt = _UNCONFIRMED
    risk = None if is_hit else _risk(layer, profile)
    exemption = _exemption(has_many_rows, profile)
    limits = list(_limits(layer, profile, leaves_engine))

    severity = "warning" if doubt else standing.severity
    if severity and exemption:
        severity = "note"
    if not severity and usage.source != "unconverted" and (limits or (risk and not exemption)):
        severity = "note"
    if must_be_cut:
        severity = "warning"

    pieces = reason = None
    needs_cut = (is_hit and not exemption) or must_be_cut or (leaves_engine and axis == "in")
    # Twins that are cut alike still share their weights when the two models are merged.
    follows_twin = is_hit and has_many_rows and usage.has_twin and not profile.is_unaffected
    if needs_cut or follows_twin or (options.only and (is_hit or risk)):
        pieces, reason = _cut(layer, options, usage, leaves_engine)
    notes = [doubt] if doubt else []
    if not pieces:
        notes += limits
    elif follows_twin:
        notes.append("it has many rows, but is cut as its twin of few rows is, to share weights")
    if not (pieces or reason):
        if is_hit and exemption:
            notes.append(f"{exemption}; {_CUT_ANYWAY}")
        elif risk and not exemption:
            notes.append(f"{risk}; {_CUT_ANYWAY}")

    def time_us(each: Layer) -> float:
        lane = notch.standing(each.lane_bytes, profile)
        return lane.floor_us if has_many_rows or _is_unconfirmed(lane) else lane.time_us

    parts = [layer.piece(axis, size) for size in pieces or ()] or [layer]
    return Advice(
        in_channels=layer.in_channels,
        out_channels=layer.out_channels,
        bits=int(layer.bits) if layer.bits == int(layer.bits) else float(layer.bits),
        kernel_area=layer.kernel_area,
        rows=usage.rows,
        lane_bytes=layer.lane_bytes,
        laps=standing.laps,
        distance_lines=standing.distance_lines,
        severity=severity,
        lost_us=0 if leaves_engine else time_us(layer) - standing.floor_us,
        time_us=None if leaves_engine else time_us(layer),
        split_us=None if leaves_engine else sum(map(time_us, parts)),
        verdict="split" if pieces else "unsplittable" if reason else "clear",
        axis=axis,
        pieces=pieces,
        reason=reason,
        notes=tuple(notes),
        is_certain=not doubt,
        is_fp32=False,
    )


def _is_unconfirmed(lane: notch.Standing) -> bool:
    return lane.laps * lane.profile.period_bytes > _CONFIRMED_LANE_BYTES


def _palette_doubt(layer: Layer, profile: notch.Profile) -> str | None:
    """Return the sizes of a palettised layer's lanes, if only some of them have a loss."""
    sizes = sorted(layer.possible_lanes) if layer.has_palette else []
    if len({_has_loss(size, profile) for size in sizes}) < 2:
        return None
    alone, with_tables = (
        f"{size:#x} bytes, {'in the notch' if _has_loss(size, profile) else 'clear'}"
        for size in (sizes[0], sizes[-1])
    )
    return (
        f"a lane has {alone}, without its palettes, and {with_tables}, with them;"
        " they are reported to lie in the lane"
    )


def _has_loss(lane_bytes: int, profile: notch.Profile) -> bool:
    """Say whether a lane has a loss, or on an unaffected chip whether it has one on an M3."""
    return notch.standing(lane_bytes, notch.M3 if profile.is_unaffected else profile).lost_us > 0


def _exemption(has_many_rows: bool, profile: notch.Profile) -> str | None:
    """Return why a layer on the notch loses nothing."""
    if has_many_rows:
        return f"from {MANY_ROWS} rows, the compiler is reported to avoid the notch by itself"
    if profile.is_unaffected:
        return f"the {profile.title} is reported not to have the notch"
    return None


def _risk(layer: Layer, profile: notch.Profile) -> str | None:
    """Return how a layer that has no loss as it is stored may have one once it is compiled."""

    def may_lose(each: Layer) -> bool:
        return any(_has_loss(lane, profile) for lane in each.possible_lanes)

    if may_lose(layer._replace(may_widen=False)):
        return "clear as stored, but in the notch if palettes and scales count, as is reported"
    if may_lose(layer) and not profile.is_m4_or_later:
        return (
            "clear as stored, but in the notch if the compiler widens the weights, as it may"
            " linear int4 and blockwise ones (but not palettes)"
        )
    return None


def _cut(
    layer: Layer, options: Options, usage: Usage, leaves_engine: bool
) -> tuple[tuple[int, ...] | None, str | None]:
    """Return a layer's pieces, or else the reason why it has none."""
    profile, axis = options.profile, options.axis
    other: Axis = "in" if axis == "out" else "out"
    if usage.obstacle:
        return None, usage.obstacle
    has_too_many = {"in": leaves_engine, "out": layer.out_channels > profile.most_out_channels}
    if has_too_many[other]:
        limit = max_channels(other, profile)
        reason = f"its pieces would still have more than {limit:,} {other}put channels"
    elif pieces := split_layer(layer, axis, usage.step, profile):
        return pieces, None
    else:
        blocks = f" between its compressed blocks of {usage.step}" if usage.step > 1 else ""
        reason = f"no near-equal cut of its {axis}put channels{blocks} clears the notch"
    is_within = layer.channels(axis) <= max_channels(axis, profile)
    if is_within and split_layer(layer, other, profile=profile):
        reason += f"; try `axis='{other}'`"
    return None, reason


def _limits(layer: Layer, profile: notch.Profile, leaves_engine: bool) -> Iterator[str]:
    if leaves_engine:
        yield (
            f"with more than {profile.most_in_channels:,} inputs, a linear or a matmul is reported"
            " to leave this chip's Neural Engine, so it has no estimated time; `axis='in'` cuts"
            " it to fit"
        )
    if layer.out_channels > profile.most_out_channels:
        yield (
            f"more than {profile.most_out_channels:,} outputs are reported to be rejected on"
            " Apple's private interface, though such a layer has run through Core ML"
        )


def streaming_us(groups: Iterable[Advice]) -> BeforeAfter:
    """Return the estimated time to read the weights of every layer on the engine once."""
    now = split = 0.0
    for group in groups:
        count = group.count if isinstance(group, LayerGroup) else 1
        now += count * (group.time_us or 0)
        split += count * (group.split_us or 0)
    return BeforeAfter(now, split)
