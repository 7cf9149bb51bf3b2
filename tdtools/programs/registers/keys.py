"""The keys of a schema file, and their types. msgspec is slow to import, so import this late."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta

from tdtools.documents import bounded, checked
from tdtools.errors import SchemaError
from tdtools.programs.registers.fields import UNKNOWN, UNNAMED, WORD_BYTES, WORD_MASK, Evidence
from tdtools.programs.registers.overlays import TomlTable, parse_bits, split_table


def _described(kind: Any, description: str, **constraints: Any) -> Any:
    return Annotated[kind, Meta(description=description, **constraints)]


_NAME = _described(
    str,
    f"a name in lower case, other than {UNKNOWN} and {UNNAMED}",
    pattern=rf"^(?!({UNKNOWN}|{UNNAMED})\Z)[a-z][a-z0-9_]*\Z",
)
_NAMES = _described(list[_NAME], "a list of names")  # type: ignore[valid-type]
_ADDRESS = bounded(int, 0, 0x3FFFFFC, WORD_BYTES)
_NUMBER = bounded(int, -(1 << 63), (1 << 63) - 1)
_BIT_RANGE = 'a bit or a range within 0-31, such as "7" or "6-31"'

TOP_KEYS = {
    "format_version": _described(Literal[1], "1; a later format needs a later tdtools"),
    "extends": str,
    "subtype": bounded(int, 0, WORD_MASK),
    "chips": tuple[str, ...],
    "aliases": _NAMES,
    "framing": Literal["linked", "packed"],
    "header_words": bounded(int, 1, 64),
    "procedure_commands": bool,
    "keep_evidence": bool,
    "td_version": bounded(int, 0, 0xFFFF),
}
BLOCK_KEYS = {
    "base": _ADDRESS,
    "object_offset": _ADDRESS,
    "remove": _NAMES,
    "reserved": _described(list[_ADDRESS], "a list of offsets from the base"),  # type: ignore[valid-type]
    "evidence": _described(dict[Evidence, _NAMES], "lists of fields by evidence level"),  # type: ignore[valid-type]
}
REGISTER_KEYS = {
    "at": _ADDRESS,
    "count": bounded(int, 1, 256),
    "stride": bounded(int, WORD_BYTES, 0x10000, WORD_BYTES),
    "default_word": _described(
        bounded(int, 0, WORD_MASK) | Literal["unknown"], 'a 32-bit word, or "unknown"'
    ),
}
FIELD_KEYS = {
    "bits": _described(str, _BIT_RANGE),
    "scale": bounded(int, 1, 1 << 32),
    "unit": str,
    "enum": _described(dict[str, _NUMBER], "a table of names and numbers"),  # type: ignore[valid-type]
    "default": _described(_NUMBER | Literal["unknown"], 'an integer, or "unknown"'),
    "evidence": Evidence,
    "description": str,
    "positional": _described(bool | Literal["common part"], 'true, false or "common part"'),
    "aliases": _NAMES,
    "view": bool,
    "also_unnamed": bool,  # version 1 allows it, and it has no effect
}


def check_keys(document: TomlTable) -> None:
    """Raise an error that names the entry if a key is unknown or its value has the wrong type."""
    for block, table in _check_table(document, TOP_KEYS, "").items():
        for register, entry in _check_table(table, BLOCK_KEYS, f"{block}.", "evidence").items():
            where = f"{block}.{register}."
            fields = _check_table(entry, REGISTER_KEYS | FIELD_KEYS, where, "enum")
            for name, settings in fields.items():
                _check_settings(settings, FIELD_KEYS, f"{where}{name}.")


def _check_table(
    table: TomlTable, keys: Mapping[str, Any], where: str, table_setting: str | None = None
) -> dict[str, TomlTable]:
    """Check a table's settings and the names of the tables inside it, and return those tables."""
    settings, children = split_table(table, table_setting)
    _check_settings(settings, keys, where)
    checked({name: name for name in children}, dict.fromkeys(children, _NAME), where)
    return children


def _check_settings(settings: TomlTable, keys: Mapping[str, Any], where: str) -> None:
    checked(settings, keys, where)
    if "bits" in settings and not parse_bits(settings["bits"]):
        raise SchemaError(f"{where}bits: must be {_BIT_RANGE}, not {settings['bits'][:20]!r}")
