"""Finds the bytes that an operand names in its file, or the reason that there are none."""

from typing import Literal

from tdtools.errors import RunError
from tdtools.files import Input
from tdtools.programs.containers.contents import Buffer

Reason = Literal["run time", "stripped", "cut off", "out of bounds", "unknown slot", "unknown size"]
REASONS: dict[Reason, str] = {
    "run time": "the weights are an input or are computed at run time",
    "stripped": "the file holds no weights",
    "cut off": "the file ends before the weights do",
    "out of bounds": "they reach past the end of their section",
    "unknown slot": "the file does not say where the weights lie",
    "unknown size": "the size of the weights cannot be worked out",
}


def locate(buffer: Buffer | None, offset: int, size: int, file_size: int) -> int | Reason:
    """Return where in the file the bytes lie that begin `offset` past a slot's address."""
    if buffer is None:
        return "unknown slot"
    section, start = buffer.section, buffer.offset + offset
    if buffer.place in ("input", "output", "scratch"):
        return "run time"
    if not section.offset:
        return "stripped"
    if start + size > section.size:
        return "out of bounds"
    return "cut off" if section.offset + start + size > file_size else section.offset + start


def read_constants(file: Input, buffer: Buffer | None, offset: int, size: int) -> bytes:
    """Return those bytes, or raise RunError with the reason that the file lacks them."""
    start = locate(buffer, offset, size, file.size())
    if isinstance(start, str):
        span = f"{offset:#x} to {offset + size:#x}"
        raise RunError(f"the constants from {span} are not in the file, as {REASONS[start]}")
    return file.read(start, size)
