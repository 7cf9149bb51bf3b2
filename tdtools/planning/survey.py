"""Finds every layer of a package, and decides what to do with it."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import lcm
from typing import NamedTuple

from tdtools.models.coreml import constants, mil
from tdtools.models.coreml.constants import Constant, UncuttableError
from tdtools.models.coreml.layers import Dense, UnsizedError, recognise
from tdtools.models.coreml.library import Message
from tdtools.models.coreml.packages import Package
from tdtools.notch.splits import Axis
from tdtools.planning.plans import Advice, advise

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
    with package.interpreting():
        for name, function in sorted(package.spec.mlProgram.functions.items()):
            inputs = {variable.name: variable for variable in function.inputs}
            for body in mil.bodies(function):
                _visit(found, name, function, body, ChainMap(), ChainMap(inputs))
    found.sites = list(_without_second_copies(found))
    return found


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
            note_reader(mil.names_read(op), f"the operation {op.type}")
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
