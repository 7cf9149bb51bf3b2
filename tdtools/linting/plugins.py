"""Loads users' rules."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from types import ModuleType

from tdtools.errors import UsageError
from tdtools.linting.builtin import VALIDITY_RULES, builtin_rules
from tdtools.linting.rules import Rule
from tdtools.notch import M3, Profile


def available_rules(plugins: Iterable[str], profile: Profile = M3) -> list[Rule]:
    """Return the built-in rules, then those of each plugin, which is a .py file or a module."""
    rules = {rule.name: rule for rule in builtin_rules(profile)}
    for plugin in plugins:
        found = [value for value in vars(_load(plugin)).values() if isinstance(value, Rule)]
        if not found:
            raise UsageError(f"plugin {plugin}: it has no function marked with @tdtools.rule(...)")
        for rule in found:
            # A plugin may be older than the validity rule whose name it has, and so replaces it.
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
