"""Runs rules over a program."""

from collections.abc import Iterable, Iterator
from functools import partial
from inspect import isgeneratorfunction
from typing import Any

from tdtools import notch
from tdtools.errors import RuleError, UsageError
from tdtools.linting import builtin
from tdtools.linting.rules import Check, Finding, Problem, Rule
from tdtools.program import Program
from tdtools.program.tasks import Task


def lint(
    program: Program, rules: Iterable[Rule] | None = None, *, chip: str | None = None
) -> list[Finding]:
    """The findings of `rules`, or of the built-in default ones, in the order of the tasks.

    On a `chip` that is reported unaffected, notch findings are notes. Raises RuleError.
    """
    if not isinstance(program, Program):
        raise UsageError("lint needs a program, as tdtools.load returns it")
    chosen = (
        [rule for rule in builtin.builtin_rules(notch.profile_for(chip)) if rule.default]
        if rules is None
        else list(rules)
    )
    findings, failures = run_rules(program, chosen)
    if failures:
        raise failures[0]
    return findings


def run_rules(program: Program, rules: list[Rule]) -> tuple[list[Finding], list[RuleError]]:
    """A rule that raises stops there, and the others go on."""
    findings: list[Finding] = []
    failures: list[RuleError] = []
    for rule in rules:
        if not isinstance(rule, Rule):
            raise UsageError(f"{rule!r} is not a rule; decorate it with @tdtools.rule(...)")
        try:
            findings.extend(_findings(program, rule))
        except RuleError as failure:
            failures.append(failure)
    findings.sort(key=lambda finding: len(program.tasks) if finding.task is None else finding.task)
    return findings, failures


def _findings(program: Program, rule: Rule) -> Iterator[Finding]:
    subjects: Iterable[Task | Program] = program.tasks if rule.scope == "task" else [program]
    subject = None
    check: Any = rule.check if isgeneratorfunction(rule.check) else partial(_returned, rule.check)
    try:
        for subject in subjects:
            for result in check(subject):
                yield _finding(program, rule, subject, result)
    except (Exception, SystemExit) as error:
        place = f"task {subject.index}" if isinstance(subject, Task) else "the program"
        cause = f"{type(error).__name__}: {error}"
        raise RuleError(f"rule {rule.name} failed on {place}: {cause}") from error


def _returned(check: Check, subject: Task | Program) -> Iterable[str | Problem]:
    """For a rule that returns its results. A lone message must not be read letter by letter."""
    results = check(subject) or ()
    return [results] if isinstance(results, str | Problem) else results


def _finding(program: Program, rule: Rule, subject: Task | Program, result: object) -> Finding:
    problem = Problem(result) if isinstance(result, str) else result
    if not isinstance(problem, Problem):
        raise TypeError(f"it must yield a string or a Problem, not {type(result).__name__}")
    task = subject if isinstance(subject, Task) else None
    if problem.task is not None:
        task = program.tasks[problem.task]
    return Finding(
        rule.name,
        problem.severity or rule.severity,
        program.path,
        task.procedure if task else None,
        task.index if task else None,
        problem.message,
        problem.data,
    )
