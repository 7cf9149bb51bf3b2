"""Copies a container without the bytes of its weight sections."""

from __future__ import annotations

from typing import IO, Any

from construct import Construct

from tdtools.containers.hwx import macho
from tdtools.containers.hwx.commands import LoadCommands, Record, read_commands
from tdtools.errors import FormatError
from tdtools.files import Input


def copy_without_weights(file: Input, output: IO[bytes]) -> None:
    """Copy a file without its weights. Their sections keep their size, at file offset 0."""
    commands = read_commands(file)
    size = file.size()
    cuts = sorted(
        (min(section.offset, size), min(section.offset + section.size, size))
        for section, _ in commands.sections
        if section.holds_weights and section.offset and section.size
    )
    _check_only_weights_are_cut(commands, cuts)
    output.write(_moved_commands(commands, file, cuts))
    position = commands.end
    for start, end in [*cuts, (size, size)]:
        output.writelines(file.chunks(position, start))
        position = end


def _check_only_weights_are_cut(commands: LoadCommands, cuts: list[tuple[int, int]]) -> None:
    kept = []
    for section, entry in commands.sections:
        relocations = entry.fields.relocation_count * macho.RELOCATION_BYTES
        kept.append((f"the relocations of {section}", entry.fields.relocation_offset, relocations))
        if section.offset and not section.holds_weights:
            kept.append((f"section {section}", section.offset, section.size))
    kept += commands.symbol_spans
    for what, offset, size in kept:
        if size and any(offset < end and start < offset + size for start, end in cuts):
            raise FormatError(f"the weights overlap {what}, which stripping would lose", offset)


def _moved_commands(commands: LoadCommands, file: Input, cuts: list[tuple[int, int]]) -> bytearray:
    head = bytearray(file.read(0, commands.end))
    size = file.size()

    def moved(offset: int) -> int:
        offset = min(offset, size)
        return offset - sum(min(end, offset) - start for start, end in cuts if start < offset)

    def patch(struct: Construct[Any, Any], record: Record, **changes: int) -> None:
        head[record.offset : record.offset + struct.sizeof()] = struct.build(
            record.fields | changes
        )

    for record in commands.segments:
        start, end = (
            moved(record.fields.offset),
            moved(record.fields.offset + record.fields.file_size),
        )
        patch(macho.SEGMENT, record, offset=start if end > start else 0, file_size=end - start)
    for section, record in commands.sections:
        offset = 0 if section.holds_weights else moved(section.offset) & 0xFFFFFFFF
        relocations = moved(record.fields.relocation_offset)
        patch(macho.SECTION, record, offset=offset, relocation_offset=relocations)
    if table := commands.symbol_table:
        offsets = {key: moved(table.fields[key]) for key in ("offset", "strings_offset")}
        patch(macho.SYMBOL_TABLE, table, **offsets)
    return head
