"""`tdtools info`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tdtools import wording
from tdtools.program import Program
from tdtools.program.tasks import Task
from tdtools.render.jsonout import errors_json
from tdtools.render.terminal import Line, Span, headings, table

if TYPE_CHECKING:
    from tdtools.containers.hwx.symbols import Relocation, Symbol


def info_text(program: Program) -> Iterator[Line]:
    chips = ", ".join(program.schema.chips) or "chip unknown"
    weights, cycles = program.weight_bytes, _cycles(program.tasks)
    bare = "not known: a bare stream has no container"
    yield from table(
        [
            ["file", program.path],
            ["target", f"{program.target} ({chips})"],
            ["compiler", program.compiler or ("not stated" if program.sections else bare)],
            ["tasks", f"{len(program.tasks):,}"],
            ["weights", bare if weights is None else _bytes(weights)],
            ["cycles", f"{cycles:,}, by the compiler's estimate" if cycles else "no estimate"],
        ]
    )
    yield ""
    rows: list[Sequence[Span]] = [headings("procedure", "tasks", "cycles")]
    rows += [[p.name, f"{len(p.tasks):,}", f"{_cycles(p.tasks):,}"] for p in program.procedures]
    yield from table(rows, right=(1, 2))
    if program.tensors:
        yield ""
        rows = [headings("tensor", "direction", "type", "NxCxHxW", "procedure")]
        rows += [
            [t.name, t.direction, t.element_type, "x".join(map(str, t.shape)), t.procedure]
            for t in program.tensors
        ]
        yield from table(rows)


def symbols_text(symbols: Sequence[Symbol], relocations: Sequence[Relocation]) -> Iterator[Line]:
    yield ""
    rows: list[Sequence[Span]] = [headings("value", "section", "symbol")]
    rows += [[f"{s.value:#010x}", s.section or "-", s.name] for s in symbols]
    yield from table(rows) if symbols else ["No symbols."]
    yield ""
    rows = [headings("relocation at", "type", "symbol")]
    rows += [[f"{r.section}+{r.offset:#05x}", str(r.type), r.symbol or "-"] for r in relocations]
    yield from table(rows) if relocations else ["No relocations."]


def info_json(program: Program) -> dict[str, Any]:
    return {
        "path": program.path,
        "target": program.target,
        "chips": program.schema.chips,
        "compiler": program.compiler,
        "flags": program.flags,
        "task_count": len(program.tasks),
        "weight_bytes": program.weight_bytes,
        "exe_cycles": _cycles(program.tasks),
        "procedures": (
            {"name": p.name, "task_count": len(p.tasks), "exe_cycles": _cycles(p.tasks)}
            for p in program.procedures
        ),
        "tensors": map(vars, program.tensors),
        "errors": errors_json([program]),
    }


def symbols_json(symbols: Sequence[Symbol], relocations: Sequence[Relocation]) -> dict[str, Any]:
    return {
        "symbols": (symbol._asdict() for symbol in symbols),
        "relocations": (relocation._asdict() for relocation in relocations),
    }


def _cycles(tasks: Sequence[Task]) -> int:
    return sum(task.get("header.exe_cycles") or 0 for task in tasks)


def _bytes(size: int) -> str:
    exact = wording.count(size, "byte")
    return exact if size < 1024 else f"{wording.byte_size(size)} ({exact})"
