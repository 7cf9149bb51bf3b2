"""Linked framing, through h13: each task's header points at the next and gives its size."""

from collections.abc import Iterator, Sequence

from tdtools.descriptors.descriptor import Descriptor
from tdtools.descriptors.framing import TaskSection
from tdtools.descriptors.generations import Schema
from tdtools.descriptors.zeros import ZEROED
from tdtools.errors import BuildError
from tdtools.registers.fields import WORD_BYTES

ALIGNMENT = 0x100

# Every real h13 task begins with a packet of 62 or 18 kernel DMA registers, and ends with one of
# the 7 registers of its result's DMA.
_OPENING_HEADS = 0xF401F800, 0x4401F800
CLOSING_HEAD = 0x18017800
_BLOCK_BYTES = 0x800
_LINE_WORDS = 16  # weights come in lines of 64 bytes


def largest_task(schema: Schema) -> int:
    """Return the most words that a task can have."""
    return schema.values["header.next_size"].field.values[-1] + 1


def walk(section: TaskSection, origin: int, limit: int, size: int | None) -> Iterator[Descriptor]:
    """Yield the tasks of the stream at `origin`. `size` is the first one's, if it is known."""
    start = origin
    size = _measure(section, origin, limit) if size is None else size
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


def _measure(section: TaskSection, origin: int, limit: int) -> int:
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
        if weights_fit and (after > end or not _may_be_meant(schema, addresses)):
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


def _may_be_meant(schema: Schema, addresses: Sequence[int]) -> bool:
    """Return whether a packet starts in a block, and has only known or only unknown registers."""
    blocks = (range(b.base, b.base + _BLOCK_BYTES, WORD_BYTES) for b in schema.blocks.values())
    is_mixed = len({schema.word_at(address).known for address in addresses}) > 1
    return not is_mixed and any(addresses[0] in block for block in blocks)


def join(schema: Schema, tasks: Sequence[bytes]) -> bytes:
    """Return a stream of these tasks, with their links set."""
    stream = bytearray()
    for task, following in zip(tasks, [*tasks[1:], None], strict=True):
        if len(task) > largest_task(schema) * WORD_BYTES:
            raise BuildError(f"a task of {len(task)} bytes is too long for {schema.target}")
        start = len(stream)
        stream += task
        links = {"next_pointer": 0, "next_size": 0}
        if following is not None:
            stream += bytes(-len(stream) % ALIGNMENT)
            links = {"next_pointer": len(stream), "next_size": len(following) // WORD_BYTES - 1}
        for name, number in links.items():
            word = schema.values[f"header.{name}"].word
            place = slice(start + word.address, start + word.address + WORD_BYTES)
            struct = word.register.struct
            stream[place] = struct.build({**struct.parse(bytes(stream[place])), name: number})
    return bytes(stream)
