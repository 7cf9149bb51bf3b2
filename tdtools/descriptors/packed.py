"""Packed framing, from h14: tasks state their own size and follow each other in 16-byte frames."""

from collections.abc import Iterator, Sequence

from construct import Int32ul

from tdtools.descriptors.descriptor import Descriptor
from tdtools.descriptors.framing import TaskSection
from tdtools.registers.fields import WORD_BYTES

FRAME_WORDS = 4
OPENER: bytes = Int32ul[FRAME_WORDS].build([1, 0, 0, 0])


def opens_at(section: TaskSection, position: int) -> bool:
    """Return whether a stream's opener is at this position."""
    return section.data.startswith(OPENER, position * WORD_BYTES)


def walk(section: TaskSection, origin: int, limit: int) -> Iterator[Descriptor]:
    """Yield the tasks from `origin` up to `limit`, stepping over openers and padding."""
    words, schema = section.words, section.schema
    size_at, read_size = schema.header_position("task_size"), schema.values["header.task_size"].read
    position = origin
    while (found := section.first_non_zero(position, limit)) is not None:
        start = found - (found - origin) % FRAME_WORDS
        size = read_size(words[start + size_at]) if start + size_at < limit else 0
        if start < position or not (size or opens_at(section, start)):
            raise section.unaccounted(found)
        if size:
            yield section.task(start, size, limit)
        position = start + (size or FRAME_WORDS)


def join(tasks: Sequence[bytes]) -> bytes:
    """Return a stream of these tasks."""
    stream = bytearray(OPENER)
    for task in tasks:
        stream += bytes(-len(stream) % len(OPENER)) + task
    return bytes(stream)
