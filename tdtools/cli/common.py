"""The options, messages and exit statuses that commands share."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, NoReturn, TypeVar

import typer

from tdtools.errors import Error
from tdtools.output.json import write_json
from tdtools.output.terminal import Line, Styled, write_lines
from tdtools.programs.load import load_partial
from tdtools.programs.program import Program

CLEAN, FOUND, TROUBLE = 0, 1, 2

Item = TypeVar("Item")
View = str | Mapping[str, Any] | Iterable[Line]
# A command's views, by the name of their format.
Views = Mapping[str, Callable[..., View]]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class ReportFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    HTML = "html"


FileArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="A .hwx or .anec file, or - for standard input.")
]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
ReportFormatOption = Annotated[ReportFormat, typer.Option("--format", help="How to print it.")]
RawOption = Annotated[
    str | None,
    typer.Option(
        "--raw", metavar="TARGET", help="Read a bare task stream of a target such as h14."
    ),
]
SchemaOption = Annotated[
    list[Path] | None,
    typer.Option("--schema", metavar="FILE.toml", help="Lay your own registers over a target's."),
]
TaskOption = Annotated[
    list[str] | None,
    typer.Option("--task", metavar="RANGE", help="Only these tasks, such as 3, 0-5 or 1,7-."),
]
FieldOption = Annotated[
    list[str] | None,
    typer.Option("--field", metavar="GLOB", help="Only these values, such as 'kernel_dma.*'."),
]
ChipOption = Annotated[
    str | None,
    typer.Option(
        "--chip",
        metavar="CHIP",
        help="The chip that you run on: a name such as m4-max, auto for this Mac, or a profile"
        " that `fit -o` wrote.  [default: m3]",
    ),
]
FailOnOption = Annotated[
    str | None,
    typer.Option(
        "--fail-on",
        metavar="LEVEL",
        help="The least severity for exit status 1: note, warning (default), error or never.",
    ),
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE.py", help="Load rules from a file, or a module by name."
    ),
]


def split_commas(options: Iterable[str] | None) -> tuple[str, ...]:
    """Return the items of an option that may be repeated, or hold several between commas."""
    return tuple(item.strip() for option in options or () for item in option.split(","))


def complain(message: str) -> None:
    write_lines([["tdtools: ", Styled("error", "error"), f": {message}"]], sys.stderr)


def warn(message: str) -> None:
    write_lines([["tdtools: ", Styled("warning", "warning"), f": {message}"]], sys.stderr)


def show(view: View) -> None:
    """Print what a view returned: a whole document, a JSON object, or lines for a terminal."""
    try:
        if isinstance(view, str):
            sys.stdout.write(view)
        elif isinstance(view, Mapping):
            write_json(view, sys.stdout)
        else:
            write_lines(view, sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write to standard output: {error.strerror or error}") from error


def lazy_view(name: str) -> Callable[..., View]:
    """Return a view, named "module:function", that is imported only when it is called."""
    return lambda *arguments, **options: resolve_name(name)(*arguments, **options)


def open_program(path: str, raw: str | None, overlays: Sequence[Path] | None) -> Program:
    """Decode as much of a file as can be. `finish` reports the rest."""
    return load_partial(path, raw=raw, schema=overlays or ())


def conclude(warnings: Iterable[str], errors: Sequence[str], *, found: bool) -> NoReturn:
    """Print the warnings and errors last, where a long listing cannot hide them, and exit."""
    for warning in warnings:
        warn(warning)
    for error in errors:
        complain(error)
    raise typer.Exit(TROUBLE if errors else FOUND if found else CLEAN)


def finish(*programs: Program, found: bool = False) -> NoReturn:
    """Conclude with the warnings and errors of these programs."""
    warnings = [f"{each.path}: {warning}" for each in programs for warning in each.warnings]
    conclude(warnings, [str(error) for each in programs for error in each.errors], found=found)


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield the items, with a progress bar on stderr if that is a terminal."""
    if total < 2 or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    # Refreshed by hand: a thread of its own would be forked into the workers.
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task(description, total=total)
        for item in items:
            yield item
            progress.update(bar, advance=1, refresh=True)
