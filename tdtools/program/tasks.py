"""A task, as library users see it."""

from collections.abc import Mapping
from typing import NamedTuple

from tdtools.containers.buffers import Buffer, Section
from tdtools.containers.streams import Stream
from tdtools.descriptors.descriptor import Descriptor
from tdtools.program.lanes import Lane, active_lanes, weight_source
from tdtools.program.signatures import Shape, signature_of
from tdtools.registers.fields import WORD_BYTES


class RegisterWrite(NamedTuple):
    """`offset` counts from the task's start. `slot` is None unless the packet is relocated."""

    offset: int
    address: int
    value: int
    slot: int | None


class WeightLocation(NamedTuple):
    """A weight section, and an offset in it."""

    section: Section
    offset: int


class Origin(NamedTuple):
    """What the tasks of one stream share."""

    procedure: str
    section_offset: int
    first_index: int
    buffers: Mapping[int, Buffer]
    layers: Mapping[int, tuple[str, ...]]


class Task:
    """One task descriptor. `task[name]` is a field's value: what the task writes, or else the
    default, or else None. `index` counts from 0 through the whole file."""

    __slots__ = ("_descriptor", "_lanes", "_origin", "index")

    # Without this, Python would iterate by calling task[0], task[1], ...
    __iter__ = None

    def __init__(self, index: int, descriptor: Descriptor, origin: Origin) -> None:
        self.index = index
        self._descriptor = descriptor
        self._origin = origin
        self._lanes: tuple[Lane, ...] | None = None

    def __repr__(self) -> str:
        return f"<Task {self.index}: {self.operation}, {self.input_shape} -> {self.output_shape}>"

    def __getitem__(self, name: str) -> int | None:
        schema = self._descriptor.layout.schema
        value = schema.find(name)
        if value is None:
            raise KeyError(schema.no_such_name(name))
        return self._descriptor.read(value)

    def __contains__(self, name: str) -> bool:
        """Whether the task's generation has this name, written or not."""
        return self._descriptor.layout.schema.find(name) is not None

    def get(self, name: str, default: int | None = None) -> int | None:
        """`task[name]`, or `default` if that is None or this generation has no such name."""
        value = self._descriptor.get(name)
        return default if value is None else value

    def label(self, name: str) -> str | None:
        """The name of an enum field's value, or None if there is none."""
        return self._descriptor.label(name)

    @property
    def procedure(self) -> str:
        return self._origin.procedure

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the model's layers that the task computes, if the file has debug info."""
        return self._origin.layers.get(self.index - self._origin.first_index, ())

    @property
    def offset(self) -> int:
        """Where the task starts in the file."""
        return self._origin.section_offset + self._descriptor.start * WORD_BYTES

    @property
    def size(self) -> int:
        return self._descriptor.layout.size * WORD_BYTES

    @property
    def raw(self) -> bytes:
        return self._descriptor.words.tobytes()

    @property
    def fields(self) -> dict[str, int]:
        """The header's values and those of the written registers."""
        return {value.name: number for value, number in self._descriptor.written()}

    @property
    def writes(self) -> list[RegisterWrite]:
        """What the packets write, in order."""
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
        return signature_of(self._descriptor).operation

    @property
    def input_shape(self) -> Shape:
        return signature_of(self._descriptor).input

    @property
    def output_shape(self) -> Shape:
        return signature_of(self._descriptor).output

    @property
    def weight_format(self) -> str | None:
        return signature_of(self._descriptor).weight_format if self.lanes else None

    @property
    def lanes(self) -> tuple[Lane, ...]:
        """The active lanes."""
        if self._lanes is None:
            self._lanes = active_lanes(self._descriptor)
        return self._lanes

    @property
    def weight_location(self) -> WeightLocation | None:
        """Where the lanes' bases count from. None unless that is known to be a weight section."""
        source = weight_source(self._descriptor)
        buffer = source and self._origin.buffers.get(source[0])
        if not source or not buffer or buffer.place != "weights":
            return None
        return WeightLocation(buffer.section, buffer.offset + source[1])


def tasks_of(stream: Stream, first_index: int) -> list[Task]:
    """Return a stream's tasks, numbered from `first_index`."""
    origin = Origin(stream.name, stream.offset, first_index, stream.buffers, stream.layers)
    return [Task(index, task, origin) for index, task in enumerate(stream.tasks, first_index)]


def buffers_of(task: Task) -> Mapping[int, Buffer]:
    """Return what each of a task's base slots points into, where the container says."""
    return task._origin.buffers


def descriptor_of(task: Task) -> Descriptor:
    """The wire-level view, for the parts of tdtools that need a task's layout."""
    return task._descriptor
