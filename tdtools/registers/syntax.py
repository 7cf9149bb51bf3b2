"""The keys of a schema file, and what each may hold."""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tdtools.errors import SchemaError, did_you_mean
from tdtools.registers.fields import UNNAMED, WORD_BITS, WORD_BYTES, WORD_MASK, bit_mask
from tdtools.registers.names import UNKNOWN

FORMAT_VERSION = 1
EVIDENCE = ("file", "reported", "inferred", "disputed")

Table = dict[str, Any]


class Constraint(NamedTuple):
    """A test of a key's value, with the words for what it wants."""

    wanted: str
    accepts: Callable[[Any], bool]


def _integer(lowest: int, highest: int, step: int = 1) -> Constraint:
    what = "an integer" if step == 1 else f"a multiple of {step}"
    return Constraint(
        f"{what} from {lowest} to {highest:#x}",
        lambda value: type(value) is int and value in range(lowest, highest + 1, step),
    )


def _one_of(*choices: object) -> Constraint:
    wanted = " or ".join(f'"{c}"' if isinstance(c, str) else str(c).lower() for c in choices)
    return Constraint(
        wanted, lambda value: any(type(value) is type(c) and value == c for c in choices)
    )


def _list_of(constraint: Constraint, wanted: str) -> Constraint:
    return Constraint(
        wanted, lambda value: isinstance(value, list) and all(map(constraint.accepts, value))
    )


def _table_of(keys: Constraint, values: Constraint, wanted: str) -> Constraint:
    return Constraint(
        wanted,
        lambda table: (
            isinstance(table, dict)
            and all(keys.accepts(key) and values.accepts(value) for key, value in table.items())
        ),
    )


def _or_unknown(constraint: Constraint) -> Constraint:
    return Constraint(
        f'{constraint.wanted}, or "unknown"', lambda v: v == "unknown" or constraint.accepts(v)
    )


def parse_bits(bits: object) -> int:
    """Return the mask of "6-31" or "7", or 0 if that is not a range of a word's bits."""
    match = re.fullmatch(r"([0-9]{1,2})(?:-([0-9]{1,2}))?", bits) if isinstance(bits, str) else None
    if not match:
        return 0
    low, high = int(match[1]), int(match[2] or match[1])
    return bit_mask(low, high - low + 1) if low <= high < WORD_BITS else 0


_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]*")
_NAME = Constraint(
    f"a name in lower case, other than {UNKNOWN} and {UNNAMED}",
    lambda v: isinstance(v, str) and bool(_IDENTIFIER.fullmatch(v)) and v not in (UNKNOWN, UNNAMED),
)
_TEXT = Constraint("text", lambda value: isinstance(value, str))
_NAMES = _list_of(_NAME, "a list of names")
_FLAG = _one_of(True, False)
_ADDRESS = _integer(0, 0x3FFFFFC, WORD_BYTES)
_NUMBER = Constraint("an integer", lambda value: type(value) is int)

TOP_KEYS = {
    "format_version": Constraint(
        f"{FORMAT_VERSION}; a later format needs a later tdtools", _one_of(FORMAT_VERSION).accepts
    ),
    "extends": _TEXT,
    "subtype": _integer(0, WORD_MASK),
    "chips": _list_of(_TEXT, "a list of text"),
    "aliases": _NAMES,
    "framing": _one_of("linked", "packed"),
    "header_words": _integer(1, 64),
    "procedure_commands": _FLAG,
    "keep_evidence": _FLAG,
    "td_version": _integer(0, 0xFFFF),
}
BLOCK_KEYS = {
    "base": _ADDRESS,
    "object_offset": _ADDRESS,
    "remove": _NAMES,
    "reserved": _list_of(_ADDRESS, "a list of offsets from the base"),
    "evidence": _table_of(_one_of(*EVIDENCE), _NAMES, "lists of fields by evidence level"),
}
REGISTER_KEYS = {
    "at": _ADDRESS,
    "count": _integer(1, 256),
    "stride": _integer(WORD_BYTES, 0x10000, WORD_BYTES),
    "default_word": _or_unknown(_integer(0, WORD_MASK)),
}
FIELD_KEYS = {
    "bits": Constraint(
        'a bit or a range within 0-31, such as "7" or "6-31"', lambda v: parse_bits(v) > 0
    ),
    "scale": _integer(1, 1 << 32),
    "unit": _TEXT,
    "enum": _table_of(_TEXT, _NUMBER, "a table of names and numbers"),
    "default": _or_unknown(_NUMBER),
    "evidence": _one_of(*EVIDENCE),
    "description": _TEXT,
    "positional": _one_of(True, False, "common part"),
    "also_unnamed": _FLAG,
    "aliases": _NAMES,
}


def split_table(
    table: Table, keys: Mapping[str, Constraint], where: str, *, nested: bool = True
) -> tuple[Table, dict[str, Table]]:
    """Check a table, and return its own settings and the named tables inside it."""
    settings, children = {}, {}
    for key, value in table.items():
        entry = f"{where}.{key}" if where else key
        # pe.scale is a field, and scale is also a setting: only the field is a table.
        if nested and isinstance(value, dict) and not (key in keys and keys[key].accepts({})):
            if not _NAME.accepts(key):
                raise SchemaError(f"{entry}: must be {_NAME.wanted}")
            children[key] = value
        elif key not in keys:
            hint = did_you_mean(key, keys) or f"; the keys here are {', '.join(keys)}"
            raise SchemaError(f"{entry}: unknown key{hint}")
        elif not keys[key].accepts(value):
            raise SchemaError(f"{entry}: must be {keys[key].wanted}, not {reprlib.repr(value)}")
        else:
            settings[key] = value
    return settings, children
