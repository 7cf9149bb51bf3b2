"""The regions of memory that a container declares, and what they hold."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

BufferPlace = Literal["input", "output", "scratch", "weights", "tasks"]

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

    `name` is the tensor's, for an input or output of a container that names them.
    """

    place: BufferPlace
    name: str | None
    section: Section
    offset: int
