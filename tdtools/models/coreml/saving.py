"""Writes rewritten programs, with each blob of weights once, however many functions share it."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any

from tdtools.errors import FormatError
from tdtools.files import Input, reading
from tdtools.models.coreml.blobs import BlobWriter, find_blob
from tdtools.models.coreml.folders import entries_in
from tdtools.models.coreml.mil import Stored, Type
from tdtools.models.coreml.opening import ProgramFile

# It passes on the items of a long job, of which it is told the number.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]


def stored_bytes(file: ProgramFile) -> int:
    """Return the size of all that the programs keep in files of weights."""
    return sum(-(-prod(kind.shape) * kind.bits // 8) for kind in _blobs(file).values())


def check_weights(file: ProgramFile) -> None:
    """Raise what is wrong with any of the programs' files of weights."""
    for path, blobs in _by_path(file).items():
        with reading(path) as weights:
            for stored in blobs:
                size = find_blob(weights, stored.offset).size
                if stored.part and size != stored.part.whole_bytes:
                    raise FormatError("these weights do not have their layer's size", stored.offset)


def save(source: Path, rewritten: Sequence[ProgramFile], folder: Path, progress: Progress) -> None:
    """Copy `source` into the empty `folder`, but write these files and their weights anew."""
    weights = [
        (file, path, blobs)
        for file in rewritten
        for path, blobs in _by_path(file).items()
        if any(stored.part or stored.is_zeroed for stored in blobs)
    ]
    replaced = {path for _, path, _ in weights}
    for entry in entries_in(source):
        if (source / entry).is_dir():
            (folder / entry).mkdir()  # an empty one too: the manifest may name it
        elif source / entry not in replaced:
            copy = shutil.copyfile(source / entry, folder / entry)
            if executable := (source / entry).stat().st_mode & 0o111:
                copy.chmod(copy.stat().st_mode | executable)
    offsets: dict[Path, dict[Stored, int]] = defaultdict(dict)
    for file, path, blobs in weights:
        with path.open("rb") as old, (folder / path.relative_to(source)).open("wb") as new:
            writer = BlobWriter(Input(str(path), old, None), new)
            for stored in progress(blobs, len(blobs)):
                offsets[file.path][stored] = writer.add(stored)
    for file in rewritten:
        (folder / file.path.relative_to(source)).write_bytes(file.serialise(offsets[file.path]))


def _blobs(file: ProgramFile) -> dict[Stored, Type]:
    return {key: kind for each in file.programs.values() for key, kind in each.blobs().items()}


def _by_path(file: ProgramFile) -> dict[Path, list[Stored]]:
    paths = defaultdict(list)
    for stored in _blobs(file):
        paths[file.weight_file(stored.file)].append(stored)
    return paths
