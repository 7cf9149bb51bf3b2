"""Follows each layer of a model into its split, and compares the devices that they run on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tdtools.models.coreml.mil import Function, Operation
from tdtools.timing.runtime import Devices
from tdtools.timing.tables import ENGINE

UNKNOWN = "unknown"


class Body(NamedTuple):
    """A function in one stage of a model. `layers` gives each layer's name by its result's."""

    function: Function
    layers: Mapping[str, str]
    devices: Mapping[str, str]

    def device(self, result: str) -> str:
        return self.devices.get(result, UNKNOWN)

    def operations(self) -> dict[str, Operation]:
        return {each.name: op for op in self.function.operations() for each in op.outputs}


class Move(NamedTuple):
    """A layer of A that was on the engine, and an operation in its place in B that is not."""

    layer: str
    operation: str
    device: str


def trusted(devices: Devices, stage: str, function: str) -> Mapping[str, str]:
    """Return the devices of a function's operations, or none if the plan may not have covered it.

    A compute plan is for the default function alone, and does not say which that is.
    """
    own = devices.get((stage, function), {})
    planned = [key for key, found in devices.items() if key[0] == stage and found]
    return own if len(planned) == 1 or ENGINE in own.values() else {}


def compare_devices(a: Body, b: Body) -> tuple[list[Move], bool]:
    """Return what left the engine, and whether every layer could be followed."""
    old, new = a.operations(), b.operations()
    pieces = {result: list(_pieces(result, old, new, b.layers)) for result in a.layers}
    # A model that was converted again has other names, so its layers are compared as a group.
    lost = [result for result, found in pieces.items() if not b.layers.keys() & found]
    claimed = {each for found in pieces.values() for each in found}
    strangers = [result for result in b.layers if result not in claimed]
    all_were_on = all(a.device(result) == ENGINE for result in lost)

    moves: dict[str, Move] = {}
    is_complete = UNKNOWN not in map(a.device, a.layers)
    for result in (each for each in a.layers if a.device(each) == ENGINE):
        is_lost = result in lost
        is_complete &= bool(strangers) or not is_lost
        for piece in strangers if is_lost else pieces[result]:
            device = b.device(piece)
            if device == UNKNOWN:
                is_complete &= piece not in b.layers  # constants have no device
            elif device != ENGINE and is_lost and not all_were_on:
                is_complete = False
            elif device != ENGINE:
                name = new[piece].name
                moves.setdefault(piece, Move(name if is_lost else a.layers[result], name, device))
    return list(moves.values()), is_complete


def _pieces(
    result: str,
    old: Mapping[str, Operation],
    new: Mapping[str, Operation],
    layers: Mapping[str, str],
) -> Iterator[str]:
    """Yield the results that take a layer's place: its own, and the new ones that lead to it."""
    waiting, seen = [result], set()
    while waiting:
        if (name := waiting.pop()) in new and name not in seen:
            seen.add(name)
            yield new[name].outputs[0].name
            if name != result or name not in layers:
                waiting += [each for each in reversed(new[name].names_read()) if each not in old]


def count_devices(bodies: Sequence[Body]) -> dict[str, int]:
    """Return the number of layers on each device."""
    devices = [body.device(result) for body in bodies for result in body.layers]
    return {device: devices.count(device) for device in sorted(set(devices))}
