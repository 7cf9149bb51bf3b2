"""A diff as text and as JSON, and the rows and sentences that all its views share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple

from tdtools import wording
from tdtools.notch.report import exposure_json
from tdtools.output.terminal import (
    Line,
    Span,
    Styled,
    headings,
    paragraph,
    plain_text,
    table,
    titled_table,
)
from tdtools.programs.diff.align import Row, TaskSplit
from tdtools.programs.diff.constants import Reader
from tdtools.programs.diff.weights import TaskWeights, WeightDiff
from tdtools.programs.operations.constants import REASONS
from tdtools.programs.operations.words import lanes_text
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.registers.fields import WORD_BYTES, Word
from tdtools.programs.registers.report import value_text
from tdtools.programs.registers.runs import Run, fold
from tdtools.programs.show.values import offsets_text, standing_text

if TYPE_CHECKING:
    from tdtools.programs.diff.compare import Diff, TaskDiff

_MAX_FILES = 4
_MAX_SPLITS = 4
_MAX_FACT_LENGTH = 40


class DiffRow(NamedTuple):
    """A row of a diff's table in any view, with one cell per file. A row of values has a `run`."""

    name: str
    cells: Sequence[Span]
    offsets: str = ""
    run: Run | None = None


def file_labels(paths: Sequence[str]) -> list[str]:
    """Return the files' names if those differ, and otherwise the parts of their paths that do."""
    parts = [PurePath(path).parts or (path,) for path in paths]
    for names in ([PurePath(p[-1]).stem for p in parts], [p[-1] for p in parts]):
        if len(set(names)) == len(set(parts)):
            return _numbered(names)
    for end, rest in ((-1, slice(-1)), (0, slice(1, None))):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            parts = [each[rest] for each in parts]
    return _numbered([str(PurePath(*each)) for each in parts])


def _numbered(labels: list[str]) -> list[str]:
    """Tell apart the labels of a file that is given twice."""
    return [f"{x}#{n}" if labels.count(x) > 1 else x for n, x in enumerate(labels, 1)]


def tasks_title(diff: Diff, rows: Sequence[Row]) -> str:
    """Return a group's title. Tasks go by their index in the first file that has them."""
    tasks = [next(filter(None, row)) for row in rows]
    title = wording.tasks([task.index for task in tasks])
    title += _layers_text(task for row in rows for task in row if task)
    if all(len(program.procedures) == 1 for program in diff.programs):
        return title
    names = {task.procedure for task in tasks}
    return f"{wording.count(len(names), 'procedure') if len(names) > 1 else names.pop()}: {title}"


def entries_title(diff: Diff, entries: Sequence[TaskDiff | TaskWeights]) -> str:
    return tasks_title(diff, [entry.tasks for entry in entries])


def _layers_text(tasks: Iterable[Task]) -> str:
    """Return the end of a title, such as ", layer probs", or "" if no layer's name is known."""
    return wording.layers(name for task in tasks for name in task.layers)


def operations_text(entry: TaskDiff | TaskWeights) -> str:
    return " / ".join(dict.fromkeys(task.operation for task in entry.tasks if task))


def task_rows(diff: Diff, entry: TaskDiff, index_name: str) -> Iterator[DiffRow]:
    """Yield the tasks' indices if they differ, the changed values, and the notch."""
    if not entry.changes:
        return
    if len(set(entry.indices) - {None}) > 1:
        yield DiffRow(index_name, ["-" if i is None else str(i) for i in entry.indices])
    for run in runs_of(entry):
        yield value_row(run, entry)
    if any(task and task.lanes for task in entry.tasks):
        cells = [standing_text(diff.estimate_of(task)) if task else "-" for task in entry.tasks]
        yield DiffRow(diff.profile.notch_name, cells)


def runs_of(entry: TaskDiff) -> list[Run]:
    """Return the changes with arrays folded, in the order of their offsets."""
    schemas = [descriptor_of(task).layout.schema for task in entry.tasks if task]
    items = [
        (next(filter(None, (schema.find(name) for schema in schemas))), values)
        for name, values in entry.changes
    ]

    def first_offsets(run: Run) -> list[int]:
        return next(filter(None, (list(written_words(run, t)) for t in entry.tasks)), [1 << 32])

    return sorted(fold(items), key=first_offsets)


def value_row(run: Run, entry: TaskDiff) -> DiffRow:
    """Return a run's row, with each distinct offset, such as "TD+0x134 / 0x0f8"."""
    offsets = [list(written_words(run, task)) for task in entry.tasks]
    cells = [_value_cell(run, n, task, bool(offsets[n])) for n, task in enumerate(entry.tasks)]
    texts = list(dict.fromkeys(map(offsets_text, filter(None, offsets))))
    others = [text.removeprefix("TD+") for text in texts[1:]]
    return DiffRow(
        run.name, cells, " / ".join(texts[:1] + (others if len(others) < 3 else ["..."])), run
    )


def written_words(run: Run, task: Task | None) -> dict[int, Word]:
    """Return the words in which a task writes the values of a run, by their offset."""
    if task is None:
        return {}
    layout = descriptor_of(task).layout
    words = [value.word for each in run.values if (value := layout.schema.find(each.name))]
    return {layout.positions[word] * WORD_BYTES: word for word in words if word in layout.positions}


def _value_cell(run: Run, column: int, task: Task | None, is_written: bool) -> Span:
    if task is None:
        return "-"
    value, number = descriptor_of(task).layout.schema.find(run.values[0].name), run.rows[0][column]
    if value is None:
        return Styled("no such field", "dim")
    if number is None:
        return Styled("none" if value.in_head else "not written", "dim")
    if not is_written:
        return Styled(f"{value_text(value.field, number)} by default", "dim")
    return run.formula(column) or value_text(value.field, number)


def container_rows(diff: Diff) -> list[DiffRow]:
    return [DiffRow(name, list(map(_fact_text, values))) for name, values in diff.container]


def _fact_text(value: str | int | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else value


def estimate_rows(diff: Diff) -> list[DiffRow]:
    """Return each file's notch findings and times, or nothing if the notch plays no part."""
    if not diff.involves_notch:
        return []
    files = diff.estimates
    return [
        DiffRow("kernel-dma-notch", [f"{each.tasks_on_notch:,}" for each in files]),
        DiffRow("kernel-dma-near-notch", [f"{each.tasks_near_notch:,}" for each in files]),
        DiffRow("time streaming weights", [wording.duration(each.time_us) for each in files]),
        DiffRow("of which lost", [wording.duration(each.lost_us) for each in files]),
    ]


def only_in(diff: Diff, entry: TaskDiff, labels: Sequence[str]) -> list[Span]:
    """Return the files that have a task and what it does, or nothing if all files have it."""
    if None not in entry.tasks:
        return []
    files = [label for label, task in zip(labels, entry.tasks, strict=True) if task]
    task = next(filter(None, entry.tasks))
    return [f"only in {wording.listing(files)}: ", *_task_spans(diff, task)]


def split_heading(
    diff: Diff, splits: Sequence[TaskSplit], labels: Sequence[str]
) -> tuple[str, str]:
    """Return the title of a group of like splits, and how its tasks are split."""
    whole, pieces, axis = splits[0]
    whole_in, pieces_in = labels[diff.file_of(whole)], labels[diff.file_of(pieces[0])]
    how = f"of {whole_in}: split in {len(pieces)} in {pieces_in}, along the {axis}put channels"
    return tasks_title(diff, [(split.whole,) for split in splits]), how


def split_rows(
    diff: Diff, splits: Sequence[TaskSplit], labels: Sequence[str]
) -> Iterator[tuple[int, list[Span]]]:
    """Yield each whole task and then its pieces, as an index and a row: file, name and work."""
    for split in splits:
        for task in (split.whole, *split.pieces):
            name = f"task {task.index}{_layers_text([task])}"
            yield task.index, [labels[diff.file_of(task)], name, *_task_spans(diff, task)]


def omissions(diff: Diff, option: str = "--all") -> Iterator[str]:
    """Yield a sentence for each kind of value that only --all lists."""
    one_sided, shifted = diff.summary.one_sided, diff.summary.shifted
    left_out = {
        f"{wording.count(one_sided, 'value')} that only some files have or know": one_sided,
        "ids, links and weight addresses, since tasks have moved": diff.positional_left_out,
        f"ids, links or weight addresses that differ in {shifted:,} tasks": shifted,
    }
    return (f"Not shown: {what}; {option} lists them." for what, some in left_out.items() if some)


def outcome_text(diff: Diff) -> str:
    """Return the verdict on the tasks, and on their weights if those were asked for."""
    text = f"{_tasks_outcome(diff)}."
    if diff.weights:
        text += f" {_weights_outcome(diff.weights, bool(diff.splits))}"
    if diff.undecoded:
        files = wording.count(diff.undecoded, "file")
        return f"Incomplete: {files} could not be decoded in full. {text}"
    return f"Incomplete. {text}" if diff.errors else text


def _tasks_outcome(diff: Diff) -> str:
    summary, scope = diff.summary, " in the chosen fields" if diff.options.is_filtered else ""
    tasks = wording.count(len(diff.programs[0].tasks), "task")
    if summary.split or summary.unpaired:
        counts = {
            "split": summary.split,
            f"changed{scope}": summary.changed,
            "not in every file": summary.unpaired,
        }
        return wording.listing(
            [f"{wording.count(n, 'task')} {how}" for how, n in counts.items() if n]
        )
    if summary.changed:
        return f"{summary.changed:,} of {tasks} changed{scope}"
    if diff.undecoded:
        return "No difference was found in the tasks that could be read"
    if diff.weights and (diff.weights.tasks or diff.weights.errors):
        return f"No register changed{scope}, in {tasks}"
    return f"No difference{scope}, in {tasks}"


def _weights_outcome(weights: WeightDiff, has_splits: bool) -> str:
    unpaired = "of a split or without a counterpart" if has_splits else "without a counterpart"
    counts = {
        "differ in {}": weights.differing,
        "are the same in {}": weights.same,
        "were not compared in {}": weights.not_compared,
        f"were not compared in {{}} {unpaired}": weights.unpaired,
    }
    parts = [how.format(wording.count(n, "task")) for how, n in counts.items() if n]
    if parts:
        return f"The weights {wording.listing(parts)}."
    return "No task was seen to read weights." if weights.errors else "No task reads weights."


def weights_hint(diff: Diff) -> str:
    """Return a note that weights were not compared, or "" if they were."""
    if diff.weights:
        return ""
    return "Weights are not compared." + ("" if diff else " Add --weights to compare them.")


def weight_groups(diff: Diff) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the title, the operations and the findings of each group of tasks' weights."""
    labels = file_labels([program.path for program in diff.programs])
    for entries in diff.summary.weight_groups:
        findings = list(_weight_findings(entries, labels))
        yield entries_title(diff, entries), operations_text(entries[0]), findings


def _weight_findings(entries: Sequence[TaskWeights], labels: Sequence[str]) -> Iterator[str]:
    entry = entries[0]
    if entry.differing:
        count = f"{entry.differing_bytes:,} of {entry.compared_bytes:,} bytes"
        verb = "differs" if entry.differing_bytes == 1 else "differ"
        where = " in the first task" if entries[1:] else ""
        first = f"starting at byte {entry.first_difference:#x}"
        first += f" of {lanes_title(entry.differing[:1]).lower()}" if entry.differing[1:] else ""
        yield f"{lanes_title(entry.differing)}: {count} {verb}{where}, {first}."
    if entry.resized:
        yield f"{lanes_title(entry.resized)}: the sizes differ."
    for reason in dict.fromkeys(filter(None, entry.reasons)):
        files = [label for label, own in zip(labels, entry.reasons, strict=True) if own == reason]
        where = wording.short_listing(files, _MAX_FILES)
        yield f"{lanes_title(entry.not_compared)}: not compared. In {where}, {REASONS[reason]}."


def lanes_title(readers: Sequence[Reader]) -> str:
    """Return a title such as "Lanes 0-15", "Constant src2" or "Lane 0 and constant src1"."""
    parts = [
        "look-up table" if name == "table" else f"constant {name}"
        for name in readers
        if isinstance(name, str)
    ]
    if cores := [core for core in readers if isinstance(core, int)]:
        parts.insert(0, f"lane{'s' if cores[1:] else ''} {wording.ranges(cores, len(cores))}")
    return wording.listing(parts).capitalize()


def chip_note(diff: Diff) -> str:
    """Return what is known of the chosen chip, or "" if none was chosen."""
    return diff.options.chip.summary if diff.options.chip else ""


def diff_text(diff: Diff) -> Iterator[Line]:
    labels = file_labels([program.path for program in diff.programs])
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
    for note in omissions(diff):
        yield from paragraph(note)
    yield from paragraph(f"{outcome_text(diff)} {weights_hint(diff)}")
    if estimates := estimate_rows(diff):
        rows = [[f"  {row.name}", *row.cells] for row in estimates]
        yield ""
        head = headings(f"findings and estimates, {diff.profile.estimates_on}", *labels)
        yield from table([head, *rows], right=range(1, len(head)))
    yield from paragraph(chip_note(diff))


def _task_group(diff: Diff, entries: Sequence[TaskDiff], labels: list[str]) -> Iterator[Line]:
    entry, title = entries[0], entries_title(diff, entries)
    if unpaired := only_in(diff, entry, labels):
        yield [Styled(title, "heading"), "  ", *unpaired]
    rows = [
        [Styled(row.offsets, "dim") if row.run else "", row.name, *row.cells]
        for row in task_rows(diff, entry, "task" if len(entries) == 1 else "first task")
    ]
    if rows:
        heading = Styled(f"{title}  {operations_text(entry)}", "heading")
        yield from titled_table(heading, [headings("", "", *labels), *rows])


def _split_group(diff: Diff, splits: Sequence[TaskSplit], labels: list[str]) -> Iterator[Line]:
    title, how = split_heading(diff, splits, labels)
    yield [Styled(title, "heading"), f"  {how}"]
    shown = splits if diff.options.everything else splits[:_MAX_SPLITS]
    yield from table([row for _, row in split_rows(diff, shown, labels)], indent="  ")
    if rest := len(splits) - len(shown):
        yield f"  and {wording.count(rest, 'more task')} split in the same way; --all lists them"


def _task_spans(diff: Diff, task: Task) -> list[Span]:
    text = str(task.op.signature) + (f", {lanes_text(task.lanes)}" if task.lanes else "")
    estimate = diff.estimate_of(task)
    if estimate is None or estimate.severity is None:
        return [text]
    standing = f" ({diff.profile.notch_name}: {plain_text(standing_text(estimate))})"
    return [text, Styled(standing, estimate.severity)]


def weight_lines(diff: Diff) -> Iterator[Line]:
    """Yield the tasks whose weights differ or were not compared."""
    for title, operations, findings in weight_groups(diff):
        yield Styled(f"weights of {title}  {operations}", "heading")
        for finding in findings:
            yield from paragraph(finding, indent="  ")
        yield ""


def _container(diff: Diff, labels: list[str]) -> Iterator[Line]:
    def shortened(cell: Span) -> str:
        text = cell if isinstance(cell, str) else cell.text
        return text if len(text) <= _MAX_FACT_LENGTH else "..." + text[3 - _MAX_FACT_LENGTH :]

    if diff.container:
        rows = [[row.name, *map(shortened, row.cells)] for row in container_rows(diff)]
        yield from titled_table(Styled("container", "heading"), [headings("", *labels), *rows])
        yield Styled("  These do not set the exit status.", "dim")
        yield ""


def diff_json(diff: Diff) -> dict[str, Any]:
    chip = diff.options.chip
    return {
        "files": [program.path for program in diff.programs],
        "task_counts": [len(program.tasks) for program in diff.programs],
        "positional_left_out": diff.positional_left_out,
        "tasks": map(_entry, diff.tasks),
        "splits": (_split(diff, split) for split in diff.splits),
        "container": ({"name": name, "values": values} for name, values in diff.container),
        "weights": diff.weights and _weights(diff.weights),
        "chip": chip and {"name": chip.name, "verdict": chip.verdict},
        "estimates_for": diff.profile.estimates_for,
        "estimates": map(exposure_json, diff.estimates),
        "errors": [{"path": error.path, "message": error.message} for error in diff.errors],
    }


def _entry(entry: TaskDiff) -> dict[str, Any]:
    changes = [{"name": name, "values": values} for name, values in entry.changes]
    return {
        "indices": entry.indices,
        "layers": _layers(entry.tasks),
        "changes": changes,
        "one_sided": entry.one_sided,
    }


def _layers(row: Row) -> list[tuple[str, ...] | None]:
    return [task.layers if task else None for task in row]


def _weights(weights: WeightDiff) -> dict[str, Any]:
    return {
        "same": weights.same,
        "differing": weights.differing,
        "not_compared": weights.not_compared,
        "unpaired": weights.unpaired,
        "compared_bytes": weights.compared_bytes,
        "tasks": list(map(_task_weights, weights.tasks)),
    }


def _task_weights(entry: TaskWeights) -> dict[str, Any]:
    return {
        "indices": entry.indices,
        "layers": _layers(entry.tasks),
        "differing": entry.differing,
        "resized": entry.resized,
        "not_compared": entry.not_compared,
        "reasons": entry.reasons,
        "compared_bytes": entry.compared_bytes,
        "differing_bytes": entry.differing_bytes,
        "first_difference": entry.first_difference,
    }


def _split(diff: Diff, split: TaskSplit) -> dict[str, Any]:
    def member(task: Task) -> dict[str, Any]:
        return {"file": diff.file_of(task), "index": task.index, "layers": task.layers}

    return {
        "axis": split.axis,
        "whole": member(split.whole),
        "pieces": list(map(member, split.pieces)),
    }
