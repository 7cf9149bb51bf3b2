"""Encodes a task from named values."""

import struct
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, cast

from tdtools.errors import BuildError
from tdtools.programs.descriptors.descriptor import Descriptor, words_of
from tdtools.programs.descriptors.framing import largest_task
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import SLOT_LSB, Layout, Write
from tdtools.programs.registers.fields import SLOT, FieldRef, Word
from tdtools.programs.registers.vocabulary import Given, fields_named, number_for

FieldValues = Mapping[str, Given]
HeadValues = tuple[tuple[FieldRef, int], ...]

HIGH_WORD = "_hi"
# The order in which Apple's compiler writes the blocks, which is that of the data's way.
_BLOCKS = ("kernel_dma", "common", "tile_dma_src", "l2", "pe", "ne", "tile_dma_dst")
_ODD_BITS = 1 << 30 | 3 << 21
_SLOT_BITS = SLOT.mask << SLOT_LSB


class TaskDraft:
    """A task's words while values are given, in the order in which they were first named.

    `masks` has the bits that were given, and `heads` the values that go into the packets' heads.
    """

    __slots__ = ("heads", "masks", "words")

    def __init__(self) -> None:
        self.words: dict[Word, int] = {}
        self.masks: dict[Word, int] = {}
        self.heads: dict[FieldRef, int] = {}

    def assign(self, schema: Schema, name: str, given: Given) -> None:
        """Give a value to a name of the vocabulary. Raises BuildError."""
        for ref in fields_named(schema, name):
            try:
                number = number_for(ref, given)
            except BuildError as error:
                cause = str(error)
                is_named = cause.startswith(f"{name} ")
                raise BuildError(cause if is_named else f"{name}: {cause}") from None
            self.set(ref, number)

    def set(self, ref: FieldRef, number: int) -> None:
        """Give a field a number that fits it. Raises BuildError if it has been given another."""
        if ref.in_head:
            self._merge(ref.word, 0, 0)
            self._set_head(ref, number)
        else:
            self._merge(ref.word, ref.field.mask, ref.replace(0, number))

    def has(self, ref: FieldRef) -> bool:
        """Return whether a field has been given a number."""
        if ref.in_head:
            return ref in self.heads
        return bool(self.masks.get(ref.word, 0) & ref.field.mask)

    def get(self, ref: FieldRef) -> int:
        """Return the number that a field has been given, or else its default, or else 0."""
        if ref.in_head:
            return self.heads.get(ref, 0)
        return ref.read(self.words.get(ref.word, ref.word.register.blank))

    def imply(self, ref: FieldRef, number: int) -> None:
        """Give a field a number, unless it has been given one."""
        if not self.has(ref):
            self.set(ref, number)

    def replace(self, ref: FieldRef, number: int) -> None:
        """Give a field a number, in place of any that it has been given."""
        self.heads.pop(ref, None)
        if ref.word in self.masks and not ref.in_head:
            self.masks[ref.word] &= ~ref.field.mask
        self.set(ref, number)

    def update(self, other: "TaskDraft") -> None:
        """Add the values of another draft."""
        if self.words.keys().isdisjoint(other.words):
            self.words |= other.words
            self.masks |= other.masks
        else:
            for word, mask in other.masks.items():
                self._merge(word, mask, other.words[word] & mask)
        for ref, number in other.heads.items():
            self._set_head(ref, number)

    def _merge(self, word: Word, mask: int, bits: int) -> None:
        raw, given = self.words.get(word, word.register.blank), self.masks.get(word, 0)
        if clash := (raw ^ bits) & mask & given:
            name = next(ref.name for ref in (*word.fields, word.unnamed) if ref.field.mask & clash)
            raise BuildError(f"{name} is given two values")
        self.words[word], self.masks[word] = raw & ~mask | bits, given | mask

    def _set_head(self, ref: FieldRef, number: int) -> None:
        if self.heads.setdefault(ref, number) != number:
            raise BuildError(f"{ref.name} is given two values")

    def settle_header(self, schema: Schema) -> int:
        """Turn the header's optional word on if it is named, and return the header's words."""
        switch, optional = schema.values["header.dependency_enable"], schema.header[-1]
        self.imply(switch, optional in self.words)
        is_extended = switch.read(self.words[switch.word])
        if optional in self.words and not is_extended:
            raise BuildError(f"{optional.name} needs header.dependency_enable to be 1")
        return schema.header_words + is_extended

    def encode(self, layout: Layout, overwritten: Mapping[int, int] = {}) -> bytes:
        """Return the task's bytes. `overwritten` has the words that later writes replace."""
        pack, words, blanks = _template(layout)
        numbers: list[Any] = list(map(self.words.get, words, blanks))
        for position, number in overwritten.items():
            numbers[position] = number
        if size := layout.schema.values.get("header.task_size"):
            position = layout.positions[size.word]
            numbers[position] = size.replace(numbers[position], layout.size)
        return pack(*numbers)


def encode_task(schema: Schema, values: FieldValues) -> bytes:
    """Return a task that writes the named values' registers, with blocks in the order named."""
    draft = TaskDraft()
    for name, given in values.items():
        draft.assign(schema, name, given)
    header_words = draft.settle_header(schema)
    return draft.encode(layout_for(schema, header_words, draft.words, tuple(draft.heads.items())))


def with_values(task: Descriptor, values: Mapping[str, int]) -> Descriptor:
    """Return a task with other numbers in some fields. Its packets stay, if they write them all."""
    layout, find = task.layout, task.layout.schema.find
    changes = {ref: n for name, n in values.items() if (ref := find(name)) and task.read(ref) != n}
    if missing := frozenset(ref.word for ref in changes) - layout.positions.keys():
        draft = TaskDraft()
        draft.words = {word: task.words[at] for word, at in layout.positions.items()}
        layout = _widened(layout, frozenset(missing))
        words = words_of(bytearray(draft.encode(layout)))
    else:
        words = words_of(bytearray(task.words))
    for ref, number in changes.items():
        at, number = layout.positions[ref.word], ref.field.number(number)
        if ref.field is SLOT:
            at = max(start for start, _ in layout.packets() if start < at)
            words[at] = words[at] & ~_SLOT_BITS | number << SLOT_LSB
        else:
            words[at] = ref.replace(words[at], number)
    if any(ref.in_head for ref in changes):
        heads = (words[at] for at, _ in layout.packets())
        layout = cast(Schema, layout.schema).layout((layout.header_words, *heads))
    return Descriptor(layout, words, 0)


@lru_cache(1 << 10)
def _widened(layout: Layout, more: frozenset[Word]) -> Layout:
    schema = cast(Schema, layout.schema)
    words = in_usual_order(schema, [*layout.positions, *more])
    return layout_for(schema, layout.header_words, words, tuple(layout.head_values.items()))


def in_usual_order(schema: Schema, words: Iterable[Word]) -> list[Word]:
    """Return some words with their blocks in the order of Apple's compiler."""
    bases = [schema.blocks[name].base for name in _BLOCKS if name in schema.blocks]

    def rank(word: Word) -> tuple[int, int]:
        base = block_base(schema, word)
        return bases.index(base) if base in bases else len(bases), base

    return sorted(words, key=rank)


def layout_for(
    schema: Schema, header_words: int, words: Iterable[Word], heads: HeadValues
) -> Layout:
    """Return the layout that writes these registers, as Apple's compiler would pack them.

    Blocks come in the order first named. Registers with a slot follow, in the order of `heads`.
    """
    values = dict(heads)
    if any(ref.word.in_header for ref in values):
        raise BuildError("a header word is in no packet, so it has no slot or head bits")
    relocated = [ref.word for ref in values if ref.field is SLOT]
    bases = {word: block_base(schema, word) for word in words if not word.in_header}
    order = list(dict.fromkeys(bases.values()))
    plain = sorted(bases.keys() - relocated, key=lambda w: (order.index(bases[w]), w.address))
    writes = tuple(_write(schema, word, values) for word in (*plain, *relocated))
    return checked_layout(schema, header_words, _heads_for(schema, writes))


@lru_cache(1 << 10)
def _heads_for(schema: Schema, writes: tuple[Write, ...]) -> tuple[int, ...]:
    return schema.packets.heads_for(writes)


def checked_layout(schema: Schema, header_words: int, heads: Iterable[int]) -> Layout:
    """Return the layout of these head words, or raise BuildError if no task can be that long."""
    layout, size = schema.layout((header_words, *heads)), schema.values.get("header.task_size")
    largest = size.field.values[-1] if size else largest_task(schema)
    if layout.size > largest:
        cause = f"{schema.target} allows {largest}"
        raise BuildError(f"a task of {layout.size} words is too long: {cause}")
    return layout


def block_base(schema: Schema, word: Word) -> int:
    """Return the base of the block that a word lies in, even if no register is known there."""
    return max((b.base for b in schema.blocks.values() if b.base <= word.address), default=0)


def _write(schema: Schema, word: Word, heads: Mapping[FieldRef, int]) -> Write:
    slot, odd_bits = heads.get(word.slot), heads.get(word.head_bits, 0)
    if (slot is not None or word.head_bits in heads) and not schema.packets.has_masks:
        raise BuildError(f"{word.name}: the packets of {schema.target} have no slot or spare bits")
    if odd_bits & ~(_ODD_BITS | (_SLOT_BITS if slot is None else 0)):
        raise BuildError(f"{word.name}: {odd_bits:#x} is not within a packet head's spare bits")
    if word.address not in schema.packets.addresses:
        raise BuildError(f"{word.name}: no packet of {schema.target} can reach this address")
    if not word.known:
        _check_not_foreign(schema, word)
    return Write(word.address, slot, odd_bits, word.register.name.endswith(HIGH_WORD))


def _check_not_foreign(schema: Schema, word: Word) -> None:
    """Refuse an address that is a register only in a block which lies elsewhere in `schema`."""
    base = block_base(schema, word)
    if any(block_base(schema, w) == base for w in schema.words if w.address > word.address):
        return  # a gap between the registers of a block
    theirs = [(other, w) for other in schema.others() if (w := other.word_at(word.address)).known]
    if not theirs or any(block_base(other, w) == base for other, w in theirs):
        return
    other, meant = theirs[0]
    cause = f"{word.name}: this address is in no block of {schema.target}"
    if not meant.named:
        raise BuildError(f"{cause}; tasks of {other.target} write it")
    advice = ", so write that name" if schema.find(meant.name) else ""
    raise BuildError(f"{cause}; it is {meant.name} on {other.target}{advice}")


@lru_cache(1 << 10)
def _template(layout: Layout) -> tuple[Callable[..., bytes], list[Any], list[int]]:
    """Return the packer of a layout's words, the register at each position, and each blank word."""
    words: list[Word | None] = [None] * layout.size
    blanks = [0] * layout.size
    for word, position in layout.positions.items():
        words[position], blanks[position] = word, word.register.blank
    for (position, _), head in zip(layout.packets(), layout.head_words, strict=True):
        blanks[position] = head
    return struct.Struct(f"<{layout.size}I").pack, words, blanks
