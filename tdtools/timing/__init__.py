"""Fits a chip's profile to measured times, and times models on a Mac."""

from pathlib import Path

from tdtools.errors import UsageError
from tdtools.files import Source, writing
from tdtools.notch.profiles import profile_toml
from tdtools.timing.results import Fit
from tdtools.timing.tables import read_table


def fit(source: Source) -> Fit:
    """Return what a CSV file of timings says of its chip. This is what loads NumPy and SciPy."""
    try:
        from tdtools.timing.fitting import fit_table
    except ModuleNotFoundError as error:
        raise UsageError(
            f"fitting needs NumPy and SciPy, and {error.name} is missing;"
            " in tdtools' folder, run: pip install '.[fit]'"
        ) from None
    return fit_table(read_table(source))


def save_profile(result: Fit, path: Path) -> Path | None:
    """Write a fit's profile and return its path, or return None if the verdict is unknown."""
    if (profile := result.profile()) is None:
        return None
    with writing(path, inputs=[result.path]) as file:
        file.write(profile_toml(profile).encode(errors="replace"))
    return path
