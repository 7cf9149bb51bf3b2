"""Follows a function's smallest inputs through its operations, to tell a layer's fewest rows.

A program gives only `?` for a flexible dimension. One that no rule here can tell stays FLEXIBLE.
"""

from collections.abc import Mapping, Sequence
from math import prod

from tdtools.models.coreml import constants
from tdtools.models.coreml.constants import BROADCASTING, Constant
from tdtools.models.coreml.mil import FLEXIBLE, Argument, Dims, Operation, Variable

# Each flexible dimension of these operations' results is the same dimension of their first operand.
KEEPING = """
    abs batch_norm cast ceil clamped_relu clip cos cumsum dequantize elu erf exp exp2 floor gelu
    identity instance_norm inverse l2_norm layer_norm leaky_relu linear linear_activation log prelu
    quantize relu relu6 reverse round rsqrt scaled_dot_product_attention scaled_tanh sigmoid
    sigmoid_hard sign silu sin softmax softplus softsign sqrt square tanh threshold
""".split()  # noqa: SIM905
RESHAPING = ("expand_dims", "flatten2d", "reshape", "squeeze")


class Shapes:
    """The smallest shape of each variable of a function."""

    def __init__(self, known: Mapping[str, Constant]) -> None:
        self._known = known
        self.declared: dict[str, Variable] = {}
        self.smallest: dict[str, Dims] = {}

    def define(self, variable: Variable, smallest: Sequence[int] = ()) -> None:
        shape = variable.type.shape
        if len(smallest) == len(shape):
            pairs = zip(shape, smallest, strict=True)
            shape = tuple(found if size == FLEXIBLE else size for size, found in pairs)
        self.declared[variable.name], self.smallest[variable.name] = variable, shape

    def define_results(self, op: Operation) -> None:
        for variable in op.outputs:
            smallest: Sequence[int] = ()
            if FLEXIBLE in variable.type.shape:
                try:
                    smallest = self._infer(op, variable.type.shape)
                except (ArithmeticError, LookupError, ValueError):  # such as a computed setting
                    smallest = ()
            self.define(variable, smallest)

    def _infer(self, op: Operation, result: Dims) -> Sequence[int]:
        first = next((key for key in ("x", "input", "query", "values") if key in op.inputs), "")
        x = self._shape(op, first) if first else ()
        if op.type in KEEPING or op.type.startswith("reduce_"):
            return x
        if op.type in BROADCASTING:
            return self._broadcast(op, len(result))
        if op.type in RESHAPING:
            return _reshaped(self._declared(op, "x"), x, result)
        if op.type == "transpose":
            return [x[axis] for axis in self._integers(op, "perm")]
        if op.type == "gather" and not any(self._integers(op, "batch_dims")):
            axis = (self._integers(op, "axis") or [0])[0] % len(x)
            return *x[:axis], *self._shape(op, "indices"), *x[axis + 1 :]
        if op.type == "matmul":
            rows = x[-1 if any(self._integers(op, "transpose_x")) else -2]
            columns = self._shape(op, "y")[-2 if any(self._integers(op, "transpose_y")) else -1]
            return *self._broadcast(op, len(result))[:-2], rows, columns
        if op.type in ("concat", "split"):
            axis = self._integers(op, "axis")[0] % len(x)
            parts = [self._smallest(each)[axis] for each in op.arguments("values")] or [FLEXIBLE]
            return *x[:axis], FLEXIBLE if FLEXIBLE in parts else sum(parts), *x[axis + 1 :]
        if op.type == "pad":
            # The padding is given only for the last axes.
            pads = ([0, 0] * len(x) + list(self._integers(op, "pad")))[-2 * len(x) :]
            each = zip(x, pads[::2], pads[1::2], strict=True)
            return [FLEXIBLE if sizes[0] == FLEXIBLE else sum(sizes) for sizes in each]
        if op.type == "slice_by_index":
            return self._sliced(op, x)
        return self._convolved(op, x) if op.type == "conv" else ()

    def _broadcast(self, op: Operation, rank: int) -> list[int]:
        """Return the largest of the operands' flexible sizes, which the result has at least."""
        sizes = [FLEXIBLE] * rank
        for name in op.names_read():
            declared, smallest = self.declared[name].type.shape, self.smallest[name]
            for axis in range(-len(declared), 0):
                if declared[axis] == FLEXIBLE:
                    sizes[axis] = max(sizes[axis], smallest[axis])
        return sizes

    def _sliced(self, op: Operation, x: Dims) -> list[int]:
        """Return the sizes of the axes that a slice takes whole."""
        begin, stride, to_end, dropped = (
            self._integers(op, key) or [0] * len(x)
            for key in ("begin", "stride", "end_mask", "squeeze_mask")
        )
        return [
            size if to_end[axis] and not begin[axis] and stride[axis] <= 1 else FLEXIBLE
            for axis, size in enumerate(x)
            if not dropped[axis]
        ]

    def _convolved(self, op: Operation, x: Dims) -> list[int]:
        kernel, ones = self._shape(op, "weight")[2:], [1] * (len(x) - 2)
        strides, dilations = (self._integers(op, key) or ones for key in ("strides", "dilations"))
        style = constants.operand(op, "pad_type", self._known)
        mode = constants.bulk_of(style).value.elements[0] if style else "valid"
        pads = self._integers(op, "pad") if mode == "custom" else ()
        sizes = [x[0], FLEXIBLE]
        for axis, size in enumerate(x[2:]):
            reach = 0 if mode not in ("valid", "custom") else dilations[axis] * (kernel[axis] - 1)
            span = size + sum(pads[2 * axis : 2 * axis + 2]) - reach
            sizes.append(FLEXIBLE if size == FLEXIBLE else max(1, -(-span // strides[axis])))
        return sizes

    def _declared(self, op: Operation, parameter: str) -> Dims:
        argument = op.arguments(parameter)[0]
        return (self.declared[argument] if isinstance(argument, str) else argument).type.shape

    def _shape(self, op: Operation, parameter: str) -> Dims:
        return self._smallest(op.arguments(parameter)[0])

    def _smallest(self, argument: Argument) -> Dims:
        return self.smallest[argument] if isinstance(argument, str) else argument.type.shape

    def _integers(self, op: Operation, parameter: str) -> Sequence[int]:
        constant = constants.operand(op, parameter, self._known)
        if parameter in op.inputs and not constant:
            raise LookupError(parameter)
        return constants.integers(constant)


def _reshaped(declared: Dims, smallest: Dims, result: Dims) -> list[int]:
    if FLEXIBLE in smallest:
        return []
    total = prod(smallest) // prod(size for size in result if size != FLEXIBLE)
    sizes = [found for size, found in zip(declared, smallest, strict=True) if size == FLEXIBLE]
    if result.count(FLEXIBLE) == 1:
        sizes = [total]
    elif result.count(FLEXIBLE) != len(sizes) or prod(sizes) != total:
        return []
    return [sizes.pop(0) if size == FLEXIBLE else size for size in result]
