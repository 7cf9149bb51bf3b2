"""The HTML view of `tdtools lint`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tdtools import notch, wording
from tdtools.output.charts import Chart, ChartAxis, Point, around, chart
from tdtools.output.html import Excerpt, Tile, excerpt, render
from tdtools.output.terminal import plain_text
from tdtools.programs.lint.report import (
    chip_advice,
    location_text,
    partly_checked_text,
    share_text,
    totals_text,
)
from tdtools.programs.lint.run import FindingGroup, LintRun, Report, TaskGroup
from tdtools.programs.show.values import standing_text, zone_of
from tdtools.severity import SEVERITIES

_MAX_BARS = 10
# Beyond this, bands at every MiB would fill the plot.
_MAX_BANDS = 32


class Bar(NamedTuple):
    """One bar of the time chart. `floor` and `lost` are in percent of the longest bar."""

    label: str
    detail: str
    figure: str
    floor: float
    lost: float


class _Share(NamedTuple):
    label: str
    detail: str
    time_us: float
    lost_us: float


def lint_html(run: LintRun) -> str:
    reports, ranked, profile = run.reports, run.worst_first, run.settings.profile
    verdict = {
        "subject": reports[0].path if len(reports) == 1 else wording.count(len(reports), "file"),
        "verdict": totals_text(run),
        "mood": "trouble" if run.errors or not reports else run.worst_severity or "good",
        "tiles": _tiles(run.exposure, profile),
        "chip": chip_advice(run),
        "rules": wording.listing(run.rules),
        "profile": profile,
        "notch_reach": wording.byte_size(profile.notch_lines * notch.LINE_BYTES),
    }

    def contents(budget: int) -> dict[str, Any]:
        detailed, undetailed = excerpt((each for each in ranked if each.task_count), budget // 128)
        listed, unlisted = excerpt(ranked, budget // 4)
        files = [_file(each, profile, budget // len(detailed)) for each in detailed]
        return verdict | {
            "errors": excerpt(run.errors, budget // 16),
            "warnings": excerpt(run.warnings, budget // 16),
            "overview": Excerpt(list(map(_overview, listed)), unlisted) if reports[1:] else None,
            "files": Excerpt(files, undetailed),
        }

    return render(Path(__file__).with_name("lint.html"), contents)


def _tiles(total: notch.Exposure, profile: notch.Profile) -> list[Tile]:
    if not total.streamed_bytes:
        return []
    weights, lost = (
        wording.byte_size(total.streamed_bytes),
        share_text(total.lost_us, total.time_us),
    )
    return [
        Tile(wording.count(total.tasks_on_notch, "task"), "on the notch"),
        Tile(wording.count(total.tasks_near_notch, "task"), "inside it, off centre"),
        Tile(
            wording.duration(total.time_us),
            f"to stream {weights} of weights, est. {profile.estimates_on}",
        ),
        Tile(wording.duration(total.lost_us), f"of that lost to the notch ({lost})"),
    ]


def _overview(report: Report) -> dict[str, Any]:
    counts = report.counts
    found = {each: wording.count(counts[each], each) for each in SEVERITIES[::-1] if counts[each]}
    lost = wording.duration(report.exposure.lost_us)
    return {"report": report, "found": found, "lost": lost if report.task_count else ""}


def _file(report: Report, profile: notch.Profile, budget: int) -> dict[str, Any]:
    shown, rest = excerpt(report.groups, budget // 8)
    unlisted = (finding for group in report.groups[len(shown) :] for finding in group.findings)
    reasons = (report.partly_checked or {}).items()
    procedures = [
        _Share(name, wording.byte_size(each.streamed_bytes), each.time_us, each.lost_us)
        for name, each in report.exposures.items()
    ]
    return {
        "report": report,
        "streaming": sum(len(group.indices) for group in report.layers),
        "lanes": _lane_chart(report, profile, budget) if report.layers else None,
        "close_up": _close_up(report, profile, budget),
        "layers": _bars(list(map(_layer_share, report.layers)), "other kind"),
        "procedures": _bars(procedures, "other procedure") if procedures[1:] else [],
        "groups": Excerpt(list(map(_group, shown)), rest),
        "partly_checked": excerpt([partly_checked_text(*each) for each in reasons], budget // 8),
        "unlisted": Counter(f"{finding.rule} {finding.severity}" for finding in unlisted),
    }


def _group(group: FindingGroup) -> dict[str, Any]:
    has_sum = len(group.findings) > 1 and group.lost_us > 0
    return {
        "first": group.findings[0],
        "place": location_text(group),
        "lost": wording.duration(group.lost_us) if has_sum else "",
    }


def _lane_chart(report: Report, profile: notch.Profile, budget: int) -> Chart:
    standings, period = [group.estimate.worst for group in report.layers], profile.period_bytes
    top = 1.08 * max(period, *(each.lane_bytes for each in standings))
    laps: Sequence[int] = range(1, int(top // period) + 1)
    if len(laps) > _MAX_BANDS:
        laps = sorted({each.laps for each in standings if each.in_notch})
    reach = profile.notch_lines * notch.LINE_BYTES
    unit = period // (4 if top < 1.5 * period else 1)
    return chart(
        "Lane size by task",
        _task_axis(report),
        ChartAxis("MiB per lane", 0, top, lambda size: f"{size / (1 << 20):g}", unit),
        [dot for group in report.layers for dot in _points(group, group.estimate.worst.lane_bytes)],
        budget,
        y_bands=[(lap * period - reach, lap * period + reach) for lap in laps],
    )


def _close_up(report: Report, profile: notch.Profile, budget: int) -> Chart | None:
    """Chart the tasks next to a notch, as the main chart's bands are too thin to separate them."""
    width = profile.notch_lines
    distances = [(group, group.estimate.worst.distance_lines) for group in report.layers]
    close = [(group, lines) for group, lines in distances if abs(lines) <= 2 * width]
    if not any(lines for _, lines in close):
        return None
    return chart(
        "Close up: the tasks next to a notch",
        _task_axis(report),
        ChartAxis("64-byte lines from its centre", -2.2 * width, 2.2 * width, unit=width),
        [dot for group, lines in close for dot in _points(group, lines)],
        budget,
        y_bands=[(-width, width)],
    )


def _task_axis(report: Report) -> ChartAxis:
    return around("task", (0, report.task_count - 1), "{:,}".format)


def _points(group: TaskGroup, y: int) -> list[Point]:
    text = f"{_lanes_text(group)}, notch: {plain_text(standing_text(group.estimate))}"
    style = zone_of(group.estimate)
    return [Point(index, y, style, f"task {index}: {text}") for index in group.indices]


def _lanes_text(group: TaskGroup) -> str:
    return f"{group.lane_count} × {group.estimate.worst.lane_bytes:#x} bytes"


def _layer_share(group: TaskGroup) -> _Share:
    signature, indices = group.signature, group.indices
    return _Share(
        str(signature),
        f"{wording.count(len(indices), 'task')} ({wording.ranges(indices)}), {_lanes_text(group)}",
        group.time_us,
        group.lost_us,
    )


def _bars(shares: Sequence[_Share], others: str) -> list[Bar]:
    """Return the bars, the longest first, with the long tail as one."""
    shares = sorted(shares, key=lambda share: -share.time_us)
    if len(shares) > _MAX_BARS:
        tail = shares[_MAX_BARS - 1 :]
        sums = sum(each.time_us for each in tail), sum(each.lost_us for each in tail)
        shares[_MAX_BARS - 1 :] = [_Share(wording.count(len(tail), others), "", *sums)]
    longest = max((share.time_us for share in shares), default=0) or 1
    return [
        Bar(
            label,
            detail,
            wording.duration(time) + (f", {wording.duration(lost)} lost" if lost else ""),
            round(100 * (time - lost) / longest, 2),
            round(100 * lost / longest, 2),
        )
        for label, detail, time, lost in shares
    ]
