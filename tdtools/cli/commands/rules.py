from tdtools.cli import common
from tdtools.cli.common import Format, FormatOption, PluginOption
from tdtools.linting.plugins import available_rules
from tdtools.render.rules import rules_json, rules_text


def run(plugins: PluginOption = None, output: FormatOption = Format.TEXT) -> None:
    """List the lint rules."""
    rules = available_rules(plugins or ())
    if output is Format.JSON:
        common.show(rules_json(rules))
    else:
        common.show(rules_text(rules))
