"""The text, CSV and JSON of `query`.

A model has many tasks and few kinds of word, so cells are made a column at a time and are kept.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby, repeat
from typing import Any

from tdtools.output.json import RawJson
from tdtools.output.terminal import Line, Rendered, Styled, column_width, printable
from tdtools.programs.descriptors.descriptor import words_of
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.query.collect import Result, Row, by_layout
from tdtools.programs.registers.fields import FieldRef, Word
from tdtools.programs.registers.runs import fold
from tdtools.programs.registers.vocabulary import text_for

# A cell shows the values of some names. A generation that lacks one has neither field nor number.
Values = Sequence[tuple[str, FieldRef | None, int | None]]
Render = Callable[[Values], str]

_KEPT_CELLS = 1 << 12


class _Cells(dict[Any, str]):
    """The text of some names in one layout, by the words at `positions`."""

    def __init__(self, layout: Layout, names: Sequence[str], render: Render) -> None:
        self._layout, self._render = layout, render
        self._refs = [(name, layout.schema.find(name)) for name in names]
        words = {ref.word for _, ref in self._refs if ref and not ref.in_head}
        self._words = [word for word in words if word in layout.positions]
        self.positions = [layout.positions[word] for word in self._words]

    def __missing__(self, key: Any) -> str:
        if len(self) == _KEPT_CELLS:
            self.clear()
        raws = dict(zip(self._words, [key] if isinstance(key, int) else key, strict=True))
        self[key] = text = self._render(
            [(name, ref, self._read(ref, raws) if ref else None) for name, ref in self._refs]
        )
        return text

    def _read(self, ref: FieldRef, raws: dict[Word, int]) -> int | None:
        if ref.in_head:
            return self._layout.head_values.get(ref)
        return ref.read(raws[ref.word]) if ref.word in raws else ref.default

    def column(self, words: memoryview) -> Iterable[str]:
        """Return the cell of each task, given the words of them all."""
        size = self._layout.size
        columns = [words[position::size].tolist() for position in self.positions]
        if not columns:
            return repeat(self[()], len(words) // size)
        return map(self.__getitem__, zip(*columns, strict=True) if columns[1:] else columns[0])


def _tabulate(
    result: Result, groups: Sequence[tuple[str, ...]], render: Render
) -> Iterator[tuple[list[Row], list[Sequence[str]]]]:
    """Yield many rows at a time, with a cell for each group of names."""

    @lru_cache(1 << 8)
    def cells_of(layout: Layout) -> list[_Cells]:
        return [_Cells(layout, names, render) for names in groups]

    for rows in result.chunks():
        cells: list[Sequence[str]] = [()] * len(rows)
        for key, (positions, data) in by_layout(rows).items() if groups else ():
            words = words_of(b"".join(data))
            columns = [each.column(words) for each in cells_of(result.layout(key))]
            for position, found in zip(positions, zip(*columns, strict=True), strict=True):
                cells[position] = found
        yield rows, cells


def _headings(result: Result, names: Iterable[str]) -> list[str]:
    return ["path", "task", "operation", *names, *["layers"] * result.has_layers]


def _layer_cells(
    result: Result, cell: Callable[[str], str]
) -> Callable[[tuple[str, ...]], tuple[str, ...]]:
    """Return a function from a task's layers to the last cell of its row, if there is one."""
    return lru_cache(1 << 10)(lambda names: (cell(", ".join(names)),) if result.has_layers else ())


def query_text(result: Result) -> Iterator[Line]:
    """Yield a table, in which an array's lanes share a column. A long one repeats its headings."""
    arrays: dict[str, list[str]] = {}
    for name in result.columns:
        arrays.setdefault(name.partition("[")[0], []).append(name)
    headings = [names[0] if len(names) == 1 else array for array, names in arrays.items()]
    headings = _headings(result, headings)
    text, is_empty = lru_cache(1 << 10)(printable), True
    last = _layer_cells(result, printable)
    for rows, cells in _tabulate(result, list(map(tuple, arrays.values())), _folded):
        table = [
            (text(path), str(index), text(operation), *found, *last(layers))
            for (path, index, operation, layers, _, _), found in zip(rows, cells, strict=True)
        ]
        widths = [
            column_width(map(len, {*column})) for column in zip(headings, *table, strict=True)
        ]
        template = "  ".join(f"%{'' if n == 1 else '-'}{width}s" for n, width in enumerate(widths))
        yield Styled((template % tuple(headings)).rstrip(), "heading")
        yield Rendered("".join([(template % line).rstrip() + "\n" for line in table]))
        is_empty = False
    if is_empty and not result.errors:
        yield "No task matches."


def _folded(values: Values) -> str:
    """Return one cell for the lanes of an array, such as "i*0x400" or "[0]=1 [1-15]=0"."""
    if len(values) == 1:
        return _value_text(*values[0][1:])
    texts = {}
    for run in fold((ref, (number,)) for _, ref, number in values if ref):
        ref, (number,) = run.values[0], run.rows[0]
        texts[run.name.removeprefix(ref.array)] = run.formula(0) or _value_text(ref, number)
    if len(texts) > 1:
        return " ".join(f"{lanes}={text}" for lanes, text in texts.items())
    return next(iter(texts.values()), "-")


def _value_text(ref: FieldRef | None, number: int | None) -> str:
    return "-" if ref is None or number is None else printable(text_for(ref.field, number))


def _by_word(result: Result) -> list[tuple[str, ...]]:
    """Return the columns in runs that are likely to share a word, which is then read once."""

    def word_of(name: str) -> Word | None:
        return next((ref.word for each in result.schemas if (ref := each.find(name))), None)

    return [tuple(names) for _, names in groupby(result.columns, word_of)]


def query_csv(result: Result) -> Iterator[Line]:
    """Yield a header, and a row for each task. A value that is not known is empty."""
    yield ",".join(_headings(result, result.columns))

    def render(values: Values) -> str:
        return ",".join(["" if number is None else str(number) for _, _, number in values])

    path_cell = lru_cache(1 << 10)(partial(_csv_text, "./"))
    cell = lru_cache(1 << 10)(partial(_csv_text, "'"))
    last = _layer_cells(result, cell)
    for rows, cells in _tabulate(result, _by_word(result), render):
        lines = [
            ",".join((path_cell(path), str(index), cell(operation), *found, *last(layers)))
            for (path, index, operation, layers, _, _), found in zip(rows, cells, strict=True)
        ]
        yield Rendered("\n".join(lines) + "\n")


def _csv_text(guard: str, text: str) -> str:
    """Return a quoted cell, with `guard` before text that a spreadsheet might take as a formula."""
    text = printable(text)
    text = text if re.match(r"[\w./]|$", text) else guard + text
    return '"' + text.replace('"', '""') + '"'


def query_json(result: Result) -> dict[str, Any]:
    def render(values: Values) -> str:
        return ", ".join([f'"{name}": {json.dumps(number)}' for name, _, number in values])

    text = lru_cache(1 << 10)(json.dumps)
    return {
        "columns": result.columns,
        "errors": [{"path": path, "message": message} for path, message in result.errors],
        "tasks": (
            RawJson(
                f'{{"path": {text(path)}, "task": {index}, "operation": {text(operation)},'
                f' "layers": {text(layers)}, "values": {{{", ".join(found)}}}}}'
            )
            for rows, cells in _tabulate(result, _by_word(result), render)
            for (path, index, operation, layers, _, _), found in zip(rows, cells, strict=True)
        ),
    }
