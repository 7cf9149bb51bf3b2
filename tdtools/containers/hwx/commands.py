"""Reads a container's header and load commands. It steps over what it does not know."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from construct import Construct, ConstructError

from tdtools import filetypes
from tdtools.containers.buffers import Section
from tdtools.containers.hwx import macho
from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.filetypes import not_a_program

MAX_COMMAND_BYTES = 64 << 20
MAX_COMMANDS = 1 << 16
MAX_SECTIONS = 1 << 14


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

    def parse(self, struct: Construct[Any, Any], start: int = macho.COMMAND.sizeof()) -> Record:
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
        return self.parse(struct, macho.COMMAND.sizeof() + macho.THREAD.sizeof()).fields

    def string(self, start: int) -> str:
        """Return the name at byte `start` of the command."""
        if not 0 < start < len(self.data):
            raise FormatError(f"a name's offset, {start:#x}, is outside its command", self.offset)
        return macho.text(self.data, start)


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
            ("the symbols", table.offset, table.count * macho.SYMBOL.sizeof()),
            ("the symbols' names", table.strings_offset, table.strings_size),
        ]


def read_commands(file: Input) -> LoadCommands:
    """Return a file's load commands, sorted by kind."""
    size = macho.HEADER.sizeof()
    start = file.read(0, size)
    if not start.startswith(filetypes.HWX_MAGIC):
        raise not_a_program(file)
    if len(start) < size:
        raise FormatError("the file is cut off inside its header", len(start))
    header = macho.HEADER.parse(start)
    if header.cpu_type != macho.CPU_TYPE:
        raise FormatError(f"CPU type {header.cpu_type:#x} is not the Neural Engine's", 4)
    commands = LoadCommands(header.subtype, size + header.command_bytes)
    for command in _commands(file, header.command_count, header.command_bytes):
        if command.kind == macho.LC_SEGMENT:
            _add_segment(commands, command)
        elif command.kind == macho.LC_THREAD:
            flavor = command.parse(macho.THREAD.flavor).fields
            commands.threads.setdefault(flavor, []).append(command)
        elif command.kind in macho.BINDINGS:
            commands.bindings.append(command)
        elif command.kind == macho.LC_SYMTAB:
            commands.symbol_table = command.parse(macho.SYMBOL_TABLE)
        elif command.kind == macho.LC_IDENT:
            commands.identity += macho.text(command.data, macho.COMMAND.sizeof()) + "\n"
    _check_sections_apart(commands)
    return commands


def _commands(file: Input, count: int, total: int) -> Iterator[Command]:
    base, smallest = macho.HEADER.sizeof(), macho.COMMAND.sizeof()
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
        command = macho.COMMAND.parse(data[start : start + smallest])
        if not smallest <= command.size <= total - start:
            raise FormatError(f"a load command cannot be {command.size} bytes long", base + start)
        yield Command(command.kind, base + start, data[start : start + command.size])
        start += command.size
    if data.count(0, start) < total - start:
        raise FormatError(f"more load commands follow the {count} in the header", base + start)


def _add_segment(commands: LoadCommands, command: Command) -> None:
    record = command.parse(macho.SEGMENT)
    commands.segments.append(record)
    segment = record.fields
    first, size = macho.COMMAND.sizeof() + macho.SEGMENT.sizeof(), macho.SECTION.sizeof()
    if segment.section_count > min(
        len(command.data) // size, MAX_SECTIONS - len(commands.sections)
    ):
        raise FormatError(f"a segment cannot have {segment.section_count} sections", command.offset)
    for number in range(segment.section_count):
        entry = command.parse(macho.SECTION, first + number * size)
        raw = entry.fields
        # A section's offset has 32 bits. Past 4 GiB, only its segment knows the rest.
        implied = segment.offset + raw.address - segment.address
        wrapped = segment.file_size and implied > 0 and implied & 0xFFFFFFFF == raw.offset
        offset = implied if wrapped else raw.offset
        section = Section(
            macho.text(raw.segment), macho.text(raw.name), raw.address, raw.size, offset
        )
        commands.sections.append((section, entry))


def _check_sections_apart(commands: LoadCommands) -> None:
    """Refuse overlaps, which would have weights read as tasks, or tasks stripped as weights."""
    end, owner = commands.end, "the load commands"
    for section, entry in sorted(commands.sections, key=lambda pair: pair[0].offset):
        if section.offset and section.size and (section.holds_tasks or section.holds_weights):
            if section.offset < end:
                raise FormatError(f"section {section} overlaps {owner}", entry.offset)
            end, owner = section.offset + section.size, f"section {section}"
