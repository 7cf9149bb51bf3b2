"""Encodes a task from named values."""

from collections.abc import Mapping
from functools import lru_cache

from tdtools.errors import BuildError
from tdtools.programs.descriptors.framing import largest_task
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import SLOT_LSB, Write
from tdtools.programs.registers.fields import HEAD_BITS, SLOT, WORD_BYTES, FieldRef, Word
from tdtools.programs.registers.vocabulary import Given, fields_named, number_for

FieldValues = Mapping[str, Given]

_ODD_BITS = 1 << 30 | 3 << 21
_SLOT_BITS = SLOT.mask << SLOT_LSB


def encode_task(schema: Schema, values: FieldValues) -> bytes:
    """Return a task that writes the named values' registers, with blocks in the order named."""
    by_word: dict[Word, dict[FieldRef, int]] = {}
    for name, given in values.items():
        for value in fields_named(schema, name):
            try:
                number = number_for(value.field, given)
            except BuildError as error:
                raise BuildError(f"{name}: {error}") from None
            if by_word.setdefault(value.word, {}).setdefault(value, number) != number:
                raise BuildError(f"{value.name} is given two values")
    bases = {word: _block_base(schema, word) for word in by_word if not word.in_header}
    order = list(dict.fromkeys(bases.values()))
    written = sorted(bases, key=lambda word: (order.index(bases[word]), word.address))
    writes = [_write(schema, word, by_word[word]) for word in written]
    packets = b"".join(map(schema.packets.struct.build, schema.packets.pack(writes)))
    return _header(schema, by_word, len(packets) // WORD_BYTES) + packets


def _block_base(schema: Schema, word: Word) -> int:
    """Return the base of the block that a word lies in, even if no register is known there."""
    return max((b.base for b in schema.blocks.values() if b.base <= word.address), default=0)


def _word(word: Word, values: Mapping[FieldRef, int]) -> int:
    return _encode(word, tuple(values.items()))


@lru_cache(1 << 12)
def _encode(word: Word, values: tuple[tuple[FieldRef, int], ...]) -> int:
    return word.register.encode({ref.field: n for ref, n in values if not ref.in_head})


def _write(schema: Schema, word: Word, values: Mapping[FieldRef, int]) -> Write:
    in_head = {value.field: number for value, number in values.items() if value.in_head}
    slot, odd_bits = in_head.get(SLOT), in_head.get(HEAD_BITS, 0)
    if in_head and not schema.packets.has_masks:
        raise BuildError(f"{word.name}: the packets of {schema.target} have no slot or spare bits")
    if odd_bits & ~(_ODD_BITS | (_SLOT_BITS if slot is None else 0)):
        raise BuildError(f"{word.name}: {odd_bits:#x} is not within a packet head's spare bits")
    if word.address not in schema.packets.addresses:
        raise BuildError(f"{word.name}: no packet of {schema.target} can reach this address")
    if not word.known:
        _check_not_foreign(schema, word)
    return Write(word.address, _word(word, values), slot, odd_bits)


def _check_not_foreign(schema: Schema, word: Word) -> None:
    """Refuse an address that is a register only in a block which lies elsewhere in `schema`."""
    base = _block_base(schema, word)
    if any(_block_base(schema, w) == base for w in schema.words if w.address > word.address):
        return  # a gap between the registers of a block
    theirs = [(other, w) for other in schema.others() if (w := other.word_at(word.address)).known]
    if not theirs or any(_block_base(other, w) == base for other, w in theirs):
        return
    other, meant = theirs[0]
    cause = f"{word.name}: this address is in no block of {schema.target}"
    if not meant.named:
        raise BuildError(f"{cause}; tasks of {other.target} write it")
    advice = ", so write that name" if schema.find(meant.name) else ""
    raise BuildError(f"{cause}; it is {meant.name} on {other.target}{advice}")


def _header(schema: Schema, by_word: dict[Word, dict[FieldRef, int]], packet_words: int) -> bytes:
    words = {word: by_word.get(word, {}) for word in schema.header}
    if any(value.in_head for values in words.values() for value in values):
        raise BuildError("a header word is in no packet, so it has no slot or head bits")
    switch = schema.values["header.dependency_enable"]
    optional = schema.header[-1]
    if switch.word.whole not in words[switch.word]:
        words[switch.word].setdefault(switch, int(optional in by_word))
    if not switch.read(_word(switch.word, words[switch.word])):
        if optional in by_word:
            raise BuildError(f"{optional.name} needs header.dependency_enable to be 1")
        del words[optional]
    size = len(words) + packet_words
    size_field = schema.values.get("header.task_size")
    largest = size_field.field.values[-1] if size_field else largest_task(schema)
    if size > largest:
        raise BuildError(f"a task of {size} words is too long: {schema.target} allows {largest}")
    raw = {word: _word(word, values) for word, values in words.items()}
    if size_field:
        raw[size_field.word] = size_field.replace(raw[size_field.word], size)
    return b"".join(word.to_bytes(WORD_BYTES, "little") for word in raw.values())
