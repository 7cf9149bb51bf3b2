from tdtools.cli import common
from tdtools.cli.common import Format, FormatOption, PluginOption
from tdtools.linting.plugins import available_rules
from tdtools.render.rules import rules_json, rules_text

VIEWS: common.Views = {Format.TEXT: rules_text, Format.JSON: rules_json}


def run(plugins: PluginOption = None, output: FormatOption = Format.TEXT) -> None:
    """List the lint rules."""
    common.show(VIEWS[output](available_rules(plugins or ())))
