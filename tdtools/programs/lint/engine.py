"""Runs rules over a program."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from inspect import isgeneratorfunction
from typing import Any, NamedTuple

from tdtools.errors import RuleError, UsageError
from tdtools.files import Source
from tdtools.notch import profile_for
from tdtools.programs.lint.rule import Check, Finding, Problem, Rule
from tdtools.programs.lint.rules import VALIDITY_RULES, builtin_rules, weights
from tdtools.programs.load import as_program
from tdtools.programs.program import Program, Task, check_map_fits
from tdtools.programs.registers.catalog import Overlays


class Outcome(NamedTuple):
    """The findings in a program, the rules that raised, and why it was not checked in full."""

    findings: list[Finding]
    failures: list[RuleError]
    incomplete: list[str]


def lint(
    program: Source | Program,
    rules: Iterable[Rule] | None = None,
    *,
    chip: str | os.PathLike[str] | None = None,
    strict: bool = False,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> list[Finding]:
    """Return the findings of `rules`, or of the default ones, in the order of the tasks.

    `chip` chooses the figures and severities of the default rules, and `strict` adds the validity
    rules. A program that cannot be checked in full also gets a finding named "incomplete", so that
    it never passes for clean. Raises RuleError.
    """
    program = as_program(program, raw=raw, target=target, schema=schema)
    if rules is None:
        rules = default_rules(builtin_rules(profile_for(chip)), is_always_strict(program))
    chosen = list(rules)
    chosen += [rule for rule in VALIDITY_RULES if strict and rule not in chosen]
    findings, failures, incomplete = run_rules(program, chosen)
    if failures:
        raise failures[0]
    return findings + [
        Finding("incomplete", "error", program.path, None, None, cause, {}) for cause in incomplete
    ]


def validity_findings(program: Program) -> list[Finding]:
    """Return the findings of every rule about whether an engine can run a program."""
    return lint(
        program, [weights.kernel_dma_out_of_bounds, weights.kernel_dma_empty_lane], strict=True
    )


def default_rules(available: Iterable[Rule], is_strict: bool) -> list[Rule]:
    """Return the rules that run when none is selected or ignored."""
    return [rule for rule in available if rule.default or (is_strict and rule in VALIDITY_RULES)]


def is_always_strict(program: Program) -> bool:
    """Say whether the validity rules always run, as on an .anec, which is written by hand."""
    return program.container == "anec"


def run_rules(program: Program, rules: list[Rule]) -> Outcome:
    """Run rules for the library and the command. One that raises stops, and the others go on."""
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
    causes = [*(error.message for error in program.errors), check_map_fits(program.tasks)]
    return Outcome(findings, failures, list(filter(None, causes)))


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
    """Call a rule that returns its results, so that a lone message is not read letter by letter."""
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
        task.layers if task else (),
    )
