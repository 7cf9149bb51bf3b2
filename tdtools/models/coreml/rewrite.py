"""Replaces layers of a program by their pieces. All else is left as it is."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, count, groupby, pairwise
from math import lcm

from tdtools.models.coreml import constants
from tdtools.models.coreml.constants import Computed, Constant, Literal, UncuttableError
from tdtools.models.coreml.layers import LayerOperation, Quantisation
from tdtools.models.coreml.mil import (
    Binding,
    Function,
    MilBlock,
    Operation,
    Slice,
    Stored,
    Type,
    Value,
    Variable,
    new_value,
)
from tdtools.notch.splits import Axis

# A part of an axis, from 0 to 1, so that it fits a weight and its scales alike.
Portion = tuple[Fraction, Fraction]


def smallest_step(layer: LayerOperation, axis: Axis) -> int:
    """Return the number that piece sizes must be multiples of. Raises UncuttableError."""
    operands = layer.operands
    if layer.op.type not in ("conv", "linear", "matmul"):
        raise UncuttableError(f"the operation {layer.op.type} cannot be rewritten")
    if operands.groups > 1:
        raise UncuttableError(f"a convolution with {operands.groups} groups cannot be rewritten")
    step = constants.block_size(operands.weight, operands.weight_axes[axis])
    if axis == "in" or "bias" not in layer.op.inputs:
        return step
    if not operands.bias:
        raise UncuttableError("its bias is not a constant")
    return lcm(step, constants.block_size(operands.bias, 0))


def rewrite(
    cuts: Mapping[LayerOperation, Sequence[int]], axis: Axis
) -> dict[LayerOperation, list[str]]:
    """Cut each layer into pieces of the given sizes, and return the pieces' names."""
    names: dict[LayerOperation, list[str]] = {}
    for function, layers in groupby(cuts, key=lambda layer: layer.function):
        editor = _Editor(function, axis)
        names |= {layer: editor.replace(layer, cuts[layer]) for layer in layers}
        editor.finish()
    return names


class _Editor:
    """Edits one function."""

    def __init__(self, function: Function, axis: Axis) -> None:
        self._function = function
        self._axis = axis
        self._names = _names_in(function)
        self._numbers: dict[str, Iterator[int]] = defaultdict(count)
        self._replacements: dict[Operation, list[Operation]] = {}
        self._superseded: set[Operation] = set()
        self._new: list[Operation] = []

    def replace(self, layer: LayerOperation, sizes: Sequence[int]) -> list[str]:
        self._new = self._replacements[layer.op] = []
        spans = list(pairwise(Fraction(edge, sum(sizes)) for edge in accumulate(sizes, initial=0)))
        last = (self._concatenated if self._axis == "out" else self._summed)(layer, spans)
        self._new.append(_named(last, layer.name))
        self._new[0].comments, last.line_comment = layer.op.comments, layer.op.line_comment
        return [op.name for op in self._new if op.type == layer.op.type]

    def finish(self) -> None:
        """Put the new operations in place, and drop those that they leave unread."""
        for block in list(self._function.blocks()):
            old = block.operations
            block.operations = [new for op in old for new in self._replacements.get(op, [op])]
        blocks = list(self._function.blocks())
        reads = Counter(name for block in blocks for name in block.outputs)
        reads.update(name for op in self._function.operations() for name in op.names_read())
        for block in reversed(blocks):
            unread = set()
            for op in reversed(block.operations):
                if op in self._superseded and not reads[op.outputs[0].name]:
                    reads.subtract(op.names_read())
                    unread.add(op)
            _drop(unread, block)

    def _concatenated(self, layer: LayerOperation, spans: Sequence[Portion]) -> Operation:
        operands, result = layer.operands, layer.op.outputs[0]
        # A vector has no axis of rows, in the operand or in the result.
        is_vector = len(layer.source.type.shape) == 1
        axis = (-1 if is_vector else operands.result_axis) % len(result.type.shape)
        parts: list[str | Value] = []
        for span in spans:
            piece = self._with_weight(layer, span)
            if operands.bias:
                self._cut_operand(piece, "bias", operands.bias, 0, span)
            kind = result.type.resized(axis, _share(layer.shape.out_channels, span))
            part = self._add(piece, f"{result.name}_piece", kind)
            if layer.quantize and layer.rectifier:  # rectifying the whole again changes nothing
                rectifier = Operation(layer.rectifier.type, [], {"x": part}, {})
                part = self._add(rectifier, f"{part}_rectified", kind)
            if layer.quantize:
                part = self._requantised(layer.quantize, Variable(part, kind), axis, span)
            parts.append(part)
        inputs: dict[str, Binding] = {
            "axis": self._const(new_value("int32", (), [axis]), f"{result.name}_axis"),
            "interleave": self._const(new_value("bool", (), [False]), f"{result.name}_interleave"),
            "values": parts,
        }
        return Operation("concat", [result], inputs, {})

    def _requantised(self, quantize: Quantisation, part: Variable, axis: int, span: Portion) -> str:
        """Quantise a piece's result as the whole's is, and undo it: `concat` takes no int8.

        The whole is then quantised as before, which gives the same integers again.
        """
        op = self._quantisation(quantize, part.name, axis, span)
        kind = Type(quantize.op.outputs[0].type.element, part.type.shape)
        inputs = {key: each for key, each in op.inputs.items() if key != "output_dtype"}
        inputs["input"] = self._add(op, f"{part.name}_quantized", kind)
        inverse = Operation("dequantize", [], inputs, {})
        return self._add(inverse, f"{part.name}_dequantized", part.type)

    def _summed(self, layer: LayerOperation, spans: Sequence[Portion]) -> Operation:
        result, bias = layer.op.outputs[0], layer.operands.bias
        parts: list[str] = []
        # Only the first piece adds the bias, but coremltools never writes a linear without one.
        zeros = None
        if layer.op.type == "linear" and isinstance(bias, Computed):
            zeros = self._const(_zeros_like(bias), f"{result.name}_no_bias")
        for span in spans:
            source = self._source_part(layer, span)
            piece = self._with_weight(layer, span)
            piece.inputs[layer.operands.source_parameter] = source
            if parts and zeros:
                piece.inputs["bias"] = zeros
            elif parts:
                piece.inputs.pop("bias", None)
            parts.append(self._add(piece, f"{result.name}_piece", result.type))
        total = parts[0]
        for part in parts[1:-1]:
            addition = Operation("add", [], {"x": total, "y": part}, {})
            total = self._add(addition, f"{result.name}_sum", result.type)
        return Operation("add", [result], {"x": total, "y": parts[-1]}, {})

    def _source_part(self, layer: LayerOperation, span: Portion) -> str:
        """Slice a piece's activations. Quantised ones are sliced first, and then dequantised."""
        stem, rank = f"{layer.op.outputs[0].name}_input", len(layer.source.type.shape)
        axis = layer.operands.source_axis % rank
        start, stop = (int(layer.shape.in_channels * edge) for edge in span)
        whole = layer.dequantize.source if layer.dequantize else layer.source
        ends = [stop if n == axis else max(size, 0) for n, size in enumerate(whole.type.shape)]
        settings = {
            "begin": new_value("int32", (rank,), (start if n == axis else 0 for n in range(rank))),
            "end": new_value("int32", (rank,), ends),
            "end_mask": new_value("bool", (rank,), (n != axis for n in range(rank))),
        }
        inputs = {key: self._const(value, f"{stem}_{key}") for key, value in settings.items()}
        op = Operation("slice_by_index", [], {**inputs, "x": whole.name}, {})
        part = self._add(op, stem, whole.type.resized(axis, stop - start))
        if not layer.dequantize:
            return part
        self._superseded.add(layer.dequantize.op)
        op = self._quantisation(layer.dequantize, part, axis, span)
        return self._add(op, f"{stem}_dequantized", layer.source.type.resized(axis, stop - start))

    def _quantisation(
        self, whole: Quantisation, source: str, axis: int, span: Portion
    ) -> Operation:
        op = whole.op.copy()
        op.inputs["input"] = source
        cut = constants.per_channel(whole.operands, axis, len(whole.source.type.shape))
        for key, constant in whole.operands.items():
            if key in cut:
                self._cut_operand(op, key, constant, 0, span)
            elif isinstance(constant, Computed):  # it may be defined only after the layer
                op.inputs[key] = self._copy(constant)
        return op

    def _copy(self, constant: Computed) -> str:
        op = constant.op.copy()
        for key, inner in constant.operands.items():
            if isinstance(inner, Computed):
                op.inputs[key] = self._copy(inner)
        self._superseded.add(constant.op)
        return self._add(op, f"{op.outputs[0].name}_piece", op.outputs[0].type)

    def _with_weight(self, layer: LayerOperation, span: Portion) -> Operation:
        operands, piece = layer.operands, layer.op.copy()
        axis = operands.weight_axes[self._axis]
        self._cut_operand(piece, operands.weight_parameter, operands.weight, axis, span)
        return piece

    def _cut_operand(
        self, op: Operation, parameter: str, whole: Constant, axis: int, span: Portion
    ) -> None:
        if isinstance(whole, Computed):
            op.inputs[parameter] = self._cut_computed(whole, axis, span)
        elif parameter in op.attributes:
            op.attributes[parameter] = _cut_literal(whole, axis, span)
        else:
            op.inputs[parameter] = _cut_literal(whole, axis, span)

    def _cut_computed(self, whole: Computed, axis: int, span: Portion) -> str:
        piece, output = whole.op.copy(), whole.op.outputs[0]
        kind = output.type.resized(axis, _share(whole.shape[axis], span))
        for name, inner_axis in constants.aligned(whole, axis):
            self._cut_operand(piece, name, whole.operands[name], inner_axis, span)
        if constants.has_flat_indices(piece):
            piece.attributes["shape"] = new_value("uint32", (len(kind.shape),), kind.shape)
        self._superseded.add(whole.op)
        return self._add(piece, f"{output.name}_piece", kind)

    def _const(self, value: Value, stem: str) -> str:
        return self._add(Operation("const", [], {}, {"val": value}), stem, value.type)

    def _add(self, op: Operation, stem: str, kind: Type) -> str:
        """Add an operation, and return its result's name, which is unique in the function."""
        if not kind.element:
            raise ValueError(f"{stem} should be a tensor")
        name = next(name for n in self._numbers[stem] if (name := f"{stem}_{n}") not in self._names)
        self._names.add(name)
        op.outputs = [Variable(name, kind)]
        self._new.append(_named(op, name))
        return name


def _drop(unread: set[Operation], block: MilBlock) -> None:
    """Remove operations from a block. Their comments pass to the next one that stays."""
    comments: list[str] = []
    for op in block.operations:
        if op in unread:
            comments += filter(None, [*op.comments, op.line_comment])
        elif comments:
            op.comments, comments = (*comments, *op.comments), []
    block.operations = [op for op in block.operations if op not in unread]


def _named(op: Operation, name: str) -> Operation:
    """Name an operation. Apple's compiler sorts attributes by their keys."""
    attributes = op.attributes | {"name": new_value("string", (), [name])}
    op.attributes = dict(sorted(attributes.items()))
    return op


def _share(size: int, span: Portion) -> int:
    return int(size * (span[1] - span[0]))


def _cut_literal(whole: Literal, axis: int, span: Portion) -> Value:
    kind, content = whole.value
    part = Slice(whole.shape, whole.bits, axis, *(int(whole.shape[axis] * edge) for edge in span))
    is_flat = whole.shape != kind.shape
    if is_flat:
        kind = kind.resized(0, -(-part.kept_bits // 8))
    else:
        kind = kind.resized(axis, part.stop - part.start)
    if isinstance(content, Stored):
        return Value(kind, content._replace(part=part, is_flat=is_flat))
    items = whole.value.elements
    if not is_flat:
        return new_value(kind.element, kind.shape, (items[n] for run in part.runs() for n in run))
    data = bytes(map(int, items))
    return new_value(kind.element, kind.shape, b"".join(part.take(lambda at, n: data[at : at + n])))


def _zeros_like(bias: Computed) -> Value:
    """Return zeros, which are stored if the bias is, so that functions share them."""
    kind, content = bias.op.outputs[0].type, bias.bulk.value.content
    if bias.op.type == "const" and isinstance(content, Stored):
        return Value(kind, content._replace(is_zeroed=True))
    return new_value(
        kind.element, kind.shape, [0 if "int" in kind.element else 0.0] * kind.shape[0]
    )


def _names_in(function: Function) -> set[str]:
    names = {variable.name for variable in function.inputs}
    for block in function.blocks():
        names.update(variable.name for variable in block.inputs)
        for op in block.operations:
            names.update([op.name, *(variable.name for variable in op.outputs)])
    return names
