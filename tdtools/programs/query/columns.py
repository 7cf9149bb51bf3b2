"""Chooses the columns of a query."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tdtools.errors import UsageError
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.registers.fields import UNKNOWN, FieldRef, Word
from tdtools.programs.registers.maps import matcher
from tdtools.programs.registers.vocabulary import fields_if_any


class Sample:
    """Enough of the words of one generation's tasks to tell which values differ."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._layouts: set[Layout] = set()
        self._raws: dict[Word, set[int]] = {}
        self._heads: set[FieldRef] = set()

    def add(self, layout: Layout, tasks: Iterable[int]) -> None:
        self._layouts.add(layout)
        self._heads.update(layout.head_values)
        for bits in set(tasks):
            words = Descriptor.from_bits(layout, bits).words
            for word, position in layout.positions.items():
                self._raws.setdefault(word, set()).add(words[position])

    def values(self) -> Iterator[FieldRef]:
        """Yield the map's fields, and the slots, unnamed bits and unknown words of any task."""
        for word in sorted({*self.schema.words, *self._raws}, key=_place):
            yield from word.fields
            if any(raw & word.register.unnamed.mask for raw in self._raws.get(word, ())):
                yield word.unnamed
            yield from (ref for ref in (word.slot, word.head_bits) if ref in self._heads)

    def numbers(self, name: str) -> set[int | None]:
        """Return the value that all tasks have, several if it differs, or none if it is absent."""
        if (ref := self.schema.find(name)) is None:
            return set()
        if ref.in_head:
            return {layout.head_values.get(ref) for layout in self._layouts}
        numbers: set[int | None] = set(map(ref.read, self._raws.get(ref.word, ())))
        if any(ref.word not in layout.positions for layout in self._layouts):
            numbers.add(ref.default)
        return numbers


def _place(word: Word) -> tuple[bool, int, int]:
    return not word.in_header, word.register.address, word.index or 0


def choose_columns(samples: Sequence[Sample], patterns: Sequence[str]) -> list[str]:
    """Return the names that the patterns match, in order, or else those of values that differ."""
    values = [ref for sample in samples for ref in sample.values()]
    if not patterns:
        names = dict.fromkeys(ref.name for ref in values)
        return [name for name in names if len({n for s in samples for n in s.numbers(name)}) > 1]
    columns: list[str] = []
    for pattern in patterns:
        # A whole register, or a slot that no task has, is a column only if it is named.
        found = [ref for sample in samples for ref in fields_if_any(sample.schema, pattern)]
        found += filter(matcher([pattern]), values)
        # It is no mistake to ask for unknown words where there are none.
        if samples and not found and not re.match(rf"{UNKNOWN}\b", pattern):
            raise UsageError(f"--field: {samples[0].schema.no_such_name(pattern)}")
        columns += (ref.name for ref in found)
    return list(dict.fromkeys(columns))
