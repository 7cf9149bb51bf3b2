"""`tdtools dump`: every value of a task, or its packets."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from tdtools import wording
from tdtools.descriptors.descriptor import decode_word
from tdtools.descriptors.packets import Head
from tdtools.program import Program
from tdtools.program.tasks import Task, descriptor_of
from tdtools.registers.fields import WORD_BYTES
from tdtools.registers.names import FieldRef, Word
from tdtools.render.jsonout import errors_json
from tdtools.render.terminal import Line, Span, Styled, table
from tdtools.render.values import Run, fold, offset_of, offsets_text, value_text, work_text

Wanted = Callable[[FieldRef], bool]


def fields_text(program: Program, tasks: Sequence[Task], wanted: Wanted | None) -> Iterator[Line]:
    """Without `wanted`, what each task writes. With it, those values whether written or not."""
    asked = [value for value in program.schema.values.values() if wanted and wanted(value)]
    for task in tasks:
        yield from _heading(task, tasks)
        written = [(v, [n]) for v, n in descriptor_of(task).written() if not wanted or wanted(v)]
        runs = sorted(fold(written), key=lambda run: offset_of(task, run.values[0].name) or 0)
        rows = list(_written_rows(task, runs))
        silent = [(v, [v.default]) for v in asked if offset_of(task, v.name) is None]
        rows += [["", "", "", run.name, _unwritten_text(run)] for run in fold(silent)]
        yield from table(rows, indent="  ")


def _written_rows(task: Task, runs: Sequence[Run]) -> Iterator[list[Span]]:
    """A register's place and word stand on the row of its first field."""
    words, previous = descriptor_of(task).words, None
    for run in runs:
        first = run.values[0]
        offsets = [offset_of(task, value.name) or 0 for value in run.values]
        raw = {words[offset // WORD_BYTES] for offset in offsets}
        place = [
            offsets_text(offsets),
            "" if first.word.in_header else f"@{first.word.address:#07x}",
            f"{raw.pop():08x}" if len(raw) == 1 else "",
        ]
        cells = [Styled(text if place != previous else "", "dim") for text in place]
        yield [*cells, run.name, _run_text(run), Styled(first.field.unit, "dim")]
        previous = place


def _run_text(run: Run) -> str:
    return run.formula(0) or value_text(run.values[0].field, run.rows[0][0] or 0)


def _unwritten_text(run: Run) -> Span:
    known = run.rows[0][0] is not None
    return Styled(f"{_run_text(run)} by default" if known else "not written", "dim")


def packets_text(tasks: Sequence[Task], wanted: Wanted | None) -> Iterator[Line]:
    for task in tasks:
        yield from _heading(task, tasks)
        layout, words = descriptor_of(task).layout, descriptor_of(task).words
        header = list(enumerate(layout.schema.header[: layout.header_words]))
        notes = {position: word.name for position, word in header if _shows(word, wanted)}
        for start, head in layout.packets():
            for position, address in enumerate(head.addresses, start + 1):
                word = layout.schema.word_at(address)
                if _shows(word, wanted):
                    notes.setdefault(start, head_text(head))
                    stale = "" if layout.positions[word] == position else " (written again later)"
                    notes[position] = f"  @{address:#07x}  {word.name}{stale}"
        for position, note in notes.items():
            yield f"  {offsets_text([position * WORD_BYTES])}  {words[position]:08x}  {note}"


def head_text(head: Head) -> str:
    text = f"{head.kind} packet: {wording.count(len(head.addresses), 'register')}"
    text += "" if head.slot is None else f", plus base slot {head.slot}"
    return text + (f", unknown head bits {head.odd_bits:#x}" if head.odd_bits else "")


def _heading(task: Task, tasks: Sequence[Task]) -> Iterator[Line]:
    if task is not tasks[0]:
        yield ""
    place = f"  ({task.procedure}, {task.size} bytes at {task.offset:#x})"
    yield [Styled(f"task {task.index}  {work_text(task)}", "heading"), place]


def _shows(word: Word, wanted: Wanted | None) -> bool:
    return wanted is None or any(map(wanted, word.fields + word.extras))


def dump_json(
    program: Program, tasks: Sequence[Task], wanted: Wanted | None, packets: bool
) -> dict[str, Any]:
    shows = cache(lambda word: _shows(word, wanted))
    entries = (_entry(task, wanted, shows) | (_packets(task) if packets else {}) for task in tasks)
    return {
        "path": program.path,
        "target": program.target,
        "tasks": entries,
        "errors": errors_json([program]),
    }


def _entry(task: Task, wanted: Wanted | None, shows: Callable[[Word], bool]) -> dict[str, Any]:
    layout, words = descriptor_of(task).layout, descriptor_of(task).words
    values = [
        (value, number)
        for word, position in layout.positions.items()
        for value, number in decode_word(word, words[position])
        if wanted is None or wanted(value)
    ]
    labels = ((value.name, value.field.label(n)) for value, n in values if value.field.enum)
    return {
        "index": task.index,
        "procedure": task.procedure,
        "size": task.size,
        "registers": [
            {"offset": position * WORD_BYTES, "address": word.address, "value": words[position]}
            for position, word, _ in layout.writes
            if shows(word)
        ],
        "fields": {value.name: number for value, number in values},
        "labels": {name: label for name, label in labels if label},
        "heads": {v.name: n for v, n in layout.head_values.items() if wanted is None or wanted(v)},
    }


def _packets(task: Task) -> dict[str, Any]:
    layout, words = descriptor_of(task).layout, descriptor_of(task).words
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
