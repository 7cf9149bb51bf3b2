"""What each instruction that is not a branch does to the bits."""

import re
from collections.abc import Callable
from itertools import chain
from typing import Any

from tdtools.programs.recover.arm64 import bits
from tdtools.programs.recover.arm64.bits import POINTER_BITS, TracedValue
from tdtools.programs.recover.arm64.instructions import (
    Address,
    CannotFollowError,
    CpuRegister,
    Immediate,
    Instruction,
)
from tdtools.programs.recover.arm64.machine import EXTENSION_BITS, Machine

Operand = CpuRegister | Immediate
Handler = Callable[..., list[Machine] | None]

_HANDLERS: dict[re.Pattern[str], Handler] = {}


def emulate(machine: Machine, instruction: Instruction) -> list[Machine]:
    """Return the machine after `instruction`, or one per choice after a conditional select."""
    if instruction.operands is not None:
        for pattern, operation in _HANDLERS.items():
            if pattern.fullmatch(instruction.mnemonic):
                return operation(machine, instruction, *instruction.operands) or [machine]
    raise CannotFollowError("this instruction is not modelled", instruction)


def _models(mnemonics: str) -> Callable[[Handler], Handler]:
    return lambda operation: _HANDLERS.setdefault(re.compile(mnemonics), operation)


@_models("nop|(pac|aut)i[ab](sp|z)|xpaclri")
def _nothing(machine: Machine, step: Instruction) -> None:
    """Do nothing, since pointer authentication changes only the return address."""


@_models("(pac|aut)[id]z?[ab]|xpac[id]")
def _authenticate(machine: Machine, step: Instruction, to: CpuRegister, *salt: CpuRegister) -> None:
    """Sign or check a pointer. The salt, usually sp, says nothing of where it leads."""
    _compute(machine, step, to, to)


@_models("f?mov|movz|movn|mvn|adrp?")
def _move(machine: Machine, step: Instruction, to: CpuRegister, source: Operand) -> None:
    value = machine.read(source, to.width)
    machine.write(to, bits.inverted(value) if step.mnemonic in ("movn", "mvn") else value)


@_models("movk")
def _move_and_keep(machine: Machine, step: Instruction, to: CpuRegister, piece: Immediate) -> None:
    machine.write(
        to, bits.inserted(machine.read(to), piece.amount, bits.constant(piece.number, 16))
    )


@_models("[su]xt[bhw]")
def _extend(machine: Machine, step: Instruction, to: CpuRegister, source: CpuRegister) -> None:
    machine.write(to, machine.read(source._replace(extension=step.mnemonic), to.width))


@_models("ands?|bics?|or[rn]|eo[rn]")
def _logic(
    machine: Machine, step: Instruction, to: CpuRegister, a: CpuRegister, b: Operand
) -> None:
    gate = {"o": bits.or_gate, "e": bits.xor_gate}.get(step.mnemonic[0], bits.and_gate)
    right = machine.read(b, to.width)
    if step.mnemonic in ("bic", "bics", "orn", "eon"):
        right = bits.inverted(right)
    _finish(machine, step, to, bits.bitwise(gate, machine.read(a), right, step))


@_models("adds?|subs?")
def _add(machine: Machine, step: Instruction, to: CpuRegister, a: Operand, b: Operand) -> None:
    left, right = machine.read(a, to.width), machine.read(b, to.width)
    _finish(machine, step, to, bits.added(left, right, step, subtract=step.mnemonic[0] != "a"))


@_models("negs?")
def _negate(machine: Machine, step: Instruction, to: CpuRegister, source: CpuRegister) -> None:
    _add(machine, step, to, Immediate(0), source)


def _finish(machine: Machine, step: Instruction, to: CpuRegister, value: TracedValue) -> None:
    machine.write(to, value)
    if step.mnemonic.endswith("s"):
        machine.compare(value)


@_models("lsl|lsr|asr|ror")
def _shift(
    machine: Machine, step: Instruction, to: CpuRegister, source: CpuRegister, by: Operand
) -> None:
    amount = bits.as_number(machine.read(by))
    if amount is None:
        _compute(machine, step, to, source, by)
    else:
        machine.write(to, bits.shifted(machine.read(source), step.mnemonic, amount % to.width))


@_models("extr")
def _extract(
    machine: Machine,
    step: Instruction,
    to: CpuRegister,
    high: CpuRegister,
    low: CpuRegister,
    lsb: Immediate,
) -> None:
    machine.write(to, (machine.read(low) + machine.read(high))[lsb.value :])


@_models("bfi|bfxil|[su]bfx|[su]bfiz")
def _move_field(
    machine: Machine,
    step: Instruction,
    to: CpuRegister,
    source: Operand,
    lsb: Immediate,
    width: Immediate,
) -> None:
    from_lsb, to_lsb = (lsb.value, 0) if "x" in step.mnemonic else (0, lsb.value)
    piece = machine.read(source)[from_lsb : from_lsb + width.value]
    if step.mnemonic.startswith("b"):
        machine.write(to, bits.inserted(machine.read(to), to_lsb, piece))
    else:
        filled = bits.extended(piece, to.width, signed=step.mnemonic.startswith("s"))
        machine.write(to, bits.shifted(filled, "lsl", to_lsb))


@_models("bfc")
def _clear_field(machine: Machine, step: Instruction, to: CpuRegister, *at: Immediate) -> None:
    _move_field(machine, step, to, Immediate(0), *at)


@_models(
    "mul|madd|msub|mneg|[su](mul[lh]|maddl|msubl|div|cvtf)|cl[sz]|rbit|rev(16|32)?"
    "|f(add|sub|mul|div|neg|abs|cvt([ampnz][su])?|rint[aimnpxz]|(min|max)(nm)?)"
)
def _compute(machine: Machine, step: Instruction, to: CpuRegister, *sources: Operand) -> None:
    machine.write(to, bits.computed(step, to.width, chain(*map(machine.read, sources))))


@_models("cmp")
def _compare(machine: Machine, step: Instruction, a: CpuRegister, b: Operand) -> None:
    left, right = machine.read(a), machine.read(b)
    limit = bits.as_number(right)
    machine.compare(left + right, None if limit is None else (left, limit))


@_models("fcmp|cmn|f?ccmp|ccmn")
def _compare_otherwise(machine: Machine, step: Instruction, *operands: Operand) -> None:
    earlier = machine.compared if "cc" in step.mnemonic else ()
    machine.compare(chain(earlier, *map(machine.read, operands)))


@_models("tst")
def _test(machine: Machine, step: Instruction, a: CpuRegister, b: Operand) -> None:
    machine.compare(bits.bitwise(bits.and_gate, machine.read(a), machine.read(b, a.width), step))


@_models("f?csel|cs?(inc|inv|neg)|csetm?")
def _select(
    machine: Machine, step: Instruction, to: CpuRegister, *sources: Operand
) -> list[Machine]:
    sources = sources or (Immediate(0),)  # cset and csetm start from zero
    kept, changed = machine.read(sources[0], to.width), machine.read(sources[-1], to.width)
    if step.mnemonic.endswith(("inv", "neg", "setm")):
        changed = bits.inverted(changed)
    if step.mnemonic.endswith(("inc", "neg", "set")):
        changed = bits.added(changed, bits.constant(1, to.width), step)
    if len(sources) < 2:  # the short forms, such as cset, state the opposite condition
        kept, changed = changed, kept
    outcomes = machine.outcomes(step.condition or "al")
    for holds, outcome in outcomes:
        outcome.write(to, kept if holds else changed)
    return [outcome for _, outcome in outcomes]


@_models("ldr([bh]|sw)")
def _look_up(machine: Machine, step: Instruction, *operands: Any) -> list[Machine]:
    """Load a value or, from a switch's table of jumps, take one path per entry."""
    address = operands[1]
    cases = [machine]
    indexed = isinstance(address, Address) and isinstance(address.offset, CpuRegister)
    if indexed and bits.as_number(machine.read(address.base)) is not None:
        cases = machine.cases(address.offset)
    for case in cases:
        _transfer(case, step, *operands)
    return cases


@_models("ldu?r(s?[bh]|sw)?|ldp(sw)?|stu?r[bh]?|stp")
def _transfer(machine: Machine, step: Instruction, *operands: Any) -> None:
    count = 2 if step.mnemonic[2] == "p" else 1
    registers, (address, *increment) = operands[:count], operands[count:]
    if not isinstance(address, Address):  # a constant that lies near the code
        _compute(machine, step, *registers)
        return

    def plus(value: TracedValue, offset: Operand) -> TracedValue:
        return bits.added(value, machine.read(offset, POINTER_BITS), step)

    start = plus(machine.read(address.base), address.offset)
    width = EXTENSION_BITS.get(step.mnemonic[-1], registers[0].width)
    for number, register in enumerate(registers):
        at = plus(start, Immediate(number * width // 8))
        if step.mnemonic.startswith("st"):
            machine.store(at, machine.read(register, width), step)
        else:
            value = machine.load(at, width // 8, step)
            machine.write(
                register, bits.extended(value, register.width, signed="s" in step.mnemonic)
            )
    if step.writes_back:
        machine.write(address.base, plus(start, *increment) if increment else start)
