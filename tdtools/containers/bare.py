"""Reads a task stream that has no container, and so does not say what it is."""

from collections import Counter

from tdtools import filetypes
from tdtools.containers.streams import (
    MAX_TASK_BYTES,
    UNNAMED_STREAM,
    Contents,
    DecodedStreams,
    Stream,
)
from tdtools.descriptors import linked, packed
from tdtools.descriptors.framing import TaskSection
from tdtools.descriptors.generations import Schema, schema_in
from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.registers.catalog import Catalog


def read(file: Input, known: Catalog, raw: str) -> Contents:
    """Decode a stream of the target that `raw` names."""
    schema = schema_in(known, known.resolve(raw))
    if mistake := filetypes.by_content(file):
        raise FormatError(mistake, 0)
    if file.size(MAX_TASK_BYTES + 1) > MAX_TASK_BYTES:
        raise FormatError(f"a stream may have at most {MAX_TASK_BYTES >> 30} GiB", MAX_TASK_BYTES)
    section = TaskSection(schema, file.read(0, MAX_TASK_BYTES), 0)
    decoded, stream = DecodedStreams(), Stream(UNNAMED_STREAM, 0)
    if schema.framing == "linked":
        # Constants may follow the last task.
        decoded.gather(stream, linked.walk(section, 0, len(section.words), None))
    elif decoded.gather(stream, packed.walk(section, 0, len(section.words))):
        decoded.account(section, len(section.words))
    decoded.limit_addresses()
    _check_target(schema, decoded)
    return Contents("bare", schema, decoded)


def _check_target(schema: Schema, decoded: DecodedStreams) -> None:
    """A stream of another generation often frames without error, but writes to nowhere."""
    doubt = f"; is {schema.target} the right target?"
    layouts = Counter(task.layout for task in decoded.streams[0].tasks)
    written = sum(
        n * (len(layout.positions) - layout.header_words) for layout, n in layouts.items()
    )
    unknown = sum(n * len(layout.unknown_addresses) for layout, n in layouts.items())
    if 2 * unknown > written:
        raise FormatError(f"{unknown} of the {written} written addresses are unknown{doubt}", 0)
    for fault in decoded.faults:
        fault.cause += doubt
    # The packed generations are so alike that this is the only sign of a near miss.
    odd = any(head.odd_bits for layout in layouts for head in layout.heads)
    if schema.framing == "packed" and (unknown or odd):
        what = "unknown registers" if unknown else "packet heads with unknown bits"
        decoded.warnings.append(
            f"it has {what}, which no real {schema.target} task seen has{doubt}"
        )
    if not written:
        raise (decoded.faults or [FormatError(f"no task writes any register{doubt}", 0)])[0]
