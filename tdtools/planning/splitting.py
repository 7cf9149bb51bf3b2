"""`tdtools split`, from one package to another."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tdtools.errors import UsageError
from tdtools.files import unreadable
from tdtools.models.coreml.folders import size_of, write_folder
from tdtools.models.coreml.packages import SUFFIX, open_package
from tdtools.notch.splits import Axis
from tdtools.planning.rewriting import rewrite
from tdtools.planning.saving import Progress, gather_weights, save
from tdtools.planning.survey import Site, Unsized, survey


class Outcome(NamedTuple):
    """`sites` are all the package's layers. `output_bytes` is None after a dry run, and
    `is_written` is also false if the output was there already."""

    path: str
    output: Path | None
    sites: Sequence[Site]
    unsized: Sequence[Unsized]
    input_bytes: int
    output_bytes: int | None = None
    is_written: bool = False

    @property
    def is_complete(self) -> bool:
        return not self.unsized and not any(site.advice.reason for site in self.sites)


def split_package(
    path: str, output: Path | None, axis: Axis, dry_run: bool, progress: Progress
) -> Outcome:
    """A package with nothing to split is copied as it is."""
    package = open_package(path)
    if output:
        _check_output(path, output)
    found = survey(package, axis)
    with package.interpreting():
        weights = gather_weights(package, rewrite(found.sites))
    try:
        outcome = Outcome(path, output, found.sites, found.unsized, size_of(package.path))
    except OSError as error:
        raise unreadable(error.filename, error) from error
    if dry_run or not output:
        return outcome

    def fill(folder: Path) -> None:
        save(package, weights, folder, progress)
        if any(site.advice.pieces for site in found.sites):
            spec = package.spec.SerializeToString(deterministic=True)
            (folder / package.spec_file).write_bytes(spec)

    is_written = write_folder(output, fill)
    return outcome._replace(output_bytes=size_of(output), is_written=is_written)


def _check_output(path: str, output: Path) -> None:
    if output.suffix.lower() != SUFFIX:
        raise UsageError(f"{output}: the output's name must end in {SUFFIX}")
    if Path(os.path.realpath(output)).is_relative_to(os.path.realpath(path)):
        raise UsageError(f"{output}: the output cannot be the input, or inside it")
