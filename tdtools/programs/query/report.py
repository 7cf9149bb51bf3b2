"""The text, CSV and JSON of `query`.

A model has many tasks and few kinds of word, so cells are made a column at a time and are kept.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from tdtools.output.json import RawJson
from tdtools.output.terminal import Line, Rendered, Styled, column_width, printable
from tdtools.programs.descriptors.descriptor import words_of
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.query.collect import Result, Row, by_layout
from tdtools.programs.registers.fields import WORD_BYTES, FieldRef, Register
from tdtools.programs.registers.runs import fold
from tdtools.programs.registers.vocabulary import text_for, writer

# Given some names and their fields, this returns a function from their numbers to a cell. A
# generation that lacks a name has no field for it.
Render = Callable[[Sequence[str], Sequence[FieldRef | None]], Callable[[tuple[Any, ...]], str]]

_KEPT_CELLS = 1 << 12


class _Cells:
    """The text of some names in one layout, kept by the bytes that span their words."""

    def __init__(self, layout: Layout, names: Sequence[str], render: Render, unknown: Any) -> None:
        refs = [layout.schema.find(name) for name in names]
        self._written = {
            ref: layout.positions[ref.word]
            for ref in refs
            if ref and not ref.in_head and ref.word in layout.positions
        }
        self._first = min(self._written.values(), default=0)
        self._size = max(self._written.values(), default=0) + 1 - self._first
        end = (self._first + self._size) * WORD_BYTES if self._written else 0
        self._span = itemgetter(slice(self._first * WORD_BYTES, end))
        self._refs, self._render, self._kept = refs, render(names, refs), dict[bytes, str]()
        fixed = (
            ref and (layout.head_values.get(ref) if ref.in_head else ref.default) for ref in refs
        )
        self._fixed = [unknown if number is None else number for number in fixed]

    def column(self, tasks: Iterable[bytes]) -> list[str]:
        """Return the cell of each task."""
        spans = list(map(self._span, tasks))
        if len(self._kept) > _KEPT_CELLS:
            self._kept.clear()
        if new := list(set(spans).difference(self._kept)):
            words = words_of(b"".join(new))
            numbers = [
                map(ref.read, words[self._written[ref] - self._first :: self._size].tolist())
                if ref in self._written
                else repeat(number, len(new))
                for ref, number in zip(self._refs, self._fixed, strict=True)
            ]
            self._kept.update(zip(new, map(self._render, zip(*numbers, strict=True)), strict=True))
        return list(map(self._kept.__getitem__, spans))


def _tabulate(
    result: Result, groups: Sequence[tuple[str, ...]], render: Render, unknown: Any = None
) -> Iterator[tuple[list[Row], list[Sequence[str]]]]:
    """Yield many rows at a time, with a cell for each group of names."""

    @lru_cache(1 << 8)
    def cells_of(layout: Layout) -> list[_Cells]:
        return [_Cells(layout, names, render, unknown) for names in groups]

    for rows in result.chunks():
        cells: list[Sequence[str]] = [()] * len(rows)
        for key, (positions, tasks) in by_layout(rows).items() if groups else ():
            columns = [each.column(tasks) for each in cells_of(result.layout(key))]
            for position, found in zip(positions, zip(*columns, strict=True), strict=True):
                cells[position] = found
        yield rows, cells


def _headings(result: Result, names: Iterable[str]) -> list[str]:
    return ["path", "task", "operation", *names, *(["layers"] if result.has_layers else [])]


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
    for rows, cells in _tabulate(result, list(map(tuple, arrays.values())), _text_cell):
        paths, indices, operations, layers, _, _ = zip(*rows, strict=True)
        columns: list[Sequence[str]] = [
            list(map(text, paths)),
            list(map(str, indices)),
            list(map(text, operations)),
            *zip(*cells, strict=True),
            *zip(*map(last, layers), strict=True),
        ]
        widths = [
            column_width({len(heading), *map(len, column)})
            for heading, column in zip(headings, columns, strict=True)
        ]
        template = "  ".join(f"%{'' if n == 1 else '-'}{width}s" for n, width in enumerate(widths))
        yield Styled((template % tuple(headings)).rstrip(), "heading")
        lines = map(str.rstrip, map(template.__mod__, zip(*columns, strict=True)))
        yield Rendered("\n".join(lines) + "\n")
        is_empty = False
    if is_empty and not result.errors:
        yield "No task matches."


def _text_cell(_: Sequence[str], refs: Sequence[FieldRef | None]) -> Callable[[Any], str]:
    if refs[1:] or not refs[0] or refs[0].field.enum:
        return partial(_folded, refs)
    write = writer(refs[0].field)  # ids and addresses never repeat, and folding is slow
    return lambda numbers: "-" if numbers[0] is None else write(numbers[0])


def _folded(refs: Sequence[FieldRef | None], numbers: Sequence[int | None]) -> str:
    """Return one cell for the lanes of an array, such as "i*0x400" or "[0]=1 [1-15]=0"."""
    texts = {}
    for run in fold((ref, (number,)) for ref, number in zip(refs, numbers, strict=True) if ref):
        ref, (number,) = run.values[0], run.rows[0]
        text = "-" if number is None else run.formula(0) or printable(text_for(ref.field, number))
        texts[run.name.removeprefix(ref.array)] = text
    if len(texts) > 1:
        return " ".join(f"{lanes}={text}" for lanes, text in texts.items())
    return next(iter(texts.values()), "-")


def _by_register(result: Result) -> list[tuple[str, ...]]:
    """Return the columns in runs that are likely to share a register, which is then read once."""

    def register_of(name: str) -> Register | None:
        return next((ref.word.register for s in result.schemas if (ref := s.find(name))), None)

    return [tuple(names) for _, names in groupby(result.columns, register_of)]


def query_csv(result: Result) -> Iterator[Line]:
    """Yield a header, and a row for each task. A value that is not known is empty."""
    yield ",".join(_headings(result, result.columns))

    def render(names: Sequence[str], _: object) -> Callable[[Any], str]:
        return ",".join(["%s"] * len(names)).__mod__

    path_cell = lru_cache(1 << 10)(partial(_csv_text, "./"))
    cell = lru_cache(1 << 10)(partial(_csv_text, "'"))
    last = _layer_cells(result, cell)
    for rows, cells in _tabulate(result, _by_register(result), render, ""):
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
    def render(names: Sequence[str], _: object) -> Callable[[Any], str]:
        return ", ".join(json.dumps(name).replace("%", "%%") + ": %s" for name in names).__mod__

    text = lru_cache(1 << 10)(json.dumps)
    return {
        "columns": result.columns,
        "errors": [{"path": path, "message": message} for path, message in result.errors],
        "tasks": (
            RawJson(
                f'{{"path": {text(path)}, "task": {index}, "operation": {text(operation)},'
                f' "layers": {text(layers)}, "values": {{{", ".join(found)}}}}}'
            )
            for rows, cells in _tabulate(result, _by_register(result), render, "null")
            for (path, index, operation, layers, _, _), found in zip(rows, cells, strict=True)
        ),
    }
