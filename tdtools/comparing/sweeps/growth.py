"""A lane's size at values of D that no file has."""

from fractions import Fraction
from math import ceil
from typing import NamedTuple

from tdtools import notch
from tdtools.comparing.sweeps.fits import Fit, Formula


class Steps(NamedTuple):
    """A core takes whole output channels, so the count is rounded up to a multiple of `cores`.

    `padding` is what that adds at the files' points, and the lane's formula includes.
    """

    channels: Formula
    cores: int
    padding: Fraction


class Growth(NamedTuple):
    formula: Formula
    steps: Steps | None = None

    def bytes_at(self, d: int) -> int:
        if self.steps is None:
            return ceil(self.formula.at(d))
        channels, cores, padding = self.steps
        added = -channels.at(d) % cores - padding
        return ceil(self.formula.at(d + added * channels.divisor / channels.slope))

    def standing_at(self, d: int) -> notch.Standing:
        return notch.standing(self.bytes_at(d))


def steps_of(lane: Fit, channels: Fit | None, cores: int) -> Steps | None:
    """Only if all files lie at one place on their steps: then a staircase looks like a line."""
    if channels is None or not channels.formula.slope:
        return None
    paddings = {-channels.formula.at(d) % cores for d in lane.points}
    return Steps(channels.formula, cores, paddings.pop()) if len(paddings) == 1 else None
