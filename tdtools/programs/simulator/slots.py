"""Where a task's data lies, and how the arrays of a caller map onto a program's slots."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.containers.contents import SCRATCH_SLOT, WEIGHT_SLOT, Tensor
from tdtools.programs.containers.image import Binding, Region
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.flow.ports import Port, ports_of
from tdtools.programs.lanes import TABLE_BYTES, kernel_of, looks_up, table_source, weight_source
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.simulator.kernels import tiles_of
from tdtools.programs.simulator.memory import TYPES, Array, Memory, Span, cast, spans_of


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
        return self.spans[0].dtype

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
            is_element = _covered(self.spans)
            memory.data.view(self.dtype)[: len(is_element)][is_element] = values.ravel()

    def read(self, memory: Memory, start: int) -> Array:
        """Return a copy of the tensor. Raises RunError unless all of it was written."""
        if self.is_declared:
            return memory.read(self.spans[0].moved(start), "the caller").copy()
        is_element = _covered(self.spans)
        return memory.data.view(self.dtype)[: len(is_element)][is_element].reshape(self.shape)


def _covered(spans: Sequence[Span]) -> Array:
    """Return which elements of a slot some spans cover."""
    size = spans[0].dtype.itemsize
    marks = np.zeros(-(-max(span.end for span in spans) // size) * size, np.uint8)
    for span in spans:
        span.bits_of(marks)[...] = 1
    return marks.view(f"u{size}") != 0


def dram_spans(task: Descriptor, port: Port) -> list[tuple[slice, Span]]:
    """Return a DMA port's spans, from the address of its slot."""
    assert port.dram
    base = sum(task.read(each) or 0 for each in port.dram_bases)
    return list(spans_of(port, port.dram, base, task.get("common.num_groups") or 1))


def lane_source(task: Task) -> tuple[int, int]:
    """Return the slot and the offset that a task's lanes count from."""
    if not task.lanes:
        raise RunError(
            "it needs weights or a table, but kernel_dma.coeff_enable is 0 in every lane"
        )
    if not (source := weight_source(descriptor_of(task))):
        raise RunError("its lanes name no slot")
    return source


def table_span(task: Task) -> tuple[int, Span] | None:
    """Return the slot and the place of a task's look-up table, if it uses one."""
    descriptor = descriptor_of(task)
    if not looks_up(descriptor):
        return None
    if descriptor.get("kernel_dma.lut_enable"):
        if not (source := table_source(descriptor)):
            raise RunError("kernel_dma.lut_enable is 1, but kernel_dma.lut_base names no slot")
        slot, offset = source
    else:
        (slot, offset), (core, base, size) = lane_source(task), task.lanes[0]
        if size < TABLE_BYTES:
            raise RunError(
                f"kernel_dma.coeff_size[{core}] is {size:#x}, which is less than a table"
            )
        offset += base
    return slot, Span(offset, (TABLE_BYTES // 2,), (2,), TYPES["fp16"])


def constant_spans(task: Task) -> Iterator[tuple[int, Span]]:
    """Yield the slot and the span of all that a task's lanes and look-up table read."""
    yield from filter(None, [table_span(task)])
    if kernel := kernel_of(descriptor_of(task)):
        slot, base = lane_source(task)
        if kernel.is_sparse:
            yield from (
                (slot, Span(base + each.base, (each.size // 2,), (2,), TYPES["fp16"]))
                for each in task.lanes
            )
        for tiles in () if kernel.is_sparse else tiles_of(kernel, task.lanes, base):
            yield from ((slot, span) for span in (tiles.weight, tiles.bias)[: 1 + kernel.has_bias])


class Uses:
    """The spans of each slot that tasks read before any wrote it, and that they write."""

    def __init__(self) -> None:
        self._reads = defaultdict[int, dict[Span, tuple[int, ...]]](dict)
        self._writes = defaultdict[int, dict[Span, tuple[int, ...]]](dict)
        self._constant: set[int] = set()
        self._ends = defaultdict[int, int](int)
        self._last: int | None = None

    def add(self, task: Task) -> None:
        descriptor = descriptor_of(task)
        for slot, span in constant_spans(task):
            self._add(self._reads, slot, span, ())
            self._constant.add(slot)
        for port in ports_of(descriptor):
            if port.dram and port.slot is not None:
                shape = nchw(
                    (descriptor.get("common.num_groups") or 1, *(n or 0 for n in port.shape))
                )
                for _, span in dram_spans(descriptor, port):
                    self._add(
                        self._writes if port.name == "dst" else self._reads, port.slot, span, shape
                    )
        self._last = port.slot

    def _add(
        self,
        uses: dict[int, dict[Span, tuple[int, ...]]],
        slot: int,
        span: Span,
        shape: tuple[int, ...],
    ) -> None:
        self._ends[slot] = max(self._ends[slot], span.end)
        if uses is self._writes or slot not in self._writes:
            uses[slot].setdefault(span, shape)

    def regions(self, known: set[int | None]) -> list[Binding]:
        """Return a buffer for each slot that is not `known`, as large as the tasks need."""
        return [
            Binding(slot, Region("scratch", end + end % 2))
            for slot, end in self._ends.items()
            if slot not in known
        ]

    def tensors(
        self, declared: Sequence[Binding], inferred: Sequence[Binding]
    ) -> tuple[list[Operand], list[Operand]]:
        """Return the inputs and the outputs. Slot 3 is scratch memory, as in every stream seen."""
        found: dict[str, dict[object, Operand]] = {"input": {}, "output": {}}
        open_slots = {each.slot or 0 for each in inferred}
        for binding in declared:
            slot, region, tensor = binding.slot or 0, binding.region, binding.tensor
            if tensor and all(tensor.shape):
                found[region.place][tensor] = _declared(tensor, slot, region)
            elif region.place in found:
                open_slots.add(slot)
        for slot in sorted(
            self._reads.keys() & open_slots - ({SCRATCH_SLOT} & self._writes.keys())
        ):
            is_constant = slot in self._constant or slot == WEIGHT_SLOT
            found["input"][slot] = self._operand(slot, self._reads[slot], is_constant)
        for slot in sorted(self._writes.keys() & open_slots - ({SCRATCH_SLOT} - {self._last})):
            found["output"][slot] = self._operand(slot, self._writes[slot], False)
        return list(found["input"].values()), list(found["output"].values())

    @staticmethod
    def _operand(slot: int, uses: dict[Span, tuple[int, ...]], is_constant: bool) -> Operand:
        count = int(_covered(list(uses)).sum())
        shape = next((shape for shape in uses.values() if shape and prod(shape) == count), (count,))
        return Operand(f"slot{slot}", slot, shape, tuple(uses), False, is_constant)


def _declared(tensor: Tensor, slot: int, region: Region) -> Operand:
    if tensor.element_type not in TYPES or prod(tensor.shape) > region.size:
        what = f"{tensor.element_type} {'x'.join(map(str, tensor.shape))}"
        raise RunError(f"the buffer of {tensor.name} cannot hold {what}")
    span = Span(0, tensor.shape, tensor.strides, TYPES[tensor.element_type])
    return Operand(tensor.name, slot, tensor.shape, (span,))


def nchw(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape of group, channel, depth, height and width, without a depth of 1."""
    return shape if shape[2] > 1 else shape[:2] + shape[3:]
