"""`tdtools fit` as text and as JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tdtools.render import fit_words
from tdtools.render.terminal import Line, Span, Styled, paragraph, table
from tdtools.timing.results import Fit
from tdtools.timing.shapes import OUT_CHANNELS


def fit_text(fit: Fit, profile: Path | None = None) -> Iterator[Line]:
    yield [f"{fit.path}: ", Styled(fit.verdict, fit_words.STYLES[fit.verdict])]
    yield from paragraph(fit.evidence)
    yield ""
    figures: list[list[Span]] = [
        [name, value, Styled(remark, "dim")] for name, value, remark in fit_words.figures(fit)
    ]
    yield from table(figures, indent="  ")
    yield ""
    yield fit_words.rows_text(fit)
    yield from table(fit_words.left_out(fit), indent="  ")
    if fit.suggestions:
        sentence, command = fit_words.advice(fit)
        yield from ["", *paragraph(sentence), f"  {command}"]
    if profile:
        yield ""
        yield from paragraph(f"Wrote {profile}; pass it to --chip. {fit.assumption}")


def fit_json(fit: Fit, profile: Path | None = None) -> dict[str, Any]:
    return {
        "path": fit.path,
        "verdict": fit.verdict,
        "evidence": fit.evidence,
        "period_bytes": fit.period_bytes,
        "possible_periods": list(fit.periods),
        "bandwidth_gb_s": fit.bandwidth_gb_s,
        "notch_bandwidth_gb_s": fit.notch_bandwidth_gb_s,
        "call_us": fit.call_us,
        "lap_us": fit.lap_us,
        "recovery_us_per_line": fit.recovery_us_per_line,
        "standard_errors": {
            "bandwidth_gb_s": fit.errors.get("bandwidth_gb_s"),
            "call_us": fit.errors.get("call_us"),
            "lap_us": fit.lap_us and fit.errors["lap_us"],
            "recovery_us_per_line": fit.errors.get("recovery_us_per_line"),
        },
        "step": fit.step and {"added_us": fit.step.added_us, "after_us": fit.step.after_us},
        "median_error": fit.median_error,
        "points": fit.points,
        "left_out": ({"line": row.line, "reason": row.reason} for row in fit.left_out),
        "time_next": (
            {"in_channels": size, "out_channels": OUT_CHANNELS} for size in fit.next_in_channels
        ),
        "profile": profile and str(profile),
    }
