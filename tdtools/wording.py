"""Numbers, names and lists as people read them."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):,.1f}".removesuffix(".0") + f" {unit}"
    return count(size, "byte")


def duration(microseconds: float) -> str:
    if microseconds >= 1e7:
        return f"{microseconds / 1e6:,.1f} s"
    if microseconds >= 1e4:
        return f"{microseconds / 1e3:,.1f} ms"
    return "under 1 µs" if 0 < microseconds < 1 else f"{microseconds:,.0f} µs"


def listing(items: Sequence[str], conjunction: str = "and") -> str:
    """Return the items as prose, such as "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def ranges(numbers: Iterable[int], at_most: int = 4) -> str:
    """Return the first few runs of these numbers, such as "0-3, 7, 9, ..."."""
    runs: list[str] = []
    for _, group in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        if len(runs) == at_most:
            return ", ".join([*runs, "..."])
        first, *rest = (number for _, number in group)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(runs)


def tasks(indices: Sequence[int]) -> str:
    """Return a name for these tasks, such as "task 3" or "48 tasks (3, 7, ...)"."""
    if len(indices) == 1:
        return f"task {indices[0]}"
    return f"{len(indices):,} tasks ({ranges(indices)})"


def pieces(sizes: Sequence[int]) -> str:
    """Return a sum such as "2816 + 2816 + 2560", or "12 × 512 + 256" if it has many terms."""
    if len(sizes) <= 4:
        return " + ".join(map(str, sizes))
    runs = [(len(list(run)), size) for size, run in groupby(sizes)]
    return " + ".join(f"{times} × {size}" if times > 1 else str(size) for times, size in runs)


def channels(inputs: int | None, outputs: int | None) -> str:
    """Return a layer's shape, such as "2048 → 8192 channels"."""
    return (
        " → ".join("?" if size is None else str(size) for size in (inputs, outputs)) + " channels"
    )


def short_listing(items: Sequence[str], limit: int) -> str:
    """Return a listing of at most `limit` parts, such as "a, b and 7 more"."""
    rest = len(items) - limit + 1
    return listing(items if rest < 2 else [*items[: limit - 1], f"{rest:,} more"])


def layers(names: Iterable[str]) -> str:
    """Return the end of a title, such as ", layer probs", or "" if there are no names."""
    distinct = list(dict.fromkeys(names))
    return f", layer{'s' if distinct[1:] else ''} {short_listing(distinct, 3)}" if distinct else ""


DIGITS = re.compile(r"(\d+)")


def in_natural_order(name: str) -> str:
    """Return a key that sorts chunk2 before chunk10."""
    return DIGITS.sub(lambda digits: digits[0].zfill(12), name)


def shared_pattern(names: Sequence[str], number: re.Pattern[str] = DIGITS) -> str:
    """Return what some names share, with * for each `number` in which they differ."""
    columns = zip(*map(number.split, names), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def first_few(names: Sequence[str]) -> str:
    """Return the first few names as a list in words."""
    return short_listing(names, 4)


def number_text(number: int) -> str:
    """Return a number in hex, unless it has one digit."""
    return str(number) if number < 10 else hex(number)


def bit_range(lsb: int, width: int) -> str:
    """Return a field's bits as "7" or "8-13"."""
    return ranges(range(lsb, lsb + width))
