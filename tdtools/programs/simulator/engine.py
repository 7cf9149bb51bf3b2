"""A task reads its sources, computes, and writes its result."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.ports import DMA_ROUTES, L2_BYTES, Port, l2_field, ports_of
from tdtools.programs.lanes import kernel_of
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.simulator.kernels import unpack
from tdtools.programs.simulator.memory import (
    TYPES,
    Array,
    Memory,
    Slots,
    Span,
    cast,
    full_shape,
    nchw,
    spans_of,
)
from tdtools.programs.simulator.operations import run_ne, run_pe
from tdtools.programs.simulator.slots import table_span
from tdtools.programs.tables import lane_source


class Engine:
    """What lasts from one task to the next: L2, and a result that is handed on."""

    def __init__(self) -> None:
        self._slots = Slots(())
        self._l2 = Memory("L2", L2_BYTES)
        self._chained: Array | None = None

    def run(self, task: Task, slots: Slots) -> Array:
        """Run a task, and return its result as it is stored. It may overwrite its own sources."""
        descriptor, self._slots = descriptor_of(task), slots
        *ports, destination = ports_of(descriptor)
        stored = {port: self._read(descriptor, port) for port in ports}
        sources = [_turned(port, values) for port, values in stored.items()]
        if descriptor.get("common.task_type"):
            result = run_pe(descriptor, *sources)
        else:
            result = self._run_on_cores(task, *sources)
        result = _turned(destination, cast(result, TYPES[destination.element_type]))
        for port, values in stored.items():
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
            memory, start = self._slots.at(slot)
            weights = unpack(kernel, task.lanes, memory, start + base)
        if place := table_span(task):
            memory, start = self._slots.at(place[0])
            table = memory.read(place[1].moved(start)).tobytes()
        return run_ne(descriptor, source, weights, table)

    def _read(self, task: Descriptor, port: Port) -> Array:
        shape, dtype = full_shape(task, port.shape), TYPES[port.element_type]
        if port.route == "l2_chain":
            given = self._chained
            if given is None or (given.size, given.dtype) != (prod(shape), dtype):
                what = "nothing" if given is None else f"{given.dtype} of {nchw(given.shape)}"
                cause = task.describe(l2_field(port.name, "type"))
                raise RunError(f"{cause}, but the task before hands on {what}")
            return given.reshape(shape)
        memory, spans = self._place(task, port)
        if len(spans) == 1:
            return memory.read(spans[0], port.name)
        values = np.empty(shape, dtype)
        for first, span in enumerate(spans):
            values[:, first :: len(spans)] = memory.read(span, port.name)
        return values

    def _write(self, task: Descriptor, port: Port, values: Array) -> None:
        memory, spans = self._place(task, port)
        values = values.copy() if len(spans) > 1 else values  # it may be a view of this memory
        for first, span in enumerate(spans):
            memory.write(span, values[:, first :: len(spans)])

    def _place(self, task: Descriptor, port: Port) -> tuple[Memory, Sequence[Span]]:
        in_dram = port.route in DMA_ROUTES
        memory, start = self._slots.at(port.slot, port.name) if in_dram else (self._l2, 0)
        return memory, [span.moved(start) for span in spans_of(task, port)]


def _turned(port: Port, values: Array) -> Array:
    """Swap channels and width if a port is transposed, which takes it to memory or from it."""
    return values.swapaxes(1, 4) if port.is_transposed else values
