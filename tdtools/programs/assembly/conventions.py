"""What assembly text may leave out, because the assembler always works it out in one way."""

import json
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from math import prod

from tdtools.programs.descriptors.encoding import HIGH_WORD, HeadValues, block_base, layout_for
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.operations.ports import DRAM_LINE_BYTES
from tdtools.programs.registers.fields import SLOT, FieldRef, Word

FORMAT_VERSION = 1
OWN_ID = "id"
LABEL = re.compile(r"[a-z_]\w*", re.ASCII)

# The order in which Apple's compiler writes them, which is that of the data's way.
_BLOCKS = ("kernel_dma", "common", "tile_dma_src", "l2", "pe", "ne", "tile_dma_dst")
_PLAIN = re.compile(r"[\w@./+-]+", re.ASCII)


def quoted(text: str) -> str:
    """Return a name or path as one word of the text."""
    return text if _PLAIN.fullmatch(text) else json.dumps(text)


def usual_strides(shape: tuple[int, ...], element_type: str) -> tuple[int, ...]:
    """Return the strides of a tensor whose rows are padded to whole lines, and lie end to end."""
    element = 4 if element_type == "float" else 2 if element_type.endswith("16") else 1
    row = shape[-1] * element + -shape[-1] * element % DRAM_LINE_BYTES
    return row * prod(shape[1:3]), row * shape[2], row, element


@cache
def last_flag(schema: Schema) -> FieldRef | None:
    """Return the field that only a stream's last task sets."""
    return schema.find("header.end_of_network") or schema.find("kernel_dma.master_last_task")


@lru_cache(1 << 12)
def tag_offset(ref: FieldRef) -> int | None:
    """Return what a field adds to its task's id, if it is a tag that follows the id."""
    name = ref.field.name
    return 1 if name == "master_tag" else 0 if name.endswith("user_tag") else None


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
    schema: Schema, header_words: int, words: frozenset[Word], heads: HeadValues, fills: bool = True
) -> Layout:
    """Return the packets for some registers. If it `fills`, a task through h13 writes them all."""
    heads = with_high_words(schema, heads)
    bases = [schema.blocks[name].base for name in _BLOCKS if name in schema.blocks]

    def rank(word: Word) -> tuple[int, int]:
        base = block_base(schema, word)
        return bases.index(base) if base in bases else len(bases), base

    written = sorted(words | always_written(schema) if fills else words, key=rank)
    return layout_for(schema, header_words, written, heads)


@cache
def always_written(schema: Schema) -> frozenset[Word]:
    """Return the words that a task has even if its text names none of their fields."""
    words: Iterable[Word] = schema.header[:-1]
    if schema.framing == "linked":
        registers = (word for word in schema.words if not word.in_header)
        words = (*words, *registers, *map(schema.word_at, schema.reserved))
    return frozenset(words)
