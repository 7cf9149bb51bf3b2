"""The symbol table. Loading needs only a few of its names; `info --symbols` shows all of it."""

from __future__ import annotations

import re
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, cast

from tdtools.containers.hwx import macho
from tdtools.containers.hwx.commands import LoadCommands, read_commands
from tdtools.descriptors.descriptor import words_of
from tdtools.errors import FormatError
from tdtools.files import Input

if TYPE_CHECKING:
    import lief

MAX_SYMBOL_BYTES = 1 << 30
_MAX_NAMES = 1 << 10
_STREAM_NAME = re.compile(rb"(?<![^\0])_?" + macho.STREAM_SYMBOL.encode() + rb"([^\0]{0,1024})")
_TYPE_NAME = re.compile(rb"(?<![^\0])(\w{1,32}):t(\d{1,9})=(?!ar)")


class Symbol(NamedTuple):
    """An entry of the symbol table."""

    name: str
    value: int
    section: str | None


class Relocation(NamedTuple):
    """A relocation, `offset` bytes into `section`. Most refer to a section and have no symbol."""

    section: str
    offset: int
    type: int
    symbol: str | None


class SymbolTables(NamedTuple):
    """A file's symbols and relocations."""

    symbols: list[Symbol]
    relocations: list[Relocation]


def check_symbol_table(commands: LoadCommands, file: Input) -> None:
    """Raise FormatError if the symbol table claims more bytes than the file has."""
    if commands.symbol_table is None:
        return
    for _, start, size in commands.symbol_spans:
        if size and (size > MAX_SYMBOL_BYTES or file.size(start + size) < start + size):
            cause = f"the symbol table claims {size} bytes at {start:#x}, more than there are"
            raise FormatError(cause, commands.symbol_table.offset)


def stream_names(commands: LoadCommands, file: Input) -> dict[int, str]:
    """Return the names that symbols give to task streams, by address."""
    found = islice(_STREAM_NAME.finditer(_strings(commands, file)), _MAX_NAMES)
    names = {match.start(): macho.text(match[1]) for match in found}
    if not names or commands.symbol_table is None:
        return {}
    table, size = commands.symbol_table.fields, macho.SYMBOL.sizeof()
    entries = file.read(table.offset, table.count * size)
    name_offsets = words_of(entries)[:: size // 4]
    numbers = {offset: number for number, offset in enumerate(name_offsets) if offset in names}
    return {
        macho.SYMBOL.parse(entries[number * size : (number + 1) * size]).value: names[offset]
        for offset, number in numbers.items()
    }


def element_types(commands: LoadCommands, file: Input) -> dict[int, str]:
    """Return the element types that the file's own symbols name, by number."""
    found = islice(_TYPE_NAME.finditer(_strings(commands, file)), _MAX_NAMES)
    return {int(match[2]): match[1].decode() for match in found}


def _strings(commands: LoadCommands, file: Input) -> bytes:
    if commands.symbol_table is None:
        return b""
    table = commands.symbol_table.fields
    return file.read(table.strings_offset, table.strings_size)


def read_symbols(file: Input) -> SymbolTables:
    """Return the symbols and relocations of a .hwx, as LIEF reads them."""
    import lief  # only now, since it is slow to load

    commands = read_commands(file)
    check_symbol_table(commands, file)
    lief.logging.disable()
    # LIEF holds all that it is given twice, so it gets the tables and not the weights.
    fat = lief.MachO.parse(file.read(0, _tables_end(commands, file)))
    binary = fat.at(0) if fat else None
    if binary is None:
        raise FormatError("LIEF cannot read its symbols", 0)
    sections = dict(enumerate((str(section) for section, _ in commands.sections), 1))
    symbols = [
        Symbol(_text(symbol.name), symbol.value, sections.get(symbol.numberof_sections))
        for symbol in binary.symbols
    ]
    relocations = [
        _relocation(name, entry)
        for name, section in zip(sections.values(), binary.sections, strict=False)
        for entry in section.relocations
    ]
    stated = commands.symbol_table.fields.count if commands.symbol_table else 0
    if len(symbols) != stated:
        raise FormatError(f"LIEF read {len(symbols)} of its {stated} symbols", 0)
    return SymbolTables(symbols, relocations)


def _tables_end(commands: LoadCommands, file: Input) -> int:
    ends = [commands.end]
    ends += [start + size for _, start, size in commands.symbol_spans if size]
    for section, (offset, entry) in commands.sections:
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
