"""Fits a chip's profile to measured times."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tdtools.errors import UsageError, how_to_install
from tdtools.files import Source, writing
from tdtools.notch.profiles import profile_toml
from tdtools.timing.fit.result import Fit
from tdtools.timing.table import read_table


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of NumPy or SciPy into a message that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        cause = f"this command needs NumPy and SciPy, and {error.name} is missing"
        raise UsageError(cause + how_to_install(extra)) from None


def fit(source: Source) -> Fit:
    """Return what a CSV file of timings says of its chip."""
    with needing_extra("fit"):
        from tdtools.timing.fit.fitting import fit_table

    return fit_table(read_table(source))


def save_profile(result: Fit, path: Path) -> Path | None:
    """Write a fit's profile and return its path, or return None if the verdict is unknown."""
    if (profile := result.profile()) is None:
        return None
    with writing(path, inputs=[result.path]) as file:
        file.write(profile_toml(profile).encode(errors="replace"))
    return path
