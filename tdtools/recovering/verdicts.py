"""Compares what an accessor does with what a schema says."""

import re
from dataclasses import dataclass
from enum import StrEnum

from tdtools.recovering.fields import ObjectField, field_of
from tdtools.recovering.instructions import CannotFollowError, Code
from tdtools.recovering.placement import Place, zone_of
from tdtools.recovering.symbols import Accessor
from tdtools.registers.maps import RegisterMap
from tdtools.registers.names import FieldRef

_WORDS = re.compile(r"[A-Z]+[0-9]*(?![a-z])|[A-Z]?[a-z]+[0-9]*|[0-9]+")


class Verdict(StrEnum):
    AGREES = "agrees"
    DIFFERS = "differs"
    NEW = "new"
    UNPLACED = "unplaced"
    UNRESOLVED = "unresolved"


@dataclass(frozen=True)
class Reading:
    """What became of one accessor. `ours` are the fields that it agrees or differs with."""

    accessor: Accessor
    verdict: Verdict
    field: ObjectField | None = None
    place: Place | None = None
    ours: tuple[FieldRef, ...] = ()
    stop: CannotFollowError | None = None


def judge(accessor: Accessor, code: Code, schema: RegisterMap | None) -> Reading:
    try:
        field = field_of(accessor, code)
    except CannotFollowError as stop:
        return Reading(accessor, Verdict.UNRESOLVED, stop=stop.with_traceback(None))
    place = zone_of(field.offset, schema) if schema else None
    if schema is None or place is None:
        return Reading(accessor, Verdict.UNPLACED, field)
    there = [v for v in (place.word.fields if place.word else ()) if v.field.mask & field.mask]
    # A field that a new chip has moved may land on unnamed bits, or exactly on another field.
    name = f"{place.block.name}.{field_name(accessor, place.block.name)}"
    namesake = schema.values.get(name)
    ours = tuple(dict.fromkeys([namesake, *there] if namesake else there))
    same = all(value in there and value.field.mask == field.mask for value in ours)
    verdict = Verdict.NEW if not ours else Verdict.AGREES if same else Verdict.DIFFERS
    return Reading(accessor, verdict, field, place, ours)


def field_name(accessor: Accessor, block: str) -> str:
    """In the schemas' style: SetNEBinaryPoint, in the block ne, is binary_point."""
    words = [word.lower() for word in _WORDS.findall(accessor.name[len("Set") :])]
    return "_".join(words).removeprefix(f"{block}_")
