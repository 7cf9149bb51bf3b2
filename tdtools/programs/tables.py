"""The look-up table, with which the cores apply any activation but ReLU: its place and layout."""

import struct
from typing import NamedTuple

from tdtools.errors import RunError
from tdtools.programs.lanes import TABLE_BYTES, looks_up, table_source, weight_source
from tdtools.programs.program import Task, descriptor_of

KNOTS = 33
# The knot at which the argument is 0, in the modes where that is not the first.
_ZERO_KNOTS = {0x01: 16, 0x02: 32}
# Modes of this family work on the magnitude, and give the result the input's sign.
_ODD_FAMILY = 0x6


class Table(NamedTuple):
    """A table's halfwords. Each pair is for the lower side and the upper.

    At or beyond the `limits`, the result is that of `beyond`. Outside the knots, it follows the
    slope and the intercept of `lines`. The knots lie 2 ** -`shift` apart.
    """

    limits: tuple[float, ...]
    beyond: tuple[float, ...]
    knots: tuple[float, ...]
    lines: tuple[tuple[float, ...], ...]
    shift: int
    mode: int

    @classmethod
    def parse(cls, data: bytes) -> "Table":
        words = struct.unpack_from("<41ehH", data)
        return cls(words[:2], words[2:4], words[4:37], (words[37:39], words[39:41]), *words[41:])

    @property
    def is_odd(self) -> bool:
        return self.mode >> 4 == _ODD_FAMILY

    @property
    def zero_knot(self) -> int:
        return _ZERO_KNOTS.get(self.mode, 0)


def lane_source(task: Task) -> tuple[int, int]:
    """Return the slot and the offset that a task's lanes count from."""
    if not task.lanes:
        raise RunError(
            "it needs weights or a table, but kernel_dma.coeff_enable is 0 in every lane"
        )
    if not (source := weight_source(descriptor_of(task))):
        raise RunError("its lanes name no slot")
    return source


def table_place(task: Task) -> tuple[int, int] | None:
    """Return the slot and the offset of a task's look-up table, if it uses one."""
    descriptor = descriptor_of(task)
    if not looks_up(descriptor):
        return None
    if descriptor.get("kernel_dma.lut_enable"):
        if not (source := table_source(descriptor)):
            raise RunError("kernel_dma.lut_enable is 1, but kernel_dma.lut_base names no slot")
        return source
    (slot, offset), (core, base, size) = lane_source(task), task.lanes[0]
    if size < TABLE_BYTES:
        raise RunError(f"kernel_dma.coeff_size[{core}] is {size:#x}, which is less than a table")
    return slot, offset + base
