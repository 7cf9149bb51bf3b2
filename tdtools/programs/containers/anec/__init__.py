"""Asahi Linux's container: a header, then a body of tasks and their weights.

It has no magic number, target or names. Only the tasks say which slots are inputs and which are
outputs, so those are bound later, by flow/slots.py.
"""

from typing import IO, Any

from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.programs.containers.anec.header import (
    EARLY_BODY,
    HEADER,
    LATE_BODY,
    SLOT_COUNT,
    TILE_SIZES,
    Anec,
    tile_bytes_of,
    tiles_for,
    weight_offset,
)
from tdtools.programs.containers.anec.tasks import read_tasks
from tdtools.programs.containers.anec.write import write
from tdtools.programs.containers.contents import (
    FIRST_TENSOR_SLOT,
    MAX_TASK_BYTES,
    TASK_SLOT,
    WEIGHT_SLOT,
    Contents,
)
from tdtools.programs.registers.catalog import Catalog

__all__ = ["SUFFIXES", "copy_without_weights", "read", "recognises", "write"]

SUFFIXES: tuple[str, ...] = (".anec", ".ane")

_NOT_ANEC = "not an .anec or .ane file of Asahi Linux, or a damaged one"
_SMALLEST_TASK_BYTES = 32


def recognises(file: Input) -> bool:
    """Return whether a file begins with a header whose sizes and counts agree with each other."""
    try:
        _read_header(file)
    except FormatError:
        return False
    return True


def read(file: Input, known: Catalog, target: str | None) -> Contents:
    """Decode a file as `target`, or else as the generation that its tasks fit best."""
    header, start = _read_header(file), _body_offset(file)
    if header.task_bytes > MAX_TASK_BYTES:
        limit = f"the limit is {MAX_TASK_BYTES >> 30} GiB"
        raise FormatError(f"the header claims {header.task_bytes} bytes of tasks; {limit}", 0)
    if file.size(start) < start:
        raise FormatError("the file is cut off inside its header", file.size())
    data = file.read(start, header.task_bytes)
    (schema, decoded, *_), targets = read_tasks(header, data, start, known, target)
    if len(data) < header.task_bytes:
        cause = f"the file is cut off: its tasks have {len(data)} of {header.task_bytes} bytes"
        decoded.faults.insert(0, FormatError(cause, file.size()))
    decoded.check_address_limit()
    if not decoded.task_count:
        raise decoded.faults[0]
    body, tasks = range(start, start + header.body_bytes), range(start, start + header.task_bytes)
    first = start + weight_offset(header.task_bytes, schema.framing)
    weights = range(first, first + header.weight_bytes)
    size = file.size()
    if first < size < min(weights.stop, body.stop):
        decoded.warn_of_cut_weights(size)
    stored = _stored_weights(file, body, tasks, weights)
    anec = Anec(header, tile_bytes_of(header), body, tasks, weights, stored, size <= first, targets)
    return Contents("anec", schema, decoded, anec=anec)


def copy_without_weights(file: Input, output: IO[bytes]) -> None:
    """Copy a file up to the end of its tasks. The header still gives the size of the weights."""
    header = _read_header(file)
    output.writelines(file.chunks(0, _body_offset(file) + header.task_bytes))
    output.write(bytes(weight_offset(header.task_bytes, "linked") - header.task_bytes))


def _read_header(file: Input) -> Any:
    data = file.read(0, HEADER.sizeof())
    if len(data) < HEADER.sizeof():
        raise FormatError(f"{_NOT_ANEC}: it is shorter than the header", len(data))
    header = HEADER.parse(data)
    padding = header.body_bytes - header.task_bytes - header.weight_bytes
    fills_slot = header.tiles[TASK_SLOT] in (tiles_for(header.body_bytes, n) for n in TILE_SIZES)
    tensor_count = header.input_count + header.output_count
    if padding < 0 or (padding >= TILE_SIZES[0] and not fills_slot):
        cause = "the size of its body is not that of its tasks and weights"
    elif header.task_bytes < _SMALLEST_TASK_BYTES:
        cause = f"its tasks cannot be {header.task_bytes} bytes long"
    elif not header.tiles[TASK_SLOT] or header.tiles[WEIGHT_SLOT]:
        cause = "slot 0 is empty, or slot 1 is not"
    elif not 0 < tensor_count <= SLOT_COUNT - FIRST_TENSOR_SLOT:
        cause = f"it cannot have {tensor_count} inputs and outputs"
    else:
        return header
    raise FormatError(f"{_NOT_ANEC}: {cause}", 0)


def _body_offset(file: Input) -> int:
    """Return where the tasks begin: at the early offset, unless only zeros lie there."""
    return EARLY_BODY if any(file.read(EARLY_BODY, LATE_BODY - EARLY_BODY)) else LATE_BODY


def _stored_weights(file: Input, body: range, tasks: range, weights: range) -> int:
    """Return where the weights begin in the file, as far as its sizes and its padding show."""

    def is_padding(start: int, end: int) -> bool:
        return not any(chunk.strip(b"\0") for chunk in file.chunks(start, min(end, file.size())))

    at_end = weights.start + body.stop - weights.stop
    if not weights:
        return weights.start
    if at_end < weights.start:
        return at_end
    if not is_padding(tasks.stop, weights.start):
        return tasks.stop
    is_later = is_padding(weights.start, at_end) and not is_padding(weights.stop, body.stop)
    return at_end if is_later else weights.start
