"""`query` for Python, which returns the rows that the command prints."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tdtools.files import UNNAMED, Source
from tdtools.programs.batch import find_programs
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.load import as_sources, load
from tdtools.programs.program import Program, descriptor_of
from tdtools.programs.query.columns import Sample, choose_columns
from tdtools.programs.query.conditions import Condition, matching
from tdtools.programs.registers.catalog import Overlays
from tdtools.programs.selection import Patterns, as_tuple


def query(
    paths: Source | Program | Iterable[Source | Program],
    fields: Patterns = (),
    where: Patterns = (),
    *,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> list[dict[str, Any]]:
    """Return a dict for each task of programs and folders that meets the conditions of `where`.

    The keys are the columns of the command's CSV, and a value that is not known is None. Raises
    FormatError for a file that cannot be read in full.
    """
    conditions = [Condition.parse(text) for text in as_tuple(where)]
    found = []
    samples: dict[Schema, Sample] = {}
    sources = list(_with_folders_searched(as_sources(paths), is_bare=bool(raw)))
    for number, source in enumerate(sources, 1):
        program = load(source, raw=raw, target=target, schema=schema)
        if program.path == UNNAMED and len(sources) > 1:
            program = replace(program, path=f"{UNNAMED}#{number}")
        sample = samples.setdefault(program.schema, Sample(program.schema))
        for task in matching(program, conditions):
            found.append((program, task))
            sample.add(descriptor_of(task).layout, [descriptor_of(task).bits])
    names = choose_columns(list(samples.values()), as_tuple(fields))
    refs = {schema: [(name, schema.find(name)) for name in names] for schema in samples}
    has_layers = any(task.layers for _, task in found)
    rows = []
    for program, task in found:
        read = descriptor_of(task).read
        row: dict[str, Any] = {
            "path": program.path,
            "task": task.index,
            "operation": task.operation,
        }
        row |= {name: read(ref) if ref else None for name, ref in refs[program.schema]}
        if has_layers:
            row["layers"] = ", ".join(task.layers)
        rows.append(row)
    return rows


def _with_folders_searched(
    sources: Iterable[Source | Program], is_bare: bool
) -> Iterator[Source | Program]:
    for source in sources:
        if isinstance(source, str | os.PathLike):
            search = find_programs([os.fspath(source)], bare=is_bare)
            if search.errors:
                raise search.errors[0]
            yield from search.files
        else:
            yield source
