"""Writes the one JSON object of a command."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

FORMAT_VERSION = 1


class RawJson(str):
    """An item of a streamed array that a view has already encoded as JSON, to save time."""


def json_members(values: Mapping[str, Any]) -> str:
    """Return an object as JSON without its braces, to be joined into an `RawJson`."""
    return json.dumps(values)[1:-1] if values else ""


def write_json(document: Mapping[str, Any], stream: TextIO) -> None:
    """Write a document. An iterator becomes an array with one item per line, and is streamed."""
    stream.write(f'{{"format_version": {FORMAT_VERSION}')
    for key, value in document.items():
        stream.write(f",\n {json.dumps(key)}: ")
        if isinstance(value, Iterator):
            stream.write("[")
            for position, item in enumerate(value):
                text = item if isinstance(item, RawJson) else json.dumps(item)
                stream.write(f"{',' if position else ''}\n  {text}")
            stream.write("]")
        else:
            stream.write(json.dumps(value))
    stream.write("}\n")
