"""Merges the rows of each size, and compares each size with its neighbours.

The comparisons use no curve, so drift, a step or another series cannot bias them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from statistics import median, median_low

import numpy as np
from numpy.typing import NDArray

from tdtools.errors import FormatError
from tdtools.notch import CORES, LINE_BYTES
from tdtools.notch.profiles import NOTCH_LINES
from tdtools.timing.table import LeftOut, Sample, TimingTable

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

MIB = 1 << 20
SMALL_BYTES, _BANDWIDTH_BOUND_BYTES = 8_000_000, 16_000_000
# A time is slow from this multiple of what it should be. The mildest published dip is 1.55.
SLOW = 1.3
# "No dip" rules out a notch in which weights take this many times as long to stream.
_MILDEST_NOTCH = 1.5
_MAX_SIZES = 10_000
_MAX_SERIES = 50

# The most that others report for the cost of a call, and for the step in long tasks.
_MAX_CALL_US = 250
_MAX_STEP_US = 195
_NEIGHBOURS = 5
_NOTCH_BYTES = NOTCH_LINES * LINE_BYTES


@dataclass(frozen=True, eq=False)
class Sizes:
    """The sizes of a table, in ascending order. Each has the rows of one shape in one series."""

    rows: Sequence[Sequence[Sample]]

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def lane(self) -> Floats:
        return np.array([rows[0].lane_bytes for rows in self.rows], float)

    @cached_property
    def time(self) -> Floats:
        return np.array([median(row.time_us for row in rows) for rows in self.rows], float)

    @cached_property
    def series(self) -> NDArray[np.intp]:
        return np.unique([rows[0].series for rows in self.rows], return_inverse=True)[1]

    @cached_property
    def is_split(self) -> Mask:
        return np.array([rows[0].is_split for rows in self.rows], bool)

    @cached_property
    def is_large(self) -> Mask:
        """Whether a size shows more than the cost of a call."""
        return self.lane * CORES >= SMALL_BYTES

    @cached_property
    def is_bandwidth_bound(self) -> Mask:
        """Whether a size spends most of its time on streaming weights."""
        return self.lane * CORES >= _BANDWIDTH_BOUND_BYTES

    @cached_property
    def row_progress(self) -> list[Floats]:
        """How far into its series each row of each size was timed, from 0 to 1."""
        lines: dict[str, list[int]] = defaultdict(list)
        for rows in self.rows:
            lines[rows[0].series] += [rows[0].line, rows[-1].line]
        spans = {series: (min(each), max(each) + 1) for series, each in lines.items()}
        return [
            np.interp([row.line for row in rows], spans[rows[0].series], (0, 1))
            for rows in self.rows
        ]

    @cached_property
    def progress(self) -> Floats:
        """How far into its series a size was timed, on average."""
        return np.array([each.mean() for each in self.row_progress], float)

    def count_rows(self, chosen: Mask) -> int:
        return sum(map(len, compress(self.rows, chosen)))

    def position(self, period: float) -> tuple[Floats, Floats]:
        """Return each size's nearest lap, and its distance in lines: infinite if it was split."""
        laps = np.maximum(np.rint(self.lane / period), 1)
        return laps, np.where(self.is_split, np.inf, abs(self.lane - laps * period) / LINE_BYTES)

    @cached_property
    def excess(self) -> Floats:
        """Each time as a multiple of the most that its neighbours allow, or 0 if it has none."""
        longest: Floats = np.array([self._max_time(index) for index in range(len(self))])
        return self.time / longest

    @cached_property
    def is_slow(self) -> Mask:
        return self.excess > SLOW

    @cached_property
    def is_clear(self) -> Mask:
        """Whether a size is off the notch for periods of 0.5, 1 and 2 MiB alike, and not slow."""
        return self.is_large & ~self.is_slow & (self.position(MIB / 2)[1] >= NOTCH_LINES)

    @cached_property
    def is_fast(self) -> Mask:
        """Whether a size is faster than even the mildest notch would let it be."""
        least = np.zeros(len(self))
        for series in np.unique(self.series[self.is_clear]):
            own = np.flatnonzero(self.series == series)
            clear = own[self.is_clear[own]]
            below, above = np.searchsorted(clear, own) - 1, np.searchsorted(clear, own, "right")
            for nearest in (below, above):
                other = clear[nearest.clip(0, len(clear) - 1)]
                growth, time = self.lane[own] / self.lane[other], self.time[other]
                # The call may cost half of a similar size's time, or all of a half size's.
                call = np.minimum(_MAX_CALL_US, time * np.minimum(growth / 2, 1))
                bound = np.minimum(
                    _MILDEST_NOTCH * growth * time, call + _MILDEST_NOTCH * growth * (time - call)
                )
                least[own] = np.maximum(least[own], np.where(other == own, 0, bound))
        return self.is_large & ~self.is_slow & (self.time < least)

    @cached_property
    def warm_rows(self) -> NDArray[np.intp]:
        """How many rows of each size come after the first row of its series that was not slow."""
        warm: dict[int, int] = {}
        for index in np.flatnonzero(~self.is_slow & self.is_large).tolist():
            line = self.rows[index][0].line
            warm[self.series[index]] = min(warm.get(self.series[index], line), line)
        return np.array(
            [
                sum(row.line >= warm.get(series, np.inf) for row in rows)
                for rows, series in zip(self.rows, self.series, strict=True)
            ]
        )

    def _max_time(self, index: int) -> float:
        """Return the longest that a size could take off the notch, given the sizes around it."""
        lane, time, size = self.lane, self.time, self.lane[index]
        own = self.series == self.series[index]
        # A close neighbour would share a notch with this size, unless it was split.
        apart = own & ((abs(lane - size) >= _NOTCH_BYTES) | self.is_split)
        apart[index] = False
        below = np.flatnonzero(apart & (lane < size))[::-1][:_NEIGHBOURS]
        above = np.flatnonzero(apart & (lane >= size))[:_NEIGHBOURS]
        low, high = below[:, None], above[None, :]
        share = (size - lane[low]) / (lane[high] - lane[low])
        bounds = [
            time[above],
            time[below] * size / lane[below] + _MAX_STEP_US,
            ((1 - share) * (time[low] + _MAX_STEP_US) + share * time[high]).ravel(),
            # A split of the same size is a control in any series, but its call may cost less.
            time[~own & self.is_split & (lane == size)] + _MAX_CALL_US,
        ]
        return float(np.concatenate(bounds).min(initial=np.inf))


def merge_rows(table: TimingTable) -> tuple[Sizes, list[LeftOut]]:
    """Return a table's sizes, without the rows that are slow beside others of the same size."""
    groups = defaultdict(list)
    for sample in table.samples:
        shape = sample.in_channels, sample.out_channels, sample.is_split
        groups[sample.lane_bytes, sample.series, shape].append(sample)
    _check_limit(groups, _MAX_SIZES, "sizes", table)
    _check_limit((sample.series for sample in table.samples), _MAX_SERIES, "series", table)
    kept, left_out = [], []
    for _, rows in sorted(groups.items()):
        limit = SLOW * median_low(row.time_us for row in rows)
        kept.append([row for row in rows if row.time_us <= limit])
        left_out += [
            LeftOut(row.line, "much slower than other rows of the same size")
            for row in rows
            if row.time_us > limit
        ]
    return Sizes(kept), left_out


def _check_limit(items: Iterable[object], limit: int, noun: str, table: TimingTable) -> None:
    if (number := len(set(items))) > limit:
        raise FormatError(f"it has {number:,} {noun}, and the limit is {limit:,}", path=table.path)
