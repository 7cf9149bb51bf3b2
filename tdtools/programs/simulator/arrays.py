"""Reads .npy files, writes .npz files, and sums an array up."""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tdtools.errors import FormatError
from tdtools.files import Input, unreadable
from tdtools.programs.simulator.memory import Array
from tdtools.saving import OutputKind, writing


class Summary(NamedTuple):
    """An array's type and shape, its least and greatest number if it has any, and its NaNs."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    nans: int

    @classmethod
    def of(cls, name: str, array: Array) -> "Summary":
        wide = array.astype(np.float32)  # NumPy is slow to compare in fp16
        low, high = float(np.fmin.reduce(wide, None)), float(np.fmax.reduce(wide, None))
        found = cls(name, array.dtype.name, array.shape, low, high, int(np.isnan(wide).sum()))
        return found._replace(low=None, high=None) if np.isnan(low) else found


def load_array(path: Path) -> Array:
    """Return the array of an .npy file, which is mapped and not read. It loads no pickle."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise unreadable(str(path), error) from error
    except Exception as error:  # NumPy parses the header as Python, so it may raise anything
        cause = f"not an .npy file of numbers, as numpy.save writes one: {error}"
        raise FormatError(cause, path=str(path)) from error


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
