"""Folds equal findings into groups, for any view to show."""

from collections.abc import Iterable, Sequence

from tdtools.linting.rules import SEVERITIES, Finding


def group_findings(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Those of one rule, severity and message. The gravest and costliest come first."""
    groups: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.rule, finding.severity, finding.message), []).append(finding)
    return sorted(groups.values(), key=lambda g: (-SEVERITIES.index(g[0].severity), -lost_us(g)))


def lost_us(findings: Sequence[Finding]) -> float:
    """The time that these findings say is lost."""
    losses = (finding.data.get("lost_us") for finding in findings)
    return sum(loss for loss in losses if isinstance(loss, int | float))
