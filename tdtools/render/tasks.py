"""`tdtools tasks` as text and as JSON: one row per task."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tdtools import notch, wording
from tdtools.program import Program
from tdtools.program.flow import Access
from tdtools.program.lanes import Lane
from tdtools.program.signatures import Shape, Signature, signature_of
from tdtools.program.tasks import Task, descriptor_of
from tdtools.render.jsonout import Encoded, errors_json, standing_json
from tdtools.render.terminal import Line, Span, Styled, headings, table, text_of
from tdtools.render.values import lanes_text, standing_text


class _Row(NamedTuple):
    """What a task's row shows, apart from its index and layers. Most tasks repeat another's."""

    procedure: str
    signature: Signature
    lanes: tuple[Lane, ...]
    cycles: int | None

    @classmethod
    def of(cls, task: Task) -> "_Row":
        signature = signature_of(descriptor_of(task))
        return cls(task.procedure, signature, task.lanes, task.get("header.exe_cycles"))

    @property
    def weight_format(self) -> str | None:
        return self.signature.weight_format if self.lanes else None


def tasks_text(program: Program, tasks: Sequence[Task], flow: bool) -> Iterator[Line]:
    """Yield the table. With `flow`, each task's sources and result follow its row."""
    numbers: dict[_Row, int] = {}
    row_numbers = [numbers.setdefault(_Row.of(task), len(numbers)) for task in tasks]
    has_layers = any(task.layers for task in tasks)
    heading, *rows = _aligned(list(numbers), len(program.procedures) > 1, has_layers)
    width = max(len("task"), len(str(tasks[-1].index)) if tasks else 0)
    yield [Styled("task".rjust(width), "heading"), *heading, *headings("layers") * has_layers]
    for task, number in zip(tasks, row_numbers, strict=True):
        yield [str(task.index).rjust(width), *rows[number], ", ".join(task.layers)]
        if flow:
            for access in (*task.sources, task.result):
                yield f"{'':{width}}    {_access_text(access)}"
    yield Styled("Shapes are channels x height x width. Cycles are the compiler's estimate.", "dim")
    if flow:
        note = "A size spans from the first byte to the last. A ? could not be worked out."
        yield Styled(note, "dim")


def _aligned(rows: Sequence[_Row], procedures: bool, has_layers: bool) -> Iterator[list[Span]]:
    """Yield the heading and each distinct row, in as few spans as their styles allow."""
    names = "operation", "in", "out", "weights", "lanes × bytes", "cycles", notch.M3.notch_name
    cells = [headings("procedure", *names), *map(_cells, rows)]
    # A last cell may overhang, so an empty one stands where the layers will follow.
    cells = [row[not procedures :] + [""] * has_layers for row in cells]
    for line in table(cells, right=[names.index("cycles") + procedures], indent="  "):
        spans: list[Span] = []
        for span in line[: -2 if has_layers else None]:
            if spans and isinstance(span, str) and isinstance(spans[-1], str):
                spans[-1] += text_of(span)
            else:
                spans.append(span)
        yield spans


def _cells(row: _Row) -> list[Span]:
    estimate = notch.estimate(row.lanes)
    return [
        row.procedure,
        row.signature.operation,
        str(row.signature.input),
        str(row.signature.output),
        row.weight_format or "-",
        lanes_text(row.lanes),
        str(row.cycles),
        standing_text(estimate) if estimate and estimate.severity else "",
    ]


def place_text(access: Access) -> str:
    """Return the memory that is read or written, such as "input x (slot 4)" or "L2"."""
    if access.place == "l2":
        return "L2 chain" if access.route == "l2_chain" else "L2"
    if access.place == "unknown":
        return "no slot" if access.slot is None else f"slot {access.slot}"
    return " ".join(filter(None, [access.place, access.name, f"(slot {access.slot})"]))


def _access_text(access: Access) -> str:
    offset = "?" if access.offset is None else hex(access.offset)
    text = f"{place_text(access)} at {offset}"
    if access.route != "l2_chain":
        text += ", ? bytes" if access.size is None else f", {wording.count(access.size, 'byte')}"
    if access.port == "dst":
        return f"dst      → {text}"
    if access.producers is None:
        known = access.known_producers
        text += f", from {wording.tasks(known)} and perhaps others" if known else ", from ?"
    elif access.producers:
        text += f", from {wording.tasks(access.producers)}"
    elif access.place in ("scratch", "l2", "output"):
        text += ", which no earlier task wrote"
    return f"{access.port:8} ← {text}"


def tasks_json(program: Program, tasks: Sequence[Task], flow: bool) -> dict[str, Any]:
    """Return the JSON document. With `flow`, each task also has its sources and result."""
    return {
        "path": program.path,
        "target": program.target,
        "tasks": (_task_json(task, flow) for task in tasks),
        "errors": errors_json([program]),
    }


def _task_json(task: Task, flow: bool) -> Encoded:
    layers = json.dumps(task.layers) if task.layers else "[]"
    members = f'"index": {task.index}, {_row_json(_Row.of(task))}, "layers": {layers}'
    if flow:
        sources = [_access_json(source) | {"from": source.producers} for source in task.sources]
        members += ", " + _members({"sources": sources, "result": _access_json(task.result)})
    return Encoded(f"{{{members}}}")


@lru_cache(1 << 12)
def _row_json(row: _Row) -> str:
    estimate = notch.estimate(row.lanes)
    return _members(
        {
            "procedure": row.procedure,
            "operation": row.signature.operation,
            "input": _shape_json(row.signature.input),
            "output": _shape_json(row.signature.output),
            "groups": row.signature.groups,
            "weight_format": row.weight_format,
            "lanes": [{"core": core, "base": base, "size": size} for core, base, size in row.lanes],
            "exe_cycles": row.cycles,
            "notch": standing_json(estimate.worst) if estimate and estimate.severity else None,
        }
    )


def _members(values: dict[str, Any]) -> str:
    """Return an object as JSON, without its braces."""
    return json.dumps(values)[1:-1]


def _shape_json(shape: Shape) -> dict[str, int | None]:
    channels, depth, height, width = shape
    return {"channels": channels, "depth": depth, "height": height, "width": width}


def _access_json(access: Access) -> dict[str, Any]:
    return {
        "port": access.port,
        "place": access.place,
        "name": access.name,
        "slot": access.slot,
        "offset": access.offset,
        "size": access.size,
    }
