"""Recognises the operations that multiply by weights, and where their channels lie."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from tdtools import notch
from tdtools.models.coreml import constants, mil
from tdtools.models.coreml.constants import Computed, Constant
from tdtools.models.coreml.library import Message
from tdtools.notch.splits import CLEARANCE_BYTES, Axis, Layer

_SIZED = ("conv", "conv_transpose", "linear", "matmul")
_UNSIZED = ("conv_quantized", "einsum", "gru", "lstm", "rnn")


class UnsizedError(Exception):
    """The weights are large enough to meet the notch, but no lane size follows from their shape."""


class Dense(NamedTuple):
    """`source` and `parameter` name the operands that hold the activations and the weight.
    `source_axis` and `result_axis` are where the activations' channels lie."""

    source: str
    parameter: str
    weight: Constant
    bias: Constant | None
    weight_axes: Mapping[Axis, int]
    source_axis: int
    result_axis: int
    groups: int = 1

    @property
    def layer(self) -> Layer:
        shape = self.weight.shape
        inputs, outputs = shape[self.weight_axes["in"]], shape[self.weight_axes["out"]]
        area = prod(shape) // (inputs * outputs)
        return Layer(inputs, outputs, constants.bits_a_weight(self.weight), area)


def recognise(op: Message, known: Mapping[str, Constant]) -> Dense | None:
    """None if the operation has no constant weight. Raises UnsizedError."""
    if op.type not in _SIZED + _UNSIZED:
        return None
    dense = _matmul(op, known) if op.type == "matmul" else _filter(op, known)
    given = (known[name] for name in mil.names_read(op) if name in known)
    largest_lane = 2 * sum(prod(each.shape) for each in given)  # all on one core, in fp16
    if dense and op.type == "conv_transpose" and dense.groups > 1:
        what = "a conv_transpose with groups"
    elif dense and isinstance(dense.weight, Computed) and dense.weight.is_sparse:
        what = "sparse weights"
        largest_lane = dense.layer._replace(bits=17).lane_bytes  # none pruned, and a mask bit each
    elif dense:
        return dense
    else:
        what = "a batched matmul" if op.type == "matmul" else f"the weights of {op.type}"
    if largest_lane > notch.LAP_BYTES - CLEARANCE_BYTES:
        raise UnsizedError(f"no lane size is known for {what}")
    return None


def _filter(op: Message, known: Mapping[str, Constant]) -> Dense | None:
    weight, bias = (constants.operand(op, name, known) for name in ("weight", "bias"))
    if op.type in _UNSIZED or not weight or not all(weight.shape):
        return None
    axes: dict[Axis, int] = {"out": 1, "in": 0} if "transpose" in op.type else {"out": 0, "in": 1}
    channels = -1 if op.type == "linear" else 1
    groups = constants.setting(constants.operand(op, "groups", known), 1)
    return Dense("x", "weight", weight, bias, axes, channels, channels, groups)


def _matmul(op: Message, known: Mapping[str, Constant]) -> Dense | None:
    parameter, source = ("y", "x") if constants.operand(op, "y", known) else ("x", "y")
    weight = constants.operand(op, parameter, known)
    if not weight or len(weight.shape) < 2 or prod(weight.shape[:-2]) != 1 or 0 in weight.shape:
        return None
    # The axis of each operand that is summed over.
    summed = {
        name: transposed if constants.setting(flag, False) else plain
        for name, plain, transposed in (("x", -1, -2), ("y", -2, -1))
        for flag in [constants.operand(op, f"transpose_{name}", known)]
    }
    rank = len(weight.shape)
    axes: dict[Axis, int] = {"in": rank + summed[parameter], "out": rank - 3 - summed[parameter]}
    return Dense(source, parameter, weight, None, axes, summed[source], -1 if source == "x" else -2)
