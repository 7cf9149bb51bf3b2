"""Packs the arrays of a `kernel` line into lanes, and points its task at them."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from tdtools.errors import BuildError
from tdtools.files import Input
from tdtools.programs.containers.image import Binding, Content, Region
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.encoding import TaskDraft
from tdtools.programs.operations.lanes import LANE_LINE_BYTES, Kernel, Lane, active_lanes, kernel_of
from tdtools.programs.operations.operation import weight_source
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.parts import FileRange
from tdtools.programs.simulator.arrays import load_array
from tdtools.programs.simulator.kernels import KernelArrays, pack
from tdtools.programs.simulator.memory import TYPES, Array, cast


def add_kernel(
    task: Descriptor, draft: TaskDraft, paths: dict[str, Path], weights: Binding, spool: IO[bytes]
) -> None:
    """Append a kernel to some weights. `task` is what `draft` gives without it."""
    kernel, region = _dense_kernel(task), weights.region
    if region.size and not region.content:
        raise BuildError("the other weights have only a size; give their file, or delete that line")
    if kernel.has_bias != ("bias" in paths):
        raise BuildError("bias=FILE.npy must be given exactly if ne.bias_enable is 1")
    outputs = kernel.groups * kernel.outputs
    shape = outputs, kernel.inputs, kernel.height, kernel.width
    weight = _array(paths["kernel"], shape, kernel.element_type)
    bias = _array(paths["bias"], (outputs,), "fp16") if kernel.has_bias else None
    table = _table(task, paths.get("table"), weights) if kernel.has_table else b""
    lanes, data = pack(kernel, KernelArrays(weight, bias), table)
    padding = bytes(-region.size % LANE_LINE_BYTES)
    _point(task, draft, lanes, weights.slot or 0, region.size + len(padding) - weights.offset)
    _append(region, spool, padding + data)


def _dense_kernel(task: Descriptor) -> Kernel:
    if not (kernel := kernel_of(task)):
        raise BuildError("it has a kernel, but is no convolution")
    if kernel.unknown:
        raise BuildError(f"its kernel cannot be packed: {kernel.unknown[0].reason}")
    if kernel.is_sparse or kernel.palette_bits or kernel.ocg_stride or kernel.phases > 1:
        raise BuildError("its kernel cannot be packed: only plain dense weights can")
    return kernel


def _array(path: Path, shape: tuple[int, ...], element_type: str | None) -> Array:
    """Return an array in a kernel's type. It may leave out trailing axes of length 1."""
    array, dtype = load_array(path), TYPES[element_type]
    if array.shape + (1,) * (len(shape) - array.ndim) != shape or array.dtype.kind not in "biuf":
        raise BuildError(f"{path} has {array.dtype} of {array.shape}, but the task needs {shape}")
    converted = cast(array, dtype)
    is_kept = (
        np.isfinite(converted) == np.isfinite(array) if dtype.kind == "f" else converted == array
    )
    if not is_kept.all():
        raise BuildError(f"{path} has values that {element_type} cannot hold")
    return converted


def _table(task: Descriptor, path: Path | None, weights: Binding) -> bytes:
    """Return the table of a file, or else the one that starts the task's first lane."""
    lanes, source, data = active_lanes(task), weight_source(task), b""
    if path:
        data = load_array(path).tobytes()
    elif lanes and source[0] is not None and weights.region.content:
        start = weights.offset + source[1] + lanes[0].base
        for chunk in weights.region.content():
            data, start = data + chunk[max(start, 0) :][:TABLE_BYTES], start - len(chunk)
            if len(data) >= TABLE_BYTES:
                return data[:TABLE_BYTES]
    if len(data) != TABLE_BYTES:
        raise BuildError(f"its activation needs table=FILE.npy, an array of {TABLE_BYTES} bytes")
    return data


def _point(task: Descriptor, draft: TaskDraft, lanes: list[Lane], slot: int, offset: int) -> None:
    """Give a task these lanes, in place of any that its text has."""
    schema = task.layout.schema
    values = {f"kernel_dma.coeff_enable[{lane.core}]": 0 for lane in active_lanes(task)}
    if schema.framing == "linked":
        values |= {"header.kernel0_slot": slot, "header.kernel0_slot_enable": 1}
    else:
        low = offset & 0xFFFFFFFF
        bases = {"kernel_dma.kernel_base": low, "kernel_dma.kernel_base_hi": offset - low}
        values |= bases | {f"{name}.slot": slot for name in bases}
        offset = 0
    values |= {"kernel_dma.master_enable": 1, "kernel_dma.master_has_transfer": 1}
    for core, base, size in lanes:
        lane = {"enable": 1, "base": offset + base, "size": size}
        values |= {f"kernel_dma.coeff_{name}[{core}]": number for name, number in lane.items()}
    for name, number in values.items():
        if (ref := schema.find(name)) and (number != ref.default or ref.word in draft.words):
            draft.replace(ref, ref.field.number(number))


def _append(region: Region, spool: IO[bytes], data: bytes) -> None:
    """Add bytes to a region. They wait in a temporary file, so that large models fit."""
    added = FileRange(Input("", spool, None), spool.seek(0, 2), spool.write(data))
    if not isinstance(region.content, _Pieces):
        region.content = _Pieces([region.content] if region.content else [])
    region.content.pieces.append(added)
    region.size += added.size


class _Pieces:
    """The content of a region to which kernels have been added."""

    def __init__(self, pieces: list[Content]) -> None:
        self.pieces = pieces

    def __call__(self) -> Iterator[bytes]:
        return (chunk for piece in self.pieces for chunk in piece())
