"""Shows a diff as text, with one column per file."""

from collections.abc import Iterator, Sequence

from tdtools import wording
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.splits import Split
from tdtools.program.tasks import Task
from tdtools.render.diff import words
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
from tdtools.render.values import lanes_text, standing_text, work_text

_LONGEST_FACT = 40


def diff_text(diff: Diff) -> Iterator[Line]:
    labels = words.file_labels([program.path for program in diff.programs])
    for splits in diff.summary.split_groups:
        yield from _split_group(diff, splits, labels)
        yield ""
    for entries in diff.summary.task_groups:
        yield from _task_group(diff, entries, labels)
        yield ""
    yield from weight_lines(diff)
    yield from _container(diff, labels)
    counts = [len(program.tasks) for program in diff.programs]
    if len(set(counts)) > 1:
        each = [f"{count:,} in {label}" for count, label in zip(counts, labels, strict=True)]
        yield from paragraph(f"The task counts differ: {wording.listing(each)}.")
    for note in words.omissions(diff):
        yield from paragraph(note)
    yield from paragraph(f"{words.outcome_text(diff)} {words.weights_hint(diff)}")
    if estimates := words.estimate_rows(diff):
        rows = [[f"  {name}", *figures] for name, figures in estimates.items()]
        yield ""
        head = headings(f"findings and estimates, {diff.profile.estimates_on}", *labels)
        yield from table([head, *rows], right=range(1, len(head)))
    yield from paragraph(words.chip_text(diff))


def _task_group(diff: Diff, entries: Sequence[TaskDiff], labels: list[str]) -> Iterator[Line]:
    entry, title = entries[0], words.entries_title(diff, entries)
    present = {label: task for label, task in zip(labels, entry.tasks, strict=True) if task}
    if len(present) < len(labels):
        task = _task_spans(diff, next(iter(present.values())))
        yield [Styled(title, "heading"), f"  only in {wording.listing(list(present))}: ", *task]
    if entry.changes:
        rows = [headings("", "", *labels)]
        if len(set(entry.indices) - {None}) > 1:
            what = "task" if len(entries) == 1 else "first task"
            rows.append(["", what, *("-" if i is None else str(i) for i in entry.indices)])
        for run in words.runs_of(entry):
            cells = (words.cell_text(run, n, task) for n, task in enumerate(entry.tasks))
            rows.append([Styled(words.run_offsets_text(run, entry), "dim"), run.name, *cells])
        if standings := words.standings_of(diff, entry):
            rows.append(["", diff.profile.notch_name, *standings])
        yield from titled_table(Styled(f"{title}  {words.operations_text(entry)}", "heading"), rows)


def _split_group(diff: Diff, splits: Sequence[Split], labels: list[str]) -> Iterator[Line]:
    whole, pieces, axis = splits[0]
    whole_in, pieces_in = labels[diff.file_of(whole)], labels[diff.file_of(pieces[0])]
    how = f"  of {whole_in}: split in {len(pieces)} in {pieces_in}, along the {axis}put channels"
    yield [Styled(words.tasks_title(diff, [(split.whole,) for split in splits]), "heading"), how]
    members = [(whole_in, whole), *((pieces_in, piece) for piece in pieces)]
    rows = [
        [label, f"task {task.index}{words.layers_text([task])}", *_task_spans(diff, task)]
        for label, task in members
    ]
    yield from table(rows, indent="  ")


def _task_spans(diff: Diff, task: Task) -> list[Span]:
    text = work_text(task) + (f", {lanes_text(task.lanes)}" if task.lanes else "")
    estimate = diff.estimate_of(task)
    if estimate is None or estimate.severity is None:
        return [text]
    standing = f" ({diff.profile.notch_name}: {text_of(standing_text(estimate))})"
    return [text, Styled(standing, estimate.severity)]


def weight_lines(diff: Diff) -> Iterator[Line]:
    """Yield the tasks whose weights differ or were not compared."""
    for title, operations, findings in words.weight_groups(diff):
        yield Styled(f"weights of {title}  {operations}", "heading")
        for finding in findings:
            yield from paragraph(finding, indent="  ")
        yield ""


def _container(diff: Diff, labels: list[str]) -> Iterator[Line]:
    def cell(value: str | int | None) -> str:
        text = words.fact_text(value)
        return text if len(text) <= _LONGEST_FACT else "..." + text[3 - _LONGEST_FACT :]

    if diff.container:
        rows = [[name, *map(cell, values)] for name, values in diff.container]
        yield from titled_table(Styled("container", "heading"), [headings("", *labels), *rows])
        yield Styled("  These do not set the exit status.", "dim")
        yield ""
