"""A task descriptor as a view of its words. A field is decoded only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, wraps
from typing import Self, TypeVar

from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.registers.fields import WORD_BITS, WORD_BYTES, FieldRef, Word
from tdtools.programs.registers.vocabulary import text_for

Result = TypeVar("Result")


def words_of(data: bytes | bytearray) -> memoryview:
    """Return the whole words of `data` without a copy. Hosts are little-endian, like the format."""
    return memoryview(data)[: len(data) - len(data) % WORD_BYTES].cast("I")


class Descriptor:
    """The task that starts at word `start` of a section."""

    __slots__ = ("_bits", "layout", "section", "start")

    def __init__(self, layout: Layout, section: memoryview, start: int, bits: int = 0) -> None:
        self.layout = layout
        self.section = section
        self.start = start
        self._bits = bits

    @classmethod
    def from_bits(cls, layout: Layout, bits: int) -> Self:
        return cls(layout, words_of(bits.to_bytes(layout.size * WORD_BYTES, "little")), 0, bits)

    @property
    def words(self) -> memoryview:
        return self.section[self.start : self.start + self.layout.size]

    @property
    def bits(self) -> int:
        """The task as one integer, which one `&` with a layout's mask turns into a cache key."""
        if not self._bits:
            self._bits = int.from_bytes(self.words, "little")
        return self._bits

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
        position, read, _ = self.layout.reader(name)
        return read(self.section[self.start + position])

    def get_float(self, name: str) -> float | None:
        """Return the number in a floating-point field, or None if it has none."""
        position, read, field = self.layout.reader(name)
        bits = read(self.section[self.start + position])
        return None if bits is None else field.as_float(bits)

    def label(self, name: str) -> str | None:
        """Return the name of an enum field's value, if it has one."""
        position, read, field = self.layout.reader(name)
        number = read(self.section[self.start + position])
        return None if number is None else field.label(number)

    def describe(self, name: str) -> str:
        """Return a clause such as "ne.op_mode is bypass"."""
        if (number := self.get(name)) is None:
            return f"{name} is not written"
        return f"{name} is {text_for(self.layout.reader(name)[2], number)}"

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


def depends_on(
    wanted: Iterable[str] | Callable[[FieldRef], bool],
) -> Callable[[Callable[[Descriptor], Result]], Callable[[Descriptor], Result]]:
    """Cache a function of a task by the only values that it reads. It sees 0 in all the others.

    Layers repeat with other ids, tags and addresses, so it then runs once per kind of layer.
    `wanted` is a test of a value, or names fields, arrays, registers and blocks.
    """
    is_wanted = wanted if callable(wanted) else among(wanted)

    @lru_cache(1 << 12)
    def word_mask(word: Word) -> int:
        return sum(each.field.mask for each in (*word.fields, word.unnamed) if is_wanted(each))

    @lru_cache(1 << 12)
    def mask(layout: Layout) -> int:
        return sum(word_mask(word) << at * WORD_BITS for word, at in layout.positions.items())

    def decorate(compute: Callable[[Descriptor], Result]) -> Callable[[Descriptor], Result]:
        @lru_cache(1 << 14)  # more than the tasks of the largest real program
        def result(layout: Layout, bits: int) -> Result:
            return compute(Descriptor.from_bits(layout, bits))

        return wraps(compute)(lambda task: result(task.layout, task.bits & mask(task.layout)))

    return decorate


def among(names: Iterable[str]) -> Callable[[FieldRef], bool]:
    """Return a test of whether a value is named, or its register or block is.

    A block does not stand for its values that follow from a task's position.
    """
    known = frozenset(names)

    def is_named(value: FieldRef) -> bool:
        register = value.word.register
        is_in_block = register.block in known and not value.field.positional
        return is_in_block or not known.isdisjoint(
            [value.array, register.full_name, *value.aliases]
        )

    return is_named
