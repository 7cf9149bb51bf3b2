"""The short tables that a notebook shows."""

from collections.abc import Iterable, Sequence
from html import escape

from tdtools.output.terminal import printable

MAX_ROWS = 20


def html_table(
    caption: str,
    headings: Sequence[str],
    rows: Sequence[Sequence[object]],
    rest: str = "",
    notes: Sequence[str] = (),
) -> str:
    """Return the first rows, under a caption and notes. `rest` stands for rows not given."""

    def line(tag: str, cells: Iterable[object]) -> str:
        style = 'style="text-align: left"'
        return f"<tr>{''.join(f'<{tag} {style}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"

    body = [line("td", row) for row in rows[:MAX_ROWS]]
    if rest := rest or more(len(rows)):
        body.append(f'<tr><td colspan="{len(headings)}">{rest}</td></tr>')
    lines = [f"<b>{_text(caption)}</b>", *map(_text, notes[:MAX_ROWS]), more(len(notes))]
    head = f"<thead>{line('th', headings)}</thead>" if rows else ""
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br/>".join(filter(None, lines))}</p>'
        f"<table>{head}<tbody>{''.join(body)}</tbody></table></div>"
    )


def more(count: int) -> str:
    return f"and {count - MAX_ROWS:,} more" if count > MAX_ROWS else ""


def _text(value: object) -> str:
    return escape(printable(str(value)))
