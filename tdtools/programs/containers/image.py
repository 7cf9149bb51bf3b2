"""A program that is about to be written: its encoded tasks, and what their slots point into."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tdtools.errors import BuildError
from tdtools.programs.containers.contents import (
    FIRST_TENSOR_SLOT,
    SCRATCH_SLOT,
    WEIGHT_SLOT,
    BufferPlace,
    Tensor,
)
from tdtools.programs.descriptors.framing import OPENER, join_linked, join_packed
from tdtools.programs.descriptors.generations import Schema

Content = Callable[[], Iterable[bytes]]


@dataclass(eq=False)
class Region:
    """A range of memory. Only weights have `content`, and those of a stripped file have none.

    `names` are its segment and section, if those are not the usual ones for its place.
    """

    place: BufferPlace
    size: int
    content: Content | None = None
    names: tuple[str, str] | None = None


class Binding(NamedTuple):
    """A slot that points `offset` bytes into a region. An h19 file has regions with no slot."""

    slot: int | None
    region: Region
    offset: int = 0
    tensor: Tensor | None = None

    @classmethod
    def unbound(cls, tensor: Tensor) -> "Binding":
        """Return a tensor in a region of its own, with no slot yet."""
        place: BufferPlace = "input" if tensor.direction == "input" else "output"
        return cls(None, Region(place, extent_of(tensor)), 0, tensor)


@dataclass
class StreamPlan:
    """The encoded tasks of one stream, with its procedure's name and the segment to put it in.

    `layers` and `gaps` go by a task's position. `opener` is None for the container's usual one,
    and in a bare stream, `gap` zero bytes come before it.
    """

    name: str
    tasks: Sequence[bytes]
    segment: str = "__TEXT"
    bindings: Sequence[Binding] = ()
    layers: dict[int, tuple[str, ...]] = field(default_factory=dict)
    gaps: dict[int, int] = field(default_factory=dict)
    opener: bytes | None = None
    gap: int = 0

    def joined(self, schema: Schema, usual_opener: bytes = OPENER) -> bytes:
        """Return the stream's bytes."""
        if not self.tasks:
            raise BuildError(f"procedure {self.name} has no tasks")
        if schema.framing == "linked":
            return join_linked(schema, self.tasks, self.gaps)
        return join_packed(
            self.tasks, self.gaps, usual_opener if self.opener is None else self.opener
        )


@dataclass
class Image:
    """All that a file is written from. A container leaves out what its format cannot hold.

    `compiler` has a .hwx's compiler and then its flags. `layout` has the settings in which an
    .anec or a bare stream differs from the usual one.
    """

    schema: Schema
    streams: Sequence[StreamPlan]
    compiler: Sequence[str] = ()
    layout: Mapping[str, int] = field(default_factory=dict)

    @property
    def bindings(self) -> list[Binding]:
        return [binding for stream in self.streams for binding in stream.bindings]

    @property
    def regions(self) -> list[Region]:
        return list(dict.fromkeys(binding.region for binding in self.bindings))


def with_usual_slots(bindings: Iterable[Binding]) -> list[Binding]:
    """Return the bindings with the slots of a built file: 1, 3, and then the tensors in order."""
    tensors, fixed = count(FIRST_TENSOR_SLOT), {"weights": WEIGHT_SLOT, "scratch": SCRATCH_SLOT}
    return [each._replace(slot=fixed.get(each.region.place) or next(tensors)) for each in bindings]


def extent_of(tensor: Tensor) -> int:
    """Return the bytes that a tensor takes, with the padding after its last row."""
    return max(length * stride for length, stride in zip(tensor.shape, tensor.strides, strict=True))
