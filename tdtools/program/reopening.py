"""Keeps the way back to a program's file, whose weights are not read when it is loaded."""

import io
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.files import STDIN, Input, Source, reading

Reopen = Callable[[], AbstractContextManager[Input]]


@contextmanager
def reopenable(
    source: Source, opening: AbstractContextManager[Input]
) -> Iterator[tuple[Input, Reopen]]:
    """Enter `opening`, and yield its file with a function that opens the same bytes later.

    A file on disk is closed and found again by its path, since users load thousands of them. Any
    other source, such as the copy of a pipe, stays open for as long as the function lives.
    """
    name = _name_on_disk(source)
    with ExitStack() as stack:
        file = stack.enter_context(opening)
        if name and (path := Path(name).resolve()).is_file() and file.is_at(path):
            yield file, partial(_reopen, path, _stamp(path))
        else:

            def reopen() -> AbstractContextManager[Input]:
                return nullcontext(file)

            yield file, reopen
            weakref.finalize(reopen, stack.pop_all().close)


def _name_on_disk(source: Source) -> str | None:
    """Return the path that gives the same bytes as `source`, if there may be one."""
    if isinstance(source, str | os.PathLike):
        return None if source == STDIN else os.fspath(source)
    # Other file objects, such as gzip's, have the name of a file with other bytes.
    is_plain = isinstance(getattr(source, "raw", source), io.FileIO)
    if is_plain and isinstance(source, io.IOBase) and source.seekable() and not source.tell():
        return source.name if isinstance(source.name, str) else None
    return None


@contextmanager
def _reopen(path: Path, stamp: tuple[int, ...]) -> Iterator[Input]:
    with reading(path) as file:
        if _stamp(path) != stamp:
            raise FormatError("it has changed since it was loaded; load it again")
        yield file


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
