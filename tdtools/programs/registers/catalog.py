"""Finds the schema files: the shipped ones, and those that a user lays over them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from tdtools.documents import faults_in, parse_toml, toml_text
from tdtools.errors import SchemaError
from tdtools.programs.registers.overlays import Draft, Map, TomlTable, build_map, split_table

_SHIPPED = Path(__file__).parents[2] / "schemas"
if _SHIPPED.is_file():  # a clone without symlinks, as on Windows, has a file in place of the link
    _SHIPPED = _SHIPPED.parents[1] / "schemas"

Overlays = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_parse = cache(parse_toml)


@dataclass(frozen=True)
class SchemaFile:
    """The text of one schema file."""

    path: Path
    text: str = field(repr=False)
    by_user: bool = False

    @cached_property
    def settings(self) -> TomlTable:
        """The keys before the first table. Finding a generation need not parse every map."""
        with faults_in(self.path, SchemaError):
            top = re.split(r"^\s*\[\w", self.text, maxsplit=1, flags=re.MULTILINE)[0]
            return split_table(_parse(top))[0]


@dataclass(frozen=True)
class Catalog:
    """Schema files in order. One with a subtype defines a generation, named as the file is."""

    files: tuple[SchemaFile, ...]

    @cached_property
    def targets(self) -> dict[str, SchemaFile]:
        defining = [file for file in self.files if "subtype" in file.settings]
        return {f.path.stem.lower(): f for f in sorted(defining, key=_subtype)}

    def target_of(self, subtype: int) -> str | None:
        """Return a subtype's target. The last file wins: a user's map overrides a shipped one."""
        return {_subtype(file): name for name, file in self.targets.items()}.get(subtype)

    def resolve(self, name: str) -> str:
        """Return the target that `name` means. Variants such as h15g share their base's map."""
        names = {
            alias: t for t, f in self.targets.items() for alias in f.settings.get("aliases", ())
        }
        names |= {target: target for target in self.targets}
        found = names.get(name.lower()) or names.get(re.sub(r"(?<=\d)[a-z]$", "", name.lower()))
        if found is None:
            known = [
                f"{target} ({', '.join(chips)})" if (chips := f.settings.get("chips")) else target
                for target, f in self.targets.items()
            ]
            raise SchemaError(f"unknown target {name}; the targets are {', '.join(known)}")
        return found

    def amendments(self) -> Iterator[tuple[SchemaFile, str]]:
        """Return the files that amend a generation, each with that generation."""
        return ((f, self._parent(f)) for f in self.files if "subtype" not in f.settings)

    def load(self, target: str, map_class: type[Map]) -> Map:
        """Return a target's map, made from its ancestors' files, its own and its amendments."""
        draft = Draft()
        lineage = [self.targets[target]]
        while "extends" in lineage[0].settings:
            parent = self.targets[self._parent(lineage[0])]
            if parent in lineage:
                raise SchemaError(
                    f"{parent.path}: extends itself. A file with a subtype is a new generation,"
                    " named as the file is; to amend one, leave the subtype out"
                )
            lineage.insert(0, parent)
        lineage += [file for file, amended in self.amendments() if amended == target]
        for file in lineage:
            with faults_in(file.path, SchemaError):
                draft.lay(_parse(file.text), by_user=file.by_user)
        with faults_in(lineage[-1].path, SchemaError):
            return build_map(target, draft, map_class)

    def _parent(self, file: SchemaFile) -> str:
        with faults_in(file.path, SchemaError):
            return self.resolve(file.settings["extends"])


def overlay_paths(overlays: Overlays) -> list[str | os.PathLike[str]]:
    """Return the files that a `schema` argument names."""
    return [overlays] if isinstance(overlays, str | os.PathLike) else list(overlays)


def catalog(overlays: Overlays = ()) -> Catalog:
    """Return the catalog of the shipped files, followed by the user's."""
    files = [_read_overlay(Path(path)) for path in overlay_paths(overlays)]
    return Catalog((*_shipped().files, *files)) if files else _shipped()


def _read_overlay(path: Path) -> SchemaFile:
    from tdtools.programs.registers.keys import check_keys

    file = _read(path, by_user=True)
    with faults_in(path, SchemaError):
        check_keys(_parse(file.text))
    if "extends" not in file.settings:
        raise SchemaError(f'{path}: must begin with its target, as in extends = "h15"')
    return file


@cache
def _shipped() -> Catalog:
    """Return the shipped files. A test checks their keys, so that each run need not."""
    files = {path.stem: _read(path) for path in sorted(_SHIPPED.glob("*.toml"))}
    parents = {file.settings["extends"] for file in files.values() if "extends" in file.settings}
    if not files or not parents <= files.keys():
        raise SchemaError(
            f"this installation of tdtools is broken: register maps are missing from {_SHIPPED};"
            " install it again"
        )
    return Catalog(tuple(files.values()))


def _subtype(file: SchemaFile) -> int:
    return int(file.settings["subtype"])


def _read(path: Path, *, by_user: bool = False) -> SchemaFile:
    with faults_in(path, SchemaError):
        return SchemaFile(path, toml_text(path), by_user)
