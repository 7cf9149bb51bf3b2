"""Copies a folder of models with its modes, following a link only for a model's own files."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.files import MAX_DEPTH, real_path


def check_links(source: Path, own: Iterable[Path]) -> None:
    """Raise FormatError if copying these files would take one from outside `source`.

    In the Hub's cache they may lie in the same repository, or in the blobs that all share.
    """
    bounds = [real_path(source)]
    for folder in bounds[0].parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            bounds += [folder.parent, folder.parent.with_name("blobs")]
    for path in own:
        if not any(map(real_path(path).is_relative_to, bounds)):
            raise FormatError(
                f"it leads out of the input, to {real_path(path)}; if that belongs to the model,"
                " put a copy in the link's place",
                path=str(path),
            )


class FolderCopy:
    """A copy of `source` in `draft`, which will become `target`.

    The files and folders of the `models` become real ones, since a link out of a compiled model is
    reported to move it to the CPU. Other links stay links.
    """

    def __init__(
        self, source: Path, draft: Path, target: Path, models: Mapping[Path, Collection[Path]]
    ) -> None:
        self._source, self._draft, self._target = source, draft, real_path(target)
        self._parts = {path for model in models for path in models[model] if path != model}
        self._own = {each for path in self._parts for each in (path, *path.parents)} | {*models}
        self._changed: set[Path] = set()
        self._folders: list[Path] = []

    def of(self, path: Path) -> Path:
        """Return the copy of a path."""
        return self._draft / path.relative_to(self._source)

    def fill(self, rewritten: Collection[Path]) -> None:
        """Copy everything but the files that are `rewritten`, which the caller writes."""
        changed = {each for path in rewritten for each in (path, *path.parents)}
        self._changed = set(map(real_path, changed & self._parts))
        self._fill(self._source, rewritten)

    def keep_modes(self, files: Iterable[Path]) -> None:
        """Give these files, and then every folder, their originals' modes."""
        for path in (*files, *reversed(self._folders)):
            shutil.copymode(path, self.of(path))

    def _fill(self, folder: Path, left_out: Collection[Path]) -> None:
        if len(folder.relative_to(self._source).parts) > MAX_DEPTH:
            raise FormatError(f"it lies over {MAX_DEPTH} folders deep, the limit", path=str(folder))
        self._folders.append(folder)
        for entry in folder.iterdir():
            if entry in left_out or real_path(entry) == real_path(self._draft):
                continue
            # Whatever links to a part that is rewritten still needs that part's old bytes.
            is_needed = entry in self._own or real_path(entry) in self._changed
            if entry.is_symlink() and not (is_needed and entry.exists()):
                self.of(entry).symlink_to(self._link_for(entry), entry.is_dir())
            elif entry.is_dir():
                self.of(entry).mkdir()
                self._fill(entry, left_out)
            elif entry.is_file():  # a socket, such as Git's fsmonitor leaves, holds nothing
                shutil.copy(entry, self.of(entry))

    def _link_for(self, entry: Path) -> str:
        """Return a link that leads to the copy of what `entry` is, or else to the same place."""
        place = self._target / entry.parent.relative_to(self._source)
        end, source, text = real_path(entry), real_path(self._source), entry.readlink()
        if end.is_relative_to(source):
            return os.path.relpath(self._target / end.relative_to(source), place)
        if text.is_absolute():
            return str(text)
        return os.path.relpath(real_path(entry.parent) / text, place)
