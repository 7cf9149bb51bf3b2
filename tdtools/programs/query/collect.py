"""Gathers the tasks that match from many files, on all cores.

The columns depend on every file, so the tasks wait in a temporary one, as their bytes.
"""

import pickle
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

from tdtools.errors import FormatError
from tdtools.files import Progress
from tdtools.programs.batch import find_programs, on_all_cores
from tdtools.programs.descriptors.generations import Schema, checked_catalog, schema_in
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.load import load_partial
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.query.columns import Sample, choose_columns
from tdtools.programs.query.conditions import Condition, matching
from tdtools.programs.registers.catalog import Catalog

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
        samples = {target: Sample(schema_in(catalog, target)) for target in targets}
        for key, pair in bits.items():
            samples[key[0]].add(result.layout(key), pair)
        result.columns = choose_columns(list(samples.values()), query.fields)
        result.schemas = [sample.schema for sample in samples.values()]
        yield result


def _matches(query: Query, path: str) -> _Matches:
    try:
        program = load_partial(path, raw=query.raw, target=query.target, schema=query.overlays)
    except FormatError as error:
        return _Matches(path, errors=[error.message])
    target, tasks = program.target, matching(program, query.conditions)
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
