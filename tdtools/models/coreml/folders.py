"""Writing a folder whole or not at all, and never over anything."""

import filecmp
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from tdtools.errors import UsageError
from tdtools.files import draft_for, unwritable

# What file managers leave in a folder that someone has looked at.
_LITTER = re.compile(
    r"\.DS_Store|\._.*|\.localized|\.AppleDouble|__MACOSX|Icon\r|Thumbs\.db|desktop\.ini|\.directory",
    re.IGNORECASE,
)


def entries_in(folder: Path) -> list[Path]:
    """Return the relative paths of all that a folder holds, each folder before its contents.

    Links are followed, since a downloaded model may consist of them.
    """
    entries = []
    for entry in sorted(folder.iterdir()):
        inner = entries_in(entry) if entry.is_dir() else []
        entries += [Path(entry.name), *(entry.name / each for each in inner)]
    return entries


def _files_in(folder: Path) -> list[Path]:
    return [entry for entry in entries_in(folder) if not (folder / entry).is_dir()]


def size_of(folder: Path) -> int:
    return sum((folder / file).stat().st_size for file in _files_in(folder))


def write_folder(target: Path, fill: Callable[[Path], None]) -> bool:
    """Have `fill` write into a draft, which then takes the name.

    Return False if `target` is there already with the very same files.
    """
    draft = draft_for(target.absolute())
    try:
        draft.mkdir()
        fill(draft)
        if not os.path.lexists(target):
            _flush(draft)
            draft.rename(target)
            return True
        if not _are_same(draft, target):
            raise UsageError(f"{target}: it exists and differs; remove it, or choose another name")
        return False
    except OSError as error:
        raise unwritable(target, error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _flush(folder: Path) -> None:
    for name in _files_in(folder):
        with (folder / name).open("rb+") as file:
            os.fsync(file.fileno())


def _are_same(folder: Path, other: Path) -> bool:
    entries = _without_litter(folder)
    if not other.is_dir() or entries != _without_litter(other):
        return False
    files = (entry for entry in entries if not (folder / entry).is_dir())
    return all(filecmp.cmp(folder / file, other / file, shallow=False) for file in files)


def _without_litter(folder: Path) -> list[Path]:
    return [entry for entry in entries_in(folder) if not any(map(_LITTER.fullmatch, entry.parts))]


def is_within(path: Path, folder: Path) -> bool:
    """Say whether `path` is `folder` or lies inside it.

    Names cannot tell, since a Mac's disk ignores their case. `path` need not exist.
    """
    path = Path(os.path.realpath(path))
    places = filter(os.path.exists, [path, *path.parents])
    return os.path.exists(folder) and any(map(folder.samefile, places))  # noqa: PTH110
