"""Which weights a task streams, and from where."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from tdtools.descriptors.descriptor import Descriptor, depends_on
from tdtools.descriptors.layouts import Layout


class Lane(NamedTuple):
    """One core's weight transfer, in bytes. `base` counts from the task's weight location."""

    core: int
    base: int
    size: int


@depends_on(f"kernel_dma.coeff_{name}" for name in ("enable", "base", "size"))
def active_lanes(task: Descriptor) -> tuple[Lane, ...]:
    """Return the lanes that are enabled."""

    def read(name: str, core: int) -> int:
        return task.get(f"kernel_dma.coeff_{name}[{core}]") or 0

    cores = range(task.layout.schema.lane_count)
    return tuple(Lane(i, read("base", i), read("size", i)) for i in cores if read("enable", i))


@lru_cache(1 << 12)
def lane_span(lanes: tuple[Lane, ...]) -> tuple[int, int]:
    """Return where the first of these lanes starts and where the last ends."""
    return min(lane.base for lane in lanes), max(lane.base + lane.size for lane in lanes)


def weight_source(task: Descriptor) -> tuple[int, int] | None:
    """Return the base slot that the lanes read from and the offset in it, if a slot is named."""
    return _source_reader(task.layout)(task)


@lru_cache(1 << 14)
def _source_reader(layout: Layout) -> Callable[[Descriptor], tuple[int, int] | None]:
    find = layout.schema.find
    base, base_hi = find("kernel_dma.kernel_base"), find("kernel_dma.kernel_base_hi")
    slot = layout.head_values.get(base.word.slot) if base else None

    def from_packet(task: Descriptor) -> tuple[int, int] | None:
        if base is None or slot is None:
            return None
        return slot, (task.read(base) or 0) + ((base_hi and task.read(base_hi)) or 0)

    def from_header(task: Descriptor) -> tuple[int, int] | None:
        enabled = task.get("header.kernel0_slot_enable")
        return (task.get("header.kernel0_slot") or 0, 0) if enabled else None

    return from_packet if base else from_header
