"""A task descriptor as a view of its words. A field is decoded only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Self, TypeVar

from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.registers.fields import WORD_BITS, WORD_BYTES, FieldRef, Word

Result = TypeVar("Result")


def words_of(data: bytes) -> memoryview:
    """Return the whole words of `data` without a copy. Hosts are little-endian, like the format."""
    return memoryview(data)[: len(data) - len(data) % WORD_BYTES].cast("I")


class Descriptor:
    """The task that starts at word `start` of a section."""

    __slots__ = ("layout", "section", "start")

    def __init__(self, layout: Layout, section: memoryview, start: int) -> None:
        self.layout = layout
        self.section = section
        self.start = start

    @classmethod
    def from_bits(cls, layout: Layout, bits: int) -> Self:
        return cls(layout, words_of(bits.to_bytes(layout.size * WORD_BYTES, "little")), 0)

    @property
    def words(self) -> memoryview:
        return self.section[self.start : self.start + self.layout.size]

    @property
    def bits(self) -> int:
        """The task as one integer, which one `&` with a layout's mask turns into a cache key."""
        return int.from_bytes(self.section[self.start : self.start + self.layout.size], "little")

    def read(self, value: FieldRef) -> int | None:
        """Return what the task writes, or else the default, or else None."""
        if value.in_head:
            return self.layout.head_values.get(value)
        position = self.layout.positions.get(value.word)
        if position is None:
            return value.default
        return value.read(self.section[self.start + position])

    def get(self, name: str) -> int | None:
        """Return what `read` does for a name, or None if the generation lacks it."""
        value = self.layout.schema.find(name)
        return None if value is None else self.read(value)

    def label(self, name: str) -> str | None:
        """Return the name of an enum field's value, if it has one."""
        value = self.layout.schema.find(name)
        number = None if value is None else self.read(value)
        return None if value is None or number is None else value.field.label(number)

    def written(self) -> Iterator[tuple[FieldRef, int]]:
        """Yield the header's values and those of the written registers, in the task's order."""
        for word, position in self.layout.positions.items():
            yield from decode_word(word, self.section[self.start + position])
        yield from self.layout.head_values.items()


@lru_cache(1 << 13)
def decode_word(word: Word, raw: int) -> tuple[tuple[FieldRef, int], ...]:
    """Return the values of a word's fields, and then its unnamed bits if any are set."""
    unnamed = (word.unnamed,) if raw & word.register.unnamed.mask else ()
    return tuple((value, value.read(raw)) for value in word.fields + unnamed)


class _MaskedDescriptor(Descriptor):
    """A task of which only some fields are left. The others would read as 0, so they raise."""

    __slots__ = ("declared",)
    declared: frozenset[str]

    def read(self, value: FieldRef) -> int | None:
        if not value.in_head and value.array not in self.declared:
            raise AssertionError(f"{value.array} is read, but depends_on does not declare it")
        return super().read(value)

    def written(self) -> Iterator[tuple[FieldRef, int]]:
        raise AssertionError("every field is read, but depends_on declares only some")


def depends_on(
    names: Iterable[str],
) -> Callable[[Callable[[Descriptor], Result]], Callable[[Descriptor], Result]]:
    """Cache a function of a task by the only fields that it reads (arrays without an index).

    Layers repeat with other ids, tags and addresses, so it then runs once per kind of layer.
    Reading a field that `names` lacks raises AssertionError.
    """
    wanted = frozenset(names)

    def decorate(compute: Callable[[Descriptor], Result]) -> Callable[[Descriptor], Result]:
        @lru_cache(1 << 14)
        def mask_of(layout: Layout) -> int:
            return layout.mask(lambda value: value.array in wanted)

        @lru_cache(1 << 12)
        def compute_from(layout: Layout, bits: int) -> Result:
            task = _MaskedDescriptor.from_bits(layout, bits)
            task.declared = wanted
            return compute(task)

        def cached(task: Descriptor) -> Result:
            mask = mask_of(task.layout)
            return compute_from(task.layout, mask and task.bits & mask)

        return cached

    return decorate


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
