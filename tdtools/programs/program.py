"""The public classes Program, Procedure and Task."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tdtools import wording
from tdtools.errors import BuildError, FormatError
from tdtools.files import Reopen
from tdtools.programs.containers.anec.header import Anec
from tdtools.programs.containers.contents import Buffer, Section, Stream, Tensor, place_of
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.operations.lanes import Lane
from tdtools.programs.operations.operation import Operation, weight_source
from tdtools.programs.operations.shapes import Shape
from tdtools.programs.registers.fields import FLOAT_FORMATS, WORD_BYTES, FieldRef
from tdtools.programs.registers.maps import INDEX_RANGE, RegisterMap, name_hint
from tdtools.programs.registers.vocabulary import fields_named, has_name

if TYPE_CHECKING:
    from tdtools.programs.flow.trace import Access, StreamFlow

# The enable words of 16 lanes could hide among this many. Real tasks have at most ten.
_MANY_UNKNOWN = 16


class RegisterWrite(NamedTuple):
    """A word that a packet writes, `offset` bytes into its task. `slot` is set if relocated."""

    offset: int
    address: int
    value: int
    slot: int | None


class WeightLocation(NamedTuple):
    """A weight section, and an offset in it."""

    section: Section
    offset: int


class Origin:
    """What the tasks of one stream share. `procedure` has the origins of all its streams."""

    def __init__(self, stream: Stream, first_index: int) -> None:
        self.stream, self.first_index = stream, first_index
        self.ops = [Operation(task, stream.buffers) for task in stream.tasks]
        self.procedure = [self]

    @cached_property
    def flow(self) -> StreamFlow:
        from tdtools.programs.flow.trace import Tracer  # slow to import, and often not needed

        tracer = Tracer()
        for each in self.procedure:
            each.flow = tracer.trace(each.ops, each.first_index)
        return self.flow

    @cached_property
    def slots(self) -> Mapping[int, Buffer | None]:
        in_use = (slot for slot, address in enumerate(self.stream.slots) if address)
        stated = {} if self.stream.are_inferred else self.stream.buffers
        return MappingProxyType({**dict.fromkeys(in_use), **stated})


class Task:
    """A task descriptor. `index` counts from 0 through the whole file, and `op` is what it does.

    `task[name]` is a field's value: what the task writes, or else the default, or else None.
    A range of lanes gives a tuple of them.
    """

    __slots__ = ("_descriptor", "_origin", "index", "op")

    # Without this, Python would iterate by calling task[0], task[1], ...
    __iter__ = None

    def __init__(self, index: int, descriptor: Descriptor, origin: Origin) -> None:
        self.index = index
        self._descriptor = descriptor
        self._origin = origin
        self.op = origin.ops[index - origin.first_index]

    def __repr__(self) -> str:
        return f"<Task {self.index}: {self.operation}, {self.input_shape} -> {self.output_shape}>"

    def _repr_html_(self) -> str:
        from tdtools.programs.notebook import task_html

        return task_html(self, self._descriptor)

    def _ipython_key_completions_(self) -> list[str]:
        from tdtools.programs.notebook import completions

        return completions(self._descriptor)

    def __getitem__(self, name: str) -> Any:
        schema = self._descriptor.layout.schema
        if value := schema.find(name):
            return self._descriptor.read(value)
        numbers = tuple(map(self._descriptor.read, _fields(schema, name)))
        return numbers if INDEX_RANGE.fullmatch(name) else numbers[0]

    def __contains__(self, name: str) -> bool:
        """Return whether the task's generation has this name, written or not."""
        return has_name(self._descriptor.layout.schema, name)

    def get(self, name: str, default: int | None = None) -> int | None:
        """Return `task[name]`, or `default` if that is None or only other generations have it.

        A name that no generation has raises KeyError, as it does in `get_many` and `label`.
        """
        schema = self._descriptor.layout.schema
        value = schema.find(name) or _field(schema, name)
        number = self._descriptor.read(value) if value else None
        return default if number is None else number

    def get_many(self, names: Iterable[str]) -> tuple[int | None, ...]:
        """Return `task.get(name)` for each name, but faster."""
        return _reader(self._descriptor.layout.schema, tuple(names))(self._descriptor)

    def value(self, name: str) -> Any:
        """Return the number in a floating-point field, and otherwise what `task[name]` gives."""
        number, field = self[name], _fields(self._descriptor.layout.schema, name)[0].field
        is_float = isinstance(number, int) and field.unit in FLOAT_FORMATS
        return field.as_float(number) if is_float else number

    def label(self, name: str) -> str | None:
        """Return the name of an enum field's value, or None if there is none."""
        value = _field(self._descriptor.layout.schema, name)
        return self._descriptor.label(value.name) if value else None

    @property
    def procedure(self) -> str:
        """The name of the procedure that the task belongs to."""
        return self._origin.stream.name

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the model's layers that the task computes, if the file has debug info."""
        return self._origin.stream.layers.get(self.index - self._origin.first_index, ())

    @property
    def offset(self) -> int:
        """The position of the task's first byte in the file."""
        return self._origin.stream.offset + self._descriptor.start * WORD_BYTES

    @property
    def size(self) -> int:
        """The descriptor's length in bytes."""
        return self._descriptor.layout.size * WORD_BYTES

    @property
    def raw(self) -> bytes:
        """The descriptor's bytes."""
        return self._descriptor.words.tobytes()

    @property
    def fields(self) -> dict[str, int]:
        """The header's values and those of the written registers."""
        return {value.name: number for value, number in self._descriptor.written()}

    @property
    def writes(self) -> list[RegisterWrite]:
        """The words that the packets write, in order."""
        words = self._descriptor.words
        return [
            RegisterWrite(position * WORD_BYTES, word.address, words[position], head.slot)
            for position, word, head in self._descriptor.layout.writes
        ]

    @property
    def unknown_addresses(self) -> tuple[int, ...]:
        """The written addresses that the schema has no register for."""
        return self._descriptor.layout.unknown_addresses

    @property
    def operation(self) -> str:
        """The operation in words, such as "conv 3x3 + relu"."""
        return self.op.signature.operation

    @property
    def input_shape(self) -> Shape:
        """The shape of one group of the input."""
        return self.op.signature.input

    @property
    def output_shape(self) -> Shape:
        """The shape of one group of the output, after upsampling or reduction, untransposed."""
        return self.op.signature.output

    @property
    def weight_format(self) -> str | None:
        """The format of what the active lanes hold, such as "fp16" or "look-up table"."""
        return self.op.signature.weight_format if self.lanes else None

    @property
    def lanes(self) -> tuple[Lane, ...]:
        """The active lanes."""
        return self.op.lanes

    @property
    def weight_location(self) -> WeightLocation | None:
        """The place that the lanes' bases count from, if it is known to be in a weight section."""
        slot, base = weight_source(self._descriptor)
        buffer = None if slot is None else self.slots.get(slot)
        if not buffer or buffer.place != "weights":
            return None
        return WeightLocation(buffer.section, buffer.offset + base)

    @property
    def slots(self) -> Mapping[int, Buffer | None]:
        """The base slots that hold an address, each with its buffer if that is of a known kind.

        It is empty if the file has no slot table.
        """
        return self._origin.slots

    @property
    def sources(self) -> tuple[Access, ...]:
        """The data that the task reads: src1, then any src2, weights and look-up table."""
        return self._origin.flow.sources[self.index - self._origin.first_index]

    @property
    def result(self) -> Access:
        """The data that the task writes."""
        return self._origin.flow.results[self.index - self._origin.first_index]


@lru_cache(1 << 8)
def _reader(
    schema: RegisterMap, names: tuple[str, ...]
) -> Callable[[Descriptor], tuple[int | None, ...]]:
    full = [value.name if (value := _field(schema, name)) else "" for name in names]
    return lambda task: tuple(map(task.get, full))


def _fields(schema: RegisterMap, name: str) -> tuple[FieldRef, ...]:
    try:
        return fields_named(schema, name)
    except BuildError as error:
        raise KeyError(str(error)) from None


@lru_cache(1 << 12)
def _field(schema: RegisterMap, name: str) -> FieldRef | None:
    """Return the one field of a name, or None if only other generations have it."""
    if has_name(schema, name):
        value, *more = _fields(schema, name)
        if more:
            raise KeyError(f"{name} is several values; read them with task[…]")
        return value
    others = cast(Schema, schema).others
    if any(has_name(other, name) for other in others()):
        return None
    known = {each: None for one in (schema, *others()) for each in one.values}
    raise KeyError(f"no generation has a value named {name}{name_hint(name, known)}")


def tasks_of(stream: Stream, first_index: int) -> list[Task]:
    """Return a stream's tasks, numbered from `first_index`."""
    origin = Origin(stream, first_index)
    return [Task(index, task, origin) for index, task in enumerate(stream.tasks, first_index)]


def join_streams(tasks: Iterable[Task]) -> None:
    """Let data flow between the streams of these tasks. A long procedure may take several."""
    origins = [*dict.fromkeys(task._origin for task in tasks)]
    for origin in origins:
        origin.procedure = origins


def buffers_of(task: Task) -> Mapping[int, Buffer]:
    """Return what each of a task's base slots points into, where the container says."""
    return task._origin.stream.buffers


def stream_of(task: Task) -> Stream:
    """Return the stream that a task lies in."""
    return task._origin.stream


def slot_table_of(task: Task) -> Sequence[int]:
    """Return the address in each of a task's base slots, or nothing if the file has no table."""
    return task._origin.stream.slots


def descriptor_of(task: Task) -> Descriptor:
    """Return the wire-level view, for the parts of tdtools that need a task's layout."""
    return task._descriptor


def with_descriptor(task: Task, descriptor: Descriptor) -> Task:
    """Return a task with other bytes that mean the same operation."""
    return Task(task.index, descriptor, task._origin)


@dataclass(frozen=True, eq=False)
class Procedure:
    """One function of a model."""

    name: str
    tasks: tuple[Task, ...] = field(repr=False)

    def __post_init__(self) -> None:
        join_streams(self.tasks)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A decoded file. `errors` is empty, unless it came from an IncompleteError."""

    path: str
    schema: Schema
    tasks: tuple[Task, ...]
    procedures: tuple[Procedure, ...]
    reopen: Reopen
    tensors: tuple[Tensor, ...] = ()
    sections: tuple[Section, ...] = ()
    compiler: str | None = None
    flags: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    errors: tuple[FormatError, ...] = ()
    container: str = "hwx"
    anec: Anec | None = None

    def __repr__(self) -> str:
        return f"<Program {self.path!r}: {self.target}, {len(self.tasks)} tasks>"

    def _repr_html_(self) -> str:
        from tdtools.programs.notebook import program_html

        return program_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Keep Hypothesis from printing every field, as it does for other dataclasses."""
        printer.text(repr(self))

    @property
    def target(self) -> str:
        """The name of the generation, such as "h15"."""
        return self.schema.target

    @property
    def data(self) -> bytes:
        """The bytes of the file."""
        with self.reopen() as file:
            return file.read(0, file.size())

    @property
    def weight_bytes(self) -> int | None:
        """The size of the weight sections, or None for a bare stream."""
        sizes = [section.size for section in self.sections if section.holds_weights]
        return sum(sizes) if self.sections else None

    @property
    def scratch_bytes(self) -> int | None:
        """The size of the scratch memory, or None for a bare stream."""
        sizes = [section.size for section in self.sections if place_of(section) == "scratch"]
        return sum(sizes) if self.sections else None


class IncompleteError(FormatError):
    """A file that could be decoded only in part. `program` has the tasks that were found."""

    program: Program


def check_map_fits(tasks: Iterable[Task]) -> str | None:
    """Return a warning if tasks write mostly unknown registers, which may hide their lanes."""
    layouts = Counter(descriptor_of(task).layout for task in tasks)
    misfits = {
        layout: count
        for layout, count in layouts.items()
        if len(layout.unknown_addresses) >= max(_MANY_UNKNOWN, len(layout.writes) // 2)
    }
    if not misfits:
        return None
    return (
        f"the register map of {next(iter(misfits)).schema.target} does not fit it: in"
        f" {wording.count(sum(misfits.values()), 'task')} most registers are unknown, so lanes may"
        " be missed"
    )


class ProcedureTotals(NamedTuple):
    """A procedure's totals. `cycles` is the compiler's time estimate, or 0 if it gave none."""

    name: str
    task_count: int
    cycles: int


class Totals(NamedTuple):
    """A program, with its cycles in all and per procedure."""

    program: Program
    cycles: int
    procedures: tuple[ProcedureTotals, ...]


def totals_of(program: Program) -> Totals:
    """Return the totals that `tdtools info` shows."""
    procedures = tuple(
        ProcedureTotals(
            procedure.name,
            len(procedure.tasks),
            sum(task.get("header.exe_cycles") or 0 for task in procedure.tasks),
        )
        for procedure in program.procedures
    )
    return Totals(program, sum(procedure.cycles for procedure in procedures), procedures)
