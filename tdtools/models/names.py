"""Sorts, groups and lists the numbered names of layers and files."""

import re
from collections.abc import Sequence

from tdtools import wording

DIGITS = re.compile(r"(\d+)")


def in_natural_order(name: str) -> str:
    """Return a key that sorts chunk2 before chunk10."""
    return DIGITS.sub(lambda digits: digits[0].zfill(12), name)


def shared_pattern(names: Sequence[str], number: re.Pattern[str] = DIGITS) -> str:
    """Return what some names share, with * for each `number` in which they differ."""
    columns = zip(*map(number.split, names), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def some(names: Sequence[str]) -> str:
    """Return the first few names as a list in words."""
    return wording.short_listing(names, 4)
