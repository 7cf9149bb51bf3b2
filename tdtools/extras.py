"""Imports the optional packages, and keeps their chatter off the terminal."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from tdtools.errors import UsageError


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Turn a failed import into a message that says how to install the extra that `what` needs."""
    try:
        yield
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        cause = f"{error.name} is missing" if is_missing else f"it fails to load ({error})"
        raise UsageError(
            f"{what} needs the extra {extra}, and {cause}; in tdtools' folder, run:"
            f" pip install '.[{extra}]' (with pipx: pipx install --force '.[{extra}]')"
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Hide a library's log, warnings and progress bars."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
