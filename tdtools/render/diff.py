"""`tdtools diff` as text: a column a file."""

from collections.abc import Iterator, Sequence

from tdtools import notch, wording
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.groups import group
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task, descriptor_of
from tdtools.render.diff_words import (
    entries_title,
    estimate_rows,
    omissions,
    operations_text,
    outcome_text,
    tasks_title,
)
from tdtools.render.labels import file_labels
from tdtools.render.terminal import (
    Line,
    Span,
    Styled,
    headings,
    paragraph,
    table,
    text_of,
    titled_table,
)
from tdtools.render.values import (
    Run,
    fold,
    lanes_text,
    offset_of,
    offsets_text,
    standing_text,
    value_text,
    work_text,
)

_LONGEST_FACT = 40


def diff_text(diff: Diff, *, everything: bool = False, filtered: bool = False) -> Iterator[Line]:
    labels = file_labels([program.path for program in diff.programs])
    groups = group(diff, everything=everything)
    for splits in groups.splits:
        yield from _split(diff, splits, labels)
        yield ""
    for entries in groups.listed:
        yield from _task_group(diff, entries, labels)
        yield ""
    yield from _container(diff, labels)
    counts = [len(program.tasks) for program in diff.programs]
    if len(set(counts)) > 1:
        each = [f"{count:,} in {label}" for count, label in zip(counts, labels, strict=True)]
        yield from paragraph(f"The task counts differ: {wording.listing(each)}.")
    for note in omissions(diff, groups):
        yield from paragraph(note)
    yield from paragraph(f"{outcome_text(diff, groups, filtered)} Weights are not compared.")
    if estimates := estimate_rows(diff):
        rows = [[f"  {name}", *figures] for name, figures in estimates.items()]
        yield ""
        head = headings("findings and estimates, on an M3", *labels)
        yield from table([head, *rows], right=range(1, len(head)))


def _task_group(diff: Diff, entries: Sequence[TaskDiff], labels: list[str]) -> Iterator[Line]:
    entry = entries[0]
    present = [task for task in entry.tasks if task]
    owners = [label for label, task in zip(labels, entry.tasks, strict=True) if task]
    title = Styled(entries_title(diff, entries), "heading")
    if len(present) < len(labels):
        yield [title, f"  only in {wording.listing(owners)}: ", *_summary(present[0])]
    if not entry.changes:
        return
    heading = Styled(f"{title.text}  {operations_text(entry)}", "heading")
    rows: list[Sequence[Span]] = []
    if len(set(entry.indices) - {None}) > 1:
        what = "task" if len(entries) == 1 else "first task"
        rows.append(["", what, *("-" if i is None else str(i) for i in entry.indices)])
    rows += [_change_row(run, entry) for run in runs_of(entry)]
    if standings := standings_of(entry):
        rows.append(["", "1 MiB notch", *standings])
    yield from titled_table(heading, [headings("", "", *labels), *rows])


def runs_of(entry: TaskDiff) -> list[Run]:
    """Its changes with arrays folded, in the order of their offsets."""
    schemas = [descriptor_of(task).layout.schema for task in entry.tasks if task]
    items = [
        (next(filter(None, (schema.find(name) for schema in schemas))), values)
        for name, values in entry.changes
    ]
    return sorted(fold(items), key=lambda run: next(iter(_offsets(run, entry)), [1 << 32]))


def _offsets(run: Run, entry: TaskDiff) -> list[list[int]]:
    """In each task that writes any of the run."""
    found = ([offset_of(t, value.name) for value in run.values] for t in entry.tasks if t)
    return list(filter(None, ([at for at in each if at is not None] for each in found)))


def place_text(run: Run, entry: TaskDiff) -> str:
    places = list(dict.fromkeys(map(offsets_text, _offsets(run, entry))))
    others = [place.removeprefix("TD+") for place in places[1:]]
    return " / ".join(places[:1] + (others if len(others) < 3 else ["..."]))


def cell_text(run: Run, column: int, task: Task | None) -> Span:
    if task is None:
        return "-"
    value, number = descriptor_of(task).layout.schema.find(run.values[0].name), run.rows[0][column]
    if value is None:
        return Styled("no such field", "dim")
    if number is None:
        return Styled("none" if value.in_head else "not written", "dim")
    if all(offset_of(task, each.name) is None for each in run.values):
        return Styled(f"{value_text(value.field, number)} by default", "dim")
    return run.formula(column) or value_text(value.field, number)


def standings_of(entry: TaskDiff) -> list[Span]:
    """Where each file's task stands to the notch; nothing if none of them has weights."""
    if not any(task and task.lanes for task in entry.tasks):
        return []
    return [standing_text(notch.estimate(task.lanes)) if task else "-" for task in entry.tasks]


def fact_text(value: str | int | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value


def _change_row(run: Run, entry: TaskDiff) -> list[Span]:
    cells = (cell_text(run, column, task) for column, task in enumerate(entry.tasks))
    return [Styled(place_text(run, entry), "dim"), run.name, *cells]


def _split(diff: Diff, splits: Sequence[Split], labels: list[str]) -> Iterator[Line]:
    whole, pieces, axis = splits[0]
    whole_in, pieces_in = labels[diff.file_of(whole)], labels[diff.file_of(pieces[0])]
    channels = "output" if axis == "out" else "input"
    how = f"  of {whole_in}: split in {len(pieces)} in {pieces_in}, along the {channels} channels"
    yield [Styled(tasks_title(diff, [split.whole for split in splits]), "heading"), how]
    members = [(whole_in, whole), *((pieces_in, piece) for piece in pieces)]
    yield from table(
        [[label, f"task {t.index}", *_summary(t)] for label, t in members], indent="  "
    )


def _summary(task: Task) -> list[Span]:
    text = work_text(task) + (f", {lanes_text(task.lanes)}" if task.lanes else "")
    estimate = notch.estimate(task.lanes)
    if estimate is None or estimate.severity is None:
        return [text]
    return [text, Styled(f" (1 MiB notch: {text_of(standing_text(estimate))})", estimate.severity)]


def _container(diff: Diff, labels: list[str]) -> Iterator[Line]:
    def cell(value: str | int | None) -> str:
        text = fact_text(value)
        return text if len(text) <= _LONGEST_FACT else "..." + text[3 - _LONGEST_FACT :]

    if diff.container:
        title = Styled("container", "heading")
        rows = [[name, *map(cell, values)] for name, values in diff.container]
        yield from titled_table(title, [headings("", *labels), *rows])
        yield Styled("  These do not set the exit status.", "dim")
        yield ""
