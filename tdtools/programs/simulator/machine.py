"""Loads a procedure, puts a caller's arrays into its buffers, and runs its tasks in order."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from tdtools import wording
from tdtools.errors import RunError, UsageError, did_you_mean
from tdtools.files import Input, Progress
from tdtools.programs.flow.slots import slot_uses
from tdtools.programs.operations.lanes import whole_lines
from tdtools.programs.operations.operation import Operation
from tdtools.programs.program import Procedure, Program, Task, buffers_of
from tdtools.programs.simulator.arguments import Argument, arguments_of
from tdtools.programs.simulator.arithmetic import is_finite
from tdtools.programs.simulator.engine import Engine
from tdtools.programs.simulator.kernels import unpacked_bytes
from tdtools.programs.simulator.memory import (
    MAX_MEMORY_BYTES,
    Array,
    Slots,
    as_array,
    cast,
    full_shape,
    nchw,
)

_PATH = re.compile(r"(^|/)\.*(/|$)|^\w:/|\\|\.npy$")
_FIRST_SUBTYPE_WITH_SUBNORMALS = 9  # h17, the M5's


@contextmanager
def about(program: Program, task: Task | None = None) -> Iterator[None]:
    """Say which file and task an error is about."""
    try:
        yield
    except RunError as error:
        where = f"{program.path}: task {task.index}" if task else program.path
        raise RunError(f"{where}: {error}") from None


class Simulator:
    """An engine with one procedure loaded. Making one checks that it can run all of the tasks.

    With `buffers`, inputs and outputs are whole slots' bytes. A run adds to `warnings`.
    """

    def __init__(
        self, program: Program, file: Input, procedure: str | None = None, buffers: bool = False
    ) -> None:
        self._program, self._file, self.buffers = program, file, buffers
        self.tasks = _procedure(program, procedure).tasks
        self.warnings: list[str] = []
        for task in self.tasks:
            if unknown := task.op.unknown:
                raise RunError(f"{program.path}: task {task.index}: {unknown[0].reason}")
        tables = {id(buffers_of(task)): buffers_of(task) for task in self.tasks}
        self._buffers = [pair for table in tables.values() for pair in table.items()]
        # What a file does not say of its buffers and tensors, its tasks show.
        uses = slot_uses(task.op for task in self.tasks)
        has_table = self.tasks[0].slots or any(each.tensor for _, each in self._buffers)
        unbound = () if has_table else uses.keys() - dict(self._buffers).keys()
        self._sizes = {slot: whole_lines(uses[slot].end) for slot in unbound}
        self.check_memory()
        with about(program):
            last = self.tasks[-1].op.result.slot
            self.inputs, self.outputs = arguments_of(self._buffers, uses, unbound, last)

    def check_memory(self, *, keeps_trace: bool = False) -> None:
        """Raise RunError if a run needs too much, perhaps keeping the results of all its tasks."""
        sections = {each.section for _, each in self._buffers if not each.section.offset}
        sizes = [each.size for each in sections if not each.holds_weights]
        # Each buffer has a record of what was written, and the caller has copies of the tensors.
        needed = 3 * sum([*sizes, *self._sizes.values()])
        needed += max(_working_bytes(task.op) for task in self.tasks)
        if keeps_trace:
            needed += sum(2 * prod(full_shape(task.op.result)) for task in self.tasks)
        if needed > MAX_MEMORY_BYTES:
            raise RunError(
                f"{self._program.path}: it would need about {wording.byte_size(needed)} of memory;"
                f" the limit is {wording.byte_size(MAX_MEMORY_BYTES)}"
            )

    def run(
        self, inputs: Mapping[str, Any], *, trace: bool = False, progress: Progress | None = None
    ) -> Iterator[tuple[str, Array, Task | Argument]]:
        """Yield each output with its name. With `trace`, each task's result comes first."""
        slots, has_overflowed = Slots(self._file, self._sizes), False
        engine = Engine(slots, self._program.schema.subtype >= _FIRST_SUBTYPE_WITH_SUBNORMALS)
        self._fill(slots, inputs)
        for task in progress(self.tasks, len(self.tasks), "run") if progress else self.tasks:
            with about(self._program, task), np.errstate(all="ignore"):
                result, overflows = engine.run(task.op)
            if overflows and not has_overflowed:
                has_overflowed = True
                self.warnings.append(_overflow_text(task, overflows))
            if trace:
                yield f"task{task.index}", result.reshape(nchw(result.shape)).copy(), task
            del result
        taken = {f"task{task.index}" for task in self.tasks if trace}
        taken |= {f"slot{each.slot}" for each in self.outputs}
        for each in self.outputs:
            # A name becomes a path in an .npz, and must not hide another array.
            is_unfit = _PATH.search(each.name) or each.name in taken
            name = f"slot{each.slot}" if is_unfit else each.name
            taken.add(name)
            with about(self._program):
                memory, start = slots.at(each.slot, each.buffer, name)
                array = each.read(memory, start)
            yield name, memory.data[start:].copy() if self.buffers else array, each

    def _fill(self, slots: Slots, inputs: Mapping[str, Any]) -> None:
        """Put the caller's arrays into their buffers."""
        by_name = {name: each for each in self.inputs for name in (f"slot{each.slot}", each.name)}
        weights = {f"slot{n}": (n, each) for n, each in self._buffers if each.place == "weights"}
        filled: set[Argument] = set()
        for name, given in inputs.items():
            array = as_array(given)
            if name in weights:
                slot, buffer = weights[name]
                size = buffer.section.size - buffer.offset
                is_padded = self.buffers and array.nbytes > size
                fits = array.nbytes == size or is_padded or self._program.container == "bare"
                if not fits or array.dtype not in ("uint8", "float16"):
                    raise self._misuse(f"{name} holds the weights: give {size:,} bytes, as uint8")
                slots.replace(slot, buffer, array.tobytes())
            elif not (argument := by_name.get(name)):
                raise self._misuse(f"there is no input {name}{did_you_mean(str(name), by_name)}")
            elif argument in filled:
                raise self._misuse(f"{argument.name} is given twice")
            else:
                filled.add(argument)
                is_bytes = self.buffers or argument.is_bytes(array)
                write = argument.write_bytes if is_bytes else argument.write
                place = slots.at(argument.slot, argument.buffer, name)
                try:
                    write(*place, array)
                except RunError as error:
                    raise self._misuse(f"{name} {error}") from None
                if not (is_bytes and argument.is_constant):
                    values = argument.read(*place) if is_bytes else array
                    self.warnings += _unheld(name, values, argument.dtype)
        if missing := [each.name for each in self.inputs if each not in filled]:
            raise self._misuse(f"no array is given for {wording.listing(missing)}")

    def _misuse(self, cause: str) -> UsageError:
        inputs, outputs = ("; ".join(map(str, each)) for each in (self.inputs, self.outputs))
        tensors = f"Inputs: {inputs or 'none'}. Outputs: {outputs or 'none'}."
        stop = "" if cause.endswith("?") else "."
        return UsageError(f"{self._program.path}: {cause}{stop} {tensors}")


def _unheld(name: str, array: Array, dtype: "np.dtype[Any]") -> Iterator[str]:
    """Yield a warning if an input has values that its type, or the engine, cannot hold."""
    if array.dtype == dtype and is_finite(array):
        return
    if dtype.kind == "f":
        lost = np.isnan(array) | (np.isfinite(array) & np.isinf(cast(array, dtype)))
    else:
        lost = ~(abs(cast(array, dtype) - array.astype(float)) <= 0.5)
    if count := int(np.count_nonzero(lost)):
        fate = "Each counts as an infinity" if dtype.kind == "f" else "They were clipped"
        values, example = wording.count(count, "value"), f"such as {array[lost][0]:g}"
        yield f"{name} has {values} that the engine's {dtype} cannot hold, {example}. {fate}"


def _overflow_text(task: Task, count: int) -> str:
    what = f"task {task.index} ({task.operation}{wording.layers(task.layers)})"
    limit = ". A convolution's sums are infinite from 32,768" if task.op.conv else ""
    return f"{what} is the first to overflow, in {wording.count(count, 'value')}{limit}"


def _working_bytes(op: Operation) -> int:
    """Return about how much a task takes while it runs: its weights, and a few wide arrays."""
    elements = sum(prod(full_shape(each)) for each in op.operands)
    return (24 if op.conv else 8) * elements + (unpacked_bytes(op.kernel) if op.kernel else 0)


def _procedure(program: Program, name: str | None) -> Procedure:
    by_name = {procedure.name: procedure for procedure in program.procedures}
    if name in by_name or (name is None and len(by_name) == 1):
        return by_name[name] if name else program.procedures[0]
    cause = "choose one with --procedure" if name is None else f"none is named {name}"
    raise UsageError(f"{program.path}: its procedures are {wording.listing([*by_name])}; {cause}")
