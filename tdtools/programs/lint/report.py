"""The text and JSON of `lint` and `rules`."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tdtools import notch, wording
from tdtools.notch.profiles import PROFILES
from tdtools.notch.report import exposure_json
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.programs.lint.rule import Finding, Rule
from tdtools.programs.lint.rules import VALIDITY_RULES
from tdtools.programs.lint.run import FindingGroup, LintRun, Report
from tdtools.severity import SEVERITIES

_MAX_NAMES = 3
# With no more than these, a large model fits on a screen.
_MAX_GROUPS = 5
_MAX_PROCEDURES = 6
_MAX_FINDINGS = 20


def location_text(group: FindingGroup) -> str:
    """Return where a group's findings are: their tasks, procedures and layers."""
    findings = group.findings
    tasks = list(dict.fromkeys(finding.task for finding in findings if finding.task is not None))
    if not tasks:
        return "the whole program"
    text = wording.tasks(tasks)
    if names := list(dict.fromkeys(each.procedure for each in findings if each.procedure)):
        few = len(names) <= _MAX_NAMES
        text += f" in {wording.listing(names) if few else wording.count(len(names), 'procedure')}"
    return text + wording.layers(layer for finding in findings for layer in finding.layers)


def partly_checked_text(reason: str, indices: Sequence[int]) -> str:
    return f"not fully checked: {wording.tasks(indices)}: {reason}"


def share_text(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def totals_text(run: LintRun) -> str:
    if not run.read_count:
        return "Nothing could be checked."
    counts = [
        wording.count(run.counts[each], each) for each in SEVERITIES[::-1] if run.counts[each]
    ]
    scope = f"{wording.count(run.task_count, 'task')} of {wording.count(run.read_count, 'file')}"
    if run.incomplete_count:
        files = wording.count(run.incomplete_count, "file")
        found = wording.listing(counts) or "Nothing else was found"
        text = f"Incomplete: {files} could not be checked in full. {found} in {scope}."
    else:
        text = f"{wording.listing(counts) or 'No findings'} in {scope}."
    if run.partly_checked:
        text += f" {wording.count(run.partly_checked, 'task')} could not be fully checked."
    return text


def chip_advice(run: LintRun) -> str:
    """Return what is known of the chosen chip, or of all chips if the notch was met, or ""."""
    if run.settings.chip:
        return run.settings.profile.summary
    if not any(report.is_exposed for report in run.reports):
        return ""
    chips = [each.title for each in PROFILES.values() if each.verdict == "affected"]
    return (
        f"The {wording.listing(chips)} are known to be affected by the notch. Pass --chip to say"
        " which you run on; `tdtools explain chips` lists them."
    )


def not_run_text(run: LintRun) -> str:
    """Return the rules that are turned off, or "" if none is."""
    source = f" Settings were read from {path}." if (path := run.settings.source) else ""
    return f"Not run: {wording.listing(run.not_run)}.{source}" if run.not_run else ""


def lint_text(run: LintRun, everything: bool) -> Iterator[Line]:
    for report in run.reports:
        if report.findings or (report.partly_checked and not report.errors):
            yield from _file(report, run.settings.profile, everything)
            yield ""
    yield from paragraph(totals_text(run))
    yield from paragraph(chip_advice(run))
    yield from paragraph(not_run_text(run))


def _file(report: Report, profile: notch.Profile, everything: bool) -> Iterator[Line]:
    tasks = wording.count(report.task_count, "task")
    yield [Styled(report.path, "heading"), f"  ({report.target}, {tasks})"]
    groups = report.groups
    shown = len(groups) if everything or len(groups) == _MAX_GROUPS + 1 else _MAX_GROUPS
    for group in groups[:shown]:
        first = group.findings[0]
        yield [
            "  ",
            Styled(first.severity, first.severity),
            f" {first.rule}: {location_text(group)}",
        ]
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", first.message):
            yield from paragraph(sentence, indent="    ")
    rest = Counter((f.severity, f.rule) for group in groups[shown:] for f in group.findings)
    for (severity, rule), number in rest.items():
        more = wording.count(number, "more finding")
        yield ["  ", Styled(severity, severity), f" {rule}: {more}; --all lists them"]
    yield from unchecked_text(report.partly_checked or {}, everything, "  ")
    if report.is_exposed:
        yield ""
        yield from _procedures(report, profile, everything)


def unchecked_text(
    by_reason: Mapping[str, Sequence[int]], everything: bool = False, indent: str = ""
) -> Iterator[Line]:
    """Yield the tasks that were not fully checked, for the first few reasons or for all."""
    reasons = list(by_reason.items())
    for reason, indices in reasons if everything else reasons[:_MAX_GROUPS]:
        yield from paragraph(partly_checked_text(reason, indices), indent=indent)
    if not everything and (more := len(reasons[_MAX_GROUPS:])):
        yield f"{indent}and {wording.count(more, 'more reason')}; lint --strict --all lists them"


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
        for name, each in report.costliest_procedures(None if everything else _MAX_PROCEDURES)
    ]
    yield from table(rows, right=range(1, 5), indent="  ")


def findings_text(findings: Sequence[Finding], lines: Sequence[int] = ()) -> Iterator[Line]:
    """Yield the first findings in a file that was just written. `lines` has its tasks' lines."""
    for finding in findings[:_MAX_FINDINGS]:
        place = "the program"
        if finding.task is not None:
            line = f" on line {lines[finding.task]}" if lines else ""
            place = f"task {finding.task}{line}{wording.layers(finding.layers)}"
        yield [Styled(finding.severity, finding.severity), f" {finding.rule}: {place}"]
        yield from paragraph(finding.message, indent="  ")
    if rest := len(findings[_MAX_FINDINGS:]):
        yield f"and {rest:,} more; `tdtools lint --strict --all` lists them"


def lint_json(run: LintRun) -> dict[str, Any]:
    profile, reports = run.settings.profile, run.reports
    return {
        "files": run.files,
        "estimates_for": profile.estimates_for,
        "chip": {"name": profile.name, "verdict": profile.verdict} if run.settings.chip else None,
        "errors": [{"path": r.path, "message": error} for r in reports for error in r.errors],
        "tasks_not_fully_checked": run.partly_checked,
        "not_fully_checked": (
            {"path": report.path, "task": index, "reason": reason}
            for report in reports
            for reason, indices in (report.partly_checked or {}).items()
            for index in indices
        ),
        "findings": (finding_json(finding) for report in reports for finding in report.findings),
        "procedures": (
            {"path": report.path, "name": name, **exposure_json(exposure)}
            for report in reports
            for name, exposure in report.exposures.items()
        ),
    }


def rules_text(rules: Sequence[Rule]) -> Iterator[Line]:
    for rule in rules:
        yield rule_heading(rule)
        yield from paragraph(rule.summary, indent="    ")
    yield Styled("`tdtools explain RULE` gives the evidence, an example and the fix.", "dim")


def rule_heading(rule: Rule) -> Line:
    when = "" if rule.default else "; only when selected"
    if rule in VALIDITY_RULES:
        when = "; with --strict, and on an .anec"
    if "On an engine:" in rule.description:
        when += "; hung a real engine"
    return [Styled(rule.name, "heading"), f"  ({rule.severity}, for each {rule.scope}{when})"]


def rules_json(rules: Sequence[Rule]) -> dict[str, Any]:
    return {"rules": map(rule_json, rules)}


def rule_json(rule: Rule) -> dict[str, Any]:
    return {
        "name": rule.name,
        "severity": rule.severity,
        "scope": rule.scope,
        "default": rule.default,
        "strict": rule in VALIDITY_RULES,
        "summary": rule.summary,
        "description": rule.description,
    }


def finding_json(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "path": finding.path,
        "procedure": finding.procedure,
        "task": finding.task,
        "layers": finding.layers,
        "message": finding.message,
        "data": finding.data,
    }
