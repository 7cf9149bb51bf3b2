"""What the views of `dump` share: a task's heading, its words and the buffers of its slots."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from tdtools.containers.buffers import Buffer
from tdtools.descriptors.layouts import Layout
from tdtools.program.tasks import Task, buffers_of
from tdtools.registers.names import FieldRef, Word
from tdtools.render.terminal import painted, printable
from tdtools.render.values import work_text

Wanted = Callable[[FieldRef], bool]
Buffers = Mapping[int, Buffer]
Picker = Callable[[memoryview], tuple[int, ...]]

# These bound the memory that the views' caches take, whatever the file holds.
CACHED_LAYOUTS = 1 << 9
CACHED_WORDS = 1 << 13


def heading(task: Task, is_first: bool, colour: bool) -> str:
    """Return the line above a task in the text views, after a blank one unless it is the first."""
    title = painted(printable(f"task {task.index}  {work_text(task)}"), "heading", colour)
    where = f"  ({task.procedure}, {task.size} bytes at {task.offset:#x})"
    if layers := task.layers:
        where += f"  {'layers' if len(layers) > 1 else 'layer'} {', '.join(layers)}"
    line = f"{title}{printable(where)}\n"
    return line if is_first else f"\n{line}"


def is_shown(word: Word, wanted: Wanted | None) -> bool:
    """Return whether any value of a word is wanted."""
    return wanted is None or any(map(wanted, word.fields + word.extras))


def shown_words(layout: Layout, wanted: Wanted | None) -> dict[Word, int]:
    """Return the position of each word of a layout that has a wanted value."""
    return {word: at for word, at in layout.positions.items() if is_shown(word, wanted)}


def shown_heads(layout: Layout, wanted: Wanted | None) -> dict[FieldRef, int]:
    """Return the wanted values among those that the heads of a layout's packets hold."""
    return {v: number for v, number in layout.head_values.items() if wanted is None or wanted(v)}


def picker(positions: Sequence[int]) -> Picker:
    """Return a function from a task's words to a tuple of those at `positions`."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda words: (words[positions[0]],) if positions else ()


def by_buffers(tasks: Sequence[Task]) -> Iterator[tuple[Buffers, Iterator[Task]]]:
    """Group neighbouring tasks whose slots point into the same buffers."""
    return groupby(tasks, key=buffers_of)


def header_buffers(word: Word, raw: int, buffers: Buffers) -> dict[FieldRef, Buffer]:
    """Return the buffer of each slot that a header word enables, as linked framing has them."""
    if not word.slot_fields:
        return {}
    slots = {slot: slot.read(raw) for slot, enable in word.slot_fields if enable.read(raw)}
    return _slot_buffers(slots, buffers)


def _slot_buffers(slots: Mapping[FieldRef, int], buffers: Buffers) -> dict[FieldRef, Buffer]:
    """Return the buffer that each slot points into, where the container says."""
    return {value: buffers[slot] for value, slot in slots.items() if slot in buffers}


def head_buffers(heads: Mapping[FieldRef, int], buffers: Buffers) -> dict[FieldRef, Buffer]:
    """Return the buffer of each slot that a packet's head gives, as packed framing has them."""
    return _slot_buffers({v: slot for v, slot in heads.items() if v is v.word.slot}, buffers)
