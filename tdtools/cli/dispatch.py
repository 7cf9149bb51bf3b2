"""Finds and runs a command. Whatever goes wrong ends as one line and exit status 2."""

import os
import pkgutil
from collections.abc import Sequence
from copy import copy
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from tdtools.cli import commands
from tdtools.cli.common import TROUBLE, complain
from tdtools.errors import Error, UsageError

# The help lists the commands by what the user wants. One that is not named here comes last.
_SECTIONS = {
    "Make a model fast (Core ML, a checkpoint or a config)": ("plan", "split"),
    "Check a compiled program (.hwx, .anec)": ("lint", "diff"),
    "Read a program": ("info", "tasks", "dump", "query", "weights"),
    "Edit and run a program": ("set", "strip", "disasm", "asm", "convert", "run"),
    "Measure a chip, or read Apple's compiler": ("bench", "fit", "recover"),
}
_LAST_SECTION = "Reference"


class _SectionedGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        helps = {name: each.get_short_help_str(80) for name, each in self.commands.items()}
        listed = {name for names in _SECTIONS.values() for name in names}
        others = tuple(name for name in helps if name not in listed)
        width = max(map(len, helps))
        for title, names in {**_SECTIONS, _LAST_SECTION: others}.items():
            with formatter.section(title):
                formatter.write_dl([(n.ljust(width), helps[n]) for n in names if n in helps])


class _Command(TyperCommand):
    """A command that refuses two values for an option that takes one. Typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        collector = copy(self)
        collector.params = [copy(each) for each in self.params]
        options = (each for each in collector.params if isinstance(each, TyperOption))
        single = [option for option in options if not (option.multiple or option.is_flag)]
        for option in single:
            option.multiple = True
        given, _, _ = collector.make_parser(ctx).parse_args(list(args))
        for option in single:
            first, *others = dict.fromkeys(given.get(option.name or "") or [None])
            if others:
                name = option.opts[-1]
                raise UsageError(f"{name} takes one value, but is given {first} and {others[0]}")
        return super().parse_args(ctx, args)


def make_app(arguments: Sequence[str]) -> typer.Typer:
    """Return the application. Imports take time, so it has only the command that is named."""
    app = typer.Typer(
        cls=_SectionedGroup,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_overview)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [name for name in names if name in arguments[:1]] or names:
        app.command(name, cls=_Command)(import_module(f"{commands.__name__}.{name}").run)
    return app


def execute(app: typer.Typer, arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        app(list(arguments), prog_name="tdtools")
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # Typer gives it status 1
            raise stop.__context__ from None
        return stop.code if isinstance(stop.code, int) else TROUBLE
    except (Error, OSError) as error:
        complain(str(error))
    except MemoryError:
        complain("out of memory")
    except Exception as error:
        if os.environ.get("TDTOOLS_TRACEBACK"):
            raise
        complain(f"a bug in tdtools: {error!r}; set TDTOOLS_TRACEBACK=1 to see where")
    return TROUBLE


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tdtools {version('ane-tdtools')}", flush=True)
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Decode, diff and lint Apple Neural Engine programs, and fix the models that they come from.

    Exit status 0: nothing found, or the same. 1: findings, or differences. 2: trouble.
    """
