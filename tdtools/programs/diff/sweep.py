"""A diff of files that differ in one size, D: each value as a formula, and where the notch is."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import pairwise
from math import ceil, gcd
from numbers import Integral
from typing import NamedTuple

from tdtools import notch, wording
from tdtools.errors import UsageError
from tdtools.files import Source
from tdtools.notch.profiles import Chip
from tdtools.programs.diff.compare import (
    Diff,
    DiffOptions,
    TaskDiff,
    compare_programs,
    diff_options,
    programs_to_compare,
)
from tdtools.programs.load import as_sources
from tdtools.programs.operations.lanes import Lane
from tdtools.programs.program import Program, Task
from tdtools.programs.registers.catalog import Overlays
from tdtools.programs.registers.vocabulary import fields_named, has_name
from tdtools.programs.selection import Patterns, tasks_in

# In formulas, the index into an array.
INDEX = "i"
_D_LIMIT = 1 << 48

_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20}")
# A line goes through any two points.
MIN_POINTS = 3
# With more exceptions than this, a formula hides a curve or a staircase.
_MAX_EXCEPTIONS = Fraction(1, 4)
_EVERY_D = range(1, _D_LIMIT)
# Lanes that grow by whole laps are never clear, so the search must end.
_MAX_NOTCHES_IN_A_ROW = 64

# One number per file, or None where it is not known.
PerFile = tuple[int | None, ...]
# In each file, the core and size of each active lane; None if the file lacks the task.
_Sizes = tuple[tuple[tuple[int, int], ...] | None, ...]


class SweepVariable(NamedTuple):
    """The swept size, D: one value per file, ascending, given or read from `field` of `tasks`."""

    name: str
    values: tuple[int, ...]
    field: str | None = None
    tasks: tuple[int, ...] = ()


class Formula(NamedTuple):
    """The line (slope × D + intercept) / divisor, in lowest terms with a positive divisor."""

    slope: int
    intercept: int
    divisor: int

    def at(self, d: int | Fraction) -> Fraction:
        return Fraction(self.slope * d + self.intercept, self.divisor)

    def gives(self, d: int, value: int) -> bool:
        return self.slope * d + self.intercept == value * self.divisor


class LineFit(NamedTuple):
    """A formula, with the distinct Ds at which it is exact (`points`) and wrong, in order."""

    formula: Formula
    points: tuple[int, ...]
    exceptions: tuple[int, ...]


class Rounding(NamedTuple):
    """The rounding of output channels up to a multiple of `cores`, which take whole channels.

    `padding` is what that adds at the files' points, which the lane's formula already includes.
    """

    channels: Formula
    cores: int
    padding: Fraction


class LaneSize(NamedTuple):
    """A lane's size as a function of D, also where no file has that D."""

    formula: Formula
    rounding: Rounding | None = None
    profile: notch.Profile = notch.M3

    def bytes_at(self, d: int) -> int:
        if self.rounding is None:
            return ceil(self.formula.at(d))
        channels, cores, padding = self.rounding
        added = -channels.at(d) % cores - padding
        return ceil(self.formula.at(d + added * channels.divisor / channels.slope))

    def standing_at(self, d: int) -> notch.Standing:
        return notch.standing(self.bytes_at(d), self.profile)

    @property
    def period(self) -> tuple[int, int] | None:
        """The first D at which a growing lane is a whole number of laps, and the step from it."""
        slope, intercept, divisor = self.formula
        lap = self.profile.period_bytes * divisor
        common = gcd(slope, lap)
        if slope <= 0 or intercept % common:
            return None
        step = lap // common
        solution = -intercept // common * pow(slope // common, -1, step)
        least = max(1, -((intercept - lap) // slope))  # an empty lane is no lap
        return least + (solution - least) % step, step


class Crossing(NamedTuple):
    """The values of D at which a lane is on and inside the notch at `laps`.

    A value of D is clear if no lane of the task is inside any notch. The nearest on each side are
    None if none was found.
    """

    laps: int
    on: range
    inside: range
    clear_below: int | None
    clear_above: int | None


class LaneGroup(NamedTuple):
    """Lanes that have one size in each file, or are inactive (None). `size` is from `fit`."""

    cores: tuple[int, ...]
    sizes: PerFile
    fit: LineFit | None
    size: LaneSize | None


@dataclass(frozen=True, eq=False)
class Forecast:
    """The notches predicted for tasks whose lanes change alike. The first represents them all."""

    entries: Sequence[TaskDiff]
    groups: tuple[LaneGroup, ...]
    profile: notch.Profile

    @property
    def has_every_formula(self) -> bool:
        """Whether every lane has a formula. If not, no size can be called clear."""
        return all(group.fit for group in self.groups)

    @cached_property
    def crossings(self) -> dict[LaneGroup, list[Crossing]]:
        """The crossings of each group whose formula depends on D."""
        lanes = [g.size for g in self.groups if g.size] if self.has_every_formula else None
        return {
            group: list(crossings(group.size, group.fit.points, lanes))
            for group in self.groups
            if group.fit and group.size and group.fit.formula.slope
        }

    @property
    def notches_reached(self) -> list[range]:
        """The values of D inside each notch, up to the one nearest the files' largest lane."""
        return [
            crossing.inside
            for group, found in self.crossings.items()
            for crossing in found
            if crossing.laps <= notch.standing(max(n or 0 for n in group.sizes), self.profile).laps
        ]

    def lanes_at(self, d: int) -> tuple[Lane, ...]:
        """Return the lanes that the formulas give."""
        return tuple(
            Lane(core, 0, size)
            for group in self.groups
            if group.size and (size := group.size.bytes_at(d)) > 0
            for core in group.cores
        )

    def bandwidth(self, lanes: tuple[Lane, ...]) -> float:
        """Return the estimated GB/s of a model of this one task, which is how layers get timed."""
        estimate = notch.estimate(lanes, self.profile)
        time_us = self.profile.call_us + (estimate.time_us if estimate else 0)
        return sum(lane.size for lane in lanes) / time_us / 1000 if time_us else 0


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A diff whose programs are in the order of `variable`."""

    variable: SweepVariable
    diff: Diff
    forecasts: Sequence[Forecast]

    def __repr__(self) -> str:
        from tdtools.programs.diff.notebook import sweep_str

        return sweep_str(self)

    @property
    def values(self) -> tuple[int, ...]:
        return self.variable.values

    @property
    def formulas(self) -> dict[tuple[int, str], Formula | None]:
        """The formula of each value that changes, by task and name. None if none is exact."""
        return {
            (entry.tasks[0].index, name): self._exact_formula(values)
            for entry in self.diff.tasks
            if entry.tasks[0]
            for name, values in entry.changes
        }

    @property
    def notches(self) -> dict[int, list[Crossing]]:
        """The predicted notches of each task whose lanes change size."""
        return {
            entry.tasks[0].index: [each for found in forecast.crossings.values() for each in found]
            for forecast in self.forecasts
            for entry in forecast.entries
            if entry.tasks[0] and forecast.has_every_formula
        }

    def fit(self, values: PerFile) -> LineFit | None:
        """Return the formula that a change's values follow, if there is one."""
        return fit_line(self.variable.values, values)

    def _exact_formula(self, values: PerFile) -> Formula | None:
        fit = self.fit(values)
        return fit.formula if fit and not fit.exceptions else None


def sweep(
    programs: Iterable[Source | Program],
    values: Iterable[int] | str,
    name: str = "D",
    *,
    task: int | None = None,
    fields: Patterns = (),
    ignore: Patterns = (),
    everything: bool = False,
    weights: bool = False,
    chip: Chip = None,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Sweep:
    """Compare programs that differ in one size, and find each change's formula in that size.

    `values` has the size of each program, or names the field that holds it. That field is read
    from `task`, or else from the task that streams the most weights. With `task`, no other task
    gets a prediction. The other keywords are those of `diff`.
    """
    options = diff_options(fields, ignore, everything, weights, chip)
    loaded = programs_to_compare(as_sources(programs), raw, target, schema)
    return sweep_programs(loaded, values, name, task, options)


def sweep_programs(
    programs: Sequence[Program],
    values: Iterable[int] | str,
    name: str,
    task: int | None,
    options: DiffOptions,
) -> Sweep:
    """Compare loaded programs in the order of their sizes."""
    if not name.isidentifier() or name == INDEX:
        raise UsageError(f"a sweep's size has a name such as D ({INDEX} is taken), not {name!r}")
    if isinstance(values, str):
        variable = _read_variable(name, values, programs, task)
    else:
        variable = _given_variable(name, list(values), programs, task)
    if len(set(variable.values)) == 1:
        hint = "; name another field, or another task with --task" if variable.field else ""
        raise UsageError(f"{variable.field or name} is {variable.values[0]} in every file{hint}")
    order = sorted(range(len(programs)), key=variable.values.__getitem__)
    variable = variable._replace(
        values=tuple(variable.values[n] for n in order),
        tasks=variable.tasks and tuple(variable.tasks[n] for n in order),
    )
    diff = compare_programs([programs[n] for n in order], options._replace(is_sweep=True))
    entries = [entry for entry in diff.tasks if task is None or task in entry.indices]
    return Sweep(variable, diff, forecasts(entries, variable.values, diff.profile))


def parse_variable(spec: str) -> tuple[Sequence[int] | str, str]:
    """Return the values and the name in "D=2044,2048,2052", or a field's name and "D"."""
    name, has_values, numbers = (part.strip() for part in spec.partition("="))
    if has_values:
        return [_parse_number(text.strip()) for text in numbers.split(",")], name
    if not name or name[0].isdigit() or "," in name:
        raise UsageError(
            "--sweep takes values, as in D=2044,2048,2052, or a field such as common.in_channels"
        )
    return name, "D"


def _given_variable(
    name: str, values: Sequence[int], programs: Sequence[Program], task: int | None
) -> SweepVariable:
    if len(values) != len(programs):
        raise UsageError(
            f"the sweep has {wording.count(len(values), 'value')} for {len(programs):,} files; give"
            " one per file, in the order of the files"
        )
    for value in values:
        if not isinstance(value, Integral) or not 0 <= value < _D_LIMIT:
            raise UsageError(f"{value!r} is not a whole number from 0 to {_D_LIMIT - 1:#x}")
    if task is not None:
        for program in programs:
            _task_to_read(program, task)
    return SweepVariable(name, tuple(map(int, values)))


def _parse_number(text: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise UsageError(f"--sweep: {text!r} is not a whole number from 0 to {_D_LIMIT - 1:#x}")
    return int(text, 16 if "x" in text.lower() else 10)


def _read_variable(
    name: str, field: str, programs: Sequence[Program], index: int | None
) -> SweepVariable:
    tasks = [_task_to_read(program, index) for program in programs]
    values = []
    for program, task in zip(programs, tasks, strict=True):
        if not has_name(program.schema, field):
            raise UsageError(f"cannot sweep: {program.schema.no_such_name(field)}")
        ref, *others = fields_named(program.schema, field)
        if others:
            raise UsageError(f"cannot sweep {field}, which is several values; name one")
        if (value := task[ref.name]) is None:
            raise UsageError(
                f"{program.path}: task {task.index} does not write {field}, and no default is"
                " known; name another task with --task, or give the values, as in --sweep D=1,2,3"
            )
        values.append(value)
    return SweepVariable(name, tuple(values), field, tuple(task.index for task in tasks))


def _task_to_read(program: Program, index: int | None) -> Task:
    if (index or 0) >= len(program.tasks) and program.errors:
        raise program.errors[0]  # the reason why the task is missing
    if not program.tasks:
        raise UsageError(f"{program.path}: it has no tasks to sweep")
    if index is not None:
        return tasks_in(program, [str(index)])[0]
    return max(program.tasks, key=lambda task: sum(lane.size for lane in task.lanes))


@lru_cache(1 << 12)
def fit_line(ds: tuple[int, ...], values: PerFile) -> LineFit | None:
    """Return the line through the known values, if any. Files that share a D must all agree."""
    known = sorted({(d, value) for d, value in zip(ds, values, strict=True) if value is not None})
    distinct = dict(known)
    # A line with so few exceptions joins more neighbours than any other does, but for a tie
    # among the three pairs of four points.
    candidates = Counter(_through(*a, *b) for a, b in pairwise(distinct.items()))
    for formula, _ in candidates.most_common(3):
        wrong = {d for d, value in known if not formula.gives(d, value)}
        points = tuple(d for d in distinct if d not in wrong)
        if len(points) >= MIN_POINTS and len(wrong) <= _MAX_EXCEPTIONS * len(distinct):
            return LineFit(formula, points, tuple(sorted(wrong)))
    return None


def _through(d0: int, value0: int, d1: int, value1: int) -> Formula:
    terms = value1 - value0, value0 * d1 - value1 * d0, d1 - d0
    common = gcd(*terms)
    return Formula(*(term // common for term in terms))


def forecasts(
    entries: Iterable[TaskDiff], ds: tuple[int, ...], profile: notch.Profile
) -> list[Forecast]:
    """Return a forecast for the tasks whose lanes change size, the heaviest first."""
    alike: dict[tuple[_Sizes, PerFile], list[TaskDiff]] = {}
    for entry in entries:
        sizes = tuple(_sizes(task.lanes) if task else None for task in entry.tasks)
        if len(set(sizes) - {None}) > 1:
            counts = tuple(t.get("common.out_channels") if t else None for t in entry.tasks)
            channels = counts if len(set(counts) - {None}) > 1 else ()
            alike.setdefault((sizes, channels), []).append(entry)

    def streamed(key: tuple[_Sizes, PerFile]) -> int:
        return len(alike[key]) * sum(size for lanes in key[0] for _, size in lanes or ())

    return [
        Forecast(alike[key], tuple(_lane_groups(*key, ds, profile)), profile)
        for key in sorted(alike, key=streamed, reverse=True)
    ]


def _sizes(lanes: tuple[Lane, ...]) -> tuple[tuple[int, int], ...]:
    return tuple([(lane.core, lane.size) for lane in lanes])


def _lane_groups(
    sizes: _Sizes, channels: PerFile, ds: tuple[int, ...], profile: notch.Profile
) -> Iterator[LaneGroup]:
    files = [dict(lanes or ()) for lanes in sizes]
    cores: dict[PerFile, list[int]] = {}
    for core in sorted(set().union(*files)):
        cores.setdefault(tuple(lanes.get(core) for lanes in files), []).append(core)
    # How lanes of different sizes share the channels is not known.
    shared = fit_line(ds, channels) if channels and len(cores) == 1 else None
    for each, members in cores.items():
        line = fit_line(ds, each)
        size = line and LaneSize(line.formula, _rounding(line, shared, len(members)), profile)
        yield LaneGroup(tuple(members), each, line, size)


def _rounding(lane: LineFit, channels: LineFit | None, cores: int) -> Rounding | None:
    """Return the rounding if all files are padded alike, since then a staircase looks straight."""
    if channels is None or not channels.formula.slope:
        return None
    paddings = {-channels.formula.at(d) % cores for d in lane.points}
    return Rounding(channels.formula, cores, paddings.pop()) if len(paddings) == 1 else None


def crossings(
    lane: LaneSize, points: Sequence[int], all_lanes: Sequence[LaneSize] | None
) -> Iterator[Crossing]:
    """Yield each crossing from that nearest the smallest lane at `points` to one past the largest.

    Nothing is clear unless `all_lanes` of the task have a formula.
    """
    first, last = sorted(lane.standing_at(d).laps for d in (points[0], points[-1]))
    for laps in range(first, last + 2):
        if inside := _within(lane, laps, lane.profile.notch_lines):
            below = _nearest_clear(all_lanes, inside[0], -1)
            above = _nearest_clear(all_lanes, inside[-1], 1)
            yield Crossing(laps, _within(lane, laps, 1), inside, below, above)


# Where notches follow in a row, each search for a clear D crosses the same ones.
@lru_cache(1 << 10)
def _within(lane: LaneSize, laps: int, lines: int) -> range:
    """Return the values of D whose lane is less than `lines` from `laps`."""

    def position(d: int) -> tuple[int, int]:
        standing = lane.standing_at(d)
        return standing.laps, standing.distance_lines

    direction = 1 if lane.formula.slope > 0 else -1
    by_size = _EVERY_D[::direction]
    start, stop = (bisect_left(by_size, (laps, edge), key=position) for edge in (1 - lines, lines))
    return by_size[start:stop][::direction]


def _nearest_clear(lanes: Sequence[LaneSize] | None, d: int, direction: int) -> int | None:
    if lanes is None:
        return None
    for _ in range(_MAX_NOTCHES_IN_A_ROW):
        standings = [lane.standing_at(d) for lane in lanes]
        if d not in _EVERY_D or any(each.lane_bytes <= 0 for each in standings):
            break
        in_notch = [(f, s.laps) for f, s in zip(lanes, standings, strict=True) if s.in_notch]
        if not in_notch:
            return d
        lane, laps = in_notch[0]
        inside = _within(lane, laps, lane.profile.notch_lines)
        d = inside[-1] + 1 if direction > 0 else inside[0] - 1
    return None
