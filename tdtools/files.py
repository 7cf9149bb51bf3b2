"""Reading files, which may be pipes, and writing files and folders atomically."""

import filecmp
import io
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

from tdtools import wording
from tdtools.errors import FormatError, UsageError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

STDIN = "-"
CHUNK = 1 << 20
MAX_DEPTH = 64
MIL_TO_HWX = '`mil_to_hwx -a h15 -i "$PWD/X.mlmodelc/" -o ./ X`'
COREMLC = "`xcrun coremlc compile X.mlpackage .`"
_ANOTHER_NAME = "give the output another name"
_PROTECTED_CACHE = "com.apple.aned"
# What file managers leave in a folder that someone has looked at.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|\.AppleDouble|__MACOSX|Icon\r|Thumbs\.db|desktop\.ini|\.directory",
    re.IGNORECASE,
)


def name_of(source: Source) -> str:
    """Return what messages call a source."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "<bytes>"


class Input:
    """Random access to a file's bytes.

    A pipe is copied to a temporary file only as far as it is read, so that an endless stream of
    something else is refused by its first bytes.
    """

    def __init__(self, name: str, file: IO[bytes], spool: IO[bytes] | None) -> None:
        self.name = name
        self._source = file
        self._pipe = None if spool is None else file
        self._file = file if spool is None else spool

    def is_at(self, path: Path) -> bool:
        """Return whether `path` is this very file, under any name."""
        status = self._status()
        return status is not None and path.exists() and os.path.samestat(status, path.stat())

    def may_come_from(self, path: Path) -> bool:
        """Return whether these are nameless bytes, as from a pipe, that `path` begins with."""
        status = self._status()
        if status is not None and stat.S_ISREG(status.st_mode):
            return False
        with path.open("rb") as other:
            return all(chunk == other.read(len(chunk)) for chunk in self.chunks(0, self.size()))

    def _status(self) -> os.stat_result | None:
        try:
            return os.fstat(self._source.fileno())
        except (OSError, AttributeError):
            return None

    def size(self, at_most: int = sys.maxsize) -> int:
        """Return the file's size, or `at_most` if it is larger."""
        size = self._file.seek(0, os.SEEK_END)
        while self._pipe and size < at_most:
            chunk = self._pipe.read(min(CHUNK, at_most - size))
            if not chunk:
                self._pipe = None
            size += self._file.write(chunk)
        return min(size, at_most)

    def read(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes. Memory follows what the file has, not what it claims."""
        end = self.size(at_most=offset + count)
        if end <= offset:
            return b""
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


Reopen = Callable[[], AbstractContextManager[Input]]
# It passes on the items of a long job, and is told their number and what the job is.
Progress = Callable[[Iterable[Any], int, str], Iterable[Any]]
Inputs = Sequence[Input | str | os.PathLike[str]]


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
            yield Input(name, file, spool)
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
        raise UsageError("a source must be a path, bytes, or a file opened in binary mode")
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


def unwritable(path: Path, error: OSError) -> UsageError:
    """Return the error for a file that cannot be written."""
    return UsageError(f"{path}: cannot write it: {error.strerror or error}")


def walk(
    top: Path, on_error: Callable[[FormatError], object]
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield `top` and each folder below it, as os.walk does, with names in natural order.

    Links are followed last, and a folder is entered once, so it is met under its own name if it can
    be. A link to a folder above `top` is a loop, and is not followed.
    """
    visited = {str(above) for above in Path(os.path.realpath(top)).parents}
    starts = [top]
    for start in starts:
        for name, folders, names in os.walk(start, onerror=lambda e: on_error(_unlistable(e))):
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


def _unlistable(error: OSError) -> FormatError:
    return unreadable(error.filename, error)


def _entries_in(top: Path) -> list[Path]:
    """Return all that lies below a folder, without following links."""
    return [Path(folder, name) for folder, *names in os.walk(top) for name in chain(*names)]


def files_in(folder: Path) -> list[Path]:
    """Return the regular files below a folder, without following links."""
    return [path for path in _entries_in(folder) if stat.S_ISREG(path.lstat().st_mode)]


@contextmanager
def drafting(path: Path, suffix: str = ".tmp") -> Iterator[Path]:
    """Yield a hidden name beside `path`, from which a file or folder can be renamed atomically.

    Whatever is left under that name is removed.
    """
    draft = Path(os.path.realpath(path)).parent / f".tdtools-{os.urandom(4).hex()}{suffix}"
    try:
        yield draft
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        for folder, _, _ in os.walk(draft):
            with suppress(OSError):  # a copy of a read-only folder could not be emptied
                Path(folder).chmod(0o700)
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing(path: Path, inputs: Inputs = ()) -> Iterator[IO[bytes]]:
    """Yield a file that appears at `path` whole, or not at all.

    It keeps the permissions of a file that it replaces. It never replaces one of `inputs`, which
    are the paths and open files that the command reads.

    A pipe does not tell where its bytes come from, so a file that holds them counts as that input.
    """
    if str(path) == STDIN:
        raise UsageError("the output must be a file, not standard output")
    target = Path(os.path.realpath(path))
    with drafting(path) as draft:
        if target.exists():
            _check_replaceable(path, inputs)
        with draft.open("x+b") as file:
            yield file
        _sync(draft)
        if target.exists():
            _check_not_piped_in(path, draft, inputs)
            with suppress(OSError):  # some file systems have no permissions
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)


def write_folder(target: Path, fill: Callable[[Path], None]) -> bool:
    """Have `fill` write into a private draft, which then takes the name. Nothing is replaced.

    Return False if `target` is there already with the very same files.
    """
    with drafting(target) as draft:
        draft.mkdir(0o700)
        fill(draft)
        if not os.path.lexists(target):
            for file in files_in(draft):
                _sync(file)
            draft.rename(target)
            return True
        if not _are_same(draft, target):
            raise UsageError(f"{target}: it exists and differs; remove it, or choose another name")
        return False


def _sync(path: Path) -> None:
    # Windows flushes only a file that is open for writing.
    with path.open("rb+" if os.access(path, os.W_OK) else "rb") as file:
        os.fsync(file.fileno())


def _are_same(folder: Path, other: Path) -> bool:
    def listing(top: Path) -> dict[Path, object]:
        entries = {path.relative_to(top): path for path in _entries_in(top)}
        return {
            name: path.readlink() if path.is_symlink() else path.is_dir()
            for name, path in entries.items()
            if not any(map(_LITTER.fullmatch, name.parts))
        }

    ours = listing(folder)
    if not other.is_dir() or ours != listing(other):
        return False
    files = (name for name, kind in ours.items() if kind is False)
    return all(filecmp.cmp(folder / name, other / name, shallow=False) for name in files)


def _check_replaceable(path: Path, inputs: Inputs) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: cannot write it: it exists and is not a regular file")
    for source in inputs:
        if isinstance(source, Input):
            same = source.is_at(path)
        else:
            same = Path(source).exists() and path.samefile(source)
        if same:
            raise UsageError(f"{path}: this is the input, which would be lost; {_ANOTHER_NAME}")


def _check_not_piped_in(path: Path, draft: Path, inputs: Inputs) -> None:
    piped = any(isinstance(source, Input) and source.may_come_from(path) for source in inputs)
    if piped and not filecmp.cmp(path, draft, shallow=False):
        cause = "it holds the same bytes as the input, which may be lost"
        raise UsageError(f"{path}: {cause}; {_ANOTHER_NAME}")


def is_within(path: Path, folder: Path) -> bool:
    """Say whether `path` is `folder` or lies inside it.

    Names cannot tell, since a Mac's disk ignores their case. `path` need not exist.
    """
    path = Path(os.path.realpath(path))
    places = filter(os.path.exists, [path, *path.parents])
    return os.path.exists(folder) and any(map(folder.samefile, places))  # noqa: PTH110
