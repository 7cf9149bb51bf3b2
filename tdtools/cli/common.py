"""The options, messages and exit statuses that commands share."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import typer

from tdtools.errors import Error
from tdtools.output.json import write_json
from tdtools.output.terminal import Line, Styled, write_lines
from tdtools.severity import FailLevel

CLEAN, FOUND, TROUBLE = 0, 1, 2

Item = TypeVar("Item")
View = str | Mapping[str, Any] | Iterable[Line]


FORMAT = typer.Option("--format", help="How to print the result.")
FormatOption = Annotated[Literal["text", "json"], FORMAT]
ReportFormatOption = Annotated[Literal["text", "json", "html"], FORMAT]
FailOnOption = Annotated[
    FailLevel | None,
    typer.Option("--fail-on", help="The least severity for exit status 1.  [default: warning]"),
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


def conclude(warnings: Iterable[str] = (), errors: Sequence[str] = (), *, found: bool) -> NoReturn:
    """Print the warnings and errors last, where a long listing cannot hide them, and exit."""
    for warning in warnings:
        warn(warning)
    for error in errors:
        complain(error)
    raise typer.Exit(TROUBLE if errors else FOUND if found else CLEAN)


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
