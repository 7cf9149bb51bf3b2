"""Reads files, which may be pipes, and walks folders."""

import io
import os
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from tdtools import wording
from tdtools.errors import FormatError, UsageError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

STDIN = "-"
UNNAMED = "<bytes>"
CHUNK = 1 << 20
MAX_DEPTH = 64
MIL_TO_HWX = '`mil_to_hwx -a h15 -i "$PWD/X.mlmodelc/" -o ./ X`'
COREMLC = "`xcrun coremlc compile X.mlpackage .`"
_PROTECTED_CACHE = "com.apple.aned"


def name_of(source: Source) -> str:
    """Return what messages call a source."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else UNNAMED


class Input:
    """Random access to a file's bytes, from any thread.

    A pipe is copied to a temporary file only as far as it is read, so that an endless stream of
    something else is refused by its first bytes.
    """

    def __init__(self, name: str, file: IO[bytes], spool: IO[bytes] | None) -> None:
        self.name = name
        self._source = file
        self._pipe = None if spool is None else file
        self._file = file if spool is None else spool
        if type(self._file) is io.BytesIO:  # this copies nothing until its owner changes it
            self._file = io.BytesIO(self._file.getvalue())
        self._lock = threading.RLock()

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._file, io.BytesIO)

    def is_in(self, other: IO[bytes]) -> bool:
        """Return whether `other` is this very file, however it was opened."""
        ours, theirs = _status(self._source), _status(other)
        return other is self._source or bool(ours and theirs and os.path.samestat(ours, theirs))

    def is_at(self, path: Path) -> bool:
        """Return whether `path` is this very file, under any name."""
        status = _status(self._source)
        return status is not None and path.exists() and os.path.samestat(status, path.stat())

    def may_come_from(self, path: Path) -> bool:
        """Return whether this input is no regular file, and `path` begins with its bytes."""
        status = _status(self._source)
        if status is not None and stat.S_ISREG(status.st_mode):
            return False
        with path.open("rb") as other:
            return all(chunk == other.read(len(chunk)) for chunk in self.chunks(0, self.size()))

    def size(self, at_most: int = sys.maxsize) -> int:
        """Return the file's size, or `at_most` if it is larger."""
        if getattr(self._pipe or self._file, "closed", False):
            raise UsageError(f"{self.name}: its file has been closed; load its bytes instead")
        with self._lock:
            size = self._file.seek(0, os.SEEK_END)
            while self._pipe and size < at_most:
                chunk = self._pipe.read(min(CHUNK, at_most - size))
                if not chunk:
                    self._pipe = None
                size += self._file.write(chunk)
        return min(size, at_most)

    def read(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes. A count past the end of the file takes no extra memory."""
        end = self.size(at_most=offset + count)
        if end <= offset:
            return b""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(end - offset)

    def whole(self, limit: int) -> bytes:
        """Return all the bytes, or raise FormatError if there are more than `limit`."""
        if self.size(at_most=limit + 1) > limit:
            raise FormatError(f"it is larger than {wording.byte_size(limit)}, the limit")
        return self.read(0, limit)

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        """Yield the bytes from `start` up to `end`, a little at a time."""
        for offset in range(start, end, CHUNK):
            yield self.read(offset, min(CHUNK, end - offset))


def _status(file: IO[bytes]) -> os.stat_result | None:
    try:
        return os.fstat(file.fileno())
    except (OSError, AttributeError, ValueError):
        return None


Reopen = Callable[[], AbstractContextManager[Input]]
# A progress bar. It takes the items of a long job, their number and a title, and yields the items.
Progress = Callable[[Iterable[Any], int, str], Iterable[Any]]


def kept_open(file: Input, stack: ExitStack) -> Reopen:
    """Return a function that gives `file`. What `stack` holds is closed when the function dies."""
    owner = os.getpid()

    def reopen() -> AbstractContextManager[Input]:
        # Forked processes share an open file's position, so they would read each other's bytes.
        if os.getpid() != owner and not file.is_in_memory:
            raise UsageError(f"{file.name}: another process has it open; load it in this one")
        return nullcontext(file)

    weakref.finalize(reopen, stack.pop_all().close)
    return reopen


@contextmanager
def reading(source: Source) -> Iterator[Input]:
    """Open a path ("-" is standard input), bytes or a file. Errors inside get the file's name."""
    name = name_of(source)
    try:
        with ExitStack() as stack:
            file = _open(source, stack)
            spool = None
            if not file.seekable() or file.tell():
                from tempfile import TemporaryFile

                spool = stack.enter_context(TemporaryFile())
            opened = Input(name, file, spool)
            if spool and file.seekable() and not opened.size(at_most=1):
                raise FormatError("this file object is at its end; call seek(0) first")
            yield opened
    except FormatError as error:
        error.path = error.path or name
        raise
    except OSError as error:
        raise unreadable(name, error) from error


def _open(source: Source, stack: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if source == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise FormatError("nothing is piped to standard input")
        return sys.stdin.buffer
    if isinstance(source, str | os.PathLike):
        return stack.enter_context(Path(source).open("rb"))
    if isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        hint = "; pass its `program`" if hasattr(source, "program") else ""
        raise UsageError(
            "a source must be a path, bytes, or a file opened in binary mode, not this"
            f" {type(source).__name__}{hint}"
        )
    return source


def unreadable(path: str, error: OSError) -> FormatError:
    """Return the error for a file that cannot be read."""
    cause = f"cannot read it: {error.strerror or error}"
    if isinstance(error, PermissionError) and _PROTECTED_CACHE in os.path.realpath(path):
        cause += (
            "; System Integrity Protection hides Core ML's cache, even from root."
            f" Compile the model to a .hwx yourself, with {COREMLC} and {MIL_TO_HWX}"
        )
    return FormatError(cause, path=path)


def walk(
    top: Path, on_error: Callable[[FormatError], object]
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield `top` and each folder below it, as os.walk does, with names in natural order.

    Links are followed last, and a folder is entered once, so it is met under its own name if it can
    be. A link to a folder above `top` is a loop, and is not followed.
    """
    visited = {str(above) for above in real_path(top).parents}
    starts = [top]
    for start in starts:
        listings = os.walk(start, onerror=lambda error: on_error(unreadable(error.filename, error)))
        for name, folders, names in listings:
            folder, real = Path(name), os.path.realpath(name)
            if real in visited:
                folders.clear()
            elif len(folder.parts) - len(top.parts) > MAX_DEPTH:
                on_error(
                    FormatError(f"it lies over {MAX_DEPTH} folders deep, the limit", path=name)
                )
                folders.clear()
            else:
                visited.add(real)
                folders.sort(key=wording.in_natural_order)
                yield folder, folders, sorted(names, key=wording.in_natural_order)
                starts += filter(Path.is_symlink, (folder / each for each in folders))


def real_path(path: Path) -> Path:
    """Return where a path leads. Unlike Path.resolve, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def is_within(path: Path, folder: Path) -> bool:
    """Say whether `path` is `folder` or lies inside it.

    Names cannot tell, since a Mac's disk ignores their case. `path` need not exist.
    """
    path = real_path(path)
    places = filter(os.path.exists, [path, *path.parents])
    return os.path.exists(folder) and any(map(folder.samefile, places))  # noqa: PTH110
