"""Turns a file into a Program, which can reopen it for the weights."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tdtools import filetypes
from tdtools.errors import FormatError, UsageError
from tdtools.files import STDIN, Input, Reopen, Source, kept_open, reading
from tdtools.programs import containers
from tdtools.programs.containers.contents import Contents
from tdtools.programs.containers.hwx.symbols import SymbolTables, read_symbols
from tdtools.programs.descriptors.generations import checked_catalog
from tdtools.programs.flow.slots import bind_slots
from tdtools.programs.program import (
    IncompleteError,
    Procedure,
    Program,
    Task,
    check_map_fits,
    tasks_of,
)
from tdtools.programs.registers.catalog import Catalog, Overlays


def load(
    source: Source | Program,
    *,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Program:
    """Decode a .hwx, .anec or .ane from a path, bytes or a binary file. Its weights are not read.

    `raw` names the generation of a bare task stream, and `target` that of an .anec. `schema` is a
    TOML file, or several, to lay over the shipped register maps. Raises FormatError;
    IncompleteError if some tasks were found.
    """
    return require_complete(as_program(source, raw=raw, target=target, schema=schema))


def as_program(source: Source | Program, **options: Any) -> Program:
    """Return a program as it is, or what `load_partial` makes of any other source."""
    return source if isinstance(source, Program) else load_partial(source, **options)


def as_sources(given: Any) -> list[Source | Program]:
    """Return one source or several as a list. A path, bytes and a file are iterable too."""
    is_one = isinstance(given, str | bytes | bytearray | memoryview) or hasattr(given, "read")
    return list(given) if isinstance(given, Iterable) and not is_one else [given]


@contextmanager
def opened(source: Source | Program, **options: Any) -> Iterator[tuple[Program, Input]]:
    """Yield a whole program, with its file open."""
    program = load(source, **options)
    with program.reopen() as file:
        yield program, file


def require_complete(program: Program) -> Program:
    """Return the program, or raise IncompleteError if it has errors."""
    if program.errors:
        first = program.errors[0]
        error = IncompleteError(first.cause, first.offset, program.path)
        error.program = program
        raise error
    return program


def load_partial(
    source: Source,
    *,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
    raw_if_bare: bool = False,
) -> Program:
    """Decode as much of a file as can be decoded. The caller must look at the program's errors.

    With `raw_if_bare`, a container is read as such, and `raw` applies only to other files.
    Likewise `target` then applies only to an .anec.
    """
    name = _name_on_disk(source)
    with ExitStack() as stack:
        file = stack.enter_context(_reading_program(source))
        known = checked_catalog(schema)
        if raw_if_bare:
            container = containers.recognise(file)
            raw = None if container else raw
            if target is not None and container is not containers.anec:
                known.resolve(target)  # a misspelt one is still an error
                target = None
        program = decode(file, known, raw, target)
        # A file on disk is closed and found again by its path, since users load thousands of them.
        if name and Path(name).is_file() and file.is_at(Path(name)):
            return replace(program, reopen=reopener(Path(name)))
        return replace(program, reopen=kept_open(file, stack))


def decode(file: Input, known: Catalog, raw: str | None, target: str | None) -> Program:
    """Decode as much of an open file as can be decoded. The program needs it to stay open."""
    program = _program_of(file, bind_slots(containers.read(file, known, raw, target)))
    amended = {name: overlay for overlay, name in known.amendments()}
    if amended and program.target not in amended:
        unused = ", ".join(f"{overlay.path} is for {name}" for name, overlay in amended.items())
        warning = f"no schema file amends its target, {program.target}: {unused}"
        program = replace(program, warnings=(*program.warnings, warning))
    return program


def _name_on_disk(source: Source) -> str | None:
    """Return the path that gives the same bytes as `source`, if there may be one."""
    if isinstance(source, str | os.PathLike):
        return None if source == STDIN else os.fspath(source)
    # Other file objects, such as gzip's, have the name of a file with other bytes.
    is_plain = isinstance(getattr(source, "raw", source), io.FileIO)
    if is_plain and isinstance(source, io.IOBase) and source.seekable() and not source.tell():
        return source.name if isinstance(source.name, str) else None
    return None


def reopener(path: Path) -> Reopen:
    """Return a function that opens a file again, unless it has changed by then."""
    return partial(_reopen, path.resolve(), _stamp(path))


@contextmanager
def _reopen(path: Path, stamp: tuple[int, ...]) -> Iterator[Input]:
    with reading(path) as file:
        if _stamp(path) != stamp:
            raise FormatError("it has changed since it was loaded; load it again")
        yield file


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def symbols_of(program: Program) -> SymbolTables:
    """Return the symbols and relocations of a program's file."""
    if program.container != "hwx":
        what = "a bare stream" if program.container == "bare" else f"an .{program.container} file"
        raise UsageError(f"{program.path}: {what} has no symbols; leave out --symbols")
    with program.reopen() as file:
        return read_symbols(file)


def _reading_program(source: Source) -> AbstractContextManager[Input]:
    """Open a source as `reading` does, with advice for those who pass a folder."""
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112 (never raises)
        path = os.fspath(source)
        fallback = "this is a folder; pass the .hwx file in it (`tdtools lint` searches folders)"
        raise FormatError(filetypes.by_name(path) or fallback, path=path)
    return reading(source)


def _program_of(file: Input, contents: Contents) -> Program:
    decoded = contents.decoded
    tasks: list[Task] = []
    by_name: dict[str, list[Task]] = {}  # a long procedure may take several streams
    for stream in decoded.streams:
        added = tasks_of(stream, first_index=len(tasks))
        tasks += added
        by_name.setdefault(stream.name, []).extend(added)
    for fault in decoded.faults:
        fault.path = file.name
    return Program(
        file.name,
        contents.schema,
        tuple(tasks),
        tuple(Procedure(name, tuple(members)) for name, members in by_name.items()),
        reopen=lambda: nullcontext(file),
        tensors=contents.tensors,
        sections=contents.sections,
        compiler=contents.compiler,
        flags=contents.flags,
        warnings=tuple(filter(None, [*decoded.warnings, check_map_fits(tasks)])),
        errors=tuple(decoded.faults),
        container=contents.container,
        anec=contents.anec,
    )
