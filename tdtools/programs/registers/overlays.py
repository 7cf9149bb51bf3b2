"""Lays schema files over their ancestors, and turns the result into a register map."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tdtools.errors import BuildError, SchemaError, did_you_mean
from tdtools.programs.registers.fields import (
    HEADER,
    UNKNOWN,
    UNNAMED,
    WORD_BITS,
    WORD_BYTES,
    WORD_MASK,
    Field,
    Register,
    bit_mask,
)
from tdtools.programs.registers.maps import Block, RegisterMap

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


_INHERITED = ("framing", "header_words", "procedure_commands")


@dataclass
class BlockDraft:
    """A block while files are laid over it. Its fields are kept by name, so that one can move."""

    settings: Table = field(default_factory=dict)
    registers: dict[str, Table] = field(default_factory=dict)
    fields: dict[str, Table] = field(default_factory=dict)


@dataclass
class Draft:
    """A map while files are laid over it."""

    settings: Table = field(default_factory=dict)
    blocks: dict[str, BlockDraft] = field(default_factory=dict)

    def lay(self, document: Table) -> None:
        """Apply a file. One that gives a subtype is a new generation; any other amends this one."""
        settings, blocks = split_table(document, TOP_KEYS, "")
        if "subtype" in settings:
            self._descend(keep_evidence=settings.get("keep_evidence", False))
        self.settings |= settings
        for name, table in blocks.items():
            _lay_block(self.blocks.setdefault(name, BlockDraft()), table, name)

    def _descend(self, keep_evidence: bool) -> None:
        self.settings = {key: self.settings[key] for key in _INHERITED if key in self.settings}
        for block in self.blocks.values():
            block.settings.pop("object_offset", None)
            if not keep_evidence:
                for entry in block.fields.values():
                    entry["evidence"] = "inferred"


def _lay_block(block: BlockDraft, table: Table, where: str) -> None:
    settings, entries = split_table(table, BLOCK_KEYS, where)
    for name in settings.pop("remove", ()):
        _remove(block, name, f"{where}.remove")
    evidence = settings.pop("evidence", {})
    block.settings |= settings
    for name, entry in entries.items():
        _lay_entry(block, name, entry, f"{where}.{name}")
    for level, names in evidence.items():
        for name in names:
            if name not in block.fields:
                hint = did_you_mean(name, block.fields)
                raise SchemaError(f"{where}.evidence.{level}: there is no field {name}{hint}")
            block.fields[name]["evidence"] = level
    _withdraw_late_names(block)
    in_use = {entry["register"] for entry in block.fields.values()}
    block.registers = {name: entry for name, entry in block.registers.items() if name in in_use}


def _withdraw_late_names(block: BlockDraft) -> None:
    """Drop each `also_unnamed` field whose bits a file has named, or whose register it has emptied.

    Such a file may have been written before the field existed, and must mean what it meant then.
    """
    taken: dict[str, int] = {}
    for entry in block.fields.values():
        if not entry.get("also_unnamed"):
            taken[entry["register"]] = taken.get(entry["register"], 0) | parse_bits(entry["bits"])
    block.fields = {
        name: entry
        for name, entry in block.fields.items()
        if not entry.get("also_unnamed")
        or not taken.get(entry["register"], WORD_MASK) & parse_bits(entry["bits"])
    }


def _remove(block: BlockDraft, name: str, where: str) -> None:
    in_register = [key for key, entry in block.fields.items() if entry["register"] == name]
    doomed = [name] if name in block.fields else in_register
    if not doomed:
        hint = did_you_mean(name, block.fields | block.registers)
        raise SchemaError(f"{where}: there is no field or register {name}{hint}")
    for key in doomed:
        del block.fields[key]


def _lay_entry(block: BlockDraft, name: str, table: Table, where: str) -> None:
    """Apply a register's entry. Field settings directly in it are for a field of its name."""
    settings, fields = split_table(table, REGISTER_KEYS | FIELD_KEYS, where)
    placement = {key: settings.pop(key) for key in REGISTER_KEYS if key in settings}
    is_new = name not in block.registers
    if is_new and "at" not in placement:
        if name not in block.fields or placement or fields:
            hint = did_you_mean(name, block.fields | block.registers)
            raise SchemaError(f'{where}: a new register needs "at"{hint}')
        _lay_field(block, name, block.fields[name]["register"], settings, where)
        return
    block.registers[name] = block.registers.get(name, {}) | placement
    if is_new and not fields and name not in block.fields:
        settings.setdefault("bits", "0-31")
    if settings or (is_new and not fields):
        _lay_field(block, name, name, settings, where)
    for key, entry in fields.items():
        checked, _ = split_table(entry, FIELD_KEYS, f"{where}.{key}", nested=False)
        _lay_field(block, key, name, checked, f"{where}.{key}")


def _lay_field(block: BlockDraft, name: str, register: str, settings: Table, where: str) -> None:
    before = block.fields.get(name, {})
    if before.get("also_unnamed") and "bits" in settings:
        before = {}  # the file has a field of its own by this name
    after = before | settings | {"register": register}
    if "bits" not in after:
        raise SchemaError(f'{where}: a new field needs "bits"{did_you_mean(name, block.fields)}')
    moved = any(before.get(key) != after[key] for key in ("bits", "register"))
    if moved and "evidence" not in settings:
        after["evidence"] = "inferred"  # the old evidence was for other bits
    block.fields[name] = after


Map = TypeVar("Map", bound=RegisterMap)

_FRAMING_FIELDS = {
    "linked": ("task_id", "dependency_enable", "next_size", "next_pointer"),
    "packed": ("task_id", "dependency_enable", "task_size"),
}
_ADDRESS_LIMIT = {"linked": 1 << 26, "packed": WORD_BYTES << 15}
_LANE_FIELDS = ("coeff_enable", "coeff_base", "coeff_size")
_FLOAT_BITS = {"fp16": 16, "fp32": 32}


def build_map(target: str, draft: Draft, map_class: type[Map]) -> Map:
    """Return the map that a draft describes. Raises SchemaError if it is not consistent."""
    settings = draft.settings
    blocks = {name: _block(name, block) for name, block in draft.blocks.items()}
    registers = [
        _register(blocks[block_name], name, block)
        for block_name, block in draft.blocks.items()
        for name in block.registers
    ]
    registers.sort(key=lambda register: (register.block != HEADER, register.address))
    result = map_class(
        target=target,
        subtype=settings["subtype"],
        chips=tuple(settings.get("chips", ())),
        framing=settings["framing"],
        header_words=settings["header_words"],
        procedure_commands=settings.get("procedure_commands", True),
        td_version=settings.get("td_version"),
        blocks=blocks,
        registers={register.full_name: register for register in registers},
    )
    _check_addresses(result)
    _check_aliases(result)
    _check_header(result)
    _check_lanes(result)
    return result


def _block(name: str, draft: BlockDraft) -> Block:
    if "base" not in draft.settings:
        raise SchemaError(f'{name}: a new block needs "base"')
    settings = draft.settings
    reserved = tuple(settings.get("reserved", ()))
    return Block(name, settings["base"], settings.get("object_offset"), reserved)


def _register(block: Block, name: str, draft: BlockDraft) -> Register:
    where = f"{block.name}.{name}"
    fields = [_field(k, e, block.name) for k, e in draft.fields.items() if e["register"] == name]
    fields.sort(key=lambda field: field.lsb)
    for position, each in enumerate(fields):
        for other in fields[:position]:
            if each.mask & other.mask:
                raise SchemaError(f"{where}: fields {other.name} and {each.name} overlap")
    placement = _known(draft.registers[name])
    return Register(block.name, name, block.base + placement.pop("at"), tuple(fields), **placement)


def _field(name: str, entry: Table, block: str) -> Field:
    settings = _known(entry)
    del settings["register"]
    if settings.get("scale", 1) > 1:
        settings.setdefault("unit", "bytes")
    settings["aliases"] = tuple(settings.get("aliases", ()))
    field = Field(name, parse_bits(settings.pop("bits")), **settings)
    if _FLOAT_BITS.get(field.unit, field.width) != field.width or (
        field.unit in _FLOAT_BITS and field.scale > 1
    ):
        wanted = f"{_FLOAT_BITS[field.unit]} bits and no scale"
        raise SchemaError(f"{block}.{name}: the unit {field.unit} needs {wanted}")
    for value in (*field.enum.values(), field.default or 0):
        try:
            field.number(value)
        except BuildError as error:
            raise SchemaError(f"{block}.{name}: its default or enum: {error}") from None
    return field


def _known(entry: Table) -> Table:
    """Return an entry without the defaults that a child has taken back."""
    unknown = [key for key in ("default", "default_word") if entry.get(key) == "unknown"]
    return {key: value for key, value in entry.items() if key not in unknown}


def _check_addresses(result: RegisterMap) -> None:
    owners: dict[tuple[bool, int], str] = {}
    for word in result.words:
        owner = owners.setdefault((word.in_header, word.address), word.name)
        if owner != word.name:
            raise SchemaError(f"{word.name}: shares the address {word.address:#x} with {owner}")
        if word.address >= _ADDRESS_LIMIT[result.framing]:
            raise SchemaError(f"{word.name}: no packet can reach the address {word.address:#x}")


def _check_aliases(result: RegisterMap) -> None:
    taken = set(result.values)
    for value in result.values.values():
        for alias in value.aliases:
            if alias in taken:
                raise SchemaError(f"{value.name}: its alias {alias} is taken")
            taken.add(alias)


def _check_header(result: RegisterMap) -> None:
    count = result.header_words
    if [word.address // WORD_BYTES for word in result.header] != list(range(count + 1)):
        raise SchemaError(
            f"{HEADER}: needs a register for each of its {count} words and the optional one after"
            f" them, from 0x0 to {count * WORD_BYTES:#x}, and no others"
        )
    for name in _FRAMING_FIELDS[result.framing]:
        value = result.values.get(f"{HEADER}.{name}")
        if value is None or result.header_position(name) == count or value.field.signed:
            raise SchemaError(
                f"{HEADER}.{name}: {result.framing} framing needs it, unsigned, in a fixed word"
            )


def _check_lanes(result: RegisterMap) -> None:
    lanes = [result.values.get(f"kernel_dma.{name}[0]") for name in _LANE_FIELDS]
    counts = {value.word.register.count if value else 0 for value in lanes}
    if len(counts) > 1 or 0 in counts:
        raise SchemaError(f"kernel_dma: needs {', '.join(_LANE_FIELDS)} as arrays of one length")
