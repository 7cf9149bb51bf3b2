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
# Streaming is slow from this multiple of what it should take. The mildest published dip is 1.55.
SLOW = 1.3
# "No dip" rules out a notch in which weights take this many times as long to stream.
MILDEST_NOTCH = 1.5
_MAX_SIZES = 10_000
_MAX_SERIES = 50

# The most that others report for the cost of a call, and for the step in long tasks.
_MAX_CALL_US = 250
_MAX_STEP_US = 195
# The step begins at tasks of 350 µs, in calls of at least 420, so it adds at most this fraction.
_MAX_STEP_SHARE = _MAX_STEP_US / 420
# Engines are measured to stream 50 to 160 GB/s. The upper limit leaves room for later ones.
_SLOWEST_GB_S, FASTEST_GB_S = 50, 250
# No engine's call takes longer than this, with its weights streamed at 1 GB/s.
_LONGEST_CALL_US = 10_000
# The relative scatter of a size's time: the least, and that of a table too short to show its own.
_MIN_SCATTER, _USUAL_SCATTER = 0.01, 0.04
TOO_FAST_ADVICE = "check that times are in µs, and that weights are not zero"
_NEIGHBOURS = 5
_NOTCH_BYTES = NOTCH_LINES * LINE_BYTES


def stream_us(lane: Floats, gb_s: float) -> Floats:
    """Return the time in which lanes of these sizes stream at a bandwidth."""
    return CORES * lane / gb_s / 1000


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
            lines[rows[0].series] += [row.line for row in rows]
        progress: dict[int, float] = {}
        for each in lines.values():
            progress |= {line: rank / len(each) for rank, line in enumerate(sorted(each))}
        return [np.array([progress[row.line] for row in rows]) for rows in self.rows]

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
        return np.asarray(self.time / self._max_times[1])

    @cached_property
    def is_slow(self) -> Mask:
        """Whether a size streams slowly, by more than a step and scatter could explain."""
        plain, stepped = self._max_times
        streaming = np.minimum(plain, stream_us(self.lane, _SLOWEST_GB_S))
        margin = min(1 + 5 * self.scatter, SLOW)
        limit: Floats = np.maximum(plain + (SLOW - 1) * streaming, margin * stepped)
        return self.time > limit

    @cached_property
    def scatter(self) -> float:
        """The relative noise of a size's time, as its neighbours or else its repeats show it."""
        errors: list[float] = []
        for series in np.unique(self.series):
            own = self.is_large & (self.series == series)
            errors += list(abs(np.diff(np.log(self.time[own]), 2)) / 6**0.5)
        if len(errors) < 16:
            errors = [
                1.25 * abs(row.time_us / time - 1) / len(rows) ** 0.5
                for rows, time in zip(self.rows, self.time, strict=True)
                for row in rows
                if len(rows) >= 5
            ]
        return max(1.4826 * median(errors), _MIN_SCATTER) if errors else _USUAL_SCATTER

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
                # The rest is streaming. If no engine streams so slowly, the call is what is slow.
                quickest = stream_us(self.lane[other], FASTEST_GB_S)
                is_streaming = time - call <= stream_us(self.lane[other], _SLOWEST_GB_S)
                streaming = np.maximum((time - call) * is_streaming, quickest)
                slowed = MILDEST_NOTCH * growth
                bound = np.minimum(slowed * time, time + (slowed - 1) * streaming)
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

    @cached_property
    def _max_times(self) -> Floats:
        return np.array([self._max_time(index) for index in range(len(self))]).reshape(-1, 2).T

    def _max_time(self, index: int) -> Floats:
        """Return the longest time that the sizes around a size allow, without a step and with."""
        lane, time, size = self.lane, self.time, self.lane[index]
        own = self.series == self.series[index]
        # A close neighbour would share a notch with this size, unless it was split.
        apart = own & ((abs(lane - size) >= _NOTCH_BYTES) | self.is_split)
        apart[index] = False
        below = np.flatnonzero(apart & (lane < size))[::-1][:_NEIGHBOURS]
        above = np.flatnonzero(apart & (lane >= size))[:_NEIGHBOURS]
        low, high = below[:, None], above[None, :]
        share = (size - lane[low]) / (lane[high] - lane[low])
        scaled = time[below] * size / lane[below]
        step = np.minimum(_MAX_STEP_US, _MAX_STEP_SHARE * scaled)
        between = (1 - share) * time[low] + share * time[high]
        # A split of the same size is a control in any series, but its call may cost less.
        splits = time[~own & self.is_split & (lane == size)] + _MAX_CALL_US
        bounds = [
            [time[above], splits, scaled + added, (between + (1 - share) * added[:, None]).ravel()]
            for added in (0 * step, step)
        ]
        return np.array([np.concatenate(each).min(initial=np.inf) for each in bounds])


def merge_rows(table: TimingTable) -> tuple[Sizes, list[LeftOut]]:
    """Return a table's sizes, without the rows that no engine gives or that are slow repeats."""
    groups, left_out = defaultdict(list), []
    for sample in table.samples:
        size = CORES * sample.lane_bytes
        if size / sample.time_us / 1000 > FASTEST_GB_S:
            left_out.append(LeftOut(sample.line, f"faster than any engine; {TOO_FAST_ADVICE}"))
        elif sample.time_us > _LONGEST_CALL_US + size / 1000:
            left_out.append(LeftOut(sample.line, "slower than any engine; check that it is in µs"))
        else:
            shape = sample.in_channels, sample.out_channels, sample.is_split
            groups[sample.lane_bytes, sample.series, shape].append(sample)
    _check_limit(groups, _MAX_SIZES, "sizes", table)
    _check_limit((sample.series for sample in table.samples), _MAX_SERIES, "series", table)
    kept = []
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
