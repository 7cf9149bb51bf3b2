from tdtools.cli import common
from tdtools.cli.common import Format, FormatOption, PluginOption
from tdtools.programs.lint.report import rules_json, rules_text
from tdtools.programs.lint.settings import available_rules

VIEWS: common.Views = {Format.TEXT: rules_text, Format.JSON: rules_json}


def run(plugins: PluginOption = None, output: FormatOption = Format.TEXT) -> None:
    """List the lint rules."""
    common.show(VIEWS[output](available_rules(plugins or ())))
