"""What the caller of `plan` or `split` asks for.

Messages name an option as its keyword in backquotes, and the commands show its flag instead.
"""

import os
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, get_args

from tdtools import notch
from tdtools.errors import UsageError, did_you_mean
from tdtools.linting.rules import FAIL_LEVELS
from tdtools.notch.splits import MOST_CHANNELS, Axis

Chip = str | os.PathLike[str] | notch.Profile | None
Globs = str | Iterable[str] | None


class Options(NamedTuple):
    profile: notch.Profile
    axis: Axis
    rows: int | None
    only: tuple[str, ...]
    ignore: tuple[str, ...]
    fail_on: str
    copy_shared: bool = False

    def chooses(self, names: Collection[str]) -> bool:
        """Say whether to consider the layer that has these names."""
        return (not self.only or _matches(names, self.only)) and not _matches(names, self.ignore)

    def check_globs(self, names: Collection[str]) -> list[str]:
        """Return a note on each `ignore` that matches no name. Such an `only` is an error."""
        for glob in self.only:
            if not _matches(names, [glob]):
                parts = [name for name in names if glob in name]
                hint = f"; did you mean '*{glob}*'?" if parts else did_you_mean(glob, sorted(names))
                raise UsageError(f"`only` names no layer with {glob!r}{hint}")
        unmatched = (glob for glob in self.ignore if not _matches(names, [glob]))
        return [f"`ignore` names no layer with {glob!r}." for glob in unmatched]


def make_options(
    chip: Chip, axis: Axis, rows: int | None, only: Globs, ignore: Globs, fail_on: str
) -> Options:
    check_choice("axis", axis, get_args(Axis))
    check_choice("fail_on", fail_on, FAIL_LEVELS)
    check_counts(rows=rows)
    return Options(notch.profile_for(chip), axis, rows, _globs(only), _globs(ignore), fail_on)


def check_choice(keyword: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UsageError(f"`{keyword}` must be one of {', '.join(map(str, choices))}")


def check_counts(**counts: int | None) -> None:
    for keyword, count in counts.items():
        if count is not None and not (isinstance(count, int) and 1 <= count <= MOST_CHANNELS):
            raise UsageError(f"`{keyword}` must be from 1 to {MOST_CHANNELS}, not {count!r}")


def _globs(given: Globs) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _matches(names: Collection[str], globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
