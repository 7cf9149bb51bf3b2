"""The text, CSV and JSON of `query`.

A model has many tasks and few kinds of word, so cells are made a column at a time and are kept.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby, islice, repeat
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
        for key, positions in by_layout(rows).items() if groups else ():
            words = words_of(b"".join([rows[position][5] for position in positions]))
            columns = [each.column(words) for each in cells_of(result.layout(key))]
            for position, found in zip(positions, zip(*columns, strict=True), strict=True):
                cells[position] = found
        yield rows, cells


def query_text(result: Result) -> Iterator[Line]:
    """Yield a table, in which an array's lanes share a column. A long one repeats its headings."""
    arrays: dict[str, list[str]] = {}
    for name in result.columns:
        arrays.setdefault(name.partition("[")[0], []).append(name)
    headings = [names[0] if len(names) == 1 else array for array, names in arrays.items()]
    headings = ["path", "task", "operation", *headings, *["layers"] * result.has_layers]
    text, is_empty = lru_cache(1 << 10)(printable), True
    for rows, cells in _tabulate(result, list(map(tuple, arrays.values())), _folded):
        table = [
            (text(path), str(index), text(operation), *found)
            for (path, index, operation, _, _, _), found in zip(rows, cells, strict=True)
        ]
        if result.has_layers:
            table = [
                (*line, text(", ".join(row[3]))) for line, row in zip(table, rows, strict=True)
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
    runs = list(fold((ref, (number,)) for _, ref, number in values if ref))
    texts = [
        "-"
        if (number := run.rows[0][0]) is None
        else run.formula(0) or printable(text_for(run.values[0].field, number))
        for run in runs
    ]
    if len(runs) > 1:
        texts = [
            f"{run.name.removeprefix(run.values[0].array)}={text}"
            for run, text in zip(runs, texts, strict=True)
        ]
    return " ".join(texts) or "-"


def _by_register(result: Result) -> list[tuple[str, ...]]:
    """Return the columns in runs that are likely to share a word, which is then read once."""
    schemas = [result.layout(rows[0][4]).schema for rows in islice(result.chunks(), 1)]
    find = schemas[0].find if schemas else str
    return [
        tuple(names) for _, names in groupby(result.columns, lambda n: getattr(find(n), "word", n))
    ]


def query_csv(result: Result) -> Iterator[Line]:
    """Yield a header, and a row for each task. A value that is not known is empty."""
    yield ",".join(["path", "task", "operation", *result.columns, *["layers"] * result.has_layers])

    def render(values: Values) -> str:
        return "".join(["," if number is None else f",{number}" for _, _, number in values])

    path_cell, cell = (lru_cache(1 << 10)(partial(_csv_text, guard)) for guard in ("./", "'"))
    for rows, cells in _tabulate(result, _by_register(result), render):
        ends = (
            (f",{cell(', '.join(row[3]))}\n" for row in rows) if result.has_layers else repeat("\n")
        )
        yield Rendered(
            "".join(
                [
                    f"{path_cell(row[0])},{row[1]},{cell(row[2])}{''.join(found)}{end}"
                    for row, found, end in zip(rows, cells, ends, strict=False)
                ]
            )
        )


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
            for rows, cells in _tabulate(result, _by_register(result), render)
            for (path, index, operation, layers, _, _), found in zip(rows, cells, strict=True)
        ),
    }
