"""Compares a run with the arrays that are expected of it, and finds the task where they part."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tdtools import wording
from tdtools.errors import RunError, UsageError, did_you_mean
from tdtools.programs.program import Task
from tdtools.programs.simulator.arguments import Argument
from tdtools.programs.simulator.machine import Simulator
from tdtools.programs.simulator.memory import Array, Memory, views_of


class Difference(NamedTuple):
    """The values of an array that a task got wrong, of the `size` that it wrote, and the worst."""

    name: str
    task: Task
    differing: int
    size: int
    place: tuple[int, ...]
    value: float
    expected: float


class Comparison:
    """The expected arrays of a run, and the `first` task whose values are not close to them.

    A value is close if it lies within `atol` + `rtol` × the expected one's size.
    """

    def __init__(
        self,
        simulator: Simulator,
        expected: Array | Mapping[str, Array],
        path: str,
        rtol: float,
        atol: float,
    ) -> None:
        if not np.isfinite([rtol, atol]).all():
            raise UsageError("--rtol and --atol must be finite numbers")
        self._simulator, self.path, self.rtol, self.atol = simulator, path, rtol, atol
        outputs = [each.name for each in simulator.outputs]
        if not isinstance(expected, Mapping):
            if len(outputs) != 1:
                raise UsageError(f"{path}: pass an .npz, which can name {wording.listing(outputs)}")
            expected = {outputs[0]: expected}
        tasks = {f"task{task.index}" for task in simulator.tasks}
        slots, inputs = (
            {name for each in arguments for name in (each.name, f"slot{each.slot}")}
            for arguments in (simulator.outputs, simulator.inputs)
        )
        # A dump may hold the inputs too. Any other name is more likely misspelt.
        for name in sorted(expected.keys() - tasks - slots - inputs):
            hint = did_you_mean(name, slots) or f"; the outputs are {wording.listing(outputs)}"
            raise UsageError(f"{path}: no output or task is named {name}{hint}")
        if not expected.keys() & (tasks | slots):
            raise UsageError(f"{path}: it has no output or task's result to compare")
        self._expected = expected
        self.needs_trace = bool(expected.keys() & tasks - {*outputs})
        self.compared: list[str] = []
        self.lacking: list[str] = []
        self.first: Difference | None = None

    def add(self, name: str, array: Array, origin: Task | Argument) -> None:
        """Compare a task's result or an output, if it is expected."""
        names = [name, f"slot{origin.slot}"] if isinstance(origin, Argument) else [name]
        names = [each for each in dict.fromkeys(names) if each in self._expected]
        if not names and isinstance(origin, Argument):
            self.lacking.append(name)
        for each in names:
            self._compare(each, array, origin)

    def _compare(self, name: str, array: Array, origin: Task | Argument) -> None:
        expected = self._expected[name]
        if isinstance(origin, Argument) and self._simulator.buffers:
            array = self._tensor_in(origin, array)
            expected = self._tensor_in(origin, expected) if expected.dtype == np.uint8 else expected
        if expected.dtype.kind not in "biuf" or expected.size != array.size:
            what = f"{expected.size:,} values of {expected.dtype}, but the run gives {array.size:,}"
            raise UsageError(f"{self.path}: {name} has {what}")
        self.compared.append(name)
        ours, theirs = array.astype(float), expected.reshape(array.shape).astype(float)
        is_wrong = ~np.isclose(ours, theirs, self.rtol, self.atol)
        if not is_wrong.any():
            return
        if isinstance(origin, Task):
            task, is_own = origin, np.ones_like(is_wrong)
        else:
            writers = self._writers(origin)
            task = self._simulator.tasks[first := writers[is_wrong].min()]
            is_own = writers == first
        with np.errstate(invalid="ignore"):
            errors = np.nan_to_num(abs(ours - theirs), nan=np.inf)
        place = np.unravel_index(np.where(is_wrong & is_own, errors, -1).argmax(), array.shape)
        counts = int((is_wrong & is_own).sum()), int(is_own.sum())
        values = float(ours[place]), float(theirs[place])
        if not self.first or task.index < self.first.task.index:
            self.first = Difference(name, task, *counts, tuple(map(int, place)), *values)

    def _tensor_in(self, output: Argument, data: Array) -> Array:
        """Return the tensor in a slot's bytes. What an engine leaves in padding is not known."""
        memory = Memory(output.name, output.end)
        try:
            output.write_bytes(memory, 0, data)
        except RunError as error:
            raise UsageError(f"{self.path}: {output.name} {error}") from None
        return output.read(memory, 0)

    def _writers(self, output: Argument) -> Array:
        """Return, for each element of an output, the position of the task that last wrote it."""
        written = [
            (position, view)
            for position, task in enumerate(self._simulator.tasks)
            if task.op.result.slot == output.slot
            for view in views_of(task.op.result)
        ]
        writers = np.zeros(max([output.end, *(view.end for _, view in written)]), np.int32)
        for position, (offset, shape, strides, _) in written:
            steps = [stride * writers.itemsize for stride in strides]
            as_strided(writers[offset:], shape, steps)[...] = position
        return writers[output.offsets()]
