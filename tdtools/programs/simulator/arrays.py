"""Reads and writes NumPy's files, and sums an array up."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tdtools.errors import FormatError
from tdtools.files import Input, Source, name_of, reading
from tdtools.programs.simulator.memory import MAX_MEMORY_BYTES, Array
from tdtools.saving import OutputKind, writing

_NPY_MAGIC = b"\x93NUMPY"
_NOT_NPY = "not an .npy file of numbers, as numpy.save writes one"


class ArraySummary(NamedTuple):
    """An array's type and shape, its least and greatest number if it has any, and its NaNs."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    nans: int

    @classmethod
    def of(cls, name: str, array: Array) -> "ArraySummary":
        wide = array.astype(np.float32)  # NumPy is slow to compare in fp16
        low, high = float(np.fmin.reduce(wide, None)), float(np.fmax.reduce(wide, None))
        found = cls(name, array.dtype.name, array.shape, low, high, int(np.isnan(wide).sum()))
        return found._replace(low=None, high=None) if np.isnan(low) else found


def load_arrays(source: Source, *, takes_bytes: bool = False) -> Array | dict[str, Array]:
    """Return the array of an .npy file, or those of an .npz. It loads no pickle.

    If it `takes_bytes`, any other file gives its bytes, as uint8.
    """
    with reading(source) as file:
        if not (file.read(0, len(_NPY_MAGIC)) == _NPY_MAGIC or _is_npz(file)):
            if takes_bytes:
                return np.frombuffer(file.whole(MAX_MEMORY_BYTES), np.uint8)
            raise FormatError(f"{_NOT_NPY}; `run --buffers` takes a slot's raw bytes")
        data = io.BytesIO(file.whole(MAX_MEMORY_BYTES))
        try:
            loaded = np.load(data, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # NumPy parses the header as Python, so it may raise anything
            raise FormatError(f"{_NOT_NPY}: {error}") from error


def load_array(source: Source, *, takes_bytes: bool = False) -> Array:
    """Return the one array of a file, as `load_arrays` reads it."""
    if isinstance(loaded := load_arrays(source, takes_bytes=takes_bytes), dict):
        raise FormatError(
            "this is an .npz; save the one array with numpy.save", path=name_of(source)
        )
    return loaded


def _is_npz(file: Input) -> bool:
    """Say whether a file is a zip archive that is empty, or whose first member is an array."""
    return bool(re.match(rb"(?s)PK\x05\x06|PK\x03\x04.{26}[^\0]*?\.npy", file.read(0, 1024)))


@contextmanager
def saving(path: Path | None, inputs: Sequence[Input]) -> Iterator[Callable[[str, Array], None]]:
    """Yield a function that adds an array to an .npz, so that they need not all be in memory."""
    if path is None:
        yield lambda name, array: None
        return
    kind = OutputKind("an .npz", ".npz", _is_npz)
    with writing(path, kind, inputs) as draft, zipfile.ZipFile(draft, "w") as archive:

        def add(name: str, array: Array) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.ascontiguousarray(array), allow_pickle=False)

        yield add
