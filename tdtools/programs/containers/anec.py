"""Asahi Linux's container: a header, then linked h13 tasks, then their weights.

It has no magic number, target or names. eiln/anecc makes one from a .hwx.
"""

from collections.abc import Iterator
from typing import IO, Any

from construct import Int32ul, Int64ul, Struct

from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.programs.containers.contents import (
    MAX_TASK_BYTES,
    SECTION_NAMES,
    UNNAMED_STREAM,
    Buffer,
    BufferPlace,
    Contents,
    DecodedStreams,
    Section,
    Stream,
    Tensor,
)
from tdtools.programs.descriptors.framing import TaskSection, walk_linked
from tdtools.programs.descriptors.generations import schema_in
from tdtools.programs.registers.catalog import Catalog
from tdtools.programs.registers.fields import WORD_BYTES

SUFFIXES: tuple[str, ...] = (".anec", ".ane")

_NOT_ANEC = "not an .anec or .ane file of Asahi Linux, or a damaged one"
_TARGET = "h13"
_SLOT_COUNT = 32
_TASK_SLOT, _WEIGHT_SLOT, _FIRST_TENSOR_SLOT = 0, 1, 4
_TILE_BYTES = 0x4000
_WEIGHT_ALIGNMENT = 16
_TASK_HEADER_BYTES = 0x28
_ELEMENT_BYTES = 2
_EARLY_BODY, _LATE_BODY = 0x800, 0x1000

_HEADER = Struct(
    "body_bytes" / Int64ul,
    "first_task_bytes" / Int32ul,
    "task_count" / Int32ul,
    "task_bytes" / Int64ul,
    "weight_bytes" / Int64ul,
    "input_count" / Int32ul,
    "output_count" / Int32ul,
    "tiles" / Int32ul[_SLOT_COUNT],
)
# One of these per slot follows the header.
_TENSOR = Struct("shape" / Int64ul[4], "channel_stride" / Int64ul, "row_stride" / Int64ul)
_TASK_COUNT_AT = 0xC


def recognises(file: Input) -> bool:
    """Return whether a file begins with a header whose sizes and counts agree."""
    try:
        _read_header(file)
    except FormatError:
        return False
    return True


def read(file: Input, known: Catalog) -> Contents:
    """Decode a file, with the slots and tensors that its header declares."""
    header, schema = _read_header(file), schema_in(known, _TARGET)
    if header.task_bytes > MAX_TASK_BYTES:
        limit = f"the limit is {MAX_TASK_BYTES >> 30} GiB"
        raise FormatError(f"the header claims {header.task_bytes} bytes of tasks; {limit}", 0)
    body = _body_offset(file)
    if file.size(body) < body:
        raise FormatError("the file is cut off inside its header", file.size())
    buffers = _buffers(header, body, file.size())
    data = file.read(body, header.task_bytes)
    decoded = DecodedStreams()
    if len(data) < header.task_bytes:
        cause = f"the file is cut off: its tasks have {len(data)} of {header.task_bytes} bytes"
        decoded.faults.append(FormatError(cause, file.size()))
    section, stream = TaskSection(schema, data, body), Stream(UNNAMED_STREAM, body, buffers=buffers)
    tasks = walk_linked(section, 0, len(section.words), header.first_task_bytes // WORD_BYTES)
    if decoded.add_stream(stream, tasks):
        decoded.check_unused(section, stream.end)
        if len(stream.tasks) != header.task_count:
            counts = f"{header.task_count}, but its stream has {len(stream.tasks)}"
            cause = f"the header gives a task count of {counts}"
            decoded.faults.append(FormatError(cause, _TASK_COUNT_AT))
    decoded.check_address_limit()
    if not stream.tasks:
        raise decoded.faults[0]
    sections = tuple(buffer.section for buffer in buffers.values())
    decoded.check_weights_present(sections, file.size())
    return Contents("anec", schema, decoded, sections, tuple(_tensors(header, file)))


def copy_without_weights(file: Input, output: IO[bytes]) -> None:
    """Copy a file up to where its weights begin. The header still gives their size."""
    header = _read_header(file)
    end = _body_offset(file) + header.body_bytes - header.weight_bytes
    output.writelines(file.chunks(0, end))


def _read_header(file: Input) -> Any:
    data = file.read(0, _HEADER.sizeof())
    if len(data) < _HEADER.sizeof():
        raise FormatError(f"{_NOT_ANEC}: it is shorter than the header", len(data))
    header = _HEADER.parse(data)
    padded_tasks = header.task_bytes + -header.task_bytes % _WEIGHT_ALIGNMENT
    tiles = -(-header.body_bytes // _TILE_BYTES)
    tensor_count = header.input_count + header.output_count
    if header.body_bytes != padded_tasks + header.weight_bytes:
        cause = "the size of its body is not that of its tasks and weights"
    elif (header.tiles[_TASK_SLOT], header.tiles[_WEIGHT_SLOT]) != (tiles, 0):
        cause = "slot 0 does not have the size of its body, or slot 1 is not empty"
    elif header.first_task_bytes not in range(
        _TASK_HEADER_BYTES, header.task_bytes + 1, WORD_BYTES
    ):
        cause = f"its first task cannot be {header.first_task_bytes} bytes long"
    elif not (header.task_count and header.input_count and header.output_count):
        cause = "it counts no tasks, no inputs or no outputs"
    elif _FIRST_TENSOR_SLOT + tensor_count > _SLOT_COUNT:
        cause = f"it counts {tensor_count} inputs and outputs, more than there are slots for"
    else:
        return header
    raise FormatError(f"{_NOT_ANEC}: {cause}", 0)


def _body_offset(file: Input) -> int:
    """Return where the tasks begin. Before a late body there are only zeros, which no task is."""
    return _EARLY_BODY if any(file.read(_EARLY_BODY, _LATE_BODY - _EARLY_BODY)) else _LATE_BODY


def _tensor_places(header: Any) -> dict[int, BufferPlace]:
    first_input = _FIRST_TENSOR_SLOT + header.output_count
    slots = range(_FIRST_TENSOR_SLOT, first_input + header.input_count)
    return {slot: "output" if slot < first_input else "input" for slot in slots}


def _buffers(header: Any, body: int, file_size: int) -> dict[int, Buffer]:
    """Return the slots' buffers. The file has no addresses, so they are laid end to end from 0."""
    buffers = {}

    def add(slot: int, place: BufferPlace, address: int, size: int, offset: int = 0) -> None:
        section = Section(*SECTION_NAMES[place], address, size, offset)
        buffers[slot] = Buffer(place, None, section, 0)

    weights_at = header.body_bytes - header.weight_bytes
    stripped = body + header.task_bytes <= file_size <= body + weights_at
    add(_TASK_SLOT, "tasks", 0, header.task_bytes, body)
    add(
        _WEIGHT_SLOT,
        "weights",
        weights_at,
        header.weight_bytes,
        0 if stripped else body + weights_at,
    )
    scratch: dict[int, BufferPlace] = {
        slot: "scratch"
        for slot in range(_WEIGHT_SLOT + 1, _FIRST_TENSOR_SLOT)
        if header.tiles[slot]
    }
    for slot, place in (scratch | _tensor_places(header)).items():
        add(slot, place, sum(header.tiles[:slot]) * _TILE_BYTES, header.tiles[slot] * _TILE_BYTES)
    return buffers


def _tensors(header: Any, file: Input) -> Iterator[Tensor]:
    """Yield the inputs and then the outputs. They have no names, so each is called by its slot."""
    for slot, place in sorted(_tensor_places(header).items(), key=lambda pair: pair[1]):
        raw = _TENSOR.parse(file.read(_HEADER.sizeof() + slot * _TENSOR.sizeof(), _TENSOR.sizeof()))
        batch_stride = raw.shape[1] * raw.channel_stride
        strides = batch_stride, raw.channel_stride, raw.row_stride, _ELEMENT_BYTES
        yield Tensor(f"slot{slot}", UNNAMED_STREAM, place, "float16", tuple(raw.shape), strides)
