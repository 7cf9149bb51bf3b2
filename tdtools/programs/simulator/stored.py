"""Reads the weights, biases and look-up tables that a file stores for its tasks."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tdtools.errors import RunError
from tdtools.files import Input
from tdtools.programs.containers.contents import SCRATCH_SLOT
from tdtools.programs.operations.constants import read_constants
from tdtools.programs.operations.operation import Weights
from tdtools.programs.operations.table import TABLE_BYTES, Table
from tdtools.programs.program import Program, Task
from tdtools.programs.simulator.kernels import unpack, unpacked_bytes
from tdtools.programs.simulator.machine import about
from tdtools.programs.simulator.memory import MAX_MEMORY_BYTES, Array, StoredMemory


class TaskArrays(NamedTuple):
    """A task's arrays by key. `operand` is the memory that has its weights only at run time."""

    task: Task
    arrays: dict[str, Array]
    operand: str | None = None
    error: RunError | None = None


def stored_weights(program: Program, file: Input, tasks: Iterable[Task]) -> Iterator[TaskArrays]:
    """Yield what each of these tasks loads, if anything. An error ends only its own task."""
    for task in tasks:
        if task.lanes or task.op.kernel or task.op.lookup:
            try:
                with about(program, task):
                    found = _read(task, file)
            except RunError as error:
                found = TaskArrays(task, {}, error=error)
            yield found


def _read(task: Task, file: Input) -> TaskArrays:
    op, arrays = task.op, {}
    kernel, weights = op.kernel, op.weights
    operand = _operand(task, weights) if kernel and weights else None
    if weights and not weights.buffer and not operand and not task.slots:
        raise RunError(
            f"this bare stream has no weights; add the line `weights FILE slot={weights.slot}` to"
            " what `disasm` gives, and have `asm` make a .hwx of that"
        )
    if not operand and (unknown := op.unknown_in_lanes):
        raise RunError(
            f"its {task.weight_format or 'missing'} weights cannot be read: {unknown[0].reason}"
        )
    if kernel and weights and not operand:
        if unpacked_bytes(kernel) > MAX_MEMORY_BYTES // 4:
            raise RunError("its weights are too large to unpack")
        weight, bias = unpack(kernel, op.lanes, StoredMemory(file, weights.buffer), weights.offset)
        arrays["weight"] = weight.reshape(-1, *weight.shape[2:])
        arrays |= {} if bias is None else {"bias": bias.ravel()}
    if place := op.table:
        table = Table.parse(read_constants(file, place.buffer, place.offset, TABLE_BYTES))
        arrays["table"] = np.array(table.knots, "float16")
    named = {f"task{task.index}.{key}": each for key, each in arrays.items()}
    return TaskArrays(task, named, operand)


def _operand(task: Task, weights: Weights) -> str | None:
    """Return what the lanes read, if that is filled only as the program runs."""
    slot, buffer = weights.slot, weights.buffer
    if not buffer:
        return f"slot{slot}" if slot == SCRATCH_SLOT and not task.slots else None
    if buffer.place in ("weights", "tasks"):
        return None
    return f"{buffer.place} {buffer.name or f'slot{slot}'}"
