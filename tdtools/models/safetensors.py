"""Reads the header of a .safetensors file."""

import re
from typing import Any, NamedTuple

from tdtools import filetypes
from tdtools.documents import parse_json
from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.notch.splits import MAX_CHANNELS

SUFFIX = ".safetensors"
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

    @property
    def element_bits(self) -> int:
        """The width of an element, or 0 if its type does not say."""
        width = re.search(r"\d\d?", self.dtype)
        return int(width[0]) if width else 0


Tensors = dict[str, TensorInfo]


def _tensor(name: str, entry: Any, framework: str | None) -> TensorInfo:
    """Return a header's entry, if it is well formed."""
    fields: Any = entry if isinstance(entry, dict) else {}
    dtype, shape = fields.get("dtype"), fields.get("shape")
    is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not isinstance(dtype, str) or not is_shape:
        raise FormatError(f"its header is damaged: {name[:200]} lacks a type or a shape")
    if len(shape) > _MAX_RANK or (len(shape) > 1 and max(shape) > MAX_CHANNELS):
        limits = f"{_MAX_RANK} dimensions of {MAX_CHANNELS:,}"
        raise FormatError(f"{name[:200]} has a shape past the limit, {limits}")
    return TensorInfo(dtype, tuple(shape), framework)


def read_header(file: Input) -> Tensors:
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
    framework = metadata.get("format") if isinstance(metadata, dict) else None
    return {name: _tensor(name, entry, framework) for name, entry in header.items()}
