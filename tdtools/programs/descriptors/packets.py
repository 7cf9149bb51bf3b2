"""Packets, which are a head word and the values of its registers, and the layout that they give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import construct as c

from tdtools.programs.registers.fields import SLOT, WORD_BITS, WORD_BYTES, Field, FieldRef, Word
from tdtools.programs.registers.maps import RegisterMap

RUN, RELOCATED, MASKED = "run", "relocated", "masked"
LONGEST_RUN = 64
MASK_BITS = 16
SLOT_LSB = 23  # in the head of a relocated run

_COUNT: c.Construct[int, int] = c.ExprAdapter(c.BitsInteger(6), c.obj_ + 1, c.obj_ - 1)
_WORD_ADDRESS: c.Construct[int, int] = c.ExprAdapter(
    c.BitsInteger(15), c.obj_ * WORD_BYTES, c.obj_ // WORD_BYTES
)
_LINKED_HEAD = c.ByteSwapped(
    c.BitStruct("kind" / c.Computed(RUN), "count" / _COUNT, "address" / c.BitsInteger(26))
)
_PACKED_HEAD = c.Select(
    c.ByteSwapped(
        c.BitStruct(
            c.Const(0, c.Bit),
            "bit30" / c.Default(c.Bit, 0),
            "kind" / c.Mapping(c.Bit, {RUN: 0, RELOCATED: 1}),
            "slot" / c.Default(c.BitsInteger(6), 0),
            "bit21" / c.Default(c.BitsInteger(2), 0),
            "count" / _COUNT,
            "address" / _WORD_ADDRESS,
        )
    ),
    c.ByteSwapped(
        c.BitStruct(
            "kind" / c.Mapping(c.Bit, {MASKED: 1}),
            "mask" / c.BitsInteger(MASK_BITS),
            "address" / _WORD_ADDRESS,
        )
    ),
)


class Head(NamedTuple):
    """What a head word means. `odd_bits` are those that are set but have no known use."""

    kind: str
    addresses: tuple[int, ...]
    slot: int | None
    odd_bits: int


# In both framings, a head word of 0 writes one value to address 0.
ZERO_HEAD = Head(RUN, (0,), None, 0)


class Write(NamedTuple):
    """A register to put in a packet. `is_high_word` marks the upper half of an address."""

    address: int
    slot: int | None = None
    odd_bits: int = 0
    is_high_word: bool = False


def _addresses(head: Mapping[str, Any]) -> tuple[int, ...]:
    if head["kind"] == MASKED:
        steps = [0, *(bit + 1 for bit in range(MASK_BITS) if head["mask"] >> bit & 1)]
    else:
        steps = list(range(head["count"]))
    return tuple(head["address"] + step * WORD_BYTES for step in steps)


@dataclass(frozen=True)
class PacketFormat:
    """The packets of one framing."""

    head: c.Construct[Any, Any]
    addresses: range
    has_masks: bool

    @cached_property
    def struct(self) -> c.Construct[Any, Any]:
        words = c.Array(lambda packet: len(_addresses(packet.head)), c.Int32ul)
        return c.Struct("head" / self.head, "words" / words)

    @cached_property
    def read_head(self) -> Callable[[int], Head]:
        """The function from a head word to its meaning. It caches, as models repeat heads."""

        @lru_cache(1 << 14)
        def read(word: int) -> Head:
            head = self.head.parse(word.to_bytes(WORD_BYTES, "little"))
            relocated = head.kind == RELOCATED
            odd_bits = head.get("bit30", 0) << 30 | head.get("bit21", 0) << 21
            odd_bits |= 0 if relocated else head.get("slot", 0) << SLOT_LSB
            return Head(head.kind, _addresses(head), head.slot if relocated else None, odd_bits)

        return read

    def heads_for(self, writes: Sequence[Write]) -> tuple[int, ...]:
        """Return the heads of the fewest packets that make these writes in this order.

        Ties go to a run of several registers, and then to a mask, as in Apple's tasks.
        """
        best: list[tuple[int, int, bool]] = [(0, 0, False)] * (len(writes) + 1)
        for at in reversed(range(len(writes))):
            run = _leading_run(writes[at : at + LONGEST_RUN])
            window = _leading_window(writes[at : at + MASK_BITS + 1]) if self.has_masks else 0
            options = [(run, False), (window, True)] if window > run else [(run, False)]
            packets = ((best[at + count][0] + 1, count, masks) for count, masks in options)
            best[at] = min(packets, key=lambda each: (each[0], each[1] == 1))
        heads, at = [], 0
        while at < len(writes):
            _, count, masks = best[at]
            fields = _head_fields(writes[at : at + count], masks)
            heads.append(int.from_bytes(self.head.build(fields), "little"))
            at += count
        return tuple(heads)


def _head_fields(writes: Sequence[Write], masks: bool) -> dict[str, Any]:
    address, slot, odd_bits, _ = writes[0]
    if masks:
        steps = [(write.address - address) // WORD_BYTES for write in writes[1:]]
        return {"kind": MASKED, "address": address, "mask": sum(1 << step - 1 for step in steps)}
    return {
        "kind": RUN if slot is None else RELOCATED,
        "address": address,
        "count": len(writes),
        "slot": odd_bits >> SLOT_LSB & 0x3F if slot is None else slot,
        "bit30": odd_bits >> 30 & 1,
        "bit21": odd_bits >> 21 & 3,
    }


def _leading_run(writes: Sequence[Write]) -> int:
    """Return how many writes one run can make. A run with a slot holds one address."""
    for count, (before, write) in enumerate(pairwise(writes), 1):
        follows = write[:3] == (before.address + WORD_BYTES, before.slot, before.odd_bits)
        if not follows or (write.slot is not None and not write.is_high_word):
            return count
    return len(writes)


def _leading_window(writes: Sequence[Write]) -> int:
    """Return how many writes one masked packet can make."""
    last, reach = -1, writes[0].address + MASK_BITS * WORD_BYTES
    for count, write in enumerate(writes):
        if not last < write.address <= reach or write.slot is not None or write.odd_bits:
            return count
        last = write.address
    return len(writes)


PACKET_FORMATS = {
    "linked": PacketFormat(_LINKED_HEAD, range(1 << 26), has_masks=False),
    "packed": PacketFormat(_PACKED_HEAD, range(0, WORD_BYTES << 15, WORD_BYTES), has_masks=True),
}


@dataclass(frozen=True, eq=False)
class Layout:
    """The header and packets of a task. Positions count words from the task's start."""

    schema: RegisterMap
    header_words: int
    heads: tuple[Head, ...]
    size: int
    head_words: tuple[int, ...]

    def packets(self) -> Iterator[tuple[int, Head]]:
        """Yield the position and the head of each packet."""
        position = self.header_words
        for head in self.heads:
            yield position, head
            position += 1 + len(head.addresses)

    @cached_property
    def pick_heads(self) -> Callable[[memoryview], object]:
        """The function that picks a task's words at this layout's head positions."""
        return itemgetter(*(at for at, _ in self.packets())) if self.heads else lambda words: ()

    @cached_property
    def writes(self) -> tuple[tuple[int, Word, Head], ...]:
        """The position, register and packet head of every write, in order."""
        return tuple(
            (position, self.schema.word_at(address), head)
            for start, head in self.packets()
            for position, address in enumerate(head.addresses, start + 1)
        )

    @cached_property
    def positions(self) -> Mapping[Word, int]:
        """The position of each header word and written register. The last write holds."""
        header = self.schema.header[: self.header_words]
        positions = {word: position for position, word in enumerate(header)}
        return positions | {word: position for position, word, _ in self.writes}

    @cached_property
    def reader(self) -> Callable[[str], tuple[int, Callable[[int], int | None], Field]]:
        """The function from a value's name to its position, its reader and its field.

        The reader takes the word at that position. It gives None for a name that the map lacks.
        """

        @cache
        def reader(name: str) -> tuple[int, Callable[[int], int | None], Field]:
            if (value := self.schema.find(name)) is None:
                return 0, lambda _: None, SLOT
            if value.word in self.positions and not value.in_head:
                return self.positions[value.word], value.read, value.field
            number = self.head_values.get(value, value.default)
            return 0, lambda _: number, value.field

        return reader

    @property
    def overwritten(self) -> list[int]:
        """The positions of the writes that a later one replaces."""
        return [position for position, word, _ in self.writes if self.positions[word] != position]

    @cached_property
    def head_values(self) -> Mapping[FieldRef, int]:
        """The base slots and odd head bits of the registers that have them."""
        values = {}
        for word, head in {word: head for _, word, head in self.writes}.items():
            if head.slot is not None:
                values[word.slot] = head.slot
            if head.odd_bits:
                values[word.head_bits] = head.odd_bits
        return values

    @cached_property
    def unknown_addresses(self) -> tuple[int, ...]:
        return tuple(word.address for word in self.positions if not word.known)

    @cached_property
    def zero_heads(self) -> tuple[int, ...]:
        """The positions of the head words that are 0."""
        return tuple(position for position, head in self.packets() if head == ZERO_HEAD)

    def mask(self, wanted: Callable[[FieldRef], bool]) -> int:
        """Return the bits of the wanted fields, for a task read as one little-endian integer."""
        return sum(
            value.field.mask << position * WORD_BITS
            for word, position in self.positions.items()
            for value in word.fields
            if wanted(value)
        )
