"""What a container holds: streams of tasks, regions of memory, and the faults met on the way."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tdtools.errors import FormatError
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.framing import FRAME_WORDS, TaskSection, check_task, opens_at
from tdtools.programs.descriptors.generations import Schema

if TYPE_CHECKING:
    from tdtools.programs.containers.anec.header import Anec

BufferPlace = Literal["input", "output", "scratch", "weights", "tasks"]

MAX_TASK_BYTES = 2 << 30
MAX_TASKS = 1 << 24
# A generation has about 300 registers, and each unknown address takes memory to describe.
MAX_ADDRESSES = 1 << 16
UNNAMED_STREAM = "main"
# The usual slots.
TASK_SLOT, WEIGHT_SLOT, SCRATCH_SLOT, FIRST_TENSOR_SLOT = 0, 1, 3, 4

# The usual segment and section of each place.
SECTION_NAMES: dict[BufferPlace, tuple[str, str]] = {
    "tasks": ("__TEXT", "__text"),
    "weights": ("__TEXT", "__const"),
    "scratch": ("__DATA", "__bss"),
    "input": ("__FVMLIB", "__const"),
    "output": ("__FVMLIB", "__data"),
}
_PLACES: dict[tuple[str, str], BufferPlace] = {
    ("__INIT", "__text"): "tasks",
    **{names: place for place, names in SECTION_NAMES.items()},
}


@dataclass(frozen=True)
class Section:
    """A named range of a program's address space. `offset` is 0 if the file has no bytes of it."""

    segment: str
    name: str
    address: int
    size: int
    offset: int

    def __str__(self) -> str:
        return f"{self.segment},{self.name}"

    @property
    def holds_tasks(self) -> bool:
        return place_of(self) == "tasks"

    @property
    def holds_weights(self) -> bool:
        return place_of(self) == "weights"


def place_of(section: Section) -> BufferPlace | None:
    """Return what a section holds, or None if its name does not tell."""
    if section.segment.startswith("__KERN") and section.name.startswith("__kern"):
        return "weights"
    return _PLACES.get((section.segment, section.name))


@dataclass(frozen=True)
class Tensor:
    """An input or output. `shape` is N, C, H, W, and `strides` are theirs, in bytes."""

    name: str
    procedure: str
    direction: str
    element_type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Buffer(NamedTuple):
    """The memory that a base slot points into. The slot points `offset` bytes into `section`.

    An input or output has its `tensor`, and that tensor's `name`, if the file describes it.
    """

    place: BufferPlace
    name: str | None
    section: Section
    offset: int
    tensor: Tensor | None = None


@dataclass
class Stream:
    """Tasks that run in order.

    `offset` is their section's place in the file, and `slots` are base addresses. `buffers` says
    what each slot points into, where that is known. `layers` names the model's layers that a task
    computes, by the task's position in the stream. If the file has no table of slots, any buffers
    `are_inferred` from a convention.
    """

    name: str
    offset: int
    slots: Sequence[int] = ()
    tasks: list[Descriptor] = field(default_factory=list)
    buffers: Mapping[int, Buffer] = field(default_factory=dict)
    layers: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    are_inferred: bool = False

    @property
    def end(self) -> int:
        """The position after its last task."""
        return self.tasks[-1].start + self.tasks[-1].layout.size if self.tasks else 0


@dataclass
class DecodedStreams:
    """A file's streams in order, and its faults. A fault ends its own stream, and no other."""

    streams: list[Stream] = field(default_factory=list)
    faults: list[FormatError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    task_count: int = 0

    def add_stream(self, stream: Stream, tasks: Iterator[Descriptor]) -> bool:
        """Add a stream with the tasks that can be read, and return whether that is all of them."""
        self.streams.append(stream)
        try:
            for task in tasks:
                if self.task_count == MAX_TASKS:
                    raise FormatError(f"more than {MAX_TASKS} tasks, the limit", stream.offset)
                if task.layout.zero_heads:
                    check_task(task, stream.offset)
                self.task_count += 1
                stream.tasks.append(task)
        except FormatError as fault:
            self.faults.append(fault)
            return False
        return True

    def check_address_limit(self) -> None:
        """Raise FormatError if the tasks write more distinct addresses than the limit."""
        addresses: set[int] = set()
        for stream in self.streams:
            for layout in {task.layout for task in stream.tasks}:
                addresses.update(*(head.addresses for head in layout.heads))
                if len(addresses) > MAX_ADDRESSES:
                    cause = f"its tasks write more than {MAX_ADDRESSES} addresses, the limit"
                    raise FormatError(cause, stream.offset)

    def warn_of_cut_weights(self, file_size: int) -> None:
        """Warn that the file ends before its weights do. The tasks can be read without them."""
        self.warnings.append(
            f"it is cut off at offset {file_size:#x}, before the end of its weights"
        )

    def check_unused(self, section: TaskSection, start: int, end: int | None = None) -> None:
        """Record a fault unless these words, which no task holds, are zeros or openers."""
        end = len(section.words) + 1 if end is None else end  # a last, partial word too
        while (position := section.first_non_zero(start, end)) is not None:
            if section.schema.framing != "packed" or not opens_at(section, position):
                self.faults.append(section.unaccounted(position))
                return
            start = position + FRAME_WORDS


@dataclass
class Contents:
    """What a file holds, whichever kind of container it is."""

    container: str
    schema: Schema
    decoded: DecodedStreams
    sections: tuple[Section, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    compiler: str | None = None
    flags: tuple[str, ...] = ()
    anec: "Anec | None" = None
