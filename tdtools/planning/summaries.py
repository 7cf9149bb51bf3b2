"""A package's layers as the rows of a plan."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.models.coreml.packages import open_package
from tdtools.notch.splits import Axis
from tdtools.planning.plans import Advice, Kind, Plan
from tdtools.planning.survey import Place, Site, survey


def plan_package(path: str, axis: Axis) -> Plan:
    """What is wrong with the package is among the plan's errors, so that others are still read."""
    try:
        found = survey(open_package(path), axis)
    except FormatError as error:
        inner = (
            f"{Path(error.path).name}: " if error.path and Path(error.path) != Path(path) else ""
        )
        return Plan(path, errors=[inner + error.message])
    errors = [
        f"{name} in {function} was not checked: {why}" for name, function, why in found.unsized
    ]
    return Plan(path, kinds_of(found.sites), errors=errors)


def kinds_of(sites: Iterable[Site]) -> list[Kind]:
    """Layers of one shape whose names differ only in numbers. A weight that several functions
    share counts once."""
    names: dict[tuple[str, Advice], list[str]] = defaultdict(list)
    first_function: dict[tuple[Place, Advice], str] = {}
    for site in sites:
        if first_function.setdefault((site.place, site.advice), site.function) == site.function:
            names[re.sub(r"\d+", "0", site.name), site.advice].append(site.name)
    return [Kind(_pattern(group), len(group), advice) for (_, advice), group in names.items()]


def _pattern(names: list[str]) -> str:
    """With * for each number that varies."""
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
