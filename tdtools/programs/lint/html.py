"""The HTML view of `tdtools lint`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tdtools import notch, wording
from tdtools.output.charts import Chart, ChartAxis, Point, around, chart
from tdtools.output.html import Excerpt, excerpt, render, task_ranges
from tdtools.output.terminal import plain_text
from tdtools.programs.lint.report import (
    chip_advice,
    location_text,
    not_run_text,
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


class _Bar(NamedTuple):
    """A bar of the chart of where the time goes."""

    label: str
    detail: str
    time_us: float
    lost_us: float


def lint_html(run: LintRun) -> str:
    """Return the page: a table of the files, all their findings, and then the charts."""
    ranked, profile = run.worst_first, run.settings.profile
    is_alone = len(ranked) == 1
    mood = max(run.counts, key=SEVERITIES.index, default="note" if run.not_run else "good")
    summary = {
        "subject": ranked[0].path if is_alone else wording.count(len(ranked), "file"),
        "verdict": totals_text(run),
        "mood": "trouble" if run.errors or not ranked else mood,
        "not_run": not_run_text(run),
        "total": run.exposure,
        "lost_share": share_text(run.exposure.lost_us, run.exposure.time_us),
        "chip": chip_advice(run),
        "rules": wording.listing(run.rules),
        "profile": profile,
        "notch_reach": wording.byte_size(profile.notch_lines * notch.LINE_BYTES),
    }
    with_charts = [each for each in ranked if each.layers and (is_alone or each.is_exposed)]

    def contents(budget: int) -> dict[str, Any]:
        # At first more is allowed than a page holds, so that only its size leaves a finding out.
        listed, unlisted = excerpt(ranked, 4 * budget)
        charted, uncharted = excerpt(with_charts, budget // 64)
        charts = [_charts(each, profile, budget // len(charted)) for each in charted]
        return summary | {
            "errors": excerpt(run.errors, budget // 16),
            "warnings": excerpt(run.warnings, budget // 16),
            "files": Excerpt([_findings(each, 4 * budget) for each in listed], unlisted),
            "charts": Excerpt(charts, uncharted),
        }

    return render(Path(__file__).with_name("lint.html"), contents)


def _findings(report: Report, limit: int) -> dict[str, Any]:
    reasons = (report.partly_checked or {}).items()
    unlisted = (finding for group in report.groups[limit:] for finding in group.findings)
    return {
        "report": report,
        "groups": list(map(_group, report.groups[:limit])),
        "unlisted": Counter(f"{finding.rule} {finding.severity}" for finding in unlisted),
        "reasons": excerpt(
            ((partly_checked_text(why, tasks), task_ranges(tasks)) for why, tasks in reasons), limit
        ),
    }


def _group(group: FindingGroup) -> tuple[FindingGroup, str, str]:
    return group, location_text(group), task_ranges(each.task for each in group.findings)


def _charts(report: Report, profile: notch.Profile, max_dots: int) -> dict[str, Any]:
    return {
        "report": report,
        "streaming": sum(len(group.indices) for group in report.layers),
        "lanes": _lane_chart(report, profile, max_dots),
        "close_up": _close_up(report, profile, max_dots),
        "layers": _layer_bars(report.layers),
        "procedures": [
            _Bar(name, wording.byte_size(each.streamed_bytes), each.time_us, each.lost_us)
            for name, each in report.costliest_procedures(_MAX_BARS - 1)
        ],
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


def _layer_bars(groups: Sequence[TaskGroup]) -> list[_Bar]:
    """Return a bar for each kind of task, with the long tail as one."""
    bars = []
    for each in groups:
        detail = f"{wording.tasks(each.indices)}, {_lanes_text(each)}"
        bars.append(_Bar(str(each.signature), detail, each.time_us, each.lost_us))
    if len(bars) > _MAX_BARS:
        tail = bars[_MAX_BARS - 1 :]
        sums = sum(each.time_us for each in tail), sum(each.lost_us for each in tail)
        bars[_MAX_BARS - 1 :] = [_Bar(wording.count(len(tail), "other kind"), "", *sums)]
    return bars
