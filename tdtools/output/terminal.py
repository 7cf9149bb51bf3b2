"""Lines of text for a terminal. `write_lines` prints all of them, and escapes their text."""

import io
import os
import shutil
import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple, TextIO

_CODES = {
    "heading": "1",
    "dim": "2",
    "error": "1;31",
    "warning": "1;33",
    "note": "36",
    "good": "32",
}
_MAX_COLUMN_WIDTH = 60
_MAX_PARAGRAPH_WIDTH = 100


class Styled(NamedTuple):
    """A piece of text with the name of its style."""

    text: str
    style: str


class Rendered(NamedTuple):
    """Whole lines that a view has already escaped, coloured and terminated, to save time."""

    text: str


Span = str | Styled
Line = Span | list[Span] | Rendered


def printable(text: str) -> str:
    """Return text with escapes for its control characters, which a file's names may hold."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def has_colour(stream: TextIO) -> bool:
    """Return whether `stream` is a terminal whose user wants colour."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painted(text: str, style: str, colour: bool) -> str:
    """Return `text` between the escape codes of a style, if `colour` is on."""
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if colour else text


def write_lines(lines: Iterable[Line], stream: TextIO) -> None:
    """Write lines with control characters escaped, and in colour if the stream takes it."""
    colour = has_colour(stream)

    def show(span: Span) -> str:
        if isinstance(span, str):
            return printable(span)
        return painted(printable(span.text), span.style, colour)

    for line in lines:
        if isinstance(line, Rendered):
            stream.write(line.text)
        else:
            text = "".join(map(show, line)) if isinstance(line, list) else show(line)
            stream.write(text.rstrip(" ") + "\n")


def as_text(lines: Iterable[Line]) -> str:
    """Return lines as they are written to a file."""
    write_lines(lines, text := io.StringIO())
    return text.getvalue().removesuffix("\n")


def column_width(lengths: Iterable[int]) -> int:
    """Return the width of a column. Very long cells do not count, and overflow it."""
    return max((length for length in lengths if length <= _MAX_COLUMN_WIDTH), default=0)


def table(
    rows: Sequence[Sequence[Span]], *, right: Container[int] = (), indent: str = ""
) -> Iterator[list[Span]]:
    """Yield rows in aligned columns, with those in `right` aligned to the right.

    A row's last cell may be of any length.
    """
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row):
            size = len(plain_text(cell))
            overflows = column == len(row) - 1 and column not in right
            if size > widths.get(column, 0) and size <= _MAX_COLUMN_WIDTH and not overflows:
                widths[column] = size
    for row in rows:
        line: list[Span] = [indent]
        for column, cell in enumerate(row):
            padding = " " * (widths.get(column, 0) - len(plain_text(cell)))
            line += [padding, cell, "  "] if column in right else [cell, padding + "  "]
        yield line


def titled_table(title: Styled, rows: Sequence[Sequence[Span]]) -> Iterator[Line]:
    """Yield an indented table, with the title in the blank start of its first row if it fits."""
    first, *rest = table(rows, indent="  ")
    filled = next((n for n, span in enumerate(first) if plain_text(span).strip()), 0)
    gap = sum(len(plain_text(span)) for span in first[:filled]) - len(plain_text(title))
    if gap >= 2:
        yield [title, " " * gap, *first[filled:]]
    else:
        yield title
        yield first
    yield from rest


def headings(*names: str) -> list[Span]:
    """Return the first row of a table."""
    return [Styled(name, "heading") for name in names]


def paragraph(text: str, indent: str = "") -> list[str]:
    """Return text as lines that fit the terminal, if there is one."""
    width = min(shutil.get_terminal_size((_MAX_PARAGRAPH_WIDTH, 0)).columns, _MAX_PARAGRAPH_WIDTH)
    return textwrap.wrap(
        printable(text),
        max(width, 40),
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def plain_text(span: Span) -> str:
    """Return a span's text as it is printed, without its style."""
    return printable(span if isinstance(span, str) else span.text)
