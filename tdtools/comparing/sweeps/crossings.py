"""The values of D at which a formula for a lane's size crosses the notch."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from tdtools import notch
from tdtools.comparing.sweeps.fits import Formula
from tdtools.comparing.sweeps.growth import Growth
from tdtools.comparing.sweeps.variables import LIMIT

_SIZES = range(1, LIMIT)
# Lanes that grow by whole laps are never clear, so the search must end.
_MOST_NOTCHES_IN_A_ROW = 64


class Crossing(NamedTuple):
    """The values of D on and inside the notch at `laps` MiB, and the nearest at which no lane of
    the task is inside any notch, if there are such."""

    laps: int
    on: range
    inside: range
    clear_below: int | None
    clear_above: int | None


class Period(NamedTuple):
    """A lane is a whole number of laps at D = first, first + step, ..."""

    first: int
    step: int


def crossings(
    lane: Growth, points: Sequence[int], all_lanes: Sequence[Growth] | None
) -> Iterator[Crossing]:
    """From the notch nearest the smallest lane at `points`, to one past that of the largest.

    Nothing is clear unless `all_lanes` of the task have a formula.
    """
    first, last = sorted(lane.standing_at(d).laps for d in (points[0], points[-1]))
    for laps in range(first, last + 2):
        if inside := _within(lane, laps, notch.NOTCH_LINES):
            below, above = _clear(all_lanes, inside[0], -1), _clear(all_lanes, inside[-1], 1)
            yield Crossing(laps, _within(lane, laps, 1), inside, below, above)


def period(formula: Formula) -> Period | None:
    """None if no D makes a whole number of laps, or if the lane does not grow with D."""
    lap = notch.LAP_BYTES * formula.divisor
    common = gcd(formula.slope, lap)
    if formula.slope <= 0 or formula.intercept % common:
        return None
    step = lap // common
    solution = -formula.intercept // common * pow(formula.slope // common, -1, step)
    least = max(1, -((formula.intercept - lap) // formula.slope))  # an empty lane is no lap
    return Period(least + (solution - least) % step, step)


# Where notches follow in a row, each search for a clear D crosses the same ones.
@lru_cache(1 << 10)
def _within(lane: Growth, laps: int, lines: int) -> range:
    """The values of D whose lane is less than `lines` from `laps` MiB."""

    def place(d: int) -> tuple[int, int]:
        standing = lane.standing_at(d)
        return standing.laps, standing.distance_lines

    direction = 1 if lane.formula.slope > 0 else -1
    by_size = _SIZES[::direction]
    start, stop = (bisect_left(by_size, (laps, edge), key=place) for edge in (1 - lines, lines))
    return by_size[start:stop][::direction]


def _clear(lanes: Sequence[Growth] | None, d: int, direction: int) -> int | None:
    if lanes is None:
        return None
    for _ in range(_MOST_NOTCHES_IN_A_ROW):
        standings = [lane.standing_at(d) for lane in lanes]
        if d not in _SIZES or any(each.lane_bytes <= 0 for each in standings):
            break
        caught = [(f, s.laps) for f, s in zip(lanes, standings, strict=True) if s.in_notch]
        if not caught:
            return d
        inside = _within(*caught[0], notch.NOTCH_LINES)
        d = inside[-1] + 1 if direction > 0 else inside[0] - 1
    return None
