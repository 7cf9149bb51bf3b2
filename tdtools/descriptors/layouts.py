"""Which word of a task is which register. Tasks with the same packet heads share one layout."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from tdtools.descriptors.packets import ZERO_HEAD, Head
from tdtools.registers.fields import WORD_BITS
from tdtools.registers.maps import RegisterMap
from tdtools.registers.names import FieldRef, Word


@dataclass(frozen=True, eq=False)
class Layout:
    """The header and packets of a task. Positions count words from the task's start."""

    schema: RegisterMap
    header_words: int
    heads: tuple[Head, ...]
    size: int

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
