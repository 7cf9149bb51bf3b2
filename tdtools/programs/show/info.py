"""The text and JSON views of `tdtools info`."""

from collections.abc import Iterator, Sequence
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, Span, headings, table
from tdtools.programs.containers.anec.header import Anec
from tdtools.programs.containers.hwx.symbols import SymbolTables
from tdtools.programs.program import Totals
from tdtools.programs.show.values import errors_json


def info_text(totals: Totals, tables: SymbolTables | None = None) -> Iterator[Line]:
    """Yield a summary of the file, its procedures and tensors, and any header or symbols."""
    program = totals.program
    chips = ", ".join(program.schema.chips) or "chip unknown"
    weights, scratch, cycles = program.weight_bytes, program.scratch_bytes or 0, totals.cycles
    bare = "not known: a bare stream has no container"
    yield from table(
        [
            ["file", program.path],
            ["target", f"{program.target} ({chips})"],
            ["compiler", program.compiler or ("not stated" if program.sections else bare)],
            ["tasks", f"{len(program.tasks):,}"],
            ["weights", bare if weights is None else _bytes(weights)],
            *([["scratch", _bytes(scratch)]] if scratch or program.anec else []),
            ["cycles", f"{cycles:,}, by the compiler's estimate" if cycles else "no estimate"],
        ]
    )
    yield ""
    rows: list[Sequence[Span]] = [headings("procedure", "tasks", "cycles")]
    rows += [[p.name, f"{p.task_count:,}", f"{p.cycles:,}"] for p in totals.procedures]
    yield from table(rows, right=(1, 2))
    if program.tensors:
        yield ""
        rows = [headings("tensor", "direction", "type", "NxCxHxW", "procedure")]
        rows += [
            [t.name, t.direction, t.element_type, "x".join(map(str, t.shape)), t.procedure]
            for t in program.tensors
        ]
        yield from table(rows)
    if program.anec:
        yield ""
        rows = [headings("header", "value")]
        rows += [[name, f"{size:,}"] for name, size in program.anec.facts.items()]
        yield from table(rows, right=(1,))
    if tables:
        yield from _symbols_text(tables)


def _symbols_text(tables: SymbolTables) -> Iterator[Line]:
    symbols, relocations = tables
    yield ""
    rows: list[Sequence[Span]] = [headings("value", "section", "symbol")]
    rows += [[f"{s.value:#010x}", s.section or "-", s.name] for s in symbols]
    yield from table(rows) if symbols else ["No symbols."]
    yield ""
    rows = [headings("relocation at", "type", "symbol")]
    rows += [[f"{r.section}+{r.offset:#05x}", str(r.type), r.symbol or "-"] for r in relocations]
    yield from table(rows) if relocations else ["No relocations."]


def info_json(totals: Totals, tables: SymbolTables | None = None) -> dict[str, Any]:
    """Return the same as `info_text`, with the compiler's flags and the tensors' strides."""
    program = totals.program
    return {
        "path": program.path,
        "container": program.container,
        "target": program.target,
        "chips": program.schema.chips,
        "compiler": program.compiler,
        "flags": program.flags,
        "task_count": len(program.tasks),
        "weight_bytes": program.weight_bytes,
        "scratch_bytes": program.scratch_bytes,
        "exe_cycles": totals.cycles,
        "procedures": (
            {"name": p.name, "task_count": p.task_count, "exe_cycles": p.cycles}
            for p in totals.procedures
        ),
        "tensors": (
            {
                "name": tensor.name,
                "procedure": tensor.procedure,
                "direction": tensor.direction,
                "element_type": tensor.element_type,
                "shape": tensor.shape,
                "strides": tensor.strides,
            }
            for tensor in program.tensors
        ),
        "errors": errors_json(program),
        **(_anec_json(program.anec) if program.anec else {}),
        **(_symbols_json(tables) if tables else {}),
    }


def _anec_json(anec: Anec) -> dict[str, Any]:
    slots = [{"slot": slot, "bytes": size} for slot, size in anec.slot_sizes.items()]
    return {"targets": anec.targets, "header": {**anec.sizes, "slots": slots}}


def _symbols_json(tables: SymbolTables) -> dict[str, Any]:
    return {
        "symbols": (
            {"name": s.name, "value": s.value, "section": s.section} for s in tables.symbols
        ),
        "relocations": (
            {"section": r.section, "offset": r.offset, "type": r.type, "symbol": r.symbol}
            for r in tables.relocations
        ),
    }


def _bytes(size: int) -> str:
    exact = wording.count(size, "byte")
    return exact if size < 1024 else f"{wording.byte_size(size)} ({exact})"
