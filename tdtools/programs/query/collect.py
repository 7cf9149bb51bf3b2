"""Gathers the tasks that match, and chooses the columns.

The columns depend on every file, so the tasks wait in a temporary one, as their bytes.
"""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import islice
from operator import and_, attrgetter, or_
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple

from tdtools.errors import FormatError, UsageError
from tdtools.files import Progress
from tdtools.programs.batch import find_programs, on_all_cores
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.generations import Schema, checked_catalog, schema_in
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.load import load_partial
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.query.conditions import Condition, predicate_for
from tdtools.programs.registers.catalog import Catalog
from tdtools.programs.registers.fields import UNKNOWN, FieldRef, Word
from tdtools.programs.registers.maps import matcher
from tdtools.programs.registers.vocabulary import fields_if_any

_ROWS_AT_ONCE = 4096
_SPOOL_BYTES = 8 << 20

# A layout in a form that passes between processes: the target, the header's words and the heads.
LayoutKey = tuple[str, int, tuple[int, ...]]
# A task's path, index, operation, layers, layout and bytes. A named tuple is slow to pickle.
Row = tuple[str, int, str, tuple[str, ...], LayoutKey, bytes]


class Query(NamedTuple):
    """What to look for, and how to read the files."""

    fields: Sequence[str]
    conditions: Sequence[Condition]
    raw: str | None
    target: str | None
    overlays: Sequence[Path]


class _Bits(dict[LayoutKey, tuple[int, int]]):
    """For each layout, the bits that any task sets and those that all do.

    A field differs among the tasks if, and only if, it differs between these two.
    """

    def add(self, key: LayoutKey, numbers: Sequence[int]) -> None:
        in_any, in_all = self.get(key, (0, -1))
        self[key] = reduce(or_, numbers, in_any), reduce(and_, numbers, in_all)


@dataclass
class _Matches:
    """One file's rows, pickled a few at a time."""

    path: str
    chunks: list[bytes] = field(default_factory=list)
    bits: _Bits = field(default_factory=_Bits)
    has_layers: bool = False
    target: str | None = None
    errors: Sequence[str] = ()
    warnings: Sequence[str] = ()


@dataclass
class Result:
    """The names of the columns, and the rows. `errors` are each a path and a message."""

    catalog: Catalog
    spool: IO[bytes]
    columns: Sequence[str] = ()
    schemas: Sequence[Schema] = ()
    has_layers: bool = False
    errors: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def layout(self, key: LayoutKey) -> Layout:
        return schema_in(self.catalog, key[0]).layout((key[1], *key[2]))

    def chunks(self) -> Iterator[list[Row]]:
        """Yield the rows in order, many at a time."""
        end = self.spool.seek(0, 2)
        self.spool.seek(0)
        while self.spool.tell() < end:
            rows: list[Row] = []
            while self.spool.tell() < end and len(rows) < _ROWS_AT_ONCE:
                rows += pickle.load(self.spool)
            yield rows


@contextmanager
def querying(paths: Iterable[str], query: Query, progress: Progress) -> Iterator[Result]:
    """Yield the result of a query over files and folders. A bad file does not stop the others."""
    search, catalog = find_programs(paths, bare=bool(query.raw)), checked_catalog(query.overlays)
    died = partial(_Matches, errors=["the process that was reading it died"])
    bits, targets = _Bits(), []
    with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        result = Result(catalog, spool, warnings=search.warnings)
        result.errors += ((error.path or "", error.message) for error in search.errors)
        found = on_all_cores(partial(_matches, query), search.files, died)
        for each in progress(found, len(search.files), "query"):
            spool.writelines(each.chunks)
            for key, pair in each.bits.items():
                bits.add(key, pair)
            if each.target and each.target not in targets:
                targets.append(each.target)
            result.has_layers |= each.has_layers
            result.errors += ((each.path, error) for error in each.errors)
            result.warnings += (f"{each.path}: {warning}" for warning in each.warnings)
        samples = {target: _Sample(schema_in(catalog, target)) for target in targets}
        for key, pair in bits.items():
            samples[key[0]].add(result.layout(key), pair)
        result.columns = _columns(list(samples.values()), query.fields)
        result.schemas = [sample.schema for sample in samples.values()]
        yield result


def _matches(query: Query, path: str) -> _Matches:
    try:
        program = load_partial(path, raw=query.raw, target=query.target, schema=query.overlays)
    except FormatError as error:
        return _Matches(path, errors=[error.message])
    target, tasks = program.target, iter(program.tasks)
    for condition in query.conditions:
        tasks = filter(predicate_for(condition, program.schema), tasks)
    found = _Matches(path, target=target, warnings=program.warnings)
    found.errors = [error.message for error in program.errors]
    # Pickle writes an object once, however many rows share it.
    key_of = cache(lambda layout: (target, layout.header_words, layout.head_words))
    operation_of = cache(attrgetter("operation"))

    def row(task: Task) -> Row:
        each = descriptor_of(task)
        operation = operation_of(task.op.signature)
        return path, task.index, operation, task.layers, key_of(each.layout), each.words.tobytes()

    while rows := list(map(row, islice(tasks, _ROWS_AT_ONCE))):
        found.chunks.append(pickle.dumps(rows))
        found.has_layers |= any(layers for _, _, _, layers, _, _ in rows)
        for key, (_, data) in by_layout(rows).items():
            found.bits.add(key, [int.from_bytes(each, "little") for each in data])
    return found


def by_layout(rows: Sequence[Row]) -> dict[LayoutKey, tuple[list[int], list[bytes]]]:
    """Return the positions and the bytes of the rows of each layout."""
    found = defaultdict[LayoutKey, tuple[list[int], list[bytes]]](lambda: ([], []))
    for position, (_, _, _, _, key, data) in enumerate(rows):
        positions, tasks = found[key]
        positions.append(position)
        tasks.append(data)
    return found


class _Sample:
    """Enough of the words of one generation's tasks to tell which values differ."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._layouts: list[Layout] = []
        self._raws: dict[Word, set[int]] = {}
        self._heads: set[FieldRef] = set()

    def add(self, layout: Layout, tasks: Iterable[int]) -> None:
        self._layouts.append(layout)
        self._heads.update(layout.head_values)
        for bits in set(tasks):
            words = Descriptor.from_bits(layout, bits).words
            for word, position in layout.positions.items():
                self._raws.setdefault(word, set()).add(words[position])

    def values(self) -> Iterator[FieldRef]:
        """Yield the map's fields, and the slots, unnamed bits and unknown words of any task."""
        for word in sorted({*self.schema.words, *self._raws}, key=_place):
            yield from word.fields
            if any(raw & word.register.unnamed.mask for raw in self._raws.get(word, ())):
                yield word.unnamed
            yield from (ref for ref in (word.slot, word.head_bits) if ref in self._heads)

    def numbers(self, name: str) -> set[int | None]:
        """Return the value that all tasks have, several if it differs, or none if it is absent."""
        if (ref := self.schema.find(name)) is None:
            return set()
        if ref.in_head:
            return {layout.head_values.get(ref) for layout in self._layouts}
        numbers: set[int | None] = set(map(ref.read, self._raws.get(ref.word, ())))
        if any(ref.word not in layout.positions for layout in self._layouts):
            numbers.add(ref.default)
        return numbers


def _place(word: Word) -> tuple[bool, int, int]:
    return not word.in_header, word.register.address, word.index or 0


def _columns(samples: Sequence[_Sample], patterns: Sequence[str]) -> list[str]:
    """Return the names that the patterns match, in order, or else those of values that differ."""
    values = [ref for sample in samples for ref in sample.values()]
    if not patterns:
        names = dict.fromkeys(ref.name for ref in values)
        return [name for name in names if len({n for s in samples for n in s.numbers(name)}) > 1]
    columns: list[str] = []
    for pattern in patterns:
        # A whole register, or a slot that no task has, is a column only if it is named.
        found = [ref for sample in samples for ref in fields_if_any(sample.schema, pattern)]
        found += filter(matcher([pattern]), values)
        # It is no mistake to ask for unknown words where there are none.
        if samples and not found and not re.match(rf"{UNKNOWN}\b", pattern):
            raise UsageError(f"--field: {samples[0].schema.no_such_name(pattern)}")
        columns += (ref.name for ref in found)
    return list(dict.fromkeys(columns))
