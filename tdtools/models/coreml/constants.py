"""A weight as a package holds it: a literal, or a chain of operations that decompress literals."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from math import gcd, prod
from typing import NamedTuple

from tdtools.models.coreml import mil
from tdtools.models.coreml.library import Message

# The operands that lie along the same axes as the result. The first has the weights themselves,
# and the others one entry for each block of them.
_ALIGNED = {
    "const": ("val",),
    "cast": ("x",),
    "constexpr_cast": ("source_val",),
    "constexpr_affine_dequantize": ("quantized_data",),
    "constexpr_blockwise_shift_scale": ("data", "scale", "offset"),
    "constexpr_lut_to_dense": ("indices", "lut"),
}


class UncuttableError(Exception):
    """Its text is the reason."""


class Literal(NamedTuple):
    """`shape` and `bits` are the value's own, unless it is a flat string of packed indices."""

    value: Message
    shape: mil.Shape
    bits: int

    @property
    def stored_bits(self) -> int:
        return prod(self.shape) * self.bits

    @property
    def place(self) -> tuple[str, int]:
        """The same for all that share the literal's storage."""
        stored = self.value.blobFileValue
        if stored.fileName:
            return stored.fileName, stored.offset
        return "", hash(self.value.SerializeToString())


class Computed(NamedTuple):
    """A result of an operation whose operands are all constant. `bulk` is the literal that
    holds the weights themselves, not their scales or palettes."""

    op: Message
    shape: mil.Shape
    operands: "Mapping[str, Constant]"
    bulk: Literal
    is_sparse: bool


Constant = Literal | Computed


def literal(value: Message) -> Literal:
    return Literal(value, mil.shape_of(value), mil.bits_of(value))


def operand(op: Message, parameter: str, known: Mapping[str, Constant]) -> Constant | None:
    """None if it is absent, or is known only when the model runs."""
    if parameter in op.attributes:
        return literal(op.attributes[parameter])
    if parameter not in op.inputs or not op.inputs[parameter].arguments:
        return None
    each = [
        known.get(binding.name) if binding.name else literal(binding.value)
        for binding in op.inputs[parameter].arguments
    ]
    return each[0] if all(each) else None


def results(op: Message, known: Mapping[str, Constant]) -> dict[str, Constant]:
    """The operation's outputs by name, if they are constant."""
    parameters = sorted({*op.inputs, *op.attributes} - {"name"})
    operands = {name: found for name in parameters if (found := operand(op, name, known))}
    if not operands or len(operands) < len(parameters) or op.blocks:
        return {}
    if has_flat_indices(op):
        bits = (prod(operands["lut"].shape) - 1).bit_length()
        operands["indices"] = Literal(op.attributes["indices"], mil.shape_of(op.outputs[0]), bits)
    candidates = [operands[_ALIGNED[op.type][0]]] if op.type in _ALIGNED else operands.values()
    bulk = max(map(bulk_of, candidates), key=lambda each: each.stored_bits)
    inner = (each.is_sparse for each in operands.values() if isinstance(each, Computed))
    is_sparse = "sparse" in op.type or any(inner)
    return {
        output.name: Computed(op, mil.shape_of(output), operands, bulk, is_sparse)
        for output in op.outputs
    }


def has_flat_indices(op: Message) -> bool:
    """Before iOS 18, a palette's indices are bytes, and the shape is an attribute."""
    return op.type == "constexpr_lut_to_dense" and "shape" in op.attributes


def bulk_of(constant: Constant) -> Literal:
    return constant if isinstance(constant, Literal) else constant.bulk


def bits_a_weight(constant: Constant) -> Fraction:
    """The Neural Engine has no weight wider than fp16."""
    if isinstance(constant, Literal):
        return Fraction(min(constant.bits, 16))
    inner = next(each for each in constant.operands.values() if bulk_of(each) is constant.bulk)
    if constant.op.type == "constexpr_lut_to_dense":  # an index may stand for a vector
        return bits_a_weight(inner) * prod(inner.shape) / prod(constant.shape)
    return bits_a_weight(inner)


def setting(constant: Constant | None, default: int) -> int:
    """The number that a scalar holds."""
    return int(mil.elements(bulk_of(constant).value)[0]) if constant else default


def aligned(constant: Computed, axis: int) -> Iterator[tuple[str, int]]:
    """The operands to cut when `constant` is cut along `axis`, each with its own axis."""
    op, operands = constant.op, constant.operands
    if op.type == "transpose":
        yield "x", mil.elements(bulk_of(operands["perm"]).value)[axis] % len(constant.shape)
        return
    if op.type not in _ALIGNED:
        raise UncuttableError(f"its weights come from the operation {op.type}, which cannot be cut")
    weights, *others = _ALIGNED[op.type]
    yield weights, axis
    if op.type == "constexpr_affine_dequantize":
        if setting(operands["axis"], 0) % len(constant.shape) == axis:
            yield from (
                (name, 0) for name in ("scale", "zero_point") if prod(operands[name].shape) > 1
            )
    elif not has_flat_indices(op):
        yield from (
            (name, axis) for name in others if name in operands and operands[name].shape[axis] > 1
        )


def block_size(constant: Constant, axis: int) -> int:
    """How many channels share a scale or a palette, and so must stay together."""
    size = constant.shape[axis]
    return size // gcd(*_sizes(constant, axis))


def _sizes(constant: Constant, axis: int) -> Iterator[int]:
    yield constant.shape[axis]
    if isinstance(constant, Computed):
        for name, inner_axis in aligned(constant, axis):
            yield from _sizes(constant.operands[name], inner_axis)


def bulk_axis(constant: Constant, axis: int) -> int:
    """Which axis of the stored weights is this one of `constant`."""
    while isinstance(constant, Computed):
        name, axis = next(aligned(constant, axis))
        constant = constant.operands[name]
    return axis
