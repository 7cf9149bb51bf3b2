"""Finds programs in folders and bundles by their content."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tdtools import containers, filetypes
from tdtools.errors import FormatError
from tdtools.files import Input, unreadable

_SUFFIXES = {suffix for container in containers.CONTAINERS for suffix in container.SUFFIXES}


@dataclass
class Search:
    """The programs that were found, and what went wrong on the way."""

    files: list[str] = field(default_factory=list)
    errors: list[FormatError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_programs(paths: Iterable[str], *, bare: bool = False) -> Search:
    """Return the files as given, and each folder's programs in the order of their names."""
    search, empty = Search(), []
    for path in dict.fromkeys(paths):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises if it is hidden)
        if is_folder and bare:
            cause = "a bare stream has no magic number to find it by; with --raw, name the files"
            search.errors.append(FormatError(cause, path=path))
            continue
        found = list(_programs_in(path, search)) if is_folder else [path]
        search.files += found
        if not found and (mistake := filetypes.by_name(path)):
            search.errors.append(FormatError(mistake, path=path))
        elif not found and not any(error.path == path for error in search.errors):
            empty.append(FormatError(_nothing_in(path), path=path))
    search.files = list(dict.fromkeys(search.files))
    if search.files:
        search.warnings += map(str, empty)
    else:
        search.errors += empty
    return search


def _nothing_in(folder: str) -> str:
    inside = (name for _, folders, files in os.walk(folder) for name in sorted(folders + files))
    hints = (f"; as for {name}, {what}" for name in inside if (what := filetypes.by_name(name)))
    return f"no .hwx file is in this folder, under any name, and no .anec or .ane{next(hints, '')}"


def _programs_in(top: str, search: Search) -> Iterator[str]:
    def report(error: OSError) -> None:
        search.errors.append(unreadable(error.filename, error))

    visited = set()  # links may lead in a circle
    for folder, folders, names in os.walk(top, onerror=report, followlinks=True):
        folders.sort()
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        for path in (Path(folder, name) for name in sorted(names)):
            try:
                if _is_program(path):
                    yield str(path)
            except OSError as error:
                report(error)


def _is_program(path: Path) -> bool:
    # By its name too, so that an LFS pointer or an empty model.hwx is reported, not passed over.
    # "._model.hwx" holds the Finder's attributes.
    is_named = path.suffix.lower() in _SUFFIXES and not path.name.startswith("._")
    if not path.is_file():
        return is_named and not path.exists()
    with path.open("rb") as opened:
        file = Input(str(path), opened, None)
        # Adobe AIR's extensions are zip files that are also named .ane.
        is_extension = path.suffix.lower() == ".ane" and file.read(0, 2) == b"PK"
        return (is_named and not is_extension) or containers.recognise(file) is not None
