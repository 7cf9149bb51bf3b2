"""Symbols and relocations, as LIEF reads them. LIEF is slow to load, so import this late."""

from typing import NamedTuple, cast

import lief

from tdtools.containers.hwx import macho
from tdtools.containers.hwx.commands import Container, read_container
from tdtools.containers.hwx.strings import MAX_SYMBOL_BYTES, check_symbol_table
from tdtools.errors import FormatError
from tdtools.files import Input


class Symbol(NamedTuple):
    name: str
    value: int
    section: str | None


class Relocation(NamedTuple):
    """`offset` counts from the start of `section`. Most refer to a section, and have no symbol."""

    section: str
    offset: int
    type: int
    symbol: str | None


class SymbolTables(NamedTuple):
    """A file's symbols and relocations."""

    symbols: list[Symbol]
    relocations: list[Relocation]


def read_symbols(file: Input) -> SymbolTables:
    """Return the symbols and relocations of a .hwx."""
    container = read_container(file)
    check_symbol_table(container, file)
    lief.logging.disable()
    # LIEF holds all that it is given twice, so it gets the tables and not the weights.
    fat = lief.MachO.parse(file.read(0, _tables_end(container, file)))
    binary = fat.at(0) if fat else None
    if binary is None:
        raise FormatError("LIEF cannot read its symbols", 0)
    sections = dict(enumerate((str(section) for section, _ in container.sections), 1))
    symbols = [
        Symbol(_text(symbol.name), symbol.value, sections.get(symbol.numberof_sections))
        for symbol in binary.symbols
    ]
    relocations = [
        _relocation(name, entry)
        for name, section in zip(sections.values(), binary.sections, strict=False)
        for entry in section.relocations
    ]
    stated = container.symbol_table.fields.count if container.symbol_table else 0
    if len(symbols) != stated:
        raise FormatError(f"LIEF read {len(symbols)} of its {stated} symbols", 0)
    return SymbolTables(symbols, relocations)


def _tables_end(container: Container, file: Input) -> int:
    ends = [container.commands_end]
    ends += [start + size for _, start, size in container.symbol_spans if size]
    for section, (offset, entry) in container.sections:
        end = entry.relocation_offset + entry.relocation_count * macho.RELOCATION_BYTES
        if entry.relocation_count and file.size(end) < end:
            raise FormatError(f"the relocations of {section} reach past the file's end", offset)
        ends.append(entry.relocation_count and end)
    if max(ends) > MAX_SYMBOL_BYTES:
        raise FormatError(f"symbols are read from the first {MAX_SYMBOL_BYTES >> 30} GiB only", 0)
    return max(ends)


def _relocation(section: str, entry: lief.MachO.Relocation) -> Relocation:
    kind = getattr(entry.type, "value", entry.type)  # LIEF has enums for the CPUs that it knows
    symbol = _text(entry.symbol.name) if entry.symbol else None
    return Relocation(section, entry.address, cast(int, kind), symbol)


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else macho.text(name)
