"""HTML pages. `render` makes all of them, escapes their text and limits their size."""

import json
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import jinja2
from markupsafe import Markup

from tdtools import wording
from tdtools.output.terminal import printable

Item = TypeVar("Item")

MAX_PAGE_BYTES = 1_900_000
_TEMPLATES = Path(__file__).with_name("templates")
_MAX_ROWS = 2048
_MAX_TEXT_LENGTH = 600


class Excerpt(NamedTuple, Generic[Item]):
    """The start of a list, and how many items it leaves out."""

    shown: Sequence[Item]
    rest: int


def excerpt(items: Iterable[Item], limit: int) -> Excerpt[Item]:
    """Return the first `limit` items, but at least one, and the count of the others."""
    everything = list(items)
    shown = everything[: max(limit, 1)]
    return Excerpt(shown, len(everything) - len(shown))


def task_ranges(indices: Iterable[int | None]) -> Markup:
    """Return all these tasks for a page's filter, as in "0-3, 7". Markup is never truncated."""
    distinct = sorted({index for index in indices if index is not None})
    return Markup(wording.ranges(distinct, len(distinct)))


def render(
    template: Path, contents: Callable[[int], Mapping[str, Any]], data: object = None
) -> str:
    """Return a page. Its footer names the chip in the contents' "profile".

    `contents(budget)` keeps to about that many rows or dots, and counts what it leaves out. A row's
    size depends on the names in it, so the budget shrinks until the page fits. A page with `data`
    also has the script and style sheet of its own name. The data does not count towards its size.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalize,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["counted"] = wording.count
    environment.globals["wording"] = wording
    style = _asset(_TEMPLATES / "page.css")
    script = _asset(_TEMPLATES / "filter.js") + _asset(_TEMPLATES / "numbers.js")
    embedded = Markup()
    if data is not None:
        style += _asset(template.with_suffix(".css"))
        script += _asset(template.with_suffix(".js"))
        embedded = _embedded(data)
    digest = b64encode(sha256(script.encode()).digest()).decode()
    assets = {"style": style, "script": script, "script_digest": digest, "data": embedded}
    budget = _MAX_ROWS
    while True:
        page = environment.get_template(template.name).render(**assets, **contents(budget))
        # ASCII survives whatever encoding standard output has.
        page = page.encode("ascii", "xmlcharrefreplace").decode()
        if len(page) - len(embedded) <= MAX_PAGE_BYTES or budget == 1:
            return page
        budget //= 2


def _asset(path: Path) -> Markup:
    return Markup(path.read_text(encoding="ascii"))


def _embedded(data: object) -> Markup:
    """Return JSON that cannot end its script element. If it is long, it is deflated, in base64."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_PAGE_BYTES // 2:
        return Markup(b64encode(zlib.compress(text.encode())).decode())
    return Markup(text.replace("<", r"\u003c"))


def _finalize(value: object) -> object:
    return value if isinstance(value, Markup) or not isinstance(value, str) else as_text(value)


def as_text(value: str) -> str:
    """Escape control characters and truncate long text, which autoescaping does not."""
    rest = len(value) - _MAX_TEXT_LENGTH
    cut = f"… ({wording.count(rest, 'more character')})" if rest > 0 else ""
    return printable(value[:_MAX_TEXT_LENGTH]) + cut
