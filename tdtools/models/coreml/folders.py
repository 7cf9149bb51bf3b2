"""Writing a folder whole or not at all, and never over anything."""

import filecmp
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tdtools.errors import UsageError
from tdtools.files import draft_for, unwritable


def entries_in(folder: Path) -> list[Path]:
    """Counted from `folder`, each folder before what it holds. Links are followed: a downloaded
    model may consist of them."""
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
    """`fill` writes into a draft, which then takes the name. False if `target` is there already
    with the very same files."""
    draft = draft_for(target)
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
    if not other.is_dir() or entries_in(folder) != entries_in(other):
        return False
    files = _files_in(folder)
    return all(filecmp.cmp(folder / file, other / file, shallow=False) for file in files)
