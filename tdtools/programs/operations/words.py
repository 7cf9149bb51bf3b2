"""Puts an operation into a user's words."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, isclose, prod
from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations.arithmetic import STEP_FIELDS, arithmetic_of
from tdtools.programs.operations.lanes import Lane
from tdtools.programs.operations.ports import Operand
from tdtools.programs.operations.shapes import SHAPE_FIELDS, Shape, shapes_of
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

LOOK_UP_TABLE = "look-up table"
# The ports tell more about these than the steps do.
MOVES = ("copy", "elementwise copy", "scale", "elementwise scale")
_NEGATE = Scale(-1)


class Signature(NamedTuple):
    """An operation in words, and the shapes of a group. `activation` is what follows `operator`."""

    operator: str
    activation: str | None
    input: Shape
    output: Shape
    weight_format: str
    groups: int | None = 1

    @property
    def operation(self) -> str:
        """The operation as the commands print it, such as "conv 3x3 + relu, 4 groups"."""
        text = f"{self.operator} + {self.activation}" if self.activation else self.operator
        return f"{text}, {self.groups} groups" if (self.groups or 1) > 1 else text

    def __str__(self) -> str:
        return f"{self.operation}, {self.input} → {self.output}"


def lanes_text(lanes: Sequence[Lane]) -> str:
    """Return the number and size of a task's lanes, as in "16 × 0x100000"."""
    sizes = sorted({lane.size for lane in lanes})
    if not sizes:
        return "-"
    return f"{len(lanes)} × {sizes[0]:#x}" + (f"-{sizes[-1]:#x}" if len(sizes) > 1 else "")


@depends_on([*STEP_FIELDS, *SHAPE_FIELDS])
def signature_of(task: Descriptor) -> Signature:
    """Return the words for a task's steps. `movement` has better ones for a task without any."""
    unit, steps, _, conv, lookup, _ = arithmetic_of(task)
    source, result, groups = shapes_of(task)
    if unit == "pe":
        operator, after = _pe_words(steps, prod(size or 0 for size in source[1:]))
    else:
        operator, after = _ne_words(steps, source, result, groups or 1)
    is_table = lookup and (not conv or conv.is_unity)
    weight_format = LOOK_UP_TABLE if is_table else _weight_format(task)
    return Signature(operator, _text(after) or None, source, result, weight_format, groups)


def movement(source: Operand, result: Operand, signature: Signature) -> str:
    """Return the words for one of MOVES, from the layouts and types of its ports."""
    if signature.operator.endswith("scale"):
        before, after = source.element_type, result.element_type
        return signature.operator + (f" from {before} to {after}" if before != after else "")
    if source.is_transposed != result.is_transposed:
        return "transpose"
    if sorted(source.shape, key=str) != sorted(signature.input, key=str):
        return "broadcast"
    if source.element_type != result.element_type:
        return f"cast to {result.element_type}"
    # In L2, rows are the outer axis by habit, so only DRAM shows an order that means something.
    orders = [
        [axis.name for axis in reversed(each.footprint.axes)]
        for each in (source, result)
        if each.is_in_dram and each.footprint and each.interleave == 1
    ]
    if len(orders) == 2 and orders[0] != orders[1] and {*orders[0]} == {*orders[1]}:
        moved = (f"{old}s" for old, new in zip(*orders, strict=True) if old != new)
        return f"transpose of {' and '.join(moved)}"
    return signature.operator


def _word(step: Step) -> str:
    match step:
        case Scale(factor):
            return "negate" if factor == -1 else "scale"
        case Clamp(low, high):
            return {inf: "relu", 6: "relu6"}.get(high, "clamp") if low == 0 else "clamp"
        case Combine("gain_offset"):
            return "gain and offset"
        case Combine(name) | Function(name) | Opaque(name):
            return name
    words = {
        Abs: "abs",
        Square: "squares",
        Offset: "bias",
        Lookup: "lut",
        ChannelMax: "channel max",
    }
    return words[type(step)]


@lru_cache(1 << 10)
def _text(steps: tuple[Step, ...]) -> str:
    return " + ".join(map(_word, steps))


def _averages(steps: Sequence[Step], count: int) -> bool:
    """Return whether the first step turns a sum into a mean. Apple rounds some scales to fp16."""
    first = steps[0] if steps else None
    return isinstance(first, Scale) and count > 1 and isclose(first.factor * count, 1, rel_tol=1e-3)


def _ne_words(
    steps: tuple[Step, ...], source: Shape, result: Shape, groups: int
) -> tuple[str, tuple[Step, ...]]:
    """Return the operator, and the steps that follow it."""
    first, rest = steps[0] if steps else None, steps[1:]
    if isinstance(first, ChannelMax | Opaque):
        return _word(first), rest
    if not isinstance(first, Conv):
        is_activation = steps and not isinstance(steps[-1], Scale)
        return f"{_text(steps)} activation" if is_activation else _text(steps) or "copy", ()
    if not first.is_unity:
        kind = "depthwise " if first.is_depthwise else "grouped " if groups > 1 else ""
        is_upsampling = prod(first.upsampling) > max(prod(first.stride), 1)
        kind = f"upsampling {kind}" if is_upsampling else kind
        return f"{kind}conv {first.kernel[0]}x{first.kernel[1]}", rest
    count = (source.channels or 0) // ((result.channels or 1) if first.is_depthwise else 1)
    if count <= 1 or first.kernel != (1, 1):
        return "unity conv", rest
    return ("channel mean", rest[1:]) if _averages(rest, count) else ("channel sum", rest)


def _pe_words(steps: tuple[Step, ...], count: int) -> tuple[str, tuple[Step, ...]]:
    """Return the operator, and the steps that follow it. `count` is what a reduction takes in."""
    if steps and isinstance(steps[0], Opaque):
        return steps[0].name, ()
    at = next((n for n, step in enumerate(steps) if isinstance(step, Reduce)), len(steps))
    each = _elementwise_text(steps[:at])
    match steps[at:]:
        case (Reduce(how), *after):
            if how == "sum" and _averages(after, count):
                how, after = "mean", after[1:]
            if after and isinstance(after[-1], Function):  # an epsilon goes without saying
                after = [step for step in after if not isinstance(step, Offset)]
            return f"{how} reduce of {each}" if each else f"{how} reduce", tuple(after)
    return each if "gain" in each else f"elementwise {each or 'copy'}", ()


def _elementwise_text(steps: tuple[Step, ...]) -> str:
    """Return what is done to each element. Subtracting and averaging are kinds of add."""
    at, combine = next(((n, s) for n, s in enumerate(steps) if isinstance(s, Combine)), (0, None))
    if not combine:
        return _text(steps)
    name, before, after = _word(combine), (*steps[:at], *combine.second), steps[at + 1 :]
    if combine.how == "gain_offset":  # either sign of offset is one
        before = steps[:at]
    if name == "add" and before == (_NEGATE,):
        name, before = "sub", ()
    if name == "sub" and after[:1] == (Square(),):
        name, after = "squared differences", after[1:]
    if name == "add" and not before and after[:1] == (Scale(0.5),):
        name, after = "average", after[1:]
    if any(isinstance(step, Scale) for step in before):
        name = f"weighted {name}"
    if any(isinstance(step, Clamp) for step in before):
        name = f"{name} of relu"
    return f"{name} + {_text(after)}" if after else name


def _weight_format(task: Descriptor) -> str:
    number = task.get("ne.kernel_format")
    unnamed = "unknown" if number is None else f"kernel_format {number}"
    name = task.label("ne.kernel_format") or unnamed
    if task.get("ne.palette_enable"):
        name = f"{task.get('ne.palette_bits')}-bit palette of {name}"
    return f"sparse {name}" if task.get("ne.sparse_enable") else name
