"""Reads the tasks of an .anec, and finds their generation, which the file does not name."""

from typing import Any, NamedTuple

from tdtools import wording
from tdtools.programs.containers.contents import UNNAMED_STREAM, DecodedStreams, Stream
from tdtools.programs.descriptors.framing import (
    OPENER,
    ZEROED,
    TaskSection,
    lost_between,
    walk_linked,
    walk_packed,
)
from tdtools.programs.descriptors.generations import Schema, schema_in
from tdtools.programs.registers.catalog import Catalog
from tdtools.programs.registers.fields import WORD_BYTES

# The only linked generation that a Linux driver runs.
_USUAL_TARGET = "h13"


class Candidate(NamedTuple):
    """The tasks as one generation reads them, with the counts of their writes by layout."""

    schema: Schema
    decoded: DecodedStreams
    written: int
    unknown: int

    @property
    def misfit(self) -> tuple[int, int, int]:
        """A key by which the likeliest generation sorts first."""
        return -self.decoded.task_count, len(self.decoded.faults), self.unknown

    @property
    def is_beyond_doubt(self) -> bool:
        """Whether no other generation need be tried. Real linked tasks write unknown addresses."""
        is_usual = self.schema.target == _USUAL_TARGET
        allowed = self.written // 2 if is_usual else 0
        return not self.decoded.faults and self.unknown <= allowed


def read_tasks(
    header: Any, data: bytes, offset: int, known: Catalog, target: str | None
) -> tuple[Candidate, tuple[str, ...]]:
    """Return the tasks as `target` or else the best fit reads them, and the targets that fit."""

    def read(name: str) -> Candidate:
        return _read(header, TaskSection(schema_in(known, name), data, offset))

    framing = "packed" if data.startswith((OPENER, bytes(len(OPENER)))) else "linked"
    first = target or (_USUAL_TARGET if framing == "linked" else None)
    given = read(first) if first else None
    if given and given.is_beyond_doubt:
        return given, (given.schema.target,)
    names = sorted(known.targets, key=lambda name: name != _USUAL_TARGET)
    candidates = [read(name) for name in names if schema_in(known, name).framing == framing]
    best = min(candidates, key=lambda each: each.misfit)
    fitting = tuple(each.schema.target for each in candidates if each.misfit == best.misfit)
    if given and target:
        if best.misfit < given.misfit:
            hint = f"its tasks fit {wording.listing(fitting)} better than {target}"
            for fault in given.decoded.faults:
                fault.cause += f"; {hint}"
            given.decoded.warnings.append(hint)
        return given, (target,)
    if fitting[1:]:
        best.decoded.warnings.append(
            f"its tasks fit {wording.listing(fitting)}, and are read as {fitting[0]};"
            " choose with --target"
        )
    return best, fitting


def _read(header: Any, section: TaskSection) -> Candidate:
    decoded = _walk(header, section, header.first_task_bytes // WORD_BYTES)
    if decoded.faults and section.schema.framing == "linked":
        # Converters misstate the first task's size, and its packets show the right one.
        by_packets = _walk(header, section, None)
        if not by_packets.faults or by_packets.task_count > decoded.task_count + 1:
            decoded = by_packets
    layouts = {task.layout for task in decoded.streams[0].tasks}
    written = sum(len(layout.positions) - layout.header_words for layout in layouts)
    unknown = sum(len(layout.unknown_addresses) for layout in layouts)
    return Candidate(section.schema, decoded, written, unknown)


def _walk(header: Any, section: TaskSection, first_words: int | None) -> DecodedStreams:
    decoded, stream = DecodedStreams(), Stream(UNNAMED_STREAM, section.offset)
    limit, is_linked = len(section.words), section.schema.framing == "linked"
    tasks = (
        walk_linked(section, 0, limit, first_words) if is_linked else walk_packed(section, 0, limit)
    )
    if not decoded.add_stream(stream, tasks):
        return decoded
    decoded.check_unused(section, stream.end)
    if not any(task.layout.heads for task in stream.tasks):
        decoded.faults.append(section.fault(0, f"no task writes any register: {ZEROED}"))
    elif len(stream.tasks) < header.task_count:
        # A wrong count is only a finding, unless zeros lie where the missing tasks would.
        if not is_linked:
            decoded.faults += lost_between(section, stream.tasks, named=False)
        if not decoded.faults and limit - stream.end > section.schema.header_words:
            cause = f"zeros follow task {len(stream.tasks) - 1} of {header.task_count}: {ZEROED}"
            decoded.faults.append(section.fault(stream.end, cause))
    return decoded
