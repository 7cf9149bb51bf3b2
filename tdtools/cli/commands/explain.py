from typing import Annotated

import typer

from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import PluginOption, RawOption, SchemaOption, finish, open_program
from tdtools.errors import UsageError
from tdtools.programs.descriptors.generations import all_schemas, schema
from tdtools.programs.explain.lookup import explain
from tdtools.programs.explain.report import explain_json, explain_text
from tdtools.programs.lint.settings import available_rules
from tdtools.programs.selection import tasks_in


def run(
    what: Annotated[
        str,
        typer.Argument(
            metavar="WHAT",
            help="A rule, a field or register (or a glob), an address, an offset like TD+0x1f0,"
            " a chip like m4-max or its profile, or the word chips.",
        ),
    ],
    path: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="A file to look the value up in.")
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", metavar="TARGET", help="A generation, such as h15.")
    ] = None,
    index: Annotated[
        int | None,
        typer.Option("--task", min=0, metavar="N", help="The task of FILE.  [default: 0]"),
    ] = None,
    plugins: PluginOption = None,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = "text",
) -> None:
    """Explain a rule, a register, a field, an address, an offset or a chip."""
    if path is None and (raw or index is not None):
        raise UsageError("--raw and --task need a FILE")
    programs = [] if path is None else [open_program(path, raw, target, overlays)]
    chosen = schema(target, overlays or ()) if target else None
    task = None
    if programs:
        chosen = programs[0].schema
        (task,) = tasks_in(programs[0], [str(index or 0)])
    entries = explain(
        what, all_schemas(overlays or ()), available_rules(plugins or ()), chosen, task
    )
    common.show(explain_json(entries) if output == "json" else explain_text(entries, task, path))
    finish(*programs)
