"""The header and load commands of a .hwx: a 64-bit Mach-O with Apple's own thread commands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from construct import (
    Bytes,
    Const,
    Construct,
    ConstructError,
    Default,
    Int8ul,
    Int16ul,
    Int32ul,
    Int64ul,
    Padded,
    Padding,
    Struct,
)

from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.filetypes import HWX_MAGIC, not_a_program
from tdtools.programs.containers.contents import Section

CPU_TYPE = 0x80
LC_SYMTAB, LC_THREAD, LC_IDENT, LC_SEGMENT = 0x2, 0x4, 0x8, 0x19
LC_BINDING_32, LC_BINDING_64 = 0x6, 0x40
LINKED_PROCEDURE_FLAVOR, TENSOR_FLAVOR, PACKED_PROCEDURE_FLAVOR = 1, 3, 4
NAME_BYTES = 16
SLOT_COUNTS = {"linked": 256, "packed": 128}
STREAM_SYMBOL = "text_section_start_for_"
MAX_COMMAND_BYTES = 64 << 20
MAX_COMMANDS = 1 << 16
MAX_SECTIONS = 1 << 14

DIRECTIONS = {1: "input", 2: "output"}
# The types as the symbols of real files name them. Every compiler seen agrees, though older ones
# stop at 10. Any other number is looked up in the file's own symbols.
ELEMENT_TYPES = {
    2: "int8",
    3: "uint8",
    4: "int16",
    5: "float16",
    6: "float",
    7: "raw10",
    8: "lut",
    9: "uint4",
    10: "uint6",
    11: "uint1",
    12: "uint2",
    13: "packed10",
    14: "y10",
    15: "uint16",
}

_OPTIONAL = Default(Int32ul, 0)

MACH_HEADER = Struct(
    "magic" / Const(HWX_MAGIC),
    "cpu_type" / Default(Int32ul, CPU_TYPE),
    "subtype" / Int32ul,
    "file_type" / Default(Int32ul, 2),
    "command_count" / Int32ul,
    "command_bytes" / Int32ul,
    "flags" / Default(Int32ul, 0x200000),
    "reserved" / _OPTIONAL,
)

# Every command begins with these two words; the structs below are what follows them.
COMMAND = Struct("kind" / Int32ul, "size" / Int32ul)

SEGMENT = Struct(
    "name" / Bytes(NAME_BYTES),
    "address" / Int64ul,
    "size" / Int64ul,
    "offset" / Int64ul,
    "file_size" / Int64ul,
    "max_protection" / _OPTIONAL,
    "protection" / _OPTIONAL,
    "section_count" / Int32ul,
    "flags" / _OPTIONAL,
)
SECTION = Struct(
    "name" / Bytes(NAME_BYTES),
    "segment" / Bytes(NAME_BYTES),
    "address" / Int64ul,
    "size" / Int64ul,
    "offset" / Int32ul,
    "alignment" / _OPTIONAL,
    "relocation_offset" / _OPTIONAL,
    "relocation_count" / _OPTIONAL,
    "flags" / _OPTIONAL,
    "reserved" / Default(Int32ul[3], [0, 0, 0]),
)
SYMBOL_TABLE = Struct(
    "offset" / Int32ul, "count" / Int32ul, "strings_offset" / Int32ul, "strings_size" / Int32ul
)
SYMBOL = Struct(
    "name_offset" / Int32ul,
    "type" / Int8ul,
    "section" / Int8ul,
    "description" / Int16ul,
    "value" / Int64ul,
)
RELOCATION_BYTES = 8
# A binding ties an input or output, by name, to the address of its section.
BINDINGS = {
    LC_BINDING_32: Struct("name_offset" / Int32ul, Padding(4), "address" / Int32ul),
    LC_BINDING_64: Struct("name_offset" / Int32ul, Padding(4), "address" / Int64ul),
}
OUTPUT_SUFFIX = "@output"

# Thread commands are never rebuilt from a parse, so Padding may stand for what is not understood.
THREAD = Struct("flavor" / Int32ul, "word_count" / Int32ul)
LINKED_PROCEDURE = Struct(
    "slots" / Int64ul[SLOT_COUNTS["linked"]],
    "address" / Int64ul,
    "first_words_minus_one" / Int32ul,
    "task_count" / Int32ul,
    Padding(0x1C),
    "name_offset" / Int32ul,
)
PACKED_PROCEDURE = Struct(
    "slots" / Padded(16, Int64ul)[SLOT_COUNTS["packed"]],
    "address" / Int64ul,
    Padding(8),
    "opener_words" / Int32ul,
    "stream_words" / Int32ul,
    Padding(8),
    "task_count" / Int32ul,
    Padding(0x14),
    "name_offset" / Int32ul,
)
TENSOR = Struct(
    Padding(4),
    "direction" / Int32ul,
    "procedure_offset" / Int32ul,
    Padding(4),
    "name_offset" / Int32ul,
    "element_type" / Int32ul,
    "shape" / Int32ul[4],
    Padding(0x18),
    "strides" / Int64ul[4],
)
# A second name of a tensor, which its binding uses. Some commands end before it.
SHORT_NAME = Struct(Padding(0x6C), "name_offset" / Int32ul)
PROCEDURES: dict[str, tuple[int, Construct[Any, Any]]] = {
    "linked": (LINKED_PROCEDURE_FLAVOR, LINKED_PROCEDURE),
    "packed": (PACKED_PROCEDURE_FLAVOR, PACKED_PROCEDURE),
}


class Record(NamedTuple):
    """A parsed struct, and the file offset that it came from."""

    offset: int
    fields: Any


@dataclass(frozen=True)
class Command:
    """A load command's kind, file offset and bytes."""

    kind: int
    offset: int
    data: bytes

    def parse(self, struct: Construct[Any, Any], start: int = COMMAND.sizeof()) -> Record:
        """Return the struct at byte `start`, which by default follows the kind and the size."""
        try:
            return Record(
                self.offset + start, struct.parse(self.data[start : start + struct.sizeof()])
            )
        except ConstructError:
            cause = f"load command {self.kind:#x} is too short, at {len(self.data)} bytes"
            raise FormatError(cause, self.offset) from None

    def parse_thread(self, struct: Construct[Any, Any]) -> Any:
        """Return the struct that follows a thread command's flavor and count."""
        return self.parse(struct, COMMAND.sizeof() + THREAD.sizeof()).fields

    def string(self, start: int) -> str:
        """Return the name at byte `start` of the command."""
        if not 0 < start < len(self.data):
            raise FormatError(f"a name's offset, {start:#x}, is outside its command", self.offset)
        return c_string(self.data, start)


@dataclass
class LoadCommands:
    """What the header and the load commands say. They reach up to the file offset `end`."""

    subtype: int
    end: int
    segments: list[Record] = field(default_factory=list)
    sections: list[tuple[Section, Record]] = field(default_factory=list)
    threads: dict[int, list[Command]] = field(default_factory=dict)  # by flavor
    bindings: list[Command] = field(default_factory=list)
    symbol_table: Record | None = None
    identity: str = ""

    @property
    def symbol_spans(self) -> list[tuple[str, int, int]]:
        """The parts of the symbol table: what each is, its offset and its size."""
        if self.symbol_table is None:
            return []
        table = self.symbol_table.fields
        return [
            ("the symbols", table.offset, table.count * SYMBOL.sizeof()),
            ("the symbols' names", table.strings_offset, table.strings_size),
        ]


def c_string(data: bytes, start: int = 0) -> str:
    """Return the NUL-terminated string at `start`, whatever its bytes."""
    end = data.find(0, start)
    return data[start : None if end < 0 else end].decode(errors="backslashreplace")


def read_commands(file: Input) -> LoadCommands:
    """Return a file's load commands, sorted by kind."""
    size = MACH_HEADER.sizeof()
    start = file.read(0, size)
    if not start.startswith(HWX_MAGIC):
        raise not_a_program(file)
    if len(start) < size:
        raise FormatError("the file is cut off inside its header", len(start))
    header = MACH_HEADER.parse(start)
    if header.cpu_type != CPU_TYPE:
        raise FormatError(f"CPU type {header.cpu_type:#x} is not the Neural Engine's", 4)
    commands = LoadCommands(header.subtype, size + header.command_bytes)
    for command in _commands(file, header.command_count, header.command_bytes):
        if command.kind == LC_SEGMENT:
            _add_segment(commands, command)
        elif command.kind == LC_THREAD:
            flavor = command.parse(THREAD.flavor).fields
            commands.threads.setdefault(flavor, []).append(command)
        elif command.kind in BINDINGS:
            commands.bindings.append(command)
        elif command.kind == LC_SYMTAB:
            commands.symbol_table = command.parse(SYMBOL_TABLE)
        elif command.kind == LC_IDENT:
            commands.identity += c_string(command.data, COMMAND.sizeof()) + "\n"
    _check_sections_apart(commands)
    return commands


def _commands(file: Input, count: int, total: int) -> Iterator[Command]:
    base, smallest = MACH_HEADER.sizeof(), COMMAND.sizeof()
    if count > MAX_COMMANDS or total > MAX_COMMAND_BYTES:
        limits = f"{MAX_COMMANDS} in {MAX_COMMAND_BYTES >> 20} MiB"
        raise FormatError(f"{count} load commands in {total} bytes; the limit is {limits}", 0x10)
    data = file.read(base, total)
    if len(data) < total:
        raise FormatError("the file is cut off inside its load commands", base + len(data))
    start = 0
    for number in range(count):
        if start + smallest > total:
            raise FormatError(f"the header counts {count} load commands, but has {number}", 0x10)
        command = COMMAND.parse(data[start : start + smallest])
        if not smallest <= command.size <= total - start:
            raise FormatError(f"a load command cannot be {command.size} bytes long", base + start)
        yield Command(command.kind, base + start, data[start : start + command.size])
        start += command.size
    if data.count(0, start) < total - start:
        raise FormatError(f"more load commands follow the {count} in the header", base + start)


def _add_segment(commands: LoadCommands, command: Command) -> None:
    record = command.parse(SEGMENT)
    commands.segments.append(record)
    segment = record.fields
    first, size = COMMAND.sizeof() + SEGMENT.sizeof(), SECTION.sizeof()
    if segment.section_count > min(
        len(command.data) // size, MAX_SECTIONS - len(commands.sections)
    ):
        raise FormatError(f"a segment cannot have {segment.section_count} sections", command.offset)
    for number in range(segment.section_count):
        entry = command.parse(SECTION, first + number * size)
        raw = entry.fields
        # A section's offset has 32 bits. Past 4 GiB, only its segment knows the rest.
        implied = segment.offset + raw.address - segment.address
        wrapped = segment.file_size and implied > 0 and implied & 0xFFFFFFFF == raw.offset
        offset = implied if wrapped else raw.offset
        section = Section(c_string(raw.segment), c_string(raw.name), raw.address, raw.size, offset)
        commands.sections.append((section, entry))


def _check_sections_apart(commands: LoadCommands) -> None:
    """Refuse overlaps, which would have weights read as tasks, or tasks stripped as weights."""
    end, owner = commands.end, "the load commands"
    for section, entry in sorted(commands.sections, key=lambda pair: pair[0].offset):
        if section.offset and section.size and (section.holds_tasks or section.holds_weights):
            if section.offset < end:
                raise FormatError(f"section {section} overlaps {owner}", entry.offset)
            end, owner = section.offset + section.size, f"section {section}"
