"""`tdtools diff` as text: a column a file."""

from collections.abc import Iterator, Sequence

from tdtools import notch, wording
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.groups import group
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task, descriptor_of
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
    for entries in groups.tasks:
        if entries[0].changes or None in entries[0].tasks:
            yield from _task_group(diff, entries, labels)
            yield ""
    yield from container_text(diff, labels)
    for note in (*_notes(diff, len(groups.shifted)), _verdict(diff, labels, filtered)):
        yield from paragraph(note)
    yield from _estimates(diff, labels)


def _task_group(diff: Diff, entries: Sequence[TaskDiff], labels: list[str]) -> Iterator[Line]:
    entry = entries[0]
    present = [task for task in entry.tasks if task]
    owners = [label for label, task in zip(labels, entry.tasks, strict=True) if task]
    title = _title(diff, [next(filter(None, each.tasks)) for each in entries])
    if len(present) < len(labels):
        yield [title, f"  only in {wording.listing(owners)}: ", *_summary(present[0])]
    if not entry.changes:
        return
    operations = " / ".join(dict.fromkeys(task.operation for task in present))
    heading = Styled(f"{title.text}  {operations}", "heading")
    rows: list[Sequence[Span]] = []
    if len(set(entry.indices) - {None}) > 1:
        what = "task" if len(entries) == 1 else "first task"
        rows.append(["", what, *("-" if i is None else str(i) for i in entry.indices)])
    rows += [_change_row(run, entry) for run in runs_of(entry)]
    if any(task.lanes for task in present):
        standings = (standing_text(notch.estimate(t.lanes)) if t else "-" for t in entry.tasks)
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


def _change_row(run: Run, entry: TaskDiff) -> list[Span]:
    cells = (cell_text(run, column, task) for column, task in enumerate(entry.tasks))
    return [Styled(place_text(run, entry), "dim"), run.name, *cells]


def _split(diff: Diff, splits: Sequence[Split], labels: list[str]) -> Iterator[Line]:
    whole, pieces, axis = splits[0]
    whole_in, pieces_in = labels[diff.file_of(whole)], labels[diff.file_of(pieces[0])]
    channels = "output" if axis == "out" else "input"
    how = f"  of {whole_in}: split in {len(pieces)} in {pieces_in}, along the {channels} channels"
    yield [_title(diff, [split.whole for split in splits]), how]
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


def _title(diff: Diff, tasks: Sequence[Task]) -> Styled:
    indices = wording.ranges(task.index for task in tasks)
    title = f"task {indices}" if len(tasks) == 1 else f"{len(tasks):,} tasks ({indices})"
    if any(len(program.procedures) > 1 for program in diff.programs):
        title = f"{tasks[0].procedure}: {title}"
    return Styled(title, "heading")


def container_text(diff: Diff, labels: list[str]) -> Iterator[Line]:
    def cell(value: str | int | None) -> str:
        text = "-" if value is None else f"{value:,}" if isinstance(value, int) else value
        return text if len(text) <= _LONGEST_FACT else "..." + text[3 - _LONGEST_FACT :]

    if diff.container:
        title = Styled("container", "heading")
        rows = [[name, *map(cell, values)] for name, values in diff.container]
        yield from titled_table(title, [headings("", *labels), *rows])
        yield ""


def _notes(diff: Diff, shifted: int) -> Iterator[str]:
    if one_sided := sum(entry.one_sided for entry in diff.tasks):
        values = wording.count(one_sided, "value")
        yield f"Not shown: {values} that only one side has or knows; --all lists them."
    if diff.positional_left_out:
        yield (
            "Tasks have moved, so ids, links and weight addresses, which follow from position, are"
            " left out; --all shows them."
        )
    if shifted:
        yield (
            f"{shifted:,} tasks differ only in ids, links or weight addresses, which follow from"
            " position; --all lists them."
        )


def _verdict(diff: Diff, labels: list[str], filtered: bool) -> str:
    counts = [len(program.tasks) for program in diff.programs]
    unpaired = sum(None in entry.tasks for entry in diff.tasks)
    changed = len(diff.tasks) - unpaired
    splits = diff.splits if len(counts) == 2 else ()
    parts = {
        "split": len(splits),
        "unpaired": unpaired - sum(1 + len(split.pieces) for split in splits),
        "changed": changed,
    }
    scope = " in the chosen fields" if filtered else ""
    if unpaired:
        each = wording.listing(
            [f"{n:,} in {label}" for n, label in zip(counts, labels, strict=True)]
        )
        how = ", ".join(f"{number:,} {what}" for what, number in parts.items() if number)
        text = f"Tasks: {each}; {how}{scope if changed else ''}."
    elif changed:
        text = f"{changed:,} of {wording.count(counts[0], 'task')} changed{scope}."
    elif diff:
        text = "No difference was found in the tasks that could be read."
    else:
        text = f"No difference{scope}, in {wording.count(counts[0], 'task')}."
    if any(program.errors for program in diff.programs):
        text += " The comparison is incomplete: a file could not be decoded in full."
    aside = " Container differences do not set the exit status." if diff.container else ""
    return f"{text} Weights are not compared.{aside}"


def _estimates(diff: Diff, labels: list[str]) -> Iterator[Line]:
    sides = [notch.exposure(program.tasks) for program in diff.programs]
    if diff.tasks and any(side.tasks_on_notch or side.tasks_near_notch for side in sides):
        yield ""
        yield from table(
            [
                headings("findings and estimates, on an M3", *labels),
                ["  kernel-dma-notch", *(f"{side.tasks_on_notch:,}" for side in sides)],
                ["  kernel-dma-near-notch", *(f"{side.tasks_near_notch:,}" for side in sides)],
                ["  time streaming weights", *(wording.duration(side.time_us) for side in sides)],
                ["  of which lost", *(wording.duration(side.lost_us) for side in sides)],
            ],
            right=range(1, len(labels) + 1),
        )
