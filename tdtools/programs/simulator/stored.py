"""Reads the weights, biases and look-up tables that a file stores for its tasks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tdtools.errors import RunError
from tdtools.files import Input
from tdtools.programs.containers.contents import SCRATCH_SLOT
from tdtools.programs.containers.image import Binding
from tdtools.programs.lanes import kernel_of, looks_up
from tdtools.programs.parts import Stored, bindings_by_task
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.simulator.kernels import unpack, unpacked_bytes
from tdtools.programs.simulator.memory import Array, Constants
from tdtools.programs.simulator.slots import table_span
from tdtools.programs.simulator.support import MAX_MEMORY_BYTES, about, unknown_format
from tdtools.programs.tables import Table, lane_source


class TaskWeights(NamedTuple):
    """A task's arrays by key. `operand` is the memory that has its weights only at run time."""

    task: Task
    arrays: dict[str, Array]
    operand: str | None = None
    error: RunError | None = None


def stored_weights(program: Program, file: Input, tasks: Iterable[Task]) -> Iterator[TaskWeights]:
    """Yield what each of these tasks loads, if anything. An error ends only its own task."""
    slots = bindings_by_task(program, file)
    for task in tasks:
        if task.lanes or kernel_of(descriptor_of(task)) or looks_up(descriptor_of(task)):
            try:
                with about(program, task):
                    found = _read(task, slots[task])
            except RunError as error:
                found = TaskWeights(task, {}, error=error)
            yield found


def _read(task: Task, slots: Mapping[int | None, Binding]) -> TaskWeights:
    descriptor, arrays, operand = descriptor_of(task), {}, None
    kernel, place = kernel_of(descriptor), table_span(task)
    if not (kernel or place):
        raise RunError("it has lanes but no convolution, so what they hold is not known")
    if kernel and not (operand := _operand(task, slots)):
        if field := unknown_format(descriptor, kernel):
            what = f"the format of its weights ({task.weight_format}) is not known"
            raise RunError(f"{what}, as {descriptor.describe(field)}")
        if unpacked_bytes(kernel) > MAX_MEMORY_BYTES // 4:
            raise RunError("its weights are too large to unpack")
        slot, base = lane_source(task)
        memory, start = _constants(slots, slot)
        weight, bias = unpack(kernel, task.lanes, memory, start + base)
        arrays["weight"] = weight.reshape(-1, *weight.shape[2:])
        arrays |= {} if bias is None else {"bias": bias.ravel()}
    if place:
        memory, start = _constants(slots, place[0])
        table = Table.parse(memory.read(place[1].moved(start)).tobytes())
        arrays["table"] = np.array(table.knots, "float16")
    return TaskWeights(
        task, {f"task{task.index}.{key}": each for key, each in arrays.items()}, operand
    )


def _operand(task: Task, slots: Mapping[int | None, Binding]) -> str | None:
    """Return what the lanes read, if that is filled only as the program runs."""
    slot, _ = lane_source(task)
    if slot not in slots:
        return f"slot{slot}" if slot == SCRATCH_SLOT and not task.slots else None
    _, region, _, tensor = slots[slot]
    if region.place == "weights":
        return None
    return f"{region.place} {tensor.name if tensor else f'slot{slot}'}"


def _constants(slots: Mapping[int | None, Binding], slot: int) -> tuple[Constants, int]:
    binding = slots.get(slot)
    if not binding or not isinstance(content := binding.region.content, Stored):
        raise RunError(f"it reads slot {slot}, whose bytes are not in the file")
    return Constants(f"the weights in slot{slot}", binding.region.size, content), binding.offset
