"""What a task computes. Arrays are of group, channel, depth, height and width.

Arithmetic is in float32, and a result is rounded once, to its port's type.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.lanes import Kernel
from tdtools.programs.operations import reduces, task_shapes
from tdtools.programs.simulator.kernels import Weights
from tdtools.programs.simulator.memory import Array
from tdtools.programs.simulator.table import look_up

# Weights are widened to float32 about this many at a time.
_WEIGHTS_AT_ONCE = 1 << 18
_POST_FUNCTIONS: dict[str | None, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}


def run_ne(
    task: Descriptor, x: Array, kernel: Kernel | None, weights: Weights | None, table: bytes | None
) -> Array:
    """Return the result of a task on the cores."""
    if kernel and weights:
        x = _convolve(task, x, kernel, weights.weight)
        if weights.bias is not None:
            x += weights.bias[..., None, None, None]
    elif task.label("ne.op_mode") == "max":
        outputs = task.get("common.out_channels") or 1
        x = x.reshape(len(x), outputs, -1, *x.shape[2:]).max(axis=2)
    x = _scaled(_shifted(x, task.get_float("ne.acc_bias")), task.get_float("ne.post_scale"))
    if table:
        return look_up(table, x)
    return np.maximum(x, 0) if task.label("ne.nonlinear_mode") == "relu" else x


def _convolve(task: Descriptor, x: Array, kernel: Kernel, weight: Array) -> Array:
    """Correlate: output row y and tap i read row y × stride + i − pad_top, and zero outside."""
    _, depth, height, width = (size or 0 for size in task_shapes(task)[1])
    top, left = task.get("common.pad_top") or 0, task.get("common.pad_left") or 0
    result = np.zeros((kernel.groups, kernel.outputs, depth, height, width), np.float32)
    x, batch = x.astype(np.float32), max(_WEIGHTS_AT_ONCE // (kernel.groups * kernel.outputs), 64)
    for i, j in np.ndindex(kernel.height, kernel.width):
        rows, source_rows = _window(i - top, kernel.stride[0], x.shape[3], height)
        columns, source_columns = _window(j - left, kernel.stride[1], x.shape[4], width)
        taken, given = x[..., source_rows, source_columns], result[..., rows, columns]
        if not given.size:
            continue
        if task.get("common.unicast_enable"):  # each output reads only its own run of inputs
            runs = taken.reshape(kernel.groups, kernel.outputs, kernel.inputs, *taken.shape[2:])
            given += np.einsum("goi,goidhw->godhw", weight[..., i, j].astype(np.float32), runs)
            continue
        taken = taken.reshape(kernel.groups, kernel.inputs, -1)
        for first in range(0, kernel.inputs, batch):
            part = weight[:, :, first : first + batch, i, j].astype(np.float32)
            given += (part @ taken[:, first : first + batch]).reshape(given.shape)
    return result


def _window(shift: int, stride: int, size: int, outputs: int) -> tuple[slice, slice]:
    """Return the outputs for which a tap lies inside the input, and the inputs that it reads."""
    first = max(-(shift // stride), 0)
    end = max(min(-((shift - size) // stride), outputs), first)
    return slice(first, end), slice(first * stride + shift, end * stride + shift, stride)


def run_pe(task: Descriptor, sources: Sequence[Array]) -> Array:
    """Return the result of an elementwise task or a reduction. A source may be broadcast."""
    shape = len(sources[0]), *(size or 0 for size in task_shapes(task)[0])
    sign = -1 if task.label("pe.first_source") == "negated_src1" else 1
    x = _scaled(sources[0], sign * (task.get_float("pe.pre_scale") or 0))
    add = np.subtract if task.label("pe.second_source") == "negated_src2" else np.add
    operation = task.label("pe.operation")
    if task.label("common.task_type") == "gain_offset":
        offsets, gains = np.split(sources[1], 2, axis=3)
        x = _multiply(add(x, offsets, dtype=np.float32), gains)
    elif len(sources) > 1 and operation in ("add", "sum_square"):
        x = add(x, sources[1], dtype=np.float32)
    elif len(sources) > 1:
        y = _scaled(sources[1], -1 if add is np.subtract else 1)
        x = (
            _multiply(x, y)
            if operation == "mul"
            else (np.maximum if operation == "max" else np.minimum)(x, y, dtype=np.float32)
        )
    if operation == "sum_square":
        x = np.square(x, dtype=np.float32)
    if task.label("pe.condition") == "abs":
        x = np.abs(x, dtype=np.float32)
    x = _shifted(_scaled(x, task.get_float("pe.scale")), task.get_float("pe.bias"))
    x = np.broadcast_to(x, shape)
    if not reduces(task):
        return x
    reduce = np.max if task.label("pe.pool_mode") == "max" else np.sum
    x = reduce(x.astype(np.float32, copy=False), axis=(2, 3, 4), keepdims=True)
    x = _shifted(_scaled(x, task.get_float("pe.final_scale")), task.get_float("pe.epsilon"))
    return _POST_FUNCTIONS[task.label("pe.post_function")](x)


def _multiply(x: Array, y: Array) -> Array:
    """Multiply, with 0 × ∞ as 0: select multiplies by masks, and what it drops may be infinite."""
    product: Array = np.multiply(x, y, dtype=np.float32)
    if np.isnan(product.min()):
        product[np.isnan(product) & ~np.isnan(x) & ~np.isnan(y)] = 0
    return product


def _scaled(x: Array, scale: float | None) -> Array:
    return x if scale in (1, None) else np.multiply(x, scale, dtype=np.float32)


def _shifted(x: Array, bias: float | None) -> Array:
    return np.add(x, bias, dtype=np.float32) if bias else x
