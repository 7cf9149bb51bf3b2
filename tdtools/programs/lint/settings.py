"""Lint's settings and plugins, from flags and from [tool.tdtools.lint] in pyproject.toml."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from tdtools.documents import checked, faults_in, parse_toml, toml_text
from tdtools.errors import FormatError, UsageError, did_you_mean
from tdtools.notch import M3, Profile, profile_for
from tdtools.notch.profiles import is_path
from tdtools.programs.containers.bare import parse_raw
from tdtools.programs.descriptors.generations import checked_catalog
from tdtools.programs.lint.engine import default_rules
from tdtools.programs.lint.rule import Rule
from tdtools.programs.lint.rules import VALIDITY_RULES, builtin_rules
from tdtools.programs.registers.maps import name_matcher
from tdtools.severity import FailLevel

_TYPES = {
    "select": tuple[str, ...],
    "ignore": tuple[str, ...],
    "fail-on": FailLevel,
    "chip": str,
    "strict": bool,
}
# Checking out a repository and linting it must never run that repository's code.
_PLUGIN_KEYS = ("plugin", "plugins")
_ONLY_TABLE = "tdtools reads only [tool.tdtools.lint]"


@dataclass(frozen=True)
class Settings:
    """Lint's settings as plain values, from which a worker process can load the same rules.

    `source` is the file that they were read from, and `warnings` name what was ignored in it.
    """

    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    fail_on: FailLevel = "warning"
    chip: str | None = None
    strict: bool = False
    plugins: tuple[str, ...] = ()
    raw: str | None = None
    target: str | None = None
    overlays: tuple[Path, ...] = ()
    source: Path | None = None
    warnings: tuple[str, ...] = ()

    def with_flags(self, **flags: Any) -> "Settings":
        """Return these settings as the given flags replace them.

        `select` also clears `ignore`, and `strict` adds the validity rules to the file's `select`.
        """
        base = self
        if flags.get("select"):
            base = replace(self, ignore=())
        elif flags.get("strict") and self.select:
            base = replace(self, select=(*self.select, *(rule.name for rule in VALIDITY_RULES)))
        given = {name: value for name, value in flags.items() if value not in (None, (), "")}
        return replace(base, **given)

    @cached_property
    def profile(self) -> Profile:
        return profile_for(self.chip)

    @property
    def available(self) -> list[Rule]:
        return available_rules(self.plugins, self.profile)

    def rules(self, is_strict: bool) -> list[Rule]:
        """Return the rules to run.

        A pattern such as "*", which also matches others, selects validity rules only if strict.
        """
        available = self.available
        selected: list[Rule] = []
        for pattern in self.select:
            matching = [rule for rule in available if _matches(rule, (pattern,))]
            others = [rule for rule in matching if rule not in VALIDITY_RULES]
            selected += others if others and not is_strict else matching
        candidates = [rule for rule in available if rule in selected] or default_rules(
            available, is_strict
        )
        return [rule for rule in candidates if not _matches(rule, self.ignore)]

    def check(self) -> list[str]:
        """Validate the settings before any file is read, and return the warnings."""
        available = self.available
        for message in _unmatched(self.select, available):
            raise UsageError(f"cannot select {message}")
        known = checked_catalog(self.overlays)
        if self.raw:
            parse_raw(known, self.raw)
        if self.target:
            known.resolve(self.target)
        unmatched = _unmatched(self.ignore, available)
        return [*self.warnings, *(f"cannot ignore {message}" for message in unmatched)]


def available_rules(plugins: Iterable[str], profile: Profile = M3) -> list[Rule]:
    """Return the built-in rules, then those of each plugin, which is a .py file or a module."""
    rules = {rule.name: rule for rule in builtin_rules(profile)}
    for plugin in plugins:
        found = [value for value in vars(_load(plugin)).values() if isinstance(value, Rule)]
        if not found:
            raise UsageError(f"plugin {plugin}: it has no function marked with @tdtools.rule(...)")
        for rule in found:
            # A plugin's rule may replace a validity rule, but no other.
            if rules.get(rule.name, rule) not in (rule, *VALIDITY_RULES):
                raise UsageError(f"plugin {plugin}: there is already a rule named {rule.name}")
            rules[rule.name] = rule
    return list(rules.values())


@cache
def _load(plugin: str) -> ModuleType:
    try:
        with redirect_stdout(sys.stderr):  # stdout is for results
            if plugin.endswith(".py"):
                return _run_file(Path(plugin))
            return importlib.import_module(plugin)
    except (Exception, SystemExit) as error:
        raise UsageError(f"plugin {plugin}: {type(error).__name__}: {error}") from error


def _run_file(path: Path) -> ModuleType:
    # A name of its own, so that a plugin called json.py hides nothing.
    spec = importlib.util.spec_from_file_location(f"tdtools_plugin_{path.stem}", path)
    assert spec and spec.loader  # true of every .py path
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_settings(folder: Path) -> Settings:
    """Read the nearest pyproject.toml in or above `folder` that has lint's table."""
    warnings: list[str] = []
    for path in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        with faults_in(path, UsageError):
            document = _read_document(path)
            table = _lint_table(document)
            warnings += (f"{path}: {warning}" for warning in _ignored(document))
            if table is not None:
                return replace(_settings(table, path), warnings=tuple(warnings))
    return Settings(warnings=tuple(warnings))


def _read_document(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(toml_text(path)) if path.is_file() else {}
    except FormatError:
        # Another project's broken file is passed over. UTF-16 has NULs between its letters.
        if b"tdtools" in path.read_bytes().replace(b"\0", b""):
            raise
        return {}


def _lint_table(document: Mapping[str, Any]) -> Mapping[str, Any] | None:
    table = _table_in(document, "tool")
    for key in ("tdtools", "lint"):
        if key not in table:
            return None
        if not isinstance(table := table[key], dict):
            raise UsageError(f"{key} must be a table")
    return table


def _table_in(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    inner = table.get(key)
    return inner if isinstance(inner, dict) else {}


def _ignored(document: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each entry that seems meant for tdtools, but has no effect."""
    tools = _table_in(document, "tool")
    for prefix, table in {
        "": document,
        "tool.": tools,
        "tools.": _table_in(document, "tools"),
    }.items():
        for key in table:
            if "tdtool" in re.sub(r"[-_]", "", key.lower()) and prefix + key != "tool.tdtools":
                yield f"{prefix}{key} is ignored; {_ONLY_TABLE}"
    ours = _table_in(tools, "tdtools")
    yield from (f"tool.tdtools.{key} is ignored; {_ONLY_TABLE}" for key in ours if key != "lint")
    if any(key in _table_in(ours, "lint") for key in _PLUGIN_KEYS):
        yield "plugins never load from a config file; pass --plugin"


def _settings(table: Mapping[str, Any], source: Path) -> Settings:
    given = {key.replace("_", "-"): table[key] for key in table if key not in _PLUGIN_KEYS}
    values = checked(given, _TYPES, "tool.tdtools.lint.")
    if (chip := values.get("chip")) and is_path(chip, source.parent):
        values["chip"] = str(source.parent / chip)
    return Settings(**{key.replace("-", "_"): values[key] for key in values}, source=source)


def _matches(rule: Rule, patterns: tuple[str, ...]) -> bool:
    return name_matcher(patterns)(rule.name)


def _unmatched(patterns: tuple[str, ...], rules: list[Rule]) -> Iterator[str]:
    for pattern in patterns:
        if not any(_matches(rule, (pattern,)) for rule in rules):
            hint = did_you_mean(pattern, (rule.name for rule in rules))
            yield f"{pattern}: there is no such rule{hint or '; see `tdtools rules`'}"
