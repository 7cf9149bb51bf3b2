"""The HTML view of `tdtools tasks`. Its script, tasks.js, shows the data that is made here."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from tdtools import notch, wording
from tdtools.errors import UsageError
from tdtools.output.charts import ChartAxis
from tdtools.output.html import as_text, excerpt, render
from tdtools.output.terminal import plain_text, printable
from tdtools.programs.flow.trace import Access
from tdtools.programs.operations.words import lanes_text
from tdtools.programs.program import Task
from tdtools.programs.show.curves import curve_of, stored_tables
from tdtools.programs.show.listing import Listing
from tdtools.programs.show.register_data import Pool, register_data
from tdtools.programs.show.values import standing_text
from tdtools.severity import SEVERITIES, Severity

# The data of many more would outgrow the longest string that a browser holds.
MAX_TASKS = 100_000
_MAX_KINDS = 5
# Beyond this, bands at every MiB would fill the plot.
_MAX_BANDS = 32
# How far the lanes' axis reaches past its last notch, in laps.
_HEADROOM = 0.15


class Remark(NamedTuple):
    """A finding or, without a severity, why a task was not fully checked."""

    task: int | None
    severity: Severity | None
    title: str
    message: str


class _Kind(NamedTuple):
    """Tasks of one operation and shape or, if `work` is empty, all the others."""

    work: str
    tasks: int
    cycles: int
    exposure: notch.Exposure


def check_size(listing: Listing) -> None:
    """Raise UsageError if a page cannot hold the listing."""
    if len(listing.tasks) > MAX_TASKS:
        raise UsageError(
            f"{listing.program.path}: a page holds {MAX_TASKS:,} tasks, not"
            f" {len(listing.tasks):,}; choose some, as with --task 0-{MAX_TASKS - 1}"
        )


def tasks_html(listing: Listing, remarks: Sequence[Remark], is_complete: bool) -> str:
    """Return the page. `is_complete` says whether lint could check the whole program."""
    program, profile, tasks = listing.program, listing.profile, listing.tasks
    shown = {None, *(task.index for task in tasks)}
    remarks = [remark for remark in remarks if remark.task in shown]
    counts = Counter(remark.severity for remark in remarks)
    found = [each for each in SEVERITIES[::-1] if counts[each]]
    scope = wording.count(len(program.tasks), "task")
    scope = scope if len(tasks) == len(program.tasks) else f"{len(tasks):,} of {scope}"
    findings = wording.listing([wording.count(counts[each], each) for each in found])
    verdict = (
        f"{scope}, with {findings or 'no findings'}." if findings or is_complete else f"{scope}."
    )
    if not is_complete:
        verdict = f"Incomplete: the file could not be checked in full. {verdict}"
    if unchecked := {remark.task for remark in remarks if not remark.severity}:
        verdict += f" {wording.count(len(unchecked), 'task')} could not be fully checked."
    kinds = _kinds(listing)
    _, _, cycles, total = _sum(kinds)
    summary = {
        "subject": f"{program.path} ({program.target})",
        "verdict": verdict,
        "mood": [*found, "note" if unchecked else "good"][0] if is_complete else "trouble",
        "chip": listing.chip.summary if listing.chip else "",
        "profile": profile,
        "total": total,
        "cycles": cycles,
        "kinds": kinds,
    }

    def contents(budget: int) -> dict[str, Any]:
        return summary | {
            "errors": excerpt(map(str, program.errors), budget // 16),
            "warnings": excerpt(program.warnings, budget // 16),
            "remarks": excerpt((each for each in remarks if each.task is None), budget // 16),
        }

    return render(Path(__file__).with_name("tasks.html"), contents, _data(listing, remarks))


def _kinds(listing: Listing) -> list[_Kind]:
    """Return the kinds of task, the costliest first, with the long tail as one."""
    alike = defaultdict[str, list[Task]](list)
    for task in listing.tasks:
        alike[str(task.op.signature)].append(task)
    kinds = []
    for work, tasks in alike.items():
        cycles = sum(task.get("header.exe_cycles") or 0 for task in tasks)
        kinds.append(_Kind(work, len(tasks), cycles, notch.exposure(tasks, listing.profile)))
    kinds.sort(key=lambda kind: (-kind.exposure.time_us, -kind.cycles))
    if len(kinds) > _MAX_KINDS:
        kinds[_MAX_KINDS - 1 :] = [_sum(kinds[_MAX_KINDS - 1 :])]
    return kinds


def _sum(kinds: Sequence[_Kind]) -> _Kind:
    tasks, cycles = sum(kind.tasks for kind in kinds), sum(kind.cycles for kind in kinds)
    return _Kind("", tasks, cycles, notch.total(kind.exposure for kind in kinds))


def _data(listing: Listing, remarks: Sequence[Remark]) -> dict[str, Any]:
    """Return the script's data. What many tasks share is stored once, and given by its number."""
    program, profile = listing.program, listing.profile
    texts, edges = Pool[str](), Pool[tuple[int, ...]]()
    tables, scales = Pool[bytes | str](), Pool[int]()
    table_of = {task: tables[data] for task, data in stored_tables(program, listing.tasks)}
    notes, distinct = defaultdict[int | None, list[int]](list), Pool[object]()
    for remark in sorted(remarks, key=lambda each: -[None, *SEVERITIES].index(each.severity)):
        notes[remark.task].append(
            distinct[remark.severity, texts[remark.title], texts[remark.message]]
        )
    readers = defaultdict[int, list[int]](list)
    for task in program.tasks:
        for edge in {edges[each.known_producers] for each in task.sources if each.known_producers}:
            readers[edge].append(task.index)

    def access(each: Access) -> object:
        size = "" if each.route == "l2_chain" else each.size
        edge = edges.get(each.known_producers)
        port, memory = texts[each.port], texts[printable(each.memory)]
        return port, memory, each.offset, size, edge, texts[_doubt(each)]

    def lanes(task: Task) -> object:
        if not (estimate := notch.estimate(task.lanes, profile)):
            return None
        sizes = [lane.size for lane in task.lanes]
        standings = {size: notch.standing(size, profile) for size in set(sizes) if estimate.cores}
        standing = plain_text(standing_text(estimate))
        time = wording.duration(estimate.time_us)
        if estimate.lost_us:
            time += f", of which {wording.duration(estimate.lost_us)} is lost"
        return {
            "format": texts[task.weight_format or ""],
            "size": texts[wording.byte_size(sum(sizes))],
            "caption": texts[
                f"{lanes_text(task.lanes)} bytes. {profile.notch_name}: {standing}."
                f" Estimated time to stream: {time}."
            ],
            "scale": scales[max(1, ceil(max(sizes) / profile.period_bytes - _HEADROOM))],
            "cores": [lane.core for lane in task.lanes],
            "sizes": sizes,
            "zones": {
                size: "on" if each.on_notch else "near"
                for size, each in sorted(standings.items())
                if each.in_notch
            },
        }

    tasks = [
        {
            "index": task.index,
            "operation": texts[task.operation],
            "shapes": texts[f"{task.input_shape} → {task.output_shape}"],
            "procedure": texts[task.procedure],
            "layers": [texts[layer] for layer in task.layers],
            "offset": task.offset,
            "cycles": task.get("header.exe_cycles"),
            "remarks": notes[task.index],
            "accesses": [access(each) for each in (*task.sources, task.result)],
            "lanes": lanes(task),
            "table": table_of.get(task),
        }
        for task in listing.tasks
    ]
    return register_data(program.schema, listing.tasks) | {
        "tasks": tasks,
        "texts": list(map(as_text, texts)),
        "remarks": list(distinct),
        "edges": [(writers, readers[edge]) for writers, edge in edges.items()],
        "tables": list(map(curve_of, tables)),
        "scales": [_scale(laps, profile) for laps in scales],
        "laneCount": program.schema.lane_count,
    }


def _doubt(access: Access) -> str:
    """Return what a source's known producers leave unsaid."""
    if access.producers is None:
        return "and perhaps others" if access.known_producers else "not known"
    is_unwritten = not access.producers and access.place in ("scratch", "l2", "output")
    return "no earlier task" if is_unwritten and access.port != "dst" else ""


def _scale(laps: int, profile: notch.Profile) -> dict[str, Any]:
    """Return the axis of lanes that reach about this many laps, and the notch's bands on it."""
    period, reach = profile.period_bytes, profile.notch_lines * notch.LINE_BYTES
    axis = ChartAxis(
        "", 0, (laps + _HEADROOM) * period, lambda size: f"{size / (1 << 20):g}", period // 4
    )
    centres = range(laps * period, 0, -period)[: 1 if laps > _MAX_BANDS else None]
    bands = [axis.band(centre - reach, centre + reach) for centre in centres]
    return {"top": axis.high, "ticks": axis.ticks(), "bands": bands}
