"""Reads and writes a task stream that has no container, and so does not say what it is."""

import io
from collections import Counter
from contextlib import suppress
from typing import IO

from tdtools import filetypes
from tdtools.errors import BuildError, FormatError, UsageError
from tdtools.files import Input
from tdtools.programs.containers.contents import (
    MAX_TASK_BYTES,
    SECTION_NAMES,
    UNNAMED_STREAM,
    WEIGHT_SLOT,
    Buffer,
    Contents,
    DecodedStreams,
    Section,
    Stream,
)
from tdtools.programs.containers.image import Image
from tdtools.programs.descriptors.framing import (
    CLOSING_HEAD,
    OPENER,
    TaskSection,
    largest_task,
    lost_at_end,
    lost_between,
    walk_linked,
    walk_packed,
)
from tdtools.programs.descriptors.generations import Schema, schema_in
from tdtools.programs.registers.catalog import Catalog
from tdtools.programs.registers.fields import WORD_BYTES

CONSTANT_ALIGNMENT = 16
_ROUND_BYTES = 64
_PROBE_BYTES = 1 << 16


def resembles(file: Input, known: Catalog, end: int = _PROBE_BYTES) -> bool:
    """Say whether a file's bytes before `end` begin with a task of any generation."""
    start = Input(file.name, io.BytesIO(file.read(0, min(end, _PROBE_BYTES))), None)
    for target in known.targets:
        with suppress(FormatError):
            read(start, known, target)
            return True
    return False


def read(file: Input, known: Catalog, raw: str) -> Contents:
    """Decode a stream of the target that `raw` names."""
    schema, first_words = parse_raw(known, raw)
    if other_type := filetypes.by_content(file):
        raise FormatError(other_type, 0)
    if file.size(MAX_TASK_BYTES + 1) > MAX_TASK_BYTES:
        raise FormatError(f"a stream may have at most {MAX_TASK_BYTES >> 30} GiB", MAX_TASK_BYTES)
    section = TaskSection(schema, file.read(0, MAX_TASK_BYTES), 0)
    if schema.framing == "linked":
        decoded = _read_linked(section, first_words)
    else:
        decoded = _read_packed(section)
    decoded.check_address_limit()
    _check_target(schema, decoded)
    if schema.framing == "linked" and not decoded.faults:
        _bind_constants(section.data, decoded)
    return Contents("bare", schema, decoded)


def _bind_constants(data: bytes | bytearray, decoded: DecodedStreams) -> None:
    """Bind the weight slot to what follows the tasks, at the place where the driver reads it."""
    (stream,) = decoded.streams
    end = stream.end * WORD_BYTES
    aligned = end + -end % CONSTANT_ALIGNMENT
    padding = data[end:aligned]
    start, skipped = aligned, 0
    if any(padding):
        start, skipped = end, len(padding)  # the section includes it, so that no byte is left out
        decoded.warnings.append(
            f"the padding from {end:#x} is not zero. The driver reads the weights from"
            f" {aligned:#x} all the same, and so does tdtools"
        )
    if start < len(data):
        section = Section(*SECTION_NAMES["weights"], 0, len(data) - start, start)
        stream.buffers = {WEIGHT_SLOT: Buffer("weights", None, section, skipped)}
        stream.are_inferred = True


def write(image: Image, output: IO[bytes]) -> None:
    """Write the tasks alone. Through h13, the weights of slot 1 follow them."""
    is_linked, names = image.schema.framing == "linked", {each.name for each in image.streams}
    if len(image.streams if is_linked else names) > 1:
        raise BuildError("a bare stream holds one procedure; write a .hwx")
    for stream in image.streams:
        gap = 0 if is_linked else stream.gap + -(output.tell() + stream.gap) % len(OPENER)
        output.write(bytes(gap) + stream.joined(image.schema))
    output.write(bytes(image.layout.get("padding", 0)))
    stored = [each for each in image.bindings if each.region.content] if is_linked else []
    if any(
        each.slot != WEIGHT_SLOT or (each.offset and "gap" not in image.layout) for each in stored
    ):
        raise BuildError(
            f"a bare stream holds only the weights of slot {WEIGHT_SLOT}; write a .hwx"
        )
    for content in (each.region.content for each in stored):
        output.write(bytes(image.layout.get("gap", -output.tell() % CONSTANT_ALIGNMENT)))
        output.writelines(content() if content else ())


def parse_raw(known: Catalog, raw: str) -> tuple[Schema, int | None]:
    """Return the schema that "h13" or "h13:0x274" names, and the first task's words if given."""
    target, colon, size = raw.partition(":")
    schema = schema_in(known, known.resolve(target))
    if not colon:
        return schema, None
    if schema.framing != "linked":
        raise UsageError(
            f"--raw {raw}: a task of {schema.target} states its own size; leave it out"
        )
    sizes = range(
        schema.header_words * WORD_BYTES, largest_task(schema) * WORD_BYTES + 1, WORD_BYTES
    )
    with suppress(ValueError):
        if int(size, 0) in sizes:
            return schema, int(size, 0) // WORD_BYTES
    raise UsageError(
        f"--raw {raw}: after the colon, give the first task's size in bytes,"
        f" a multiple of {WORD_BYTES} from {sizes[0]:#x} to {sizes[-1]:#x}"
    )


def _read_linked(section: TaskSection, first_words: int | None) -> DecodedStreams:
    """Return a linked stream's tasks. Whatever follows the last is taken for constants."""
    decoded, stream = DecodedStreams(), Stream(UNNAMED_STREAM, 0)
    decoded.add_stream(stream, walk_linked(section, 0, len(section.words), first_words))
    if first_words is not None:
        return decoded
    advice = f"give the task's size in bytes, as in --raw {section.schema.target}:0x274"
    if not stream.tasks:
        decoded.faults[0].cause += f"; if the task is whole, {advice}"
    elif len(stream.tasks) == 1:
        heads = [section.words[position] for position, _ in stream.tasks[0].layout.packets()]
        if CLOSING_HEAD in heads[:-1]:
            decoded.warnings.append(
                f"packets follow the one that ends real tasks; if they are weights, {advice}"
            )
    return decoded


def _read_packed(section: TaskSection) -> DecodedStreams:
    decoded, stream = DecodedStreams(), Stream(UNNAMED_STREAM, 0)
    if decoded.add_stream(stream, walk_packed(section, 0, len(section.words))) and stream.tasks:
        decoded.check_unused(section, len(section.words))
        decoded.faults += lost_between(section, stream.tasks, named=False)
        for fault in lost_at_end(section, stream.end):
            # Nothing says where a bare stream ends, and people pad one by a round number of bytes.
            if (len(section.data) - (fault.offset or 0)) % _ROUND_BYTES:
                decoded.faults.append(fault)
            else:
                decoded.warnings.append(f"{fault.message}, unless they are padding")
    return decoded


def _check_target(schema: Schema, decoded: DecodedStreams) -> None:
    """Refuse a stream of another generation, which often parses but writes unknown addresses."""
    hint = f"; is {schema.target} the right target?"
    layouts = Counter(task.layout for task in decoded.streams[0].tasks)
    written = sum(
        n * (len(layout.positions) - layout.header_words) for layout, n in layouts.items()
    )
    unknown = sum(n * len(layout.unknown_addresses) for layout, n in layouts.items())
    if 2 * unknown > written:
        raise FormatError(f"{unknown} of the {written} written addresses are unknown{hint}", 0)
    for fault in decoded.faults:
        fault.cause += hint
    # The packed generations are so alike that this is the only sign of a near miss.
    odd = any(head.odd_bits for layout in layouts for head in layout.heads)
    if schema.framing == "packed" and (unknown or odd):
        what = "unknown registers" if unknown else "packet heads with unknown bits"
        decoded.warnings.append(f"it has {what}, which no real {schema.target} task seen has{hint}")
    if not written:
        raise (decoded.faults or [FormatError(f"no task writes any register{hint}", 0)])[0]
