from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import PluginOption
from tdtools.programs.lint.report import rules_json, rules_text
from tdtools.programs.lint.settings import available_rules


def run(plugins: PluginOption = None, output: FormatOption = "text") -> None:
    """List the lint rules."""
    rules = available_rules(plugins or ())
    common.show(rules_json(rules) if output == "json" else rules_text(rules))
