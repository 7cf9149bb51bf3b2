"""`tdtools explain CHIP` and `explain chips`: what is known of the notch on each chip."""

from collections.abc import Iterator, Sequence
from typing import Any

from tdtools.notch import M3, Exposure, Profile, Standing
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, table

_NO_DIP = "no dip"


def chip_text(profile: Profile) -> Iterator[Line]:
    """Yield one chip's verdict, evidence, figures and limits."""
    yield [Styled(profile.title, "heading"), ": ", _verdict(profile)]
    yield from paragraph(f"{profile.evidence} {profile.caveat}".strip(), indent="  ")
    yield ""
    rows = [
        [label, text, _source(profile, key, text)]
        for key, (label, text) in _figures(profile).items()
    ]
    yield from table([headings("figure", "value", "source"), *rows], indent="  ")
    yield ""
    limits = (
        "Limits, assumed from reports on the M1 to M4: a linear layer leaves the engine with more"
        f" than {profile.most_in_channels:,} inputs, and Apple's private interface rejects one with"
        f" more than {profile.most_out_channels:,} outputs."
    )
    yield from paragraph(limits, indent="  ")


def chips_text(profiles: Sequence[Profile]) -> Iterator[Line]:
    """Yield a table with one row per chip."""
    names = "bandwidth", "per call", "period", "per lap", "recovery"
    rows = [headings("chip", "verdict", *names, "most inputs")]
    for profile in profiles:
        cells = [
            text if key in profile.measured or text == _NO_DIP else Styled(f"({text})", "dim")
            for key, (_, text) in _figures(profile).items()
        ]
        rows.append([profile.name, _verdict(profile), *cells, f"{profile.most_in_channels:,}"])
    yield from table(rows)
    yield ""
    legend = (
        f"A figure in brackets follows the {M3.title}'s. Recovery is per line and per lap. A"
        " linear layer with more than the most inputs is assumed to leave the engine. Any other"
        " chip is unknown. `explain CHIP` gives a chip's evidence, and `fit` makes a profile from"
        " your own timings."
    )
    yield from (Styled(line, "dim") for line in paragraph(legend))


def _verdict(profile: Profile) -> Span:
    style = {"affected": "error", "unknown": "warning"}.get(profile.verdict, "good")
    return Styled(profile.verdict, style)


def _figures(profile: Profile) -> dict[str, tuple[str, str]]:
    """Return the label and text of each figure, by its key in a profile."""
    lap, recovery = profile.lap_us, profile.recovery_us_per_line
    return {
        "bandwidth_gb_s": ("bandwidth off the notch", f"{profile.bandwidth_gb_s:.4g} GB/s"),
        "call_us": ("time per call", f"{profile.call_us:,.0f} µs"),
        "period_bytes": ("period, per lane", profile.laps_text(1)),
        "lap_us": ("time per lap on the notch", _NO_DIP if lap is None else f"{lap:,.0f} µs"),
        "recovery_us_per_line": (
            "recovery per line, per lap",
            _NO_DIP if recovery is None else f"{recovery:.3g} µs",
        ),
    }


def _source(profile: Profile, key: str, text: str) -> str:
    if text == _NO_DIP:
        return ""
    if key in profile.measured:
        return "its own"
    is_copied = text == _figures(M3)[key][1]
    return f"the {M3.title}'s" if is_copied else f"scaled from the {M3.title}'s"


def chip_json(profile: Profile) -> dict[str, Any]:
    """Return a profile. "own_figures" names those that do not follow the M3's."""
    return {
        "name": profile.name,
        "verdict": profile.verdict,
        "evidence": profile.evidence,
        "estimates_for": profile.estimates_for,
        "bandwidth_gb_s": profile.bandwidth_gb_s,
        "call_us": profile.call_us,
        "period_bytes": profile.period_bytes,
        "lap_us": profile.lap_us,
        "recovery_us_per_line": profile.recovery_us_per_line,
        "own_figures": profile.measured,
        "most_in_channels": profile.most_in_channels,
        "most_out_channels": profile.most_out_channels,
    }


def exposure_json(exposure: Exposure) -> dict[str, int]:
    return {name: round(figure) for name, figure in exposure._asdict().items()}


def standing_json(standing: Standing) -> dict[str, int]:
    return {
        "lane_bytes": standing.lane_bytes,
        "laps": standing.laps,
        "distance_lines": standing.distance_lines,
    }
