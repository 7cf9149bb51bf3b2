"""Runs a procedure's tasks in order, over buffers for its slots and for L2."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from tdtools import wording
from tdtools.errors import RunError, UsageError, did_you_mean
from tdtools.files import Input, Progress
from tdtools.programs.containers.image import Binding, Region
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.ports import DMA_ROUTES, L2_BYTES, Port, l2_field, ports_of
from tdtools.programs.lanes import kernel_of
from tdtools.programs.operations import task_shapes
from tdtools.programs.parts import Stored, take_apart
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.simulator.kernels import unpack
from tdtools.programs.simulator.memory import TYPES, Array, Constants, Memory, Span, cast, spans_of
from tdtools.programs.simulator.operations import run_ne, run_pe
from tdtools.programs.simulator.slots import (
    Operand,
    Uses,
    dram_spans,
    lane_source,
    nchw,
    table_span,
)
from tdtools.programs.simulator.support import check_supported

MAX_MEMORY_BYTES = 4 << 30


@contextmanager
def in_task(program: Program, task: Task) -> Iterator[None]:
    """Say which file and task an error is about."""
    try:
        yield
    except RunError as error:
        raise RunError(f"{program.path}: task {task.index}: {error}") from None


class Machine:
    """An engine with one procedure loaded. Making one checks that it can run all of the tasks."""

    def __init__(self, program: Program, file: Input, procedure: str | None = None) -> None:
        self._program, name = program, _procedure(program, procedure)
        image, members = take_apart(program, file)
        streams = [
            pair for pair in zip(image.streams, members, strict=True) if pair[0].name == name
        ]
        declared = [each for plan, _ in streams for each in plan.bindings if each.slot is not None]
        self.tasks = [task for _, tasks in streams for task in tasks]
        self._working_bytes, uses = 0, Uses()
        for task in self.tasks:
            with in_task(program, task):
                check_supported(descriptor_of(task))
                self._working_bytes = max(self._working_bytes, _working_bytes(descriptor_of(task)))
                uses.add(task)
        # What a file does not say of its buffers and tensors, its tasks show.
        has_table = bool(self.tasks[0].slots) or any(each.tensor for each in declared)
        inferred = [] if has_table else uses.regions({binding.slot for binding in declared})
        self._regions = {binding.region: binding for binding in (*declared, *inferred)}
        self._check_memory()
        self.inputs, self.outputs = uses.tensors(declared, inferred)
        self._bound = {binding.slot: binding for binding in (*declared, *inferred)}
        self._streams = [
            ({b.slot: b for b in (*plan.bindings, *inferred)}, tasks) for plan, tasks in streams
        ]
        self._memories: dict[Region, Memory] = {}
        self._slots: Mapping[int | None, Binding] = self._bound
        self._l2 = Memory("L2", L2_BYTES)
        self._chained: Array | None = None

    def _check_memory(self, more: int = 0) -> None:
        # Each buffer has a record of what was written, and the caller has copies of the tensors.
        buffers = 3 * sum(region.size for region in self._regions if region.place != "weights")
        if (needed := buffers + self._working_bytes + more) > MAX_MEMORY_BYTES:
            raise RunError(
                f"{self._program.path}: it would need about {wording.byte_size(needed)} of memory;"
                f" the limit is {wording.byte_size(MAX_MEMORY_BYTES)}"
            )

    def run(
        self, inputs: Mapping[str, Any], *, trace: bool = False, progress: Progress | None = None
    ) -> Iterator[tuple[str, Array]]:
        """Yield each output by name. With `trace`, each task's result comes first."""
        self._memories = {region: _memory(binding) for region, binding in self._regions.items()}
        self._fill(inputs)
        steps = ((slots, task) for slots, tasks in self._streams for task in tasks)
        for slots, task in progress(steps, len(self.tasks), "run") if progress else steps:
            self._slots = slots
            with in_task(self._program, task), np.errstate(all="ignore"):
                result = self._step(task)
            if trace:
                yield f"task{task.index}", result.reshape(nchw(result.shape)).copy()
            del result
        for each in self.outputs:
            try:
                yield each.name, each.read(*self._at(self._bound, each.slot))
            except RunError as error:
                raise RunError(f"{self._program.path}: {error}") from None

    def check_trace_fits(self) -> None:
        """Raise RunError unless the results of all the tasks can be kept at once."""
        self._check_memory(sum(2 * _elements(descriptor_of(task), 1) for task in self.tasks))

    def _fill(self, inputs: Mapping[str, Any]) -> None:
        """Put the caller's arrays into their buffers."""
        by_name = {name: each for each in self.inputs for name in (f"slot{each.slot}", each.name)}
        constants = {f"slot{s}": b for s, b in self._bound.items() if b.region.place == "weights"}
        filled: set[Operand] = set()
        for name, given in inputs.items():
            array = np.asarray(given)
            if name in constants:
                self._replace_constants(name, constants[name], array)
            elif name not in by_name:
                raise self._misuse(f"there is no input {name}{did_you_mean(str(name), by_name)}")
            elif by_name[name] in filled:
                raise self._misuse(f"{by_name[name].name} is given twice")
            else:
                filled.add(operand := by_name[name])
                try:
                    with np.errstate(over="ignore"):
                        operand.write(*self._at(self._bound, operand.slot), array)
                except RunError as error:
                    raise self._misuse(f"{name} {error}") from None
        if missing := [each.name for each in self.inputs if each not in filled]:
            raise self._misuse(f"no array is given for {wording.listing(missing)}")

    def _replace_constants(self, name: str, binding: Binding, array: Array) -> None:
        if array.nbytes != binding.region.size or array.dtype.kind not in "uif":
            raise self._misuse(
                f"{name} holds the weights, which take {binding.region.size:,} bytes"
            )
        self._memories[binding.region] = memory = Memory(f"the weights in {name}", array.nbytes)
        memory.fill(array)

    def _misuse(self, cause: str) -> UsageError:
        inputs, outputs = ("; ".join(map(str, each)) for each in (self.inputs, self.outputs))
        tensors = f"Inputs: {inputs or 'none'}. Outputs: {outputs or 'none'}."
        return UsageError(f"{self._program.path}: {cause}{'.' * (cause[-1] != '?')} {tensors}")

    def _at(
        self, slots: Mapping[int | None, Binding], slot: int | None, user: str = ""
    ) -> tuple[Memory, int]:
        """Return the memory that a slot points into, and how far."""
        if slot is None or slot not in slots:
            raise RunError(
                f"{user} names no slot"
                if slot is None
                else f"{user} names slot {slot}, which holds no buffer"
            )
        return self._memories[slots[slot].region], slots[slot].offset

    def _step(self, task: Task) -> Array:
        """Run a task, and return its result as it is stored. It may overwrite its own sources."""
        descriptor = descriptor_of(task)
        *ports, destination = ports_of(descriptor)
        stored = [self._read(descriptor, port) for port in ports]
        sources = [_turned(port, each) for port, each in zip(ports, stored, strict=True)]
        if descriptor.get("common.task_type"):
            result = run_pe(descriptor, sources)
        else:
            result = self._run_on_cores(task, sources[0])
        result = _turned(destination, cast(result, TYPES[destination.element_type]))
        for port, values in zip(ports, stored, strict=True):
            if port.route == "dma_alt":
                self._write(descriptor, port._replace(route="l2"), values)
        self._chained = result if destination.route == "l2_chain" else None
        if self._chained is None:
            self._write(descriptor, destination, result)
        return result

    def _run_on_cores(self, task: Task, source: Array) -> Array:
        descriptor, weights, table = descriptor_of(task), None, None
        if kernel := kernel_of(descriptor):
            slot, base = lane_source(task)
            memory, start = self._at(self._slots, slot, "kernel_dma")
            weights = unpack(kernel, task.lanes, memory, start + base)
        if place := table_span(task):
            memory, start = self._at(self._slots, place[0], "kernel_dma")
            table = memory.read(place[1].moved(start)).tobytes()
        return run_ne(descriptor, source, kernel, weights, table)

    def _read(self, task: Descriptor, port: Port) -> Array:
        shape = task.get("common.num_groups") or 1, *(size or 0 for size in port.shape)
        dtype = TYPES[port.element_type]
        if port.route == "l2_chain":
            given = self._chained
            if given is None or (given.size, given.dtype) != (prod(shape), dtype):
                what = "nothing" if given is None else f"{given.dtype} of {nchw(given.shape)}"
                cause = task.describe(l2_field(port.name, "type"))
                raise RunError(f"{cause}, but the task before hands on {what}")
            return given.reshape(shape)
        memory, spans = self._place(task, port)
        if len(spans) == 1:
            return memory.read(spans[0][1], port.name)
        values = np.empty(shape, dtype)
        for channels, span in spans:
            values[:, channels] = memory.read(span, port.name)
        return values

    def _write(self, task: Descriptor, port: Port, values: Array) -> None:
        memory, spans = self._place(task, port)
        values = values.copy() if len(spans) > 1 else values  # it may be a view of this memory
        for channels, span in spans:
            memory.write(span, values[:, channels])

    def _place(self, task: Descriptor, port: Port) -> tuple[Memory, Sequence[tuple[slice, Span]]]:
        if port.route in DMA_ROUTES:
            memory, start = self._at(self._slots, port.slot, port.name)
            return memory, [
                (channels, span.moved(start)) for channels, span in dram_spans(task, port)
            ]
        assert port.l2
        groups = task.get("common.num_groups") or 1
        return self._l2, list(spans_of(port, port.l2, task.read(port.l2_base) or 0, groups))


def _turned(port: Port, values: Array) -> Array:
    """Swap channels and width if a port is transposed, which takes it to memory or from it."""
    return values.swapaxes(1, 4) if port.is_transposed else values


def _memory(binding: Binding) -> Memory:
    slot, region, _, tensor = binding
    if region.place == "weights":
        stored = region.content if isinstance(region.content, Stored) else None
        return Constants(f"the weights in slot{slot}", region.size, stored)
    return Memory(f"{region.place} {tensor.name}" if tensor else f"slot{slot}", region.size)


def _elements(task: Descriptor, side: int) -> int:
    return prod(size or 0 for size in (task.get("common.num_groups"), *task_shapes(task)[side]))


def _working_bytes(task: Descriptor) -> int:
    """Return about how much a task takes while it runs: its weights, and a few float32 arrays."""
    kernel = kernel_of(task)
    weights = kernel.groups * kernel.outputs * kernel.output_bytes if kernel else 0
    return (1 + 8 * bool(kernel and kernel.is_sparse)) * weights + 8 * (
        _elements(task, 0) + _elements(task, 1)
    )


def _procedure(program: Program, name: str | None) -> str:
    names = [procedure.name for procedure in program.procedures]
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    cause = "choose one with --procedure" if name is None else f"none is named {name}"
    raise UsageError(f"{program.path}: its procedures are {wording.listing(names)}; {cause}")
