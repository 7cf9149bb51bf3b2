"""Notices stretches of zeros where tasks have been, as an interrupted download leaves them.

Zeros frame without error: inside a task they are packets, and between packed tasks padding.
"""

from collections.abc import Iterator, Sequence

from tdtools.descriptors import packed
from tdtools.descriptors.descriptor import Descriptor
from tdtools.descriptors.framing import TaskSection
from tdtools.errors import FormatError
from tdtools.registers.fields import WORD_BYTES

ZEROED = "part of the file seems to be zeroed, as by an interrupted download"

# Streams that share a section without procedure commands begin on such boundaries.
_PAGE_BYTES = 0x4000


def check_task(task: Descriptor, section_offset: int) -> None:
    """Raise FormatError if a task has packets that are nothing but two zero words.

    One such packet may be meant, unless it ends a task that has already written its shape, which
    address 0 is written with.
    """
    empty = [position for position in task.layout.zero_heads if not task.words[position + 1]]
    is_late = empty == [task.layout.size - 2] and task.get("common.in_channels")
    if len(empty) > 1 or is_late:
        offset = section_offset + (task.start + empty[0]) * WORD_BYTES
        raise FormatError(f"a task has zeros in place of its packets: {ZEROED}", offset)


def lost_between(
    section: TaskSection, tasks: Sequence[Descriptor], *, named: bool
) -> Iterator[FormatError]:
    """Yield a fault for the first gap in packed streams that is no padding, if there is one.

    `named` says that symbols mark the streams, so that a lost first stream is noticed anyway.
    """
    ids = section.schema.values["header.task_id"]
    end, previous = 0, None
    for task in tasks:
        if task.start - end >= section.schema.header_words:
            next_id = 0 if previous is None else (previous.read(ids) or 0) + 1
            for opener in _openers(section, end, task.start):
                gap = (opener - end) * WORD_BYTES
                if gap > _PAGE_BYTES if end else gap >= _PAGE_BYTES and not named:
                    yield _lost(section, end, gap)
                    return
                end, next_id = opener + packed.FRAME_WORDS, 0
            skips = task.read(ids) != next_id % len(ids.field.values)
            if skips and task.start - end >= section.schema.header_words:
                yield _lost(section, end, (task.start - end) * WORD_BYTES)
                return
        end, previous = task.start + task.layout.size, task


def lost_at_end(section: TaskSection, end: int) -> Iterator[FormatError]:
    """Yield a fault if more zeros follow the last task, which ends at `end`, than padding needs."""
    if section.schema.framing == "packed":
        openers = _openers(section, end, len(section.words))
        end = max((opener + packed.FRAME_WORDS for opener in openers), default=end)
    size = len(section.data)
    alignment = min(size & -size, _PAGE_BYTES)  # the largest that the size may be rounded up to
    gap = size - end * WORD_BYTES
    could_be_a_task = gap > section.schema.header_words * WORD_BYTES
    all_zeros = section.first_non_zero(end, len(section.words)) is None
    if could_be_a_task and gap >= alignment and all_zeros:
        yield _lost(section, end, gap)


def _openers(section: TaskSection, start: int, end: int) -> Iterator[int]:
    while (position := section.first_non_zero(start, end)) is not None:
        yield position
        start = position + packed.FRAME_WORDS


def _lost(section: TaskSection, position: int, size: int) -> FormatError:
    return section.fault(position, f"there are {size} zero bytes where tasks belong: {ZEROED}")
