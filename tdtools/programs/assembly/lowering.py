"""Derives what a task computes from the tensors that it names, as Apple's compiler would say it.

A typed value always stays, and the values that are derived after it follow from it.
"""

from collections.abc import Mapping, Sequence
from math import ceil

from tdtools import wording
from tdtools.errors import BuildError
from tdtools.programs.assembly.activations import LOG2_E
from tdtools.programs.assembly.tasks import TaskText
from tdtools.programs.containers.contents import Tensor
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import ELEMENT_BYTES, FORMAT_FIELDS, broadcast_fields
from tdtools.programs.registers.vocabulary import Given

TARGETS = ("h13", "h14")
TYPES = {"float16": "fp16", "int8": "int8", "uint8": "uint8"}

_AXES = ("channels", "height", "width")
_NEUTRAL: Mapping[str, Given] = {
    **{f"common.{name}_{axis}": 1 for name in ("stride", "upsample") for axis in "xy"},
    **{f"common.{name}": 1 for name in ("kernel_height", "kernel_width", "unicast_channels")},
}
_BY_UNIT: Mapping[str, Mapping[str, Given]] = {
    "ne": {"common.info_network_id": 1, "ne.arg_select": 1, "ne.post_scale": 1.0},
    "pe": {"common.info_task_id": 0, "pe.scale": 1.0, "pe.pre_scale": 1.0, "pe.final_scale": 1.0},
}
_BYPASS = {"ne.op_mode": "bypass", "ne.kernel_mode": "unity"}


def derive_operation(
    task: TaskText, tensors: Mapping[str, Tensor], kernel: Sequence[int] | None, table: str | None
) -> None:
    """Say what a task computes. `tensors` are by port, and `kernel` is the shape of its weights."""
    if task.schema.target not in TARGETS:
        known = wording.listing(TARGETS)
        raise BuildError(f"tasks can name their tensors only for {known}; type its values")
    if not {"src1", "dst"} <= tensors.keys():
        raise BuildError("a task that names a tensor needs both src1= and dst=")
    unit = _choose_unit(task, "src2" in tensors, bool(kernel or table))
    for port, tensor in tensors.items():
        task.derive(FORMAT_FIELDS[port], _element_type(tensor))
    if table == "exp" and task.derive("ne.post_scale", LOG2_E) and task.is_typed("ne.post_scale"):
        raise task.error_at("ne.post_scale", "`table exp` needs ne.post_scale for itself")
    if table:
        task.derive("ne.nonlinear_mode", "lut")
    if kernel:
        counts = _convolution(task, tensors["src1"], tensors["dst"], kernel)
    else:
        counts = _elementwise(task, unit, [tensors[port] for port in tensors if port != "dst"])
    is_overridden = any([task.derive(name, count) != count for name, count in counts.items()])  # noqa: C419
    task.derive_all({**_NEUTRAL, **_BY_UNIT[unit]})
    op = task.operation()
    if not is_overridden:
        _check_result(op, tensors["dst"])
    if unit == "ne":
        _share_among_cores(task, op)
    if table and not kernel and task.schema.framing == "packed":  # it has a transfer of its own
        task.derive_all({"lut_enable": 1, "lut_cache_hint": 2, "ne.kernel_aligned": 1})


def _choose_unit(task: TaskText, has_src2: bool, has_constants: bool) -> str:
    """Choose between the cores and the planar engine, and refuse what that one would ignore."""
    typed = task.typed_names()
    if has_src2 and has_constants:
        raise BuildError("a task with a kernel or a table has no src2; use a second task")
    if has_src2:
        task.derive("common.task_type", "elementwise_binary")
    elif not has_constants and any(name.startswith("pe.") for name in typed):
        task.derive("common.task_type", "elementwise_unary")
    task.derive("common.task_type", "ne")
    unit = task.operation().unit
    if unit == "pe":
        ignored = [name for name in typed if name.startswith("ne.")]
        ignored += ["a kernel or a table"] if has_constants else []
    else:
        ignored = [name for name in typed if name.startswith("pe.")]
        ignored += ["src2"] if has_src2 else []
    if ignored:
        hint = "; its ReLU is pe.relu_enable=1" if "ne.nonlinear_mode" in ignored else ""
        raise BuildError(f"this task runs in the {unit} block, which ignores {ignored[0]}{hint}")
    if not has_src2 and task.decoded().label("pe.operation") in ("mul", "max", "min"):
        raise task.error_at("pe.operation", "this pe.operation needs src2= on the task's line")
    return unit


def _element_type(tensor: Tensor) -> str:
    name, kind, step = tensor.name, tensor.element_type, tensor.strides[-1]
    if kind not in TYPES or not all(tensor.shape):
        what = f"{kind} {_text(tensor.shape)}"
        raise BuildError(f"{name} is {what}, but a task takes {', '.join(TYPES)}")
    if step != ELEMENT_BYTES[TYPES[kind]]:
        raise BuildError(f"a task cannot step {step} bytes between the elements of {name}")
    return TYPES[kind]


def _convolution(
    task: TaskText, source: Tensor, result: Tensor, kernel: Sequence[int]
) -> dict[str, int]:
    """Derive a convolution's window, and return its counts."""
    (outputs, inputs, *sides), (batch, channels, *sizes) = kernel, source.shape
    if source == result:
        raise BuildError("a convolution would overwrite its source as it reads it")
    if batch > 1:
        raise BuildError(f"a convolution takes no batch; put that of {source.name} in its width")
    if outputs != result.shape[1] or channels % inputs or outputs % (channels // inputs):
        raise BuildError(
            f"a kernel of {outputs} outputs × {inputs} inputs does not lead from the {channels}"
            f" channels of {source.name} to the {result.shape[1]} of {result.name}"
        )
    windows = list(zip(sizes, result.shape[2:], sides, strict=True))
    stride = _stride(task, windows)
    for axis, edge, (size, output, side) in zip(_AXES[1:], ("top", "left"), windows, strict=True):
        padding = (output - 1) * stride + side - size  # negative if the source's end is skipped
        if not -stride < padding < 2 * side - 1:
            raise BuildError(
                f"a kernel {axis} of {side} does not lead from the {axis} {size} of"
                f" {source.name} to the {output} of {result.name}, at a stride of {stride}"
            )
        task.derive_all({f"common.kernel_{axis}": side, f"common.pad_{edge}": max(padding, 0) // 2})
    task.derive_all({"ne.kernel_format": "fp16", "ne.binary_point": -4})
    is_depthwise = task.derive("common.unicast_enable", inputs == 1 < channels == outputs)
    groups = 1 if is_depthwise else channels // inputs
    return _counts(groups, (channels // groups, *sizes), (outputs // groups, *result.shape[2:]))


def _stride(task: TaskText, windows: Sequence[tuple[int, int, int]]) -> int:
    """Derive the stride from each axis's input size, output size and kernel size."""
    names = "common.stride_x", "common.stride_y"
    is_usual = all(output in (size, size - side + 1) for size, output, side in windows)
    is_halved = all(output == ceil(size / 2) for size, output, _ in windows)
    is_too_short = any(output < size - side + 1 for size, output, side in windows)
    stride = 2 if is_too_short or (is_halved and not is_usual) else 1
    stride = next((task.get(name) for name in names if task.is_typed(name)), stride)
    if len({task.derive(name, stride) for name in names}) > 1:
        raise task.error_at(names[1], "common.stride_x and stride_y must be equal")
    return stride


def _elementwise(task: TaskText, unit: str, sources: Sequence[Tensor]) -> dict[str, int]:
    """Derive how the sources are broadcast, and return the counts. Groups are the batch."""
    whole = [max(sizes) for sizes in zip(*(each.shape for each in sources), strict=True)]
    for port, tensor in zip(("src1", "src2"), sources, strict=False):
        for axis, size, needed in zip(("batch", *_AXES), tensor.shape, whole, strict=True):
            if size not in (1, needed):
                shapes = wording.listing([_text(each.shape) for each in sources])
                raise BuildError(f"the sources' shapes, {shapes}, cannot be broadcast together")
            if size < needed and axis in _AXES:
                task.derive(broadcast_fields(port)[axis], 1)
    if unit == "ne":
        task.derive_all({**_BYPASS, "common.unicast_enable": 1})
    elif len(sources) > 1:
        task.derive("pe.second_source", "src2")
    return _counts(whole[0], whole[1:], whole[1:])


def _counts(groups: int, source: Sequence[int], result: Sequence[int]) -> dict[str, int]:
    names = [f"common.{side}_{axis}" for side in ("in", "out") for axis in _AXES]
    return dict(zip(names, (*source, *result), strict=True)) | {"common.num_groups": groups}


def _check_result(op: Operation, tensor: Tensor) -> None:
    (channels, _, *sizes), groups = op.result.shape, op.result.groups
    shape = (1, groups * (channels or 0), *sizes) if op.kernel else (groups, channels, *sizes)
    if shape != tensor.shape:
        raise BuildError(
            f"the result is {_text(shape)}, but {tensor.name} is {_text(tensor.shape)}"
        )


def _share_among_cores(task: TaskText, op: Operation) -> None:
    """Choose the cores, their tiles of outputs, and the rows that they take at a time."""
    task.choose_cores()
    channels, _, height, width = (size or 1 for size in op.signature.output)
    is_small = task.derive("common.small_source_mode", bool(op.kernel) and max(height, width) <= 8)
    share = ceil(channels / 2 ** task.get("common.active_cores"))
    largest = 32 if is_small else 16
    tile = min(share, largest) if op.kernel and op.conv and not op.conv.is_depthwise else 1
    task.derive("common.ocg_size", (tile - 1).bit_length())
    # The preferred, least and most rows at a time, each as a power of 2.
    if width <= 8 and (op.kernel or height > 1):
        splits = 4, 4, 4
    elif width <= 16 and height > 1:
        splits = 0, 0, 3
    elif op.kernel or (height > 1 and not op.steps):
        splits = 0, 0, 0
    else:
        splits = 1, int(height > 1), 1
    for name, split in zip(("pref", "min", "max"), splits, strict=True):
        task.derive(f"common.split_height_{name}", split)


def _text(shape: Sequence[int | None]) -> str:
    return "x".join(map(str, shape))
