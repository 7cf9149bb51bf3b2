"""How the arrays that a caller gives and gets map onto a program's slots."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tdtools.errors import RunError
from tdtools.programs.containers.contents import SCRATCH_SLOT, WEIGHT_SLOT, Buffer
from tdtools.programs.flow.slots import SlotUse
from tdtools.programs.operations.operation import Operation, Weights
from tdtools.programs.operations.ports import Operand
from tdtools.programs.simulator.kernels import lanes_read, tiles_of
from tdtools.programs.simulator.memory import TYPES, Array, Memory, View, cast, nchw, views_of


class Argument(NamedTuple):
    """A tensor that a caller gives or gets. Its elements are those that `views` cover in its slot.

    `is_declared` says that the container describes the tensor, in one view. Otherwise the views are
    the tasks' operands, and the elements are in the order of their addresses. `is_constant` marks
    weights that the file lacks, which the caller may give as the slot's bytes.
    """

    name: str
    slot: int
    buffer: Buffer | None
    shape: tuple[int, ...]
    views: tuple[View, ...]
    is_declared: bool = True
    is_constant: bool = False

    @property
    def dtype(self) -> "np.dtype[Any]":
        return _shared_type(self.views)

    @property
    def end(self) -> int:
        return max(view.end for view in self.views)

    def __str__(self) -> str:
        name = self.name if self.name == f"slot{self.slot}" else f"{self.name} (slot{self.slot})"
        text = f"{name}, {self.dtype} {'x'.join(map(str, self.shape))}"
        return f"{text} or its bytes as uint8" if self.is_constant else text

    def is_bytes(self, array: Array) -> bool:
        """Return whether an array stands for the bytes of constants, and not for their values."""
        could_be_values = self.dtype == np.uint8 and array.size < self.end
        return self.is_constant and array.dtype == np.uint8 and not could_be_values

    def write(self, memory: Memory, start: int, array: Array) -> None:
        """Fill the tensor's buffer from an array, which is read in C order."""
        count = prod(self.shape)
        if array.dtype.kind not in "biuf":
            raise RunError(f"must be an array of real numbers, not of {array.dtype}")
        if array.size != count:
            raise RunError(f"has {array.size:,} elements, but its tensor has {count:,}")
        memory.fill()
        values = cast(array, self.dtype)
        if self.is_declared:
            memory.write(self.views[0].moved(start), values.reshape(self.shape))
        else:
            elements, is_covered = self._elements(memory, start)
            elements[is_covered] = values.ravel()

    def write_bytes(self, memory: Memory, start: int, array: Array) -> None:
        """Fill the tensor's buffer with a slot's bytes, which may have padding behind them."""
        if array.dtype != np.uint8:
            raise RunError(f"must be the slot's bytes, as uint8, and not {array.dtype}")
        if array.size < self.end:
            raise RunError(f"has {array.size:,} bytes, but its slot needs {self.end:,}")
        memory.fill(array.tobytes(), start)

    def read(self, memory: Memory, start: int) -> Array:
        """Return a copy of the tensor. Raises RunError unless all of it was written."""
        if self.is_declared:
            return memory.read(self.views[0].moved(start), "the caller").copy()
        elements, is_covered = self._elements(memory, start)
        return elements[is_covered].reshape(self.shape)

    def offsets(self) -> Array:
        """Return where each element lies in the slot."""
        if self.is_declared:
            axes = np.indices(self.shape, sparse=True)
            return sum(map(np.multiply, axes, self.views[0].strides), np.zeros(self.shape, int))
        return np.flatnonzero(_covered(self.views)).reshape(self.shape) * self.dtype.itemsize

    def _elements(self, memory: Memory, start: int) -> tuple[Array, Array]:
        """Return the slot's elements without a copy, and which of them are the tensor's."""
        is_covered = _covered(self.views)
        whole = View(start, is_covered.shape, (self.dtype.itemsize,), self.dtype)
        return whole.of(memory.data), is_covered


def arguments_of(
    buffers: Iterable[tuple[int, Buffer]],
    uses: Mapping[int, SlotUse],
    unbound: Iterable[int],
    last: int | None,
) -> tuple[list[Argument], list[Argument]]:
    """Return the inputs and the outputs, among the buffers and the `unbound` slots.

    Slot 3 is scratch memory, as in every stream seen, unless it is the `last` one written.
    """
    found: dict[str, dict[object, Argument]] = {"input": {}, "output": {}}
    unnamed: dict[int, Buffer | None] = dict.fromkeys(unbound)
    for slot, buffer in buffers:
        if buffer.place in found and buffer.tensor and all(buffer.tensor.shape):
            found[buffer.place][buffer.tensor] = _declared(slot, buffer)
        elif buffer.place in found:
            unnamed[slot] = buffer
    for slot in sorted(unnamed.keys() & uses.keys()):
        use, own = uses[slot], unnamed[slot]
        if own and use.end > (size := own.section.size - own.offset):
            raise RunError(
                f"the tasks use slot{slot} up to {use.end:#x}, past its end at {size:#x}"
            )
        is_scratch = slot == SCRATCH_SLOT and use.is_written
        if use.reads and not is_scratch:
            found["input"][slot] = _inferred(slot, own, use.reads)
        if use.writes and (slot == last or not is_scratch):
            found["output"][slot] = _inferred(slot, own, use.writes)
    return list(found["input"].values()), list(found["output"].values())


def _declared(slot: int, buffer: Buffer) -> Argument:
    tensor = buffer.tensor
    assert tensor
    if tensor.element_type not in TYPES or prod(tensor.shape) > buffer.section.size:
        what = f"{tensor.element_type} {'x'.join(map(str, tensor.shape))}"
        raise RunError(f"the buffer of {tensor.name} cannot hold {what}")
    view = View(0, tensor.shape, tensor.strides, TYPES[tensor.element_type])
    return Argument(tensor.name, slot, buffer, tensor.shape, (view,))


def _inferred(
    slot: int, buffer: Buffer | None, used: Mapping[Operand | Weights, Operation]
) -> Argument:
    """Return the tensor that some operands cover. It is flat, unless one covers all of it."""
    views = tuple(dict.fromkeys(view for each in used.items() for view in _views(*each)))
    count = int(_covered(views).sum())
    ports = [each for each in used if isinstance(each, Operand) and each.port != "table"]
    shapes = (_by_address(view) for each in ports for view in views_of(each))
    shape = next((shape for shape in shapes if prod(shape) == count), (count,))
    is_constant = slot == WEIGHT_SLOT or len(ports) < len(used)
    return Argument(f"slot{slot}", slot, buffer, shape, views, False, is_constant)


def _views(used: Operand | Weights, op: Operation) -> Iterator[View]:
    if isinstance(used, Operand):
        yield from views_of(used)
    elif kernel := op.kernel:
        for share, lane in lanes_read(kernel, op.lanes):
            start = used.offset + lane.base
            if kernel.is_sparse or kernel.palette_bits:
                yield View(start, (lane.size // 2,), (2,), TYPES["fp16"])
                continue
            for tiles in tiles_of(kernel, share, start + kernel.header_bytes):
                yield from (tiles.weight, tiles.bias) if kernel.has_bias else [tiles.weight]


def _shared_type(views: Sequence[View]) -> "np.dtype[Any]":
    """Return the type of some views' elements, or that of bytes if they differ."""
    dtype, *others = {view.dtype for view in views}
    return TYPES["uint8"] if others else dtype


def _covered(views: Sequence[View]) -> Array:
    """Return which elements of a slot some views cover."""
    size = _shared_type(views).itemsize
    marks = np.zeros(-(-max(view.end for view in views) // size) * size, np.uint8)
    for view in views:
        view.mark(marks)
    return marks.view(f"u{size}") != 0


def _by_address(view: View) -> tuple[int, ...]:
    """Return a port's shape, with the axes that are longer than 1 in the order of their strides."""
    axes = sorted(zip(view.strides, view.shape, strict=True), reverse=True)
    longer = (length for _, length in axes if length > 1)
    return nchw(tuple(next(longer) if length > 1 else 1 for length in view.shape))
