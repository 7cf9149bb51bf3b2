"""The kernel-DMA notch: its arithmetic, its cost on an M3, and the chips that have it.

The figures are Eileen Yoon's ("Getting 50 GB/s Back Out of the ANE", 2026), or a straight line
through her times. docs/notch.md has the evidence.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from tdtools.program.lanes import Lane
from tdtools.program.tasks import Task

LINE_BYTES = 64
LAP_BYTES = 0x100000
NOTCH_LINES = 256
CORES = 16
ESTIMATES_FOR = "m3"

BYTES_PER_US = 64_200
LAP_US = 866
RECOVERY_US_PER_LINE = 3.18
CALL_US = 110

Severity = Literal["note", "warning", "error"]
Verdict = Literal["affected", "reported unaffected", "unknown"]

CHIPS: dict[str, Verdict] = {
    "m1": "reported unaffected",
    "m3": "affected",
    "m4": "affected",
    "m5-max": "reported unaffected",
}


class Standing(NamedTuple):
    """Where a lane's size stands: `laps` MiB plus `distance_lines`, for the nearest `laps` ≥ 1."""

    lane_bytes: int
    laps: int
    distance_lines: int

    @property
    def on_notch(self) -> bool:
        return self.distance_lines == 0

    @property
    def in_notch(self) -> bool:
        """On the notch or near it."""
        return abs(self.distance_lines) < NOTCH_LINES

    @property
    def near_notch(self) -> bool:
        return 0 < abs(self.distance_lines) < NOTCH_LINES

    @property
    def floor_us(self) -> float:
        """The time of a task with such lanes, were there no notch."""
        return CORES * self.lane_bytes / BYTES_PER_US

    @property
    def time_us(self) -> float:
        stalled = self.laps * (LAP_US - RECOVERY_US_PER_LINE * abs(self.distance_lines))
        return max(self.floor_us, stalled) if self.in_notch else self.floor_us

    @property
    def lost_us(self) -> float:
        return self.time_us - self.floor_us

    @property
    def severity(self) -> Severity | None:
        """How a task with such lanes is graded. None outside the notch."""
        return _grade(self, self.lost_us) if self.in_notch else None


class Estimate(NamedTuple):
    """A task's weight transfer. `worst` is its worst lane in the notch, or else its largest, and
    `cores` are those on the notch, or else those near it."""

    worst: Standing
    cores: tuple[int, ...]
    time_us: float
    lost_us: float
    severity: Severity | None


class Exposure(NamedTuple):
    """Sums over some tasks. Bytes are affected if their task has an estimated loss."""

    tasks_on_notch: int = 0
    tasks_near_notch: int = 0
    streamed_bytes: int = 0
    affected_bytes: int = 0
    time_us: float = 0
    lost_us: float = 0


def standing(lane_bytes: int) -> Standing:
    """A transfer takes whole lines, so a part of one counts as one."""
    lines, lap = -(-lane_bytes // LINE_BYTES), LAP_BYTES // LINE_BYTES
    laps = max(1, (lines + lap // 2) // lap)
    return Standing(lane_bytes, laps, lines - laps * lap)


def estimate(lanes: Iterable[Lane]) -> Estimate | None:
    """For `task.lanes`; None if there are none. A task is as slow as its slowest lane."""
    return _estimate(tuple(lanes))


@lru_cache(1 << 12)
def _estimate(lanes: tuple[Lane, ...]) -> Estimate | None:
    if not lanes:
        return None
    sizes = {size: standing(size) for size in {lane.size for lane in lanes}}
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


def exposure(tasks: Iterable[Task]) -> Exposure:
    """The estimates for these tasks, each run once."""
    parts = []
    for lanes, count in Counter(task.lanes for task in tasks).items():
        if each := estimate(lanes):
            size = sum(lane.size for lane in lanes)
            on, near = each.worst.on_notch, each.worst.near_notch
            one = (on, near, size, size if each.lost_us else 0, each.time_us, each.lost_us)
            parts.append([count * figure for figure in one])
    return total(map(Exposure._make, parts))


def total(exposures: Iterable[Exposure]) -> Exposure:
    return Exposure(*map(sum, zip(*exposures, strict=True)))


def chip_name(chip: str) -> str:
    """ "Apple M5 Max", "m5max" and "M5-Max" are all "m5-max"."""
    return "-".join(re.findall(r"[^\W\d_]+\d*|\d+", chip.lower().removeprefix("apple")))


def verdict(chip: str) -> Verdict:
    """What is known of a chip. A Pro or Max part does not share its base chip's verdict."""
    return CHIPS.get(chip_name(chip), "unknown")


def _grade(worst: Standing, lost_us: float) -> Severity:
    if worst.on_notch or 2 * lost_us >= standing(worst.laps * LAP_BYTES).lost_us:
        return "error"
    return "warning" if lost_us > 0 else "note"
