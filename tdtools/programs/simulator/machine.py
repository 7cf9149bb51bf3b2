"""Loads a procedure, puts a caller's arrays into its buffers, and runs its tasks in order."""

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from tdtools import wording
from tdtools.errors import RunError, UsageError, did_you_mean
from tdtools.files import Input, Progress
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.lanes import kernel_of
from tdtools.programs.operations import task_shapes
from tdtools.programs.parts import take_apart
from tdtools.programs.program import Program, descriptor_of
from tdtools.programs.simulator.engine import Engine
from tdtools.programs.simulator.kernels import unpacked_bytes
from tdtools.programs.simulator.memory import Array, Slots, full_shape, nchw
from tdtools.programs.simulator.slots import Operand, Uses
from tdtools.programs.simulator.support import MAX_MEMORY_BYTES, about, check_supported

_PATH = re.compile(r"(^|/)\.*(/|$)|^\w:/|\\|\.npy$")


class Machine:
    """An engine with one procedure loaded. Making one checks that it can run all of the tasks."""

    def __init__(self, program: Program, file: Input, procedure: str | None = None) -> None:
        self._program, name = program, _procedure(program, procedure)
        image, members = take_apart(program, file)
        self._streams = [
            (stream.bindings, tasks)
            for stream, tasks in zip(image.streams, members, strict=True)
            if stream.name == name
        ]
        self.tasks = [task for _, tasks in self._streams for task in tasks]
        uses = Uses()
        for task in self.tasks:
            with about(program, task):
                check_supported(descriptor_of(task))
                uses.add(task)
        declared = [b for bindings, _ in self._streams for b in bindings if b.slot is not None]
        # What a file does not say of its buffers and tensors, its tasks show.
        has_table = bool(self.tasks[0].slots) or any(each.tensor for each in declared)
        self._inferred = [] if has_table else uses.regions({each.slot for each in declared})
        self._bindings = [*declared, *self._inferred]
        self.check_memory()
        with about(program):
            self.inputs, self.outputs = uses.tensors(declared, self._inferred)

    def check_memory(self, *, keeps_trace: bool = False) -> None:
        """Raise RunError if a run needs too much, perhaps keeping the results of all its tasks."""
        tasks, regions = [*map(descriptor_of, self.tasks)], {b.region for b in self._bindings}
        # Each buffer has a record of what was written, and the caller has copies of the tensors.
        needed = 3 * sum(region.size for region in regions if region.place != "weights")
        needed += max(map(_working_bytes, tasks))
        if keeps_trace:
            needed += sum(2 * prod(full_shape(task, task_shapes(task)[1])) for task in tasks)
        if needed > MAX_MEMORY_BYTES:
            raise RunError(
                f"{self._program.path}: it would need about {wording.byte_size(needed)} of memory;"
                f" the limit is {wording.byte_size(MAX_MEMORY_BYTES)}"
            )

    def run(
        self, inputs: Mapping[str, Any], *, trace: bool = False, progress: Progress | None = None
    ) -> Iterator[tuple[str, Array]]:
        """Yield each output by name. With `trace`, each task's result comes first."""
        slots, engine = Slots(self._bindings), Engine()
        self._fill(slots, inputs)
        streams = ((slots.rebound([*own, *self._inferred]), tasks) for own, tasks in self._streams)
        steps = ((own, task) for own, tasks in streams for task in tasks)
        for own, task in progress(steps, len(self.tasks), "run") if progress else steps:
            with about(self._program, task), np.errstate(all="ignore"):
                result = engine.run(task, own)
            if trace:
                yield f"task{task.index}", result.reshape(nchw(result.shape)).copy()
            del result
        taken = {f"task{task.index}" for task in self.tasks if trace}
        taken |= {f"slot{each.slot}" for each in self.outputs}
        for each in self.outputs:
            # A name becomes a path in an .npz, and must not hide another array.
            name = (
                f"slot{each.slot}" if _PATH.search(each.name) or each.name in taken else each.name
            )
            taken.add(name)
            with about(self._program):
                yield name, each.read(*slots.at(each.slot))

    def _fill(self, slots: Slots, inputs: Mapping[str, Any]) -> None:
        """Put the caller's arrays into their buffers."""
        by_name = {name: each for each in self.inputs for name in (f"slot{each.slot}", each.name)}
        weights = {f"slot{b.slot}": b for b in self._bindings if b.region.place == "weights"}
        filled: set[Operand] = set()
        for name, given in inputs.items():
            array = np.asarray(given)
            if name in weights:
                size = weights[name].region.size
                if array.nbytes != size or array.dtype not in ("uint8", "float16"):
                    raise self._misuse(f"{name} holds the weights: give {size:,} bytes, as uint8")
                slots.replace(weights[name], array)
            elif not (operand := by_name.get(name)):
                raise self._misuse(f"there is no input {name}{did_you_mean(str(name), by_name)}")
            elif operand in filled:
                raise self._misuse(f"{operand.name} is given twice")
            else:
                filled.add(operand)
                try:
                    operand.write(*slots.at(operand.slot), array)
                except RunError as error:
                    raise self._misuse(f"{name} {error}") from None
        if missing := [each.name for each in self.inputs if each not in filled]:
            raise self._misuse(f"no array is given for {wording.listing(missing)}")

    def _misuse(self, cause: str) -> UsageError:
        inputs, outputs = ("; ".join(map(str, each)) for each in (self.inputs, self.outputs))
        tensors = f"Inputs: {inputs or 'none'}. Outputs: {outputs or 'none'}."
        stop = "" if cause.endswith("?") else "."
        return UsageError(f"{self._program.path}: {cause}{stop} {tensors}")


def _working_bytes(task: Descriptor) -> int:
    """Return about how much a task takes while it runs: its weights, and a few float32 arrays."""
    kernel = kernel_of(task)
    arrays = 8 * sum(prod(full_shape(task, shape)) for shape in task_shapes(task))
    return arrays + (unpacked_bytes(kernel) if kernel else 0)


def _procedure(program: Program, name: str | None) -> str:
    names = [procedure.name for procedure in program.procedures]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    cause = "choose one with --procedure" if name is None else f"none is named {name}"
    raise UsageError(f"{program.path}: its procedures are {wording.listing(names)}; {cause}")
