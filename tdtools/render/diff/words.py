"""The labels, cells and sentences that the text and the page of a diff share."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from tdtools import wording
from tdtools.comparing.alignment import Row
from tdtools.comparing.differences import Diff, TaskDiff
from tdtools.comparing.weights import REASONS, Reader, TaskWeights, Weights
from tdtools.program.tasks import Task, descriptor_of
from tdtools.render.terminal import Span, Styled
from tdtools.render.values import (
    Run,
    fold,
    offset_of,
    offsets_text,
    standing_text,
    value_text,
)

_MOST_FILES = 4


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
    title += layers_text(task for row in rows for task in row if task)
    if all(len(program.procedures) == 1 for program in diff.programs):
        return title
    names = {task.procedure for task in tasks}
    return f"{wording.count(len(names), 'procedure') if len(names) > 1 else names.pop()}: {title}"


def entries_title(diff: Diff, entries: Sequence[TaskDiff | TaskWeights]) -> str:
    return tasks_title(diff, [entry.tasks for entry in entries])


def layers_text(tasks: Iterable[Task]) -> str:
    """Return the end of a title, such as ", layer probs", or "" if no layer's name is known."""
    return wording.layers(name for task in tasks for name in task.layers)


def operations_text(entry: TaskDiff | TaskWeights) -> str:
    return " / ".join(dict.fromkeys(task.operation for task in entry.tasks if task))


def runs_of(entry: TaskDiff) -> list[Run]:
    """Return the changes with arrays folded, in the order of their offsets."""
    schemas = [descriptor_of(task).layout.schema for task in entry.tasks if task]
    items = [
        (next(filter(None, (schema.find(name) for schema in schemas))), values)
        for name, values in entry.changes
    ]
    return sorted(fold(items), key=lambda run: next(iter(_offsets(run, entry)), [1 << 32]))


def _offsets(run: Run, entry: TaskDiff) -> list[list[int]]:
    """Return a run's offsets in each task that writes any of it."""
    found = ([offset_of(t, value.name) for value in run.values] for t in entry.tasks if t)
    return list(filter(None, ([at for at in each if at is not None] for each in found)))


def run_offsets_text(run: Run, entry: TaskDiff) -> str:
    """Return each distinct offset of a run, such as "TD+0x134 / 0x0f8"."""
    texts = list(dict.fromkeys(map(offsets_text, _offsets(run, entry))))
    others = [text.removeprefix("TD+") for text in texts[1:]]
    return " / ".join(texts[:1] + (others if len(others) < 3 else ["..."]))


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


def standings_of(diff: Diff, entry: TaskDiff) -> list[Span]:
    """Return where each file's task stands to the notch, or nothing if none has weights."""
    if not any(task and task.lanes for task in entry.tasks):
        return []
    return [standing_text(diff.estimate_of(task)) if task else "-" for task in entry.tasks]


def fact_text(value: str | int | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value


def omissions(diff: Diff) -> Iterator[str]:
    """Yield a sentence for each kind of value that only --all lists."""
    one_sided, shifted = diff.summary.one_sided, diff.summary.shifted
    left_out = {
        f"{wording.count(one_sided, 'value')} that only some files have or know": one_sided,
        "ids, links and weight addresses, since tasks have moved": diff.positional_left_out,
        f"ids, links or weight addresses that differ in {shifted:,} tasks": shifted,
    }
    return (f"Not shown: {what}; --all lists them." for what, some in left_out.items() if some)


def outcome_text(diff: Diff) -> str:
    """Return the verdict on the tasks, and on their weights if those were asked for."""
    text = f"{_tasks_outcome(diff)}."
    if diff.weights:
        text += f" {_weights_outcome(diff.weights)}"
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
    if diff.weights and diff.weights.tasks:
        return f"No register changed{scope}, in {tasks}"
    return f"No difference{scope}, in {tasks}"


def _weights_outcome(weights: Weights) -> str:
    counts = {
        "differ in {}": weights.differing,
        "are the same in {}": weights.same,
        "were not compared in {}": weights.not_compared,
        "were not compared in {} without a counterpart": weights.unpaired,
    }
    parts = [how.format(wording.count(n, "task")) for how, n in counts.items() if n]
    return f"The weights {wording.listing(parts)}." if parts else "No task reads weights."


def weights_hint(diff: Diff) -> str:
    """Return a sentence that says that weights were not asked for, or "" if they were."""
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
        where = wording.short_listing(files, _MOST_FILES)
        yield f"{lanes_title(entry.not_compared)}: not compared. In {where}, {REASONS[reason]}."


def lanes_title(readers: Sequence[Reader]) -> str:
    """Return a title such as "Lanes 0-15", "Constant src2" or "Lane 0 and constant src1"."""
    parts = [f"constant {port}" for port in readers if isinstance(port, str)]
    if cores := [core for core in readers if isinstance(core, int)]:
        parts.insert(0, f"lane{'s' if cores[1:] else ''} {wording.ranges(cores, len(cores))}")
    return wording.listing(parts).capitalize()


def chip_text(diff: Diff) -> str:
    """Return what is known of the chosen chip, or "" if none was chosen."""
    return diff.options.chip.summary if diff.options.chip else ""


def estimate_rows(diff: Diff) -> dict[str, list[str]]:
    """Return each file's notch findings and times, or nothing if the notch plays no part."""
    if not diff.involves_notch:
        return {}
    return {
        "kernel-dma-notch": [f"{each.tasks_on_notch:,}" for each in diff.estimates],
        "kernel-dma-near-notch": [f"{each.tasks_near_notch:,}" for each in diff.estimates],
        "time streaming weights": [wording.duration(each.time_us) for each in diff.estimates],
        "of which lost": [wording.duration(each.lost_us) for each in diff.estimates],
    }
