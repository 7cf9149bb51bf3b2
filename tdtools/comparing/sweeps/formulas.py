"""Finds the straight line that a value follows, exactly or not at all."""

from collections import Counter
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from math import gcd
from typing import NamedTuple

# A line goes through any two points.
FEWEST_POINTS = 3
# With more exceptions than this, a formula hides a curve or a staircase.
_MOST_EXCEPTIONS = Fraction(1, 4)

# One number per file, or None where it is not known.
Values = tuple[int | None, ...]


class Formula(NamedTuple):
    """A value is (slope × D + intercept) / divisor, in lowest terms with a positive divisor."""

    slope: int
    intercept: int
    divisor: int

    def at(self, d: int | Fraction) -> Fraction:
        return Fraction(self.slope * d + self.intercept, self.divisor)

    def gives(self, d: int, value: int) -> bool:
        return self.slope * d + self.intercept == value * self.divisor


class Fit(NamedTuple):
    """`formula` is exact at `points` and wrong at `exceptions`. Both are distinct Ds, in order."""

    formula: Formula
    points: tuple[int, ...]
    exceptions: tuple[int, ...]


@lru_cache(1 << 12)
def fit(ds: tuple[int, ...], values: Values) -> Fit | None:
    """Return the line through the known values, if any. Files that share a D must all agree."""
    known = sorted({(d, value) for d, value in zip(ds, values, strict=True) if value is not None})
    distinct = dict(known)
    # A line with so few exceptions joins more neighbours than any other does, but for a tie
    # among the three pairs of four points.
    candidates = Counter(_through(*a, *b) for a, b in pairwise(distinct.items()))
    for formula, _ in candidates.most_common(3):
        wrong = {d for d, value in known if not formula.gives(d, value)}
        points = tuple(d for d in distinct if d not in wrong)
        if len(points) >= FEWEST_POINTS and len(wrong) <= _MOST_EXCEPTIONS * len(distinct):
            return Fit(formula, points, tuple(sorted(wrong)))
    return None


def _through(d0: int, value0: int, d1: int, value1: int) -> Formula:
    terms = value1 - value0, value0 * d1 - value1 * d0, d1 - d0
    common = gcd(*terms)
    return Formula(*(term // common for term in terms))
