"""Reads the text, TOML and JSON that users write, and checks a table against its keys' types."""

import json
import reprlib
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from tdtools.errors import Error, FormatError, UsageError, did_you_mean
from tdtools.files import reading

MAX_TOML_BYTES = 16 << 20
_WORDS = {str: "text", bool: "true or false", int: "an integer", tuple[str, ...]: "a list of text"}


@contextmanager
def _parsing(language: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FormatError(f"line {line} is not UTF-8 text; save the file as UTF-8") from error
    except RecursionError as error:
        raise FormatError(f"not {language}: it is nested too deeply") from error
    except ValueError as error:  # the parser's own, or Python's limit on the digits of a number
        raise FormatError(f"not {language}: {str(error).partition('; use sys.')[0]}") from error


def text_of(data: bytes) -> str:
    """Return the text of a UTF-8 file, which may begin with a byte order mark."""
    with _parsing("text"):
        return data.decode("utf-8-sig")


def parse_json(data: bytes) -> Any:
    with _parsing("JSON"):
        return json.loads(data)


def parse_toml(text: str) -> dict[str, Any]:
    with _parsing("TOML"):
        return tomllib.loads(text)


def toml_text(path: Path) -> str:
    with reading(path) as file:
        return text_of(file.whole(MAX_TOML_BYTES))


@contextmanager
def faults_in(path: Path, kind: type[Error]) -> Iterator[None]:
    """Turn whatever is wrong with a file of settings into an error of this kind that names it."""
    try:
        yield
    except Error as error:
        cause = error.message if isinstance(error, FormatError) else error
        raise kind(f"{path}: {cause}") from error.__cause__


def checked(table: Mapping[str, Any], types: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    """Return a table's values as the `types` of their keys, or raise UsageError.

    Messages put `where` before a key, and say what it wants in the words of the `description` in
    its type's msgspec.Meta, if there is one.
    """
    import msgspec  # slow to import, and most runs read no file of a user's

    values = {}
    for key, value in table.items():
        if key not in types:
            hint = did_you_mean(key, types) or f"; the keys here are {', '.join(types)}"
            raise UsageError(f"{where}{key}: unknown key{hint}")
        try:
            values[key] = msgspec.convert(value, types[key])
        except msgspec.ValidationError as error:
            wanted = _wanted(types[key])
            cause = f"must be {wanted}" if wanted else str(error)
            with suppress(ValueError):  # Python refuses to print a number of many digits
                cause += f", not {reprlib.repr(value)}"
            raise UsageError(f"{where}{key}: {cause}") from None
    return values


def bounded(kind: type, lowest: float, highest: float, step: int | None = None) -> Any:
    """Return the type of the numbers in a range, for `checked`."""
    from msgspec import Meta

    what = f"a multiple of {step}" if step else "an integer" if kind is int else "a number"
    words = f"{what} from {lowest:,} to {highest:,.0f}"
    return Annotated[kind, Meta(ge=lowest, le=highest, multiple_of=step, description=words)]


def _wanted(kind: Any) -> Any:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    return kind.__metadata__[0].description if get_origin(kind) is Annotated else _WORDS.get(kind)
