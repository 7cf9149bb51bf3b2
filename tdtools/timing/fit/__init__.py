"""Fits a chip's profile to measured times."""

from pathlib import Path

from tdtools.extras import needing_extra
from tdtools.files import Source, writing
from tdtools.notch.profiles import profile_toml
from tdtools.timing.fit.result import Fit
from tdtools.timing.table import read_table


def fit(source: Source) -> Fit:
    """Return what a CSV file of timings says of its chip."""
    with needing_extra("fit", "fit"):
        from tdtools.timing.fit.fitting import fit_table

    return fit_table(read_table(source))


def save_profile(result: Fit, path: Path) -> Path | None:
    """Write a fit's profile and return its path, or return None if the verdict is unknown."""
    if (profile := result.profile()) is None:
        return None
    with writing(path, inputs=[result.path]) as file:
        file.write(profile_toml(profile).encode(errors="replace"))
    return path
