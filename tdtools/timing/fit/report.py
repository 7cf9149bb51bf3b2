"""A fit as text and as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, Span, Styled, paragraph, table
from tdtools.timing.fit.result import Fit, lane_text
from tdtools.timing.shapes import OUT_CHANNELS

_UNKNOWN = "unknown"
STYLES = {"affected": "error", "no dip": "good", "unknown": "warning"}


def figures(fit: Fit) -> list[tuple[str, str, str]]:
    """Return each figure that applies, as its name, its value and a remark."""

    def text(figure: float | None, form: str, name: str) -> str:
        if figure is None:
            return _UNKNOWN
        return f"{form.format(figure)} ± {max(fit.errors[name], 0.01):.0%}"

    bandwidth = text(fit.bandwidth_gb_s, "{:,.1f} GB/s", "bandwidth_gb_s")
    rows = [
        ("bandwidth", bandwidth, "off the notch" if fit.periods else ""),
        ("cost of a call", text(fit.call_us, "{:,.0f} µs", "call_us"), ""),
    ]
    if fit.periods:
        choices = lane_text(*fit.periods).replace(" and ", " or ")
        period = (choices, "per lane") if fit.period_bytes else (_UNKNOWN, f"{choices} per lane")
        speed = fit.notch_bandwidth_gb_s
        lap = text(fit.lap_us, "{:,.0f} µs", "lap_us")
        recovery = text(fit.recovery_us_per_line, "{:.2f} µs", "recovery_us_per_line")
        rows += [
            ("period", *period),
            ("time per lap", lap, f"{speed:.1f} GB/s on the notch" if speed else ""),
            ("recovery per line", recovery, ""),
        ]
    if fit.step:
        after = fit.step.after_us
        where = f"to tasks from about {after:,.0f} µs" if after else "partway through the run"
        rows.append(("step", f"{fit.step.added_us:,.0f} µs", f"added {where}; not a dip"))
    if fit.median_error is not None:
        rows.append(("median error", f"{fit.median_error:.1%}", ""))
    return rows


def rows_text(fit: Fit) -> str:
    total = wording.count(fit.points + len(fit.left_out), "row")
    return f"Used {fit.points:,} of {total}{', and left out:' if fit.left_out else '.'}"


def left_out(fit: Fit) -> list[tuple[str, str]]:
    """Return the lines that were left out, such as "lines 2-6, 9", for each reason."""
    lines = defaultdict(list)
    for row in fit.left_out:
        lines[row.reason].append(row.line)
    return [
        (f"{'lines' if len(numbers) > 1 else 'line'} {wording.ranges(numbers, 8)}", reason)
        for reason, numbers in lines.items()
    ]


def advice(fit: Fit) -> tuple[str, str]:
    """Return a sentence on what to time next, and the command that times it."""
    purposes = wording.listing(list(fit.suggestions))
    return (
        f"To learn {purposes}, time these input channels with {OUT_CHANNELS} outputs:",
        f"tdtools bench --sweep {','.join(map(str, fit.next_in_channels))}",
    )


def written_text(fit: Fit, profile: Path) -> str:
    return f"Wrote {profile}; pass it to --chip. {fit.assumption}"


def fit_text(fit: Fit, profile: Path | None = None) -> Iterator[Line]:
    yield [f"{fit.path}: ", Styled(fit.verdict, STYLES[fit.verdict])]
    yield from paragraph(fit.evidence)
    yield ""
    rows: list[list[Span]] = [
        [name, value, Styled(remark, "dim")] for name, value, remark in figures(fit)
    ]
    yield from table(rows, indent="  ")
    yield ""
    yield rows_text(fit)
    yield from table(left_out(fit), indent="  ")
    if fit.suggestions:
        sentence, command = advice(fit)
        yield from ["", *paragraph(sentence), f"  {command}"]
    if profile:
        yield ""
        yield from paragraph(written_text(fit, profile))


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
        "step": fit.step and fit.step._asdict(),
        "median_error": fit.median_error,
        "points": fit.points,
        "left_out": (row._asdict() for row in fit.left_out),
        "time_next": (
            {"in_channels": size, "out_channels": OUT_CHANNELS} for size in fit.next_in_channels
        ),
        "profile": profile and str(profile),
    }
