"""The errors that tdtools raises on purpose, and how they suggest a name."""

from collections.abc import Iterable


class Error(Exception):
    """The base of every error of tdtools. Its text is one line, fit to show to a user."""


class FormatError(Error):
    """A file is not what it should be. `offset` is None if no one place is at fault."""

    def __init__(self, cause: str, offset: int | None = None, path: str | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.offset = offset
        self.path = path

    def __str__(self) -> str:
        return self.message if self.path is None else f"{self.path}: {self.message}"

    @property
    def message(self) -> str:
        """The offset and the cause, without the path."""
        return self.cause if self.offset is None else f"at offset {self.offset:#x}: {self.cause}"


class SchemaError(Error):
    """A register map is invalid, or there is none of that name."""


class BuildError(Error, ValueError):
    """A name or value cannot be encoded."""


class RunError(Error):
    """A program, or its weights, cannot be computed as far as tdtools understands the engine."""


class RuleError(Error):
    """A lint rule raised an exception, which is this one's `__cause__`."""


class UsageError(Error, ValueError):
    """Some arguments or settings cannot be obeyed."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a clause to end a message with, or "" if no known name is close."""
    from difflib import get_close_matches

    close = get_close_matches(name, list(known), n=3)
    return f"; did you mean {' or '.join(close)}?" if close else ""
