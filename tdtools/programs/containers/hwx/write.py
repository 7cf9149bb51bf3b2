"""Writes a .hwx: around encoded tasks, or as a copy without weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

from construct import Construct

from tdtools.errors import BuildError, FormatError
from tdtools.files import Input
from tdtools.programs.containers.contents import SECTION_NAMES, Tensor
from tdtools.programs.containers.hwx.structs import (
    BINDINGS,
    COMMAND,
    DIRECTIONS,
    ELEMENT_TYPES,
    LC_BINDING_64,
    LC_IDENT,
    LC_SEGMENT,
    LC_SYMTAB,
    LC_THREAD,
    MACH_HEADER,
    NAME_BYTES,
    PROCEDURES,
    RELOCATION_BYTES,
    SECTION,
    SEGMENT,
    SLOT_COUNTS,
    STREAM_SYMBOL,
    SYMBOL,
    SYMBOL_TABLE,
    TENSOR,
    TENSOR_FLAVOR,
    THREAD,
    LoadCommands,
    Record,
    read_commands,
)
from tdtools.programs.containers.hwx.symbols import DEBUG_SECTION, Layers, encode_layers
from tdtools.programs.containers.image import Content, Image, StreamPlan
from tdtools.programs.descriptors.framing import (
    FRAME_WORDS,
    LINK_ALIGNMENT,
)
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.registers.fields import WORD_BYTES

BUILDER = "built by tdtools, not by Apple's compiler"

_BASE_ADDRESS = 0x30000000
_PAGE = 0x4000
_FILE_ALIGNMENT = 0x100
_DEFINED_SYMBOL = 0xF


@dataclass
class _Section:
    segment: str
    name: str
    size: int = 0
    content: Content | None = None
    address: int = 0
    offset: int = 0


def write(image: Image, output: IO[bytes]) -> None:
    """Write a file. Its weights come last, and those with no content get no bytes in it."""
    schema, streams = image.schema, image.streams
    texts = {stream.segment: bytearray() for stream in streams}
    placed = [(stream, *_append(schema, texts[stream.segment], stream)) for stream in streams]
    stored = {segment: _stored(segment, "__text", data) for segment, data in texts.items()}
    sections = list(stored.values())
    if layers := _layers_by_procedure(streams):
        sections.append(_stored(*DEBUG_SECTION, encode_layers(layers)))
    bound = {
        each: _Section(*(each.names or SECTION_NAMES[each.place]), each.size, each.content)
        for each in image.regions
    }
    sections += bound.values()
    address = _BASE_ADDRESS
    for section in sections:
        section.address = address
        address += _round_up(section.size + 1, _PAGE)
    starts = [(stream, stored[stream.segment].address + at, size) for stream, at, size in placed]
    named = [] if schema.procedure_commands else starts
    # Without a table of slots, only the tensors' order tells which is which.
    listed = sorted(image.bindings, key=lambda each: (each.slot or 0) if named else 0)
    tensors = {b.tensor: bound[b.region].address + b.offset for b in listed if b.tensor}

    fixed = [_binding(tensor, address) for tensor, address in tensors.items()]
    for stream, start, size in starts if schema.procedure_commands else ():
        slots = {each.slot: bound[each.region].address + each.offset for each in stream.bindings}
        fixed.append(_procedure(schema, stream, start, size, slots))
    fixed += map(_tensor, tensors)
    lines = [*image.compiler, BUILDER] if image.compiler else [BUILDER, f"\t-t {schema.target}"]
    fixed.append(_command(LC_IDENT, "\n".join(["ANEC v1", *lines, "\0"]).encode(errors="replace")))
    symbols, strings = _symbols({STREAM_SYMBOL + s.name: start for s, start, _ in named})

    def head(symbols_at: int) -> bytes:
        table = {
            "offset": symbols_at,
            "count": len(symbols) // SYMBOL.sizeof(),
            "strings_offset": symbols_at + len(symbols),
            "strings_size": len(strings),
        }
        commands = [*map(_segment, sections), *fixed]
        commands.append(_command(LC_SYMTAB, SYMBOL_TABLE.build(table)))
        counts = {"command_count": len(commands), "command_bytes": sum(map(len, commands))}
        return MACH_HEADER.build({"subtype": schema.subtype, **counts}) + b"".join(commands)

    # Offsets do not change the commands' length, so a first pass tells where the rest begins.
    symbols_at = len(head(0))
    end = symbols_at + len(symbols + strings)
    for section in sections:
        if section.content:
            section.offset = _round_up(end, _FILE_ALIGNMENT)
            end = section.offset + section.size
    output.write(head(symbols_at) + symbols + strings)
    for section in sections:
        if section.content:
            output.write(bytes(section.offset - output.tell()))
            output.writelines(section.content())


def is_built(file: Input) -> bool:
    """Say whether a file is a .hwx that `write` made."""
    try:
        return BUILDER in read_commands(file).identity
    except FormatError:
        return False


def _stored(segment: str, name: str, data: bytes | bytearray) -> _Section:
    return _Section(segment, name, len(data), lambda: [bytes(data)])


def _append(schema: Schema, section: bytearray, stream: StreamPlan) -> tuple[int, int]:
    """Add a stream to its section, and return its start and its size."""
    data = replace(stream, opener=None).joined(schema)
    section += bytes(-len(section) % (LINK_ALIGNMENT if schema.procedure_commands else _PAGE))
    section += data
    return len(section) - len(data), len(data)


def _layers_by_procedure(streams: Sequence[StreamPlan]) -> Layers:
    """Return layer names as debug info has them: by procedure, and by a task's number in it."""
    named: Layers = {}
    counts = Counter[str]()
    for stream in streams:
        for position, names in stream.layers.items():
            named.setdefault(stream.name, {})[counts[stream.name] + position] = names
        counts[stream.name] += len(stream.tasks)
    return named


def _segment(region: _Section) -> bytes:
    names = [name.encode().ljust(NAME_BYTES, b"\0") for name in (region.segment, region.name)]
    place = {"address": region.address, "size": region.size, "offset": region.offset}
    stored = region.size if region.offset else 0
    segment = SEGMENT.build(place | {"name": names[0], "file_size": stored, "section_count": 1})
    place["offset"] &= 0xFFFFFFFF  # past 4 GiB, only the segment has the whole offset
    section = SECTION.build(place | {"segment": names[0], "name": names[1]})
    return _command(LC_SEGMENT, segment + section)


def _procedure(
    schema: Schema, stream: StreamPlan, address: int, size: int, slots: dict[int | None, int]
) -> bytes:
    if (last := max(filter(None, slots), default=0)) >= SLOT_COUNTS[schema.framing]:
        raise BuildError(f"{schema.target} has no slot {last}")
    flavor, struct = PROCEDURES[schema.framing]
    fields = {
        "slots": [address, *(slots.get(i, 0) for i in range(1, SLOT_COUNTS[schema.framing]))],
        "address": address,
        "task_count": len(stream.tasks),
        "first_words_minus_one": len(stream.tasks[0]) // WORD_BYTES - 1,
        "opener_words": FRAME_WORDS,
        "stream_words": size // WORD_BYTES,
    }
    return _thread(flavor, struct, fields, {"name_offset": stream.name})


def _binding(tensor: Tensor, address: int) -> bytes:
    struct = BINDINGS[LC_BINDING_64]
    fields = {"name_offset": COMMAND.sizeof() + struct.sizeof(), "address": address}
    return _command(LC_BINDING_64, struct.build(fields) + tensor.name.encode() + b"\0")


def _tensor(tensor: Tensor) -> bytes:
    def number(table: dict[int, str], name: str) -> int:
        numbers = {text: number for number, text in table.items()}
        if name not in numbers:
            raise BuildError(f"tensor {tensor.name}: {name} is not one of {', '.join(numbers)}")
        return numbers[name]

    fields = {
        "direction": number(DIRECTIONS, tensor.direction),
        "element_type": number(ELEMENT_TYPES, tensor.element_type),
        "shape": tensor.shape,
        "strides": tensor.strides,
    }
    names = {"procedure_offset": tensor.procedure, "name_offset": tensor.name}
    return _thread(TENSOR_FLAVOR, TENSOR, fields, names)


def _thread(
    flavor: int, struct: Construct[Any, Any], fields: dict[str, Any], names: dict[str, str]
) -> bytes:
    strings = b""
    for key, name in names.items():
        fields[key] = COMMAND.sizeof() + THREAD.sizeof() + struct.sizeof() + len(strings)
        strings += name.encode() + b"\0"
    start = THREAD.build({"flavor": flavor, "word_count": struct.sizeof() // WORD_BYTES})
    return _command(LC_THREAD, start + struct.build(fields) + strings)


def _symbols(addresses: dict[str, int]) -> tuple[bytes, bytes]:
    entries, strings = b"", b"\0"
    for name, address in addresses.items():
        kind = {"type": _DEFINED_SYMBOL, "section": 1, "description": 0}
        entries += SYMBOL.build({"name_offset": len(strings), "value": address, **kind})
        strings += name.encode() + b"\0"
    return entries, strings


def _command(kind: int, body: bytes) -> bytes:
    size = _round_up(COMMAND.sizeof() + len(body), 8)
    return (COMMAND.build({"kind": kind, "size": size}) + body).ljust(size, b"\0")


def _round_up(size: int, step: int) -> int:
    return size + -size % step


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
        relocations = entry.fields.relocation_count * RELOCATION_BYTES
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
        start = moved(record.fields.offset)
        end = moved(record.fields.offset + record.fields.file_size)
        patch(SEGMENT, record, offset=start if end > start else 0, file_size=end - start)
    for section, record in commands.sections:
        offset = 0 if section.holds_weights else moved(section.offset) & 0xFFFFFFFF
        relocations = moved(record.fields.relocation_offset)
        patch(SECTION, record, offset=offset, relocation_offset=relocations)
    if table := commands.symbol_table:
        offsets = {key: moved(table.fields[key]) for key in ("offset", "strings_offset")}
        patch(SYMBOL_TABLE, table, **offsets)
    return head
