"""The symbol table, and the debug info that says which layers each task computes.

Debug info is a flat list of records. A tag has no payload, and the attributes after it describe it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from struct import Struct
from typing import TYPE_CHECKING, NamedTuple, cast

from tdtools.errors import BuildError, FormatError
from tdtools.files import Input
from tdtools.programs.containers.contents import DecodedStreams, Section, Stream
from tdtools.programs.containers.hwx.structs import (
    RELOCATION_BYTES,
    STREAM_SYMBOL,
    SYMBOL,
    LoadCommands,
    c_string,
    read_commands,
)
from tdtools.programs.descriptors.descriptor import words_of

if TYPE_CHECKING:
    import lief

MAX_SYMBOL_BYTES = 1 << 30
_MAX_NAMES = 1 << 10
_STREAM_NAME = re.compile(rb"(?<![^\0])_?" + STREAM_SYMBOL.encode() + rb"([^\0]{0,1024})")
_TYPE_NAME = re.compile(rb"(?<![^\0])(\w{1,32}):t(\d{1,9})=(?!ar)")

# The names of each task's layers, by its procedure and its number in that procedure.
Layers = dict[str, dict[int, tuple[str, ...]]]

DEBUG_SECTION = "__DEBUG", "__debug_info"
MAX_DEBUG_BYTES = 64 << 20
MAX_LAYER_NAMES = 1 << 24  # summed over all tasks

_UNIT, _PROCEDURE, _LAYER, _TASK, _STRINGS, _GROUP = 0, 1, 3, 5, 8, 9
_FIRST_ATTRIBUTE = 0x800
_NAME, _NUMBER, _TEXT, _VERSION = 0x800, 0x802, 0x803, 0x80D
_LATEST_VERSION = 1
_MAX_PADDING = 64

# There are about ten records per task and no two are alike, which is too many for Construct.
_RECORD, _U64 = Struct("<II"), Struct("<Q")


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
    names = {match.start(): c_string(match[1]) for match in found}
    if not names or commands.symbol_table is None:
        return {}
    table, size = commands.symbol_table.fields, SYMBOL.sizeof()
    entries = file.read(table.offset, table.count * size)
    name_offsets = words_of(entries)[:: size // 4]
    numbers = {offset: number for number, offset in enumerate(name_offsets) if offset in names}
    return {
        SYMBOL.parse(entries[number * size : (number + 1) * size]).value: names[offset]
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
        Symbol(lief_name(symbol.name), symbol.value, sections.get(symbol.numberof_sections))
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
        end = entry.relocation_offset + entry.relocation_count * RELOCATION_BYTES
        if entry.relocation_count and file.size(end) < end:
            raise FormatError(f"the relocations of {section} reach past the file's end", offset)
        ends.append(entry.relocation_count and end)
    if max(ends) > MAX_SYMBOL_BYTES:
        raise FormatError(f"symbols are read from the first {MAX_SYMBOL_BYTES >> 30} GiB only", 0)
    return max(ends)


def _relocation(section: str, entry: lief.MachO.Relocation) -> Relocation:
    kind = getattr(entry.type, "value", entry.type)  # LIEF has enums for the CPUs that it knows
    symbol = lief_name(entry.symbol.name) if entry.symbol else None
    return Relocation(section, entry.address, cast(int, kind), symbol)


def lief_name(name: str | bytes) -> str:
    """Return a symbol's name as text. LIEF gives bytes for one that is not UTF-8."""
    return name if isinstance(name, str) else c_string(name)


def read_layers(commands: LoadCommands, file: Input, decoded: DecodedStreams) -> None:
    """Give the streams their layer names. No task depends on them, so damage is only a warning."""
    for section, _ in commands.sections:
        if (section.segment, section.name) == DEBUG_SECTION and section.offset:
            try:
                _assign_layers(
                    _decode_layers(_section_bytes(section, file), section.offset), decoded
                )
            except FormatError as error:
                decoded.warnings.append(f"its layer names are left out: {error.message}")
            return


def _section_bytes(section: Section, file: Input) -> bytes:
    if section.size > MAX_DEBUG_BYTES:
        raise FormatError(f"the debug info is larger than {MAX_DEBUG_BYTES >> 20} MiB, the limit")
    data = file.read(section.offset, section.size)
    if len(data) < section.size:
        raise FormatError("the debug info is cut off", file.size())
    return data


def _records(data: bytes, offset: int) -> Iterator[tuple[int, int, bytes]]:
    """Yield each record's file offset, kind and payload."""
    start = 0
    while len(data) - start > _MAX_PADDING or any(data[start:]):
        whole = start + _RECORD.size <= len(data)
        kind, size = _RECORD.unpack_from(data, start) if whole else (0, 0)
        if not _RECORD.size <= size <= len(data) - start:
            raise FormatError(f"a debug record cannot be {size} bytes long", offset + start)
        yield offset + start, kind, data[start + _RECORD.size : start + size]
        start += size


def _decode_layers(data: bytes, offset: int) -> Layers:
    layers: Layers = {}
    strings: list[bytes] = []
    tasks: dict[int, tuple[str, ...]] | None = None
    group: dict[str, None] = {}  # an ordered set
    tag, total = None, 0

    def number() -> int:
        if len(payload) != _U64.size:
            raise FormatError(f"a debug attribute cannot have {len(payload)} bytes", at)
        return int.from_bytes(payload, "little")

    def name() -> str:
        if number() >= len(strings):
            raise FormatError(f"the debug info has no string {number()}", at)
        return c_string(strings[number()])

    for at, kind, payload in _records(data, offset):
        if kind < _FIRST_ATTRIBUTE:
            tag = kind
            if tag in (_PROCEDURE, _GROUP):
                group = {}
            elif tag == _STRINGS:
                strings = []
        elif (tag, kind) == (_UNIT, _VERSION) and number() > _LATEST_VERSION:
            raise FormatError(f"version {number()} of the debug info is unknown", at)
        elif (tag, kind) == (_STRINGS, _TEXT):
            strings += filter(None, payload.split(b"\0"))
        elif (tag, kind) == (_PROCEDURE, _NAME):
            tasks = layers.setdefault(name(), {})
        elif (tag, kind) == (_LAYER, _NAME):
            group[name()] = None
        elif (tag, kind) == (_TASK, _NUMBER):
            if tasks is None:
                raise FormatError("the debug info has a task outside any procedure", at)
            task = number()
            tasks[task] = tuple(dict.fromkeys(tasks.get(task, ())) | group)
            total += len(tasks[task])
            if total > MAX_LAYER_NAMES:
                raise FormatError(f"its tasks name more than {MAX_LAYER_NAMES} layers, the limit")
    return layers


def _assign_layers(layers: Layers, decoded: DecodedStreams) -> None:
    counts = Counter[str]()
    firsts: list[tuple[Stream, int]] = []  # a long procedure may take several streams
    for stream in decoded.streams:
        firsts.append((stream, counts[stream.name]))
        counts[stream.name] += len(stream.tasks)
    if not decoded.faults:  # a fault already explains any missing tasks
        for name, tasks in layers.items():
            if tasks and max(tasks) >= counts[name]:
                cause = f"the debug info names task {max(tasks)} of {name}, which the file lacks"
                raise FormatError(cause)
    for stream, first in firsts:
        tasks = layers.get(stream.name, {})
        positions = range(len(stream.tasks))
        stream.layers = {at: tasks[first + at] for at in positions if first + at in tasks}


def encode_layers(layers: Layers) -> bytes:
    """Return the debug info for the layer names of each procedure's tasks."""
    strings: dict[str, int] = {}

    def record(kind: int, payload: bytes = b"") -> bytes:
        return _RECORD.pack(kind, _RECORD.size + len(payload)) + payload

    def named(tag: int, name: str) -> bytes:
        if not name or "\0" in name:
            raise BuildError(f"debug info cannot hold the name {name!r}")
        return record(tag) + record(_NAME, _U64.pack(strings.setdefault(name, len(strings))))

    body = []
    for procedure, tasks in layers.items():
        body.append(named(_PROCEDURE, procedure))
        for task, names in tasks.items():
            body += [record(_GROUP), *(named(_LAYER, name) for name in names)]
            body += [record(_TASK), record(_NUMBER, _U64.pack(task))]
    text = "".join(f"{string}\0" for string in strings).encode()
    text += bytes(-len(text) % _U64.size)
    head = record(_UNIT), record(_VERSION, _U64.pack(_LATEST_VERSION))
    return b"".join([*head, record(_STRINGS), record(_TEXT, text), *body])
