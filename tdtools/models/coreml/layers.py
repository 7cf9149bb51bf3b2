"""Finds the operations of a program that multiply by weights, and where their channels lie."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from tdtools.models.coreml import constants
from tdtools.models.coreml.constants import Computed, Constant
from tdtools.models.coreml.mil import FLEXIBLE, Function, MilBlock, MilProgram, Operation, Variable
from tdtools.models.coreml.shapes import Shapes
from tdtools.models.coreml.taint import TaintAnalysis
from tdtools.notch import CORES
from tdtools.notch.splits import Axis, Layer

_RECURRENT = ("gru", "lstm", "rnn")
_DENSE = ("einsum", "linear", "matmul")
_WEIGHTED = ("conv", "conv_quantized", "conv_transpose", *_DENSE, *_RECURRENT)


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
        area = prod(weight.shape) // (inputs * outputs)
        if constants.is_expanded(weight):
            return Layer(inputs, outputs, 16, area)
        bits, tables = constants.bits_per_weight(weight), tuple(constants.tables_of(weight, *axes))
        may_widen = constants.may_widen(weight, any(table.in_block < inputs for table in tables))
        return Layer(inputs, outputs, bits, area, may_widen, tables, constants.has_palette(weight))


class Quantisation(NamedTuple):
    """A `quantize` or `dequantize` of activations, with its input and its constant operands."""

    op: Operation
    source: Variable
    operands: Mapping[str, Constant]


@dataclass(slots=True, eq=False)
class LayerOperation:
    """One use of a weight. A recurrent operation has several.

    `source` holds its activations, and `rows` is the fewest that it runs on. An unknown dimension
    counts as 1, and makes `has_exact_rows` false. `dequantize` is the operation that makes its
    activations. `quantize` is the only reader of its result, perhaps after a `rectifier`.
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
    rectifier: Operation | None = None

    @property
    def weight_name(self) -> str | None:
        return constants.weight_name_of(self.operands.weight)

    @property
    def storage(self) -> object:
        return constants.storage_of(self.operands.weight)

    @property
    def is_fp32(self) -> bool:
        return self.op.outputs[0].type.element == "fp32"

    @property
    def assumptions(self) -> Iterator[str]:
        """Yield what the layer's size rests on, besides the shape of its weight."""
        if self.op.type in ("einsum", *_RECURRENT):
            yield f"the weights of {self.op.type} are assumed to be laid out as a dense layer's"
        if constants.is_expanded(self.operands.weight):
            yield (
                "the program does arithmetic on its compressed weights, so the compiler is assumed"
                " to store them in fp16"
            )


class UnsizedOperation(NamedTuple):
    """An operation whose lane size is not known. `largest_lane` is an upper bound on it."""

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
    lists = (value for value in program.values() if not value.type.element)
    found.other_readers = {blob: "a list" for value in lists for blob in value.blobs}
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
        self._taints = TaintAnalysis(self._known, self._shapes)
        self._reads: Counter[str] = Counter()
        self._dequantized: dict[str, Quantisation] = {}
        self._quantized: dict[str, Quantisation] = {}
        self._rectified: dict[str, Operation] = {}

    def run(self, body: MilBlock) -> None:
        first = len(self._found.layers)
        for variable in self._function.inputs:
            flexible = self._function.flexible_inputs.get(variable.name)
            smallest = flexible.smallest if flexible else ()
            self._shapes.define(variable, [max(size, 1) for size in smallest])
        for variable in body.inputs:
            self._shapes.define(variable)
        self._visit(body)
        for layer in self._found.layers[first:]:
            result = layer.op.outputs[0].name
            if self._reads[result] == 1 and result in self._rectified:
                layer.rectifier = self._rectified[result]
                result = layer.rectifier.outputs[0].name
            if self._reads[result] == 1:
                layer.quantize = self._quantized.get(result)

    def _visit(self, block: MilBlock) -> None:
        for op in block.operations:
            names = op.names_read()
            self._count_reads(names, op)
            for inner in op.blocks:
                for variable in inner.inputs:
                    self._shapes.define(variable)
                self._taints.enter(op, inner)
                self._visit(inner)
            self._shapes.define_results(op)
            if results := constants.results(op, self._known):
                self._known.update(results)
            elif op.type not in _WEIGHTED or not self._add_layers(op):
                self._note_other(op)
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

    def _note_other(self, op: Operation) -> None:
        """Record what an operation that is no sized layer does with constants."""
        if op.type in ("relu", "relu6"):
            self._rectified |= dict.fromkeys(op.names_read(), op)
        if op.type in ("quantize", "dequantize"):
            self._note_quantisation(op)
        else:
            self._note_reader(op.names_read(), f"the operation {op.type}")
        if not (taint := self._taints.follow(op)):
            return
        what, cores = f"the weights of {op.type}", CORES
        if not taint.is_direct:
            what = f"weights that reach {op.type} as the model runs"
        elif op.type in _WEIGHTED:  # a batch of narrow matrices may fall to one core
            cores = 1
            if op.type in _DENSE:
                what = f"a batched {op.type}"
        self._add_unsized(op, taint.constant, what, 2 * taint.size // cores)

    def _note_quantisation(self, op: Operation) -> None:
        operands = constants.constant_operands(op, self._known)
        if op.inputs.keys() - operands.keys() == {"input"}:
            found = Quantisation(op, self._variable(op, "input"), operands)
            if op.type == "quantize":
                self._quantized[found.source.name] = found
            else:
                self._dequantized[op.outputs[0].name] = found

    def _add_layers(self, op: Operation) -> bool:
        """Record an operation's weights, and say whether their channels could be told."""
        weights = _operands(op, self._known)
        if not weights or None in weights:
            return False
        for each in filter(None, weights):
            if op.type == "conv_transpose" and each.groups > 1:
                lane = 2 * prod(each.weight.shape)  # all on one core, in fp16
                self._add_unsized(op, each.weight, "a conv_transpose with groups", lane)
            elif isinstance(each.weight, Computed) and each.weight.is_sparse:
                lane = each.layer()._replace(bits=17).lane_bytes  # with a mask, unpruned
                self._add_unsized(op, each.weight, "sparse weights", lane)
            else:
                self._found.layers.append(self._layer(op, each))
                continue
            self._note_reader(op.names_read(), f"the operation {op.type}")
        return True

    def _add_unsized(self, op: Operation, weight: Constant, what: str, largest_lane: int) -> None:
        name, reason = constants.weight_name_of(weight), f"no lane size is known for {what}"
        unsized = UnsizedOperation(op.name, name, self._function, reason, largest_lane)
        self._found.unsized.append(unsized)

    def _layer(self, op: Operation, operands: Operands) -> LayerOperation:
        source, shape = self._variable(op, operands.source_parameter), operands.layer()
        sizes = self._row_sizes(op, operands, source)
        rows, is_exact = prod(size for size in sizes if size != FLEXIBLE), FLEXIBLE not in sizes
        dequantize = self._dequantized.get(source.name)
        return LayerOperation(
            op, op.name, self._function, source, operands, shape, rows, is_exact, dequantize
        )

    def _row_sizes(self, op: Operation, operands: Operands, source: Variable) -> list[int]:
        """Return the dimensions whose product is a layer's rows."""
        if len(source.type.shape) <= 1:
            return []
        if op.type in _RECURRENT:  # each step reads the weights again, for one batch
            return [self._shapes.smallest[source.name][1]]
        counted = source if op.type == "conv_transpose" else op.outputs[0]
        sizes = list(self._shapes.smallest[counted.name])
        del sizes[operands.result_axis]
        return sizes

    def _variable(self, op: Operation, parameter: str) -> Variable:
        arguments = op.arguments(parameter)
        if op.type == "einsum":  # its weight is in the same tuple
            arguments = [each for each in arguments if not constants.constant_of(each, self._known)]
        match arguments:
            case [str(name)]:
                return self._shapes.declared[name]
        raise ValueError(f"{op.name} in {self._function.name} has no variable as its {parameter}")


def _operands(op: Operation, known: Mapping[str, Constant]) -> list[Operands | None]:
    if op.type in _RECURRENT:
        return [_recurrent(op, key, known) for key in op.inputs if key.startswith("weight")]
    if op.type == "conv_quantized":
        return []
    return [{"einsum": _einsum, "matmul": _matmul}.get(op.type, _filter)(op, known)]


def _recurrent(op: Operation, parameter: str, known: Mapping[str, Constant]) -> Operands | None:
    weight = constants.operand(op, parameter, known)
    if not weight or len(weight.shape) != 2:
        return None
    return Operands("x", parameter, weight, None, {"out": 0, "in": 1}, -1, -1)


def _einsum(op: Operation, known: Mapping[str, Constant]) -> Operands | None:
    values = [constants.constant_of(each, known) for each in op.arguments("values")]
    equation = constants.operand(op, "equation", known)
    text = str(constants.bulk_of(equation).value.elements[0]) if equation else ""
    match values, re.findall(r"\w+", text):
        case ([None, weight], [source, own, result]) | ([weight, None], [own, source, result]):
            if not weight or len(own) != len(weight.shape) or 0 in weight.shape:
                return None
        case _:
            return None
    summed = set(own) & (set(source) - set(result))
    made = set(own) & (set(result) - set(source))
    if len(summed) != 1 or len(made) != 1:
        return None
    (inputs,), (outputs,) = summed, made
    axes: dict[Axis, int] = {"in": own.index(inputs), "out": own.index(outputs)}
    if prod(weight.shape[axis] for axis in axes.values()) != prod(weight.shape):
        return None
    channels = source.index(inputs), result.index(outputs)
    return Operands("values", "values", weight, None, axes, *channels)


def _filter(op: Operation, known: Mapping[str, Constant]) -> Operands | None:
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
    def is_transposed(name: str) -> int:
        return constants.setting(constants.operand(op, f"transpose_{name}", known), False)

    parameter, source = ("y", "x") if constants.operand(op, "y", known) else ("x", "y")
    weight = constants.operand(op, parameter, known)
    if not weight or len(weight.shape) < 2 or prod(weight.shape[:-2]) != 1 or 0 in weight.shape:
        return None
    # The axis of each operand that is summed over.
    summed = {"x": -2 if is_transposed("x") else -1, "y": -1 if is_transposed("y") else -2}
    rank = len(weight.shape)
    axes: dict[Axis, int] = {"in": rank + summed[parameter], "out": rank - 3 - summed[parameter]}
    result_axis = -1 if source == "x" else -2
    return Operands(source, parameter, weight, None, axes, summed[source], result_axis)
