"""The one reading of a task, on which words, flow, rules, weights and results all build."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from tdtools.programs.containers.contents import Buffer
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations.addresses import address_in
from tdtools.programs.operations.arithmetic import arithmetic_of, check_shapes
from tdtools.programs.operations.doubts import Doubts, Unknown
from tdtools.programs.operations.lanes import (
    KERNEL_FIELDS,
    Kernel,
    Lane,
    active_lanes,
    check_lanes,
    kernel_of,
    lane_extents,
)
from tdtools.programs.operations.ports import (
    PORT_FIELDS,
    PORTS,
    Footprint,
    Operand,
    dma_field,
    l2_field,
    operands_of,
    slot_of,
)
from tdtools.programs.operations.shapes import Shape, shapes_of
from tdtools.programs.operations.steps import Conv, Lookup, Step
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.operations.words import MOVES, Signature, movement, signature_of

_BASES = {
    port: (dma_field(port, "base"), dma_field(port, "base_hi"), l2_field(port, "base"))
    for port in PORTS
}
_LANE_SIZE_FIELDS = (*KERNEL_FIELDS, "kernel_dma.coeff_enable", "kernel_dma.coeff_size")
_TABLE_LAYOUT = Shape(1, 1, 1, TABLE_BYTES // 2), 1, "fp16", Footprint.dense(TABLE_BYTES)


class Weights(NamedTuple):
    """What a task's lanes read. Their bases count from `offset` bytes past the slot's address.

    In `extents`, each lane reaches to the end of its last tile. If that is not known, it has the
    lanes as they are, and not `is_sized`.
    """

    slot: int | None
    buffer: Buffer | None
    offset: int
    extents: tuple[Lane, ...]
    is_sized: bool

    @property
    def section_offset(self) -> int:
        """Where the bases count from in the buffer's section, or in the slot if it has none."""
        return self.offset + (self.buffer.offset if self.buffer else 0)


class _Layer:
    """The parts of an operation that do not depend on where its data lies. Tasks share them."""

    def __init__(self, task: Descriptor) -> None:
        self._task, self.arithmetic = task, arithmetic_of(task)

    @cached_property
    def ports(self) -> tuple[tuple[Operand, ...], tuple[Unknown, ...]]:
        return operands_of(self._task)

    @cached_property
    def kernel(self) -> Kernel | None:
        return kernel_of(self._task) if self.arithmetic.conv else None

    @cached_property
    def misfits(self) -> tuple[Unknown, ...]:
        doubts, (source, result, _) = Doubts(self._task), shapes_of(self._task)
        check_shapes(self.arithmetic, source, result, doubts)
        has_lanes = self.arithmetic.conv or self.arithmetic.lookup or active_lanes(self._task)
        return doubts.explained() + (_lane_misfits(self._task) if has_lanes else ())


@depends_on(_LANE_SIZE_FIELDS)
def _lane_misfits(task: Descriptor) -> tuple[Unknown, ...]:
    doubts, kernel, lookup = Doubts(task), kernel_of(task), arithmetic_of(task).lookup
    check_lanes(kernel, active_lanes(task), bool(lookup and lookup.is_in_lane), doubts)
    return (kernel.unknown if kernel else ()) + doubts.explained()


_layer_of = depends_on([*PORT_FIELDS, *_LANE_SIZE_FIELDS])(_Layer)


class Operation:
    """What a task does: the `steps` that take its `sources` to its `result`.

    It is immutable. Each part is worked out when it is first asked for, and once for all the tasks
    whose registers agree in it.
    """

    __slots__ = ("_buffers", "_lanes", "_operands", "_shared", "_task", "_weights")

    def __init__(self, task: Descriptor, buffers: Mapping[int, Buffer]) -> None:
        self._task, self._buffers = task, buffers
        self._shared: _Layer | None = None
        self._lanes: tuple[Lane, ...] | None = None
        self._weights: Weights | None = None
        self._operands: tuple[Operand, ...] = ()

    def __repr__(self) -> str:
        return f"<Operation {self.signature}: {', '.join(map(repr, self.steps)) or 'no steps'}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def _value(self) -> tuple[object, ...]:
        parts = self.operands, self.weights, self.kernel, self.table
        return self.unit, self.steps, *parts, self.unknown

    @property
    def _layer(self) -> _Layer:
        if self._shared is None:
            self._shared = _layer_of(self._task)
        return self._shared

    @property
    def unit(self) -> Literal["ne", "pe"]:
        """Whether the cores or the planar engine do the work."""
        return self._layer.arithmetic.unit

    @property
    def steps(self) -> tuple[Step, ...]:
        """What is computed, in order. A copy has no steps."""
        return self._layer.arithmetic.steps

    @property
    def conv(self) -> Conv | None:
        """The convolution among the steps, if there is one."""
        return self._layer.arithmetic.conv

    @property
    def lookup(self) -> Lookup | None:
        """The look-up among the steps, if there is one."""
        return self._layer.arithmetic.lookup

    @property
    def is_opaque(self) -> bool:
        """Whether a step is unlike any in real programs, so that even the sizes are not known."""
        return self._layer.arithmetic.is_opaque

    @property
    def signature(self) -> Signature:
        """The operation in words, with the shapes that go in and come out."""
        signature = signature_of(self._task)
        if signature.operator in MOVES:
            source, *_, result = self._layer.ports[0]
            return signature._replace(operator=movement(source, result, signature))
        return signature

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The sources, and then the result."""
        if not self._operands:
            self._operands = tuple(map(self._placed, self._layer.ports[0]))
        return self._operands

    @property
    def sources(self) -> tuple[Operand, ...]:
        return self.operands[:-1]

    @property
    def result(self) -> Operand:
        return self.operands[-1]

    @property
    def second_result(self) -> int | None:
        """The offset in L2 of a further result. No real task has one, so its size is not known."""
        return self._task.get("l2.result2_base")

    @property
    def lanes(self) -> tuple[Lane, ...]:
        """The active lanes."""
        if self._lanes is None:
            self._lanes = active_lanes(self._task)
        return self._lanes

    @property
    def weights(self) -> Weights | None:
        """What the lanes read, or None if none is active."""
        if not self._weights and (lanes := self.lanes):
            slot, buffer, offset = self._bound(*weight_source(self._task))
            is_strided = self._task.get("kernel_dma.kernel_ocg_stride") and self.kernel
            extents = lane_extents(lanes, self.kernel) if is_strided else lanes
            self._weights = Weights(slot, buffer, offset, extents or lanes, bool(extents))
        return self._weights

    @property
    def kernel(self) -> Kernel | None:
        """How the convolution's weights lie in the lanes, or None if it has none."""
        return self._layer.kernel

    @property
    def table(self) -> Operand | None:
        """The look-up table, if there is one. Its slot is None if nothing says where it lies."""
        if not (lookup := self.lookup):
            return None
        slot, buffer, offset = None, None, 0
        if not lookup.is_in_lane:
            slot, buffer, offset = self._bound(*_address(self._task, "lut", "kernel_dma.lut_base"))
        elif weights := self.weights:
            slot, buffer, offset = weights.slot, weights.buffer, weights.offset + self.lanes[0].base
        return Operand(offset, 0, buffer, "table", "dma", slot, *_TABLE_LAYOUT)

    @property
    def separate_table(self) -> Operand | None:
        """The look-up table, if it has a transfer of its own and so lies in no lane."""
        return self.table if (lookup := self.lookup) and not lookup.is_in_lane else None

    @property
    def unknown(self) -> tuple[Unknown, ...]:
        """What is not understood. If this is empty, the steps are the whole truth."""
        from tdtools.programs.operations.unseen import unseen_values  # slow to import

        layer = self._layer
        found = (
            layer.arithmetic.unknown + layer.ports[1] + unseen_values(self._task) + layer.misfits
        )
        first: dict[str, Unknown] = {}
        for each in found:
            first.setdefault(each.field, each)
        return tuple(first.values())

    @property
    def unknown_in_lanes(self) -> tuple[Unknown, ...]:
        """The part of `unknown` with which the lanes cannot be unpacked."""
        return _lane_misfits(self._task)

    def _placed(self, operand: Operand) -> Operand:
        get, (base, high, in_l2) = self._task.get, _BASES[operand.port]  # type: ignore[index]
        offset = l2_offset = get(in_l2) or 0
        if operand.is_in_dram:
            offset = (get(base) or 0) + (get(high) or 0)
        buffer = None if operand.slot is None else self._buffers.get(operand.slot)
        return Operand._make((offset, l2_offset, buffer, *operand[3:]))

    def _bound(self, slot: int | None, offset: int) -> tuple[int | None, Buffer | None, int]:
        return (None, None, 0) if slot is None else (slot, self._buffers.get(slot), offset)


def weight_source(task: Descriptor) -> tuple[int | None, int]:
    """Return the slot that a task's lanes read, and the offset that their bases count from."""
    return _address(task, "kernel0", "kernel_dma.kernel_base")


def _address(task: Descriptor, port: str, base: str) -> tuple[int | None, int]:
    return slot_of(task, port, base), address_in(task, base)
