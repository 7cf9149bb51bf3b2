"""Registers and memory at one point of one path through an accessor."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

from tdtools.programs.recover.arm64 import bits
from tdtools.programs.recover.arm64.bits import (
    POINTER_BITS,
    Bit,
    Copy,
    ObjectMemory,
    Pointer,
    TracedValue,
    Untraced,
)
from tdtools.programs.recover.arm64.instructions import (
    STACK_POINTER,
    ZERO_REGISTER,
    CannotFollowError,
    Code,
    CpuRegister,
    Immediate,
    Instruction,
)

EXTENSION_BITS = {"b": 8, "h": 16, "w": 32, "x": 64}

_WIDEST = 128
_LARGEST_SWITCH = 64
_ARGUMENTS = [f"{bank}{number}" for bank in "xv" for number in range(8)]
_CALLER_SAVED = [f"x{n}" for n in (*range(18), 30)] + [f"v{n}" for n in (*range(8), *range(16, 32))]
_PAIRS = {"eq": "ne", "hs": "lo", "mi": "pl", "vs": "vc", "hi": "ls", "ge": "lt", "gt": "le"}
_OPPOSITE = _PAIRS | {second: first for first, second in _PAIRS.items()}


@dataclass
class Machine:
    """The traced registers, memory and flags of one path."""

    code: Code
    registers: dict[str, TracedValue]
    memory: dict[Pointer, TracedValue] = field(default_factory=dict)  # the bytes stored so far
    stores: dict[Pointer, Instruction] = field(default_factory=dict)  # by byte of the object
    compared: frozenset[Copy] = frozenset()  # what the flags depend on
    limit: tuple[TracedValue, int] | None = None  # the operands of a comparison with a constant
    conditions: dict[str, bool] = field(default_factory=dict)  # the flags, as this path has them
    branch_inputs: frozenset[Copy] = frozenset()  # the bits that chose this path

    @classmethod
    def on_entry(cls, code: Code, object_registers: Iterable[str]) -> Machine:
        """Return the machine as an accessor starts, with the object in `object_registers`."""
        names = (*object_registers, STACK_POINTER)
        return cls(code, {name: bits.copy_of(Pointer(name), POINTER_BITS) for name in names})

    def read(self, operand: CpuRegister | Immediate, width: int | None = None) -> TracedValue:
        """Return the operand's value at `width`, or by default at its own."""
        if isinstance(operand, Immediate):
            return bits.constant(operand.value, width or POINTER_BITS)
        if operand.name == ZERO_REGISTER:
            return bits.constant(0, width or operand.width)
        value = self.registers.get(operand.name) or bits.copy_of(operand.name, operand.width)
        value = bits.extended(value, operand.width)
        if operand.extension:
            value = value[: EXTENSION_BITS[operand.extension[-1]]]
        signed = (operand.extension or "").startswith("s")
        value = bits.extended(value, width or operand.width, signed=signed)
        return bits.shifted(value, operand.shift, operand.amount) if operand.shift else value

    def write(self, register: CpuRegister, value: TracedValue) -> None:
        self.registers[register.name] = bits.extended(value, register.width)

    def load(self, address: TracedValue, size: int, instruction: Instruction) -> TracedValue:
        """Return `size` bytes of the object, the stack or the library's constants."""
        fixed = bits.as_number(address)
        if fixed is not None and (number := self.code.number_at(fixed, size)) is not None:
            return bits.constant(number, 8 * size)
        start = bits.as_pointer(address)
        if start is None and bits.pointers_in(address):
            raise CannotFollowError("loads from a computed address", instruction)
        foreign = bits.copy_of(Untraced(instruction), 8 * size)  # of a table or an argument, say
        if start is None:
            return foreign
        before = bits.copy_of(ObjectMemory(start.base), 8 * size, 8 * start.offset)
        value = before if start.into_object else foreign
        for number, byte in enumerate(_bytes_from(start, size)):
            value = bits.inserted(value, 8 * number, self.memory.get(byte, ()))
        return value

    def store(self, address: TracedValue, value: TracedValue, instruction: Instruction) -> None:
        """Write to the object or the stack. Raises CannotFollowError for any other address."""
        start = bits.as_pointer(address)
        if start is None:
            where = "a computed address" if bits.pointers_in(address) else "another pointer"
            raise CannotFollowError(f"stores through {where}", instruction)
        for number, byte in enumerate(_bytes_from(start, len(value) // 8)):
            self.memory[byte] = value[8 * number : 8 * number + 8]
            if byte.into_object:
                self.stores[byte] = instruction

    def call(self, instruction: Instruction) -> None:
        """Pass over a function that is not followed, which is safe if it cannot see the object."""
        stack = [value for byte, value in self.memory.items() if not byte.into_object]
        given = list(chain(*stack, *(self.registers.get(name, ()) for name in _ARGUMENTS)))
        pointers = bits.pointers_in(chain(given, self.registers.get("x8", ())))  # x8: for a result
        if any(pointer.into_object for pointer in pointers):
            raise CannotFollowError("calls a function that could use the object", instruction)
        if pointers:  # it may rewrite any local variable
            for byte in self.memory.keys() - self.stores.keys():
                self.memory[byte] = bits.computed(instruction, 8, given)
        for name in _CALLER_SAVED:
            self.registers[name] = bits.computed(instruction, _WIDEST, given)
        self.compare(given)

    def compare(
        self, operands: Iterable[Bit], limit: tuple[TracedValue, int] | None = None
    ) -> None:
        """Record what the flags depend on. They get no value, since every outcome is followed."""
        self.compared, self.limit, self.conditions = bits.inputs(operands), limit, {}

    def outcomes(self, condition: str) -> list[tuple[bool, Machine]]:
        """Return each possible answer to `condition`, with the machine that goes on from it."""
        if condition not in _OPPOSITE or condition in self.conditions:
            return [(self.conditions.get(condition, True), self)]
        outcomes = self.fork(self.compared)
        for holds, machine in outcomes:
            machine.conditions |= {condition: holds, _OPPOSITE[condition]: not holds}
        return outcomes

    def cases(self, index: CpuRegister) -> list[Machine]:
        """Return one machine per value of `index`, if a check has just shown that it is small."""
        if self.limit is None or not (self.conditions.get("ls") or self.conditions.get("lo")):
            return [self]
        checked, limit = self.limit
        count = limit if self.conditions.get("lo") else limit + 1
        value = self.read(CpuRegister(index.name, index.width))
        if value != bits.extended(checked, index.width) or not 0 < count <= _LARGEST_SWITCH:
            return [self]
        cases = [self._copy(self.compared) for _ in range(count)]
        for number, case in enumerate(cases):
            case.write(index, bits.constant(number, index.width))
        return cases

    def fork(self, branch_inputs: frozenset[Copy]) -> list[tuple[bool, Machine]]:
        """Return one copy of the machine for each side of a branch that `branch_inputs` choose."""
        return [(True, self._copy(branch_inputs)), (False, self._copy(branch_inputs))]

    def _copy(self, branch_inputs: frozenset[Copy]) -> Machine:
        return replace(
            self,
            registers=dict(self.registers),
            memory=dict(self.memory),
            stores=dict(self.stores),
            conditions=dict(self.conditions),
            branch_inputs=self.branch_inputs | branch_inputs,
        )


def _bytes_from(start: Pointer, size: int) -> list[Pointer]:
    return [Pointer(start.base, start.offset + number) for number in range(size)]
