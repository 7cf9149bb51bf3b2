"""How tasks follow each other in a stream.

Through h13 they are linked: each header points at the next task and gives its size. From h14 they
are packed: each states its own size, in 16-byte frames. Zeros frame without error in both, as
packets or as padding, so those that an interrupted download leaves are looked for separately.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from construct import Int32ul

from tdtools.errors import BuildError, FormatError
from tdtools.programs.descriptors.descriptor import Descriptor, words_of
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.registers.fields import WORD_BYTES

FRAME_WORDS = 4
OPENER: bytes = Int32ul[FRAME_WORDS].build([1, 0, 0, 0])
ZERO_OPENER = bytes(len(OPENER))
LINK_ALIGNMENT = 0x100

# The zero bytes before some tasks, by their position, where those are not the usual padding.
Gaps = Mapping[int, int]
_NO_GAPS: Gaps = {}

# Every real h13 task begins with a packet of 62 or 18 kernel DMA registers, and ends with one of
# the 7 registers of its result's DMA.
_OPENING_HEADS = 0xF401F800, 0x4401F800
CLOSING_HEAD = 0x18017800
_BLOCK_BYTES = 0x800
_LINE_WORDS = 16  # weights come in lines of 64 bytes

ZEROED = "part of the file seems to be zeroed, as by an interrupted download"

# Streams that share a section without procedure commands begin on such boundaries.
_PAGE_BYTES = 0x4000
_NON_ZERO = re.compile(rb"[^\0]")


class TaskSection:
    """Bytes that hold tasks, and where they lie in the file. Positions count words."""

    def __init__(self, schema: Schema, data: bytes, offset: int) -> None:
        self.schema = schema
        self.data = data
        self.offset = offset
        self.words = words_of(data)
        self._extension_at = schema.header_position("dependency_enable")
        self._extension = schema.values["header.dependency_enable"].read
        self._read_head = schema.packets.read_head
        self._recent: dict[tuple[int, int], Layout] = {}
        self._heads: dict[Layout, object] = {}

    def fault(self, position: int, cause: str) -> FormatError:
        """Return the error for a fault at a position."""
        return FormatError(cause, self.offset + position * WORD_BYTES)

    def header_size(self, start: int, limit: int) -> int:
        """Return the words in the header of the task at `start`, with the optional one if any."""
        fixed = self.schema.header_words
        if start + fixed > limit:
            raise self.fault(start, f"a task's {fixed}-word header is cut off")
        return fixed + bool(self._extension(self.words[start + self._extension_at]))

    def span(self, position: int) -> int:
        """Return the number of words in the packet whose head is at `position`."""
        return 1 + len(self._read_head(self.words[position]).addresses)

    def task(self, start: int, size: int, limit: int) -> Descriptor:
        """Return the task of `size` words at `start`, which packets must fill exactly."""
        end = start + size
        if end > limit:
            remaining = max(limit - start, 0) * WORD_BYTES
            cause = f"a task of {size * WORD_BYTES} bytes is cut off: only {remaining} remain"
            raise self.fault(start, cause)
        header = self.header_size(start, limit)
        if header > size:
            raise self.fault(start, f"a task of {size} words is shorter than its header")
        # Checking the heads of the last task of this size is quicker than following them anew.
        layout = self._recent.get((header, size))
        if layout is None or layout.pick_heads(self.words[start:end]) != self._heads[layout]:
            layout = self._recent[header, size] = self._follow_heads(start, header, end)
            self._heads[layout] = layout.pick_heads(self.words[start:end])
        return Descriptor(layout, self.words, start)

    def _follow_heads(self, start: int, header: int, end: int) -> Layout:
        key, position = [header], start + header
        while position < end:
            head, span = self.words[position], self.span(position)
            if position + span > end:
                raise self.fault(
                    position, f"the packet with head {head:#x} runs past its task's end"
                )
            key.append(head)
            position += span
        return self.schema.layout(tuple(key))

    def first_non_zero(self, start: int, end: int) -> int | None:
        """Return the position of the first word from `start` up to `end` that is not zero."""
        match = _NON_ZERO.search(self.data, start * WORD_BYTES, end * WORD_BYTES)
        return match and match.start() // WORD_BYTES

    def unaccounted(self, position: int) -> FormatError:
        """Return the error for bytes that belong to no task."""
        return self.fault(position, "non-zero bytes that no task accounts for")


def lone_task(schema: Schema, data: bytes) -> Descriptor:
    """Return the task that fills these bytes."""
    section = TaskSection(schema, data, 0)
    return section.task(0, len(section.words), len(section.words))


def opens_at(section: TaskSection, position: int) -> bool:
    """Return whether a stream's opener is at this position."""
    return section.data.startswith(OPENER, position * WORD_BYTES)


def walk_packed(section: TaskSection, origin: int, limit: int) -> Iterator[Descriptor]:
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


def join_packed(tasks: Sequence[bytes], gaps: Gaps = _NO_GAPS, opener: bytes = OPENER) -> bytes:
    """Return a stream of these tasks."""
    stream = bytearray(opener)
    for index, task in enumerate(tasks):
        stream += bytes(gaps.get(index, 0))
        stream += bytes(-len(stream) % len(OPENER)) + task
    return bytes(stream)


def check_task(task: Descriptor, section_offset: int) -> None:
    """Raise FormatError if a task has packets that are nothing but two zero words.

    One such packet is a valid write to address 0, unless it ends a task that has already written
    its shape, since real tasks write address 0 together with the shape.
    """
    empty = [position for position in task.layout.zero_heads if not task.words[position + 1]]
    has_shape = task.layout.schema.values["common.in_channels"].word in task.layout.positions
    is_last_packet = (
        empty == [task.layout.size - 2] and has_shape and task.get("common.in_channels")
    )
    if len(empty) > 1 or is_last_packet:
        offset = section_offset + (task.start + empty[0]) * WORD_BYTES
        raise FormatError(f"a task has zeros in place of its packets: {ZEROED}", offset)


def lost_between(
    section: TaskSection, tasks: Sequence[Descriptor], *, named: bool
) -> Iterator[FormatError]:
    """Yield a fault for the first gap in packed streams that is not padding, if there is one.

    `named` says that symbols mark the streams, so that a lost first stream is noticed anyway.
    """
    ids = section.schema.values["header.task_id"]
    end, previous = 0, None
    for task in tasks:
        if task.start - end >= section.schema.header_words:
            next_id = 0 if previous is None else (previous.read(ids) or 0) + 1
            for opener in openers(section, end, task.start):
                gap = (opener - end) * WORD_BYTES
                hides_first_stream = not end and not named and gap >= _PAGE_BYTES
                if hides_first_stream or (end and gap > _PAGE_BYTES):
                    yield _zeroed_fault(section, end, gap)
                    return
                end, next_id = opener + FRAME_WORDS, 0
            skips = task.read(ids) != next_id % len(ids.field.values)
            if skips and task.start - end >= section.schema.header_words:
                yield _zeroed_fault(section, end, (task.start - end) * WORD_BYTES)
                return
        end, previous = task.start + task.layout.size, task


def lost_at_end(section: TaskSection, end: int) -> Iterator[FormatError]:
    """Yield a fault if more zeros follow the last task, which ends at `end`, than padding needs."""
    if section.schema.framing == "packed":
        found = openers(section, end, len(section.words))
        end = max((opener + FRAME_WORDS for opener in found), default=end)
    size = len(section.data)
    alignment = min(size & -size, _PAGE_BYTES)  # the largest that the size may be rounded up to
    gap = size - end * WORD_BYTES
    could_be_a_task = gap > section.schema.header_words * WORD_BYTES
    all_zeros = section.first_non_zero(end, len(section.words)) is None
    if could_be_a_task and gap >= alignment and all_zeros:
        yield _zeroed_fault(section, end, gap)


def openers(section: TaskSection, start: int, end: int) -> Iterator[int]:
    """Yield the positions of the openers in a gap between tasks."""
    while (position := section.first_non_zero(start, end)) is not None:
        yield position
        start = position + FRAME_WORDS


def _zeroed_fault(section: TaskSection, position: int, size: int) -> FormatError:
    return section.fault(position, f"there are {size} zero bytes where tasks belong: {ZEROED}")


def largest_task(schema: Schema) -> int:
    """Return the most words that a task can have."""
    return schema.values["header.next_size"].field.values[-1] + 1


def walk_linked(
    section: TaskSection, origin: int, limit: int, size: int | None
) -> Iterator[Descriptor]:
    """Yield the tasks of the stream at `origin`. `size` is the first one's, if it is known."""
    start = origin
    size = _first_task_size(section, origin, limit) if size is None else size
    while True:
        task = section.task(start, size, limit)
        yield task
        pointer = task.get("header.next_pointer") or 0
        if not pointer:
            return
        end, following = start + size, origin + pointer // WORD_BYTES
        link = start + section.schema.header_position("next_pointer")
        if following < end:
            raise section.fault(link, f"the task list loops: {pointer:#x} does not point forward")
        if following >= limit or pointer % WORD_BYTES:
            raise section.fault(link, f"the next task cannot be at {pointer:#x} in the stream")
        if (stray := section.first_non_zero(end, following)) is not None:
            raise section.unaccounted(stray)
        start, size = following, (task.get("header.next_size") or 0) + 1


def _first_task_size(section: TaskSection, origin: int, limit: int) -> int:
    """Return a first task's size: its whole packets, up to the next task or a zero head word."""
    schema, words = section.schema, section.words
    first = position = origin + section.header_size(origin, limit)
    link = words[origin + schema.header_position("next_pointer")]
    following = origin + schema.values["header.next_pointer"].read(link) // WORD_BYTES
    is_last = following < position
    end = limit if is_last else min(limit, following)
    closed = 0  # the end of the closing packet, and of any packets of known registers after it
    while position < end and (head := words[position]):
        addresses = schema.packets.read_head(head).addresses
        after = position + section.span(position)
        weights_fit = is_last and closed and end - closed >= _LINE_WORDS
        if weights_fit and (after > end or not _is_plausible_packet(schema, addresses)):
            return closed - origin  # weights follow directly, and may begin as a packet would
        is_added = closed == position and all(schema.word_at(at).known for at in addresses)
        if is_added or head == CLOSING_HEAD:
            closed = after
        position = after
        if position - origin > largest_task(schema):
            raise section.fault(origin, "the first task is longer than any task can be")
    if first < position < end and words[first] in _OPENING_HEADS and not closed:
        raise section.fault(position, f"the first task stops before its last packet: {ZEROED}")
    return position - origin


def _is_plausible_packet(schema: Schema, addresses: Sequence[int]) -> bool:
    """Return whether a packet starts in a block, and has only known or only unknown registers."""
    blocks = (range(b.base, b.base + _BLOCK_BYTES, WORD_BYTES) for b in schema.blocks.values())
    is_mixed = len({schema.word_at(address).known for address in addresses}) > 1
    return not is_mixed and any(addresses[0] in block for block in blocks)


def join_linked(schema: Schema, tasks: Sequence[bytes], gaps: Gaps = _NO_GAPS) -> bytes:
    """Return a stream of these tasks, with their links set."""
    pointer, size = schema.values["header.next_pointer"], schema.values["header.next_size"]
    stream = bytearray()
    for index, task in enumerate(tasks, 1):
        if len(task) > largest_task(schema) * WORD_BYTES:
            raise BuildError(f"a task of {len(task)} bytes is too long for {schema.target}")
        words = words_of(bytearray(task))
        gap, links = 0, {pointer: 0, size: 0}
        if index < len(tasks):
            gap = gaps.get(index, -(len(stream) + len(task)) % LINK_ALIGNMENT)
            following = len(tasks[index]) // WORD_BYTES
            links = {pointer: len(stream) + len(task) + gap, size: following - 1}
        elif not pointer.read(words[pointer.word.address // WORD_BYTES]):
            links = {}
        for link, number in links.items():
            position = link.word.address // WORD_BYTES
            words[position] = link.replace(words[position], link.field.number(number))
        stream += words.tobytes() + bytes(gap)
    return bytes(stream)
