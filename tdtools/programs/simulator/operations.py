"""What a task computes. Arrays are of group, channel, depth, height and width.

Arithmetic is in float32, and a result is rounded once, to its port's type.
"""

from collections.abc import Callable

import numpy as np

from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.operations import reduces, task_shapes
from tdtools.programs.simulator.kernels import Weights
from tdtools.programs.simulator.memory import Array, full_shape
from tdtools.programs.simulator.table import look_up

# Weights are widened to float32 about this many at a time.
_WEIGHTS_AT_ONCE = 1 << 18
_OPERATIONS: dict[str | None, Callable[..., Array]] = {
    "add": np.add,
    "sum_square": np.add,
    "max": np.maximum,
    "min": np.minimum,
}
_POST_FUNCTIONS: dict[str | None, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}


def run_ne(task: Descriptor, x: Array, weights: Weights | None, table: bytes | None) -> Array:
    """Return the result of a task on the cores. With no weights and no maximum, it copies."""
    shape = full_shape(task, task_shapes(task)[1])
    if weights:
        x = _convolve(task, x, weights.weight, shape)
        if weights.bias is not None:
            x += weights.bias[..., None, None, None]
    elif task.label("ne.op_mode") == "max":
        x = _runs(x, shape[1]).max(axis=2)
    x = _scaled(_shifted(x, task.get_float("ne.acc_bias")), task.get_float("ne.post_scale"))
    if table:
        return look_up(table, x)
    return np.maximum(x, 0) if task.label("ne.nonlinear_mode") == "relu" else x


def _runs(x: Array, outputs: int) -> Array:
    """Split the channels into a run of inputs for each output, as `unicast_enable` does."""
    return x.reshape(len(x), outputs, -1, *x.shape[2:])


def _convolve(task: Descriptor, x: Array, weight: Array, shape: tuple[int, ...]) -> Array:
    """Correlate: output row y and tap i read row y × stride + i − pad_top, and zero outside."""
    top, left, down, across = (
        task.get(f"common.{name}") or 0 for name in ("pad_top", "pad_left", "stride_y", "stride_x")
    )
    groups, outputs, inputs, *taps = weight.shape
    batch = max(_WEIGHTS_AT_ONCE // (groups * outputs), 64)
    x, result = x.astype(np.float32), np.zeros(shape, np.float32)
    for i, j in np.ndindex(*taps):
        rows, source_rows = _window(i - top, down, x.shape[3], shape[3])
        columns, source_columns = _window(j - left, across, x.shape[4], shape[4])
        read, sums = x[..., source_rows, source_columns], result[..., rows, columns]
        if not sums.size:
            continue
        tap = weight[..., i, j]
        if task.get("common.unicast_enable"):
            sums += np.einsum("goi,goidhw->godhw", tap.astype(np.float32), _runs(read, outputs))
            continue
        read = read.reshape(groups, inputs, -1)
        for first in range(0, inputs, batch):
            some = slice(first, first + batch)
            sums += (tap[..., some].astype(np.float32) @ read[:, some]).reshape(sums.shape)
    return result


def _window(shift: int, stride: int, size: int, outputs: int) -> tuple[slice, slice]:
    """Return the outputs for which a tap lies inside the input, and the inputs that it reads."""
    first = max(-(shift // stride), 0)
    end = max(min(-((shift - size) // stride), outputs), first)
    return slice(first, end), slice(first * stride + shift, end * stride + shift, stride)


def run_pe(task: Descriptor, x: Array, y: Array | None = None) -> Array:
    """Return the result of an elementwise task or a reduction. A source may be broadcast."""
    x = _scaled(x, task.get_float("pe.pre_scale"))
    x = _scaled(x, -1 if task.label("pe.first_source") == "negated_src1" else 1)
    if y is not None:
        x = _combine(task, x, y)
    if task.label("pe.operation") == "sum_square":
        x = np.square(x, dtype=np.float32)
    if task.label("pe.condition") == "abs":
        x = np.abs(x, dtype=np.float32)
    x = _shifted(_scaled(x, task.get_float("pe.scale")), task.get_float("pe.bias"))
    x = np.broadcast_to(x, full_shape(task, task_shapes(task)[0]))
    if not reduces(task):
        return x
    reduce = np.max if task.label("pe.pool_mode") == "max" else np.sum
    x = reduce(x.astype(np.float32, copy=False), axis=(2, 3, 4), keepdims=True)
    x = _shifted(_scaled(x, task.get_float("pe.final_scale")), task.get_float("pe.epsilon"))
    return _POST_FUNCTIONS[task.label("pe.post_function")](x)


def _combine(task: Descriptor, x: Array, y: Array) -> Array:
    sign = -1 if task.label("pe.second_source") == "negated_src2" else 1
    if task.label("common.task_type") == "gain_offset":
        offsets, gains = np.split(y, 2, axis=3)
        return _multiply(np.add(x, _scaled(offsets, sign), dtype=np.float32), gains)
    operation = task.label("pe.operation")
    if operation == "mul":
        return _multiply(x, _scaled(y, sign))
    return _OPERATIONS[operation](x, _scaled(y, sign), dtype=np.float32)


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
