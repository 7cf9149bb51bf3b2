"""The cost model: where a lane stands to the notch, and what that is estimated to cost."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol

from tdtools.notch.profiles import LINE_BYTES, M3, Profile
from tdtools.severity import Severity


class LaneLike(Protocol):
    """One core's share of a task's weights."""

    @property
    def core(self) -> int: ...
    @property
    def size(self) -> int: ...
    def __hash__(self) -> int: ...


class HasLanes(Protocol):
    @property
    def lanes(self) -> tuple[LaneLike, ...]: ...


@dataclass(frozen=True, slots=True)
class Standing:
    """A lane's size as the nearest number of `laps`, at least 1, plus `distance_lines`."""

    lane_bytes: int
    laps: int
    distance_lines: int
    profile: Profile = field(repr=False)

    @property
    def on_notch(self) -> bool:
        return self.distance_lines == 0

    @property
    def in_notch(self) -> bool:
        """Whether the lane is on the notch or near it."""
        return abs(self.distance_lines) < self.profile.notch_lines

    @property
    def near_notch(self) -> bool:
        return self.in_notch and not self.on_notch

    @property
    def floor_us(self) -> float:
        """The time of a task with such lanes, were there no notch."""
        return self.profile.stream_us(self.lane_bytes)

    @property
    def time_us(self) -> float:
        lap_us, recovery = self.profile.lap_us, self.profile.recovery_us_per_line
        if lap_us is None or recovery is None or not self.in_notch:
            return self.floor_us
        return max(self.floor_us, self.laps * (lap_us - recovery * abs(self.distance_lines)))

    @property
    def lost_us(self) -> float:
        return self.time_us - self.floor_us

    @property
    def severity(self) -> Severity | None:
        """The grade of a task with such lanes, or None outside the notch."""
        return _grade(self, self.lost_us) if self.in_notch else None


class Estimate(NamedTuple):
    """The cost of a task's weight transfer.

    `worst` is its worst lane in the notch, or else its largest. `cores` are those on the notch, or
    else those near it.
    """

    worst: Standing
    cores: tuple[int, ...]
    time_us: float
    lost_us: float
    severity: Severity | None


class Exposure(NamedTuple):
    """The estimates of several tasks, summed. Bytes are affected if their task has a loss."""

    tasks_on_notch: int = 0
    tasks_near_notch: int = 0
    streamed_bytes: int = 0
    affected_bytes: int = 0
    time_us: float = 0
    lost_us: float = 0


def standing(lane_bytes: int, profile: Profile = M3) -> Standing:
    """Return where a lane of this size stands. A part of a line counts as a whole one."""
    lines, lap = -(-lane_bytes // LINE_BYTES), profile.period_bytes // LINE_BYTES
    laps = max(1, (lines + lap // 2) // lap)
    return Standing(lane_bytes, laps, lines - laps * lap, profile)


def estimate(lanes: Iterable[LaneLike], profile: Profile = M3) -> Estimate | None:
    """Return the cost of a task's lanes, which is that of the slowest, or None without lanes."""
    return _estimate(tuple(lanes), profile)


@lru_cache(1 << 12)
def _estimate(lanes: tuple[LaneLike, ...], profile: Profile) -> Estimate | None:
    if not lanes:
        return None
    sizes = {size: standing(size, profile) for size in {lane.size for lane in lanes}}
    largest = sizes[max(sizes)]
    time = max(each.time_us for each in sizes.values())
    lost = time - largest.floor_us
    culprits = {size for size, each in sizes.items() if each.on_notch}
    culprits = culprits or {size for size, each in sizes.items() if each.in_notch}
    if not culprits:
        return Estimate(largest, (), time, lost, None)
    worst = max(
        (sizes[size] for size in sorted(culprits)),
        key=lambda s: (s.time_us, -abs(s.distance_lines)),
    )
    cores = tuple(lane.core for lane in lanes if lane.size in culprits)
    return Estimate(worst, cores, time, lost, _grade(worst, lost))


def exposure(tasks: Iterable[HasLanes], profile: Profile = M3) -> Exposure:
    """Return the summed estimates of these tasks, each run once."""
    parts = []
    for lanes, count in Counter(task.lanes for task in tasks).items():
        if each := estimate(lanes, profile):
            size = sum(lane.size for lane in lanes)
            on, near = each.worst.on_notch, each.worst.near_notch
            one = (on, near, size, size if each.lost_us else 0, each.time_us, each.lost_us)
            parts.append(Exposure._make(count * figure for figure in one))
    return total(parts)


def total(exposures: Iterable[Exposure]) -> Exposure:
    return Exposure(*map(sum, zip(*exposures, strict=True)))


def _grade(worst: Standing, lost_us: float) -> Severity:
    profile = worst.profile
    if profile.is_unaffected:
        return "note"
    centre = standing(worst.laps * profile.period_bytes, profile)
    # Near the notch, half of the loss at its centre is an error too.
    if worst.on_notch or 0 < centre.lost_us <= 2 * lost_us:
        return "error"
    return "warning" if lost_us > 0 else "note"
