"""The entry point. Whatever goes wrong ends as one line and exit status 2."""

import gc
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from tdtools.cli import commands
from tdtools.cli.common import TROUBLE, complain
from tdtools.errors import Error

_INTERRUPTED = 128 + signal.SIGINT
_FIRST_IN_HELP = ("lint", "plan", "split", "info", "tasks", "dump", "diff")


def make_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """With only the command that `arguments` name, if they name one: imports take time."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_overview)
    found = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    names = [name for name in dict.fromkeys([*_FIRST_IN_HELP, *found]) if name in found]
    for name in [name for name in names if name in arguments[:1]] or names:
        app.command(name)(import_module(f"{commands.__name__}.{name}").run)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tdtools {version('ane-tdtools')}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Decode, diff and lint Apple Neural Engine programs (.hwx).

    Exit status 0: nothing found, or the same. 1: findings, or differences. 2: trouble.
    """


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        try:
            make_app(arguments)(list(arguments), prog_name="tdtools")
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else TROUBLE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (Error, OSError) as error:
        complain(str(error))
    except MemoryError:
        complain("out of memory")
    except Exception as error:
        if os.environ.get("TDTOOLS_TRACEBACK"):
            raise
        complain(f"a bug in tdtools: {error!r}; set TDTOOLS_TRACEBACK=1 to see where")
    return TROUBLE


def main() -> None:
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Tasks are many small objects without cycles, which the collector would visit again and again.
    gc.set_threshold(200_000, 50, 100)
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # a full disk, which `run` has reported: Python must not try again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
