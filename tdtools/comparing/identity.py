"""What is left of a task without the values that follow from its position."""

from functools import lru_cache

from tdtools.descriptors.descriptor import Descriptor, depends_on
from tdtools.descriptors.layouts import Layout
from tdtools.program.lanes import active_lanes
from tdtools.registers.fields import WORD_BITS

_LANE_BASE = "kernel_dma.coeff_base"


class Identities:
    """Numbers tasks, so that those that do the same work get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[Layout, int], int] = {}
        self._keys: list[tuple[Layout, int]] = []

    def number(self, task: Descriptor) -> int:
        kept, bases_move = _position_in(task.layout)
        key = task.layout, (task.bits & kept) - (_common_base(task) if bases_move else 0)
        number = self._numbers.setdefault(key, len(self._keys))
        if number == len(self._keys):
            self._keys.append(key)
        return number

    def task(self, number: int) -> Descriptor:
        """The task of that number, with all that follows from position set to 0."""
        return Descriptor.from_bits(*self._keys[number])


@lru_cache(1 << 14)
def _position_in(layout: Layout) -> tuple[int, bool]:
    """The bits that do not follow from position, and whether the lanes' bases partly do."""
    kept = ~layout.mask(lambda value: value.field.positional is True)
    return kept, layout.schema.values[f"{_LANE_BASE}[0]"].field.positional == "common part"


@depends_on([_LANE_BASE, "kernel_dma.coeff_enable"])
def _common_base(task: Descriptor) -> int:
    """The lowest base of an active lane, in the bits of every active lane's base."""
    lanes = active_lanes(task)
    lowest, bits = min((lane.base for lane in lanes), default=0), 0
    for lane in lanes:
        value = task.layout.schema.values[f"{_LANE_BASE}[{lane.core}]"]
        if (position := task.layout.positions.get(value.word)) is not None:
            bits |= lowest // value.field.scale << value.field.lsb + position * WORD_BITS
    return bits
