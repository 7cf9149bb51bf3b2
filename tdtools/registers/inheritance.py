"""Lays one schema file over what its ancestors say."""

from __future__ import annotations

from dataclasses import dataclass, field

from tdtools.errors import SchemaError, did_you_mean
from tdtools.registers.fields import WORD_MASK
from tdtools.registers.syntax import (
    BLOCK_KEYS,
    FIELD_KEYS,
    REGISTER_KEYS,
    TOP_KEYS,
    Table,
    parse_bits,
    split_table,
)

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
