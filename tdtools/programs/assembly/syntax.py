"""Splits assembly text into lines and items, and reads the lines that begin with a keyword."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tdtools import wording
from tdtools.documents import text_of
from tdtools.errors import BuildError, FormatError, did_you_mean
from tdtools.files import Input
from tdtools.programs.containers.anec.write import LAYOUT_KEYS
from tdtools.programs.registers.fields import WORD_BYTES

MAX_LINE_BYTES = 1 << 16
MAX_GAP_BYTES = 1 << 20
_MAX_SIZE = (1 << 63) - 1

_STRING = r'"(?:\\.|[^"\\])*"'
_ITEM = re.compile(rf'\s*(?:#.*|((?:{_STRING}|[^\s#"=]++|\s*+=\s*+)++)|("))')
_SPACED_KEY = re.compile(r'^([^"=\s]*)\s*=\s*')
_KEY = re.compile(r"([\w\[\]]+)=(.*)")
_STRAY_QUOTE = re.compile("\"|^['`\u2018\u201c\u201e]")
_REGION_KEYS = ("slot", "size", "offset", "section")
# Each directive, with the least and the most plain words that follow it, and its keys.
DIRECTIVES: Mapping[str, tuple[int, int, Sequence[str]]] = {
    "format_version": (1, 1, ()),
    "target": (1, 1, ()),
    "compiler": (1, MAX_LINE_BYTES, ()),
    "layout": (0, 0, LAYOUT_KEYS),
    "procedure": (1, 1, ("segment", "opener", "gap")),
    **dict.fromkeys(
        ("input", "output"), (0, 1, ("type", "shape", "strides", "procedure", *_REGION_KEYS))
    ),
    "scratch": (0, 0, _REGION_KEYS),
    "weights": (0, 1, ("start", "sha256", *_REGION_KEYS)),
    "tensor": (1, 1, ("type", "shape", "strides")),
    "task": (0, 1, ("src1", "src2", "dst", "layer", "gap", "last")),
    "kernel": (1, 1, ("bias", "table")),
    "table": (1, 1, ()),
    "packets": (0, MAX_LINE_BYTES, ()),
}


@dataclass(frozen=True)
class Directive:
    """A line that begins with a keyword. Its other items are plain words, or KEY=VALUE."""

    keyword: str
    words: Sequence[str]
    pairs: Sequence[tuple[str, str]]

    def text(self, key: str, default: Any = None) -> Any:
        values = [value for name, value in self.pairs if name == key]
        if len(values) > 1:
            raise BuildError(f"{key} is given twice")
        return values[0] if values else default

    def number(self, key: str, default: Any = None, most: int = _MAX_SIZE) -> Any:
        text = self.text(key)
        return default if text is None else _number(key, text, most)

    def choice(self, key: str, choices: Mapping[str, Any], default: Any) -> Any:
        text = self.text(key)
        if text is not None and text.lower() not in choices:
            raise BuildError(f"{key} must be {_choices([*choices])}, not {text}")
        return default if text is None else choices[text.lower()]

    def four(self, key: str, separator: str) -> tuple[int, ...] | None:
        """Return a shape or its strides."""
        if (text := self.text(key)) is None:
            return None
        parts = text.lower().replace("×", "x").split(separator)
        if len(parts) != 4:
            raise BuildError(
                f"{key} must be four numbers, as in {separator.join('NCHW')}, not {text}"
            )
        return tuple(_number(key, part, (1 << 64) - 1) for part in parts)

    def gap(self) -> Any:
        gap = self.number("gap", most=MAX_GAP_BYTES)
        if gap and gap % WORD_BYTES:
            raise BuildError(f"gap must be a multiple of {WORD_BYTES}, not {gap}")
        return gap


def _choices(names: Sequence[str]) -> str:
    """Return keys as a list in prose, with one entry for all the keys that renumber a slot."""
    distinct = dict.fromkeys(re.sub(r"^slot\d+", "slotN", name) for name in names)
    return wording.listing([*distinct], "or")


def _number(key: str, text: str, most: int) -> int:
    if re.fullmatch(r"0x[0-9a-f]{1,40}|[0-9]{1,40}", text, re.IGNORECASE):
        if (number := int(text, 10 if text.isdecimal() else 16)) <= most:
            return number
        raise BuildError(f"{key} may be at most {most:#x}, not {text}")
    raise BuildError(f"{key} must be a whole number, not {text or 'empty'}")


def items_of(line: bytes) -> list[str]:
    """Return a line's items, without its comment. Quotes keep spaces and # inside an item."""
    if len(line) > MAX_LINE_BYTES:
        raise BuildError(f"it is longer than {wording.byte_size(MAX_LINE_BYTES)}, the limit")
    try:
        text = text_of(line).strip()
    except FormatError:
        raise BuildError("it is not UTF-8 text; save the file as UTF-8") from None
    items = []
    for item, quote in _ITEM.findall(text):
        if quote:
            raise BuildError("a quote is not closed")
        if item:
            items.append(_SPACED_KEY.sub(r"\1=", item, 1) if item.split()[1:] else item)
    return items


def _unquoted(text: str) -> str:
    if not text.startswith('"') and _STRAY_QUOTE.search(text):
        raise BuildError(f'{text} has a stray quote; put a whole name in plain ones, as in "a b"')
    try:
        word = str(json.loads(text)) if text.startswith('"') else text
    except ValueError:
        raise BuildError(
            f"{text} is no string: write a backslash as two, and quote all of it"
        ) from None
    if re.search("[\0\ud800-\udfff]", word):
        raise BuildError(f"{word!a} has a character that no name or path can have")
    return word


def read_directive(items: Sequence[str]) -> Directive:
    keyword, _, joined = items[0].partition("=")
    if (keyword := keyword.lower()) not in DIRECTIVES:
        hint = did_you_mean(keyword, DIRECTIVES) or "; write a value as NAME=VALUE"
        raise BuildError(f"{keyword} is no directive{hint}")
    least, most, keys = DIRECTIVES[keyword]
    words, pairs = [_unquoted(joined)] if joined else [], []
    for item in items[1:]:
        if keys and (match := _KEY.fullmatch(item)):
            if (key := match[1].lower()) not in keys:
                hint = did_you_mean(key, keys) or f"; it takes {_choices(keys)}"
                raise BuildError(f"{keyword} has no key {key}{hint}")
            pairs.append((key, _unquoted(match[2])))
        else:
            words.append(_unquoted(item))
    if len(words) < least:
        raise BuildError(f"{keyword} needs a value after it")
    if len(words) > most:
        hint = f"; write KEY=VALUE, where KEY is {_choices(keys)}" if keys else ""
        raise BuildError(f"{keyword} does not take {words[most]}{hint}")
    return Directive(keyword, words, pairs)


def lines_of(file: Input) -> Iterator[bytes]:
    """Yield a file's lines. One that is too long is yielded as soon as that shows."""
    rest, offset = b"", 0
    while chunk := file.read(offset, MAX_LINE_BYTES):
        offset += len(chunk)
        *lines, rest = (rest + chunk).splitlines(keepends=True)
        yield from lines
        if len(rest) > MAX_LINE_BYTES:
            break
    yield rest
