"""The values of tasks whose fields agree with each other, as a compiler's do.

This module serves `valid_programs`, the fixtures and the benchmarks, and is not public.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tdtools.programs.build import build_file, build_task
from tdtools.programs.containers.contents import WEIGHT_SLOT, Tensor
from tdtools.programs.descriptors.framing import lone_task
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.load import load
from tdtools.programs.operations.lanes import whole_lines
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import (
    DMA_FORMATS,
    DRAM_LINE_BYTES,
    L2_LINE_BYTES,
    Route,
    broadcast_fields,
    dma_field,
    l2_field,
)
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.program import Program
from tdtools.programs.registers.vocabulary import Given

# With one source, `add` is a unary task.
TaskKind = Literal["conv", "copy", "relu", "lut", "add", "reduce"]
TaskValues = dict[str, Given]

PE_KINDS = ("add", "reduce")
AXES = ("channels", "height", "width")
_FP16_BYTES = 2
# A port that uses DMA passes through a buffer in L2, a part of a row at a time.
_STAGED_CHANNEL_BYTES, _STAGED_ROW_BYTES = 1 << 10, 1 << 17

# A look-up table: limits, the results beyond them, 33 knots, two lines, a shift and the mode.
_KNOTS = [math.tanh(knot / 4 - 4) for knot in range(33)]
TANH = struct.pack("<41e2h", -4, 4, -1, 1, *_KNOTS, 0, 0, 0, 0, 2, 0x01).ljust(TABLE_BYTES, b"\0")
_SOME_WEIGHTS = struct.pack("<251e", *(math.sin(n * n) / 8 for n in range(251)))

_BYPASS: TaskValues = {
    "ne.op_mode": "bypass",
    "ne.kernel_mode": "unity",
    "common.unicast_enable": 1,
}
_CORE_OPERATIONS: dict[TaskKind, TaskValues] = {
    "conv": {"ne.op_mode": "conv"},
    "copy": _BYPASS,
    "relu": _BYPASS | {"ne.nonlinear_mode": "relu"},
    "lut": _BYPASS | {"ne.nonlinear_mode": "lut"},
}

# A field of each register that a task reads, with the value that has no effect.
_NEUTRAL: TaskValues = {
    **{f"common.{name}_{axis}": 1 for name in ("stride", "upsample") for axis in "xyz"},
    **{f"common.kernel_{axis}": 1 for axis in ("depth", "height", "width")},
    **{f"common.{name}": 1 for name in ("in_depth", "out_depth", "num_groups", "unicast_channels")},
    "common.in_format": "fp16",
    "common.patch_width": 0,
    "common.src1_transpose": 0,
    "l2.src1_relu": 0,
    "tile_dma_src.src1_enable": 0,
    "tile_dma_dst.dst_enable": 0,
    "kernel_dma.master_enable": 0,
}
_NEUTRAL_IN_NE: TaskValues = {
    "ne.kernel_format": "fp16",
    "ne.acc_bias": 0.0,
    "ne.post_scale": 1.0,
    "kernel_dma.lut_enable": 0,
    "kernel_dma.kernel_ocg_stride": 0,
}
_NEUTRAL_IN_PE: TaskValues = {
    **{f"pe.{name}": 1.0 for name in ("scale", "pre_scale", "final_scale")},
    **{f"pe.{name}": 0.0 for name in ("bias", "epsilon")},
}


class Data(NamedTuple):
    """An fp16 tensor and where it lies: in a slot, or in L2 if `slot` is None.

    Its channels are outermost, unless `by_rows`. `gap` lines of padding follow each of those.
    """

    channels: int
    height: int
    width: int
    slot: int | None = None
    offset: int = 0
    chained: bool = False
    groups: int = 1
    by_rows: bool = False
    gap: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.channels, self.height, self.width

    @property
    def route(self) -> Route:
        if self.slot is not None:
            return "dma"
        return "l2_chain" if self.chained else "l2"

    @property
    def strides(self) -> dict[str, int]:
        line = L2_LINE_BYTES if self.slot is None else DRAM_LINE_BYTES
        inner = _round_up(self.width * _FP16_BYTES, line)
        outer = inner * (self.channels if self.by_rows else self.height) + self.gap * line
        whole = outer * (self.height if self.by_rows else self.channels)
        row, channel = (outer, inner) if self.by_rows else (inner, outer)
        return {"group": whole, "depth": whole, "channel": channel, "row": row}

    @property
    def size(self) -> int:
        return self.groups * self.strides["group"]

    def tensor(self, name: str, direction: str, procedure: str = "main") -> Tensor:
        """Return the description of this data as an input or output. Groups are its batch."""
        strides = (*(self.strides[axis] for axis in ("group", "channel", "row")), _FP16_BYTES)
        return Tensor(name, procedure, direction, "float16", (self.groups, *self.shape), strides)


@dataclass
class Recipe:
    """The arguments of `tdtools.build_file` for one program. Edit `tasks` to break it."""

    target: str
    tasks: list[TaskValues] = field(default_factory=list)
    tensors: Sequence[Tensor] = ()
    weight_bytes: int = 0
    scratch_bytes: int = 0
    layers: Mapping[int, Sequence[str]] = field(default_factory=dict)
    weights: bytearray | None = None  # if not None, tasks add a table and made-up weights to it
    _residents: list[tuple[int, int]] = field(default_factory=list, init=False, repr=False)

    def add(
        self,
        kind: TaskKind,
        sources: Sequence[Data],
        result: Data,
        options: TaskValues | None = None,
    ) -> None:
        """Append a task with these further values, and make room for its weights."""
        generation, options = schema(self.target), options or {}
        values = _operation_values(generation, kind, sources, result, options)
        sizes = _lane_sizes(generation, _known(generation, values | options))
        values |= self._port_values(dict(zip(("src1", "src2"), sources, strict=False), dst=result))
        if self.tasks and sources[0].slot is not None:
            values["tile_dma_src.src1_dependency_mode"] = 1
        # Older generations lack some of the fields, and do without them.
        values = _known(generation, values | options)
        if sizes:
            values |= _known(generation, _lane_values(generation, sizes, self.weight_bytes))
            self.weight_bytes += sum(sizes)
            if self.weights is not None:
                table = TANH if values.get("ne.nonlinear_mode") == "lut" else b""
                self.weights += b"".join(_filled(size, table) for size in sizes)
        self.tasks.append(values)

    def build(self) -> bytes:
        """Return the .hwx file."""
        return build_file(
            self.target,
            self.tasks,
            tensors=self.tensors,
            weights=None
            if self.weights is None
            else bytes(self.weights).ljust(self.weight_bytes, b"\0"),
            weight_bytes=self.weight_bytes,
            scratch_bytes=self.scratch_bytes,
            layers=self.layers,
        )

    def load(self) -> Program:
        """Return the program, built and then loaded as any file is."""
        return load(self.build())

    def _port_values(self, ports: Mapping[str, Data]) -> TaskValues:
        in_l2 = (data for data in ports.values() if data.slot is None)
        self._residents += [(data.offset, data.offset + data.size) for data in in_l2]
        values: TaskValues = {}
        taken = list(self._residents)
        for port, data in ports.items():
            base, strides = data.offset, data.strides
            if data.slot is not None:
                values |= _dma_values(schema(self.target), port, data, data.slot)
                strides = _staged_strides(data)
                base = _first_free(taken, strides["row"])
                taken.append((base, base + strides["row"]))
            values |= {
                l2_field(port, "type"): data.route,
                l2_field(port, "interleave"): 1,
                l2_field(port, "dma_format"): int(port == "dst" or data.slot is not None),
                l2_field(port, "base"): base,
                **{l2_field(port, f"{axis}_stride"): step for axis, step in strides.items()},
            }
        return values


def _known(generation: Schema, values: TaskValues) -> TaskValues:
    return {name: value for name, value in values.items() if generation.find(name)}


def _operation_values(
    generation: Schema, kind: TaskKind, sources: Sequence[Data], result: Data, options: TaskValues
) -> TaskValues:
    source = tuple(map(max, zip(*(data.shape for data in sources), strict=True)))
    output = result.shape[::-1] if options.get("common.out_transpose") else result.shape
    # A reduction's registers do not say that its output is collapsed.
    output = source if kind == "reduce" else output
    neutral = _NEUTRAL | (_NEUTRAL_IN_PE if kind in PE_KINDS else _NEUTRAL_IN_NE)
    values = {
        name: value
        for name, value in _known(generation, neutral).items()
        if generation.framing == "linked" or generation.values[name].default is None
    }
    for side, shape in (("in", source), ("out", output)):
        values |= {f"common.{side}_{axis}": size for axis, size in zip(AXES, shape, strict=True)}
    values |= {"common.num_groups": result.groups, "common.tile_height": output[1]}
    if kind not in PE_KINDS:
        cores = min(1 << (output[0] - 1).bit_length(), generation.lane_count)
        return (
            values
            | _CORE_OPERATIONS[kind]
            | {
                "common.task_type": "ne",
                "common.ocg_size": 0,
                "common.active_cores": cores.bit_length() - 1,
                "header.core_enable": cores.bit_length(),
            }
        )
    for port, data in zip(("src1", "src2"), sources, strict=False):
        lengths = zip(AXES, data.shape, source, strict=True)
        values |= {broadcast_fields(port)[axis]: 1 for axis, has, needs in lengths if has < needs}
    family, is_binary = "reduce" if kind == "reduce" else "elementwise", len(sources) > 1
    return values | {
        "common.task_type": f"{family}_{'binary' if is_binary else 'unary'}",
        "common.patch_width": 4,
        "pe.second_source": "src2" if is_binary else "none",
    }


def _dma_values(generation: Schema, port: str, data: Data, slot: int) -> TaskValues:
    # A second source needs the first one's switch, and on h13 takes its mode and interleave too.
    leader = port.replace("src2", "src1")
    formatted = leader if generation.framing == "linked" else port
    return _slot_values(generation, port, dma_field(port, "base"), slot) | {
        dma_field(leader, "enable"): 1,
        **{dma_field(formatted, name): 1 for name in ("format_mode", "interleave")},
        **({"common.src2_dma_enable": 1} if port == "src2" else {}),
        f"header.{port[:3]}_loc": 1,
        dma_field(port, "enable"): 1,
        dma_field(port, "mem_format"): DMA_FORMATS["fp16"][1],
        dma_field(port, "truncate"): 3,
        dma_field(port, "base"): data.offset,
        **{dma_field(port, f"{axis}_stride"): step for axis, step in data.strides.items()},
    }


def _staged_strides(data: Data) -> dict[str, int]:
    channel = min(_round_up(data.width * _FP16_BYTES, L2_LINE_BYTES), _STAGED_CHANNEL_BYTES)
    whole = min(data.channels * channel, _STAGED_ROW_BYTES)
    row = whole + data.gap * L2_LINE_BYTES
    return {"group": whole, "depth": whole, "channel": channel, "row": row}


def _first_free(taken: Sequence[tuple[int, int]], size: int) -> int:
    """Return the lowest offset at which `size` bytes overlap none of these spans."""
    offset = 0
    for start, end in sorted(taken):
        if offset + size > start:
            offset = max(offset, end)
    return offset


def _lane_sizes(generation: Schema, values: TaskValues) -> list[int]:
    op = Operation(lone_task(generation, build_task(generation, values)), {})
    if kernel := op.kernel:
        return [whole_lines(kernel.lane_bytes(share)) for share in kernel.shares]
    cores = min(1 << int(values.get("common.active_cores", 0)), int(values["common.out_channels"]))
    return [TABLE_BYTES] * cores if op.lookup else []


def _filled(size: int, table: bytes) -> bytes:
    return (table + _SOME_WEIGHTS * (size // len(_SOME_WEIGHTS) + 1))[:size]


def _lane_values(generation: Schema, sizes: Sequence[int], offset: int) -> TaskValues:
    values = _slot_values(generation, "kernel0", "kernel_dma.kernel_base", WEIGHT_SLOT)
    values |= {f"kernel_dma.master_{name}": 1 for name in ("enable", "has_transfer")}
    values["kernel_dma.kernel_base"] = offset
    first = offset if generation.framing == "linked" else 0
    for core, size in enumerate(sizes):
        lane = {"enable": 1, "base": first + sum(sizes[:core]), "size": size}
        values |= {f"kernel_dma.coeff_{name}[{core}]": number for name, number in lane.items()}
    return values


def _slot_values(generation: Schema, port: str, base: str, slot: int) -> TaskValues:
    if generation.framing == "linked":
        return {f"header.{port}_slot": slot, f"header.{port}_slot_enable": 1}
    return {f"{base}.slot": slot}


def _round_up(size: int, step: int) -> int:
    return size + -size % step
