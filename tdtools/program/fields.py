"""Reads several fields of a task at once."""

from functools import lru_cache

from tdtools.descriptors.descriptor import Descriptor
from tdtools.descriptors.layouts import Layout
from tdtools.registers.fields import WORD_BITS


def read_fields(task: Descriptor, names: tuple[str, ...]) -> tuple[int | None, ...]:
    """Return `task.get(name)` for each name. Tasks that agree in these fields share the work."""
    mask = _mask(task.layout, names)
    return _decode(task.layout, names, mask and task.bits & mask)


@lru_cache(1 << 14)
def _mask(layout: Layout, names: tuple[str, ...]) -> int:
    """Return the bits of these fields, unnamed ones too, for a task read as one integer."""
    mask = 0
    for value in map(layout.schema.find, names):
        if value and not value.in_head and value.word in layout.positions:
            mask |= value.field.mask << layout.positions[value.word] * WORD_BITS
    return mask


@lru_cache(1 << 13)
def _decode(layout: Layout, names: tuple[str, ...], bits: int) -> tuple[int | None, ...]:
    return tuple(map(Descriptor.from_bits(layout, bits).get, names))
