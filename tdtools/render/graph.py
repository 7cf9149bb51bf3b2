"""`tdtools tasks --format dot`: the flow of data, as a graph for Graphviz."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from tdtools import notch, wording
from tdtools.program import Program
from tdtools.program.flow import Access
from tdtools.program.tasks import Task
from tdtools.render.tasks import place_text
from tdtools.render.terminal import printable, text_of
from tdtools.render.values import standing_text

_LABEL_COLUMNS, _LABEL_LINES = 48, 3
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
_FILLS = {None: "#f3f4f6", "note": "#f3f4f6", "warning": "#fef3c7", "error": "#fecaca"}
_BUFFER = 'shape=ellipse, style=filled, fillcolor="#dbeafe"'
_ELSEWHERE = 'style="rounded,dashed", color="#6b7280", fontcolor="#6b7280"'


def tasks_dot(program: Program, tasks: Sequence[Task]) -> Iterator[str]:
    """Yield a graph of `tasks`, their tensors, and the tasks outside them that they read from."""
    yield "digraph tasks {"
    yield '  graph [fontname="Helvetica"];'
    yield '  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=11];'
    yield '  edge [fontname="Helvetica", fontsize=10];'
    shown = {task.index for task in tasks}
    # A result that a later task reads is drawn as an edge to that task, and not to its buffer.
    consumed = {i for task in program.tasks for read in task.sources for i in read.known_producers}
    for number, (name, members) in enumerate(groupby(tasks, lambda task: task.procedure)):
        statements = _statements(program, number, list(members), shown, consumed)
        if len(program.procedures) > 1:
            yield f"  subgraph cluster_{number} {{"
            yield f"    label={_label(name)};"
            yield from (f"    {statement};" for statement in statements)
            yield "  }"
        else:
            yield from (f"  {statement};" for statement in statements)
    yield "}"


def _statements(
    program: Program, cluster: int, tasks: Sequence[Task], shown: set[int], consumed: set[int]
) -> Iterator[str]:
    """Yield the edges and nodes of one procedure's tasks."""
    others: dict[str, str] = {}

    def buffer_node(access: Access) -> str:
        node = f"buffer_{cluster}_{'l2' if access.place == 'l2' else access.slot}"
        others[node] = f"label={_label(place_text(access))}, {_BUFFER}"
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
                label = _label(f"task {index}: {program.tasks[index].operation}")
                others[f"task_{index}"] = f"label={label}, {_ELSEWHERE}"
            yield f"task_{index}"

    for task in tasks:
        yield _task_node(task)
        for source in task.sources:
            style = ", style=dashed" if source.producers is None else ""
            for origin in origins(source, task):
                yield f"{origin} -> task_{task.index} [label={_edge_label(source)}{style}]"
        result = task.result
        if result.place == "output" or task.index not in consumed:
            yield f"task_{task.index} -> {buffer_node(result)} [label={_edge_label(result)}]"
    yield from (f"{node} [{attributes}]" for node, attributes in others.items())


def _is_constant(source: Access) -> bool:
    """Return whether a source is weights, which one node for all tasks would only tangle."""
    return source.port == "weights" and source.place in ("weights", "unknown")


def _task_node(task: Task) -> str:
    lines = [f"task {task.index}: {task.operation}", f"{task.input_shape} → {task.output_shape}"]
    estimate = notch.estimate(task.lanes)
    severity = estimate.severity if estimate else None
    if task.lanes:
        size = wording.byte_size(sum(lane.size for lane in task.lanes))
        lines.append(f"{task.weight_format}, {size}")
    if severity:
        lines.append(f"{notch.M3.notch_name}: {text_of(standing_text(estimate))}")
    label = _label(*lines, ", ".join(task.layers))
    return f'task_{task.index} [label={label}, fillcolor="{_FILLS[severity]}"]'


def _edge_label(access: Access) -> str:
    if access.route == "l2_chain":
        return _label(f"{access.port}: L2 chain")
    size = "? bytes" if access.size is None else wording.byte_size(access.size)
    passes_through = access.producers != () and access.port != "dst"
    return _label(f"{access.port}: {size}", f"in {place_text(access)}" if passes_through else "")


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
