"""Reads several fields of a task at once."""

from dataclasses import dataclass
from functools import lru_cache

from tdtools.descriptors.descriptor import Descriptor
from tdtools.descriptors.layouts import Layout
from tdtools.registers.fields import WORD_BITS
from tdtools.registers.names import FieldRef


def read_fields(task: Descriptor, names: tuple[str, ...]) -> tuple[int | None, ...]:
    """Return `task.get(name)` for each name. Tasks that agree in these fields share the work."""
    selection = _selection(task.layout, names)
    words = task.section[task.start + selection.first : task.start + selection.end]
    return _decode(selection, int.from_bytes(words, "little") & selection.mask)


@dataclass(frozen=True, eq=False, slots=True)
class _Selection:
    """Where some fields lie: `mask` has their bits in the words from `first` up to `end`."""

    layout: Layout
    values: tuple[FieldRef | None, ...]
    first: int
    end: int
    mask: int


@lru_cache(1 << 14)
def _selection(layout: Layout, names: tuple[str, ...]) -> _Selection:
    values = tuple(map(layout.schema.find, names))
    written = {
        value: layout.positions[value.word]
        for value in values
        if value and not value.in_head and value.word in layout.positions
    }
    first, last = min(written.values(), default=0), max(written.values(), default=-1)
    mask = sum(value.field.mask << (at - first) * WORD_BITS for value, at in written.items())
    return _Selection(layout, values, first, last + 1, mask)


@lru_cache(1 << 13)
def _decode(selection: _Selection, bits: int) -> tuple[int | None, ...]:
    task = Descriptor.from_bits(selection.layout, bits << selection.first * WORD_BITS)
    return tuple(task.read(value) if value else None for value in selection.values)
