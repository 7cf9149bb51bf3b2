"""`tdtools dump --packets` as text: each task's words, with what each one is."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from tdtools.descriptors.layouts import Layout
from tdtools.program.tasks import Task, descriptor_of
from tdtools.registers.fields import WORD_BYTES
from tdtools.render.dump.contents import CACHED_LAYOUTS, Picker, Wanted, heading, is_shown, picker
from tdtools.render.terminal import Rendered
from tdtools.render.values import head_text, offsets_text


def packets_text(tasks: Sequence[Task], wanted: Wanted | None, colour: bool) -> Iterator[Rendered]:
    """Yield the header and packets of each task or, with `wanted`, the words of those values."""
    for task in tasks:
        descriptor = descriptor_of(task)
        template, pick = _template(descriptor.layout, wanted)
        yield Rendered(heading(task, task is tasks[0], colour) + template % pick(descriptor.words))


@lru_cache(CACHED_LAYOUTS)
def _template(layout: Layout, wanted: Wanted | None) -> tuple[str, Picker]:
    """Return a layout's lines with a gap for each word, and the picker of those words."""
    header = enumerate(layout.schema.header[: layout.header_words])
    notes = {position: word.name for position, word in header if is_shown(word, wanted)}
    for start, head in layout.packets():
        for position, address in enumerate(head.addresses, start + 1):
            word = layout.schema.word_at(address)
            if is_shown(word, wanted):
                notes.setdefault(start, head_text(head))
                stale = "" if layout.positions[word] == position else " (written again later)"
                notes[position] = f"  @{address:#07x}  {word.name}{stale}"
    lines = (f"  {offsets_text([at * WORD_BYTES])}  %08x  {note}\n" for at, note in notes.items())
    return "".join(lines), picker(list(notes))
