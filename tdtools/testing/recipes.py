"""The values of tasks whose fields agree with each other, as a compiler's do.

This module serves `valid_programs`, the fixtures and the benchmarks, and is not public.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hypothesis import strategies as st

from tdtools.programs.build import build_file
from tdtools.programs.containers.contents import Tensor
from tdtools.programs.containers.hwx.write import FIRST_TENSOR_SLOT, SCRATCH_SLOT, WEIGHT_SLOT
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.flow.ports import (
    DRAM_LINE_BYTES,
    L2_LINE_BYTES,
    MEM_FORMAT_16_BITS,
    Route,
    dma_field,
    l2_field,
)
from tdtools.programs.load import load
from tdtools.programs.program import Program
from tdtools.programs.registers.catalog import catalog

TaskKind = Literal["conv", "relu", "lut", "add"]
TaskValues = dict[str, int | str]

# A port that uses DMA passes through a buffer in L2. Resident results must lie above these.
_FIRST_RESIDENT_BYTE = 0x3000
# Every generation's fields can address this much of L2.
_L2_IN_USE = 1 << 18
_STAGING = {"src1": 0, "src2": 0x1000, "dst": 0x2000}

_FP16_BYTES, _TABLE_BYTES = 2, 128
_UNIT_FIELDS = ("kernel_width", "kernel_height", "stride_x", "stride_y", "upsample_x", "upsample_y")
_OPERATIONS: dict[TaskKind, TaskValues] = {
    "conv": {"ne.op_mode": "conv"},
    "relu": {"ne.op_mode": "bypass", "ne.kernel_mode": "unity", "ne.nonlinear_mode": "relu"},
    "lut": {"ne.op_mode": "bypass", "ne.kernel_mode": "unity", "ne.nonlinear_mode": "lut"},
    "add": {"common.task_type": "elementwise_binary", "pe.second_source": "src2"},
}


class Data(NamedTuple):
    """An fp16 tensor and where it lies: in a slot, or in L2 if `slot` is None."""

    channels: int
    height: int
    width: int
    slot: int | None = None
    offset: int = 0
    chained: bool = False

    @property
    def route(self) -> Route:
        if self.slot is not None:
            return "dma"
        return "l2_chain" if self.chained else "l2"

    @property
    def row_stride(self) -> int:
        line = L2_LINE_BYTES if self.slot is None else DRAM_LINE_BYTES
        return _round_up(self.width * _FP16_BYTES, line)

    @property
    def channel_stride(self) -> int:
        return self.height * self.row_stride

    @property
    def size(self) -> int:
        return self.channels * self.channel_stride

    def tensor(self, name: str, direction: str, procedure: str = "main") -> Tensor:
        """Return the description of this data as an input or output."""
        strides = self.size, self.channel_stride, self.row_stride, _FP16_BYTES
        return Tensor(name, procedure, direction, "float16", (1, *self[:3]), strides)


@dataclass
class Recipe:
    """The arguments of `tdtools.build_file` for one program. Edit `tasks` to break it."""

    target: str
    tasks: list[TaskValues] = field(default_factory=list)
    tensors: Sequence[Tensor] = ()
    weight_bytes: int = 0
    scratch_bytes: int = 0
    layers: Mapping[int, Sequence[str]] = field(default_factory=dict)

    def add(self, operation: TaskKind, sources: Sequence[Data], result: Data) -> None:
        """Append a task, and make room for its weights."""
        generation, channels = schema(self.target), result.channels
        cores = min(1 << (channels - 1).bit_length(), generation.lane_count)
        values = _operation_values(generation, operation, sources[0], result, cores)
        for port, data in [*zip(("src1", "src2"), sources, strict=False), ("dst", result)]:
            values |= _port_values(generation, port, data)
        if operation in ("conv", "lut"):
            share = -(-channels // cores) * sources[0].channels * _FP16_BYTES
            size = _round_up(share, DRAM_LINE_BYTES) if operation == "conv" else _TABLE_BYTES
            count = min(cores, channels)
            values |= _lane_values(generation, count, size, self.weight_bytes)
            self.weight_bytes += count * size
        # Older generations lack some of the fields, and do without them.
        self.tasks.append({name: value for name, value in values.items() if generation.find(name)})

    def build(self) -> bytes:
        """Return the .hwx file."""
        return build_file(
            self.target,
            self.tasks,
            tensors=self.tensors,
            weight_bytes=self.weight_bytes,
            scratch_bytes=self.scratch_bytes,
            layers=self.layers,
        )

    def load(self) -> Program:
        """Return the program, built and then loaded as any file is."""
        return load(self.build())


@st.composite
def valid_recipes(draw: st.DrawFn, target: str | None = None, max_tasks: int = 6) -> Recipe:
    """Draw the values of a valid program, so that a test can break it before loading it."""
    recipe = Recipe(target or draw(st.sampled_from(list(catalog().targets))))
    can_add = "common.task_type" in schema(recipe.target).values
    channels = st.integers(1, 40)
    height, width = draw(st.integers(1, 4)), draw(st.integers(1, 40))
    first = source = Data(draw(channels), height, width, FIRST_TENSOR_SLOT)
    kept, free_l2 = [first], _FIRST_RESIDENT_BYTE
    count = draw(st.integers(1, max_tasks))
    for position in range(1, count + 1):
        addends = [data for data in kept if can_add and data.channels == source.channels]
        operations: list[TaskKind] = ["conv", "relu", "lut"]
        operation = draw(st.sampled_from([*operations, "add"] if addends else operations))
        sources = [source, draw(st.sampled_from(addends))] if operation == "add" else [source]
        result = Data(draw(channels) if operation == "conv" else source.channels, height, width)
        if position == count:
            result = result._replace(slot=FIRST_TENSOR_SLOT + 1)
        elif free_l2 + result.size <= _L2_IN_USE and draw(st.booleans()):
            result = result._replace(offset=free_l2, chained=draw(st.booleans()))
            free_l2 += result.size
        else:
            result = result._replace(slot=SCRATCH_SLOT, offset=recipe.scratch_bytes)
            recipe.scratch_bytes += result.size
        recipe.add(operation, sources, result)
        kept += [] if result.chained else [result]
        source = result
    recipe.tensors = [first.tensor("x", "input"), source.tensor("y", "output")]
    return recipe


def _operation_values(
    generation: Schema, operation: TaskKind, source: Data, result: Data, cores: int
) -> TaskValues:
    values: TaskValues = {
        # A linked packet that wrote only address 0 would look like a zeroed stretch.
        **{value.name: value.default or 0 for value in generation.word_at(4).fields},
        **{f"common.{name}": 1 for name in _UNIT_FIELDS},
        "common.task_type": "ne",
    }
    for side, data in (("in", source), ("out", result)):
        for axis, size in zip(("channels", "height", "width"), data[:3], strict=True):
            values[f"common.{side}_{axis}"] = size
    if operation != "add":
        values["common.active_cores"] = cores.bit_length() - 1
        values["header.core_enable"] = cores.bit_length()
    return values | _OPERATIONS[operation]


def _port_values(generation: Schema, port: str, data: Data) -> TaskValues:
    values: TaskValues = {l2_field(port, "type"): data.route, l2_field(port, "interleave"): 1}
    if data.slot is not None:
        values |= _slot_values(generation, port, dma_field(port, "base"), data.slot) | {
            l2_field(port, "base"): _STAGING[port],
            dma_field(port, "enable"): 1,
            dma_field(port, "interleave"): 1,
            dma_field(port, "format_mode"): 1,
            dma_field(port, "mem_format"): MEM_FORMAT_16_BITS,
        }
        if port == "src2":
            values["tile_dma_src.src1_enable"] = 1
    block_field = l2_field if data.slot is None else dma_field
    return values | {
        block_field(port, "base"): data.offset,
        block_field(port, "row_stride"): data.row_stride,
        block_field(port, "channel_stride"): data.channel_stride,
    }


def _lane_values(generation: Schema, count: int, size: int, offset: int) -> TaskValues:
    values = _slot_values(generation, "kernel0", "kernel_dma.kernel_base", WEIGHT_SLOT)
    values |= {"kernel_dma.master_enable": 1, "kernel_dma.kernel_base": offset}
    first = offset if generation.framing == "linked" else 0
    for core in range(count):
        lane = {"enable": 1, "base": first + core * size, "size": size}
        values |= {f"kernel_dma.coeff_{name}[{core}]": number for name, number in lane.items()}
    return values


def _slot_values(generation: Schema, port: str, base: str, slot: int) -> TaskValues:
    if generation.framing == "linked":
        return {f"header.{port}_slot": slot, f"header.{port}_slot_enable": 1}
    return {f"{base}.slot": slot}


def _round_up(size: int, step: int) -> int:
    return size + -size % step
