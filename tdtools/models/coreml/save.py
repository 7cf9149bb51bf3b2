"""Writes rewritten programs, with each blob of weights once, however many functions share it.

weight.bin has a header, then blobs, each behind a record, all aligned to 64 bytes. coremltools' own
reader and writer unpack whole tensors. This copies them as they are packed.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

from construct import Bytes, Const, ConstructError, Int32ul, Int64ul, Padding, Struct

from tdtools import filetypes
from tdtools.errors import FormatError
from tdtools.files import Input, Progress, reading
from tdtools.models.coreml.load import ProgramFile
from tdtools.models.coreml.mil import Stored, Type

_ALIGNMENT = 64
_HEADER = Struct("count" / Int32ul, Const(2, Int32ul), Padding(56))
_RECORD = Struct(
    Const(0xDEADBEEF, Int32ul),
    "element" / Int32ul,
    "size" / Int64ul,
    "start" / Int64ul,
    "unused_bits" / Int64ul,
    "reserved" / Bytes(32),
)


class Blob(NamedTuple):
    """A blob's record. `unused_bits` are those at the end of its last byte."""

    element: int
    size: int
    start: int
    unused_bits: int
    reserved: bytes


def find_blob(file: Input, offset: int) -> Blob:
    """Return the record at `offset`, which is how a program refers to a blob."""
    try:
        _HEADER.parse(file.read(0, _ALIGNMENT))
        record = _RECORD.parse(file.read(offset, _ALIGNMENT))
    except ConstructError as error:
        if mistake := filetypes.not_a_model_by_content(file):
            raise FormatError(mistake) from error
        raise FormatError("no weights are here; the file is damaged or cut off", offset) from error
    if record.start + record.size > file.size():
        raise FormatError("these weights run past the end; the file is cut off", offset)
    return Blob(*(record[name] for name in Blob._fields))


class BlobWriter:
    """Copies blobs, or slices of them, from `source` to `target`."""

    def __init__(self, source: Input, target: IO[bytes]) -> None:
        self._source = source
        self._target = target
        self._count = 0

    def add(self, stored: Stored) -> int:
        """Write a blob, and return its new offset."""
        blob, part = find_blob(self._source, stored.offset), stored.part
        if stored.is_zeroed:
            return self._write(blob, [bytes(blob.size)])
        if not part:
            return self._write(blob, self._source.chunks(blob.start, blob.start + blob.size))
        # A flat blob is typed as bytes, so none of its bits count as unused.
        size, unused = -(-part.kept_bits // 8), 0 if stored.is_flat else -part.kept_bits % 8
        data = part.take(lambda offset, count: self._source.read(blob.start + offset, count))
        return self._write(blob._replace(size=size, unused_bits=unused), data)

    def _write(self, blob: Blob, data: Iterable[bytes]) -> int:
        self._count += 1
        self._target.seek(0)
        self._target.write(_HEADER.build({"count": self._count}))
        end = self._target.seek(0, 2)
        offset = end + self._target.write(bytes(-end % _ALIGNMENT))
        self._target.write(_RECORD.build(blob._replace(start=offset + _ALIGNMENT)._asdict()))
        self._target.writelines(data)
        return offset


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
    _copy(source, folder, replaced)
    offsets: dict[Path, dict[Stored, int]] = defaultdict(dict)
    for file, path, blobs in weights:
        with path.open("rb") as old, (folder / path.relative_to(source)).open("wb") as new:
            writer = BlobWriter(Input(str(path), old, None), new)
            for stored in progress(blobs, len(blobs), "writing weights"):
                offsets[file.path][stored] = writer.add(stored)
    for file in rewritten:
        (folder / file.path.relative_to(source)).write_bytes(file.serialise(offsets[file.path]))


def _copy(source: Path, folder: Path, replaced: set[Path]) -> None:
    for entry in source.iterdir():
        copy = folder / entry.name
        if entry.is_dir():
            copy.mkdir()  # an empty one too: the manifest may name it
            _copy(entry, copy, replaced)
        elif entry not in replaced:
            shutil.copyfile(entry, copy)
            if executable := entry.stat().st_mode & 0o111:
                copy.chmod(copy.stat().st_mode | executable)


def _blobs(file: ProgramFile) -> dict[Stored, Type]:
    return {key: kind for each in file.programs.values() for key, kind in each.blobs().items()}


def _by_path(file: ProgramFile) -> dict[Path, list[Stored]]:
    paths = defaultdict(list)
    for stored in _blobs(file):
        paths[file.weight_file(stored.file)].append(stored)
    return paths
