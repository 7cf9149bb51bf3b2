"""`tdtools lint` as a page."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tdtools import notch, wording
from tdtools.linting.batch import LayerKind, Report
from tdtools.linting.groups import group_findings, lost_us
from tdtools.linting.rules import SEVERITIES, Finding
from tdtools.linting.settings import Settings
from tdtools.render.html.charts import Axis, Chart, Point, around, chart
from tdtools.render.html.page import Excerpt, Tile, excerpt, render
from tdtools.render.lint import chip_text, is_exposed, place_text, share_text, totals_text
from tdtools.render.terminal import text_of
from tdtools.render.values import standing_text, zone_of

_MOST_BARS = 10
# Beyond this, bands at every MiB would fill the plot.
_MOST_BANDS = 32


class Bar(NamedTuple):
    """`floor` and `lost` are in percent of the longest bar."""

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


def lint_html(reports: Sequence[Report], settings: Settings, warnings: Sequence[str]) -> str:
    ranked = sorted(reports, key=_gravity, reverse=True)
    errors = [f"{report.path}: {error}" for report in reports for error in report.errors]
    warnings = [*warnings, *(f"{r.path}: {warning}" for r in reports for warning in r.warnings)]
    worst = max((_worst(report) for report in reports), default=0)
    verdict = {
        "subject": reports[0].path if len(reports) == 1 else wording.count(len(reports), "file"),
        "verdict": totals_text(reports),
        "mood": "trouble" if errors or not reports else ("good", *SEVERITIES)[worst],
        "tiles": _tiles(reports),
        "chip": chip_text(settings.chip) if settings.chip or any(map(is_exposed, reports)) else "",
        "rules": wording.listing([rule.name for rule in settings.rules()]),
    }

    def contents(budget: int) -> dict[str, Any]:
        detailed, undetailed = excerpt(
            (report for report in ranked if report.task_count), budget // 128
        )
        listed, unlisted = excerpt(ranked, budget // 4)
        return verdict | {
            "errors": excerpt(errors, budget // 16),
            "warnings": excerpt(warnings, budget // 16),
            "overview": Excerpt(list(map(_overview, listed)), unlisted) if reports[1:] else None,
            "files": Excerpt(
                [_file(each, budget // len(detailed)) for each in detailed], undetailed
            ),
        }

    return render("lint.html", contents)


def _worst(report: Report) -> int:
    severities = {finding.severity for finding in report.findings}
    return max((1 + SEVERITIES.index(severity) for severity in severities), default=0)


def _gravity(report: Report) -> tuple[bool, int, float]:
    return bool(report.errors), _worst(report), lost_us(report.findings)


def _tiles(reports: Sequence[Report]) -> list[Tile]:
    total = notch.total(each for report in reports for each in report.exposures.values())
    if not total.streamed_bytes:
        return []
    lost = share_text(total.lost_us, total.time_us)
    return [
        Tile(wording.count(total.tasks_on_notch, "task"), "on the notch"),
        Tile(wording.count(total.tasks_near_notch, "task"), "inside it, off centre"),
        Tile(
            wording.duration(total.time_us),
            f"to stream {wording.byte_size(total.streamed_bytes)} of weights, est. on an M3",
        ),
        Tile(wording.duration(total.lost_us), f"of that lost to the notch ({lost})"),
    ]


def _overview(report: Report) -> dict[str, Any]:
    counts = Counter(finding.severity for finding in report.findings)
    found = {each: wording.count(counts[each], each) for each in SEVERITIES[::-1] if counts[each]}
    lost = wording.duration(notch.total(report.exposures.values()).lost_us)
    return {"report": report, "found": found, "lost": lost if report.task_count else ""}


def _file(report: Report, budget: int) -> dict[str, Any]:
    groups = group_findings(report.findings)
    shown, rest = excerpt(groups, budget // 8)
    kinds = [_layer_share(kind, indices) for kind, indices in report.layers.items()]
    procedures = [
        _Share(name, wording.byte_size(each.streamed_bytes), each.time_us, each.lost_us)
        for name, each in report.exposures.items()
    ]
    return {
        "report": report,
        "streaming": sum(map(len, report.layers.values())),
        "lanes": _lane_chart(report, budget) if report.layers else None,
        "close_up": _close_up(report, budget),
        "layers": _bars(kinds, "other kind"),
        "procedures": _bars(procedures, "other procedure") if procedures[1:] else [],
        "groups": Excerpt(list(map(_group, shown)), rest),
        "unlisted": Counter(f"{f.rule} {f.severity}" for g in groups[len(shown) :] for f in g),
    }


def _group(findings: Sequence[Finding]) -> dict[str, Any]:
    lost = lost_us(findings) if findings[1:] else 0
    return {
        "first": findings[0],
        "place": place_text(findings),
        "lost": wording.duration(lost) if lost > 0 else "",
    }


def _lane_chart(report: Report, budget: int) -> Chart:
    standings = [kind.estimate.worst for kind in report.layers]
    top = 1.08 * max(notch.LAP_BYTES, *(each.lane_bytes for each in standings))
    laps: Sequence[int] = range(1, int(top // notch.LAP_BYTES) + 1)
    if len(laps) > _MOST_BANDS:
        laps = sorted({each.laps for each in standings if each.in_notch})
    reach = notch.NOTCH_LINES * notch.LINE_BYTES
    unit = notch.LAP_BYTES // (4 if top < 1.5 * notch.LAP_BYTES else 1)
    y = Axis("MiB a lane", 0, top, lambda size: f"{size / notch.LAP_BYTES:g}", unit)
    return chart(
        "Lane size by task",
        _task_axis(report),
        y,
        [p for k, i in report.layers.items() for p in _points(k, i, k.estimate.worst.lane_bytes)],
        budget,
        y_bands=[(lap * notch.LAP_BYTES - reach, lap * notch.LAP_BYTES + reach) for lap in laps],
    )


def _close_up(report: Report, budget: int) -> Chart | None:
    """The bands are too thin to show where in them a task is, unless all are at their centre."""
    reach = 2 * notch.NOTCH_LINES
    distances = {kind: kind.estimate.worst.distance_lines for kind in report.layers}
    close = {kind: lines for kind, lines in distances.items() if abs(lines) <= reach}
    if not any(close.values()):
        return None
    return chart(
        "Close up: the tasks next to a notch",
        _task_axis(report),
        Axis("64-byte lines from a whole MiB", -1.1 * reach, 1.1 * reach, unit=notch.NOTCH_LINES),
        [p for kind, lines in close.items() for p in _points(kind, report.layers[kind], lines)],
        budget,
        y_bands=[(-notch.NOTCH_LINES, notch.NOTCH_LINES)],
    )


def _task_axis(report: Report) -> Axis:
    return around("task", (0, report.task_count - 1), "{:,}".format)


def _points(kind: LayerKind, indices: Sequence[int], y: int) -> list[Point]:
    text = f"{_lanes_text(kind)}, notch: {text_of(standing_text(kind.estimate))}"
    style = zone_of(kind.estimate)
    return [Point(index, y, style, f"task {index}: {text}") for index in indices]


def _lanes_text(kind: LayerKind) -> str:
    return f"{kind.lane_count} × {kind.estimate.worst.lane_bytes:#x} bytes"


def _layer_share(kind: LayerKind, indices: Sequence[int]) -> _Share:
    signature, _, estimate = kind
    return _Share(
        f"{signature.operation}, {signature.input} → {signature.output}",
        f"{wording.count(len(indices), 'task')} ({wording.ranges(indices)}), {_lanes_text(kind)}",
        len(indices) * estimate.time_us,
        len(indices) * estimate.lost_us,
    )


def _bars(shares: Sequence[_Share], others: str) -> list[Bar]:
    """The longest first, with the long tail as one."""
    shares = sorted(shares, key=lambda share: -share.time_us)
    if len(shares) > _MOST_BARS:
        tail = shares[_MOST_BARS - 1 :]
        sums = sum(each.time_us for each in tail), sum(each.lost_us for each in tail)
        shares[_MOST_BARS - 1 :] = [_Share(wording.count(len(tail), others), "", *sums)]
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
