"""The text and JSON views of `tdtools lint`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tdtools import notch, wording
from tdtools.linting.reports import Report
from tdtools.linting.run import LintRun
from tdtools.render.jsonout import exposure_json, finding_json
from tdtools.render.lint_words import chip_text, place_text, share_text, totals_text
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table

# With no more than these, a large model fits on a screen.
_MOST_GROUPS = 5
_MOST_PROCEDURES = 6


def lint_text(run: LintRun, everything: bool) -> Iterator[Line]:
    for report in run.reports:
        if report.findings:
            yield from _file(report, run.settings.profile, everything)
            yield ""
    yield from paragraph(totals_text(run))
    yield from paragraph(chip_text(run))
    if run.not_run:
        source = f" Settings were read from {path}." if (path := run.settings.source) else ""
        yield from paragraph(f"Not run: {wording.listing(run.not_run)}.{source}")


def _file(report: Report, profile: notch.Profile, everything: bool) -> Iterator[Line]:
    tasks = wording.count(report.task_count, "task")
    yield [Styled(report.path, "heading"), f"  ({report.target}, {tasks})"]
    groups = report.groups
    shown = len(groups) if everything or len(groups) == _MOST_GROUPS + 1 else _MOST_GROUPS
    for group in groups[:shown]:
        first = group.findings[0]
        yield ["  ", Styled(first.severity, first.severity), f" {first.rule}: {place_text(group)}"]
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", first.message):
            yield from paragraph(sentence, indent="    ")
    rest = Counter((f.severity, f.rule) for group in groups[shown:] for f in group.findings)
    for (severity, rule), number in rest.items():
        more = wording.count(number, "more finding")
        yield ["  ", Styled(severity, severity), f" {rule}: {more}; --all lists them"]
    if report.is_exposed:
        yield ""
        yield from _procedures(report, profile, everything)


def _procedures(report: Report, profile: notch.Profile, everything: bool) -> Iterator[Line]:
    time = f"est. time {profile.estimates_on}"
    rows: list[Sequence[Span]] = [
        headings("procedure", "weights streamed", "affected", time, "of which lost")
    ]
    rows += [
        [
            name,
            wording.byte_size(each.streamed_bytes),
            share_text(each.affected_bytes, each.streamed_bytes),
            wording.duration(each.time_us),
            f"{wording.duration(each.lost_us)} ({share_text(each.lost_us, each.time_us)})",
        ]
        for name, each in report.costliest_procedures(None if everything else _MOST_PROCEDURES)
    ]
    yield from table(rows, right=range(1, 5), indent="  ")


def lint_json(run: LintRun) -> dict[str, Any]:
    profile, reports = run.settings.profile, run.reports
    return {
        "files": run.files,
        "estimates_for": profile.estimates_for,
        "chip": {"name": profile.name, "verdict": profile.verdict} if run.settings.chip else None,
        "errors": [{"path": r.path, "message": error} for r in reports for error in r.errors],
        "tasks_not_fully_checked": run.partly_checked,
        "findings": (finding_json(finding) for report in reports for finding in report.findings),
        "procedures": (
            {"path": report.path, "name": name, **exposure_json(exposure)}
            for report in reports
            for name, exposure in report.exposures.items()
        ),
    }
