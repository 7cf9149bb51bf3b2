"""What a rule is, and what it reports."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tdtools.errors import UsageError
from tdtools.severity import SEVERITIES, Severity

Scope = Literal["task", "program"]


@dataclass(frozen=True)
class Problem:
    """What a rule yields when a message is not enough.

    `severity` replaces the rule's, `data` goes into JSON, and `task` lets a rule over a program
    point at a task's index.
    """

    message: str
    severity: Severity | None = None
    data: Mapping[str, Any] = field(default_factory=dict)
    task: int | None = None

    def __post_init__(self) -> None:
        if self.severity is not None:
            _check_choice("severity", self.severity, SEVERITIES)
        if not isinstance(self.message, str) or not isinstance(self.data, Mapping):
            raise UsageError("a Problem's message must be a string, and its data a mapping")


@dataclass(frozen=True, slots=True)
class Finding:
    """A problem that a rule found.

    `task` is an index, or None for the whole program. `layers` are the model's layers that the task
    computes.
    """

    rule: str
    severity: Severity
    path: str
    procedure: str | None
    task: int | None
    message: str
    data: Mapping[str, Any]
    layers: tuple[str, ...] = ()


def any_harmful(findings: Iterable[Finding]) -> bool:
    """Return whether there is an error or a warning among some findings."""
    return any(finding.severity != "note" for finding in findings)


Check = Callable[[Any], Iterable[str | Problem] | None]


@dataclass(frozen=True)
class Rule:
    """A named check. Make one with the `rule` decorator."""

    name: str
    severity: Severity
    scope: Scope
    default: bool
    check: Check = field(repr=False)

    @property
    def description(self) -> str:
        """The check's docstring."""
        return inspect.getdoc(self.check) or ""

    @property
    def summary(self) -> str:
        return " ".join(self.description.partition("\n\n")[0].split())


def rule(
    name: str, *, severity: Severity = "warning", scope: Scope = "task", default: bool = True
) -> Callable[[Check], Rule]:
    """Make a rule of a function that takes a Task (or a Program) and yields messages or Problems.

    With `default=False`, the command line runs it only when it is selected.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f'a rule needs a name, as in @rule("wide-output"), not {name!r}')
    _check_choice("severity", severity, SEVERITIES)
    _check_choice("scope", scope, get_args(Scope))
    return lambda check: Rule(name, severity, scope, default, check)


def _check_choice(what: str, given: str, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise UsageError(f"{what} must be one of {', '.join(choices)}, not {given!r}")
