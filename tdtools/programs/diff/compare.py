"""The diff of two or more programs: the values of paired tasks, compared by name."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, TypeVar

from tdtools import notch
from tdtools.errors import FormatError, UsageError
from tdtools.files import STDIN, Source
from tdtools.notch.profiles import Chip
from tdtools.programs.containers.anec.header import tiles_for
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.diff.align import Row, TaskSplit, align
from tdtools.programs.diff.weights import TaskWeights, WeightComparer, WeightDiff
from tdtools.programs.load import as_program
from tdtools.programs.operations.lanes import LANE_FIELDS, active_lanes
from tdtools.programs.operations.ports import dma_field
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.catalog import Overlays
from tdtools.programs.registers.fields import WORD_BITS, FieldRef, Word
from tdtools.programs.registers.maps import RegisterMap
from tdtools.programs.selection import Patterns, as_tuple, selector

Item = TypeVar("Item")

_LANE_BASE = "kernel_dma.coeff_base"
# A resized layer moves all later weights. Beyond this many tasks, that would bury the change.
_MAX_SHIFTED = 3


class ValueChange(NamedTuple):
    """A value that differs, with one number per program.

    A number is None if the program lacks the task or the field, or if the value is not written and
    has no known default.
    """

    name: str
    values: tuple[int | None, ...]


class DiffOptions(NamedTuple):
    """The keywords of `diff`. With `is_sweep`, shapes are expected to differ between files."""

    fields: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    everything: bool = False
    chip: notch.Profile | None = None
    weights: bool = False
    is_sweep: bool = False

    @property
    def is_filtered(self) -> bool:
        return bool(self.fields or self.ignore)


class TaskDiff(NamedTuple):
    """Paired tasks that differ, or a task that some program lacks.

    `one_sided` counts the values that are left out of `changes` because only some generations have
    or know them. `own_changes` is `changes` without the values that follow from position.
    """

    tasks: Row
    changes: tuple[ValueChange, ...] = ()
    one_sided: int = 0
    own_changes: tuple[ValueChange, ...] = ()

    @property
    def indices(self) -> tuple[int | None, ...]:
        return tuple(task.index if task else None for task in self.tasks)


class ContainerChange(NamedTuple):
    """A fact besides the tasks that differs, with one value per program, or None if it has none."""

    name: str
    values: tuple[str | int | None, ...]


class Summary(NamedTuple):
    """A summary of a diff, with equal differences grouped and each kind counted.

    A group is in the order of its tasks, and its first member stands for all.
    """

    task_groups: list[list[TaskDiff]]
    split_groups: list[list[TaskSplit]]
    weight_groups: list[list[TaskWeights]]
    changed: int
    split: int
    unpaired: int  # not counting the tasks of splits
    shifted: int  # tasks whose values that follow from position differ, and are not in the groups
    one_sided: int  # values


@dataclass(frozen=True, eq=False)
class Diff:
    """What differs between programs. `weights` is None unless they were asked for.

    A diff is falsy if the tasks and their weights are the same, and nothing kept them from being
    compared. The container does not count.
    """

    programs: tuple[Program, ...]
    tasks: tuple[TaskDiff, ...] = field(repr=False)
    splits: tuple[TaskSplit, ...] = field(repr=False)
    container: tuple[ContainerChange, ...] = field(repr=False)
    positional_left_out: bool
    options: DiffOptions = field(default=DiffOptions(), repr=False)
    weights: WeightDiff | None = field(default=None, repr=False)

    def __bool__(self) -> bool:
        return bool(self.tasks or self.errors or (self.weights and self.weights.differing))

    def __str__(self) -> str:
        from tdtools.programs.diff.notebook import diff_str

        return diff_str(self)

    def _repr_html_(self) -> str:
        from tdtools.programs.diff.notebook import diff_html

        return diff_html(self)

    def file_of(self, task: Task) -> int:
        """Return the position in `programs` of the one that has this task."""
        own = slice(task.index, task.index + 1)
        return next(n for n, program in enumerate(self.programs) if task in program.tasks[own])

    @property
    def profile(self) -> notch.Profile:
        """The chip that the estimates are for."""
        return notch.profile_for(self.options.chip)

    @property
    def errors(self) -> list[FormatError]:
        """The errors that prevented a comparison of tasks or weights."""
        decoding = [error for program in self.programs for error in program.errors]
        return [*decoding, *(self.weights.errors if self.weights else ())]

    @property
    def warnings(self) -> list[str]:
        return [f"{each.path}: {warning}" for each in self.programs for warning in each.warnings]

    @property
    def undecoded(self) -> int:
        """The number of programs that could not be decoded in full."""
        return sum(bool(program.errors) for program in self.programs)

    @cached_property
    def estimates(self) -> tuple[notch.Exposure, ...]:
        """Each program's summed estimates, on the chip of `profile`."""
        return tuple(notch.exposure(program.tasks, self.profile) for program in self.programs)

    @property
    def involves_notch(self) -> bool:
        """Whether tasks differ, and some program has a task in the notch."""
        return bool(self.tasks) and any(
            each.tasks_on_notch or each.tasks_near_notch for each in self.estimates
        )

    def estimate_of(self, task: Task) -> notch.Estimate | None:
        return notch.estimate(task.lanes, self.profile)

    @cached_property
    def summary(self) -> Summary:
        return _summarise(self)


def diff(
    *programs: Source | Program,
    fields: Patterns = (),
    ignore: Patterns = (),
    everything: bool = False,
    weights: bool = False,
    chip: Chip = None,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Diff:
    """Compare the values that match a pattern of `fields` (or all) and none of `ignore`.

    Unless `everything` is set, values that follow from position are left out if tasks have moved,
    and values that only some generations have or know are only counted. With `weights`, the
    bytes that paired tasks read are compared too. `chip` is the name or the profile of the chip
    that the estimates are for.
    """
    options = diff_options(fields, ignore, everything, weights, chip)
    return compare_programs(programs_to_compare(programs, raw, target, schema), options)


def diff_options(
    fields: Patterns, ignore: Patterns, everything: bool, weights: bool, chip: Chip
) -> DiffOptions:
    profile = notch.profile_for(chip) if chip else None
    return DiffOptions(as_tuple(fields), as_tuple(ignore), everything, profile, weights)


def programs_to_compare(
    sources: Sequence[Source | Program], raw: str | None, target: str | None, schema: Overlays
) -> list[Program]:
    """Load the sides of a diff, of which `raw` and `target` may apply to only some."""
    if len(sources) < 2:
        raise UsageError("a diff needs two or more files, each as its own argument")
    if sources.count(STDIN) > 1:
        raise UsageError("standard input can be read only once")
    return [
        as_program(source, raw=raw, target=target, schema=schema, raw_if_bare=True)
        for source in sources
    ]


def compare_programs(programs: Sequence[Program], options: DiffOptions) -> Diff:
    """Pair the programs' tasks, and return what differs."""
    comparer = RowComparer(programs, selector(programs, options.fields, options.ignore))
    kind, weights = comparer.kinds.__getitem__, None
    rows, splits = align(programs, kind, options.is_sweep)
    if options.weights:
        with ExitStack() as stack:
            files = WeightComparer(programs, stack)
            # Among equal layers, only the weights tell which one was inserted.
            if any(None in row for row in rows):
                rows, splits = align(programs, kind, options.is_sweep, files.checksum)
            weights = files.compare(rows)
    left_out = not options.everything and any(None in row for row in rows)
    mixed = not options.everything and len({program.schema for program in programs}) > 1
    shown: Callable[[Sequence[ValueChange]], tuple[ValueChange, ...]] = (
        _two_sided if mixed else tuple
    )
    differing = []
    for row in rows:
        own = _without_constant_bases(comparer.own_changes(row), row)
        changes = own if left_out else comparer.changes(row)
        if changes or None in row:
            listed = shown(changes)
            differing.append(TaskDiff(row, listed, len(changes) - len(listed), shown(own)))
    container = _container_changes(programs)
    return Diff(
        tuple(programs), tuple(differing), tuple(splits), container, left_out, options, weights
    )


class RowComparer:
    """Finds the changes in rows of tasks, among the values that `wanted` accepts.

    Tasks that are equal but for the values that follow from position have one number in `kinds`, so
    that the rest is compared only once per kind of task.
    """

    def __init__(self, programs: Sequence[Program], wanted: Callable[[FieldRef], bool]) -> None:
        numbers: dict[tuple[Layout, int], int] = {}
        self.kinds = {
            task: numbers.setdefault(_without_position(descriptor_of(task)), len(numbers))
            for program in programs
            for task in program.tasks
        }
        keys = list(numbers)
        own = _ValueComparer(lambda value: value.field.positional is not True and wanted(value))
        self._own = cache(
            lambda kinds: tuple(own.changes([Descriptor.from_bits(*keys[n]) for n in kinds]))
        )
        self._positional = _ValueComparer(lambda v: bool(v.field.positional) and wanted(v))

    def own_changes(self, row: Row) -> tuple[ValueChange, ...]:
        """Return the changes in fields, or parts of fields, that do not follow from position."""
        kinds = tuple([self.kinds[task] for task in row if task])
        return _widened(self._own(kinds), row) if len(set(kinds)) > 1 else ()

    def changes(self, row: Row) -> tuple[ValueChange, ...]:
        """Return all the changes."""
        tasks = [descriptor_of(task) for task in row if task]
        if len({(task.layout, task.bits) for task in tasks}) == 1:
            return ()
        schemas = [task.layout.schema for task in tasks]
        fixed = (c for c in self.own_changes(row) if not _is_positional(c.name, schemas))
        return (*fixed, *_widened(tuple(self._positional.changes(tasks)), row))


def _without_constant_bases(changes: tuple[ValueChange, ...], row: Row) -> tuple[ValueChange, ...]:
    """Leave out the address of a source among the weights, which follows from position too."""
    if not any(change.name.endswith(("_base", "_base_hi")) for change in changes):
        return changes
    moving = set.intersection(*(_constant_bases(task) for task in row if task))
    return tuple(change for change in changes if change.name not in moving)


def _constant_bases(task: Task) -> set[str]:
    ports = (e.port for e in task.op.sources if e.buffer and e.buffer.place == "weights")
    return {dma_field(port, name) for port in ports for name in ("base", "base_hi")}


def _is_positional(name: str, schemas: Sequence[RegisterMap]) -> bool:
    return any(value.field.positional for each in schemas if (value := each.find(name)))


def _widened(changes: tuple[ValueChange, ...], row: Row) -> tuple[ValueChange, ...]:
    """Return the changes with None for each program that lacks the task."""

    def widen(values: tuple[int | None, ...]) -> tuple[int | None, ...]:
        remaining = iter(values)
        return tuple(next(remaining) if task else None for task in row)

    if None not in row:
        return changes
    return tuple(ValueChange(name, widen(values)) for name, values in changes)


def _without_position(task: Descriptor) -> tuple[Layout, int]:
    """Return a task's layout and bits, with all that follows from position set to 0."""
    kept, bases_move = _position_in(task.layout)
    return task.layout, (task.bits & kept) - (_common_base(task) if bases_move else 0)


@lru_cache(1 << 14)
def _position_in(layout: Layout) -> tuple[int, bool]:
    """Return the bits that do not follow from position, and whether the lanes' bases partly do."""
    kept = ~layout.mask(lambda value: value.field.positional is True)
    return kept, layout.schema.values[f"{_LANE_BASE}[0]"].field.positional == "common part"


@depends_on(LANE_FIELDS)
def _common_base(task: Descriptor) -> int:
    """Return the lowest base of an active lane, placed in the bits of every active lane's base."""
    lanes = active_lanes(task)
    lowest, bits = min((lane.base for lane in lanes), default=0), 0
    for lane in lanes:
        value = task.layout.schema.values[f"{_LANE_BASE}[{lane.core}]"]
        if (position := task.layout.positions.get(value.word)) is not None:
            bits |= lowest // value.field.scale << value.field.lsb + position * WORD_BITS
    return bits


class _Name(NamedTuple):
    name: str
    fields: tuple[FieldRef | None, ...]  # in each task's generation
    only_if_set: bool


class _Step(NamedTuple):
    """Names to compare, unless the tasks have equal words at `positions`."""

    positions: tuple[int, ...] | None
    names: list[_Name]


class _ValueComparer:
    """Compares descriptors by a plan that is made once per combination of layouts."""

    def __init__(self, wanted: Callable[[FieldRef], bool]) -> None:
        self._wanted = wanted
        self._plan = lru_cache(1 << 10)(self._make_plan)
        self._names_in = cache(lambda word, schemas: self._names(_values_in(word), schemas))

    def changes(self, tasks: Sequence[Descriptor]) -> Iterator[ValueChange]:
        words = [task.words.tolist() for task in tasks]
        for positions, names in self._plan(tuple(task.layout for task in tasks)):
            if positions and len(set(map(list.__getitem__, words, positions))) == 1:
                continue
            for name, fields, only_if_set in names:
                pairs = zip(tasks, fields, strict=True)
                values = tuple([task.read(value) if value else None for task, value in pairs])
                if len(set(values)) > 1 and (any(values) or not only_if_set):
                    yield ValueChange(name, values)

    def _make_plan(self, layouts: tuple[Layout, ...]) -> list[_Step]:
        schemas = tuple(layout.schema for layout in layouts)
        words = dict.fromkeys(word for layout in layouts for word in layout.positions)
        others = [value for layout in layouts for value in layout.head_values]
        if len(set(schemas)) == 1:
            named = ((word, self._names_in(word, schemas)) for word in words)
            steps = [_Step(_positions(word, layouts), names) for word, names in named if names]
            return [*steps, _Step(None, self._names(others, schemas))]
        # Across generations equal words may hold different values, and defaults may differ.
        written = [value for word in words for value in _values_in(word)]
        others += (
            v
            for each in dict.fromkeys(schemas)
            for v in each.values.values()
            if v.default is not None
        )
        return [_Step(None, self._names(written + others, schemas))]

    def _names(self, values: Sequence[FieldRef], schemas: Sequence[RegisterMap]) -> list[_Name]:
        # Where generations differ on whether a value follows from position, it does.
        positional = [value for value in values if value.field.positional]
        by_name = {value.name: value for value in (*values, *positional)}
        return [
            _Name(name, tuple(each.find(name) for each in schemas), value is value.word.unnamed)
            for name, value in by_name.items()
            if self._wanted(value)
        ]


def _values_in(word: Word) -> tuple[FieldRef, ...]:
    return (*word.fields, word.unnamed) if word.register.unnamed.mask else word.fields


def _positions(word: Word, layouts: tuple[Layout, ...]) -> tuple[int, ...] | None:
    positions = tuple(layout.positions[word] for layout in layouts if word in layout.positions)
    return positions if len(positions) == len(layouts) else None


def _two_sided(changes: Sequence[ValueChange]) -> tuple[ValueChange, ...]:
    return tuple(change for change in changes if len(set(change.values) - {None}) > 1)


def _container_changes(programs: Sequence[Program]) -> tuple[ContainerChange, ...]:
    if len({program.container for program in programs}) > 1:
        return _shared_fact_changes(programs)
    facts = [_facts(program) for program in programs]
    names = dict.fromkeys(name for each in facts for name in each)
    changes = (ContainerChange(name, tuple(each.get(name) for each in facts)) for name in names)
    return tuple(change for change in changes if len(set(change.values)) > 1)


def _shared_fact_changes(programs: Sequence[Program]) -> tuple[ContainerChange, ...]:
    """Compare the facts that all containers have. A fact that a file lacks is no difference."""

    def shapes(program: Program, direction: str) -> str | None:
        found = sorted(tensor.shape for tensor in program.tensors if tensor.direction == direction)
        return ", ".join("x".join(map(str, shape)) for shape in found) or None

    # An .anec rounds its scratch memory up to whole tiles.
    scratch = tuple(program.scratch_bytes for program in programs)
    is_resized = len({tiles_for(size) for size in scratch if size is not None}) > 1
    changes = (
        ContainerChange("target", tuple(program.target for program in programs)),
        ContainerChange("weight bytes", tuple(program.weight_bytes for program in programs)),
        ContainerChange("scratch bytes", scratch if is_resized else ()),
        ContainerChange("inputs", tuple(shapes(program, "input") for program in programs)),
        ContainerChange("outputs", tuple(shapes(program, "output") for program in programs)),
    )
    return tuple(change for change in changes if len(set(change.values) - {None}) > 1)


def _facts(program: Program) -> dict[str, str | int | None]:
    facts: dict[str, str | int | None] = {
        "target": program.target,
        "compiler": program.compiler,
        "procedures": ", ".join(procedure.name for procedure in program.procedures),
        "weight bytes": program.weight_bytes,
        "scratch bytes": program.scratch_bytes,
        **(program.anec.facts if program.anec else {}),
    }
    flags: dict[str, list[str]] = {}
    for flag in program.flags:
        name, _, argument = flag.partition("=" if flag.startswith("--") else " ")
        flags.setdefault(f"flag {name}", []).append(argument or "given")
    facts |= {name: ", ".join(arguments) for name, arguments in flags.items()}
    for tensor in program.tensors:
        owner = f" of {tensor.procedure}" if len(program.procedures) > 1 else ""
        name = f"{tensor.direction} {tensor.name}{owner}"
        facts[name] = f"{tensor.element_type} {'x'.join(map(str, tensor.shape))}"
        facts[f"{name}, strides"] = ",".join(map(str, tensor.strides))
    return facts


def _summarise(diff: Diff) -> Summary:
    # Where sizes change anyway, channels that add up do not show that a layer was split.
    splits = diff.splits if len(diff.programs) == 2 and not diff.options.is_sweep else ()
    in_splits = {task for split in splits for task in (split.whole, *split.pieces)}
    entries = [entry for entry in diff.tasks if in_splits.isdisjoint(entry.tasks)]
    unpaired = sum(None in entry.tasks for entry in entries)
    changed = len(entries) - unpaired
    shifted = sum(set(entry.changes) != set(entry.own_changes) for entry in entries)
    if diff.options.everything or shifted <= _MAX_SHIFTED:
        shifted = 0
    else:
        entries = [entry._replace(changes=entry.own_changes) for entry in entries]
    task_groups = _grouped(
        (entry for entry in entries if entry.changes or None in entry.tasks),
        lambda entry: (tuple(map(_outline, entry.tasks)), entry.changes, entry.one_sided),
    )
    split_groups = _grouped(
        splits, lambda s: (diff.file_of(s.whole), *map(_outline, (s.whole, *s.pieces)))
    )
    weight_groups = _grouped(
        diff.weights.tasks if diff.weights else (),
        lambda w: (
            tuple(map(_outline, w.tasks)),
            w.differing,
            w.resized,
            w.not_compared,
            w.reasons,
        ),
    )
    one_sided = sum(entry.one_sided for entry in diff.tasks)
    return Summary(
        task_groups, split_groups, weight_groups, changed, len(splits), unpaired, shifted, one_sided
    )


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _outline(task: Task | None) -> Hashable:
    """Return the procedure, signature and lane sizes, which a group's tasks must share."""
    if task is None:
        return None
    sizes = tuple([lane.size for lane in task.lanes])
    return task.procedure, task.op.signature, sizes
