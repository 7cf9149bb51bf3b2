"""A run of lint over files and folders, on all cores and in a stable order."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from tdtools import notch
from tdtools.errors import FormatError, UsageError
from tdtools.files import Progress
from tdtools.programs.batch import find_programs, on_all_cores
from tdtools.programs.lint.engine import default_rules, is_always_strict, run_rules
from tdtools.programs.lint.rule import Finding
from tdtools.programs.lint.rules import VALIDITY_RULES, builtin_rules, partly_checked
from tdtools.programs.lint.rules.notch import notch_rules
from tdtools.programs.lint.settings import Settings
from tdtools.programs.load import load_partial
from tdtools.programs.operations.words import Signature
from tdtools.programs.program import Program
from tdtools.severity import SEVERITIES, Severity, reaches


class FindingGroup(NamedTuple):
    """Findings of one rule, severity and message, with the time that they lose in all."""

    findings: Sequence[Finding]
    lost_us: float


class TaskGroup(NamedTuple):
    """Tasks that stream weights, and are alike in their operation, shapes and lanes."""

    signature: Signature
    lane_count: int
    estimate: notch.Estimate
    indices: Sequence[int]

    @property
    def time_us(self) -> float:
        return len(self.indices) * self.estimate.time_us

    @property
    def lost_us(self) -> float:
        return len(self.indices) * self.estimate.lost_us


@dataclass
class Report:
    """One file's findings and estimates.

    `groups` has the worst first, and `exposures` is by procedure. `layers` has the
    slowest first, and is filled only on request. `partly_checked` has the tasks on which some
    validity rule had to stay silent, by the reason, and is None unless those rules ran.
    """

    path: str
    target: str | None = None
    task_count: int = 0
    findings: list[Finding] = field(default_factory=list)
    groups: list[FindingGroup] = field(default_factory=list)
    exposures: dict[str, notch.Exposure] = field(default_factory=dict)
    layers: list[TaskGroup] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_strict: bool = False
    partly_checked: dict[str, list[int]] | None = None

    @cached_property
    def counts(self) -> Counter[Severity]:
        return Counter(finding.severity for finding in self.findings)

    @cached_property
    def exposure(self) -> notch.Exposure:
        return notch.total(self.exposures.values())

    @property
    def is_exposed(self) -> bool:
        """Whether the file has findings, and a task that is on the notch or near it."""
        exposure = self.exposure
        return bool(self.findings and (exposure.tasks_on_notch or exposure.tasks_near_notch))

    def costliest_procedures(self, limit: int | None) -> list[tuple[str, notch.Exposure]]:
        """Return the procedures by their loss. Those past the first `limit` are summed as one."""
        ranked = sorted(self.exposures.items(), key=lambda item: -item[1].lost_us)
        if limit is None or len(ranked) <= limit + 1:
            return ranked
        rest = [exposure for _, exposure in ranked[limit:]]
        return [*ranked[:limit], (f"{len(rest):,} others", notch.total(rest))]


@dataclass(frozen=True)
class LintRun:
    """The reports of all files, and their totals. `not_run` names the rules that are turned off."""

    settings: Settings
    files: Sequence[str]
    reports: Sequence[Report]
    warnings: Sequence[str]
    rules: Sequence[str]
    not_run: Sequence[str]

    @cached_property
    def errors(self) -> list[str]:
        return [f"{report.path}: {error}" for report in self.reports for error in report.errors]

    @cached_property
    def counts(self) -> Counter[Severity]:
        return sum((report.counts for report in self.reports), Counter())

    @cached_property
    def exposure(self) -> notch.Exposure:
        return notch.total(report.exposure for report in self.reports)

    @property
    def task_count(self) -> int:
        return sum(report.task_count for report in self.reports)

    @property
    def read_count(self) -> int:
        """The number of files in which tasks were found."""
        return sum(report.task_count > 0 for report in self.reports)

    @property
    def incomplete_count(self) -> int:
        """The number of files that could not be checked in full."""
        return sum(bool(report.errors) for report in self.reports)

    @property
    def partly_checked(self) -> int | None:
        """The number of tasks that the validity rules could not check in full, if they ran."""
        found = [each.partly_checked for each in self.reports if each.partly_checked is not None]
        return sum(len(tasks) for each in found for tasks in each.values()) if found else None

    @property
    def worst_first(self) -> list[Report]:
        """The incomplete reports, then the rest by their errors, warnings, notes and lost time."""

        def rank(report: Report) -> tuple[bool, list[int], float]:
            counts = [report.counts[severity] for severity in reversed(SEVERITIES)]
            return bool(report.errors), counts, sum(group.lost_us for group in report.groups)

        return sorted(self.reports, key=rank, reverse=True)

    @property
    def fails(self) -> bool:
        """Whether any finding is as severe as `--fail-on`."""
        return reaches(self.counts, self.settings.fail_on)


def lint_file(path: str, settings: Settings, with_layers: bool = False) -> Report:
    """Lint one file. If it cannot be read, the report's errors say why."""
    try:
        program = load_partial(
            path, raw=settings.raw, target=settings.target, schema=settings.overlays
        )
    except FormatError as error:
        return Report(path, errors=[error.message])
    is_strict = settings.strict or is_always_strict(program)
    rules, profile = settings.rules(is_strict), settings.profile
    with redirect_stdout(sys.stderr):  # a rule's print() must not end up in the JSON
        findings, failures, incomplete = run_rules(program, rules)
    errors = [*incomplete, *map(str, failures)]
    if settings.plugins:
        ours = builtin_rules(profile)
        findings = _with_plain_data(findings, {r.name for r in rules if r in ours}, errors)
    checks_validity = any(rule in VALIDITY_RULES for rule in rules)
    return Report(
        path,
        program.target,
        len(program.tasks),
        findings,
        _finding_groups(program, findings, profile),
        {each.name: notch.exposure(each.tasks, profile) for each in program.procedures},
        _task_groups(program, profile) if with_layers else [],
        errors,
        [warning for warning in program.warnings if warning not in errors],
        is_strict,
        partly_checked(program) if checks_validity else None,
    )


def _finding_groups(
    program: Program, findings: Sequence[Finding], profile: notch.Profile
) -> list[FindingGroup]:
    notch_names = {rule.name for rule in notch_rules(profile)}

    def lost_us(alike: Sequence[Finding]) -> float:
        if alike[0].rule in notch_names:  # their data is rounded, so its sum would drift
            tasks = (program.tasks[each.task] for each in alike if each.task is not None)
            return notch.exposure(tasks, profile).lost_us
        losses = (finding.data.get("lost_us") for finding in alike)
        return sum(loss for loss in losses if isinstance(loss, int | float))

    by_message: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        by_message.setdefault((finding.rule, finding.severity, finding.message), []).append(finding)
    return sorted(
        (FindingGroup(alike, lost_us(alike)) for alike in by_message.values()),
        key=lambda group: (-SEVERITIES.index(group.findings[0].severity), -group.lost_us),
    )


def _task_groups(program: Program, profile: notch.Profile) -> list[TaskGroup]:
    indices: dict[tuple[Signature, int, notch.Estimate], list[int]] = {}
    for task in program.tasks:
        if estimate := notch.estimate(lanes := task.lanes, profile):
            key = task.op.signature, len(lanes), estimate
            indices.setdefault(key, []).append(task.index)
    groups = (TaskGroup(*key, members) for key, members in indices.items())
    return sorted(groups, key=lambda group: -group.time_us)


def _with_plain_data(
    findings: list[Finding], trusted: set[str], errors: list[str]
) -> list[Finding]:
    """Reduce the plugins' data to JSON's types, and add an error for a rule whose data is not."""
    broken = set()

    def plain(finding: Finding) -> Finding:
        try:
            data = json.loads(json.dumps(dict(finding.data), allow_nan=False))
        except (TypeError, ValueError) as error:
            data = {}
            if finding.rule not in broken:
                broken.add(finding.rule)
                place = "the program" if finding.task is None else f"task {finding.task}"
                errors.append(f"rule {finding.rule} failed on {place}: its data: {error}")
        return replace(finding, data=data)

    return [finding if finding.rule in trusted else plain(finding) for finding in findings]


def lint_paths(
    paths: Iterable[str], settings: Settings, progress: Progress, *, with_layers: bool = False
) -> LintRun:
    """Lint these files, and the programs in these folders."""
    warnings = settings.check()
    search = find_programs(paths, bare=bool(settings.raw))
    reports = [Report(error.path or "", errors=[error.message]) for error in search.errors]
    lint_one = partial(lint_file, settings=settings, with_layers=with_layers)
    died = partial(Report, errors=["the process that was linting it died"])
    reports += progress(on_all_cores(lint_one, search.files, died), len(search.files), "lint")
    warnings += search.warnings
    warnings += (f"{report.path}: {each}" for report in reports for each in report.warnings)
    is_strict = settings.strict or any(report.is_strict for report in reports)
    rules = [rule.name for rule in settings.rules(is_strict)]
    if not rules:  # known only now, since an .anec brings rules of its own
        raise UsageError("every rule is ignored, so there is nothing to check")
    defaults = default_rules(settings.available, is_strict)
    not_run = [rule.name for rule in defaults if rule.name not in rules]
    return LintRun(settings, search.files, reports, warnings, rules, not_run)
