"""Writes an .anec: as anecc does through h13, and as the M2's converters do from h14."""

from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

from tdtools import wording
from tdtools.errors import BuildError
from tdtools.programs.containers.anec.header import (
    EARLY_BODY,
    HEADER,
    LATE_BODY,
    SCRATCH_SLOTS,
    SLOT_COUNT,
    TILE_SIZES,
    Anec,
    tiles_for,
    weight_offset,
)
from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, TASK_SLOT, WEIGHT_SLOT
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan
from tdtools.programs.descriptors.framing import ZERO_OPENER

_COUNTS = ("first_task_bytes", "task_count", "input_count", "output_count")
# The settings of an image's layout. `slotN` is the header's slot for the tasks' slot N.
LAYOUT_KEYS = (
    *("body", "tile", "padding", "gap", "tail", "body_tiles", *_COUNTS),
    *(f"slot{slot}" for slot in range(FIRST_TENSOR_SLOT, SLOT_COUNT)),
)
_RENUMBER = "assemble a .hwx, and have `tdtools convert` renumber its slots"


def write(image: Image, output: IO[bytes]) -> None:
    """Write a file. If its weights have no content, it ends before them, as a stripped one does."""
    layout, (tasks, weights) = image.layout, _body(image)
    header = _header(image, len(tasks), weights.size)
    start = layout.get("body", LATE_BODY)
    if start not in (EARLY_BODY, LATE_BODY):
        raise BuildError(f"the body must be at {EARLY_BODY:#x} or {LATE_BODY:#x}")
    output.write(HEADER.build(header).ljust(start, b"\0") + tasks)
    if weights.size and not weights.content:
        output.write(bytes(weight_offset(len(tasks), "linked") - len(tasks)))
        return
    output.write(bytes(_gap(image, len(tasks))))
    output.writelines(weights.content() if weights.content else ())
    output.write(bytes(layout.get("tail", 0)))


def only_stream(image: Image) -> StreamPlan:
    """Return an image's stream. Raises BuildError if it has several."""
    if len(image.streams) > 1:
        names = wording.first_few([f"{each.name} in {each.segment}" for each in image.streams])
        raise BuildError(f"an .anec holds one procedure in one stream, but there are {names}")
    return image.streams[0]


def _body(image: Image) -> tuple[bytes, Region]:
    """Return the bytes of the tasks, and the weights."""
    stream = only_stream(image)
    bound = [each for each in image.bindings if each.region.place == "weights" and each.region.size]
    in_slot_1 = next((each.region for each in bound if each.slot == WEIGHT_SLOT), None)
    if any(each.region is not in_slot_1 or each.offset for each in bound):
        raise BuildError(f"an .anec holds all its weights in slot {WEIGHT_SLOT}; {_RENUMBER}")
    tasks = stream.joined(image.schema, ZERO_OPENER)
    return tasks + bytes(image.layout.get("padding", 0)), in_slot_1 or Region("weights", 0)


def _gap(image: Image, task_bytes: int) -> int:
    return image.layout.get("gap", weight_offset(task_bytes, image.schema.framing) - task_bytes)


def _header(image: Image, task_bytes: int, weight_bytes: int) -> dict[str, Any]:
    layout, (stream,) = image.layout, image.streams
    if (tile := layout.get("tile", TILE_SIZES[0])) not in TILE_SIZES:
        raise BuildError(f"a tile must have {' or '.join(map(hex, TILE_SIZES))} bytes")
    body_bytes = task_bytes + _gap(image, task_bytes) + weight_bytes + layout.get("tail", 0)
    tiles, tensors = [0] * SLOT_COUNT, [_tensor(None)] * SLOT_COUNT
    # The driver refuses tasks that fill their slot exactly.
    tiles[TASK_SLOT] = layout.get("body_tiles", tiles_for(max(body_bytes, task_bytes + 1), tile))
    buffers = [each for each in stream.bindings if each.region.place != "weights"]
    if len({each.region for each in buffers}) < len(buffers):
        raise BuildError("two slots share a buffer, which an .anec cannot say")
    for binding in buffers:
        slot, place = layout.get(f"slot{binding.slot}", binding.slot), binding.region.place
        allowed = SCRATCH_SLOTS if place == "scratch" else range(FIRST_TENSOR_SLOT, SLOT_COUNT)
        if slot is None or slot not in allowed:
            slots = f"slots {wording.ranges(allowed)}"
            raise BuildError(f"an .anec has each {place} in one of the {slots}, not in {slot}")
        tiles[slot] = tiles_for(binding.region.size - binding.offset, tile)
        tensors[slot] = _tensor(binding)
    places = [binding.region.place for binding in stream.bindings]
    if not {"input", "output"} & {*places}:
        raise BuildError("an .anec needs the sizes of its inputs and outputs; declare them")
    # The M2's loader takes the count of outputs for a version, which must be 1.
    outputs = places.count("output") if image.schema.framing == "linked" else 1
    counts = len(stream.tasks[0]), len(stream.tasks), places.count("input"), outputs
    sizes = {"body_bytes": body_bytes, "task_bytes": task_bytes, "weight_bytes": weight_bytes}
    stated = {name: layout.get(name, count) for name, count in zip(_COUNTS, counts, strict=True)}
    return sizes | stated | {"tiles": tiles, "tensors": tensors}


def _tensor(binding: Binding | None) -> Mapping[str, Any]:
    if not (tensor := binding and binding.tensor):
        return {"shape": [0] * 4, "channel_stride": 0, "row_stride": 0}
    (batches, channels, _, _), (batch, channel, row, _) = tensor.shape, tensor.strides
    if batches > 1 and batch != channels * channel:
        raise BuildError(
            f"an .anec cannot say that the batches of {tensor.name} lie {batch} bytes apart"
        )
    return {"shape": tensor.shape, "channel_stride": channel, "row_stride": row}


def lasting_habits(anec: Anec) -> dict[str, int]:
    """Return the settings of a file that still hold when its tasks change."""
    habits = {"body": (anec.body.start, LATE_BODY), "tile": (anec.tile_bytes, TILE_SIZES[0])}
    habits |= {f"slot{slot}": (to, slot) for slot, to in anec.header_slots.items()}
    return {key: value for key, (value, usual) in habits.items() if value != usual}


def layout_of(anec: Anec, image: Image) -> dict[str, int]:
    """Return the layout settings with which `write` turns this image back into the same file."""
    header, stated = anec.header, lasting_habits(anec)
    joined = len(image.streams[0].joined(image.schema, ZERO_OPENER))
    gap, usual_gap = anec.stored_weights - anec.tasks.stop, anec.weights.start - anec.tasks.stop
    if not header.weight_bytes:
        gap = min(usual_gap, header.body_bytes - header.task_bytes)
    habits = {
        "padding": (header.task_bytes - joined, 0),
        "gap": (gap, usual_gap),
        "tail": (max(header.body_bytes - header.task_bytes - gap - header.weight_bytes, 0), 0),
    }
    stated |= {key: value for key, (value, usual) in habits.items() if value != usual}
    usual = _header(replace(image, layout=stated), header.task_bytes, header.weight_bytes)
    if usual["tiles"][TASK_SLOT] != header.tiles[TASK_SLOT]:
        stated["body_tiles"] = header.tiles[TASK_SLOT]
    return stated | {name: header[name] for name in _COUNTS if header[name] != usual[name]}
