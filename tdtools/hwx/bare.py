"""Reads a task stream that has no container, and so does not say what it is."""

from collections import Counter

from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.hwx import linked, macho, mistakes, packed
from tdtools.hwx.framing import TaskSection
from tdtools.hwx.generations import Schema
from tdtools.hwx.streams import MAX_TASK_BYTES, UNNAMED_STREAM, Harvest, Stream
from tdtools.registers.fields import WORD_BYTES


def read_bare(schema: Schema, file: Input) -> Harvest:
    """The tasks of a stream without a container."""
    if file.read(0, WORD_BYTES) == macho.MAGIC_BYTES:
        raise FormatError("this is a whole .hwx file, not a bare stream; leave out --raw", 0)
    if mistake := mistakes.by_content(file):
        raise FormatError(mistake, 0)
    if file.size(MAX_TASK_BYTES + 1) > MAX_TASK_BYTES:
        raise FormatError(f"a stream may have at most {MAX_TASK_BYTES >> 30} GiB", MAX_TASK_BYTES)
    section = TaskSection(schema, file.read(0, MAX_TASK_BYTES), 0)
    harvest, stream = Harvest(), Stream(UNNAMED_STREAM, 0)
    if schema.framing == "linked":
        # Constants may follow the last task.
        harvest.gather(stream, linked.walk(section, 0, len(section.words), None))
    elif harvest.gather(stream, packed.walk(section, 0, len(section.words))):
        harvest.account(section, len(section.words))
    harvest.limit_addresses()
    _check_target(schema, harvest)
    return harvest


def _check_target(schema: Schema, harvest: Harvest) -> None:
    """A stream of another generation often frames without error, but writes to nowhere."""
    doubt = f"; is {schema.target} the right target?"
    layouts = Counter(task.layout for task in harvest.streams[0].tasks)
    written = sum(
        n * (len(layout.positions) - layout.header_words) for layout, n in layouts.items()
    )
    unknown = sum(n * len(layout.unknown_addresses) for layout, n in layouts.items())
    if 2 * unknown > written:
        raise FormatError(f"{unknown} of the {written} written addresses are unknown{doubt}", 0)
    for fault in harvest.faults:
        fault.cause += doubt
    # The packed generations are so alike that this is the only sign of a near miss.
    odd = any(head.odd_bits for layout in layouts for head in layout.heads)
    if schema.framing == "packed" and (unknown or odd):
        what = "unknown registers" if unknown else "packet heads with unknown bits"
        harvest.warnings.append(
            f"it has {what}, which no real {schema.target} task seen has{doubt}"
        )
    if not written:
        raise (harvest.faults or [FormatError(f"no task writes any register{doubt}", 0)])[0]
