"""Chooses and names the new fields that a schema can take."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import NamedTuple

from tdtools.errors import UsageError
from tdtools.programs.recover.accessors import Accessor
from tdtools.programs.recover.fields import ObjectField
from tdtools.programs.recover.readings import Agreement, Placement, field_name
from tdtools.programs.recover.recovery import Recovery, VersionReadings
from tdtools.programs.registers.fields import UNKNOWN, UNNAMED
from tdtools.programs.registers.keys import FIELD_KEYS, REGISTER_KEYS
from tdtools.programs.registers.maps import RegisterMap

_RESERVED = {UNKNOWN, UNNAMED, *FIELD_KEYS, *REGISTER_KEYS}


class NewField(NamedTuple):
    """A field that the schema lacks, with the names of the accessors that show it."""

    name: str
    bits: ObjectField
    evidence: str
    accessors: Sequence[str]


class Addition(NamedTuple):
    """New fields of one register. `at` is None if the schema has that register already."""

    block: str
    register: str
    at: int | None
    fields: Sequence[NewField]


class Overlay(NamedTuple):
    """The new fields of one version. `overlapping` names accessors left out for overlapping."""

    target: str
    version: VersionReadings
    additions: Sequence[Addition]
    overlapping: Sequence[str]


class _Claim(NamedTuple):
    accessor: Accessor
    field: ObjectField
    placement: Placement


def overlay_of(recovery: Recovery) -> Overlay:
    """Return the new fields of a recovery, which must be of one version with known offsets."""
    version, *others = recovery.versions
    if others:
        numbers = ", ".join(str(version.number) for version in recovery.versions)
        raise UsageError(
            f"an overlay is for one version; choose among {numbers} with --td-version, or --target"
        )
    schema = version.schema
    if schema is None or all(block.object_offset is None for block in schema.blocks.values()):
        raise UsageError(
            f"an overlay needs the block offsets of version {version.number};"
            " give td_version, and each block's object_offset, in a --schema file"
        )
    names = _Names(schema)
    additions, overlapping = [], []
    for claims in _claims_by_register(version):
        by_mask = defaultdict(list)
        for claim in claims:
            mask = claim.field.mask
            if any(other.field.mask & mask and other.field.mask != mask for other in claims):
                overlapping.append(claim.accessor.name)
            else:
                by_mask[mask].append(claim)
        if by_mask:
            block, address, word, _ = claims[0].placement
            register = word.register.name if word else names.take(block.name, f"word_{address:x}")
            fields = [_new_field(same, names) for same in by_mask.values()]
            at = None if word else address - block.base
            additions.append(Addition(block.name, register, at, fields))
    return Overlay(schema.target, version, additions, overlapping)


def _claims_by_register(version: VersionReadings) -> Iterable[list[_Claim]]:
    """Return the new fields by register. An array is one register, as its words share fields."""
    groups = defaultdict(list)
    for reading in version.readings:
        if reading.verdict is Agreement.NEW and reading.field and (placement := reading.placement):
            key = (
                placement.word.register if placement.word else (placement.block, placement.address)
            )
            groups[key].append(_Claim(reading.accessor, reading.field, placement))
    return groups.values()


class _Names:
    """Hands out names that are free in their block, since a taken name would move its field."""

    def __init__(self, schema: RegisterMap) -> None:
        self._taken = {block: set(_RESERVED) for block in schema.blocks}
        for register in schema.registers.values():
            fields = chain(*((field.name, *field.aliases) for field in register.fields))
            self._taken[register.block] |= {register.name, *fields}

    def take(self, block: str, preferred: str) -> str:
        stem = preferred if preferred[:1].isalpha() else f"field_{preferred}".rstrip("_")
        choices = chain([stem], (f"{stem}_{number}" for number in count(2)))
        name = next(choice for choice in choices if choice not in self._taken[block])
        self._taken[block].add(name)
        return name


def _new_field(claims: Sequence[_Claim], names: _Names) -> NewField:
    accessor, field, placement = claims[0]
    in_array = placement.word is not None and placement.word.index is not None
    return NewField(
        names.take(placement.block.name, field_name(accessor, placement.block.name)),
        field,
        "inferred" if placement.extrapolated or in_array else "reported",
        list(dict.fromkeys(claim.accessor.name for claim in claims)),
    )
