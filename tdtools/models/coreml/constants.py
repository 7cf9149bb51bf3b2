"""A weight as a program holds it: a literal, or a chain of operations that decompress literals."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from math import gcd, prod
from typing import NamedTuple

from tdtools.models.coreml.mil import FLEXIBLE, Argument, Dims, Operation, Value
from tdtools.notch.splits import BlockTable

_AFFINE = "constexpr_affine_dequantize"
_BLOCKWISE = "constexpr_blockwise_shift_scale"
_PALETTE = "constexpr_lut_to_dense"
BROADCASTING = ("add", "maximum", "minimum", "mul", "pow", "real_div", "select", "sub")
# The operations that can be cut. The first operand has the weights themselves, and the others have
# one entry for each block of them.
_OPERANDS = {
    "const": ("val",),
    "cast": ("x",),
    "transpose": ("x",),
    "constexpr_cast": ("source_val",),
    _AFFINE: ("quantized_data", "scale", "zero_point"),
    _BLOCKWISE: ("data", "scale", "offset"),
    _PALETTE: ("indices", "lut"),
}


class UncuttableError(Exception):
    """A layer cannot be rewritten. The text is the reason."""


class Literal(NamedTuple):
    """A value. `shape` and `bits` are its type's, unless it is a flat string of packed indices."""

    value: Value
    shape: Dims
    bits: int


class Computed(NamedTuple):
    """A result of an operation whose operands are all constant.

    `bulk` is the literal that holds the weights themselves, not their scales or palettes.
    """

    op: Operation
    shape: Dims
    operands: "Mapping[str, Constant]"
    bulk: Literal
    is_sparse: bool


Constant = Literal | Computed


def _literal(value: Value) -> Literal:
    return Literal(value, value.type.shape, value.type.bits)


def operand(op: Operation, parameter: str, known: Mapping[str, Constant]) -> Constant | None:
    """Return an operand, or None if it is absent or is known only when the model runs."""
    if parameter in op.attributes:
        return _literal(op.attributes[parameter])
    each = [constant_of(argument, known) for argument in op.arguments(parameter)]
    return each[0] if each and all(each) else None


def constant_of(argument: Argument, known: Mapping[str, Constant]) -> Constant | None:
    return known.get(argument) if isinstance(argument, str) else _literal(argument)


def constant_operands(op: Operation, known: Mapping[str, Constant]) -> dict[str, Constant]:
    parameters = sorted({*op.inputs, *op.attributes} - {"name"})
    return {name: found for name in parameters if (found := operand(op, name, known))}


def results(op: Operation, known: Mapping[str, Constant]) -> dict[str, Constant]:
    """Return the operation's outputs by name, if they are constant."""
    if op.blocks or not all(map(known.__contains__, op.names_read())):
        return {}
    operands = constant_operands(op, known)
    if not operands or any(FLEXIBLE in output.type.shape for output in op.outputs):
        return {}
    if has_flat_indices(op):
        bits = (prod(operands["lut"].shape) - 1).bit_length()
        operands["indices"] = Literal(op.attributes["indices"], op.outputs[0].type.shape, bits)
    candidates = [operands[_OPERANDS[op.type][0]]] if op.type in _OPERANDS else operands.values()
    bulk = max(map(bulk_of, candidates), key=lambda each: prod(each.shape) * each.bits)
    inner = (each.is_sparse for each in operands.values() if isinstance(each, Computed))
    is_sparse = "sparse" in op.type or (any(inner) and op.type not in BROADCASTING)
    return {name: Computed(op, kind.shape, operands, bulk, is_sparse) for name, kind in op.outputs}


def has_flat_indices(op: Operation) -> bool:
    """Say whether this is a palette from before iOS 18, whose indices are a string of bytes."""
    return op.type == _PALETTE and "shape" in op.attributes


def bulk_of(constant: Constant) -> Literal:
    return constant if isinstance(constant, Literal) else constant.bulk


def storage_of(constant: Constant) -> object:
    """Return a key that is the same for all constants whose weights are stored together."""
    return bulk_of(constant).value.content


def _chain(constant: Constant) -> Iterator[tuple[Computed, Constant]]:
    """Yield each operation from `constant` back to its bulk, with the operand that leads there."""
    while isinstance(constant, Computed):
        bulk = constant.bulk
        inner = next(each for each in constant.operands.values() if bulk_of(each) is bulk)
        yield constant, inner
        constant = inner


def weight_name_of(constant: Constant) -> str | None:
    """Return the name of a weight, which operations such as a cast do not change."""
    ops = (each.op for each, _ in _chain(constant))
    return next((op.outputs[0].name for op in ops if op.type.startswith("const")), None)


def bits_per_weight(constant: Constant) -> Fraction:
    bulk = bulk_of(constant)
    # The Neural Engine has none wider than fp16. A list does not tell its items' width.
    bits = Fraction(min(bulk.bits, 16) if bulk.value.type.element else 16)
    for outer, inner in _chain(constant):
        if outer.op.type == _PALETTE:  # an index may stand for a vector
            bits *= Fraction(prod(inner.shape), prod(outer.shape))
    return bits


def tables_of(constant: Constant, in_axis: int, out_axis: int) -> Iterator[BlockTable]:
    """Yield the palettes, scales and offsets that go with a weight."""
    sizes = constant.shape[in_axis], constant.shape[out_axis]
    for outer, _ in _chain(constant):
        if outer.op.type not in _OPERANDS:
            return
        weights, *names = _OPERANDS[outer.op.type]
        along = dict(aligned(outer, in_axis)), dict(aligned(outer, out_axis))
        for name in filter(outer.operands.__contains__, names):
            table = outer.operands[name]
            inputs, outputs = (table.shape[axes[name]] if name in axes else 1 for axes in along)
            bits = prod(table.shape) * min(bulk_of(table).bits, 16) // (inputs * outputs)
            yield BlockTable(bits, -(-sizes[0] // inputs), -(-sizes[1] // outputs))
        in_axis, out_axis = (axes[weights] for axes in along)


def has_palette(constant: Constant) -> bool:
    return any(each.op.type == _PALETTE for each, _ in _chain(constant))


def is_expanded(constant: Constant) -> bool:
    """Say whether arithmetic is done on compressed weights, which leaves them dense."""
    return bulk_of(constant).bits < 16 and any(
        each.op.type in BROADCASTING for each, _ in _chain(constant)
    )


def may_widen(constant: Constant, has_blocks: bool) -> bool:
    """Say whether weights are linear int4 or blockwise, which the compiler may widen."""
    kinds = {each.op.type for each, _ in _chain(constant)}
    if _PALETTE in kinds or not kinds & {_AFFINE, _BLOCKWISE, "dequantize"}:
        return False
    hides_blocks = _BLOCKWISE in kinds and not kinds <= _OPERANDS.keys()  # as a reshape does
    return bits_per_weight(constant) < 8 or has_blocks or hides_blocks


def integers(constant: Constant | None) -> Sequence[int]:
    """Return the numbers that a small constant holds, or none if it is absent."""
    return [int(each) for each in bulk_of(constant).value.elements] if constant else ()


def setting(constant: Constant | None, default: int) -> int:
    """Return the number that a scalar holds."""
    return integers(constant)[0] if constant else default


def aligned(constant: Computed, axis: int) -> Iterator[tuple[str, int]]:
    """Yield the operands to cut when `constant` is cut along `axis`, each with its own axis."""
    op, operands = constant.op, constant.operands
    if op.type not in _OPERANDS:
        raise UncuttableError(f"its weights come from the operation {op.type}, which cannot be cut")
    weights, *tables = (name for name in _OPERANDS[op.type] if name in operands)
    rank = len(constant.shape)
    yield weights, integers(operands["perm"])[axis] % rank if op.type == "transpose" else axis
    if op.type == _AFFINE:
        yield from ((name, 0) for name in per_channel(operands, axis, rank))
    elif not has_flat_indices(op):
        yield from ((name, axis) for name in tables if operands[name].shape[axis] > 1)


def per_channel(operands: Mapping[str, Constant], axis: int, rank: int) -> list[str]:
    """Return which of a quantisation's scale and zero point have an entry per index of `axis`."""
    if setting(operands.get("axis"), 0) % rank != axis:
        return []
    return [
        key for key in ("scale", "zero_point") if key in operands and prod(operands[key].shape) > 1
    ]


def block_size(constant: Constant, axis: int) -> int:
    """Return how many channels share a scale or a palette, and so must stay together."""
    return constant.shape[axis] // gcd(*_sizes(constant, axis))


def _sizes(constant: Constant, axis: int) -> Iterator[int]:
    yield constant.shape[axis]
    if isinstance(constant, Computed):
        for name, inner_axis in aligned(constant, axis):
            yield from _sizes(constant.operands[name], inner_axis)


def bulk_axis(constant: Constant, axis: int) -> int:
    """Return the axis of the stored weights that becomes this axis of `constant`."""
    for outer, _ in _chain(constant):
        _, axis = next(aligned(outer, axis))
    return axis
