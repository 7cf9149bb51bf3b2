"""A task reads its sources, computes, and writes its result."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import L2_BYTES, Operand
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.simulator.arithmetic import Evaluator, is_finite, without_nans
from tdtools.programs.simulator.kernels import unpack
from tdtools.programs.simulator.memory import (
    TYPES,
    Array,
    Memory,
    Slots,
    View,
    cast,
    full_shape,
    nchw,
    views_of,
)


class Engine:
    """What lasts from one task to the next: the slots, L2, and a result that is handed on."""

    def __init__(self, slots: Slots, keeps_subnormals: bool) -> None:
        self._slots, self._keeps_subnormals = slots, keeps_subnormals
        self._l2 = Memory("L2", L2_BYTES)
        self._chained: Array | None = None

    def run(self, op: Operation) -> tuple[Array, int]:
        """Return a task's result as it is stored, and how many of its values overflowed.

        It may overwrite its own sources.
        """
        stored = {each: self._read(each) for each in op.sources}
        x, *second = (_turned(each, without_nans(values)) for each, values in stored.items())
        kernel, table, signature = None, b"", op.signature
        if op.kernel and (weights := op.weights):
            memory, start = self._slots.at(weights.slot, weights.buffer, "a lane")
            kernel = unpack(op.kernel, op.lanes, memory, start + weights.offset)
        if place := op.table:
            memory, start = self._slots.at(place.slot, place.buffer, "the table")
            view = View.of_bytes(start + place.offset, TABLE_BYTES)
            table = memory.read(view, "the table").tobytes()
        before, after = (
            (op.result.groups, *(size or 0 for size in each))
            for each in (signature.input, signature.output)
        )
        y = second[0] if second else None
        evaluator = Evaluator(before, after, y, kernel, table, self._keeps_subnormals)
        result = cast(evaluator.run(x, op.steps), TYPES[op.result.element_type])
        result = np.broadcast_to(result, evaluator.result)
        overflows = evaluator.overflows or _new_infinities(result, [x, *second], bool(op.conv))
        result = _turned(op.result, result)
        for each, values in stored.items():
            if each.route == "dma_alt":  # the copy in L2 is never interleaved
                kept = each._replace(route="l2", offset=each.l2_offset, interleave=1)
                self._write(kept._replace(footprint=each.l2_footprint), values)
        self._chained = result if op.result.route == "l2_chain" else None
        if self._chained is None:
            self._write(op.result, result)
        return result, overflows

    def _read(self, source: Operand) -> Array:
        shape, dtype = full_shape(source), TYPES[source.element_type]
        if source.route == "l2_chain":
            given = self._chained
            if given is None or (given.size, given.dtype) != (prod(shape), dtype):
                what = "nothing" if given is None else f"{given.dtype} of {nchw(given.shape)}"
                raise RunError(f"{source.port} is chained, but the task before hands on {what}")
            return given.reshape(shape)
        memory, views = self._place(source)
        if len(views) == 1:
            return memory.read(views[0], source.port)
        values = np.empty(shape, dtype)
        for first, view in enumerate(views):
            values[:, first :: len(views)] = memory.read(view, source.port)
        return values

    def _write(self, operand: Operand, values: Array) -> None:
        memory, views = self._place(operand)
        values = values.copy() if len(views) > 1 else values  # it may be a view of this memory
        for first, view in enumerate(views):
            memory.write(view, values[:, first :: len(views)])

    def _place(self, operand: Operand) -> tuple[Memory, Sequence[View]]:
        memory, start = self._l2, 0
        if operand.is_in_dram:
            memory, start = self._slots.at(operand.slot, operand.buffer, operand.port)
        return memory, [view.moved(start) for view in views_of(operand)]


def _new_infinities(result: Array, sources: Sequence[Array], mixes_all: bool) -> int:
    """Count the infinite results that no infinity in a source can explain."""
    if is_finite(result):
        return 0
    is_new = np.isinf(result)
    for source in sources:
        sizes = enumerate(zip(source.shape, result.shape, strict=True))
        mixed = tuple(axis for axis, (before, after) in sizes if mixes_all or before != after)
        is_new &= ~np.isinf(source).any(mixed, keepdims=True)
    return int(np.count_nonzero(is_new))


def _turned(operand: Operand, values: Array) -> Array:
    """Swap channels and width if a port is transposed, which takes it to memory or from it."""
    return values.swapaxes(1, 4) if operand.is_transposed else values
