"""Finds every layer of a package, and decides what to do with it."""

import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import lcm
from pathlib import Path
from typing import NamedTuple

from tdtools.coreml import constants, mil
from tdtools.coreml.constants import Constant, UncuttableError
from tdtools.coreml.layers import Dense, UnsizedError, recognise
from tdtools.coreml.library import Message
from tdtools.coreml.packages import Package, open_package
from tdtools.errors import FormatError
from tdtools.planning.plans import Advice, Kind, Plan, advise
from tdtools.planning.splits import Axis

Place = tuple[str, int]


class Site(NamedTuple):
    """A layer, at `position` in a `block` of the function's `definition`. `source` is the variable
    that holds its activations."""

    name: str
    function: str
    definition: Message
    block: Message
    position: int
    source: Message
    dense: Dense
    advice: Advice

    @property
    def place(self) -> Place:
        return constants.bulk_of(self.dense.weight).place


class Unsized(NamedTuple):
    name: str
    function: str
    reason: str


@dataclass
class Survey:
    """`readers` are the operations, other than the `sites`, that read each literal."""

    axis: Axis
    sites: list[Site] = field(default_factory=list)
    unsized: list[Unsized] = field(default_factory=list)
    readers: dict[Place, str] = field(default_factory=dict)


def survey(package: Package, axis: Axis) -> Survey:
    found = Survey(axis)
    try:
        for name, function in sorted(package.spec.mlProgram.functions.items()):
            inputs = {variable.name: variable for variable in function.inputs}
            for body in mil.bodies(function):
                _visit(found, name, function, body, ChainMap(), ChainMap(inputs))
    except (LookupError, ValueError) as error:
        cause = f"its program is malformed ({type(error).__name__}: {error})"
        raise FormatError(cause, path=str(package.path)) from error
    found.sites = list(_without_second_copies(found))
    return found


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


def _visit(
    found: Survey,
    function: str,
    definition: Message,
    block: Message,
    known: ChainMap[str, Constant],
    variables: ChainMap[str, Message],
) -> None:
    def note_reader(names: Iterable[str], reader: str) -> None:
        for name in filter(known.__contains__, names):
            found.readers.setdefault(constants.bulk_of(known[name]).place, reader)

    variables.update((variable.name, variable) for variable in block.inputs)
    for position, op in enumerate(block.operations):
        variables.update((variable.name, variable) for variable in op.outputs)
        for inner in op.blocks:
            _visit(found, function, definition, inner, known.new_child(), variables.new_child())
        if results := constants.results(op, known):
            known.update(results)
            continue
        try:
            dense = recognise(op, known)
        except UnsizedError as error:
            dense = None
            found.unsized.append(Unsized(mil.name_of(op), function, str(error)))
        if dense:
            source = variables[op.inputs[dense.source].arguments[0].name]
            advice = _advise(op, dense, found.axis)
            place = function, definition, block, position
            found.sites.append(Site(mil.name_of(op), *place, source, dense, advice))
        else:
            note_reader(mil.names_read(op), f"a {op.type} operation")
    note_reader(block.outputs, "an output")


def _advise(op: Message, dense: Dense, axis: Axis) -> Advice:
    advice = advise(dense.layer, axis)
    if op.type == "conv_transpose":
        return advice.refused("a conv_transpose cannot be rewritten")
    if dense.groups > 1:
        return advice.refused(f"a convolution with {dense.groups} groups cannot be rewritten")
    try:
        block = constants.block_size(dense.weight, dense.weight_axes[axis])
        if axis == "out" and "bias" in op.inputs:
            if not dense.bias:
                raise UncuttableError("its bias is not a constant")
            block = lcm(block, constants.block_size(dense.bias, 0))
    except UncuttableError as error:
        return advice.refused(str(error))
    return advise(dense.layer, axis, block)


def _without_second_copies(found: Survey) -> Iterator[Site]:
    """A weight is cut only if all that read it want the same pieces."""
    cuts = defaultdict(set)
    for site in found.sites:
        pieces, axis = site.advice.pieces, site.dense.weight_axes[found.axis]
        cuts[site.place].add(pieces and (pieces, constants.bulk_axis(site.dense.weight, axis)))
    for site in found.sites:
        reader = "a layer that needs other pieces" if len(cuts[site.place]) > 1 else None
        if site.advice.pieces and (reader := found.readers.get(site.place, reader)):
            reason = f"it shares its weights with {reader}, so they would be stored twice"
            site = site._replace(advice=site.advice.refused(reason))
        yield site
