"""`tdtools dump` as text: a table of each task's values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, starmap
from operator import itemgetter
from typing import Any

from tdtools.containers.buffers import Buffer
from tdtools.descriptors.layouts import Layout
from tdtools.program import Program
from tdtools.program.tasks import Task, descriptor_of
from tdtools.registers.fields import WORD_BYTES
from tdtools.registers.names import FieldRef, Word
from tdtools.render.dump.contents import (
    CACHED_LAYOUTS,
    CACHED_WORDS,
    Buffers,
    Wanted,
    by_buffers,
    head_buffers,
    header_buffers,
    heading,
    shown_heads,
    shown_words,
)
from tdtools.render.terminal import Rendered, column_width, painted, printable
from tdtools.render.values import Run, fold, offsets_text, value_text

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
        template = _template(widths, self.written, self.colour)
        self[widths] = text = "".join([(template % row).rstrip(" ") + "\n" for row in self.rows])
        return text


@dataclass(frozen=True, eq=False)
class _Stretch:
    """Neighbouring words that no array reaches out of, so their rows depend on no other word.

    Most are a single word. `pick` takes a task's words and gives that word, or a tuple of several.
    """

    positions: Mapping[Word, int]
    heads: Mapping[FieldRef, int]
    pick: Callable[[memoryview], Any]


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
        stretches, unwritten = self.plan(descriptor.layout)
        words, rows = descriptor.words, self.rows
        parts = [rows(stretch, stretch.pick(words)) for stretch in stretches]
        parts.append(unwritten)
        widths = _widest(tuple([part.widths for part in parts]))
        return "".join([part[widths] for part in parts])

    def _plan(self, layout: Layout) -> tuple[list[_Stretch], _Rows]:
        """Return a layout's stretches, and the rows of the wanted values that it does not write."""
        shown, heads = shown_words(layout, self.wanted), shown_heads(layout, self.wanted)
        stretches = [
            _Stretch(
                positions,
                {value: number for value, number in heads.items() if value.word in positions},
                itemgetter(*positions.values()),
            )
            for positions in _divide(shown)
        ]
        unwritten = fold((v, [v.default]) for v in self.asked if v.word not in layout.positions)
        rows = [(*_NO_PLACE, run.name, "", _unwritten_text(run)) for run in unwritten]
        return stretches, _Rows(rows, self.colour, written=False)

    def _rows(self, stretch: _Stretch, picked: int | tuple[int, ...]) -> _Rows:
        if isinstance(picked, int):
            return self._word_rows(stretch, picked)
        return self._array_rows(stretch, dict(zip(stretch.positions, picked, strict=True)))

    def _word_rows(self, stretch: _Stretch, raw: int) -> _Rows:
        """Ids and addresses never repeat, so this runs for most tasks and has nothing to fold."""
        ((word, position),) = stretch.positions.items()
        buffers = header_buffers(word, raw, self.buffers)
        values = self._values(word, raw)
        if stretch.heads:
            buffers |= head_buffers(stretch.heads, self.buffers)
            values += stretch.heads.items()
        rows, place = [], (*_place(word, position, position), f"{raw:08x}")
        for value, number in values:
            text = printable(value_text(value.field, number))
            rows.append((*place, value.name, text, _note(value, buffers)))
            place = _NO_PLACE
        return _Rows(rows, self.colour)

    def _array_rows(self, stretch: _Stretch, raws: Mapping[Word, int]) -> _Rows:
        positions, buffers = stretch.positions, head_buffers(stretch.heads, self.buffers)
        values = chain(*starmap(self._values, raws.items()), stretch.heads.items())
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
        # A row for `unnamed` would only repeat others if all its set bits have a name by now.
        other_bits = word.register.unnamed.mask if self.wanted else ~word.register.named_mask
        values = (*word.fields, word.unnamed) if raw & other_bits else word.fields
        return [(value, value.read(raw)) for value in filter(self.wanted, values)]


def _divide(positions: Mapping[Word, int]) -> list[dict[Word, int]]:
    """Divide words into stretches, in the order of their positions."""
    in_order = sorted(positions, key=positions.__getitem__)
    last = {word.register: positions[word] for word in in_order}
    stretches: list[dict[Word, int]] = []
    stretch_of, end = {}, -1
    for word in in_order:
        if positions[word] > end:
            stretches.append({})
        stretch_of[word] = stretches[-1]
        end = max(end, last[word.register])
    for word, position in positions.items():
        stretch_of[word][word] = position
    return stretches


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
def _template(widths: _Widths, written: bool, colour: bool) -> str:
    """Return the format of a row. What is said of an unwritten value starts in the value column."""
    *place, name, value = (f"%-{width}s  " for width in widths)
    dim_place, note = (painted(text, "dim", colour) for text in ("".join(place), "%s"))
    return f"  {dim_place}{name}{value if written else '%s'}{note}"
