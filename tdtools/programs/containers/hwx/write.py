"""Writes a .hwx: around encoded tasks, or as a copy without weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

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
from tdtools.programs.containers.hwx.symbols import DEBUG_SECTION, TaskLayers, encode_layers
from tdtools.programs.descriptors.framing import (
    FRAME_WORDS,
    LINK_ALIGNMENT,
    join_linked,
    join_packed,
)
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.registers.fields import WORD_BYTES

BUILDER = "built by tdtools, not by Apple's compiler"
WEIGHT_SLOT, SCRATCH_SLOT, FIRST_TENSOR_SLOT = 1, 3, 4

_BASE_ADDRESS = 0x30000000
_PAGE = 0x4000
_FILE_ALIGNMENT = 0x100
_DEFINED_SYMBOL = 0xF


class StreamPlan(NamedTuple):
    """The encoded tasks of one stream, its procedure's name, and the segment to put it in."""

    name: str
    tasks: Sequence[bytes]
    segment: str = "__TEXT"


@dataclass
class _Region:
    segment: str
    name: str
    size: int = 0
    data: bytes = b""
    address: int = 0
    offset: int = 0


def write_container(
    schema: Schema,
    streams: Sequence[StreamPlan],
    tensors: Sequence[Tensor] = (),
    weight_bytes: int = 0,
    *,
    weights_follow: bool = False,
    weight_section: tuple[str, str] = SECTION_NAMES["weights"],
    scratch_bytes: int = 0,
    layers: Mapping[str, TaskLayers] | None = None,
) -> bytes:
    """Return a file, up to its weights. With `weights_follow`, it says that they come right after.

    Slot 1 is the weights and slot 3 the scratch memory. A procedure's tensors are in slots 4, 5
    and so on, in the order given. `layers` becomes debug info: it maps a procedure's name to the
    layer names of its tasks, by their number in the procedure.
    """
    tensor_commands = [_tensor(tensor) for tensor in tensors]
    texts = {stream.segment: _Region(stream.segment, "__text") for stream in streams}
    placed = [(stream, *_append(schema, texts[stream.segment], stream)) for stream in streams]
    weights = _Region(*weight_section, weight_bytes)
    scratch = _Region(*SECTION_NAMES["scratch"], scratch_bytes)
    bound = [(tensor, _tensor_region(tensor)) for tensor in tensors]
    stored = list(texts.values())
    if layers:
        records = encode_layers(layers)
        stored.append(_Region(*DEBUG_SECTION, len(records), records))
    regions = [
        *stored,
        weights,
        *([scratch] if scratch_bytes else []),
        *(region for _, region in bound),
    ]
    address = _BASE_ADDRESS
    for region in regions:
        region.address = address
        address += _round_up(region.size + 1, _PAGE)
    starts = [(stream, texts[stream.segment].address + at, size) for stream, at, size in placed]
    named = [] if schema.procedure_commands else starts
    procedures = {stream.name for stream in streams}

    def slots_of(stream: StreamPlan) -> dict[int, int]:
        # A tensor that names none of the procedures belongs to them all.
        others = procedures - {stream.name}
        own = (region.address for tensor, region in bound if tensor.procedure not in others)
        slots = {WEIGHT_SLOT: weights.address, SCRATCH_SLOT: scratch.address}
        return slots | dict(enumerate(own, FIRST_TENSOR_SLOT))

    fixed = [_binding(tensor, region.address) for tensor, region in bound]
    if schema.procedure_commands:
        fixed += [_procedure(schema, s, start, size, slots_of(s)) for s, start, size in starts]
    fixed += tensor_commands
    fixed.append(_command(LC_IDENT, f"ANEC v1\n{BUILDER}\n\t-t {schema.target}\n\0".encode()))
    symbols, strings = _symbols({STREAM_SYMBOL + s.name: start for s, start, _ in named})

    def head(symbols_at: int) -> bytes:
        table = {
            "offset": symbols_at,
            "count": len(symbols) // SYMBOL.sizeof(),
            "strings_offset": symbols_at + len(symbols),
            "strings_size": len(strings),
        }
        commands = [*map(_segment, regions), *fixed]
        commands.append(_command(LC_SYMTAB, SYMBOL_TABLE.build(table)))
        counts = {"command_count": len(commands), "command_bytes": sum(map(len, commands))}
        return MACH_HEADER.build({"subtype": schema.subtype, **counts}) + b"".join(commands)

    # Offsets do not change the commands' length, so a first pass tells where the rest begins.
    symbols_at = len(head(0))
    body = bytearray(symbols + strings)
    for region in [*stored, weights] if weights_follow else stored:
        body += bytes(-(symbols_at + len(body)) % _FILE_ALIGNMENT)
        region.offset = symbols_at + len(body)
        body += region.data
    return head(symbols_at) + body


def _append(schema: Schema, region: _Region, stream: StreamPlan) -> tuple[int, int]:
    """Add a stream to its section, and return its start and its size."""
    if not stream.tasks:
        raise BuildError(f"procedure {stream.name} has no tasks")
    is_linked = schema.framing == "linked"
    data = join_linked(schema, stream.tasks) if is_linked else join_packed(stream.tasks)
    start = _round_up(region.size, LINK_ALIGNMENT if schema.procedure_commands else _PAGE)
    region.data = region.data.ljust(start, b"\0") + data
    region.size = len(region.data)
    return start, len(data)


def _segment(region: _Region) -> bytes:
    names = [name.encode().ljust(NAME_BYTES, b"\0") for name in (region.segment, region.name)]
    place = {"address": region.address, "size": region.size, "offset": region.offset}
    stored = region.size if region.offset else 0
    segment = SEGMENT.build(place | {"name": names[0], "file_size": stored, "section_count": 1})
    section = SECTION.build(place | {"segment": names[0], "name": names[1]})
    return _command(LC_SEGMENT, segment + section)


def _procedure(
    schema: Schema, stream: StreamPlan, address: int, size: int, slots: dict[int, int]
) -> bytes:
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


def _tensor_region(tensor: Tensor) -> _Region:
    names = SECTION_NAMES["input" if tensor.direction == "input" else "output"]
    size = max(count * stride for count, stride in zip(tensor.shape, tensor.strides, strict=True))
    return _Region(*names, size)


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
        start, end = (
            moved(record.fields.offset),
            moved(record.fields.offset + record.fields.file_size),
        )
        patch(SEGMENT, record, offset=start if end > start else 0, file_size=end - start)
    for section, record in commands.sections:
        offset = 0 if section.holds_weights else moved(section.offset) & 0xFFFFFFFF
        relocations = moved(record.fields.relocation_offset)
        patch(SECTION, record, offset=offset, relocation_offset=relocations)
    if table := commands.symbol_table:
        offsets = {key: moved(table.fields[key]) for key in ("offset", "strings_offset")}
        patch(SYMBOL_TABLE, table, **offsets)
    return head
