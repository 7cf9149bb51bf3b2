"""Runs a saved package in NumPy. coremltools loads it, checks its types and decompresses it, so
nothing here depends on how tdtools reads or writes one."""

from inspect import signature
from pathlib import Path

import coremltools as ct
import numpy as np
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import types

from tests.models.coreml.models import noise

DATA = Path("Data", "com.apple.CoreML")


def spec_of(package):
    return ct.utils.load_spec(str(package / DATA / "model.mlmodel"))


def program_of(package):
    spec = spec_of(package)
    return load(spec, spec.specificationVersion, str(package / DATA / "weights"))


def size_of(package):
    return sum(file.stat().st_size for file in package.rglob("*") if file.is_file())


def evaluate(package, steps=1):
    """Every function's outputs at each step, and its states at the end, by name."""
    results = {}
    for name, function in program_of(package).functions.items():
        states = {}
        for step in range(steps):
            values = {}
            for key, var in function.inputs.items():
                is_state = types.is_state(var.sym_type)
                shape = [size if isinstance(size, int) else 3 for size in var.shape]
                start = noise(*shape, seed=step)
                values[var] = states.setdefault(key, [start]) if is_state else start
            for var, value in zip(function.outputs, _run(function, values), strict=True):
                results[name, step, var.name] = value
        results |= {(name, "state", key): value for key, (value,) in states.items()}
    return results


def assert_same_results(before, after, axis, rounding=2**-8):
    """Exactly, or to `rounding` of the largest value where partial sums are added."""
    assert before.keys() == after.keys()
    for key, expected in before.items():
        assert np.isfinite(expected).all() and expected.any()
        assert after[key].shape == expected.shape
        tolerance = 0 if axis == "out" else rounding * float(np.abs(expected).max())
        np.testing.assert_allclose(after[key], expected, rtol=0, atol=tolerance)


def _run(block, values):
    for op in block.operations:
        if op.op_type == "const":
            results = op.outputs[0].val
        elif op.op_type.startswith("constexpr_"):
            names = signature(op.decompress).parameters
            results = op.decompress(**{name: values.get(op.inputs.get(name)) for name in names})
        elif op.op_type == "cond":
            results = _run(op.blocks[0 if values[op.pred] else 1], values)
        else:
            inputs = {
                name: [values[v] for v in var] if isinstance(var, tuple | list) else values[var]
                for name, var in op.inputs.items()
            }
            results = OPERATIONS[op.op_type](**inputs)
        results = results if isinstance(results, list) else [results]
        for var, result in zip(op.outputs, results, strict=True):
            dtype = {types.fp16: np.float16, types.fp32: np.float32}.get(var.dtype)
            values[var] = np.asarray(result, dtype) if dtype else result
    return [values[var] for var in block.outputs]


def _wide(x):
    """Sums are taken in fp64 and rounded once, so that their order does not matter."""
    return np.asarray(x, np.float64)


def _conv(x, weight, strides, pad_type, groups, pad=(), bias=None, **_):
    assert pad_type in ("valid", "custom") and groups == 1
    axes = list(range(2, x.ndim))
    if pad_type == "custom":
        x = np.pad(x, [(0, 0), (0, 0), *np.reshape(pad, (-1, 2))])
    windows = np.lib.stride_tricks.sliding_window_view(_wide(x), weight.shape[2:], axes)
    windows = windows[:, :, *(slice(None, None, stride) for stride in strides)]
    kernel = range(x.ndim, windows.ndim)
    y = np.tensordot(_wide(weight), windows, ([1, *axes], [1, *kernel])).swapaxes(0, 1)
    return y if bias is None else y + _along(bias, 1, y)


def _sigmoid(x):
    return (1 + np.tanh(_wide(x) / 2)) / 2


def _lstm(x, initial_h, initial_c, weight_ih, weight_hh, bias, **_):
    (step,) = _wide(x)
    gates = np.split(step @ weight_ih.T + _wide(initial_h) @ weight_hh.T + bias, 4, axis=1)
    write, keep, show = map(_sigmoid, gates[:3])
    cell = keep * initial_c + write * np.tanh(gates[3])
    hidden = show * np.tanh(cell)
    return [hidden[None], hidden, cell]


def _pad(x, pad, mode, **_):
    assert mode == "reflect"
    return np.pad(x, [(0, 0)] * (x.ndim - len(pad) // 2) + [*np.reshape(pad, (-1, 2))], "reflect")


def _matmul(x, y, transpose_x, transpose_y):
    x, y = (
        _wide(each).swapaxes(-1, -2) if flag and each.ndim > 1 else _wide(each)
        for each, flag in ((x, transpose_x), (y, transpose_y))
    )
    return x @ y


def _split(x, axis, num_splits=None, split_sizes=None):
    return np.split(x, num_splits or np.cumsum(split_sizes)[:-1], axis)


def _softmax(x, axis):
    powers = np.exp(_wide(x) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _update_state(state, value):
    state[0] = value
    return value


def _concat(values, axis, interleave):
    assert not interleave
    return np.concatenate(values, axis)


def _along(values, axis, x):
    shape = [-1 if axis is not None and n == axis % x.ndim else 1 for n in range(x.ndim)]
    return _wide(values).reshape(shape)


def _quantize(input, scale, output_dtype, zero_point=0, axis=None):
    steps = np.round(input / _along(scale, axis, input)) + _along(zero_point, axis, input)
    limits = np.iinfo(str(output_dtype))
    return steps.clip(limits.min, limits.max).astype(limits.dtype)


OPERATIONS = {
    "add": lambda x, y: _wide(x) + y,
    "cast": lambda x, dtype: x.astype(types.nptype_from_builtin(types.string_to_builtin(dtype))),
    "clip": lambda x, alpha, beta: x.clip(alpha, beta),
    "concat": _concat,
    "conv": _conv,
    "coreml_update_state": _update_state,
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "gather": lambda x, indices, axis, **_: np.take(x, indices, axis),
    "greater": lambda x, y: x > y,
    "identity": lambda x: x,
    "less": lambda x, y: x < y,
    "linear": lambda x, weight, bias=0: _wide(x) @ _wide(weight).T + bias,
    "lstm": _lstm,
    "matmul": _matmul,
    "mul": lambda x, y: _wide(x) * y,
    "pad": _pad,
    "pow": lambda x, y: _wide(x) ** y,
    "read_state": lambda input: input[0],
    "reduce_max": lambda x, **_: x.max(),
    "relu": lambda x: np.maximum(x, 0),
    "reshape": lambda x, shape: x.reshape(shape),
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1 + np.exp(-_wide(x))),
    "slice_by_size": lambda x, begin, size: x[
        tuple(slice(at, None if n < 0 else at + n) for at, n in zip(begin, size, strict=True))
    ],
    "slice_by_index": lambda x, begin, end, end_mask, **_: x[
        tuple(
            slice(a, None if all_ else b) for a, b, all_ in zip(begin, end, end_mask, strict=True)
        )
    ],
    "quantize": _quantize,
    "dequantize": lambda input, scale, zero_point=0, axis=None: (
        (_wide(input) - _along(zero_point, axis, input)) * _along(scale, axis, input)
    ),
    "softmax": _softmax,
    "split": _split,
    "sqrt": lambda x: np.sqrt(_wide(x)),
    "squeeze": lambda x, axes: np.squeeze(x, tuple(axes)),
    "transpose": lambda x, perm: x.transpose(perm),
}
