"""`tasks` as text, as JSON and as a graph for Graphviz."""

import json
import textwrap
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from tdtools import wording
from tdtools.notch.report import standing_json
from tdtools.output.json import RawJson, json_members
from tdtools.output.terminal import (
    Line,
    Rendered,
    Span,
    Styled,
    column_width,
    headings,
    paragraph,
    plain_text,
    printable,
    table,
)
from tdtools.programs.flow.trace import Access
from tdtools.programs.operations.shapes import Shape
from tdtools.programs.operations.words import lanes_text
from tdtools.programs.program import Task
from tdtools.programs.show.listing import Listing, TaskSummary
from tdtools.programs.show.values import errors_json, standing_text

_COLUMNS = "procedure", "operation", "in", "out", "weights", "lanes × bytes", "cycles"
_LABEL_COLUMNS, _LABEL_LINES = 48, 3
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_FILLS = {None: "#f3f4f6", "note": "#f3f4f6", "warning": "#fef3c7", "error": "#fecaca"}
_BUFFER = 'shape=ellipse, style=filled, fillcolor="#dbeafe"'
_ELSEWHERE = 'style="rounded,dashed", color="#6b7280", fontcolor="#6b7280"'


def tasks_text(listing: Listing, flow: bool) -> Iterator[Line]:
    """Yield the table. With `flow`, each task's sources and result follow its row."""
    tasks = listing.tasks
    heading, rows = _aligned(listing)
    width = max(len("task"), len(str(tasks[-1].index)) if tasks else 0)
    has_layers = any(task.layers for task in tasks)
    last = headings("layers") if has_layers else []
    yield [Styled("task".rjust(width), "heading"), *heading, *last]
    indent, names = " " * (width + 4), dict[int, str]()
    for task, row in zip(tasks, rows, strict=True):
        index, layers = str(task.index).rjust(width), ", ".join(task.layers)
        yield f"{index}{row}{layers}" if isinstance(row, str) else [index, *row, layers]
        if flow:
            lines = ""
            for access in (*task.sources, task.result):
                lines += f"{indent}{_access_text(access, names)}\n"
            yield Rendered(lines)
    yield Styled("Shapes are channels x height x width. Cycles are the compiler's estimate.", "dim")
    if flow:
        note = "A size spans from the first byte to the last. A ? could not be worked out."
        yield Styled(note, "dim")
    if listing.chip:
        yield from paragraph(listing.chip.summary)


def _aligned(listing: Listing) -> tuple[list[Span], list[str | list[Span]]]:
    """Return the heading and each task's row, which is one string unless its notch has a style."""
    numbers: dict[TaskSummary, int] = {}
    row_numbers = [numbers.setdefault(each, len(numbers)) for each in listing.summaries()]
    first = 0 if len(listing.program.procedures) > 1 else 1
    names = (*_COLUMNS[first:], listing.profile.notch_name)
    notches = [standing_text(found) if found else "" for found in map(listing.notch_of, numbers)]
    cells = [_cells(row)[first:] for row in numbers]
    del numbers
    columns = *(map(itemgetter(n), cells) for n in range(len(names) - 1)), map(plain_text, notches)
    widths = [
        column_width([len(printable(name)), *map(len, column)])
        for name, column in zip(names, columns, strict=True)
    ]
    # `table` is too slow for every row, so it lays out only the heading, over a row of full width.
    full = [" " * width for width in widths]
    heading = next(
        table([[*headings(*names), ""], [*full, ""]], right=[len(names) - 2], indent="  ")
    )
    *left, right, last = widths
    template = "  " + "".join(f"%-{width}s  " for width in left) + f"%{right}s  "
    rows: list[str | list[Span]] = []
    for row, notch in zip(cells, notches, strict=True):
        text, padding = template % row, " " * (last - len(plain_text(notch))) + "  "
        rows.append(text + notch + padding if isinstance(notch, str) else [text, notch, padding])
    return heading[:-2], [rows[number] for number in row_numbers]


def _cells(row: TaskSummary) -> tuple[str, ...]:
    return (
        printable(row.procedure),
        printable(row.signature.operation),
        str(row.signature.input),
        str(row.signature.output),
        printable(row.weight_format or "-"),
        lanes_text(row.lanes),
        str(row.cycles),
    )


def _access_text(access: Access, names: dict[int, str]) -> str:
    """Return an escaped line. `names` keeps the words for producers, by the id of their tuple."""
    offset = "?" if access.offset is None else hex(access.offset)
    text = f"{printable(access.memory)} at {offset}"
    if access.route != "l2_chain":
        text += ", ? bytes" if access.size is None else f", {wording.count(access.size, 'byte')}"
    if access.port == "dst":
        return f"dst      → {text}"
    if known := access.known_producers:
        # Reads of one wide span share a tuple, which would take long even to hash.
        name = names.get(id(known)) or wording.tasks(known)
        if len(known) > 1:
            names[id(known)] = name
        text += f", from {name}" if access.producers else f", from {name} and perhaps others"
    elif access.producers is None:
        text += ", from ?"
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
        sources = ", ".join([_access_json(source) for source in task.sources])
        members += f', "sources": [{sources}], "result": {_access_json(task.result)}'
    return RawJson(f"{{{members}}}")


def _summary_json(listing: Listing, row: TaskSummary) -> str:
    """Return members of a task's object. They are spelt out, as `json.dumps` is slow to call."""
    signature, estimate = row.signature, listing.notch_of(row)
    lanes = [
        f'{{"core": {core}, "base": {base}, "size": {size}}}' for core, base, size in row.lanes
    ]
    return (
        f'"procedure": {_text_json(row.procedure)}, "operation": {_text_json(signature.operation)},'
        f' "input": {_shape_json(signature.input)}, "output": {_shape_json(signature.output)},'
        f' "groups": {_number_json(signature.groups)},'
        f' "weight_format": {_text_json(row.weight_format)}, "lanes": [{", ".join(lanes)}],'
        f' "exe_cycles": {_number_json(row.cycles)},'
        f' "notch": {json.dumps(standing_json(estimate.worst)) if estimate else "null"}'
    )


def _shape_json(shape: Shape) -> str:
    channels, depth, height, width = map(_number_json, shape)
    return f'{{"channels": {channels}, "depth": {depth}, "height": {height}, "width": {width}}}'


def _access_json(access: Access) -> str:
    offset, size = _number_json(access.offset), _number_json(access.size)
    members = f'{_memory_json(*access[:4])}, "offset": {offset}, "size": {size}'
    if access.port != "dst":
        members += f', "from": {"null" if access.producers is None else list(access.producers)}'
    return f"{{{members}}}"


@lru_cache(1 << 10)
def _memory_json(port: str, place: str, name: str | None, slot: int | None) -> str:
    return json_members({"port": port, "place": place, "name": name, "slot": slot})


@lru_cache(1 << 10)
def _text_json(text: str | None) -> str:
    return json.dumps(text)


def _number_json(number: int | None) -> int | str:
    return "null" if number is None else number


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
        others[node] = f"label={_label(printable(access.memory))}, {_BUFFER}"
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
    return _label(
        f"{access.port}: {size}", f"in {printable(access.memory)}" if passes_through else ""
    )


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
