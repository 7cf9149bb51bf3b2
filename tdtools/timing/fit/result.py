"""What a fit found. Nothing here needs NumPy, so views can import it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from tdtools import wording
from tdtools.notch import CORES, M3, Profile
from tdtools.notch.profiles import make_profile
from tdtools.timing.table import LeftOut

FitVerdict = Literal["affected", "no dip", "unknown"]
Role = Literal["clear", "on", "left out"]


class Measurement(NamedTuple):
    """The median time of one shape in one series, and its position relative to the notch."""

    series: str
    in_channels: int
    out_channels: int
    is_split: bool
    lane_bytes: int
    time_us: float
    role: Role


class Step(NamedTuple):
    """A cost that is added once a task takes longer than `after_us`, or else partway through."""

    added_us: float
    after_us: float | None


@dataclass(frozen=True)
class Fit:
    """A chip's verdict and figures. A figure is None if the sizes do not determine it.

    `periods` are those that fit equally well, and `points` counts the rows that were used. `curve`
    holds pairs of a lane's bytes and the fitted time. `errors` has the standard error of each known
    figure, as a fraction of it. `suggestions` maps each thing that is still to learn to the input
    channels that would determine it, with OUT_CHANNELS outputs.
    """

    path: str
    chip: str
    verdict: FitVerdict
    evidence: str
    points: int
    left_out: Sequence[LeftOut]
    measurements: Sequence[Measurement]
    suggestions: Mapping[str, set[int]] = field(default_factory=dict)
    periods: Sequence[int] = ()
    bandwidth_gb_s: float | None = None
    notch_bandwidth_gb_s: float | None = None
    call_us: float | None = None
    recovery_us_per_line: float | None = None
    step: Step | None = None
    median_error: float | None = None
    curve: Sequence[tuple[int, float]] = ()
    errors: Mapping[str, float] = field(default_factory=dict)

    @property
    def period_bytes(self) -> int | None:
        return self.periods[0] if len(self.periods) == 1 else None

    @property
    def lap_us(self) -> float | None:
        return self.period_bytes and self._lap_us(self.period_bytes)

    @property
    def next_in_channels(self) -> list[int]:
        return sorted({size for sizes in self.suggestions.values() for size in sizes})

    @property
    def assumption(self) -> str:
        """A sentence that says which period a profile assumes, or "" if it assumes none."""
        if len(self.periods) < 2:
            return ""
        period = lane_text(likeliest_period(self.periods))
        return f"The profile assumes a period of {period}, which the sizes allow but do not prove."

    def profile(self) -> Profile | None:
        """Return the chip's profile, or None if its verdict is unknown."""
        if self.verdict == "unknown":
            return None
        figures = {"bandwidth_gb_s": self.bandwidth_gb_s, "call_us": self.call_us}
        table = "a table" if self.path == "-" else Path(self.path).name
        note = f"Its figures were fitted to the single layers of {table}"
        if self.verdict == "no dip":
            note = f"{note}." if any(figures.values()) else ""
            return make_profile(self.chip, "reported unaffected", self.evidence, note, **figures)
        period = likeliest_period(self.periods)
        is_default = self.period_bytes is None and period == M3.period_bytes
        figures |= {
            "period_bytes": None if is_default else period,
            "lap_us": self._lap_us(period),
            "recovery_us_per_line": self.recovery_us_per_line,
        }
        note = f"{note}, and a whole model can lose more." if any(figures.values()) else ""
        note = f"{note} {self.assumption}".strip()
        return make_profile(self.chip, "affected", self.evidence, note, **figures)

    def _lap_us(self, period: int) -> float | None:
        speed = self.notch_bandwidth_gb_s
        return speed and round(CORES * period / speed / 1000, 1)


def likeliest_period(periods: Sequence[int]) -> int:
    """Return the M3's period if it is among these, or else the longest."""
    return M3.period_bytes if M3.period_bytes in periods else max(periods)


def gb_per_second(lane_bytes: float, time_us: float) -> float:
    return CORES * lane_bytes / time_us / 1000


def lane_text(*lanes: float) -> str:
    """Return sizes such as "2 and 8 MiB", with no more than six of them."""
    names = [f"{lane / (1 << 20):.4g}" for lane in lanes]
    if len(names) > 6:
        return f"{', '.join(names[:3])}, ..., {names[-1]} MiB"
    return f"{wording.listing(names)} MiB"
