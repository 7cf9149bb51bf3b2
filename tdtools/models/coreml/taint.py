"""Follows constants through a function, to find weights that reach a layer indirectly.

A loop may carry a weight, or an index may choose it from a stack. An embedding table is read in the
same way, but what is taken from it is small, or goes to a layer that has weights of its own.
"""

import re
from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

from tdtools.models.coreml import constants
from tdtools.models.coreml.constants import BROADCASTING, Constant
from tdtools.models.coreml.mil import FLEXIBLE, Argument, MilBlock, Operation, Variable
from tdtools.models.coreml.shapes import KEEPING, RESHAPING, Shapes

# The operations that multiply by no matrix, and whose results are no weights.
_WEIGHTLESS = re.compile(
    r"(greater|less|logical_|reduce_|resize|upsample_)\w*|(not_)?equal|\w+_(pool|state)|floor_div|"
    r"mod|resample|shape|softmax|topk"
)
# The operations that may pass weights on to their results. Any other operation may be a layer.
_PASSING = re.compile(
    r"(const|gather|list_|scatter|slice_)\w*|concat|cond|pad|split|stack|tile|transpose|while_loop|"
    + "|".join({*BROADCASTING, *KEEPING, *RESHAPING} - {"linear", "scaled_dot_product_attention"})
)
_ANY_SIZE = 1 << 62


class Taint(NamedTuple):
    """At most `size` elements of a constant. `is_direct` says that it is the constant itself."""

    constant: Constant
    size: int
    is_direct: bool


class TaintAnalysis:
    """The largest constant that each variable of a function may hold a part of."""

    def __init__(self, known: Mapping[str, Constant], shapes: Shapes) -> None:
        self._known = known
        self._shapes = shapes
        self._held: dict[str, Taint] = {}

    def enter(self, op: Operation, block: MilBlock) -> None:
        """Pass a loop's variables to one of its blocks."""
        for variable, argument in zip(block.inputs, op.arguments("loop_vars"), strict=False):
            self._pass(self._largest([argument]), op, [variable])

    def follow(self, op: Operation) -> Taint | None:
        """Pass constants through an operation, or return the largest that it may multiply by."""
        if _WEIGHTLESS.fullmatch(op.type):
            return None
        arguments = [each for key in op.inputs if key != "attn_mask" for each in op.arguments(key)]
        results = [name for block in op.blocks for name in block.outputs]
        taint = self._largest([*arguments, *op.attributes.values(), *results])
        if not _PASSING.fullmatch(op.type):
            return taint
        self._pass(taint, op, op.outputs)
        return None

    def _pass(self, taint: Taint | None, op: Operation, variables: Iterable[Variable]) -> None:
        if not taint:
            return
        for name, kind in variables:
            shape = self._shapes.smallest[name]
            if op.type == "gather":  # more indices only take more parts of the same size
                shape = tuple(max(size, 1) for size in shape)
            room = prod(shape) if kind.element and FLEXIBLE not in shape else _ANY_SIZE
            self._held[name] = Taint(taint.constant, min(taint.size, room), False)

    def _largest(self, arguments: Iterable[Argument]) -> Taint | None:
        taints = filter(None, map(self._taint, arguments))
        return max(taints, key=lambda each: each.size, default=None)

    def _taint(self, argument: Argument) -> Taint | None:
        if not (constant := constants.constant_of(argument, self._known)):
            return self._held.get(str(argument))
        value = constants.bulk_of(constant).value
        is_list = not constant.shape and not value.type.element and value.blobs
        size = _ANY_SIZE if is_list else prod(constant.shape)
        return Taint(constant, size, True) if size > 1 else None
