"""The views of `tdtools rules`."""

from collections.abc import Iterator, Sequence
from typing import Any

from tdtools.linting.builtin import VALIDITY_RULES
from tdtools.linting.rules import Rule
from tdtools.render.terminal import Line, Styled, paragraph


def rules_text(rules: Sequence[Rule]) -> Iterator[Line]:
    for rule in rules:
        yield rule_heading(rule)
        yield from paragraph(rule.summary, indent="    ")
    yield Styled("`tdtools explain RULE` gives the evidence, an example and the fix.", "dim")


def rule_heading(rule: Rule) -> Line:
    when = "" if rule.default else "; only when selected"
    if rule in VALIDITY_RULES:
        when = "; with --strict, and on an .anec"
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
