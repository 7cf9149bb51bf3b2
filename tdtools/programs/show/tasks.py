"""`tasks` as text, as JSON and as a graph for Graphviz."""

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from tdtools import wording
from tdtools.notch.report import standing_json
from tdtools.output.json import RawJson, json_members
from tdtools.output.terminal import (
    Line,
    Span,
    Styled,
    headings,
    paragraph,
    plain_text,
    printable,
    table,
)
from tdtools.programs.flow.trace import Access
from tdtools.programs.operations import Shape
from tdtools.programs.program import Task
from tdtools.programs.show.listing import Listing, TaskSummary
from tdtools.programs.show.values import errors_json, lanes_text, standing_text

_LABEL_COLUMNS, _LABEL_LINES = 48, 3
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_FILLS = {None: "#f3f4f6", "note": "#f3f4f6", "warning": "#fef3c7", "error": "#fecaca"}
_BUFFER = 'shape=ellipse, style=filled, fillcolor="#dbeafe"'
_ELSEWHERE = 'style="rounded,dashed", color="#6b7280", fontcolor="#6b7280"'


def tasks_text(listing: Listing, flow: bool) -> Iterator[Line]:
    """Yield the table. With `flow`, each task's sources and result follow its row."""
    tasks = listing.tasks
    numbers: dict[TaskSummary, int] = {}
    row_numbers = [numbers.setdefault(each, len(numbers)) for each in listing.summaries()]
    has_layers = any(task.layers for task in tasks)
    heading, *rows = _aligned(listing, list(numbers), has_layers)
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
    if listing.chip:
        yield from paragraph(listing.chip.summary)


def _aligned(
    listing: Listing, rows: Sequence[TaskSummary], has_layers: bool
) -> Iterator[list[Span]]:
    """Yield the heading and each distinct row, in as few spans as their styles allow."""
    procedures = len(listing.program.procedures) > 1
    names = "operation", "in", "out", "weights", "lanes × bytes", "cycles"
    cells = [headings("procedure", *names, listing.profile.notch_name)]
    cells += [_cells(listing, row) for row in rows]
    # A last cell may overflow, so an empty one stands where the layers will follow.
    cells = [row[not procedures :] + [""] * has_layers for row in cells]
    for line in table(cells, right=[names.index("cycles") + procedures], indent="  "):
        spans: list[Span] = []
        for span in line[: -2 if has_layers else None]:
            if spans and isinstance(span, str) and isinstance(spans[-1], str):
                spans[-1] += plain_text(span)
            else:
                spans.append(span)
        yield spans


def _cells(listing: Listing, row: TaskSummary) -> list[Span]:
    estimate = listing.notch_of(row)
    return [
        row.procedure,
        row.signature.operation,
        str(row.signature.input),
        str(row.signature.output),
        row.weight_format or "-",
        lanes_text(row.lanes),
        str(row.cycles),
        standing_text(estimate) if estimate else "",
    ]


def _memory_text(access: Access) -> str:
    """Return the memory that is read or written, such as "input x (slot 4)" or "L2"."""
    if access.place == "l2":
        return "L2 chain" if access.route == "l2_chain" else "L2"
    if access.place == "unknown":
        return "no slot" if access.slot is None else f"slot {access.slot}"
    return " ".join(filter(None, [access.place, access.name, f"(slot {access.slot})"]))


def _access_text(access: Access) -> str:
    offset = "?" if access.offset is None else hex(access.offset)
    text = f"{_memory_text(access)} at {offset}"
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


def tasks_json(listing: Listing, flow: bool) -> dict[str, Any]:
    """Return the JSON document. With `flow`, each task also has its sources and result."""
    program, chip = listing.program, listing.chip
    encode = lru_cache(1 << 12)(partial(_summary_json, listing))
    tasks = zip(listing.tasks, map(encode, listing.summaries()), strict=True)
    return {
        "path": program.path,
        "target": program.target,
        "chip": chip and {"name": chip.name, "verdict": chip.verdict},
        "tasks": (_task_json(task, summary, flow) for task, summary in tasks),
        "errors": errors_json(program),
    }


def _task_json(task: Task, summary: str, flow: bool) -> RawJson:
    layers = json.dumps(task.layers) if task.layers else "[]"
    members = f'"index": {task.index}, {summary}, "layers": {layers}'
    if flow:
        sources = [_access_json(source) | {"from": source.producers} for source in task.sources]
        members += ", " + json_members({"sources": sources, "result": _access_json(task.result)})
    return RawJson(f"{{{members}}}")


def _summary_json(listing: Listing, row: TaskSummary) -> str:
    estimate = listing.notch_of(row)
    return json_members(
        {
            "procedure": row.procedure,
            "operation": row.signature.operation,
            "input": _shape_json(row.signature.input),
            "output": _shape_json(row.signature.output),
            "groups": row.signature.groups,
            "weight_format": row.weight_format,
            "lanes": [{"core": core, "base": base, "size": size} for core, base, size in row.lanes],
            "exe_cycles": row.cycles,
            "notch": standing_json(estimate.worst) if estimate else None,
        }
    )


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


def tasks_dot(listing: Listing) -> Iterator[str]:
    """Yield a graph of the tasks, their tensors, and the unlisted tasks that they read from."""
    yield "digraph tasks {"
    yield '  graph [fontname="Helvetica"];'
    yield '  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];'
    yield '  edge [fontname="Helvetica", fontsize=10];'
    if chip := listing.chip:
        yield f"  label={_label(f'{chip.title}: {chip.verdict}')};"
    shown = {task.index for task in listing.tasks}
    for number, (name, members) in enumerate(groupby(listing.tasks, lambda task: task.procedure)):
        statements = _statements(listing, number, members, shown)
        if len(listing.program.procedures) > 1:
            yield f"  subgraph cluster_{number} {{"
            yield f"    label={_label(name)};"
            yield from (f"    {statement};" for statement in statements)
            yield "  }"
        else:
            yield from (f"  {statement};" for statement in statements)
    yield "}"


def _statements(
    listing: Listing, cluster: int, tasks: Iterable[Task], shown: set[int]
) -> Iterator[str]:
    """Yield the edges and nodes of one procedure's tasks."""
    others: dict[str, str] = {}

    def buffer_node(access: Access) -> str:
        node = f"buffer_{cluster}_{'l2' if access.place == 'l2' else access.slot}"
        others[node] = f"label={_label(_memory_text(access))}, {_BUFFER}"
        return node

    def origins(source: Access, task: Task) -> Iterator[str]:
        if source.producers is None and not source.known_producers:
            node = f"unknown_{task.index}_{source.port}"
            others[node] = f'label="?", {_ELSEWHERE}'
            yield node
        elif source.producers == () and not _is_constant(source):
            yield buffer_node(source)
        for index in source.known_producers:
            if index not in shown:
                label = _label(f"task {index}: {listing.program.tasks[index].operation}")
                others[f"task_{index}"] = f"label={label}, {_ELSEWHERE}"
            yield f"task_{index}"

    for task in tasks:
        yield _task_node(listing, task)
        for source in task.sources:
            style = ", style=dashed" if source.producers is None else ""
            for origin in origins(source, task):
                yield f"{origin} -> task_{task.index} [label={_edge_label(source)}{style}]"
        result = task.result
        # A result that a later task reads is drawn as an edge to that task, not to its buffer.
        if result.place == "output" or task.index not in listing.consumed:
            yield f"task_{task.index} -> {buffer_node(result)} [label={_edge_label(result)}]"
    yield from (f"{node} [{attributes}]" for node, attributes in others.items())


def _is_constant(source: Access) -> bool:
    """Return whether a source is weights, which get no node because every task would link to it."""
    return source.port in ("weights", "table") and source.place in ("weights", "unknown")


def _task_node(listing: Listing, task: Task) -> str:
    lines = [f"task {task.index}: {task.operation}", f"{task.input_shape} → {task.output_shape}"]
    estimate = listing.notch_of(task)
    severity = estimate.severity if estimate else None
    if task.lanes:
        size = wording.byte_size(sum(lane.size for lane in task.lanes))
        lines.append(f"{task.weight_format}, {size}")
    if severity:
        lines.append(f"{listing.profile.notch_name}: {plain_text(standing_text(estimate))}")
    label = _label(*lines, ", ".join(task.layers))
    return f'task_{task.index} [label={label}, fillcolor="{_FILLS[severity]}"]'


def _edge_label(access: Access) -> str:
    if access.route == "l2_chain":
        return _label(f"{access.port}: L2 chain")
    size = "? bytes" if access.size is None else wording.byte_size(access.size)
    passes_through = access.producers != () and access.port != "dst"
    return _label(f"{access.port}: {size}", f"in {_memory_text(access)}" if passes_through else "")


def _label(*paragraphs: str) -> str:
    """Return a quoted label. Graphviz would read backslashes and entities in a name as markup."""
    lines = [line for text in paragraphs if text for line in _wrapped(text)]
    return '"' + "\\n".join(lines) + '"'


@lru_cache(1 << 12)
def _wrapped(text: str) -> tuple[str, ...]:
    """Return escaped lines, with a space on each side to keep them off an edge."""
    lines = [printable(text)]
    if len(lines[0]) > _LABEL_COLUMNS:
        lines = textwrap.wrap(lines[0], _LABEL_COLUMNS, max_lines=_LABEL_LINES, placeholder=" …")
    return tuple(f" {line.translate(_ESCAPES)} " for line in lines)
