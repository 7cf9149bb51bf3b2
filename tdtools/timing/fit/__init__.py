"""Fits a chip's profile to measured times."""

import re
from pathlib import Path

from tdtools.extras import needing_extra
from tdtools.files import CHUNK, Input, Source, reading
from tdtools.notch.profiles import profile_toml
from tdtools.saving import OutputKind, writing
from tdtools.timing.fit.result import Fit
from tdtools.timing.table import TimingTable, read_table, table_in


def fit(source: Source) -> Fit:
    """Return what a CSV file of timings says of its chip."""
    return _fit(read_table(source))


def fit_and_save(source: Source, path: Path) -> tuple[Fit, Path | None]:
    """Return the fit and the path of its profile, which an unknown verdict does not write."""
    with reading(source) as timings:
        result = _fit(table_in(timings))
        if (profile := result.profile()) is None:
            return result, None
        with writing(path, OutputKind("a chip profile", ".toml", _is_profile), [timings]) as file:
            file.write(profile_toml(profile).encode(errors="replace"))
    return result, path


def _is_profile(file: Input) -> bool:
    return bool(re.search(rb"(?m)^\s*verdict\s*=", file.read(0, CHUNK)))


def _fit(table: TimingTable) -> Fit:
    with needing_extra("fit", "fit"):
        from tdtools.timing.fit.fitting import fit_table

    return fit_table(table)
