"""Wraps encoded tasks in a container."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from construct import Construct

from tdtools.containers.buffers import Tensor
from tdtools.containers.hwx import macho
from tdtools.descriptors import linked, packed
from tdtools.descriptors.generations import Schema
from tdtools.errors import BuildError
from tdtools.registers.fields import WORD_BYTES

BUILDER = "built by tdtools, not by Apple's compiler"
WEIGHT_SLOT = 1

_BASE_ADDRESS = 0x30000000
_PAGE = 0x4000
_FILE_ALIGNMENT = 0x100
_DEFINED_SYMBOL = 0xF


class StreamPlan(NamedTuple):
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
    weight_section: tuple[str, str] = ("__TEXT", "__const"),
) -> bytes:
    """A file, up to its weights. With `weights_follow`, it says that they come right after."""
    texts = {stream.segment: _Region(stream.segment, "__text") for stream in streams}
    placed = [(stream, *_append(schema, texts[stream.segment], stream)) for stream in streams]
    weights = _Region(*weight_section, weight_bytes)
    regions = [*texts.values(), weights]
    address = _BASE_ADDRESS
    for region in regions:
        region.address = address
        address += _round_up(region.size + 1, _PAGE)
    starts = [(stream, texts[stream.segment].address + at, size) for stream, at, size in placed]
    named = [] if schema.procedure_commands else starts
    fixed = [_procedure(schema, *s, weights.address) for s in starts if schema.procedure_commands]
    fixed += map(_tensor, tensors)
    fixed.append(_command(macho.LC_IDENT, f"ANEC v1\n{BUILDER}\n\t-t {schema.target}\n\0".encode()))
    symbols, strings = _symbols({macho.STREAM_SYMBOL + s.name: start for s, start, _ in named})

    def head(symbols_at: int) -> bytes:
        table = {
            "offset": symbols_at,
            "count": len(symbols) // macho.SYMBOL.sizeof(),
            "strings_offset": symbols_at + len(symbols),
            "strings_size": len(strings),
        }
        commands = [*map(_segment, regions), *fixed]
        commands.append(_command(macho.LC_SYMTAB, macho.SYMBOL_TABLE.build(table)))
        counts = {"command_count": len(commands), "command_bytes": sum(map(len, commands))}
        return macho.HEADER.build({"subtype": schema.subtype, **counts}) + b"".join(commands)

    # Offsets do not change the commands' length, so a first pass tells where the rest begins.
    symbols_at = len(head(0))
    body = bytearray(symbols + strings)
    for region in regions if weights_follow else texts.values():
        body += bytes(-(symbols_at + len(body)) % _FILE_ALIGNMENT)
        region.offset = symbols_at + len(body)
        body += region.data
    return head(symbols_at) + body


def _append(schema: Schema, region: _Region, stream: StreamPlan) -> tuple[int, int]:
    """Add a stream to its section. Returns its start and its size."""
    if not stream.tasks:
        raise BuildError(f"procedure {stream.name} has no tasks")
    is_linked = schema.framing == "linked"
    data = linked.join(schema, stream.tasks) if is_linked else packed.join(stream.tasks)
    start = _round_up(region.size, linked.ALIGNMENT if schema.procedure_commands else _PAGE)
    region.data = region.data.ljust(start, b"\0") + data
    region.size = len(region.data)
    return start, len(data)


def _segment(region: _Region) -> bytes:
    names = [name.encode().ljust(macho.NAME_BYTES, b"\0") for name in (region.segment, region.name)]
    place = {"address": region.address, "size": region.size, "offset": region.offset}
    stored = region.size if region.offset else 0
    segment = macho.SEGMENT.build(
        place | {"name": names[0], "file_size": stored, "section_count": 1}
    )
    section = macho.SECTION.build(place | {"segment": names[0], "name": names[1]})
    return _command(macho.LC_SEGMENT, segment + section)


def _procedure(schema: Schema, stream: StreamPlan, address: int, size: int, weights: int) -> bytes:
    flavor, struct = macho.PROCEDURES[schema.framing]
    slots = [0] * macho.SLOT_COUNTS[schema.framing]
    slots[0], slots[WEIGHT_SLOT] = address, weights
    fields = {
        "slots": slots,
        "address": address,
        "task_count": len(stream.tasks),
        "first_words_minus_one": len(stream.tasks[0]) // WORD_BYTES - 1,
        "opener_words": packed.FRAME_WORDS,
        "stream_words": size // WORD_BYTES,
    }
    return _thread(flavor, struct, fields, {"name_offset": stream.name})


def _tensor(tensor: Tensor) -> bytes:
    def number(table: dict[int, str], name: str) -> int:
        numbers = {text: number for number, text in table.items()}
        if name not in numbers:
            raise BuildError(f"tensor {tensor.name}: {name} is not one of {', '.join(numbers)}")
        return numbers[name]

    fields = {
        "direction": number(macho.DIRECTIONS, tensor.direction),
        "element_type": number(macho.ELEMENT_TYPES, tensor.element_type),
        "shape": tensor.shape,
        "strides": tensor.strides,
    }
    names = {"procedure_offset": tensor.procedure, "name_offset": tensor.name}
    return _thread(macho.TENSOR_FLAVOR, macho.TENSOR, fields, names)


def _thread(
    flavor: int, struct: Construct[Any, Any], fields: dict[str, Any], names: dict[str, str]
) -> bytes:
    strings = b""
    for key, name in names.items():
        fields[key] = (
            macho.COMMAND.sizeof() + macho.THREAD.sizeof() + struct.sizeof() + len(strings)
        )
        strings += name.encode() + b"\0"
    start = macho.THREAD.build({"flavor": flavor, "word_count": struct.sizeof() // WORD_BYTES})
    return _command(macho.LC_THREAD, start + struct.build(fields) + strings)


def _symbols(addresses: dict[str, int]) -> tuple[bytes, bytes]:
    entries, strings = b"", b"\0"
    for name, address in addresses.items():
        kind = {"type": _DEFINED_SYMBOL, "section": 1, "description": 0}
        entries += macho.SYMBOL.build({"name_offset": len(strings), "value": address, **kind})
        strings += name.encode() + b"\0"
    return entries, strings


def _command(kind: int, body: bytes) -> bytes:
    size = _round_up(macho.COMMAND.sizeof() + len(body), 8)
    return (macho.COMMAND.build({"kind": kind, "size": size}) + body).ljust(size, b"\0")


def _round_up(size: int, step: int) -> int:
    return size + -size % step
