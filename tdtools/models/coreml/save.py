"""Writes rewritten programs, with each blob of weights once, however many functions share it.

weight.bin has a header, then blobs, each behind a record, all aligned to 64 bytes. coremltools' own
reader and writer unpack whole tensors. This copies them as they are packed.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

from construct import Bytes, Const, ConstructError, Int32ul, Int64ul, Padding, Struct

from tdtools import filetypes
from tdtools.errors import FormatError
from tdtools.files import Input, Progress
from tdtools.models.copy import FolderCopy
from tdtools.models.coreml.load import CoreMLModel, ProgramFile, opening, parts
from tdtools.models.coreml.mil import Stored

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
        return write_blob(self._target, self._count, blob, data)


def write_blob(target: IO[bytes], number: int, blob: Blob, data: Iterable[bytes]) -> int:
    """Append a file's blob of this number, counted from 1, and return its offset."""
    target.seek(0)
    target.write(_HEADER.build({"count": number}))
    end = target.seek(0, 2)
    offset = end + target.write(bytes(-end % _ALIGNMENT))
    target.write(_RECORD.build(blob._replace(start=offset + _ALIGNMENT)._asdict()))
    target.writelines(data)
    return offset


def stored_bytes(file: ProgramFile) -> int:
    """Return the size of all that the programs keep in files of weights."""
    return sum(-(-prod(kind.shape) * kind.bits // 8) for kind in file.blobs().values())


def own_files(model: CoreMLModel) -> list[Path]:
    """Return the files and folders that are a model's own, with the weights that it names."""
    return [*parts(model.path), *(file.path for file in model.files), *model.weight_files()]


def check_files(model: CoreMLModel, rewritten: Collection[Path]) -> None:
    """Raise FormatError unless a model can be copied whole, with these programs rewritten."""
    for path in own_files(model):
        if os.path.lexists(path) and not path.is_dir():
            with opening(path) as file:
                if mistake := filetypes.failed_download(file):
                    raise FormatError(mistake)
    for program in (each for each in model.files if each.path in rewritten):
        for path, blobs in program.blobs_by_path().items():
            with opening(path) as weights:
                for stored in blobs:
                    size = find_blob(weights, stored.offset).size
                    if stored.part and size != stored.part.whole_bytes:
                        cause = "these weights do not have their layer's size"
                        raise FormatError(cause, stored.offset)


def save(
    files: Sequence[ProgramFile], rewritten: Collection[Path], copy: FolderCopy, progress: Progress
) -> None:
    """Fill a copy, but write the `rewritten` programs and their weights anew.

    Programs may share a file of weights, and all that read a new one get its offsets.
    """
    blobs: dict[Path, dict[Stored, None]] = defaultdict(dict)
    for file in files:
        for path, each in file.blobs_by_path().items():
            blobs[path] |= dict.fromkeys(each)
    offsets: dict[Path, dict[Stored, int]] = {
        path: {} for path in blobs if any(each.part or each.is_zeroed for each in blobs[path])
    }
    programs = [f for f in files if f.path in rewritten or offsets.keys() & f.blobs_by_path()]
    written = dict.fromkeys([*offsets, *(file.path for file in programs)])
    copy.fill(written.keys())
    for path in offsets:
        with path.open("rb") as old, copy.of(path).open("wb") as new:
            writer = BlobWriter(Input(str(path), old, None), new)
            for stored in progress(blobs[path], len(blobs[path]), "writing weights"):
                offsets[path][stored] = writer.add(stored)
    for file in programs:
        moved = {s: at for path in file.blobs_by_path() for s, at in offsets.get(path, {}).items()}
        copy.of(file.path).write_bytes(file.serialise(moved))
    copy.keep_modes(written)
