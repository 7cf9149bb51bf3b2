"""Gathers the tasks that match, and chooses the columns.

The columns depend on every file, so the tasks wait in a temporary one, as their bytes.
"""

import pickle
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import islice
from operator import and_, attrgetter, or_
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

from tdtools.errors import BuildError, FormatError, UsageError
from tdtools.files import Progress
from tdtools.programs.batch import find_programs, on_all_cores
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.generations import Schema, checked_catalog, schema_in
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.load import load_partial
from tdtools.programs.operations import signature_of
from tdtools.programs.program import descriptor_of
from tdtools.programs.query.conditions import Condition, predicate_for
from tdtools.programs.registers.catalog import Catalog
from tdtools.programs.registers.fields import UNKNOWN, FieldRef, Word
from tdtools.programs.registers.maps import matcher
from tdtools.programs.registers.vocabulary import fields_named

_ROWS_AT_ONCE = 4096
_SPOOL_BYTES = 8 << 20

# A layout in a form that passes between processes: the target, the header's words and the heads.
LayoutKey = tuple[str, int, tuple[int, ...]]
# A task's path, index, operation, layers, layout and bytes.
Row = tuple[str, int, str, tuple[str, ...], LayoutKey, bytes]


class Query(NamedTuple):
    """What to look for, and how to read the files."""

    fields: Sequence[str]
    conditions: Sequence[Condition]
    raw: str | None
    target: str | None
    overlays: Sequence[Path]


@dataclass
class _Matches:
    """One file's rows, pickled a few at a time. `bits` has those that any and all tasks set."""

    path: str
    chunks: list[bytes] = field(default_factory=list)
    bits: dict[LayoutKey, tuple[int, int]] = field(default_factory=dict)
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
    bits: dict[LayoutKey, tuple[int, int]] = {}
    schemas: dict[Schema, None] = {}
    with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        result = Result(catalog, spool, warnings=search.warnings)
        result.errors += ((error.path or "", error.message) for error in search.errors)
        found = on_all_cores(partial(_matches, query), search.files, died)
        for each in progress(found, len(search.files), "query"):
            spool.writelines(each.chunks)
            for key, (in_any, in_all) in each.bits.items():
                before = bits.get(key, (in_any, in_all))
                bits[key] = before[0] | in_any, before[1] & in_all
            schemas |= {schema_in(catalog, each.target): None} if each.target else {}
            result.has_layers |= each.has_layers
            result.errors += ((each.path, error) for error in each.errors)
            result.warnings += (f"{each.path}: {warning}" for warning in each.warnings)
        values = _values({result.layout(key): pair for key, pair in bits.items()}, schemas)
        result.columns = _chosen(values, query.fields, list(schemas))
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
    keys = cache(lambda layout: (target, layout.header_words, layout.head_words))
    operations = cache(attrgetter("operation"))
    while chunk := list(islice(tasks, _ROWS_AT_ONCE)):
        rows = [
            (
                path,
                task.index,
                operations(signature_of(each)),
                task.layers,
                keys(each.layout),
                each.words.tobytes(),
            )
            for task, each in zip(chunk, map(descriptor_of, chunk), strict=True)
        ]
        found.chunks.append(pickle.dumps(rows))
        found.has_layers |= any(row[3] for row in rows)
        for key, positions in by_layout(rows).items():
            numbers = [int.from_bytes(rows[at][5], "little") for at in positions]
            in_any, in_all = found.bits.get(key, (0, -1))
            found.bits[key] = reduce(or_, numbers, in_any), reduce(and_, numbers, in_all)
    return found


def by_layout(rows: Sequence[Row]) -> dict[LayoutKey, list[int]]:
    """Return the positions of the rows of each layout."""
    positions = defaultdict(list)
    for position, row in enumerate(rows):
        positions[row[4]].append(position)
    return positions


def _values(
    bits: dict[Layout, tuple[int, int]], schemas: Iterable[Schema]
) -> dict[str, tuple[FieldRef, set[int | None]]]:
    """Return each value by name, with some numbers that it has in the tasks: several if it varies.

    These are the fields of the maps, and the slots, unnamed bits and unknown words of any task.
    """
    values: dict[str, tuple[FieldRef, set[int | None]]] = {}
    for schema in schemas:
        own = {layout: pair for layout, pair in bits.items() if layout.schema is schema}
        raws = defaultdict[Word, set[int]](set)
        heads = defaultdict[FieldRef, list[int | None]](list)
        counts = Counter(word for layout in own for word in layout.positions)
        for layout, pair in own.items():
            for words in (Descriptor.from_bits(layout, each).words for each in {*pair}):
                for word, position in layout.positions.items():
                    raws[word].add(words[position])
            for ref, number in layout.head_values.items():
                heads[ref].append(number)
        for word in sorted({*schema.words, *counts}, key=_place):
            defaults = counts[word] < len(own)  # if some task does not write it
            found: dict[FieldRef, set[Any]] = {
                ref: {*map(ref.read, raws[word]), *[ref.default] * defaults} for ref in word.fields
            }
            unnamed = {*map(word.unnamed.read, raws[word]), *[word.unnamed.default or 0] * defaults}
            found |= {word.unnamed: unnamed} if any(unnamed) else {}
            for ref in (word.slot, word.head_bits):
                found |= (
                    {ref: {*heads[ref], *[None] * (len(heads[ref]) < len(own))}}
                    if heads[ref]
                    else {}
                )
            for ref, numbers in found.items():
                values.setdefault(ref.name, (ref, set()))[1].update(numbers)
    return values


def _place(word: Word) -> tuple[bool, int, int]:
    return not word.in_header, word.register.address, word.index or 0


def _chosen(
    values: dict[str, tuple[FieldRef, set[int | None]]],
    patterns: Sequence[str],
    schemas: Sequence[Schema],
) -> list[str]:
    """Return the names that the patterns match, in order, or else those of values that vary."""
    if not patterns:
        return [name for name, (_, numbers) in values.items() if len(numbers) > 1]
    columns = []
    for pattern in patterns if schemas else ():
        # A whole register, or a slot that no task has, is a column only if it is named.
        exact = [ref.name for schema in schemas for ref in _named(schema, pattern)]
        matches = matcher([pattern])
        found = [*exact, *(name for name, (ref, _) in values.items() if matches(ref))]
        if not (found or pattern.startswith(UNKNOWN)):
            raise UsageError(f"--field: {schemas[0].no_such_name(pattern)}")
        columns += found
    return list(dict.fromkeys(columns))


def _named(schema: Schema, name: str) -> Sequence[FieldRef]:
    with suppress(BuildError):
        return fields_named(schema, name)
    return ()
