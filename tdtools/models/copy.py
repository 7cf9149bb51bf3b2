"""Copies a folder of models with its modes, following a link only for a model's own files."""

import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.files import MAX_DEPTH


class FolderCopy:
    """A copy of `source` in `draft`, which will become `target`.

    `own` are the models' own files and folders. They become real files, since a link out of a
    compiled model is reported to move it to the CPU. Every other link stays a link.
    """

    def __init__(self, source: Path, draft: Path, target: Path, own: Iterable[Path]) -> None:
        self._source, self._draft, self._target = source, draft, _real(target)
        self._own = {each for path in own for each in (path, *path.parents)}
        # Where each real folder that is copied will be, so that links into it can follow it there.
        self._copies = {
            _real(each): self._target / each.relative_to(source)
            for each in sorted(self._own, reverse=True)
            if each.is_relative_to(source) and each.is_symlink() and each.is_dir()
        } | {_real(source): self._target}
        self._folders: list[Path] = []

    def of(self, path: Path) -> Path:
        """Return the copy of a path."""
        return self._draft / path.relative_to(self._source)

    def fill(self, left_out: Collection[Path]) -> None:
        """Copy everything but `left_out`, which the caller writes."""
        self._fill(self._source, left_out, is_linked=False)

    def keep_modes(self, files: Iterable[Path]) -> None:
        """Give these files, and then every folder, their originals' modes."""
        for path in (*files, *reversed(self._folders)):
            shutil.copymode(path, self.of(path))

    def _fill(self, folder: Path, left_out: Collection[Path], *, is_linked: bool) -> None:
        if len(folder.relative_to(self._source).parts) > MAX_DEPTH:
            raise FormatError(f"it lies over {MAX_DEPTH} folders deep, the limit", path=str(folder))
        self._folders.append(folder)
        for entry in folder.iterdir():
            is_outside = is_linked or entry.is_symlink()
            if entry in left_out or _real(entry) == _real(self._draft):
                continue
            if is_outside and not (entry in self._own and entry.exists()):
                self.of(entry).symlink_to(self._link_for(entry), entry.is_dir())
            elif entry.is_dir():
                self.of(entry).mkdir()
                self._fill(entry, left_out, is_linked=is_outside)
            elif entry.is_file():  # a socket, such as Git's fsmonitor leaves, holds nothing
                shutil.copy(entry, self.of(entry))

    def _link_for(self, entry: Path) -> str:
        """Return a link that leads to the copy of what `entry` is, or else to the same place."""
        place, end = self._target / entry.parent.relative_to(self._source), _real(entry)
        if not entry.is_symlink():
            return os.path.relpath(end, place)
        for folder in (end, *end.parents):
            if folder in self._copies:
                return os.path.relpath(self._copies[folder] / end.relative_to(folder), place)
        text = entry.readlink()
        return (
            str(text) if text.is_absolute() else os.path.relpath(_real(entry.parent) / text, place)
        )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop
