"""Derives how the data of a task that names its tensors comes and goes, and what it waits for.

Each value holds in all of Apple's tasks of the kind, or else in most. Where its compilers differ on
h13, these are the values of the programs that have run under Linux.
"""

from collections.abc import Mapping
from fractions import Fraction
from math import prod
from typing import NamedTuple

from tdtools import wording
from tdtools.errors import BuildError
from tdtools.programs.assembly.buffers import Placed
from tdtools.programs.assembly.tasks import TaskText
from tdtools.programs.containers.image import extent_of
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import (
    DMA_FORMATS,
    ELEMENT_BYTES,
    L2_BYTES,
    L2_LINE_BYTES,
    Operand,
    dma_field,
    l2_field,
)
from tdtools.programs.registers.vocabulary import Given

# The cores take 128 columns at a time. L2's banks repeat after as many bytes.
_STRIP_BYTES = 0x100
# The compiler's estimate of a task's time is mostly that of its transfers, at this rate.
_BYTES_PER_CYCLE = Fraction(102400, 3)
_ALIASES = ("conv_src", "conv_result", "planar_src", "planar_result")
_EVERY_TASK = {
    **{f"header.{name}": 1 for name in ("spl", "tsr", "tse", "src_loc", "dst_loc")},
    # By their names, these make a task wait until the one before has left its buffers in L2.
    **{l2_field(port, f"alias_{name}"): 1 for port in ("src1", "dst") for name in _ALIASES},
}
# From h14 a task leaves these out.
_LINKED_TASK = {
    **{f"common.{name}_depth": 1 for name in ("in", "out", "kernel")},
    **{dma_field("src2", f"cache_hint{name}"): 2 for name in ("", "_reuse", "_no_reuse")},
    **{f"kernel_dma.{name}_cache_hint": 2 for name in ("bias", "post_scale", "palette", "lut")},
    "common.stride_z": 1,
    "common.upsample_z": 1,
    "common.in2_format": 0,
    "ne.kernel_format": 0,
    "unknown.0x13840": 0x100,
}
# The events that every task logs, those that the first adds, and those that the last adds.
_EVENTS = {
    "h13": {"log_events": (0x400, 0, 0x22), "debug_log_events": (0xFFF800, 0x68, 0x6A)},
    "h14": {"log_events": (0, 0x08, 0x22), "debug_log_events": (0xFFF800, 0x68, 0x68)},
}


class _Strip(NamedTuple):
    """The part of a source that is in L2 at once. `gap` bytes put each row in other banks."""

    rows: int
    columns: int
    gap: int


def derive_transfers(
    task: TaskText, ports: Mapping[str, Placed], is_first: bool, is_last: bool
) -> None:
    """Derive the rest of a task whose operation is known, and whose constants are packed."""
    op, tag, has_src2 = task.operation(), task.get("header.task_id") % 0x100, "src2" in ports
    for operand in op.operands:
        _point_at_tensor(task, operand, ports[operand.port], bool(op.kernel), tag)
    _stage(task, op, ports.get("src2") == ports["src1"])
    # Any source but an input is an earlier task's result. One wait serves both sources.
    reads_result = any(ports[each.port].tensor.direction != "input" for each in op.sources)
    task.derive("tile_dma_src.src1_dependency_mode", reads_result and not is_first)
    for name, (usual, opening, closing) in _EVENTS[task.schema.target].items():
        events = usual | (opening if is_first else 0) | (closing if is_last else 0)
        task.derive(f"header.{name}", events)
    moved = sum(extent_of(each.tensor) for each in ports.values()) + sum(e.size for e in op.lanes)
    task.derive("header.exe_cycles", min(moved // _BYTES_PER_CYCLE, 0xFFFF))
    task.derive_all(_EVERY_TASK)
    if task.schema.framing == "linked":
        task.derive_all({**_LINKED_TASK, "common.task_config.unnamed": 1})
        task.derive_all({"last_network_id": not is_first, "common.src2_dma_enable": has_src2})
        has_room = task.get("common.ocg_size") < 5 and not _has_window(op)
        task.derive("common.acc_double_buffer", op.unit == "ne" and has_room)
        return
    task.derive("common.task_config.unnamed", 3 if has_src2 else 1)
    if op.lanes or op.lookup:
        task.derive("kernel_dma.master_tag", (tag + 1) % 0x100)
        task.derive_all({} if op.lanes else {"kernel_dma.lut_user_tag": tag})
        # This also switches the idle lanes off, whatever the task before did.
        task.derive_all({} if is_first else {"kernel_dma.coeff_user_tag[0-15]": tag})


def _point_at_tensor(
    task: TaskText, operand: Operand, placed: Placed, is_convolution: bool, tag: int
) -> None:
    port, (tensor, slot, offset) = operand.port, placed
    (batch, channel, row, element), is_linked = tensor.strides, task.schema.framing == "linked"
    channels, _, height, _ = (size or 1 for size in operand.shape)
    if operand.groups == 1 or not (is_convolution or tensor.shape[0] > 1):
        group = 0
    else:
        group = channels * channel if is_convolution else batch
    axes = {
        "row": (height, row),
        "channel": (channels, channel),
        "depth": (1, max(channels * channel, height * row)),
        "group": (operand.groups, group),
    }
    values: dict[str, Given] = {
        f"{axis}_stride": stride for axis, (size, stride) in axes.items() if size > 1 or is_linked
    }
    mode, memory = DMA_FORMATS[operand.element_type or "fp16"]
    values |= {
        "base": offset,
        "mem_format": memory,
        "truncate": 3,
        "data_set_id": 14,
        "user_tag": tag,
    }
    if port == "dst":
        values |= {"cache_hint": 3, "zero_pad_first": 1, "zero_pad_last": 1}
    else:
        values |= {"cache_hint": 2, "cache_hint_reuse": 14, "cache_hint_no_reuse": 12}
    # The first source's switch serves both, and on h13 so do its mode and interleave.
    if port != "src2" or not is_linked:
        values |= {"format_mode": mode, "interleave": 1}
    if port != "src2":
        values["enable"] = 1
        task.derive(l2_field(port, "interleave"), 1)
        task.derive(l2_field(port, "dma_format"), f"bits{8 * element}")
    if is_linked:
        task.derive_all({f"header.{port}_slot": slot, f"header.{port}_slot_enable": 1})
    else:
        values["base.slot"] = slot
    task.derive_all({dma_field(port, name): value for name, value in values.items()})
    task.derive(l2_field(port, "type"), "dma")


def _stage(task: TaskText, op: Operation, reads_one_tensor: bool) -> None:
    """Give each port its place in L2, through which DMA passes."""
    strip, end = (_cores_strip if op.unit == "ne" else _patch)(task, op), 0
    for source in op.sources:
        if source.port == "src2" and not reads_one_tensor:
            end += (0x40 - end) % 0x80  # in another bank than src1
        base = task.derive(l2_field(source.port, "base"), end)
        rows = min(strip.rows, source.shape.height or 1)
        end = _fitting(base + rows * _lay_out(task, source, strip))
    base = task.derive("l2.result_base", end)
    # Only h13's products with one vector stage their whole result.
    is_whole = task.schema.framing == "linked" and op.kernel and op.result.shape[2:] == (1, 1)
    is_buffered = task.derive("l2.result_buffer_mode", not is_whole)
    task.derive("tile_dma_dst.dst_l2_buffer_mode", is_buffered)
    if is_buffered:
        outputs = op.kernel.tile_size * op.kernel.core_groups if op.kernel else 16
        _fitting(base + outputs * min(_row_bytes(op.result, strip), _STRIP_BYTES))
    else:
        _fitting(base + _lay_out(task, op.result, strip._replace(gap=0x20)))


def _cores_strip(task: TaskText, op: Operation) -> _Strip:
    rows = task.derive("common.tile_height", op.signature.output.height or 1)
    takes_many_rows = task.get("common.split_height_max") >= 3
    if op.conv and _has_window(op):
        rows = rows * op.conv.stride[0] + op.conv.kernel[0] - 1
        return _Strip(rows, op.sources[0].shape.width or 1, 0x20 * takes_many_rows)
    columns = 64 if task.get("common.split_height_min") == 1 else 128
    return _Strip(rows, columns, 0x30 * takes_many_rows)


def _patch(task: TaskText, op: Operation) -> _Strip:
    """Return the planar engine's largest patch that leaves half of L2 for all else."""
    channels, _, height, width = (size or 1 for size in op.signature.input)
    down, across = min((height - 1).bit_length(), 5), min(max((width - 1).bit_length(), 4), 9)
    position_bytes = len(op.sources) * channels * ELEMENT_BYTES["fp16"]
    while position_bytes * 2 ** (down + across) > L2_BYTES // 2 and down + across > 4:
        down, across = (down - 1, across) if down else (0, across - 1)
    columns = 2 ** task.derive("common.patch_width", across)
    rows = min(height, 2 ** task.derive("common.patch_height", down))
    return _Strip(task.derive("common.tile_height", rows), columns, 0x20 * (columns <= 16))


def _lay_out(task: TaskText, operand: Operand, strip: _Strip) -> int:
    """Give a port its strides in L2, and return that of a row."""
    port = operand.port
    channel = task.derive(l2_field(port, "channel_stride"), _row_bytes(operand, strip))
    whole = _fitting(channel * (operand.shape.channels or 1))
    task.derive_all({l2_field(port, f"{axis}_stride"): whole for axis in ("depth", "group")})
    gap = 0 if whole % _STRIP_BYTES else strip.gap
    return task.derive(l2_field(port, "row_stride"), whole + gap)


def _row_bytes(operand: Operand, strip: _Strip) -> int:
    size = min(operand.shape.width or 1, strip.columns) * ELEMENT_BYTES[operand.element_type or ""]
    return size + -size % L2_LINE_BYTES


def _fitting(end: int) -> int:
    if end >= L2_BYTES:
        raise BuildError(
            f"its data passes through L2, and needs over {wording.byte_size(end)} there, which does"
            " not fit; cut the layer, or have it take fewer rows at once with common.tile_height"
        )
    return end


def _has_window(op: Operation) -> bool:
    return bool(op.conv and prod(op.conv.kernel + op.conv.stride) > 1)
