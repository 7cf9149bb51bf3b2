"""Lays schema files over their ancestors, and turns the result into a register map."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar

from tdtools.errors import BuildError, SchemaError, did_you_mean
from tdtools.programs.registers.fields import (
    FLOAT_FORMATS,
    HEADER,
    WORD_BITS,
    WORD_BYTES,
    WORD_MASK,
    Field,
    Register,
    bit_mask,
)
from tdtools.programs.registers.maps import RegisterBlock, RegisterMap

TomlTable = dict[str, Any]
Map = TypeVar("Map", bound=RegisterMap)

_FRAMING_FIELDS = {
    "linked": ("task_id", "dependency_enable", "next_size", "next_pointer"),
    "packed": ("task_id", "dependency_enable", "task_size"),
}
_ADDRESS_LIMIT = {"linked": 1 << 26, "packed": WORD_BYTES << 15}
_LANE_FIELDS = ("coeff_enable", "coeff_base", "coeff_size")
_INHERITED = ("framing", "header_words", "procedure_commands")
_PLACEMENT_KEYS = ("at", "count", "stride")


@dataclass
class BlockDraft:
    """A block while files are laid over it. Its fields are kept by name, so that one can move."""

    settings: TomlTable = field(default_factory=dict)
    registers: dict[str, TomlTable] = field(default_factory=dict)
    fields: dict[str, TomlTable] = field(default_factory=dict)
    user_registers: set[str] = field(default_factory=set)  # those that a user's file places
    user_fields: dict[str, TomlTable] = field(default_factory=dict)  # the settings that it gives

    def current_name(self, name: str) -> str:
        """Return the name of the field that has this alias, or else the name itself."""
        renamed = (key for key, entry in self.fields.items() if name in entry.get("aliases", ()))
        return name if name in self.fields else next(renamed, name)


@dataclass
class Draft:
    """A map while files are laid over it."""

    settings: TomlTable = field(default_factory=dict)
    blocks: dict[str, BlockDraft] = field(default_factory=dict)

    def lay(self, document: TomlTable, *, by_user: bool) -> None:
        """Apply a file. One that gives a subtype is a new generation; any other amends this one."""
        settings, blocks = split_table(document)
        if "subtype" in settings:
            self._descend(keep_evidence=settings.get("keep_evidence", False))
        self.settings |= settings
        for name, table in blocks.items():
            _lay_block(self.blocks.setdefault(name, BlockDraft()), table, name, by_user)

    def _descend(self, keep_evidence: bool) -> None:
        self.settings = {key: self.settings[key] for key in _INHERITED if key in self.settings}
        for block in self.blocks.values():
            block.settings.pop("object_offset", None)
            if not keep_evidence:
                for entry in block.fields.values():
                    entry["evidence"] = "inferred"


def split_table(
    table: TomlTable, table_setting: str | None = None
) -> tuple[TomlTable, dict[str, TomlTable]]:
    """Return a table's settings, and the tables inside it other than the setting `table_setting`.

    Keys alone cannot tell them apart: `scale` is a setting, and `pe.scale` is a field.
    """
    children = {k: v for k, v in table.items() if isinstance(v, dict) and k != table_setting}
    return {key: value for key, value in table.items() if key not in children}, children


def parse_bits(bits: str) -> int:
    """Return the mask of "6-31" or "7", or 0 if that is not a range of a word's bits."""
    match = re.fullmatch(r"([0-9]{1,2})(?:-([0-9]{1,2}))?", bits)
    if not match:
        return 0
    low, high = int(match[1]), int(match[2] or match[1])
    return bit_mask(low, high - low + 1) if low <= high < WORD_BITS else 0


def _lay_block(block: BlockDraft, table: TomlTable, where: str, by_user: bool) -> None:
    settings, entries = split_table(table, "evidence")
    for name in settings.pop("remove", ()):
        _remove(block, block.current_name(name), f"{where}.remove")
    evidence = settings.pop("evidence", {})
    block.settings |= settings
    for name, entry in entries.items():
        _lay_entry(block, name, entry, f"{where}.{name}", by_user)
    for level, names in evidence.items():
        for name in map(block.current_name, names):
            if name not in block.fields:
                hint = did_you_mean(name, block.fields)
                raise SchemaError(f"{where}.evidence.{level}: there is no field {name}{hint}")
            block.fields[name]["evidence"] = level
    in_use = {entry["register"] for entry in block.fields.values()}
    block.registers = {name: entry for name, entry in block.registers.items() if name in in_use}


def _remove(block: BlockDraft, name: str, where: str) -> None:
    in_register = [key for key, entry in block.fields.items() if entry["register"] == name]
    removed = [name] if name in block.fields else in_register
    if not removed:
        hint = did_you_mean(name, block.fields | block.registers)
        raise SchemaError(f"{where}: there is no field or register {name}{hint}")
    for key in removed:
        del block.fields[key]
        block.user_fields.pop(key, None)


def _lay_entry(block: BlockDraft, name: str, table: TomlTable, where: str, by_user: bool) -> None:
    """Apply a register's entry. Field settings directly in it are for a field of its name."""
    settings, fields = split_table(table, "enum")
    placement = {k: settings.pop(k) for k in (*_PLACEMENT_KEYS, "default_word") if k in settings}
    is_new = name not in block.registers
    if is_new and "at" not in placement:
        name = block.current_name(name)
        if name not in block.fields or placement or fields:
            hint = did_you_mean(name, block.fields | block.registers)
            raise SchemaError(f'{where}: a new register needs "at"{hint}')
        _lay_field(block, name, block.fields[name]["register"], settings, where, by_user)
        return
    block.registers[name] = block.registers.get(name, {}) | placement
    if by_user and placement.keys() & _PLACEMENT_KEYS:
        block.user_registers.add(name)
    if is_new and not fields and name not in block.fields:
        settings.setdefault("bits", "0-31")
    if settings or (is_new and not fields):
        _lay_field(block, name, name, settings, where, by_user)
    for key, entry in fields.items():
        _lay_field(block, key, name, entry, f"{where}.{key}", by_user)


def _lay_field(
    block: BlockDraft, name: str, register: str, settings: TomlTable, where: str, by_user: bool
) -> None:
    name = name if "bits" in settings else block.current_name(name)
    before = block.fields.get(name, {})
    after = before | settings | {"register": register}
    if "bits" not in after:
        raise SchemaError(f'{where}: a new field needs "bits"{did_you_mean(name, block.fields)}')
    moved = any(before.get(key) != after[key] for key in ("bits", "register"))
    if moved and "evidence" not in settings:
        after["evidence"] = "inferred"  # the old evidence was for other bits
    block.fields[name] = after
    if by_user:
        block.user_fields[name] = block.user_fields.get(name, {}) | settings


def build_map(target: str, draft: Draft, map_class: type[Map]) -> Map:
    """Return the map that a draft describes. Raises SchemaError if it is not consistent."""
    settings = draft.settings
    blocks = {name: _block(name, block) for name, block in draft.blocks.items()}
    registers = [
        _register(blocks[block_name], name, block)
        for block_name, block in draft.blocks.items()
        for name in block.registers
    ]
    registers = _without_replaced(registers, draft)
    for register in registers:
        _check_overlap(register)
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


def _block(name: str, draft: BlockDraft) -> RegisterBlock:
    if "base" not in draft.settings:
        raise SchemaError(f'{name}: a new block needs "base"')
    settings = draft.settings
    reserved = tuple(settings.get("reserved", ()))
    return RegisterBlock(name, settings["base"], settings.get("object_offset"), reserved)


def _register(block: RegisterBlock, name: str, draft: BlockDraft) -> Register:
    fields = [
        _field(key, entry, draft.user_fields.get(key, {}), block.name)
        for key, entry in draft.fields.items()
        if entry["register"] == name
    ]
    fields.sort(key=lambda field: field.lsb)
    placement = _known(draft.registers[name])
    address = block.base + placement.pop("at")
    listed, views = (tuple(f for f in fields if f.view == is_view) for is_view in (False, True))
    return Register(block.name, name, address, listed, views=views, **placement)


def _field(name: str, entry: TomlTable, by_user: TomlTable, block: str) -> Field:
    settings = {k: v for k, v in _known(entry).items() if k in Field.__dataclass_fields__}
    if settings.get("scale", 1) > 1:
        settings.setdefault("unit", "bytes")
    settings["aliases"] = tuple(settings.get("aliases", ()))
    field = Field(name, parse_bits(entry["bits"]), **settings)
    if field.unit in FLOAT_FORMATS:
        width = 8 * struct.calcsize(FLOAT_FORMATS[field.unit])
        if field.width != width or field.scale > 1:
            cause = f"the unit {field.unit} needs {width} bits and no scale"
            raise SchemaError(f"{block}.{name}: {cause}")
    if "bits" in by_user:  # shipped values that do not fit the user's bits are dropped
        field = replace(field, view=by_user.get("view", False))
        if "enum" not in by_user:
            field = replace(field, enum={k: v for k, v in field.enum.items() if v in field.values})
        if "default" not in by_user and (field.default or 0) not in field.values:
            field = replace(field, default=None)
    for value in (*field.enum.values(), field.default or 0):
        try:
            field.number(value)
        except BuildError as error:
            raise SchemaError(f"{block}.{name}: its default or enum: {error}") from None
    return field


def _without_replaced(registers: list[Register], draft: Draft) -> list[Register]:
    """Drop each shipped field whose bits, address or name a user's file takes.

    Shipped maps keep gaining names, and a file that was written before then must still open.
    """
    if not any(block.user_fields or block.user_registers for block in draft.blocks.values()):
        return registers

    def addresses(register: Register) -> set[tuple[bool, int]]:
        offsets = range(0, register.count * register.stride, register.stride)
        return {(register.block == HEADER, register.address + offset) for offset in offsets}

    def names(register: Register, field: Field) -> set[tuple[str, str]]:
        return {(register.block, name) for name in (field.name, *field.aliases)}

    own = {
        r: [f for f in r.fields if f.name in draft.blocks[r.block].user_fields] for r in registers
    }
    placed = {r for r in registers if r.name in draft.blocks[r.block].user_registers}
    taken_addresses = {address for register in placed for address in addresses(register)}
    taken_names = {name for r in registers for field in own[r] for name in names(r, field)}
    kept = []
    for register in registers:
        is_covered = register not in placed and addresses(register) & taken_addresses
        taken_bits = WORD_MASK if is_covered else sum(field.mask for field in own[register])
        fields = tuple(
            field
            for field in register.fields
            if field in own[register]
            or not (field.mask & taken_bits or names(register, field) & taken_names)
        )
        if fields:
            kept.append(replace(register, fields=fields))
    return kept


def _known(entry: TomlTable) -> TomlTable:
    """Return an entry without the defaults that a later file has set to "unknown"."""
    unknown = [key for key in ("default", "default_word") if entry.get(key) == "unknown"]
    return {key: value for key, value in entry.items() if key not in unknown}


def _check_overlap(register: Register) -> None:
    for low, high in pairwise(register.fields):
        if low.mask & high.mask:
            raise SchemaError(f"{register.full_name}: fields {low.name} and {high.name} overlap")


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
