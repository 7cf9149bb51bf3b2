"""Finds the one field that an accessor sets or gets, from what its paths leave behind."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tdtools.programs.recover.accessors import Accessor
from tdtools.programs.recover.arm64 import bits
from tdtools.programs.recover.arm64.bits import (
    Bit,
    Copy,
    Merge,
    ObjectMemory,
    TracedValue,
    Untraced,
)
from tdtools.programs.recover.arm64.instructions import (
    CannotFollowError,
    Code,
    CpuRegister,
    Instruction,
)
from tdtools.programs.recover.arm64.machine import Machine
from tdtools.programs.recover.arm64.paths import Ending, endings
from tdtools.programs.registers.fields import WORD_BITS, WORD_BYTES, bit_mask

_GETTER_LEAD = 8  # how many bytes into the object a getter's pointer lies
_RESULT_REGISTERS = ("x0", "x1", "v0", "v1", "v2", "v3")


class ObjectField(NamedTuple):
    """Some bits of the word at `offset` in a ZinAneTd object."""

    offset: int
    lsb: int
    width: int

    @property
    def mask(self) -> int:
        return bit_mask(self.lsb, self.width)


class _Access(NamedTuple):
    """What one path does with a field."""

    field: ObjectField
    value: TracedValue
    branch_inputs: frozenset[Copy]
    instruction: Instruction


def field_of(accessor: Accessor, code: Code) -> ObjectField:
    """Return the field that an accessor sets or gets.

    Raises CannotFollowError unless all paths that touch the object agree on one field.
    """
    paths = list(endings(accessor.extent, Machine.on_entry(code, accessor.object_registers)))
    if not paths:
        raise CannotFollowError("never returns", code.at(accessor.extent.start))
    examine = _writes if accessor.sets else _reads
    accesses = [access for path in paths for access in examine(path)]
    if not accesses and not accessor.sets:
        accesses = _flag_reads(paths)
    if not accesses:
        unread = "returns no bits of the object; it may only test or translate them"
        reason = "changes no bits of the object" if accessor.sets else unread
        raise CannotFollowError(reason, paths[0].instruction)
    for access in accesses:
        if access.field != accesses[0].field:
            raise CannotFollowError("touches more than one field", access.instruction)
    if accessor.sets:
        _check_constants(accesses)
    return accesses[0].field


def _writes(path: Ending) -> list[_Access]:
    """Return the field that a path writes, which is the bits whose old value is gone."""
    machine = path.machine
    replaced: dict[int, Bit] = {}
    # Having checked a range, or for a bool, a compiler does not mask what it ORs into the word.
    overhang: dict[int, Bit] = {}
    for byte, store in sorted(machine.stores.items()):
        for position, bit in enumerate(machine.memory[byte], 8 * byte.offset):
            old = Copy(ObjectMemory(byte.base), position)
            if isinstance(bit, Merge) and bit.kept == old:
                overhang[position] = bit.added
            elif not bits.object_inputs([bit]):
                replaced[position] = bit
            elif bit != old:
                raise CannotFollowError("stores bits computed from the object", store)
    if not replaced and not overhang:
        return []
    store = list(machine.stores.values())[-1]
    if not replaced:
        raise CannotFollowError("sets bits without clearing them first", store)
    field, value = _field(replaced, store), tuple(replaced.values())
    if bits.as_number(value) is None:
        given = _without_extension(value)
        if (
            0 in given
            or 1 in given
            or not _in_order(dict(enumerate(given, min(replaced))) | overhang)
        ):
            raise CannotFollowError("stores more than one value", store)
    elif overhang:
        raise CannotFollowError("sets bits without clearing them first", store)
    return [_Access(field, value, machine.branch_inputs, store)]


def _without_extension(value: TracedValue) -> TracedValue:
    """Return a value without the filling that a type narrower than its field leaves above it.

    Zeros above a masked value stay, as they may be a neighbouring field that is cleared.
    """
    given, top_positions = _without_sign(value), (7, 15)
    if given[-1] == 0:
        given, top_positions = given[:-1], (31, 63)
    top = given[-1]
    return given if not isinstance(top, int) and bits.lead(top).position in top_positions else value


def _check_constants(accesses: Sequence[_Access]) -> None:
    """Refuse a setter that stores only constants, unless one input chooses among several.

    Otherwise the constants could cover several neighbouring fields.
    """
    first, values = accesses[0], {bits.as_number(access.value) for access in accesses}
    selectors = {bit.origin for access in accesses for bit in access.branch_inputs}
    if first.field.width > 1 and None not in values and (len(values) < 2 or len(selectors) > 1):
        raise CannotFollowError("stores constants that may span fields", first.instruction)


def _reads(path: Ending) -> list[_Access]:
    """Return the fields that a path reads, which are the bits that its result is made of."""
    machine, last = path
    accesses = []
    for name in _RESULT_REGISTERS:  # a mangled name does not tell the result's type
        value = machine.registers.get(name, ())
        if not (used := bits.object_inputs(value)):
            continue
        unsigned = _without_sign(value)
        leads = [bits.lead(bit) for bit in unsigned if not isinstance(bit, int)]
        for origin, _ in leads:
            if isinstance(origin, Untraced):
                raise CannotFollowError("computes its result", origin.instruction)
        pure = used == bits.inputs(value) and leads[0].position == min(b.position for b in used)
        if not pure or not _in_order(dict(enumerate(unsigned))):
            raise CannotFollowError("returns more than one value", last)
        if bits.object_inputs(machine.branch_inputs) - used:
            raise CannotFollowError("its result also depends on other bits", last)
        accesses.append(_Access(_getter_field(used, last), value, machine.branch_inputs, last))
    return accesses


def _flag_reads(paths: Sequence[Ending]) -> list[_Access]:
    """Return the one bit by which a getter chooses among constants, if it does."""
    results = {bits.as_number(path.machine.read(CpuRegister("x0", WORD_BITS))) for path in paths}
    branch_inputs = frozenset().union(*(path.machine.branch_inputs for path in paths))
    if (
        None in results
        or len(results) < 2
        or len(branch_inputs) > 1
        or not bits.object_inputs(branch_inputs)
    ):
        return []
    last = paths[0].instruction
    return [_Access(_getter_field(branch_inputs, last), (), branch_inputs, last)]


def _without_sign(value: TracedValue) -> TracedValue:
    """Return a value without the copies of its top bit that extending it has added."""
    while len(value) > 1 and value[-1] == value[-2]:
        value = value[:-1]
    return value


def _in_order(value: Mapping[int, Bit]) -> bool:
    """Return whether the bits that are not constant come from one value, and moved all alike."""
    leads = {at: bits.lead(bit) for at, bit in value.items() if not isinstance(bit, int)}
    return len({(bit.origin, at - bit.position) for at, bit in leads.items()}) <= 1


def _getter_field(used: Collection[Copy], instruction: Instruction) -> ObjectField:
    return _field([bit.position + 8 * _GETTER_LEAD for bit in used], instruction)


def _field(positions: Collection[int], instruction: Instruction) -> ObjectField:
    word, lsb = divmod(min(positions), WORD_BITS)
    if max(positions) - min(positions) >= len(positions):
        raise CannotFollowError("touches more than one field", instruction)
    if lsb + len(positions) > WORD_BITS:
        raise CannotFollowError("touches more than one word", instruction)
    if word < 0:
        raise CannotFollowError("touches memory before the object", instruction)
    return ObjectField(word * WORD_BYTES, lsb, len(positions))
