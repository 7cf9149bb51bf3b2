"""Finds the constants in a program's file, and the spans of them that each task reads."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

from tdtools.errors import FormatError
from tdtools.files import CHUNK, Input, unreadable
from tdtools.programs.containers.contents import (
    SECTION_NAMES,
    WEIGHT_SLOT,
    Buffer,
    Section,
    place_of,
)
from tdtools.programs.containers.hwx.symbols import DEBUG_SECTION
from tdtools.programs.operations.constants import Reason, locate
from tdtools.programs.operations.table import TABLE_BYTES
from tdtools.programs.program import Program, Task, buffers_of, slot_table_of

# What reads weights: a lane, by its core, or else "src1", "src2" or "table".
Reader = int | str


class Extent(NamedTuple):
    """What one reader reads. `at` is its offset in the file, or why it cannot be compared.

    One that is not located may still have an `address`: a slot or section, and an offset in it.
    Equal addresses in equal constants hold equal bytes. Unless `is_certain`, it may be an input.
    """

    size: int | None
    at: int | Reason
    address: tuple[int | str, int] | None = None
    is_certain: bool = True


class Constants:
    """A program's open file. `sections` are the parts of it that hold constants, or may."""

    def __init__(self, program: Program, stack: ExitStack) -> None:
        self.program = program
        self._file: Input = stack.enter_context(program.reopen())
        self.size = self._file.size()
        self._is_bare = program.container == "bare"
        self._ends: dict[int, int] = {}  # of the bytes that were located, by their start
        self._unnamed = [
            section
            for section in program.sections
            if section.offset
            and not place_of(section)
            and (section.segment, section.name) != DEBUG_SECTION
        ]
        sections = [section for section in program.sections if section.holds_weights]
        if self._is_bare:
            sections += (e.section for task in program.tasks[:1] for e in buffers_of(task).values())
        elif (anec := program.anec) and not anec.is_stripped:
            # The driver loads the whole body, which may go on behind the weights.
            rest = range(anec.weights.stop, min(anec.body.stop, self.size))
            sections.append(Section(*SECTION_NAMES["weights"], 0, len(rest), rest.start))
        elif not all(task.slots for task in program.tasks):
            sections += self._unnamed
        self.sections = [section for section in sections if section.size]
        # A container has all the constants. A bare stream may have been cut anywhere.
        self._limit = sum(each.size for each in self.sections) if self._is_bare else math.inf

    @property
    def is_whole(self) -> bool:
        """Whether there are constants, and the file has all their bytes."""
        return bool(self.sections) and all(
            0 < section.offset <= self.size - section.size for section in self.sections
        )

    def read(self, offset: int, count: int) -> bytes:
        try:
            data = self._file.read(offset, count)
        except OSError as error:
            raise unreadable(self._file.name, error) from error
        if len(data) < count:
            raise FormatError("it was cut short while it was being read", offset, self._file.name)
        return data

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        return (self.read(at, min(CHUNK, end - at)) for at in range(start, end, CHUNK))

    def spans(self, task: Task) -> dict[Reader, Extent]:
        """Return what a task's lanes read, then its table and its constant sources."""
        op, spans = task.op, dict[Reader, Extent]()
        if weights := op.weights:
            for (core, start, extent), lane in zip(weights.extents, op.lanes, strict=True):
                if lane.size:
                    size = extent if weights.is_sized else None
                    spans[core] = self._span(task, weights.slot, weights.offset + start, size)
        if table := op.separate_table:
            spans["table"] = self._span(task, table.slot, table.offset, TABLE_BYTES)
        for source in op.sources:
            if (slot := source.slot) is None:
                continue
            is_certain = self._is_constant(task, slot)
            if is_certain or self._may_be_constant(task, slot):
                size = source.footprint.size if source.footprint else None
                span = self._span(task, slot, source.offset, size)
                spans[source.port] = span._replace(is_certain=is_certain)
        return spans

    def unread(self) -> Iterator[tuple[Section, int, int]]:
        """Yield the ranges of the file's constants that are in no span found so far."""
        starts = sorted(self._ends)
        for section in self.sections:
            position = section.offset
            end = min(section.offset + section.size, self.size) if section.offset else 0
            for start in starts[bisect_left(starts, position) : bisect_left(starts, end)]:
                if start > position:
                    yield section, position, start
                position = max(position, self._ends[start])
            yield section, position, end

    def _buffer(self, task: Task, slot: int) -> Buffer | None:
        """Return what a slot points into. Stored bytes of no known kind count as weights."""
        if buffer := buffers_of(task).get(slot):
            return buffer
        for address in slot_table_of(task)[slot : slot + 1]:
            for section in self._unnamed:
                if address and 0 <= address - section.address < section.size:
                    return Buffer("weights", None, section, address - section.address)
        return None

    def _is_constant(self, task: Task, slot: int) -> bool:
        if buffer := self._buffer(task, slot):
            return buffer.place in ("weights", "tasks")
        return not task.slots and slot == WEIGHT_SLOT and not self._is_written(task, slot)

    def _may_be_constant(self, task: Task, slot: int) -> bool:
        """Return whether a container has constants, and nothing says that a slot is not theirs."""
        is_unexplained = not (self._is_bare or task.slots or self._is_written(task, slot))
        return is_unexplained and bool(self.sections)

    def _is_written(self, task: Task, slot: int | None) -> bool:
        return slot is not None and slot in self._result_slots[task.procedure]

    @cached_property
    def _result_slots(self) -> Mapping[str, set[int | None]]:
        slots = defaultdict(set)
        for task in self.program.tasks:
            slots[task.procedure].add(task.op.result.slot)
        return slots

    def _span(self, task: Task, slot: int | None, start: int, size: int | None) -> Extent:
        if slot is None or (buffer := self._buffer(task, slot)) is None:
            if self._is_written(task, slot):
                return Extent(size, "run time")
            if self._is_bare and self.program.schema.framing == "linked" and slot == WEIGHT_SLOT:
                return Extent(size, "stripped")
            # These bytes cannot be among the file's constants, however equal those are.
            if slot is None or task.slots or start + (size or 1) > self._limit:
                return Extent(size, "unknown slot")
            return Extent(size, "unknown slot", (slot, start))
        at = locate(buffer, start, size or 1, self.size)
        if isinstance(at, str):
            return Extent(size, "cut off" if self._is_bare and at == "out of bounds" else at)
        if size is None:
            address = str(buffer.section), buffer.offset + start
            return Extent(
                size, "unknown size", address if buffer.section in self.sections else None
            )
        self._ends[at] = max(self._ends.get(at, 0), at + size)
        return Extent(size, at)
