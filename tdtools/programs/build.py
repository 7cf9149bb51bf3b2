"""Makes tasks and whole files from named values."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tdtools.errors import BuildError, FormatError
from tdtools.programs import containers
from tdtools.programs.containers.contents import (
    WEIGHT_SLOT,
    Tensor,
)
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan, with_usual_slots
from tdtools.programs.descriptors.encoding import FieldValues, encode_task
from tdtools.programs.descriptors.framing import lone_task
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.operations.lanes import lane_span
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.table import TABLE_BYTES

Tasks = Sequence[FieldValues | bytes]


def build_task(target: str | Schema, values: FieldValues) -> bytes:
    """Return the bytes of a task that writes each register that `values` names.

    Those registers' other fields take their default, or else 0. Raises BuildError for an unknown
    name or a value that does not fit.
    """
    return encode_task(_schema(target), values)


def build_file(
    target: str | Schema,
    tasks: Tasks | Mapping[str, Tasks],
    *,
    tensors: Sequence[Tensor] = (),
    weights: bytes | None = None,
    weight_bytes: int | None = None,
    scratch_bytes: int = 0,
    layers: Mapping[int, Sequence[str]] | None = None,
) -> bytes:
    """Return a .hwx of these tasks, or of procedures by name. A task is its values or its bytes.

    Base slot 1 is the weight section, which holds `weights`. Without those it has no bytes in the
    file, and is `weight_bytes` long, or else as long as the lanes need. Slot 3 has `scratch_bytes`
    of scratch memory, and a procedure's tensors follow from slot 4. `layers` names the layers of
    tasks, by their index. A procedure's last task gets `end_of_network`, unless it gives that.
    """
    generation = _schema(target)
    procedures = tasks if isinstance(tasks, Mapping) else {"main": tasks}
    if not procedures:
        raise BuildError("a file needs a procedure")
    streams = [StreamPlan(name, _encode(generation, each)) for name, each in procedures.items()]
    _name_layers(streams, layers or {})
    needed = max((_weights_end(generation, task) for s in streams for task in s.tasks), default=0)
    data = None if weights is None else memoryview(weights).tobytes()
    if data is not None and weight_bytes not in (None, len(data)):
        raise BuildError(f"weight_bytes is {weight_bytes}, but there are {len(data)} of weights")
    size = len(data) if data is not None else needed if weight_bytes is None else weight_bytes
    region = Region("weights", size, None if data is None else lambda: [data])
    return hwx_of(generation, streams, tensors, region, scratch_bytes)


def hwx_of(
    generation: Schema,
    streams: Sequence[StreamPlan],
    tensors: Sequence[Tensor] = (),
    weights: Region | None = None,
    scratch_bytes: int = 0,
) -> bytes:
    """Return a .hwx of these streams, with the slots that `build_file` describes."""
    regions = [weights or Region("weights", 0)]
    if scratch_bytes:
        regions.append(Region("scratch", scratch_bytes))
    bindings = [*(Binding(None, region) for region in regions), *map(Binding.unbound, tensors)]

    def bound(stream: StreamPlan) -> StreamPlan:
        # A tensor that names none of the procedures belongs to them all.
        others = {each.name for each in streams} - {stream.name}
        own = (each for each in bindings if not each.tensor or each.tensor.procedure not in others)
        return replace(stream, bindings=with_usual_slots(own))

    output = io.BytesIO()
    containers.write(Image(generation, list(map(bound, streams))), containers.hwx, output)
    return output.getvalue()


def _schema(target: str | Schema) -> Schema:
    return schema(target) if isinstance(target, str) else target


def _encode(generation: Schema, tasks: Tasks) -> list[bytes]:
    """Return the bytes of a procedure's tasks, with the values that follow from their position."""
    ids = generation.values["header.task_id"].field.values
    encoded = []
    for position, task in enumerate(tasks):
        implied = {"header.task_id": position % len(ids)}
        if position == len(tasks) - 1 and "header.end_of_network" in generation.values:
            implied["header.end_of_network"] = 1
        encoded.append(
            task if isinstance(task, bytes) else encode_task(generation, {**implied, **task})
        )
    return encoded


def _name_layers(streams: Sequence[StreamPlan], layers: Mapping[int, Sequence[str]]) -> None:
    """Give each stream the layers of its tasks, which are counted through all the streams."""
    places = [(stream, number) for stream in streams for number in range(len(stream.tasks))]
    for index, names in layers.items():
        if index not in range(len(places)):
            raise BuildError(f"layers: there is no task {index}")
        stream, number = places[index]
        stream.layers[number] = (names,) if isinstance(names, str) else (*names,)


def _weights_end(generation: Schema, task: bytes) -> int:
    """Return how far into the weights a task reads. Decoding it also checks given bytes."""
    try:
        descriptor = lone_task(generation, task)
    except FormatError as error:
        raise BuildError(f"these bytes are no {generation.target} task: {error}") from None
    if descriptor.get("header.task_size") not in (None, len(descriptor.words)) or len(task) % 4:
        raise BuildError(f"a task of {len(task)} bytes is not as long as its header says")
    op, ends = Operation(descriptor, {}), [0]
    if (weights := op.weights) and weights.slot in (WEIGHT_SLOT, None):
        ends.append(weights.offset + lane_span(weights.extents)[1])
    if (table := op.separate_table) and table.slot == WEIGHT_SLOT:
        ends.append(table.offset + TABLE_BYTES)
    return max(ends)
