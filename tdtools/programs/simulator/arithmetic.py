"""What an operation's steps compute. Arrays are of group, channel, depth, height and width.

A result is rounded once, to its port's type. Infinities and NaNs follow what sbryngelson/ane-guide
measured on an M1.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod

import numpy as np

from tdtools.programs.operations.steps import (
    Abs,
    ChannelMax,
    Clamp,
    Combine,
    Conv,
    Function,
    Lookup,
    Offset,
    Reduce,
    Scale,
    Square,
    Step,
)
from tdtools.programs.simulator.kernels import KernelArrays
from tdtools.programs.simulator.memory import Array
from tdtools.programs.simulator.table import look_up

# These round to 32,768, which is infinite in a sum, and to the smallest normal fp16.
_OVERFLOW, _SMALLEST_NORMAL = 32760, 2.0**-14 - 2.0**-25
# An infinite weight is taken as this, so that it gives 0 with an input of 0.
_HUGE = 1e100
# Weights are widened about this many at a time.
_WEIGHTS_AT_ONCE = 1 << 17
_FP16_INFINITY = 0x7C00
_COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}


def is_finite(x: Array) -> bool:
    """Say whether a stored array is finite. NumPy itself is slow to tell that of fp16."""
    return x.dtype != np.float16 or bool((x.view(np.uint16) & 0x7FFF).max() < _FP16_INFINITY)


def without_nans(x: Array) -> Array:
    """Return a stored array as the engine takes it, with +∞ for a NaN."""
    return x if is_finite(x) else np.where(np.isnan(x), np.inf, x).astype(x.dtype)


@dataclass
class Evaluator:
    """Applies one task's steps. `shape` is that of its input, and `result` that of its output.

    `overflows` counts the sums of a convolution that became infinite.
    """

    shape: tuple[int, ...]
    result: tuple[int, ...]
    second: Array | None
    kernel: KernelArrays | None
    table: bytes
    keeps_subnormals: bool
    overflows: int = 0

    def run(self, x: Array, steps: Iterable[Step]) -> Array:
        for step in steps:
            x = self._apply(x, step)
            if x.dtype != np.float16 and np.isnan(x.min()):  # the engine gives 0 for ∞ − ∞
                x = np.where(np.isnan(x), 0, x)
        return x

    def _apply(self, x: Array, step: Step) -> Array:
        match step:
            case Conv():
                return self._convolve(x, step)
            case ChannelMax():
                return _runs(_wide(x), self.result[1]).max(axis=2)
            case Combine("gain_offset", steps) if self.second is not None:
                offsets, gains = np.split(self.second, 2, axis=3)
                x = self.run(_wide(x) + _wide(self.run(offsets, steps)), [Scale(1)])
                return x * _wide(gains)
            case Combine(how, steps) if self.second is not None:
                return _COMBINATIONS[how](_wide(x), _wide(self.run(self.second, steps)))
            case Scale(factor):
                return _wide(x) * factor
            case Offset(bias):
                return _wide(x) + bias
            case Abs():
                return np.abs(_wide(x))
            case Square():
                return np.square(_wide(x))
            case Clamp(low, high):
                return _wide(x).clip(low, high)
            case Reduce(how):
                reduce = np.max if how == "max" else np.sum
                return reduce(np.broadcast_to(_wide(x), self.shape), (2, 3, 4), keepdims=True)
            case Function(name):
                return _FUNCTIONS[name](_wide(x))
            case Lookup():
                return look_up(self.table, x)
        raise AssertionError(f"{step} should have been refused")

    def _convolve(self, x: Array, conv: Conv) -> Array:
        (down, across), (groups, outputs, depth, height, width) = conv.upsampling, self.result
        shape = groups, outputs * down * across, depth, height // down, width // across
        inputs = x.shape[1] // outputs if conv.is_depthwise else x.shape[1]
        ones = np.broadcast_to(np.float16(1), (groups, outputs, inputs, *conv.kernel))
        weight, bias = self.kernel or (ones, None)
        is_fp16 = x.dtype == weight.dtype == np.float16
        if not is_finite(weight):
            weight = without_nans(weight).astype(float).clip(-_HUGE, _HUGE)
        infinite = None if is_finite(x) else np.sign(x) * np.isinf(x)
        sums = _correlate(x if infinite is None else np.where(infinite, 0, x), weight, conv, shape)
        if bias is not None:
            sums += without_nans(bias)[..., None, None, None]
        if is_fp16:
            sizes = abs(sums)
            if prod(weight.shape[2:]) > 1 and sizes.max() >= _OVERFLOW:
                self.overflows += int(np.count_nonzero(sizes >= _OVERFLOW))
                sums[sizes >= _OVERFLOW] *= np.inf
            if not self.keeps_subnormals:
                sums[sizes < _SMALLEST_NORMAL] = 0
        if infinite is not None:  # infinities of both signs cancel to 0
            net = _correlate(infinite, np.sign(weight), conv, shape)
            count = _correlate(abs(infinite), weight != 0, conv, shape)
            sums = np.where(count, np.where(abs(net) == count, net * np.inf, 0), sums)
        phases = sums.reshape(groups, outputs, down, across, *shape[2:])
        return np.einsum("gopqdhw->godhpwq", phases).reshape(self.result)


def _wide(x: Array) -> Array:
    return x if x.dtype.itemsize > 2 else x.astype(np.float32)


def _runs(x: Array, outputs: int) -> Array:
    """Split the channels into a run of inputs for each output."""
    return x.reshape(len(x), outputs, -1, *x.shape[2:])


def _correlate(x: Array, weight: Array, conv: Conv, shape: tuple[int, ...]) -> Array:
    """Return a convolution's sums, in float64.

    That holds the sums of fp16 products all but exactly, so their order does not show in a result.
    """
    (groups, outputs, inputs, *taps), sizes = weight.shape, shape[3:]
    reaches = [(n - 1) * s + k for n, s, k in zip(sizes, conv.stride, taps, strict=True)]
    edges = zip(conv.padding, reaches, x.shape[3:], strict=True)
    padding = [(before, max(reach - before - size, 0)) for before, reach, size in edges]
    if any(map(any, padding)):
        x = np.pad(x, [(0, 0)] * 3 + padding, "edge" if conv.repeats_edge else "constant")
    x, sums = x.astype(float), np.zeros(shape)
    batch = max(_WEIGHTS_AT_ONCE // (groups * outputs), prod(sizes), 16)
    for i, j in np.ndindex(*taps):
        read = x[..., i :: conv.stride[0], j :: conv.stride[1]][..., : sizes[0], : sizes[1]]
        tap = weight[..., i, j]
        if conv.is_depthwise:
            runs = _runs(read, x.shape[1] // inputs)
            factors = tap.astype(float).reshape(groups, runs.shape[1], -1, inputs)
            sums += np.einsum("gopi,goidhw->gopdhw", factors, runs).reshape(shape)
            continue
        read = read.reshape(groups, inputs, -1)
        for first in range(0, inputs, batch):
            some = slice(first, first + batch)
            sums += (tap[..., some].astype(float) @ read[:, some]).reshape(shape)
    return sums
