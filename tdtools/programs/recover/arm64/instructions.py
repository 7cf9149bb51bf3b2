"""arm64 instructions, as Capstone decodes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from capstone import CS_ARCH_ARM64, CS_MODE_ARM, Cs, arm64

INSTRUCTION_BYTES = 4
ZERO_REGISTER, STACK_POINTER = "xzr", "sp"

_WIDTHS = {"x": 64, "w": 32, "b": 8, "h": 16, "s": 32, "d": 64, "q": 128}
_SYNONYMS = {"fp": "x29", "lr": "x30"}


def _names(prefix: str) -> dict[int, str]:
    """Return Capstone's constants that have a prefix, such as {ARM64_SFT_LSL: "lsl"}."""
    return {
        number: name.removeprefix(prefix).lower()
        for name, number in vars(arm64).items()
        if name.startswith(prefix) and number
    }


_SHIFTS, _EXTENSIONS, _CONDITIONS = map(_names, ("ARM64_SFT_", "ARM64_EXT_", "ARM64_CC_"))


class CpuRegister(NamedTuple):
    """The low `width` bits of x0-x30, v0-v31, sp or xzr; as an input, extended and then shifted."""

    name: str
    width: int
    extension: str | None = None
    shift: str | None = None
    amount: int = 0


class Immediate(NamedTuple):
    number: int
    amount: int = 0

    @property
    def value(self) -> int:
        return self.number << self.amount


class Address(NamedTuple):
    base: CpuRegister
    offset: CpuRegister | Immediate


@dataclass(frozen=True)
class Instruction:
    """A decoded instruction. `operands` is None if one is not modelled, such as a vector's lane."""

    address: int
    mnemonic: str
    text: str
    operands: tuple[Any, ...] | None = None
    condition: str | None = None
    writes_back: bool = False

    @property
    def next(self) -> int:
        return self.address + INSTRUCTION_BYTES

    @property
    def target(self) -> int:
        """Where a direct branch or call goes."""
        assert self.operands
        return int(self.operands[-1].value)


class CannotFollowError(Exception):
    """An accessor cannot be followed, for this reason and at this instruction."""

    def __init__(self, reason: str, instruction: Instruction) -> None:
        super().__init__(reason)
        self.reason = reason
        self.instruction = instruction


class Code:
    """A library's read-only sections by their addresses, decoded on demand."""

    def __init__(self, sections: Mapping[int, bytes]) -> None:
        self._sections = sections
        self._capstone = Cs(CS_ARCH_ARM64, CS_MODE_ARM)
        self._capstone.detail = True
        self.at = cache(self._decode)

    def number_at(self, address: int, size: int) -> int | None:
        """Return the number of `size` bytes at an address, or None if no section holds it."""
        for start, content in self._sections.items():
            if 0 <= (offset := address - start) <= len(content) - size:
                return int.from_bytes(content[offset : offset + size], "little")
        return None

    def _decode(self, address: int) -> Instruction:
        word = self.number_at(address, INSTRUCTION_BYTES)
        if word is None:
            return Instruction(address, "", "(outside the library's code)")
        for found in self._capstone.disasm(word.to_bytes(INSTRUCTION_BYTES, "little"), address):
            return _instruction(found)
        return Instruction(address, "", f".long {word:#010x}")


def _instruction(found: Any) -> Instruction:
    operands: Sequence[object] = [_operand(found, operand) for operand in found.operands]
    return Instruction(
        found.address,
        found.mnemonic,
        f"{found.mnemonic} {found.op_str}".strip(),
        None if None in operands else tuple(operands),
        _CONDITIONS.get(found.cc),
        found.writeback,
    )


def _operand(found: Any, operand: Any) -> CpuRegister | Immediate | Address | None:
    def register(number: int) -> CpuRegister | None:
        return _register(found.reg_name(number))

    def modified(plain: CpuRegister | None) -> CpuRegister | None:
        return plain and plain._replace(
            extension=_EXTENSIONS.get(operand.ext),
            shift=_SHIFTS.get(operand.shift.type),
            amount=operand.shift.value,
        )

    if operand.type == arm64.ARM64_OP_REG:
        return modified(register(operand.reg))
    if operand.type == arm64.ARM64_OP_IMM:
        return Immediate(operand.imm, operand.shift.value)
    if operand.type == arm64.ARM64_OP_MEM:
        base, index = register(operand.mem.base), operand.mem.index
        offset = modified(register(index)) if index else Immediate(operand.mem.disp)
        return Address(base, offset) if base and offset else None
    return None


def _register(name: str) -> CpuRegister | None:
    if name == STACK_POINTER:
        return CpuRegister(name, 64)
    name = _SYNONYMS.get(name, name)
    kind, number = name[0], name[1:]
    if kind not in _WIDTHS or not (number.isdigit() or number == "zr"):
        return None
    return CpuRegister(("x" if kind in "xw" else "v") + number, _WIDTHS[kind])
