"""Finds the .safetensors files of a checkpoint, and reads their headers."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tdtools import filetypes
from tdtools.documents import parse_json
from tdtools.errors import FormatError
from tdtools.files import Input, reading, unreadable
from tdtools.models.config import Config, read_object
from tdtools.notch.splits import MAX_CHANNELS
from tdtools.wording import first_few

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SHARD = re.compile(r"(?P<stem>.*)-\d{1,6}-of-(?P<count>\d{1,6})(?P<variant>.*)\.safetensors")
# This is the format's own limit.
MAX_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8
_MAX_RANK = 16


class TensorInfo(NamedTuple):
    """A tensor's type, as the header spells it, and its shape. `framework` is the one that saved
    it, such as "pt" or "mlx", if the header says."""

    dtype: str
    shape: tuple[int, ...]
    framework: str | None = None


Tensors = dict[str, TensorInfo]


class Folder(Protocol):
    """The files of a checkpoint, on disk or on the Hub."""

    names: Collection[str]

    def path(self, name: str = "") -> str:
        """Return what messages call a file, or the folder itself."""

    def read_json(self, name: str, what: str) -> Config:
        """Return the JSON object in a file, which should be `what`."""

    def read_headers(self, names: Sequence[str]) -> Iterable[Tensors]:
        """Return the tensors of each file."""


class LocalFolder:
    """A `Folder` on disk."""

    names: Collection[str]

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self.names = sorted(entry.name for entry in Path(path).iterdir())
        except OSError as error:
            raise unreadable(path, error) from error

    def path(self, name: str = "") -> str:
        return os.fspath(Path(self._path, name)) if name else self._path

    def read_json(self, name: str, what: str) -> Config:
        with reading(self.path(name)) as file:
            return read_object(file, what)

    def read_headers(self, names: Sequence[str]) -> Iterable[Tensors]:
        for name in names:
            with reading(self.path(name)) as file:
                tensors = _read_header(file)
            yield tensors


def is_part(name: str) -> bool:
    """Say whether a file's name is that of a checkpoint, a shard or an index."""
    # macOS leaves a `._` file beside each file that it copies to another file system.
    return name.lower().endswith((SUFFIX, INDEX_SUFFIX)) and not name.startswith("._")


def choose_files(folder: Folder) -> list[str]:
    """Return the one file, the index or the shards that make up the folder's checkpoint."""
    names = [name for name in folder.names if is_part(name)]
    for usual in ("model" + SUFFIX, "model" + INDEX_SUFFIX):
        if usual in names:
            return [usual]
    names = [name for name in names if name.endswith(INDEX_SUFFIX)] or names
    shards = [match for name in names if (match := SHARD.fullmatch(name))]
    if len({match.group("stem", "count", "variant") for match in shards}) == 1:
        if len(shards) < (count := int(shards[0]["count"])):
            cause = f"it has only {len(shards):,} of {count:,} shards; download the rest"
            raise FormatError(cause, path=folder.path())
        return [match.string for match in shards]
    if len(names) > 1:
        cause = f"it has several checkpoints; pass one of them: {first_few(names)}"
        raise FormatError(cause, path=folder.path())
    return names


def read_tensors(folder: Folder, names: Sequence[str]) -> Tensors:
    """Return the tensors of some files, or of the shards that an index lists."""
    if names[0].lower().endswith(INDEX_SUFFIX):
        names = _listed_shards(folder, names[0])
    return {name: each for tensors in folder.read_headers(names) for name, each in tensors.items()}


def parse_tensor(name: str, dtype: Any, shape: Any, metadata: Any) -> TensorInfo:
    """Return a header's entry, if it is well formed."""
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not isinstance(dtype, str) or not is_shape:
        raise FormatError(f"its header is damaged: {name[:200]} lacks a type or a shape")
    if len(shape) > _MAX_RANK or (len(shape) > 1 and max(shape) > MAX_CHANNELS):
        limits = f"{_MAX_RANK} dimensions of {MAX_CHANNELS:,}"
        raise FormatError(f"{name[:200]} has a shape past the limit, {limits}")
    return TensorInfo(
        dtype, tuple(shape), metadata.get("format") if type(metadata) is dict else None
    )


def _listed_shards(folder: Folder, index: str) -> list[str]:
    files = folder.read_json(index, "a checkpoint's index").get("weight_map")
    if not isinstance(files, dict) or {type(name) for name in files.values()} != {str}:
        cause = "not a checkpoint's index: it has no weight_map from tensors to files"
        raise FormatError(cause, path=folder.path(index))
    names = sorted(set(files.values()))
    if missing := [name for name in names if name not in folder.names]:
        cause = f"it lists shards that are not beside it; download {first_few(missing)}"
        raise FormatError(cause, path=folder.path(index))
    return names


def _read_header(file: Input) -> Tensors:
    """Return a file's tensors. The weights after the header need not be there."""
    if file.read(_LENGTH_BYTES, 1) != b"{":
        cause = "not a .safetensors file, or a damaged one: it does not begin with a header"
        raise FormatError(filetypes.not_a_model_by_content(file) or cause)
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    text = file.read(_LENGTH_BYTES, length)
    if len(text) < length:
        cause = f"it is cut off after {len(text):,} of its header's {length:,} bytes"
        raise FormatError(f"{cause}; download it again")
    try:
        header = parse_json(text)
    except FormatError as error:
        raise FormatError("its header is damaged; download it again") from error
    metadata = header.pop("__metadata__", None)
    entries = ((name, entry if isinstance(entry, dict) else {}) for name, entry in header.items())
    return {
        name: parse_tensor(name, e.get("dtype"), e.get("shape"), metadata) for name, e in entries
    }
