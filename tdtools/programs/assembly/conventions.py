"""What assembly text may leave out, because the assembler always works it out in one way."""

import json
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from math import prod

from tdtools.programs.descriptors.encoding import HIGH_WORD, HeadValues, in_usual_order, layout_for
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.operations.ports import DRAM_LINE_BYTES
from tdtools.programs.registers.fields import SLOT, FieldRef, Word

FORMAT_VERSION = 1
OWN_ID = "id"
LABEL = re.compile(r"[a-z_]\w*", re.ASCII)

_PLAIN = re.compile(r"[\w@./+-]+", re.ASCII)


def quoted(text: str) -> str:
    """Return a name or path as one word of the text."""
    return text if _PLAIN.fullmatch(text) else json.dumps(text)


def usual_strides(shape: tuple[int, ...], element_type: str) -> tuple[int, ...]:
    """Return the strides of a tensor whose rows are padded to whole lines, and lie end to end."""
    element = 4 if element_type == "float" else 2 if element_type.endswith("16") else 1
    row = shape[-1] * element + -shape[-1] * element % DRAM_LINE_BYTES
    return row * prod(shape[1:3]), row * shape[2], row, element


def with_high_words(schema: Schema, heads: HeadValues) -> HeadValues:
    """Return the head values, with each address's slot given to its high word too."""
    values: dict[FieldRef, int] = {}
    for ref, number in heads:
        values[ref] = number
        high = schema.find(f"{ref.word.name}{HIGH_WORD}.slot") if ref.field is SLOT else None
        if high:
            values.setdefault(high, number)
    return tuple(values.items())


@lru_cache(1 << 10)
def usual_layout(
    schema: Schema,
    header_words: int,
    words: frozenset[Word],
    heads: HeadValues,
    fill_defaults: bool = True,
) -> Layout:
    """Return the packets for some registers.

    With `fill_defaults`, h13 and older also write the registers that are not named.
    """
    heads = with_high_words(schema, heads)
    written = in_usual_order(schema, words | always_written(schema) if fill_defaults else words)
    return layout_for(schema, header_words, written, heads)


@cache
def always_written(schema: Schema) -> frozenset[Word]:
    """Return the words that a task has even if its text names none of their fields."""
    words: Iterable[Word] = schema.header[:-1]
    if schema.framing == "linked":
        registers = (word for word in schema.words if not word.in_header)
        words = (*words, *registers, *map(schema.word_at, schema.reserved))
    return frozenset(words)
