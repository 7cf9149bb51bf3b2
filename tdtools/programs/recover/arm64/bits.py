"""Values in which every bit says where it came from. A value's lowest bit comes first."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tdtools.programs.recover.arm64.instructions import STACK_POINTER, Instruction

POINTER_BITS = 64


class Pointer(NamedTuple):
    """The address that the register `base` held on entry, plus `offset`."""

    base: str
    offset: int = 0

    @property
    def into_object(self) -> bool:
        return self.base != STACK_POINTER


class ObjectMemory(NamedTuple):
    """The memory of the object that the register `base` pointed to on entry."""

    base: str


@dataclass(frozen=True, eq=False)
class Untraced:
    """A value that one step made, and whose bits are not traced to single bits before it."""

    instruction: Instruction


# A string names a register, and means what it held on entry.
Provenance = str | Pointer | ObjectMemory | Untraced


class Copy(NamedTuple):
    """Exactly bit number `position` of `origin`."""

    origin: Provenance
    position: int


class Blend(NamedTuple):
    """Some function of `inputs` that takes the place of `lead`, as bit 3 of `x - 1` does of x's."""

    lead: Copy
    inputs: frozenset[Copy]


class Merge(NamedTuple):
    """A bit of the object ORed with another, so that it survives if `added` is 0."""

    kept: Copy
    added: Copy | Blend


Unknown = Copy | Blend | Merge
Bit = int | Unknown
TracedValue = tuple[Bit, ...]
Gate = Callable[[Bit, Bit, Copy], Bit]


def constant(number: int, width: int) -> TracedValue:
    return tuple(number >> position & 1 for position in range(width))


def copy_of(origin: Provenance, width: int, start: int = 0) -> TracedValue:
    return tuple(Copy(origin, position) for position in range(start, start + width))


def computed(instruction: Instruction, width: int, operands: Iterable[Bit]) -> TracedValue:
    """Return a value of which any bit may depend on any bit of `operands`."""
    result, used = Untraced(instruction), inputs(operands)
    return tuple(Blend(Copy(result, position), used) for position in range(width))


def as_number(bits: TracedValue) -> int | None:
    """Return a value as a number, or None unless all its bits are constant."""
    known = [bit << position for position, bit in enumerate(bits) if isinstance(bit, int)]
    return sum(known) if len(known) == len(bits) else None


def as_pointer(bits: TracedValue) -> Pointer | None:
    """Return the pointer that a value is an exact copy of, or None."""
    origin = bits[0].origin if isinstance(bits[0], Copy) else None
    return origin if isinstance(origin, Pointer) and bits == copy_of(origin, POINTER_BITS) else None


def inputs(bits: Iterable[Bit]) -> frozenset[Copy]:
    """Return the original bits that any of `bits` depends on."""
    found: set[Copy] = set()
    for bit in bits:
        if isinstance(bit, Copy):
            found.add(bit)
        elif not isinstance(bit, int):
            found.update(bit.inputs if isinstance(bit, Blend) else inputs(bit))
    return frozenset(found)


def object_inputs(bits: Iterable[Bit]) -> set[Copy]:
    """Return the bits of the object that any of `bits` depends on."""
    return {bit for bit in inputs(bits) if isinstance(bit.origin, ObjectMemory)}


def pointers_in(bits: Iterable[Bit]) -> set[Pointer]:
    """Return the pointers that `bits` hold, or were computed from."""
    return {bit.origin for bit in inputs(bits) if isinstance(bit.origin, Pointer)}


def lead(bit: Unknown) -> Copy:
    """Return the original bit whose place a bit takes."""
    if isinstance(bit, Copy):
        return bit
    return bit.lead if isinstance(bit, Blend) else bit.kept


def extended(bits: TracedValue, width: int, *, signed: bool = False) -> TracedValue:
    """Return a value cut or filled to `width`."""
    return bits[:width] + (bits[-1] if signed else 0,) * (width - len(bits))


def shifted(bits: TracedValue, kind: str, amount: int) -> TracedValue:
    if kind == "lsl":
        return (constant(0, amount) + bits)[: len(bits)]
    if kind == "ror":
        return bits[amount:] + bits[:amount]
    return extended(bits[amount:], len(bits), signed=kind == "asr")


def inserted(into: TracedValue, lsb: int, piece: TracedValue) -> TracedValue:
    """Return `into` with the bits from `lsb` up replaced by `piece`."""
    return into[:lsb] + piece + into[lsb + len(piece) :]


def inverted(bits: TracedValue) -> TracedValue:
    return tuple(map(_not, bits))


def bitwise(
    gate: Gate, left: TracedValue, right: TracedValue, instruction: Instruction
) -> TracedValue:
    result = Untraced(instruction)
    pairs = enumerate(zip(left, right, strict=True))
    return tuple(gate(a, b, Copy(result, position)) for position, (a, b) in pairs)


def and_gate(a: Bit, b: Bit, own: Copy) -> Bit:
    if a == 0 or b == 0:
        return 0
    if a == 1:
        return b
    return a if b == 1 else Blend(own, inputs((a, b)))


def or_gate(a: Bit, b: Bit, own: Copy) -> Bit:
    if a == 1 or b == 1:
        return 1
    if a == 0 or b == 0:
        return a or b
    for kept, other in ((a, b), (b, a)):
        if (
            isinstance(kept, Copy)
            and isinstance(kept.origin, ObjectMemory)
            and isinstance(other, Copy | Blend)
            and not object_inputs([other])
        ):
            return Merge(kept, other)
    return Blend(own, inputs((a, b)))


def xor_gate(a: Bit, b: Bit, own: Copy) -> Bit:
    if isinstance(a, int):
        return _not(b) if a else b
    return xor_gate(b, a, own) if isinstance(b, int) else Blend(own, inputs((a, b)))


def added(
    left: TracedValue, right: TracedValue, instruction: Instruction, *, subtract: bool = False
) -> TracedValue:
    """Return a sum, carry by carry, so that bits which no carry reaches stay what they were."""
    pointer, distance = as_pointer(left), as_number(right)
    if pointer and distance is not None:
        offset = pointer.offset + (-distance if subtract else distance)
        half = 1 << POINTER_BITS - 1
        return copy_of(Pointer(pointer.base, (offset + half) % (2 * half) - half), POINTER_BITS)
    result = Untraced(instruction)
    by_constant = distance is not None or as_number(left) is not None
    total: list[Bit] = []
    carry: Bit = int(subtract)
    for position, (a, b) in enumerate(
        zip(left, inverted(right) if subtract else right, strict=True)
    ):
        unknown = [bit for bit in (a, b, carry) if not isinstance(bit, int)]
        ones = (a, b, carry).count(1)
        if not unknown:
            digit: Bit
            carry, digit = divmod(ones, 2)
        elif len(unknown) == 1 and ones != 1 and unknown[0] is not carry:
            carry, digit = ones // 2, unknown[0]
        else:
            # Adding a constant leaves each bit in its place; a sum of two values is a new value.
            own = lead(unknown[0]) if by_constant else Copy(result, position)
            digit = Blend(own, inputs(unknown))
            settled = len(unknown) == 1 and ones != 1
            carry = ones // 2 if settled else digit._replace(lead=_above(own))
        total.append(digit)
    return tuple(total)


def _not(bit: Bit) -> Bit:
    return 1 - bit if isinstance(bit, int) else Blend(lead(bit), inputs((bit,)))


def _above(bit: Copy) -> Copy:
    return Copy(bit.origin, bit.position + 1)
