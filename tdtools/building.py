"""Makes tasks and whole files from named values."""

from collections.abc import Mapping, Sequence

from construct import ConstructError

from tdtools.containers.buffers import Tensor
from tdtools.containers.hwx.writing import WEIGHT_SLOT, StreamPlan, write_container
from tdtools.descriptors.encoding import Values, encode_task
from tdtools.descriptors.framing import TaskSection
from tdtools.descriptors.generations import Schema, schema
from tdtools.errors import BuildError, FormatError
from tdtools.program.lanes import active_lanes, weight_source

Tasks = Sequence[Values | bytes]


def build_task(target: str | Schema, values: Values) -> bytes:
    """One task. It writes each register that `values` names; their other fields take their
    default, or else 0. Raises BuildError for an unknown name or a value that does not fit."""
    return encode_task(_schema(target), values)


def build_file(
    target: str | Schema,
    tasks: Tasks | Mapping[str, Tasks],
    *,
    tensors: Sequence[Tensor] = (),
    weight_bytes: int | None = None,
) -> bytes:
    """A .hwx of these tasks, or of procedures by name. A task is its values or its bytes.

    Base slot 1 is the weight section. It has no bytes in the file, and is `weight_bytes` long,
    or else as long as the lanes need.
    """
    generation = _schema(target)
    procedures = tasks if isinstance(tasks, Mapping) else {"main": tasks}
    if not procedures:
        raise BuildError("a file needs a procedure")
    streams = [
        StreamPlan(name, [_encode(generation, *numbered) for numbered in enumerate(members)])
        for name, members in procedures.items()
    ]
    needed = max((_reach(generation, task) for s in streams for task in s.tasks), default=0)
    try:
        size = needed if weight_bytes is None else weight_bytes
        return write_container(generation, streams, tensors, size)
    except ConstructError as error:
        cause = str(error).replace("\n", ": ")
        raise BuildError(f"a tensor or size does not fit the container: {cause}") from error


def _schema(target: str | Schema) -> Schema:
    return schema(target) if isinstance(target, str) else target


def _encode(generation: Schema, position: int, task: Values | bytes) -> bytes:
    if isinstance(task, bytes):
        return task
    ids = generation.values["header.task_id"].field.values
    return encode_task(generation, {"header.task_id": position % len(ids), **task})


def _reach(generation: Schema, task: bytes) -> int:
    """How far into the weight section a task reads. Decoding it also checks given bytes."""
    section = TaskSection(generation, task, 0)
    try:
        descriptor = section.task(0, len(section.words), len(section.words))
    except FormatError as error:
        raise BuildError(f"these bytes are no {generation.target} task: {error}") from None
    if descriptor.get("header.task_size") not in (None, len(section.words)) or len(task) % 4:
        raise BuildError(f"a task of {len(task)} bytes is not as long as its header says")
    slot, offset = weight_source(descriptor) or (WEIGHT_SLOT, 0)
    ends = [offset + lane.base + lane.size for lane in active_lanes(descriptor)]
    return max(ends, default=0) if slot == WEIGHT_SLOT else 0
