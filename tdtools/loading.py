"""From a file to a Program."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from tdtools.errors import FormatError, UsageError
from tdtools.files import Input, Source, reading, writing
from tdtools.hwx import mistakes
from tdtools.hwx.bare import read_bare
from tdtools.hwx.container import Section, read_container
from tdtools.hwx.generations import Schema, checked_catalog, schema_in
from tdtools.hwx.metadata import read_compiler, read_tensors
from tdtools.hwx.sections import read_sections
from tdtools.hwx.streams import Harvest
from tdtools.hwx.strings import check_symbol_table
from tdtools.hwx.stripping import copy_without_weights
from tdtools.program import IncompleteError, Procedure, Program
from tdtools.program.misfit import misfit
from tdtools.program.tasks import Origin, Task, WeightLocation
from tdtools.registers.catalog import Catalog, Overlays


def load(source: Source, *, raw: str | None = None, schema: Overlays = ()) -> Program:
    """Decode a .hwx from a path, bytes or a binary file. Its weights are not read.

    `raw` names the target of a bare task stream. `schema` is a TOML file, or several, to lay over
    the shipped register maps. Raises FormatError; IncompleteError if some tasks were found.
    """
    return complete(load_what_there_is(source, raw=raw, schema=schema))


def strip(source: Source, output: str | os.PathLike[str], *, schema: Overlays = ()) -> None:
    """Write a copy of a .hwx without its weights. It diffs and lints as the original does."""
    with opening(source) as file:
        if file.is_at(Path(output)):
            raise UsageError(f"{output}: this is the input, whose weights would be lost")
        complete(decode(file, schema=schema))
        with writing(Path(output)) as copy:
            copy_without_weights(file, copy)


def complete(program: Program) -> Program:
    if program.errors:
        first = program.errors[0]
        error = IncompleteError(first.cause, first.offset, program.path)
        error.program = program
        raise error
    return program


def load_what_there_is(source: Source, *, raw: str | None = None, schema: Overlays = ()) -> Program:
    """As `load`, but the caller must look at the program's errors."""
    with opening(source) as file:
        return decode(file, raw=raw, schema=schema)


def decode(file: Input, *, raw: str | None = None, schema: Overlays = ()) -> Program:
    known = checked_catalog(schema)
    if raw is None:
        program = _from_container(file, known)
    else:
        generation = schema_in(known, known.resolve(raw))
        program = _assemble(file.name, generation, read_bare(generation, file), ())
    amended = {target: overlay for overlay, target in known.amendments()}
    if amended and program.target not in amended:
        unused = ", ".join(f"{overlay.path} is for {target}" for target, overlay in amended.items())
        warning = f"no schema file amends its target, {program.target}: {unused}"
        program = replace(program, warnings=(*program.warnings, warning))
    return program


def opening(source: Source) -> AbstractContextManager[Input]:
    """As `reading`, with advice for those who pass a folder."""
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 (never raises)
        path = os.fspath(source)
        fallback = "this is a folder; pass the .hwx file in it (`tdtools lint` searches folders)"
        raise FormatError(mistakes.by_name(path) or fallback, path=path)
    return reading(source)


def _from_container(file: Input, known: Catalog) -> Program:
    container = read_container(file)
    target = known.target_of(container.subtype)
    if target is None:
        raise FormatError(
            f"CPU subtype {container.subtype} is a generation that tdtools has no register map for;"
            f' to try the newest, pass --schema a TOML file with the lines extends = "'
            f'{list(known.targets)[-1]}" and subtype = {container.subtype}',
            offset=8,
        )
    schema = schema_in(known, target)
    check_symbol_table(container, file)
    sections = tuple(section for section, _ in container.sections)
    harvest = read_sections(schema, container, file)
    size = file.size()
    if any(s.holds_weights and s.offset and s.offset + s.size > size for s in sections):
        harvest.warnings.append(f"it is cut off at offset {size:#x}, before the end of its weights")
    compiler, flags = read_compiler(container)
    tensors = read_tensors(container, file, harvest.warnings.append)
    program = _assemble(file.name, schema, harvest, sections)
    return replace(program, tensors=tensors, compiler=compiler, flags=flags)


def _assemble(
    path: str, schema: Schema, harvest: Harvest, sections: tuple[Section, ...]
) -> Program:
    weights = [section for section in sections if section.holds_weights]
    tasks: list[Task] = []
    by_name: dict[str, list[Task]] = {}  # a long procedure may take several streams
    for stream in harvest.streams:
        origin = Origin(stream.name, stream.offset, _weight_slots(stream.slots, weights))
        added = [Task(index, task, origin) for index, task in enumerate(stream.tasks, len(tasks))]
        tasks += added
        by_name.setdefault(stream.name, []).extend(added)
    for fault in harvest.faults:
        fault.path = path
    procedures = tuple(Procedure(name, tuple(members)) for name, members in by_name.items())
    return Program(
        path,
        schema,
        tuple(tasks),
        procedures,
        sections=sections,
        warnings=tuple(filter(None, [*harvest.warnings, misfit(tasks)])),
        errors=tuple(harvest.faults),
    )


def _weight_slots(slots: Sequence[int], weights: Sequence[Section]) -> dict[int, WeightLocation]:
    return {
        slot: WeightLocation(section, address - section.address)
        for slot, address in enumerate(slots)
        if address
        for section in weights
        if 0 <= address - section.address < section.size
    }
