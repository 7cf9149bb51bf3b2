"""From an offset in the compiler's object to a register's address."""

from itertools import pairwise
from typing import NamedTuple

from tdtools.errors import SchemaError
from tdtools.registers.fields import HEADER, WORD_BYTES
from tdtools.registers.maps import Block, RegisterMap
from tdtools.registers.names import Word


class Place(NamedTuple):
    """`word` is None if the schema has no register here.

    An extrapolated place lies past the block's last known register, so it may be none.
    """

    block: Block
    address: int
    word: Word | None
    extrapolated: bool


def zone_of(offset: int, schema: RegisterMap) -> Place | None:
    located = _located(schema)
    before = [start for start in located if start <= offset]
    if not before:
        return None
    block = located[max(before)]
    address = block.base + offset - max(before)
    words = {word.address: word for word in schema.words if word.register.block == block.name}
    if address <= max(words, default=block.base - WORD_BYTES):
        return Place(block, address, words.get(address), extrapolated=False)
    # A new chip may lengthen a block, but only the next block can show how far that could go.
    bounded = len(before) < len(located) and not blocks_without_offset(schema)
    free = not any(block.base < other.base <= address for other in schema.blocks.values())
    if bounded and free and block.name != HEADER:
        return Place(block, address, None, extrapolated=True)
    return None


def blocks_without_offset(schema: RegisterMap) -> list[str]:
    blocks = schema.blocks.values()
    return [block.name for block in blocks if block.object_offset is None and block.name != HEADER]


def _located(schema: RegisterMap) -> dict[int, Block]:
    pairs = [(b.object_offset, b) for b in schema.blocks.values() if b.object_offset is not None]
    pairs.sort(key=lambda pair: pair[0])
    for (start, block), (next_start, other) in pairwise(pairs):
        if start == next_start:
            raise SchemaError(
                f"{schema.target}: {block.name} and {other.name} share the object_offset {start:#x}"
            )
    return dict(pairs)
