"""How grave a finding is, and which findings fail a run."""

from collections.abc import Iterable
from typing import Literal, get_args

Severity = Literal["note", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
FailLevel = Literal["note", "warning", "error", "never"]
FAIL_LEVELS = get_args(FailLevel)


def reaches(severities: Iterable[str | None], fail_on: FailLevel) -> bool:
    """Say whether any of these severities is as grave as `fail_on`."""
    return not set(severities).isdisjoint(SEVERITIES[FAIL_LEVELS.index(fail_on) :])
