"""Runs an accessor along every path on which it returns."""

import re
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

from tdtools.programs.recover.arm64 import bits
from tdtools.programs.recover.arm64.instructions import CannotFollowError, Code, Instruction
from tdtools.programs.recover.arm64.machine import Machine
from tdtools.programs.recover.arm64.operations import emulate

_MAX_STEPS = 5000  # over all of an accessor's paths
_LONGEST_HELPER = 32


class ControlFlow(Enum):
    """Where control goes, with the mnemonics that send it there."""

    RETURN = "ret(a[ab])?"
    TRAP = "brk|udf"
    JUMP = "b"
    BRANCH = r"b\...|[ct]bn?z"
    CALL = "bl"
    INDIRECT_CALL = "blr(a[ab]z?)?"
    INDIRECT_JUMP = "br(a[ab]z?)?"
    LANDING = "bti"
    ONWARD = ".*"


_CALLS = ControlFlow.CALL, ControlFlow.INDIRECT_CALL


class Ending(NamedTuple):
    """The machine as the accessor returns, and the last instruction on the way."""

    machine: Machine
    instruction: Instruction


class _Path(NamedTuple):
    machine: Machine
    address: int
    callers: tuple[int, ...] = ()  # where to go on when a helper returns
    visited: frozenset[tuple[int, ...]] = frozenset()


def endings(extent: range, machine: Machine) -> Iterator[Ending]:
    """Yield the end of each path through the code at `extent`.

    Raises CannotFollowError unless each path is followed to its end, or can only abort.
    """
    pending = [_Path(machine, extent.start)]
    for _ in range(_MAX_STEPS):
        if not pending:
            return
        machine, address, callers, visited = pending.pop()
        step, here = machine.code.at(address), (*callers, address)
        if here in visited:
            raise CannotFollowError("loops", step)
        for after, onward, open_calls in _advance(extent, machine, step, callers):
            if onward is None:
                yield Ending(after, step)
            else:
                pending.append(_Path(after, onward, open_calls, visited | {here}))
    raise CannotFollowError("has too many paths", step)


def _advance(
    extent: range, machine: Machine, step: Instruction, callers: tuple[int, ...]
) -> Iterator[tuple[Machine, int | None, tuple[int, ...]]]:
    """Yield each machine after `step`, its next address (None at the end) and its open calls."""
    code, flow = machine.code, _flow(step.mnemonic)
    returned = machine, callers[-1] if callers else None, callers[:-1]
    if flow is ControlFlow.RETURN:
        yield returned
    elif flow is ControlFlow.TRAP:
        return
    elif flow is ControlFlow.INDIRECT_JUMP:
        case = bits.as_number(machine.read(step.operands[0])) if step.operands else None
        if case is None or case not in extent:
            raise CannotFollowError("jumps to a computed address", step)
        if _may_return(code, extent, case):
            yield machine, case, callers
    elif flow is ControlFlow.BRANCH:
        for taken, after in _decide(machine, step):
            onward = step.target if taken else step.next
            if onward not in extent:
                raise CannotFollowError("branches out of the function", step)
            if _may_return(code, extent, onward):
                yield after, onward, callers
    elif flow is ControlFlow.JUMP:
        if step.target in extent or _is_helper(code, step.target):
            yield machine, step.target, callers
        else:
            machine.call(step)
            yield returned
    elif step.next == extent.stop and step.address in extent:
        if flow not in _CALLS:  # a call that is last never returns
            emulate(machine, step)
            raise CannotFollowError("runs past the function's end", step)
    elif flow is ControlFlow.CALL and _is_helper(code, step.target):
        yield machine, step.target, (*callers, step.next)
    elif flow in _CALLS:
        machine.call(step)
        yield machine, step.next, callers
    else:
        for after in [machine] if flow is ControlFlow.LANDING else emulate(machine, step):
            yield after, step.next, callers


@cache
def _flow(mnemonic: str) -> ControlFlow:
    return next(flow for flow in ControlFlow if re.fullmatch(flow.value, mnemonic))


def _decide(machine: Machine, branch: Instruction) -> list[tuple[bool, Machine]]:
    if branch.condition:
        return machine.outcomes(branch.condition)
    register, *position, _ = branch.operands or ()
    tested = machine.read(register)
    if position:
        tested = (tested[position[0].value],)
    number = bits.as_number(tested)
    if number is None:
        return machine.fork(bits.inputs(tested))
    return [(bool(number) == branch.mnemonic.endswith("nz"), machine)]


def _may_return(code: Code, extent: range, start: int) -> bool:
    """Return False if every way on ends in a trap or a final call, as after a failed check."""
    pending, seen = [start], set()
    while pending:
        address = pending.pop()
        if address in seen:
            continue
        seen.add(address)
        step = code.at(address)
        flow = _flow(step.mnemonic)
        is_unknown = address not in extent or not step.mnemonic or len(seen) > _MAX_STEPS
        if is_unknown or flow in (ControlFlow.RETURN, ControlFlow.INDIRECT_JUMP):
            return True
        if flow in (ControlFlow.JUMP, ControlFlow.BRANCH):
            pending.append(step.target)
        final_call = flow in _CALLS and step.next not in extent
        if flow not in (ControlFlow.JUMP, ControlFlow.TRAP) and not final_call:
            pending.append(step.next)
    return False


def _is_helper(code: Code, address: int) -> bool:
    """Return whether a function is short and straight, as those that a compiler outlines are.

    Such a function must be followed, as it need not keep to the calling convention.
    """
    for _ in range(_LONGEST_HELPER):
        step = code.at(address)
        flow = _flow(step.mnemonic)
        if flow not in (ControlFlow.ONWARD, ControlFlow.LANDING):
            return flow in (ControlFlow.RETURN, ControlFlow.JUMP)
        address = step.next
    return False
