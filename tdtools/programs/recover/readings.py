"""Finds the register that an accessor's field lies in, and compares it with the schema's."""

import re
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

from tdtools.errors import SchemaError
from tdtools.programs.recover.accessors import Accessor
from tdtools.programs.recover.arm64.instructions import CannotFollowError, Code
from tdtools.programs.recover.fields import ObjectField, field_of
from tdtools.programs.registers.fields import HEADER, WORD_BYTES, FieldRef, Word
from tdtools.programs.registers.maps import RegisterBlock, RegisterMap

_WORDS = re.compile(r"[A-Z]+[0-9]*(?![a-z])|[A-Z]?[a-z]+[0-9]*|[0-9]+")


class Agreement(StrEnum):
    """How an accessor's field compares with the schema."""

    AGREES = "agrees"
    DIFFERS = "differs"
    NEW = "new"
    UNPLACED = "unplaced"
    UNRESOLVED = "unresolved"


class Placement(NamedTuple):
    """The register at an offset of the compiler's object. `word` is None if the schema has none.

    An extrapolated one lies past the block's last known register, so it may not exist.
    """

    block: RegisterBlock
    address: int
    word: Word | None
    extrapolated: bool


def placement_of(offset: int, schema: RegisterMap) -> Placement | None:
    """Return the register at an offset of the compiler's object, if that can be told."""
    located = _located(schema)
    before = [start for start in located if start <= offset]
    if not before:
        return None
    block = located[max(before)]
    address = block.base + offset - max(before)
    words = {word.address: word for word in schema.words if word.register.block == block.name}
    if address <= max(words, default=block.base - WORD_BYTES):
        return Placement(block, address, words.get(address), extrapolated=False)
    # A new chip may lengthen a block, but only the next block can show how far that could go.
    bounded = len(before) < len(located) and not blocks_without_offset(schema)
    free = not any(block.base < other.base <= address for other in schema.blocks.values())
    if bounded and free and block.name != HEADER:
        return Placement(block, address, None, extrapolated=True)
    return None


def blocks_without_offset(schema: RegisterMap) -> list[str]:
    """Return the names of the blocks whose offset in the compiler's object is not known."""
    blocks = schema.blocks.values()
    return [block.name for block in blocks if block.object_offset is None and block.name != HEADER]


def _located(schema: RegisterMap) -> dict[int, RegisterBlock]:
    pairs = [(b.object_offset, b) for b in schema.blocks.values() if b.object_offset is not None]
    pairs.sort(key=lambda pair: pair[0])
    for (start, block), (next_start, other) in pairwise(pairs):
        if start == next_start:
            raise SchemaError(
                f"{schema.target}: {block.name} and {other.name} share the object_offset {start:#x}"
            )
    return dict(pairs)


@dataclass(frozen=True)
class Reading:
    """What became of one accessor, with the schema's fields that it agrees or differs with."""

    accessor: Accessor
    verdict: Agreement
    field: ObjectField | None = None
    placement: Placement | None = None
    schema_fields: tuple[FieldRef, ...] = ()
    stop: CannotFollowError | None = None


def read_accessor(accessor: Accessor, code: Code, schema: RegisterMap | None) -> Reading:
    """Follow an accessor, and compare its field with the schema."""
    try:
        field = field_of(accessor, code)
    except CannotFollowError as stop:
        return Reading(accessor, Agreement.UNRESOLVED, stop=stop.with_traceback(None))
    placement = placement_of(field.offset, schema) if schema else None
    if schema is None or placement is None:
        return Reading(accessor, Agreement.UNPLACED, field)
    there = [
        v for v in (placement.word.fields if placement.word else ()) if v.field.mask & field.mask
    ]
    # A field that a new chip has moved may land on unnamed bits, or exactly on another field.
    name = f"{placement.block.name}.{field_name(accessor, placement.block.name)}"
    same_name = schema.values.get(name)
    schema_fields = tuple(dict.fromkeys([same_name, *there] if same_name else there))
    if not schema_fields:
        verdict = Agreement.NEW
    elif all(value in there and value.field.mask == field.mask for value in schema_fields):
        verdict = Agreement.AGREES
    else:
        verdict = Agreement.DIFFERS
    return Reading(accessor, verdict, field, placement, schema_fields)


def field_name(accessor: Accessor, block: str) -> str:
    """Return a name in the schemas' style: binary_point for SetNEBinaryPoint in the block ne."""
    words = [word.lower() for word in _WORDS.findall(accessor.name[len("Set") :])]
    return "_".join(words).removeprefix(f"{block}_")
