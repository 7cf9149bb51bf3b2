"""`tdtools dump` as JSON. A task is put together from pieces that are already encoded."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tdtools.output.json import RawJson, json_members
from tdtools.programs.containers.contents import Buffer
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.fields import WORD_BYTES, FieldRef, Word
from tdtools.programs.show.dump import (
    CACHED_LAYOUTS,
    CACHED_WORDS,
    Buffers,
    Picker,
    Wanted,
    by_buffers,
    head_buffers,
    header_buffers,
    is_shown,
    picker,
    shown_heads,
    shown_words,
)
from tdtools.programs.show.values import errors_json


class _Plan(NamedTuple):
    """What follows from a layout. `registers` has a gap for each word that `pick_writes` gives."""

    registers: str
    pick_writes: Picker
    words: Sequence[Word]
    pick_words: Picker
    heads: str
    buffers: str


def dump_json(
    program: Program, tasks: Sequence[Task], wanted: Wanted | None, packets: bool
) -> dict[str, Any]:
    """Return the document, whose tasks are encoded as it is written."""
    return {
        "path": program.path,
        "target": program.target,
        "tasks": _entries(tasks, wanted, packets),
        "errors": errors_json(program),
    }


def _entries(tasks: Sequence[Task], wanted: Wanted | None, packets: bool) -> Iterator[RawJson]:
    for buffers, neighbours in by_buffers(tasks):
        yield from map(_Encoder(wanted, buffers, packets).entry, neighbours)


class _Encoder:
    """Encodes tasks whose slots point into the same buffers."""

    def __init__(self, wanted: Wanted | None, buffers: Buffers, packets: bool) -> None:
        self.wanted, self.buffers, self.packets = wanted, buffers, packets
        self.plan = lru_cache(CACHED_LAYOUTS)(self._plan)
        self.word = lru_cache(2 * CACHED_WORDS)(self._word)

    def entry(self, task: Task) -> RawJson:
        descriptor = descriptor_of(task)
        plan, words = self.plan(descriptor.layout), descriptor.words
        members = map(self.word, plan.words, plan.pick_words(words))
        fields, labels, buffers = zip(*members, ("", "", plan.buffers), strict=True)
        packets = f", {json_members(_packets(descriptor))}" if self.packets else ""
        return RawJson(
            f'{{"index": {task.index}, "procedure": {_encode(task.procedure)},'
            f' "layers": {_encode(task.layers)}, "size": {task.size},'
            f' "registers": [{plan.registers % plan.pick_writes(words)}],'
            f' "fields": {{{_joined(fields)}}}, "labels": {{{_joined(labels)}}},'
            f' "heads": {{{plan.heads}}}, "buffers": {{{_joined(buffers)}}}{packets}}}'
        )

    def _plan(self, layout: Layout) -> _Plan:
        wanted = self.wanted
        writes = {at: word for at, word, _ in layout.writes if is_shown(word, wanted)}
        shown, heads = shown_words(layout, wanted), shown_heads(layout, wanted)
        registers = (
            f'{{"offset": {position * WORD_BYTES}, "address": {word.address}, "value": %d}}'
            for position, word in writes.items()
        )
        return _Plan(
            _joined(registers),
            picker(list(writes)),
            list(shown),
            picker(list(shown.values())),
            json_members({value.name: number for value, number in heads.items()}),
            _buffer_members(head_buffers(heads, self.buffers)),
        )

    def _word(self, word: Word, raw: int) -> tuple[str, str, str]:
        """Return what a word adds to "fields", "labels" and "buffers"."""
        values = (*word.fields, word.unnamed) if raw & word.register.unnamed.mask else word.fields
        fields, labels, shown = [], [], list(filter(self.wanted, values))
        for value in shown:
            number = value.read(raw)
            fields.append(f'"{value.name}": {number}')  # a name holds nothing that JSON escapes
            if value.field.enum and (label := value.field.label(number)):
                labels.append(f'"{value.name}": {_encode(label)}')
        buffers = ""
        if named := header_buffers(word, raw, self.buffers):
            buffers = _buffer_members({v: buffer for v, buffer in named.items() if v in shown})
        return ", ".join(fields), ", ".join(labels), buffers


def _buffer_members(buffers: Mapping[FieldRef, Buffer]) -> str:
    return json_members(
        {
            value.name: {
                "place": buffer.place,
                "name": buffer.name,
                "section": str(buffer.section),
                "offset": buffer.offset,
            }
            for value, buffer in buffers.items()
        }
    )


def _packets(descriptor: Descriptor) -> dict[str, Any]:
    layout, words = descriptor.layout, descriptor.words
    packets = [
        {
            "offset": start * WORD_BYTES,
            "head": words[start],
            "kind": head.kind,
            "slot": head.slot,
            "addresses": head.addresses,
            "values": words[start + 1 : start + 1 + len(head.addresses)].tolist(),
        }
        for start, head in layout.packets()
    ]
    return {"header": words[: layout.header_words].tolist(), "packets": packets}


_encode = lru_cache(CACHED_LAYOUTS)(json.dumps)


def _joined(members: Iterable[str]) -> str:
    return ", ".join(filter(None, members))
