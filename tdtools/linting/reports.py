"""The result of linting one file, as plain data that can cross from one process to another."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tdtools import notch
from tdtools.errors import FormatError
from tdtools.linting import builtin
from tdtools.linting.builtin.notch import notch_rules
from tdtools.linting.engine import blind_spots, is_always_strict, run_rules
from tdtools.linting.rules import SEVERITIES, Finding
from tdtools.linting.settings import Settings
from tdtools.loading import load_partial
from tdtools.program import Program
from tdtools.program.signatures import Signature, signature_of
from tdtools.program.tasks import descriptor_of


class FindingGroup(NamedTuple):
    """Findings of one rule, severity and message, with the time that they lose in all."""

    findings: Sequence[Finding]
    lost_us: float


class LayerGroup(NamedTuple):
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

    `groups` has the gravest and costliest first, and `exposures` is by procedure. `layers` has the
    slowest first, and is filled only on request. `partly_checked` counts the tasks on which some
    validity rule had to stay silent, and is None unless those rules ran.
    """

    path: str
    target: str | None = None
    task_count: int = 0
    findings: list[Finding] = field(default_factory=list)
    groups: list[FindingGroup] = field(default_factory=list)
    exposures: dict[str, notch.Exposure] = field(default_factory=dict)
    layers: list[LayerGroup] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_strict: bool = False
    partly_checked: int | None = None

    @cached_property
    def counts(self) -> Counter[notch.Severity]:
        return Counter(finding.severity for finding in self.findings)

    @cached_property
    def exposure(self) -> notch.Exposure:
        return notch.total(self.exposures.values())

    @property
    def is_exposed(self) -> bool:
        """Whether any task is on the notch or near it."""
        return bool(self.exposure.tasks_on_notch or self.exposure.tasks_near_notch)

    def costliest_procedures(self, most: int | None) -> list[tuple[str, notch.Exposure]]:
        """Return the procedures by their loss. Those past the first `most` are summed as one."""
        ranked = sorted(self.exposures.items(), key=lambda item: -item[1].lost_us)
        if most is None or len(ranked) <= most + 1:
            return ranked
        rest = [exposure for _, exposure in ranked[most:]]
        return [*ranked[:most], (f"{len(rest):,} others", notch.total(rest))]


def lint_file(path: str, settings: Settings, with_layers: bool = False) -> Report:
    """Lint one file. What keeps it from being read is among the report's errors."""
    try:
        program = load_partial(path, raw=settings.raw, schema=settings.overlays)
    except FormatError as error:
        return Report(path, errors=[error.message])
    is_strict = settings.strict or is_always_strict(program)
    rules, profile = settings.rules(is_strict), settings.profile
    with redirect_stdout(sys.stderr):  # a rule's print() must not end up in the JSON
        findings, failures = run_rules(program, rules)
    errors = [*blind_spots(program), *map(str, failures)]
    if settings.plugins:
        ours = builtin.builtin_rules(profile)
        findings = _with_plain_data(findings, {r.name for r in rules if r in ours}, errors)
    checks_validity = any(rule in builtin.VALIDITY_RULES for rule in rules)
    return Report(
        path,
        program.target,
        len(program.tasks),
        findings,
        _finding_groups(program, findings, profile),
        {each.name: notch.exposure(each.tasks, profile) for each in program.procedures},
        _layer_groups(program, profile) if with_layers else [],
        errors,
        [warning for warning in program.warnings if warning not in errors],
        is_strict,
        builtin.count_partly_checked(program) if checks_validity else None,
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


def _layer_groups(program: Program, profile: notch.Profile) -> list[LayerGroup]:
    indices: dict[tuple[Signature, int, notch.Estimate], list[int]] = {}
    for task in program.tasks:
        if estimate := notch.estimate(lanes := task.lanes, profile):
            key = signature_of(descriptor_of(task)), len(lanes), estimate
            indices.setdefault(key, []).append(task.index)
    groups = (LayerGroup(*key, members) for key, members in indices.items())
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
        copy = finding._replace(data=data)
        copy.layers = finding.layers
        return copy

    return [finding if finding.rule in trusted else plain(finding) for finding in findings]
