"""Derives the registers of a task that names its tensors, as Apple's compiler would set them.

A typed value always stays, and the values that are derived after it follow from it.
"""

from collections.abc import Mapping
from fractions import Fraction
from math import prod

from tdtools import wording
from tdtools.errors import BuildError
from tdtools.programs.assembly.activations import LOG2_E
from tdtools.programs.assembly.buffers import Placed
from tdtools.programs.assembly.tasks import TaskText
from tdtools.programs.containers.image import extent_of
from tdtools.programs.descriptors.positions import CLOSING_EVENTS, OPENING_EVENTS
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import (
    DMA_FORMATS,
    ELEMENT_BYTES,
    FORMAT_FIELDS,
    L2_BYTES,
    L2_LINE_BYTES,
    Operand,
    broadcast_fields,
    dma_field,
    l2_field,
)
from tdtools.programs.operations.shapes import COUNT_FIELDS
from tdtools.programs.registers.vocabulary import Given

TARGETS = ("h13", "h14")

Values = dict[str, Given]

_TYPES = {"float16": "fp16", "int8": "int8", "uint8": "uint8"}
_AXES = ("channels", "height", "width")
# The cores take 128 columns at a time. L2's banks repeat after as many bytes.
_STRIP_BYTES = 0x100
# The compiler's estimate of a task's time is mostly that of its transfers, at this rate.
_BYTES_PER_CYCLE = Fraction(102400, 3)
_ALIASES = ("conv_src", "conv_result", "planar_src", "planar_result")

# What follows holds in all of Apple's tasks of the kind, or else in most. Where its compilers
# differ on h13, these are the values of the programs that have run under Linux.
_EVERY_TASK: Values = {
    **{f"header.{name}": 1 for name in ("spl", "tsr", "tse", "src_loc", "dst_loc")},
    **{f"common.{name}_{axis}": 1 for name in ("stride", "upsample") for axis in "xy"},
    **{f"common.{name}": 1 for name in ("kernel_height", "kernel_width", "unicast_channels")},
    # By their names, these make a task wait until the one before has left its buffers in L2.
    **{l2_field(port, f"alias_{name}"): 1 for port in ("src1", "dst") for name in _ALIASES},
}
# From h14 a task leaves these out.
_LINKED_TASK: Values = {
    **{f"common.{name}": 1 for name in ("in_depth", "out_depth", "kernel_depth")},
    **{f"common.{name}": 1 for name in ("stride_z", "upsample_z")},
    **{dma_field("src2", f"cache_hint{name}"): 2 for name in ("", "_reuse", "_no_reuse")},
    **{f"kernel_dma.{name}_cache_hint": 2 for name in ("bias", "post_scale", "palette", "lut")},
    "common.in2_format": 0,
    "ne.kernel_format": 0,
    "unknown.0x13840": 0x100,
}
_UNIT_VALUES: Mapping[str, Values] = {
    "ne": {
        "common.info_network_id": 1,
        "ne.arg_select": 1,
        "ne.post_scale": 1.0,
    },
    "pe": {
        "common.info_task_id": 0,
        **{f"pe.{name}": 1.0 for name in ("scale", "pre_scale", "final_scale")},
    },
}
_UNUSED_EVENTS = {"h13": {"header.log_events": 0x08}, "h14": {"header.debug_log_events": 0x02}}


class Lowering:
    """One task of the short form. `ports` has the tensor of each port that it names.

    `derive_operation` comes before the task's constants are packed, and `derive_transfers` after.
    """

    def __init__(self, task: TaskText, ports: Mapping[str, Placed]) -> None:
        if task.schema.target not in TARGETS:
            known = wording.listing(TARGETS)
            raise BuildError(f"tasks can name their tensors only for {known}; type its values")
        if not {"src1", "dst"} <= ports.keys():
            raise BuildError("a task that names a tensor needs both src1= and dst=")
        self._task, self._ports, self._put = task, ports, task.derive
        self._is_linked = task.schema.framing == "linked"
        names = (ref.name for word in task.draft.words for ref in word.fields)
        self._typed = set(filter(task.is_typed, names))

    def derive_operation(self, kernel: tuple[int, ...] | None, table: str | None) -> None:
        """Say what the task computes. `kernel` is the shape of its weights."""
        unit = self._unit(bool(kernel or table))
        for port, (tensor, _, _) in self._ports.items():
            if tensor.element_type not in _TYPES or not all(tensor.shape):
                what = f"{tensor.element_type} {_text(tensor.shape)}"
                raise BuildError(f"{tensor.name} is {what}, but a task takes {', '.join(_TYPES)}")
            self._put(FORMAT_FIELDS[port], _TYPES[tensor.element_type])
        if table == "exp":
            if "ne.post_scale" in self._typed:
                raise BuildError("`table exp` needs ne.post_scale for itself; scale the weights")
            self._put("ne.post_scale", LOG2_E)
        if table:
            self._put("ne.nonlinear_mode", "lut")
        if kernel:
            self._convolution(kernel)
        else:
            self._elementwise(unit)
        self._put_all(_EVERY_TASK | _UNIT_VALUES[unit])
        op = self._check_result()
        if unit == "ne":
            self._share_among_cores(op)

    def _put_all(self, values: Values) -> None:
        for name, value in values.items():
            self._put(name, value)

    def _unit(self, has_constants: bool) -> str:
        """Choose between the cores and the planar engine, and refuse what that one would ignore."""
        has_src2 = "src2" in self._ports
        if has_src2 and has_constants:
            raise BuildError("a task with a kernel or a table has no src2; use a second task")
        types_pe = any(name.startswith("pe.") for name in self._typed)
        kind = "elementwise_unary" if types_pe and not has_constants else "ne"
        unit = (
            "pe"
            if self._put("common.task_type", "elementwise_binary" if has_src2 else kind)
            else "ne"
        )
        idle = "ne." if unit == "pe" else "pe."
        unused = [name for name in sorted(self._typed) if name.startswith(idle)]
        unused += ["a kernel or a table"] if unit == "pe" and has_constants else []
        unused += ["src2"] if unit == "ne" and has_src2 else []
        if unused:
            hint = "; its ReLU is pe.relu_enable=1" if "ne.nonlinear_mode" in unused else ""
            raise BuildError(f"this task runs in the {unit} block, which ignores {unused[0]}{hint}")
        return unit

    def _convolution(self, kernel: tuple[int, ...]) -> None:
        source, result = (self._ports[port].tensor for port in ("src1", "dst"))
        (outputs, inputs, *sides), (_, channels, *sizes) = kernel, source.shape
        if source == result:
            raise BuildError("a convolution would overwrite its source as it reads it")
        if source.shape[0] > 1:
            raise BuildError(
                f"a convolution takes no batch; put that of {source.name} in its width"
            )
        if outputs != result.shape[1] or channels % inputs or outputs % (channels // inputs):
            raise BuildError(
                f"a kernel of {outputs} outputs × {inputs} inputs does not lead from the {channels}"
                f" channels of {source.name} to the {result.shape[1]} of {result.name}"
            )
        is_depthwise = self._put("common.unicast_enable", inputs == 1 < channels == outputs)
        groups = self._put("common.num_groups", 1 if is_depthwise else channels // inputs) or 1
        self._put_shape("in", (channels // groups, *sizes))
        self._put_shape("out", (outputs // groups, *result.shape[2:]))
        self._put_all({"ne.kernel_format": "fp16", "ne.binary_point": -4})
        windows = list(zip(sizes, result.shape[2:], sides, strict=True))
        typed = (
            self._task.get(name)
            for name in ("common.stride_x", "common.stride_y")
            if name in self._typed
        )
        stride = next(typed, 0) or (1 if all(_padding(*each, 1) >= 0 for each in windows) else 2)
        for axis, edge, step, window in zip(_AXES[1:], ("top", "left"), "yx", windows, strict=True):
            (size, output, side), total = window, _padding(*window, stride)
            if not -stride < total < 2 * side - 1:
                raise BuildError(
                    f"a kernel {axis} of {side} does not lead from the {axis} {size} of"
                    f" {source.name} to the {output} of {result.name}, at a stride of {stride}"
                )
            self._put(f"common.kernel_{axis}", side)
            self._put(f"common.stride_{step}", stride)
            self._put(f"common.pad_{edge}", max(total, 0) // 2)

    def _elementwise(self, unit: str) -> None:
        """Give the task the shape of its sources, which are broadcast. Groups are the batch."""
        sources = {port: each.tensor for port, each in self._ports.items() if port != "dst"}
        batch, *shape = map(max, *(each.shape for each in sources.values()), (1, 1, 1, 1))
        for port, tensor in sources.items():
            if any(
                size not in (1, n) for size, n in zip(tensor.shape, (batch, *shape), strict=True)
            ):
                shapes = wording.listing([_text(each.shape) for each in sources.values()])
                raise BuildError(f"the sources' shapes, {shapes}, cannot be broadcast together")
            for axis, size, whole in zip(_AXES, tensor.shape[1:], shape, strict=True):
                if size < whole:
                    self._put(broadcast_fields(port)[axis], 1)
        self._put("common.num_groups", batch)
        self._put_shape("in", tuple(shape))
        self._put_shape("out", tuple(shape))
        if unit == "ne":
            self._put_all({"ne.op_mode": "bypass", "ne.kernel_mode": "unity"})
            self._put("common.unicast_enable", 1)
        elif "src2" in sources:
            self._put("pe.second_source", "src2")

    def _put_shape(self, side: str, shape: tuple[int, ...]) -> None:
        self._put_all({f"common.{side}_{a}": size for a, size in zip(_AXES, shape, strict=True)})

    def _check_result(self) -> Operation:
        """Return the operation so far, unless its result cannot be the tensor that dst names."""
        op, tensor = Operation(self._task.decoded(), {}), self._ports["dst"].tensor
        (channels, _, height, width), groups = op.result.shape, op.result.groups
        shape = (1, groups * (channels or 0)) if op.kernel else (groups, channels)
        if (*shape, height, width) != tensor.shape and self._typed.isdisjoint(COUNT_FIELDS):
            raise BuildError(
                f"the result is {_text((*shape, height, width))}, but {tensor.name} is"
                f" {_text(tensor.shape)}"
            )
        return op

    def _share_among_cores(self, op: Operation) -> None:
        """Choose the cores, their tiles of outputs, and the rows that they take at a time."""
        self._task.choose_cores()
        channels, _, height, width = (size or 1 for size in op.signature.output)
        is_small = self._put(
            "common.small_source_mode", bool(op.kernel) and max(height, width) <= 8
        )
        share = -(-channels >> self._task.get("common.active_cores"))
        is_dense = op.kernel and op.conv and not op.conv.is_depthwise
        tile = self._put("common.ocg_size", min(_log2(share), 4 + is_small) if is_dense else 0)
        if width <= 8 and (op.kernel or height > 1):
            splits = 4, 4, 4
        elif width <= 16 and height > 1:
            splits = 0, 0, 3
        elif op.kernel or (height > 1 and not op.steps):
            splits = 0, 0, 0
        else:
            splits = 1, int(height > 1), 1
        for name, split in zip(("pref", "min", "max"), splits, strict=True):
            self._put(f"common.split_height_{name}", split)
        # Two tiles of 32 outputs would not fit the accumulators.
        self._put("common.acc_double_buffer", tile < 5 and self._is_linked and not _has_window(op))

    def derive_transfers(self, is_first: bool, is_last: bool) -> None:
        """Say how the data comes and goes, and what the task waits for."""
        op, put = Operation(self._task.decoded(), {}), self._put
        task_id, has_src2 = self._task.get("header.task_id"), "src2" in self._ports
        for operand in op.operands:
            self._dma(operand, bool(op.kernel), task_id % 0x100)
        # Any source but an input is an earlier task's result. One wait serves both sources.
        sources = (each.tensor for port, each in self._ports.items() if port != "dst")
        waits = not is_first and any(each.direction != "input" for each in sources)
        put("tile_dma_src.src1_dependency_mode", waits)
        put("common.task_config.unnamed", 3 if has_src2 and not self._is_linked else 1)
        self._stage(op)
        self._log_events(is_first, is_last)
        moved = [extent_of(each.tensor) for each in self._ports.values()]
        moved += (lane.size for lane in op.lanes)
        put("header.exe_cycles", min(sum(moved) // _BYTES_PER_CYCLE, 0xFFFF))
        if self._is_linked:
            put("header.last_network_id", not is_first)
            put("common.src2_dma_enable", has_src2)
            self._put_all(_LINKED_TASK)
        elif op.lanes or op.lookup:
            put("kernel_dma.master_tag", (task_id + 1) % 0x100)
            if task_id:  # this also switches the idle lanes off, whatever the task before did
                put("kernel_dma.coeff_user_tag[0-15]", task_id % 0x100)
            if not op.lanes:
                put("kernel_dma.lut_user_tag", task_id % 0x100)

    def _log_events(self, is_first: bool, is_last: bool) -> None:
        events = {"header.log_events": 0x400 * self._is_linked, "header.debug_log_events": 0xFFF800}
        for name, usual in events.items():
            own = OPENING_EVENTS[name] * is_first | CLOSING_EVENTS[name] * is_last
            self._put(name, usual | own & ~_UNUSED_EVENTS[self._task.schema.target].get(name, 0))

    def _dma(self, operand: Operand, is_grouped: bool, tag: int) -> None:
        """Point a port at its tensor in DRAM."""
        port, (tensor, slot, offset) = operand.port, self._ports[operand.port]
        batch, channel, row, element = tensor.strides
        if element != ELEMENT_BYTES[_TYPES[tensor.element_type]]:
            raise BuildError(
                f"a task cannot step {element} bytes between the elements of {tensor.name}"
            )
        channels, _, height, _ = (size or 1 for size in operand.shape)
        group = channels * channel if is_grouped else batch * (tensor.shape[0] > 1)
        strides = {
            "row": (height, row),
            "channel": (channels, channel),
            "depth": (1, max(channels * channel, height * row)),
            "group": (operand.groups, group * (operand.groups > 1)),
        }
        values: Values = {
            f"{axis}_stride": stride
            for axis, (length, stride) in strides.items()
            if length > 1 or self._is_linked
        }
        mode, memory = DMA_FORMATS[_TYPES[tensor.element_type]]
        values |= {"base": offset, "mem_format": memory, "truncate": 3}
        values |= {"data_set_id": 14, "user_tag": tag}
        if port == "dst":
            values |= {"cache_hint": 3, "zero_pad_first": 1, "zero_pad_last": 1}
        else:
            values |= {"cache_hint": 2, "cache_hint_reuse": 14, "cache_hint_no_reuse": 12}
        # The first source's switch serves both, and on h13 so do its mode and interleave.
        if port != "src2" or not self._is_linked:
            values |= {"format_mode": mode, "interleave": 1}
        if port != "src2":
            values["enable"] = 1
            self._put(l2_field(port, "interleave"), 1)
            self._put(l2_field(port, "dma_format"), f"bits{8 * element}")
        self._put_all({dma_field(port, name): value for name, value in values.items()})
        if self._is_linked:
            self._put_all({f"header.{port}_slot": slot, f"header.{port}_slot_enable": 1})
        else:
            self._put(dma_field(port, "base.slot"), slot)
        self._put(l2_field(port, "type"), "dma")

    def _stage(self, op: Operation) -> None:
        """Give each port its strip of L2, through which DMA passes."""
        rows, columns, gap = self._ne_strip(op) if op.unit == "ne" else self._patch(op)
        end = 0
        for source in op.sources:
            if source.port == "src2" and self._ports["src2"] != self._ports["src1"]:
                end += (0x40 - end) % 0x80  # in another bank than src1
            base = self._put(l2_field(source.port, "base"), end)
            end = base + self._strip(source, columns, gap) * min(rows, source.shape.height or 1)
            _check_fits(end)
        base = self._put("l2.result_base", end)
        # Only h13's products with one vector stage their whole result.
        is_whole = self._is_linked and op.kernel and op.result.shape[2:] == (1, 1)
        is_buffered = self._put("l2.result_buffer_mode", not is_whole)
        self._put("tile_dma_dst.dst_l2_buffer_mode", is_buffered)
        if is_buffered:
            outputs = op.kernel.tile_size * op.kernel.core_groups if op.kernel else 16
            end = base + outputs * min(_row_bytes(op.result, columns), _STRIP_BYTES)
        else:
            end = base + self._strip(op.result, columns, 0x20)
        _check_fits(end)

    def _ne_strip(self, op: Operation) -> tuple[int, int, int]:
        """Return the rows and columns of the source that are staged, and the gap after a row."""
        conv, get = op.conv, self._task.get
        height, width = (size or 1 for size in op.sources[0].shape[2:])
        rows = self._put("common.tile_height", op.signature.output.height or 1)
        if conv and _has_window(op):
            rows, columns = rows * conv.stride[0] + conv.kernel[0] - 1, width
        else:
            columns = 64 if get("common.split_height_min") == 1 else 128
        gap = 0 if get("common.split_height_max") < 3 else 0x20 if _has_window(op) else 0x30
        return min(rows, height), columns, gap

    def _patch(self, op: Operation) -> tuple[int, int, int]:
        """Return the same for the planar engine, which takes the largest patch that fits."""
        channels, _, height, width = (size or 1 for size in op.signature.input)
        down, across = min(_log2(height), 5), min(max(_log2(width), 4), 9)
        # Half of L2 is left for the gaps and the result.
        while len(op.sources) * channels << down + across + 1 > L2_BYTES // 2 and down + across > 4:
            down, across = (down - 1, across) if down else (0, across - 1)
        columns = 1 << self._put("common.patch_width", across)
        rows = self._put(
            "common.tile_height", min(height, 1 << self._put("common.patch_height", down))
        )
        return rows, columns, 0x20 if columns <= 16 else 0

    def _strip(self, operand: Operand, columns: int, gap: int) -> int:
        """Give a port its strides in L2, and return that of a row. The gap shifts its banks."""
        port = operand.port
        channel = self._put(l2_field(port, "channel_stride"), _row_bytes(operand, columns))
        whole = channel * (operand.shape.channels or 1)
        _check_fits(whole + gap)
        self._put_all({l2_field(port, f"{axis}_stride"): whole for axis in ("depth", "group")})
        return self._put(l2_field(port, "row_stride"), whole + gap * (whole % _STRIP_BYTES == 0))


def _row_bytes(operand: Operand, columns: int) -> int:
    size = min(operand.shape.width or 1, columns) * ELEMENT_BYTES[operand.element_type or ""]
    return size + -size % L2_LINE_BYTES


def _check_fits(end: int) -> None:
    if end >= L2_BYTES:
        raise BuildError(
            f"its data passes through L2, which has {wording.byte_size(L2_BYTES)}, but would need"
            f" more than {wording.byte_size(end)}; cut the layer into fewer rows or channels"
        )


def _has_window(op: Operation) -> bool:
    return bool(op.conv and prod(op.conv.kernel + op.conv.stride) > 1)


def _padding(size: int, output: int, side: int, stride: int) -> int:
    """Return the padding on both sides together. It is negative if the input's end is skipped."""
    return (output - 1) * stride + side - size


def _log2(count: int) -> int:
    return (count - 1).bit_length()


def _text(shape: tuple[int | None, ...]) -> str:
    return "x".join(map(str, shape))
