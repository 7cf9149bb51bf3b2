"""Where a task's data lies, and how the arrays of a caller map onto a program's slots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.containers.contents import SCRATCH_SLOT, WEIGHT_SLOT, Tensor
from tdtools.programs.containers.image import Binding, Region
from tdtools.programs.flow.ports import ports_of
from tdtools.programs.lanes import TABLE_BYTES, kernel_of
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.simulator.kernels import tiles_of
from tdtools.programs.simulator.memory import TYPES, Array, Memory, Span, cast, nchw, spans_of
from tdtools.programs.tables import lane_source, table_place


class Operand(NamedTuple):
    """A tensor that a caller gives or gets. Its elements are those that `spans` cover in its slot.

    A container gives one span, which `is_declared`. Without one, the spans are those of the tasks,
    and the elements go by their addresses. One that `is_constant` may be given as the slot's bytes.
    """

    name: str
    slot: int
    shape: tuple[int, ...]
    spans: tuple[Span, ...]
    is_declared: bool = True
    is_constant: bool = False

    @property
    def dtype(self) -> "np.dtype[Any]":
        return _shared_type(self.spans)

    def __str__(self) -> str:
        name = self.name if self.name == f"slot{self.slot}" else f"{self.name} (slot{self.slot})"
        text = f"{name}, {self.dtype} {'x'.join(map(str, self.shape))}"
        return f"{text} or its bytes as uint8" if self.is_constant else text

    def write(self, memory: Memory, start: int, array: Array) -> None:
        """Fill the tensor's buffer from an array, which is read in C order."""
        count = prod(self.shape)
        if array.dtype.kind not in "biuf":
            raise RunError(f"must be an array of real numbers, not of {array.dtype}")
        end = max(span.end for span in self.spans)
        if self.is_constant and array.dtype == np.uint8 and array.size >= end:
            memory.fill(array)
            return
        if array.size != count:
            raise RunError(f"has {array.size:,} elements, but its tensor has {count:,}")
        if self.is_constant and array.dtype == np.uint8 != self.dtype:
            raise RunError(f"has {array.size:,} bytes, but the tasks read {end:,}")
        memory.fill()
        values = cast(array, self.dtype)
        if self.is_declared:
            memory.write(self.spans[0].moved(start), values.reshape(self.shape))
        else:
            elements, is_covered = self._elements(memory, start)
            elements[is_covered] = values.ravel()

    def read(self, memory: Memory, start: int) -> Array:
        """Return a copy of the tensor. Raises RunError unless all of it was written."""
        if self.is_declared:
            return memory.read(self.spans[0].moved(start), "the caller").copy()
        elements, is_covered = self._elements(memory, start)
        return elements[is_covered].reshape(self.shape)

    def _elements(self, memory: Memory, start: int) -> tuple[Array, Array]:
        """Return a view of the slot's elements, and which of them are the tensor's."""
        is_covered = _covered(self.spans)
        whole = Span(start, is_covered.shape, (self.dtype.itemsize,), self.dtype)
        return whole.of(memory.data), is_covered


def _shared_type(spans: Sequence[Span]) -> "np.dtype[Any]":
    """Return the type of some spans' elements, or that of bytes if they differ."""
    dtype, *others = {span.dtype for span in spans}
    return TYPES["uint8"] if others else dtype


def _covered(spans: Sequence[Span]) -> Array:
    """Return which elements of a slot some spans cover."""
    size = _shared_type(spans).itemsize
    marks = np.zeros(-(-max(span.end for span in spans) // size) * size, np.uint8)
    for span in spans:
        span.mark(marks)
    return marks.view(f"u{size}") != 0


def _by_address(span: Span) -> tuple[int, ...]:
    """Return a port's shape, with the axes that are longer than 1 in the order of their strides."""
    axes = sorted(zip(span.strides, span.shape, strict=True), reverse=True)
    longer = (length for _, length in axes if length > 1)
    return nchw(tuple(next(longer) if length > 1 else 1 for length in span.shape))


def table_span(task: Task) -> tuple[int, Span] | None:
    """Return the slot and the span of a task's look-up table, if it uses one."""
    place = table_place(task)
    return place and (place[0], Span(place[1], (TABLE_BYTES // 2,), (2,), TYPES["fp16"]))


def constant_spans(task: Task) -> Iterator[tuple[int, Span]]:
    """Yield the slot and the span of all that a task's lanes and look-up table read."""
    yield from filter(None, [table_span(task)])
    if kernel := kernel_of(descriptor_of(task)):
        slot, base = lane_source(task)
        if kernel.is_sparse:
            for lane in task.lanes:
                yield slot, Span(base + lane.base, (lane.size // 2,), (2,), TYPES["fp16"])
            return
        for tiles in tiles_of(kernel, task.lanes, base):
            yield slot, tiles.weight
            if kernel.has_bias:
                yield slot, tiles.bias


class Uses:
    """The spans of each slot that tasks read before any wrote it, and that they write."""

    def __init__(self) -> None:
        self._reads = defaultdict[int, dict[Span, None]](dict)
        self._writes = defaultdict[int, dict[Span, None]](dict)
        self._ends: dict[int, tuple[int, int]] = {}  # each with the task that reaches it
        self._constant = {WEIGHT_SLOT}
        self._last_written: int | None = None

    def add(self, task: Task) -> None:
        descriptor = descriptor_of(task)
        for slot, span in constant_spans(task):
            self._add(task, slot, span, is_written=False)
            self._constant.add(slot)
        for port in ports_of(descriptor):
            if port.dram and port.slot is not None:
                for span in spans_of(descriptor, port):
                    self._add(task, port.slot, span, is_written=port.name == "dst")
        self._last_written = port.slot

    def _add(self, task: Task, slot: int, span: Span, *, is_written: bool) -> None:
        self._ends[slot] = max(self._ends.get(slot, (0, 0)), (span.end, task.index))
        if is_written or slot not in self._writes:
            (self._writes if is_written else self._reads)[slot][span] = None

    def regions(self, known: set[int | None]) -> list[Binding]:
        """Return a buffer for each slot that is not `known`, as large as the tasks need."""
        return [
            Binding(slot, Region("scratch", end + end % 2))
            for slot, (end, _) in self._ends.items()
            if slot not in known
        ]

    def tensors(
        self, declared: Sequence[Binding], inferred: Sequence[Binding]
    ) -> tuple[list[Operand], list[Operand]]:
        """Return the inputs and the outputs. Slot 3 is scratch memory, as in every stream seen."""
        found: dict[str, dict[object, Operand]] = {"input": {}, "output": {}}
        unnamed = list(inferred)
        for binding in declared:
            slot, region, _, tensor = binding
            if tensor and all(tensor.shape):
                found[region.place][tensor] = _declared(tensor, slot or 0, region)
            elif region.place in found:
                unnamed.append(binding)
        for slot, size in sorted((b.slot or 0, b.region.size - b.offset) for b in unnamed):
            end, task = self._ends.get(slot, (0, 0))
            if end > size:
                cause = f"it uses slot{slot} up to {end:#x}, past its end at {size:#x}"
                raise RunError(f"task {task}: {cause}")
            is_scratch = slot == SCRATCH_SLOT and slot in self._writes
            if slot in self._reads and not is_scratch:
                found["input"][slot] = _inferred(slot, self._reads[slot], slot in self._constant)
            if slot in self._writes and (slot == self._last_written or not is_scratch):
                found["output"][slot] = _inferred(slot, self._writes[slot], False)
        return list(found["input"].values()), list(found["output"].values())


def _inferred(slot: int, used: Iterable[Span], is_constant: bool) -> Operand:
    """Return the tensor that some spans cover. It is flat, unless a port covers all of it."""
    spans = tuple(used)
    count = int(_covered(spans).sum())
    shapes = (_by_address(span) for span in spans if len(span.shape) == 5)
    shape = next((shape for shape in shapes if prod(shape) == count), (count,))
    return Operand(f"slot{slot}", slot, shape, spans, False, is_constant)


def _declared(tensor: Tensor, slot: int, region: Region) -> Operand:
    if tensor.element_type not in TYPES or prod(tensor.shape) > region.size:
        what = f"{tensor.element_type} {'x'.join(map(str, tensor.shape))}"
        raise RunError(f"the buffer of {tensor.name} cannot hold {what}")
    span = Span(0, tensor.shape, tensor.strides, TYPES[tensor.element_type])
    return Operand(tensor.name, slot, tensor.shape, (span,))
