"""The regions of memory that a container declares, and what they hold."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

_TASK_SECTIONS = (("__TEXT", "__text"), ("__INIT", "__text"))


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
        return (self.segment, self.name) in _TASK_SECTIONS

    @property
    def holds_weights(self) -> bool:
        in_kernel_segment = self.segment.startswith("__KERN") and self.name.startswith("__kern")
        return in_kernel_segment or (self.segment, self.name) == ("__TEXT", "__const")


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
    """The memory that a base slot points into. The slot points `offset` bytes into `section`."""

    place: Literal["input", "output", "scratch", "weights", "tasks"]
    name: str | None
    section: Section
    offset: int
