"""Writes files and folders atomically, and replaces only an earlier output of the same kind."""

import filecmp
import io
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from tdtools import filetypes
from tdtools.errors import UsageError
from tdtools.files import STDIN, Input, name_of, reading, real_path

_ANOTHER_NAME = "give the output another name"
# What file managers leave in a folder that someone has looked at.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|\.AppleDouble|__MACOSX|Icon\r|Thumbs\.db|desktop\.ini|\.directory",
    re.IGNORECASE,
)


class OutputKind(NamedTuple):
    """A kind of file that a command writes.

    An existing file is replaced only if `recognises` accepts it. `hint` ends the error for an
    output that is named like another kind of file.
    """

    what: str
    suffix: str
    recognises: Callable[[Input], bool]
    hint: str = ""


def unwritable(path: Path, error: OSError) -> UsageError:
    """Return the error for a file that cannot be written."""
    return UsageError(f"{path}: cannot write it: {error.strerror or error}")


def _entries_in(top: Path) -> list[Path]:
    """Return all that lies below a folder, without following links."""
    return [Path(folder, name) for folder, *names in os.walk(top) for name in chain(*names)]


def files_in(folder: Path) -> list[Path]:
    """Return the regular files below a folder, without following links."""
    return [path for path in _entries_in(folder) if stat.S_ISREG(path.lstat().st_mode)]


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`, from which a file or folder can be renamed atomically.

    Whatever is left under that name is removed.
    """
    draft = real_path(path).parent / f".tdtools-{os.urandom(4).hex()}.tmp"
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
def writing(path: Path, kind: OutputKind, inputs: Collection[Input] = ()) -> Iterator[IO[bytes]]:
    """Yield a file that appears at `path` whole, or not at all.

    It replaces only an empty file or one of its kind, and keeps that file's permissions. It never
    replaces one of `inputs`. A pipe does not tell where its bytes come from, so a file that holds
    them counts as that input.
    """
    if str(path) == STDIN:
        raise UsageError("the output must be a file, not standard output")
    target = real_path(path)
    with drafting(path) as draft:
        if target.exists():
            _check_replaceable(path, kind, inputs)
        if (named := filetypes.what_is(path.name)) not in (None, filetypes.what_is(kind.suffix)):
            raise UsageError(
                f"{path}: this is the name of {named}, but the output is {kind.what};"
                f" name it as in out{kind.suffix}{kind.hint}"
            )
        with draft.open("x+b") as file:
            yield file
        _sync(draft)
        if target.exists():
            _check_not_piped_in(path, draft, inputs)
            with suppress(OSError):  # some file systems have no permissions
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)


def write_stream(output: IO[bytes], chunks: Iterable[bytes], inputs: Collection[Input]) -> None:
    """Write to a caller's binary file, unless that is one of `inputs`."""
    if isinstance(output, io.TextIOBase) or not hasattr(output, "write"):
        raise UsageError("an output must be a path, a file opened in binary mode, or None")
    name = name_of(output)
    if any(source.is_in(output) for source in inputs):
        raise UsageError(f"{name}: this is the input, which would be lost; pass another file")
    try:
        output.writelines(chunks)
        output.flush()
    except io.UnsupportedOperation:
        raise UsageError(f"{name}: it is not open for writing") from None
    except OSError as error:
        raise unwritable(Path(name), error) from error


def write_folder(target: Path, fill: Callable[[Path], None]) -> bool:
    """Have `fill` write a temporary folder, and rename that to `target`. Nothing is replaced.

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


def _check_replaceable(path: Path, kind: OutputKind, inputs: Collection[Input]) -> None:
    if not path.is_file():
        raise UsageError(f"{path}: cannot write it: it exists and is not a regular file")
    if any(source.is_at(path) for source in inputs):
        raise UsageError(f"{path}: this is the input, which would be lost; {_ANOTHER_NAME}")
    with reading(path) as file:
        if file.size() and not kind.recognises(file):
            raise UsageError(
                f"{path}: it exists and is not {kind.what}, so it is kept; {_ANOTHER_NAME}"
            )


def _check_not_piped_in(path: Path, draft: Path, inputs: Collection[Input]) -> None:
    piped = any(source.may_come_from(path) for source in inputs)
    if piped and not filecmp.cmp(path, draft, shallow=False):
        cause = "it holds the same bytes as the input, which may be lost"
        raise UsageError(f"{path}: {cause}; {_ANOTHER_NAME}")
