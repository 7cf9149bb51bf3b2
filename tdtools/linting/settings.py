"""Lint's settings, from flags and from [tool.tdtools.lint] in pyproject.toml."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tdtools.descriptors.generations import checked_catalog
from tdtools.errors import UsageError, did_you_mean
from tdtools.linting.plugins import available_rules
from tdtools.linting.rules import SEVERITIES, Rule
from tdtools.notch import profile_for
from tdtools.registers.patterns import name_matcher

FAIL_LEVELS = (*SEVERITIES, "never")
_KEYS = {"select": list, "ignore": list, "fail-on": str, "chip": str}


@dataclass(frozen=True)
class Settings:
    """Plain values, so that a worker process can load the same rules from them."""

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    fail_on: str = "warning"
    chip: str | None = None
    plugins: tuple[str, ...] = ()
    raw: str | None = None
    overlays: tuple[Path, ...] = ()
    source: Path | None = None

    def with_flags(self, **flags: Any) -> "Settings":
        """A flag replaces its setting. Selecting also overrides what the file ignores."""
        if flags.get("fail_on") not in (None, *FAIL_LEVELS):
            raise UsageError(f"--fail-on must be one of {', '.join(FAIL_LEVELS)}")
        base = replace(self, ignore=()) if flags.get("select") else self
        return replace(base, **{name: value for name, value in flags.items() if value})

    def rules(self) -> list[Rule]:
        available = available_rules(self.plugins, profile_for(self.chip))
        for complaint in _unmatched(self.select, available):
            raise UsageError(f"cannot select {complaint}")
        chosen = [
            rule
            for rule in available
            if (_matches(rule, self.select) if self.select else rule.default)
            and not _matches(rule, self.ignore)
        ]
        if not chosen:
            raise UsageError("every rule is ignored, so there is nothing to check")
        return chosen

    def check(self) -> list[str]:
        """Raise once, before any file is read, what would fail for all. Returns warnings."""
        self.rules()
        known = checked_catalog(self.overlays)
        if self.raw:
            known.resolve(self.raw)
        unmatched = _unmatched(self.ignore, available_rules(self.plugins))
        return [f"cannot ignore {complaint}" for complaint in unmatched]

    def switched_off(self) -> list[str]:
        """The default rules that will not run."""
        chosen = {rule.name for rule in self.rules()}
        return [
            rule.name
            for rule in available_rules(self.plugins)
            if rule.default and rule.name not in chosen
        ]

    def fails(self, severity: str) -> bool:
        return FAIL_LEVELS.index(severity) >= FAIL_LEVELS.index(self.fail_on)


def read_settings(folder: Path) -> tuple[Settings, list[str]]:
    """From the nearest pyproject.toml in or above `folder` that has the table; and warnings."""
    for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        try:
            table = _lint_table(path)
            if table is not None:
                # Checking out a repository and linting it must never run that repository's code.
                refused = [key for key in ("plugin", "plugins") if table.pop(key, None) is not None]
                warning = f"{path}: plugins never load from a config file; pass --plugin"
                return replace(_settings(table), source=path), [warning] if refused else []
        except (OSError, ValueError) as error:
            raise UsageError(f"{path}: {error}") from error
    return Settings(), []


def _lint_table(path: Path) -> dict[str, Any] | None:
    data = path.read_bytes() if path.is_file() else b""
    if b"tdtools" not in data:  # another project's broken file is not our business
        return None
    table: Any = tomllib.loads(data.decode("utf-8-sig"))
    for key in ("tool", "tdtools", "lint"):
        table = table.get(key)
        if table is None:
            return None
        if not isinstance(table, dict):
            raise UsageError(f"{key} must be a table")
    return dict(table)


def _settings(table: dict[str, Any]) -> Settings:
    values: dict[str, Any] = {}
    for given, value in table.items():
        key = given.replace("_", "-")
        where = f"tool.tdtools.lint.{given}"
        if key not in _KEYS:
            raise UsageError(f"{where}: unknown key{did_you_mean(key, _KEYS)}")
        if not isinstance(value, _KEYS[key]) or not all(isinstance(item, str) for item in value):
            raise UsageError(
                f"{where}: must be {'text' if _KEYS[key] is str else 'a list of names'}"
            )
        if key == "fail-on" and value not in FAIL_LEVELS:
            raise UsageError(f"{where}: must be one of {', '.join(FAIL_LEVELS)}")
        values[key.replace("-", "_")] = value if isinstance(value, str) else tuple(value)
    return Settings(**values)


def _matches(rule: Rule, patterns: tuple[str, ...]) -> bool:
    return name_matcher(patterns)(rule.name)


def _unmatched(patterns: tuple[str, ...], rules: list[Rule]) -> Iterator[str]:
    for pattern in patterns:
        if not any(_matches(rule, (pattern,)) for rule in rules):
            hint = did_you_mean(pattern, (rule.name for rule in rules))
            yield f"{pattern}: there is no such rule{hint or '; see `tdtools rules`'}"
