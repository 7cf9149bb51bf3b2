"""`tdtools fit` as a page: the measured bandwidth against size, with the fitted curve."""

from pathlib import Path
from typing import Any

from tdtools import wording
from tdtools.notch import CORES
from tdtools.output.charts import Chart, ChartAxis, Point, chart
from tdtools.output.html import excerpt, render
from tdtools.timing.fit.report import STYLES, advice, figures, left_out, rows_text, written_text
from tdtools.timing.fit.result import Fit, Measurement, gb_per_second, lane_text, likeliest_period

_HEADLINES = {
    "affected": "Affected: these timings show the notch",
    "no dip": "No dip: these timings show no notch",
    "unknown": "Unknown: these timings cannot tell",
}
# The shared charts have three styles of dot. Here the ring marks what was left out.
_DOTS = {"clear": "clear", "on": "on", "left out": "near"}
_LEGEND = {"clear": "off the notch", "on": "in the notch", "near": "left out"}


def fit_html(fit: Fit, profile: Path | None = None) -> str:
    def contents(budget: int) -> dict[str, Any]:
        return {
            "subject": fit.path,
            "mood": STYLES[fit.verdict],
            "verdict": _HEADLINES[fit.verdict],
            "errors": excerpt((), 1),
            "warnings": excerpt((), 1),
            "evidence": fit.evidence,
            "figures": figures(fit),
            "chart": fit.measurements and _bandwidth_chart(fit, budget),
            "legend": _LEGEND if fit.periods else _LEGEND | {"clear": "used"},
            "drawn_period": len(fit.periods) > 1 and lane_text(likeliest_period(fit.periods)),
            "rows": rows_text(fit),
            "omissions": excerpt(left_out(fit), budget // 8),
            "advice": fit.suggestions and advice(fit),
            "written": profile and written_text(fit, profile),
        }

    return render(Path(__file__).with_name("fit.html"), contents)


def _bandwidth_chart(fit: Fit, max_dots: int) -> Chart:
    points = [_point(each) for each in fit.measurements]
    curve = [(lane, gb_per_second(lane, time)) for lane, time in fit.curve]
    largest = max(point.x for point in points)
    unit = 1 << (20 if largest > 3 << 20 else 18)
    x = ChartAxis(
        "MiB of weights per lane", 0, 1.03 * largest, lambda n: f"{n / (1 << 20):g}", unit
    )
    fastest = max([point.y for point in points] + [speed for _, speed in curve])
    y = ChartAxis("GB/s, with the cost of the call", 0, 1.08 * fastest)
    return chart("Measured bandwidth", x, y, points, max_dots, curve=curve)


def _point(each: Measurement) -> Point:
    speed = gb_per_second(each.lane_bytes, each.time_us)
    parts = [
        each.series,
        wording.channels(each.in_channels, each.out_channels),
        "split" if each.is_split else "",
        f"{CORES * each.lane_bytes / 1e6:.1f} MB in {wording.duration(each.time_us)}",
        f"{speed:.1f} GB/s",
    ]
    return Point(each.lane_bytes, speed, _DOTS[each.role], ", ".join(filter(None, parts)))
