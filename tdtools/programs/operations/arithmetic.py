"""Reads a task's steps from the registers of the cores (ne) or of the planar engine (pe)."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Literal, NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations.doubts import Doubts, Unknown
from tdtools.programs.operations.shapes import Shape
from tdtools.programs.operations.steps import (
    Abs,
    ChannelMax,
    Clamp,
    Combine,
    Conv,
    Function,
    Lookup,
    Offset,
    Opaque,
    Reduce,
    Scale,
    Square,
    Step,
)

RELU = Clamp(0, inf)
_PAIRS = {
    "kernel": ("common.kernel_height", "common.kernel_width"),
    "stride": ("common.stride_y", "common.stride_x"),
    "padding": ("common.pad_top", "common.pad_left"),
    "upsampling": ("common.upsample_y", "common.upsample_x"),
}
STEP_FIELDS = (
    "ne",
    "pe",
    *(name for pair in _PAIRS.values() for name in pair),
    "common.task_type",
    "common.unicast_enable",
    "l2.src1_relu",
    "l2.src2_relu",
    "l2.padding_mode",
    "kernel_dma.lut_enable",
)
_PE_KINDS = (
    "elementwise_unary",
    "elementwise_binary",
    "gain_offset",
    "reduce_unary",
    "reduce_binary",
)
_REPEAT_EDGE = 2


class Arithmetic(NamedTuple):
    """What a task computes, whatever its size. `conv` and `lookup` are among the `steps`."""

    unit: Literal["ne", "pe"]
    steps: tuple[Step, ...]
    unknown: tuple[Unknown, ...]
    conv: Conv | None
    lookup: Lookup | None
    is_opaque: bool


@depends_on(STEP_FIELDS)
def arithmetic_of(task: Descriptor) -> Arithmetic:
    """Return a task's steps. Those that change nothing are left out."""
    doubts = Doubts(task)
    has_types = "common.task_type" in task.layout.schema.values
    kind = doubts.label("common.task_type", "ne", *_PE_KINDS) if has_types else "ne"
    found = _ne_steps(task, doubts) if kind == "ne" else _pe_steps(task, kind, doubts)
    steps = tuple(step for step in found if step not in (Scale(1), Offset(0)))
    by_type: Mapping[type, Step] = {type(step): step for step in steps}
    conv, lookup = by_type.get(Conv), by_type.get(Lookup)
    if not conv:
        for name, pair in _PAIRS.items():
            for field in pair:
                doubts.expect(field, int(name != "padding"))
    return Arithmetic(
        "pe" if task.get("common.task_type") else "ne",
        steps,
        doubts.explained(),
        conv if isinstance(conv, Conv) else None,
        lookup if isinstance(lookup, Lookup) else None,
        Opaque in by_type,
    )


def _ne_steps(task: Descriptor, doubts: Doubts) -> Iterator[Step]:
    mode = doubts.label("ne.op_mode", "conv", "bypass", "max")
    for flag, name in {
        "ne.max_pool_enable": "max pool",
        "ne.passthrough_enable": "passthrough",
    }.items():
        mode = name if task.get(flag) else mode
    doubts.expect("l2.src1_relu", 0, None)
    if mode == "conv":
        yield _conv(task, doubts)
        yield Offset(doubts.number("ne.acc_bias", 0))
    elif mode == "max":
        doubts.expect("common.unicast_enable", 1)
        doubts.expect("ne.acc_bias", 0)
        yield ChannelMax() if task.get("common.unicast_enable") else Opaque(mode)
    elif mode != "bypass":  # on an M1, acc_bias had no effect on a bypass
        yield Opaque(mode or "unknown")
    if mode != "conv" or task.get("ne.kernel_mode"):
        doubts.expect("ne.bias_enable", 0)
    if not (scale := doubts.number("ne.post_scale", 1)):
        doubts.add("ne.post_scale", "a number other than 0")
    yield Scale(scale or 1)
    match doubts.label("ne.nonlinear_mode", "none", "relu", "lut"):
        case "relu":
            yield RELU
        case "lut":
            yield Lookup(is_in_lane=not task.get("kernel_dma.lut_enable"))
        case str(name) if name != "none":
            yield Function(name)


def _conv(task: Descriptor, doubts: Doubts) -> Conv:
    kernel, stride, padding, upsampling = (
        (task.get(rows) or 0, task.get(columns) or 0) for rows, columns in _PAIRS.values()
    )
    for name in _PAIRS["kernel"]:
        if not task.get(name):
            doubts.add(name, "1 or more")
    for pair in (_PAIRS["stride"], _PAIRS["upsampling"]):
        doubts.expect(pair[0], 1, 2)
        if task.get(pair[0]) != task.get(pair[1]):
            doubts.add(pair[1], f"the value of {pair[0]}")
    is_unity = bool(task.get("ne.kernel_mode"))
    if max(upsampling) > 1 and (max(stride) > 1 or is_unity or task.get("ne.bias_enable")):
        doubts.add("common.upsample_x", [1], "it has a stride, a bias or weights of one")
    if kernel != (1, 1) or any(padding):
        doubts.expect("l2.padding_mode", 0, _REPEAT_EDGE, None)
    return Conv(
        kernel,
        stride,
        padding,
        upsampling,
        is_depthwise=bool(task.get("common.unicast_enable")),
        is_unity=is_unity,
        has_bias=bool(task.get("ne.bias_enable")),
        repeats_edge=task.get("l2.padding_mode") == _REPEAT_EDGE,
    )


def _pe_steps(task: Descriptor, kind: str | None, doubts: Doubts) -> Iterator[Step]:
    if kind not in _PE_KINDS:
        is_named = kind == "pool" and task.get("pe.pool_mode")
        yield Opaque(f"{task.label('pe.pool_mode')} pool" if is_named else kind or "unknown")
        return
    for name in ("pe.pre_scale", "pe.epsilon"):
        value = task.layout.schema.values[name]
        if value.field.unit == "fp32" and task.get(name) != value.default:
            doubts.add(name, "its default", "no real task writes it in fp32")
    if task.get("l2.src1_relu"):
        yield RELU
    yield Scale(doubts.number("pe.pre_scale", 1) * (-1 if task.get("pe.first_source") else 1))
    yield from _combination(task, kind, doubts)
    if (condition := doubts.label("pe.condition", "none", "abs")) not in ("none", None):
        yield Abs() if condition == "abs" else Function(condition or "")
    yield Scale(doubts.number("pe.scale", 1))
    yield Offset(doubts.number("pe.bias", 0))
    limit = task.get_float("pe.relu_max")
    if limit is not None and not (limit > 0 and task.get("pe.relu_enable")):
        doubts.add("pe.relu_max", "a positive limit with pe.relu_enable")
    if task.get("pe.relu_enable"):
        yield RELU if limit is None else Clamp(0, limit)
    if kind.startswith("reduce"):
        yield Reduce(doubts.label("pe.pool_mode", "sum", "max") or "unknown")
        yield Scale(doubts.number("pe.final_scale", 1))
        yield Offset(doubts.number("pe.epsilon", 0))
        function = doubts.label("pe.post_function", "none", "reciprocal", "rsqrt", "sqrt")
        if function and function != "none":
            yield Function(function)
        return
    doubts.expect("pe.post_function", "none")
    for name, neutral in {"pe.final_scale": 1.0, "pe.epsilon": 0.0}.items():
        if task.get_float(name) != neutral:
            doubts.add(name, str(neutral), "this is no reduction")


def _combination(task: Descriptor, kind: str, doubts: Doubts) -> Iterator[Step]:
    """Yield what is done with the second source. A unary task has nothing to add."""
    is_unary = kind.endswith("unary")
    second = doubts.label("pe.second_source", *(["none"] if is_unary else ["src2", "negated_src2"]))
    steps: list[Step] = [RELU] if task.get("l2.src2_relu") else []
    steps += [Scale(-1)] if second == "negated_src2" else []
    if kind == "gain_offset":
        doubts.expect("pe.operation", "add")
        doubts.expect("l2.src2_relu", 0, None)
        yield Combine(kind, tuple(steps))
        return
    others = () if is_unary else ("mul", "max", "min")
    how = doubts.label("pe.operation", "add", "sum_square", *others)
    if how not in ("add", "sum_square", None):
        yield Combine(how or "", tuple(steps))
    elif not is_unary:
        yield Combine("add" if how else "operation", tuple(steps))
    if how == "sum_square":
        yield Square()


def check_shapes(arithmetic: Arithmetic, source: Shape, result: Shape, doubts: Doubts) -> None:
    """Note each dimension of the output that the steps cannot make of the input."""
    first, inputs, outputs = next(iter(arithmetic.steps), None), source.channels, result.channels
    kept: tuple[str, ...] = Shape._fields
    if arithmetic.is_opaque or any(isinstance(step, Reduce) for step in arithmetic.steps):
        return
    if isinstance(first, Conv):
        kept = ("depth",)
        if first.is_depthwise and inputs and outputs and inputs % outputs:
            doubts.add("common.out_channels", "a divisor of common.in_channels")
    elif isinstance(first, ChannelMax):
        kept = kept[1:]
        # On an M1, the maximum of one input was not that input.
        if inputs and outputs and (inputs % outputs or inputs == outputs):
            doubts.add("ne.op_mode", "a maximum of two or more inputs for each output")
    for axis in kept:
        if getattr(source, axis) != getattr(result, axis):
            doubts.add(f"common.out_{axis}", f"the value of common.in_{axis}")
