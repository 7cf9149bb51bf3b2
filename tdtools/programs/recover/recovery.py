"""Reads a library's accessors, version by version."""

from collections.abc import Sequence
from dataclasses import dataclass

from tdtools import wording
from tdtools.errors import UsageError
from tdtools.programs.descriptors.generations import checked_catalog, schema_in
from tdtools.programs.recover.library import read_library
from tdtools.programs.recover.readings import Agreement, Reading, read_accessor
from tdtools.programs.registers.catalog import Catalog, Overlays
from tdtools.programs.registers.maps import RegisterMap


@dataclass(frozen=True)
class VersionReadings:
    """The accessors of one descriptor version, in the order of their fields."""

    number: int
    schema: RegisterMap | None
    readings: Sequence[Reading]

    @property
    def counts(self) -> dict[Agreement, int]:
        return {verdict: sum(r.verdict is verdict for r in self.readings) for verdict in Agreement}


@dataclass(frozen=True)
class Recovery:
    """What was read from a library, for each descriptor version that was asked for."""

    path: str
    architecture: str
    versions: Sequence[VersionReadings]

    @property
    def all_agree(self) -> bool:
        return all(r.verdict is Agreement.AGREES for v in self.versions for r in v.readings)


def recover(
    path: str, *, target: str | None = None, td_version: int | None = None, overlays: Overlays = ()
) -> Recovery:
    """Read the accessors of the version that `target` or `td_version` names, or else of all."""
    known = checked_catalog(overlays)
    schemas = _schemas_by_version(known, target)
    wanted = next(iter(schemas)) if target is not None else td_version
    library = read_library(path)
    present = sorted({accessor.version for accessor in library.accessors})
    if wanted is not None and wanted not in present:
        raise UsageError(
            f"{path}: it has no accessors of version {wanted},"
            f" only of {wording.listing([str(number) for number in present])}"
        )

    def version(number: int) -> VersionReadings:
        schema = schemas.get(number)
        readings = [
            read_accessor(a, library.code, schema) for a in library.accessors if a.version == number
        ]
        readings.sort(key=lambda r: (r.field is None, r.field or (), not r.accessor.sets))
        return VersionReadings(number, schema, readings)

    numbers = present if wanted is None else [wanted]
    return Recovery(path, library.architecture, [version(number) for number in numbers])


def _schemas_by_version(known: Catalog, target: str | None) -> dict[int, RegisterMap]:
    """Return the map of `target`, or else of each generation, by its descriptor version.

    If a user's generation has the version of a shipped one, the user's map is returned.
    """
    if target is None:
        in_order = sorted(known.targets, key=lambda name: known.files.index(known.targets[name]))
        schemas = [schema_in(known, name) for name in in_order]
        return {schema.td_version: schema for schema in schemas if schema.td_version is not None}
    schema = schema_in(known, known.resolve(target))
    if schema.td_version is None:
        raise UsageError(
            f"the descriptor version of {schema.target} is not known;"
            " give its td_version in a --schema file, or use --td-version"
        )
    return {schema.td_version: schema}
