"""`tdtools lint` and `tdtools rules`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tdtools import notch, wording
from tdtools.linting.batch import Report
from tdtools.linting.groups import group_findings
from tdtools.linting.rules import SEVERITIES, Finding
from tdtools.linting.settings import Settings
from tdtools.render.jsonout import exposure_json
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table

# So that a large model fits on a screen.
_MOST_GROUPS = 5
_MOST_PROCEDURES = 6


def lint_text(reports: Sequence[Report], settings: Settings, everything: bool) -> Iterator[Line]:
    for report in reports:
        if report.findings:
            yield from _file(report, everything)
            yield ""
    yield from paragraph(totals_text(reports))
    if any(report.findings and is_exposed(report) for report in reports) or settings.chip:
        yield from paragraph(chip_text(settings.chip))
    if off := settings.switched_off():
        source = f" Settings were read from {settings.source}." if settings.source else ""
        yield from paragraph(f"Not run: {wording.listing(off)}.{source}")


def is_exposed(report: Report) -> bool:
    return any(each.tasks_on_notch or each.tasks_near_notch for each in report.exposures.values())


def _file(report: Report, everything: bool) -> Iterator[Line]:
    tasks = wording.count(report.task_count, "task")
    yield [Styled(report.path, "heading"), f"  ({report.target}, {tasks})"]
    groups = group_findings(report.findings)
    shown = len(groups) if everything or len(groups) == _MOST_GROUPS + 1 else _MOST_GROUPS
    for group in groups[:shown]:
        first = group[0]
        yield ["  ", Styled(first.severity, first.severity), f" {first.rule}: {place_text(group)}"]
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", first.message):
            yield from paragraph(sentence, indent="    ")
    rest = Counter((f.severity, f.rule) for group in groups[shown:] for f in group)
    for (severity, rule), number in rest.items():
        more = wording.count(number, "more finding")
        yield ["  ", Styled(severity, severity), f" {rule}: {more}; --all lists them"]
    if is_exposed(report):
        yield ""
        yield from _exposures(report, everything)


def place_text(group: Sequence[Finding]) -> str:
    tasks = list(dict.fromkeys(finding.task for finding in group if finding.task is not None))
    if not tasks:
        return "the whole program"
    names = list(dict.fromkeys(finding.procedure for finding in group if finding.procedure))
    where = wording.listing(names) if len(names) <= 3 else wording.count(len(names), "procedure")
    what = wording.tasks(tasks)
    return f"{what} in {where}" if where else what


def _exposures(report: Report, everything: bool) -> Iterator[Line]:
    items = sorted(report.exposures.items(), key=lambda item: -item[1].lost_us)
    if not everything and len(items) > _MOST_PROCEDURES + 1:
        rest = [exposure for _, exposure in items[_MOST_PROCEDURES:]]
        items[_MOST_PROCEDURES:] = [(f"{len(rest):,} others", notch.total(rest))]
    rows: list[Sequence[Span]] = [
        headings("procedure", "weights streamed", "affected", "est. time on an M3", "of which lost")
    ]
    rows += [
        [
            name,
            wording.byte_size(each.streamed_bytes),
            share_text(each.affected_bytes, each.streamed_bytes),
            wording.duration(each.time_us),
            f"{wording.duration(each.lost_us)} ({share_text(each.lost_us, each.time_us)})",
        ]
        for name, each in items
    ]
    yield from table(rows, right=range(1, 5), indent="  ")


def share_text(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def totals_text(reports: Sequence[Report]) -> str:
    counts = Counter(finding.severity for report in reports for finding in report.findings)
    found = [wording.count(counts[each], each) for each in reversed(SEVERITIES) if counts[each]]
    read = [report for report in reports if report.task_count]
    tasks = wording.count(sum(report.task_count for report in read), "task")
    scope = f"{tasks} of {wording.count(len(read), 'file')}"
    failed = sum(bool(report.errors) for report in reports)
    if not read:
        return "Nothing could be checked."
    if not failed:
        return f"{wording.listing(found) or 'No findings'} in {scope}."
    trouble = f"Incomplete: {wording.count(failed, 'file')} could not be checked in full."
    return f"{trouble} {wording.listing(found) or 'Nothing else was found'} in {scope}."


def chip_text(chip: str | None) -> str:
    def chips(verdict: str) -> str:
        return wording.listing([_title(c) for c, known in notch.CHIPS.items() if known == verdict])

    general = f"{chips('affected')} are known to be affected by the notch"
    if chip is None:
        spared = f"{chips('reported unaffected')} are reported unaffected"
        return f"{general}; {spared}; other chips are unknown. Pass --chip to say which you run on."
    name = _title(notch.chip_name(chip)) or chip
    return {
        "affected": f"The {name} is known to be affected by the notch.",
        "reported unaffected": (
            f"The {name} is reported unaffected, on one second-hand account, so notch findings are"
            f" notes. {general}."
        ),
        "unknown": f"It is unknown whether the {name} is affected. {general}.",
    }[notch.verdict(chip)]


def _title(chip: str) -> str:
    return chip.replace("-", " ").title()


def lint_json(reports: Sequence[Report], files: Sequence[str], chip: str | None) -> dict[str, Any]:
    return {
        "files": files,
        "estimates_for": notch.ESTIMATES_FOR,
        "chip": chip and {"name": notch.chip_name(chip), "verdict": notch.verdict(chip)},
        "errors": [{"path": r.path, "message": error} for r in reports for error in r.errors],
        "findings": (finding._asdict() for report in reports for finding in report.findings),
        "procedures": (
            {"path": report.path, "name": name, **exposure_json(exposure)}
            for report in reports
            for name, exposure in report.exposures.items()
        ),
    }
