"""A task descriptor as a view of its words. A field is decoded only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import count, takewhile
from typing import NamedTuple, Self, TypeVar

from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.registers.fields import WORD_BITS, WORD_BYTES, FieldRef, Word
from tdtools.programs.registers.maps import RegisterMap

Result = TypeVar("Result")


def words_of(data: bytes | bytearray) -> memoryview:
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

    def get_float(self, name: str) -> float | None:
        """Return the number in a floating-point field, or None if it has none."""
        value, bits = self.layout.schema.find(name), self.get(name)
        return None if value is None or bits is None else value.field.as_float(bits)

    def label(self, name: str) -> str | None:
        """Return the name of an enum field's value, if it has one."""
        value = self.layout.schema.find(name)
        number = None if value is None else self.read(value)
        return None if value is None or number is None else value.field.label(number)

    def describe(self, name: str) -> str:
        """Return a clause such as "ne.op_mode is bypass"."""
        number = self.get(name)
        return f"{name} is {'not written' if number is None else self.label(name) or number}"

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

    __slots__ = ("declared", "mask")
    declared: dict[str, FieldRef]
    mask: int

    def read(self, value: FieldRef) -> int | None:
        if not value.in_head and value.name not in self.declared:
            raise AssertionError(f"{value.array} is read, but depends_on does not declare it")
        return super().read(value)

    def get(self, name: str) -> int | None:
        value = self.declared.get(name)
        return Descriptor.read(self, value) if value else Descriptor.get(self, name)

    def written(self) -> Iterator[tuple[FieldRef, int]]:
        raise AssertionError("every field is read, but depends_on declares only some")


class _Mask(NamedTuple):
    """The bits of some fields, in a task's words from `first` up to `end`."""

    first: int
    end: int
    bits: int


def depends_on(
    names: Iterable[str],
) -> Callable[[Callable[[Descriptor], Result]], Callable[[Descriptor], Result]]:
    """Cache a function of a task by the only fields that it reads (arrays without an index).

    Layers repeat with other ids, tags and addresses, so it then runs once per kind of layer.
    Reading a field that `names` lacks raises AssertionError.
    """
    wanted = tuple(names)

    @lru_cache(1 << 6)
    def fields_in(schema: RegisterMap) -> dict[str, FieldRef]:
        return {value.name: value for name in wanted for value in _elements(schema, name)}

    @lru_cache(1 << 14)
    def mask_of(layout: Layout) -> _Mask:
        bits = 0
        for value in fields_in(layout.schema).values():
            if not value.in_head and value.word in layout.positions:
                bits |= value.field.mask << layout.positions[value.word] * WORD_BITS
        first = ((bits & -bits or 1).bit_length() - 1) // WORD_BITS
        return _Mask(first, -(-bits.bit_length() // WORD_BITS), bits >> first * WORD_BITS)

    def decorate(compute: Callable[[Descriptor], Result]) -> Callable[[Descriptor], Result]:
        @lru_cache(1 << 12)
        def compute_from(layout: Layout, bits: int) -> Result:
            first, _, mask = mask_of(layout)
            task = _MaskedDescriptor.from_bits(layout, bits << first * WORD_BITS)
            task.declared, task.mask = fields_in(layout.schema), mask << first * WORD_BITS
            return compute(task)

        def cached(task: Descriptor) -> Result:
            first, end, bits = mask_of(task.layout)
            if type(task) is _MaskedDescriptor and bits << first * WORD_BITS & ~task.mask:
                raise AssertionError(f"depends_on does not declare what {compute.__name__} reads")
            words = task.section[task.start + first : task.start + end]
            return compute_from(task.layout, int.from_bytes(words, "little") & bits)

        return cached

    return decorate


def _elements(schema: RegisterMap, name: str) -> Iterator[FieldRef]:
    """Return the field of that name, or each element of the array, if the generation has it."""
    elements = takewhile(bool, (schema.find(f"{name}[{index}]") for index in count()))
    return filter(None, [schema.find(name), *elements])
