"""The header of an .anec, and where it puts the parts of the file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from construct import Int32ul, Int64ul, Struct

from tdtools.programs.containers.contents import TASK_SLOT

SLOT_COUNT = 32
SCRATCH_SLOTS = (2, 3)
# The units that slots are counted in: anecc's, and then that of hwxv2-to-anec.py.
TILE_SIZES = (0x4000, 0x200)
EARLY_BODY, LATE_BODY = 0x800, 0x1000
_WEIGHT_ALIGNMENTS = {"linked": 16, "packed": 64}

_TENSOR = Struct("shape" / Int64ul[4], "channel_stride" / Int64ul, "row_stride" / Int64ul)
HEADER = Struct(
    "body_bytes" / Int64ul,
    "first_task_bytes" / Int32ul,
    "task_count" / Int32ul,
    "task_bytes" / Int64ul,
    "weight_bytes" / Int64ul,
    "input_count" / Int32ul,
    "output_count" / Int32ul,
    "tiles" / Int32ul[SLOT_COUNT],
    "tensors" / _TENSOR[SLOT_COUNT],
)


@dataclass(frozen=True)
class Anec:
    """An .anec's header, as HEADER parses it, and the offsets in the file of its parts.

    `weights` is where the driver looks for them, and `stored_weights` is where they seem to begin.
    `targets` are the generations that the tasks fit. `header_slots` maps each tensor's slot in the
    tasks to its slot in the header, which is the same unless the converter renumbered the header.
    """

    header: Any
    tile_bytes: int
    body: range
    tasks: range
    weights: range
    stored_weights: int
    is_stripped: bool
    targets: tuple[str, ...]
    header_slots: Mapping[int, int] = field(default_factory=dict)

    def slot_bytes(self, slot: int) -> int:
        """Return the size that the header gives one of its slots."""
        return int(self.header.tiles[slot]) * self.tile_bytes

    @property
    def sizes(self) -> dict[str, int]:
        """The header's sizes and counts by name, apart from those of the slots."""
        names = ("body_bytes", "task_bytes", "first_task_bytes", "task_count")
        stated = {name: self.header[name] for name in (*names, "input_count", "output_count")}
        return stated | {"tile_bytes": self.tile_bytes}

    @property
    def slot_sizes(self) -> dict[int, int]:
        """The bytes of each slot of the header that has any."""
        return {slot: size for slot in range(SLOT_COUNT) if (size := self.slot_bytes(slot))}

    @property
    def facts(self) -> dict[str, int]:
        """All those sizes, named in words."""
        slots = {f"slot {slot} bytes": size for slot, size in self.slot_sizes.items()}
        return {name.replace("_", " "): size for name, size in self.sizes.items()} | slots


def tiles_for(size: int, tile_bytes: int = TILE_SIZES[0]) -> int:
    """Return the number of tiles that hold `size` bytes."""
    return -(-size // tile_bytes)


def weight_offset(task_bytes: int, framing: str) -> int:
    """Return how far into the body the driver puts slot 1."""
    return task_bytes + -task_bytes % _WEIGHT_ALIGNMENTS[framing]


def tile_bytes_of(header: Any) -> int:
    """Return the unit of a header's slots: the one that gives the body's size, or the tensors'."""
    sizes = [each.shape[0] * each.shape[1] * each.channel_stride for each in header.tensors]
    sizes[TASK_SLOT] = header.body_bytes

    def agreement(unit: int) -> tuple[bool, int]:
        agrees = [tiles_for(size, unit) == n for size, n in zip(sizes, header.tiles, strict=True)]
        return agrees[TASK_SLOT], sum(agrees)

    return max(TILE_SIZES, key=agreement)
