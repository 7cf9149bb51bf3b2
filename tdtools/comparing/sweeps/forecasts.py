"""Follows the sizes of a task's lanes through a sweep, and on to sizes that no file has."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tdtools import notch
from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.sweeps.crossings import Crossing, crossings
from tdtools.comparing.sweeps.fits import Fit
from tdtools.comparing.sweeps.growth import Growth, steps_of
from tdtools.program.lanes import Lane

# In each file, the size of each active lane by its core; None if the file lacks the task.
_Sizes = tuple[tuple[tuple[int, int], ...] | None, ...]
# In each file, the task's output channels; empty if they do not change.
_Channels = tuple[int | None, ...]
_Fitter = Callable[[tuple[int | None, ...]], Fit | None]


class Trend(NamedTuple):
    """Lanes that are of one size in each file, or inactive (None). `growth` goes with `fit`."""

    cores: tuple[int, ...]
    sizes: tuple[int | None, ...]
    fit: Fit | None
    growth: Growth | None


@dataclass(frozen=True, eq=False)
class Forecast:
    """For tasks whose lanes change in the same way. The first of `entries` stands for all."""

    entries: Sequence[TaskDiff]
    trends: tuple[Trend, ...]

    @property
    def complete(self) -> bool:
        """Whether every lane has a formula. If not, no size can be called clear."""
        return all(trend.fit for trend in self.trends)

    @cached_property
    def crossings(self) -> dict[Trend, list[Crossing]]:
        """For each trend whose formula depends on D."""
        lanes = [trend.growth for trend in self.trends if trend.growth] if self.complete else None
        return {
            trend: list(crossings(trend.growth, trend.fit.points, lanes))
            for trend in self.trends
            if trend.fit and trend.growth and trend.fit.formula.slope
        }

    def lanes_at(self, d: int) -> tuple[Lane, ...]:
        """As the formulas have them."""
        return tuple(
            Lane(core, 0, size)
            for trend in self.trends
            if trend.growth and (size := trend.growth.bytes_at(d)) > 0
            for core in trend.cores
        )


def forecasts(entries: Iterable[TaskDiff], fit: _Fitter) -> list[Forecast]:
    """For the tasks whose lanes change size. Those that stream the most come first."""
    alike: dict[tuple[_Sizes, _Channels], list[TaskDiff]] = {}
    for entry in entries:
        sizes = tuple(_sizes(task.lanes) if task else None for task in entry.tasks)
        if len(set(sizes) - {None}) > 1:
            alike.setdefault((sizes, _channels(entry)), []).append(entry)

    def streamed(kind: tuple[_Sizes, _Channels]) -> int:
        return len(alike[kind]) * sum(size for lanes in kind[0] for _, size in lanes or ())

    heaviest_first = sorted(alike, key=streamed, reverse=True)
    return [Forecast(alike[kind], _trends(*kind, fit)) for kind in heaviest_first]


def call_bandwidth(lanes: tuple[Lane, ...]) -> float:
    """The estimated GB/s of a model that is this one task, which is how bandwidth gets timed."""
    estimate = notch.estimate(lanes)
    time_us = notch.CALL_US + (estimate.time_us if estimate else 0)
    return sum(lane.size for lane in lanes) / time_us / 1000


def _sizes(lanes: tuple[Lane, ...]) -> tuple[tuple[int, int], ...]:
    return tuple([(lane.core, lane.size) for lane in lanes])


def _channels(entry: TaskDiff) -> _Channels:
    counts = tuple(task.get("common.out_channels") if task else None for task in entry.tasks)
    return counts if len(set(counts) - {None}) > 1 else ()


def _trends(sizes: _Sizes, channels: _Channels, fit: _Fitter) -> tuple[Trend, ...]:
    files = [dict(lanes or ()) for lanes in sizes]
    cores: dict[tuple[int | None, ...], list[int]] = {}
    for core in sorted(set().union(*files)):
        cores.setdefault(tuple(lanes.get(core) for lanes in files), []).append(core)
    # How lanes of different sizes share the channels is not known.
    shared = fit(channels) if channels and len(cores) == 1 else None
    trends = []
    for each, members in cores.items():
        line = fit(each)
        growth = line and Growth(line.formula, steps_of(line, shared, len(members)))
        trends.append(Trend(tuple(members), each, line, growth))
    return tuple(trends)
