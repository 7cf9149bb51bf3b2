"""Finds the operations of a program that multiply by weights, and where their channels lie."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tdtools.models.coreml import constants
from tdtools.models.coreml.constants import Computed, Constant
from tdtools.models.coreml.mil import FLEXIBLE, Function, MilBlock, MilProgram, Operation, Variable
from tdtools.models.coreml.shapes import Shapes
from tdtools.notch.splits import Axis, Layer

_SIZED = ("conv", "conv_transpose", "linear", "matmul")
_UNSIZED = ("conv_quantized", "einsum", "gru", "lstm", "rnn")


class Operands(NamedTuple):
    """The parts of a layer's operation.

    `source_parameter` and `weight_parameter` name the operands that hold the activations and the
    weight. `source_axis` and `result_axis` are where the activations' channels lie.
    """

    source_parameter: str
    weight_parameter: str
    weight: Constant
    bias: Constant | None
    weight_axes: Mapping[Axis, int]
    source_axis: int
    result_axis: int
    groups: int = 1

    def layer(self) -> Layer:
        weight, axes = self.weight, (self.weight_axes["in"], self.weight_axes["out"])
        inputs, outputs = (weight.shape[axis] for axis in axes)
        if not 0 < prod(weight.shape) < 1 << 63:
            raise ValueError(f"no weight can have the shape {list(weight.shape)}")
        bits, tables = constants.bits_per_weight(weight), tuple(constants.tables_of(weight, *axes))
        has_blocks = any(table.in_block < inputs for table in tables)
        may_widen = constants.is_linearly_quantised(weight) and (bits < 8 or has_blocks)
        area = prod(weight.shape) // (inputs * outputs)
        return Layer(inputs, outputs, bits, area, may_widen, tables, constants.has_palette(weight))


class Quantisation(NamedTuple):
    """A `quantize` or `dequantize` of activations, with its input and its constant operands."""

    op: Operation
    source: Variable
    operands: Mapping[str, Constant]


@dataclass(slots=True, eq=False)
class LayerOperation:
    """One use of a weight.

    `source` holds its activations, and `rows` is the fewest that it runs on. Unless it
    `has_exact_rows`, that takes each dimension that cannot be told as 1.
    `dequantize` gives it its activations, and `quantize` is all that reads its result.
    """

    op: Operation
    name: str
    function: Function
    source: Variable
    operands: Operands
    shape: Layer
    rows: int
    has_exact_rows: bool
    dequantize: Quantisation | None
    quantize: Quantisation | None = None

    @property
    def weight_name(self) -> str | None:
        return constants.weight_name_of(self.operands.weight)

    @property
    def storage(self) -> object:
        return constants.storage_of(self.operands.weight)


class UnsizedOperation(NamedTuple):
    """An operation from whose weights no lane size follows, though it is at most `largest_lane`."""

    name: str
    weight_name: str | None
    function: Function
    reason: str
    largest_lane: int


@dataclass
class ProgramLayers:
    """A program's layers. `other_readers` says what else reads each stored weight."""

    layers: list[LayerOperation] = field(default_factory=list)
    unsized: list[UnsizedOperation] = field(default_factory=list)
    other_readers: dict[object, str] = field(default_factory=dict)


def find_layers(program: MilProgram) -> ProgramLayers:
    """Return the layers of every function, branch and loop. Call it while `interpreting`."""
    found = ProgramLayers()
    for function in sorted(program.functions, key=lambda each: each.name):
        for body in function.bodies.values():
            _Search(found, function).run(body)
    return found


class _Search:
    """One pass over a body of a function."""

    def __init__(self, found: ProgramLayers, function: Function) -> None:
        self._found = found
        self._function = function
        self._known: dict[str, Constant] = {}
        self._shapes = Shapes(self._known)
        self._reads: Counter[str] = Counter()
        self._dequantized: dict[str, Quantisation] = {}
        self._quantized: dict[str, Quantisation] = {}

    def run(self, body: MilBlock) -> None:
        first = len(self._found.layers)
        for variable in self._function.inputs:
            flexible = self._function.flexible_inputs.get(variable.name)
            smallest = flexible.smallest if flexible else ()
            self._shapes.define(variable, [max(size, 1) for size in smallest])
        self._visit(body)
        for layer in self._found.layers[first:]:
            if self._reads[result := layer.op.outputs[0].name] == 1:
                layer.quantize = self._quantized.get(result)

    def _visit(self, block: MilBlock) -> None:
        for variable in block.inputs:
            self._shapes.define(variable)
        for op in block.operations:
            names = op.names_read()
            self._count_reads(names, op)
            for inner in op.blocks:
                self._visit(inner)
            self._shapes.define_results(op)
            if results := constants.results(op, self._known):
                self._known.update(results)
            elif op.type in ("quantize", "dequantize"):
                self._note_quantisation(op)
            elif op.type not in _SIZED + _UNSIZED or not self._add_layer(op):
                self._note_reader(names, f"the operation {op.type}")
        self._count_reads(block.outputs, None)
        self._note_reader(block.outputs, "an output")

    def _count_reads(self, names: Iterable[str], op: Operation | None) -> None:
        for name in names:
            if name not in self._shapes.declared:
                reader = f"{op.name} in {self._function.name}" if op else self._function.name
                raise ValueError(f"{reader} uses {name}, which is not defined")
            self._reads[name] += 1

    def _note_reader(self, names: Iterable[str], reader: str) -> None:
        for name in filter(self._known.__contains__, names):
            self._found.other_readers.setdefault(constants.storage_of(self._known[name]), reader)

    def _note_quantisation(self, op: Operation) -> None:
        operands = constants.constant_operands(op, self._known)
        if op.inputs.keys() - operands.keys() == {"input"}:
            found = Quantisation(op, self._variable(op, "input"), operands)
            if op.type == "quantize":
                self._quantized[found.source.name] = found
            else:
                self._dequantized[op.outputs[0].name] = found

    def _add_layer(self, op: Operation) -> bool:
        """Record an operation that may have weights, and say whether it is a sized layer."""
        operands = (_matmul if op.type == "matmul" else _filter)(op, self._known)
        given = constants.constant_operands(op, self._known).values()
        largest_lane = 2 * sum(prod(each.shape) for each in given)  # all on one core, in fp16
        if operands and op.type == "conv_transpose" and operands.groups > 1:
            what = "a conv_transpose with groups"
        elif operands and isinstance(operands.weight, Computed) and operands.weight.is_sparse:
            what = "sparse weights"
            largest_lane = operands.layer()._replace(bits=17).lane_bytes  # with a mask, unpruned
        elif operands:
            self._found.layers.append(self._layer(op, operands))
            return True
        else:
            is_dense = op.type in ("linear", "matmul")
            what = f"a batched {op.type}" if is_dense else f"the weights of {op.type}"
        if given:
            weight = constants.weight_name_of(max(given, key=lambda each: prod(each.shape)))
            reason = f"no lane size is known for {what}"
            unsized = UnsizedOperation(op.name, weight, self._function, reason, largest_lane)
            self._found.unsized.append(unsized)
        return False

    def _layer(self, op: Operation, operands: Operands) -> LayerOperation:
        source, shape = self._variable(op, operands.source_parameter), operands.layer()
        result = self._shapes.smallest[op.outputs[0].name]
        channels = operands.result_axis % len(result) if len(source.type.shape) > 1 else None
        others = [size for axis, size in enumerate(result) if channels not in (axis, None)]
        rows = prod(size for size in others if size != FLEXIBLE)
        is_exact = FLEXIBLE not in others
        dequantize = self._dequantized.get(source.name)
        return LayerOperation(
            op, op.name, self._function, source, operands, shape, rows, is_exact, dequantize
        )

    def _variable(self, op: Operation, parameter: str) -> Variable:
        match op.arguments(parameter):
            case [str(name)]:
                return self._shapes.declared[name]
        raise ValueError(f"{op.name} in {self._function.name} has no variable as its {parameter}")


def _filter(op: Operation, known: Mapping[str, Constant]) -> Operands | None:
    if op.type in _UNSIZED:
        return None
    if not op.arguments("weight") and "weight" not in op.attributes:
        raise ValueError(f"the {op.type} {op.name} has no weight")
    weight, bias = (constants.operand(op, name, known) for name in ("weight", "bias"))
    if not weight or not all(weight.shape):
        return None
    first = max(len(weight.shape) - 2, 0) if op.type == "linear" else 0
    if prod(weight.shape[:first]) != 1:
        return None
    outputs, inputs = (1, 0) if "transpose" in op.type else (first, first + 1)
    axes: dict[Axis, int] = {"out": outputs, "in": inputs}
    channels = -1 if op.type == "linear" else 1
    groups = constants.setting(constants.operand(op, "groups", known), 1)
    return Operands("x", "weight", weight, bias, axes, channels, channels, groups)


def _matmul(op: Operation, known: Mapping[str, Constant]) -> Operands | None:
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
    result_axis = -1 if source == "x" else -2
    return Operands(source, parameter, weight, None, axes, summed[source], result_axis)
