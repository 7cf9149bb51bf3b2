"""Writes a rewritten package, with each blob of weights once, however many functions share it."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from tdtools.errors import FormatError
from tdtools.files import Input, reading
from tdtools.models.coreml import mil
from tdtools.models.coreml.blobs import BlobWriter, find_blob
from tdtools.models.coreml.folders import entries_in
from tdtools.models.coreml.library import Message
from tdtools.models.coreml.packages import Package
from tdtools.planning.rewriting import UNSAVED, Cut

# Passes on the items of a long job, of which it is told the number.
Progress = Callable[[Iterable[Any], int], Iterable[Any]]
# For one file: the values that share each whole blob, given by its offset, or each piece.
Sharers = dict[int | Cut, list[Message]]


def gather_weights(package: Package, cuts: Sequence[Cut]) -> dict[str, Sharers]:
    """For each file that has something to cut. Raises what is wrong with any file of weights."""
    files: dict[str, Sharers] = defaultdict(lambda: defaultdict(list))
    for value in mil.stored_values(package.spec.mlProgram):
        stored = value.blobFileValue
        cut = cuts[stored.offset] if stored.fileName == UNSAVED else None
        files[cut.file if cut else stored.fileName][cut or stored.offset].append(value)
    for name, sharers in files.items():
        with reading(package.path / package.weight_file(name)) as file:
            for source in sharers:
                if not isinstance(source, Cut):
                    find_blob(file, source)
                elif source.part and find_blob(file, source.offset).size != source.part.whole_bytes:
                    raise FormatError("these weights do not have their layer's size", source.offset)
    return {name: files[name] for name in sorted({cut.file for cut in cuts})}


def save(package: Package, weights: dict[str, Sharers], folder: Path, progress: Progress) -> None:
    """Into an empty `folder`. The specification's values are pointed at their new places."""
    rewritten = set(map(package.weight_file, weights))
    for entry in entries_in(package.path):
        if (package.path / entry).is_dir():
            (folder / entry).mkdir()  # an empty one too: the manifest may name it
        elif entry not in rewritten:
            shutil.copyfile(package.path / entry, folder / entry)
    for name, sharers in weights.items():
        file = package.weight_file(name)
        with (package.path / file).open("rb") as old, (folder / file).open("wb") as new:
            _write_weights(name, Input(name, old, None), new, sharers, progress)


def _write_weights(
    name: str, old: Input, new: IO[bytes], sharers: Sharers, progress: Progress
) -> None:
    writer = BlobWriter(old, new)
    for source, values in progress(sharers.items(), len(sharers)):
        if not isinstance(source, Cut):
            offset = writer.copy(find_blob(old, source))
        elif source.part:
            offset = writer.cut(find_blob(old, source.offset), source.part, source.is_flat)
        else:
            offset = writer.blank(find_blob(old, source.offset))
        for value in values:
            value.blobFileValue.fileName, value.blobFileValue.offset = name, offset
