"""Adds a task's kernel and look-up table to the weights, and points the task at them."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import IO, TYPE_CHECKING

from tdtools.errors import BuildError
from tdtools.files import Input
from tdtools.programs.assembly.activations import TABLES
from tdtools.programs.assembly.tasks import TaskText
from tdtools.programs.containers.image import Binding, Content
from tdtools.programs.operations.lanes import LANE_LINE_BYTES, Lane, active_lanes, core_counts
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.table import TABLE_BYTES, Table, TableMode
from tdtools.programs.parts import FileRange

if TYPE_CHECKING:
    from tdtools.programs.assembly.kernels import NamedArray


def add(
    task: TaskText, arrays: Mapping[str, "NamedArray"], weights: Binding, spool: IO[bytes]
) -> list[str]:
    """Pack a task's kernel and table behind some weights. Return the typed fields that changed."""
    if "kernel" in arrays:
        _imply_kernel_format(task, "bias" in arrays)
    task.choose_cores()
    op, slot, name = task.operation(), weights.slot or 0, task.arrays.get("table")
    if name and not op.lookup:
        raise BuildError("it has a table, so ne.nonlinear_mode must be lut")
    if op.kernel and "kernel" not in arrays:
        raise BuildError("the table of a convolution lies in its lanes, so it needs a kernel line")
    table = arrays["table"].table if "table" in arrays else TABLES.get(name or "", b"")
    if table and task.tensors and Table.parse(table).mode not in list(TableMode):
        raise BuildError(f"{name} is no table, since its mode, at byte 84, is none that is known")
    changed = []
    if op.lookup and op.lookup.is_in_lane:
        table = table or _stored_table(op, weights)
    elif table:
        changed, table = _point_at_table(task, slot, _append(weights, table, spool)), b""
    if "kernel" in arrays:
        lanes, data = arrays["kernel"].packed(op.kernel, arrays.get("bias"), table)
    else:  # the cores share one copy of the table
        cores = min(prod(core_counts(task.decoded())), op.signature.output.channels or 1)
        lanes, data = [Lane(core, 0, TABLE_BYTES) for core in range(cores)], table
    if data:
        changed += _point_at_lanes(task, lanes, slot, _append(weights, data, spool))
    return changed


def _imply_kernel_format(task: TaskText, has_bias: bool) -> None:
    if has_bias:
        task.derive("ne.bias_enable", 1)
    # Apple's weights are always sparse at a stride, and nothing shows how dense ones would lie.
    if task.get("common.stride_x") > 1 or task.get("ne.sparse_enable"):
        task.derive("ne.sparse_enable", 1)
        task.derive("kernel_dma.master_sparse", 1)


def _append(weights: Binding, data: bytes, spool: IO[bytes]) -> int:
    """Add bytes to some weights, and return how far they lie from the slot's address.

    They wait in a temporary file, so that large models fit.
    """
    region = weights.region
    if region.size and not region.content:
        raise BuildError("the other weights have only a size; give their file, or delete that line")
    padding = bytes(-region.size % LANE_LINE_BYTES)
    added = FileRange(Input("", spool, None), spool.seek(0, 2), spool.write(padding + data))
    if not isinstance(region.content, _Pieces):
        region.content = _Pieces([region.content] if region.content else [])
    region.content.pieces.append(added)
    region.size += added.size
    return region.size - len(data) - weights.offset


class _Pieces:
    """The content of a region to which constants have been added."""

    def __init__(self, pieces: list[Content]) -> None:
        self.pieces = pieces

    def __call__(self) -> Iterator[bytes]:
        return (chunk for piece in self.pieces for chunk in piece())


def _stored_table(op: Operation, weights: Binding) -> bytes:
    """Return the table that a task's text points at."""
    table, data = op.table, b""
    if table and table.slot is not None and weights.region.content:
        start = weights.offset + table.offset
        for chunk in weights.region.content():
            data, start = data + chunk[max(start, 0) :][:TABLE_BYTES], start - len(chunk)
            if len(data) >= TABLE_BYTES:
                return data[:TABLE_BYTES]
    raise BuildError("its activation needs a line such as `table gelu` or `table FILE.npy`")


def _point_at_table(task: TaskText, slot: int, offset: int) -> list[str]:
    """Give a task a transfer of its own for its table. Return the typed fields that changed."""
    values = {"lut_size": TABLE_BYTES}
    for base in ("aux_base", "lut_base"):  # Apple sets both, though only the second counts
        values |= {f"{base}.slot": slot, base: offset}
    return _replace(task, {f"kernel_dma.{name}": number for name, number in values.items()})


def _point_at_lanes(task: TaskText, lanes: list[Lane], slot: int, offset: int) -> list[str]:
    """Give a task these lanes. Return the typed addresses that had to change."""
    sizes = {f"kernel_dma.coeff_enable[{each.core}]": 0 for each in active_lanes(task.decoded())}
    for core, _, size in lanes:
        sizes |= {f"kernel_dma.coeff_enable[{core}]": 1, f"kernel_dma.coeff_size[{core}]": size}
    for name, number in sizes.items():
        if task.is_typed(name) and (typed := task.get(name)) != number:
            cause = f"{name} is {typed:#x}, but what is packed needs {number:#x}; delete it"
            raise task.error_at(name, cause)
    if task.schema.framing == "linked":
        values = {"header.kernel0_slot": slot, "header.kernel0_slot_enable": 1}
    else:
        low = offset & 0xFFFFFFFF
        bases = {"kernel_dma.kernel_base": low, "kernel_dma.kernel_base_hi": offset - low}
        values, offset = bases | {f"{name}.slot": slot for name in bases}, 0
    values |= {f"kernel_dma.coeff_base[{core}]": offset + base for core, base, _ in lanes}
    if task.get("header.task_id"):  # on an M2, an unwritten size is that of the task before
        for name in sizes:
            task.draft.imply(task.schema.values[name], sizes[name])
    return _replace(task, values | sizes)


def _replace(task: TaskText, values: dict[str, int]) -> list[str]:
    values |= {"kernel_dma.master_enable": 1, "kernel_dma.master_has_transfer": 1}
    changed = [name for name in values if task.is_typed(name) and task.get(name) != values[name]]
    for name, number in values.items():
        if (ref := task.schema.find(name)) and (
            number != ref.default or ref.word in task.draft.words
        ):
            task.draft.replace(ref, ref.field.number(number))
    return changed
