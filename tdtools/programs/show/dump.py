"""`dump` as text: each task's values, or its packets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, starmap
from operator import itemgetter
from typing import Any

from tdtools.output.terminal import Rendered, column_width, painted, printable
from tdtools.programs.containers.contents import Buffer
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.program import Program, Task, buffers_of, descriptor_of
from tdtools.programs.registers.fields import WORD_BYTES, FieldRef, Word
from tdtools.programs.registers.report import value_text
from tdtools.programs.registers.runs import Run, fold
from tdtools.programs.show.values import head_text, offsets_text

Wanted = Callable[[FieldRef], bool]
Buffers = Mapping[int, Buffer]
Picker = Callable[[memoryview], tuple[int, ...]]

# These bound the memory that the views' caches take, whatever the file holds.
CACHED_LAYOUTS = 1 << 9
CACHED_WORDS = 1 << 13

# The cells are the offset, address, word, name, value and unit. The last one is never padded.
_Row = tuple[str, str, str, str, str, str]
_Widths = tuple[int, ...]
_COLUMNS = 6
_CACHED_WIDTHS = 8
_NO_PLACE = ("", "", "")


class _Rows(dict[_Widths, str]):
    """Some rows of a task's table. Indexing by the table's column widths gives their text."""

    __slots__ = ("colour", "rows", "widths", "written")

    def __init__(self, rows: Sequence[_Row], colour: bool, *, written: bool = True) -> None:
        self.rows, self.colour, self.written = rows, colour, written
        self.widths = _column_widths(tuple(map(len, chain.from_iterable(rows))))

    def __missing__(self, widths: _Widths) -> str:
        if len(self) == _CACHED_WIDTHS:
            self.clear()
        template = _fields_template(widths, self.written, self.colour)
        self[widths] = text = "".join([(template % row).rstrip(" ") + "\n" for row in self.rows])
        return text


@dataclass(frozen=True, eq=False)
class _WordGroup:
    """Neighbouring words that hold whole arrays, so that their rows depend on no other word.

    Most are a single word. `pick` takes a task's words and gives that word, or a tuple of several.
    """

    positions: Mapping[Word, int]
    heads: Mapping[FieldRef, int]
    pick: Callable[[memoryview], Any]


def heading(task: Task, is_first: bool, colour: bool) -> str:
    """Return the line above a task in the text views, after a blank one unless it is the first."""
    title = painted(printable(f"task {task.index}  {task.op.signature}"), "heading", colour)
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


def fields_text(
    program: Program, tasks: Sequence[Task], wanted: Wanted | None, colour: bool = False
) -> Iterator[Rendered]:
    """Yield what each task writes or, with `wanted`, those values whether written or not."""
    asked = list(filter(wanted, program.schema.values.values())) if wanted else []
    for buffers, neighbours in by_buffers(tasks):
        tables = _Tables(wanted, asked, buffers, colour)
        for task in neighbours:
            yield Rendered(heading(task, task is tasks[0], colour))
            yield Rendered(tables.text(task))


class _Tables:
    """Makes the tables of tasks whose slots point into the same buffers."""

    def __init__(
        self, wanted: Wanted | None, asked: Sequence[FieldRef], buffers: Buffers, colour: bool
    ) -> None:
        self.wanted, self.asked, self.buffers, self.colour = wanted, asked, buffers, colour
        self.plan = lru_cache(CACHED_LAYOUTS)(self._plan)
        self.rows = lru_cache(CACHED_WORDS)(self._rows)

    def text(self, task: Task) -> str:
        descriptor = descriptor_of(task)
        groups, unwritten = self.plan(descriptor.layout)
        words, rows = descriptor.words, self.rows
        parts = [rows(group, group.pick(words)) for group in groups]
        parts.append(unwritten)
        widths = _widest(tuple([part.widths for part in parts]))
        return "".join([part[widths] for part in parts])

    def _plan(self, layout: Layout) -> tuple[list[_WordGroup], _Rows]:
        """Return a layout's groups, and the rows of the wanted values that it does not write."""
        shown, heads = shown_words(layout, self.wanted), shown_heads(layout, self.wanted)
        groups = [
            _WordGroup(
                positions,
                {value: number for value, number in heads.items() if value.word in positions},
                itemgetter(*positions.values()),
            )
            for positions in _divide(shown)
        ]
        unwritten = fold((v, [v.default]) for v in self.asked if v.word not in layout.positions)
        rows = [(*_NO_PLACE, run.name, "", _unwritten_text(run)) for run in unwritten]
        return groups, _Rows(rows, self.colour, written=False)

    def _rows(self, group: _WordGroup, picked: int | tuple[int, ...]) -> _Rows:
        if isinstance(picked, int):
            return self._word_rows(group, picked)
        return self._array_rows(group, dict(zip(group.positions, picked, strict=True)))

    def _word_rows(self, group: _WordGroup, raw: int) -> _Rows:
        """Return the rows of one word. Most tasks need this, as ids and addresses never repeat."""
        ((word, position),) = group.positions.items()
        buffers = header_buffers(word, raw, self.buffers)
        values = self._values(word, raw)
        if group.heads:
            buffers |= head_buffers(group.heads, self.buffers)
            values += group.heads.items()
        rows, place = [], (*_place(word, position, position), f"{raw:08x}")
        for value, number in values:
            text = printable(value_text(value.field, number))
            rows.append((*place, value.name, text, _note(value, buffers)))
            place = _NO_PLACE
        return _Rows(rows, self.colour)

    def _array_rows(self, group: _WordGroup, raws: Mapping[Word, int]) -> _Rows:
        positions, buffers = group.positions, head_buffers(group.heads, self.buffers)
        values = chain(*starmap(self._values, raws.items()), group.heads.items())
        runs = fold((value, (number,)) for value, number in values)
        rows, previous = [], None
        for run in sorted(runs, key=lambda run: positions[run.values[0].word]):
            first, span = run.values[0], [positions[value.word] for value in run.values]
            words = {raws[value.word] for value in run.values}
            raw = f"{words.pop():08x}" if len(words) == 1 else ""
            place = (*_place(first.word, min(span), max(span)), raw)
            note = _note(first, {} if run.formula(0) else buffers)
            # A register's place and word stand on the row of its first field.
            shown = _NO_PLACE if place == previous else place
            rows.append((*shown, run.name, _run_text(run), note))
            previous = place
        return _Rows(rows, self.colour)

    def _values(self, word: Word, raw: int) -> list[tuple[FieldRef, int]]:
        values = (*word.fields, word.unnamed) if raw & word.register.unnamed.mask else word.fields
        return [(value, value.read(raw)) for value in filter(self.wanted, values)]


def _divide(positions: Mapping[Word, int]) -> list[dict[Word, int]]:
    """Divide words into groups, in the order of their positions."""
    in_order = sorted(positions, key=positions.__getitem__)
    last = {word.register: positions[word] for word in in_order}
    groups: list[dict[Word, int]] = []
    group_of, end = {}, -1
    for word in in_order:
        if positions[word] > end:
            groups.append({})
        group_of[word] = groups[-1]
        end = max(end, last[word.register])
    for word, position in positions.items():
        group_of[word][word] = position
    return groups


@lru_cache(CACHED_WORDS)
def _place(word: Word, first: int, last: int) -> tuple[str, str]:
    """Return the offsets of the words at some positions, and the address of the first."""
    offsets = offsets_text([first * WORD_BYTES, last * WORD_BYTES])
    return offsets, "" if word.in_header else f"@{word.address:#07x}"


def _run_text(run: Run) -> str:
    return run.formula(0) or printable(value_text(run.values[0].field, run.rows[0][0] or 0))


def _unwritten_text(run: Run) -> str:
    return "not written" if run.rows[0][0] is None else f"{_run_text(run)} by default"


def _note(value: FieldRef, buffers: Mapping[FieldRef, Buffer]) -> str:
    """Return the buffer that a slot points into, as in "input image", or else the unit."""
    buffer = buffers.get(value)
    if buffer is None:
        return printable(value.field.unit)
    text = printable(f"{buffer.place} {buffer.name}" if buffer.name else buffer.place)
    return f"{text} + {buffer.offset:#x}" if buffer.offset else text


@lru_cache(CACHED_LAYOUTS)
def _column_widths(lengths: Sequence[int]) -> _Widths:
    """Return the least width of each padded column, given the lengths of the cells row by row."""
    return tuple(column_width(lengths[column::_COLUMNS]) for column in range(_COLUMNS - 1))


@lru_cache(CACHED_LAYOUTS)
def _widest(widths: Sequence[_Widths]) -> _Widths:
    return tuple(map(max, zip(*widths, strict=True)))


@lru_cache(CACHED_LAYOUTS)
def _fields_template(widths: _Widths, written: bool, colour: bool) -> str:
    """Return the format of a row. What is said of an unwritten value starts in the value column."""
    *place, name, value = (f"%-{width}s  " for width in widths)
    dim_place, note = (painted(text, "dim", colour) for text in ("".join(place), "%s"))
    return f"  {dim_place}{name}{value if written else '%s'}{note}"


def packets_text(tasks: Sequence[Task], wanted: Wanted | None, colour: bool) -> Iterator[Rendered]:
    """Yield the header and packets of each task or, with `wanted`, the words of those values."""
    for task in tasks:
        descriptor = descriptor_of(task)
        template, pick = _packets_template(descriptor.layout, wanted)
        yield Rendered(heading(task, task is tasks[0], colour) + template % pick(descriptor.words))


@lru_cache(CACHED_LAYOUTS)
def _packets_template(layout: Layout, wanted: Wanted | None) -> tuple[str, Picker]:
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
