"""Compares what files say besides their tasks."""

from collections.abc import Sequence
from typing import NamedTuple

from tdtools.program import Program


class ContainerChange(NamedTuple):
    """One value a program, or None where it has no such thing."""

    name: str
    values: tuple[str | int | None, ...]


def container_changes(programs: Sequence[Program]) -> tuple[ContainerChange, ...]:
    facts = [_facts(program) for program in programs]
    names = dict.fromkeys(name for each in facts for name in each)
    changes = (ContainerChange(name, tuple(each.get(name) for each in facts)) for name in names)
    return tuple(change for change in changes if len(set(change.values)) > 1)


def _facts(program: Program) -> dict[str, str | int | None]:
    facts: dict[str, str | int | None] = {
        "target": program.target,
        "compiler": program.compiler,
        "procedures": ", ".join(procedure.name for procedure in program.procedures),
        "weight bytes": program.weight_bytes,
    }
    flags: dict[str, list[str]] = {}
    for flag in program.flags:
        name, _, argument = flag.partition("=" if flag.startswith("--") else " ")
        flags.setdefault(f"flag {name}", []).append(argument or "given")
    facts |= {name: ", ".join(arguments) for name, arguments in flags.items()}
    for tensor in program.tensors:
        owner = f" of {tensor.procedure}" if len(program.procedures) > 1 else ""
        name = f"{tensor.direction} {tensor.name}{owner}"
        facts[name] = f"{tensor.element_type} {'x'.join(map(str, tensor.shape))}"
        facts[f"{name}, strides"] = ",".join(map(str, tensor.strides))
    return facts
