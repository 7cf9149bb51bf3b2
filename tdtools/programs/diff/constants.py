"""Finds the constants in a program's file, and the spans of them that each task reads."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Literal, NamedTuple

from tdtools.errors import FormatError, UsageError
from tdtools.files import CHUNK, Input, unreadable
from tdtools.programs.containers.contents import (
    SECTION_NAMES,
    WEIGHT_SLOT,
    Buffer,
    Section,
    place_of,
)
from tdtools.programs.containers.hwx.symbols import DEBUG_SECTION
from tdtools.programs.flow.ports import DMA_ROUTES, ports_of
from tdtools.programs.lanes import (
    TABLE_BYTES,
    kernel_of,
    lane_extents,
    looks_up,
    table_source,
    weight_source,
)
from tdtools.programs.program import Program, Task, buffers_of, descriptor_of, slot_table_of

Reason = Literal["run time", "stripped", "cut off", "out of bounds", "unknown slot", "unknown size"]
# What reads weights: a lane, by its core, or else "src1", "src2" or "table".
Reader = int | str

# Why the bytes of a reader cannot be found.
REASONS: dict[Reason, str] = {
    "run time": "the weights are an input or are computed at run time",
    "stripped": "the file holds no weights",
    "cut off": "the file ends before the weights do",
    "out of bounds": "they reach past the end of their section",
    "unknown slot": "the file does not say where the weights lie",
    "unknown size": "the size of the weights cannot be worked out",
}

# In every real bare h13 stream with constants, they are the weight slot's, and follow the tasks.
_BARE_TARGET = "h13"
# They start on a multiple of 64 bytes if cut from a .hwx, and of 16 if cut from an .anec.
_BARE_ALIGNMENTS = (16, 64)


class Span(NamedTuple):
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
        if program.reopen is None:
            raise UsageError(f"{program.path}: only a program from tdtools.load has weights")
        self.program = program
        self._file: Input = stack.enter_context(program.reopen())
        try:
            self.size = self._file.size()
        except ValueError as error:
            cause = "its weights cannot be read, since its file has been closed"
            raise UsageError(f"{program.path}: {cause}") from error
        self._is_bare = program.container == "bare"
        self._bare_buffers: Mapping[int, Buffer] = {}
        self._ends: dict[int, int] = {}  # of the bytes that were located, by their start
        self._unnamed = [
            section
            for section in program.sections
            if section.offset
            and not place_of(section)
            and (section.segment, section.name) != DEBUG_SECTION
        ]
        sections = [section for section in program.sections if section.holds_weights]
        if self._is_bare and program.schema.framing == "linked" and not program.errors:
            sections.append(self._behind_tasks())
        elif (anec := program.anec) and not anec.is_stripped:
            # The driver loads the whole body, which may go on behind the weights.
            rest = range(anec.weights.stop, min(anec.body.stop, self.size))
            sections.append(Section(*SECTION_NAMES["weights"], 0, len(rest), rest.start))
        elif not all(task.slots for task in program.tasks):
            sections += self._unnamed
        self.sections = [section for section in sections if section.size]
        # A container has all the constants. A bare stream may have been cut anywhere.
        self._limit = sum(each.size for each in self.sections) if self._is_bare else math.inf

    def _behind_tasks(self) -> Section:
        """Return what follows a bare stream, and bind the weight slot to it if that is certain."""
        last = self.program.tasks[-1]
        first = end = last.offset + last.size
        start, *others = {end + -end % alignment for alignment in _BARE_ALIGNMENTS}
        is_certain = self.program.target == _BARE_TARGET and not others
        if is_certain and not any(self._file.read(end, start - end)):
            first = start
        size = max(self.size - first, 0)
        section = Section(*SECTION_NAMES["weights"], 0, size, first if size else 0)
        if is_certain:
            self._bare_buffers = {WEIGHT_SLOT: Buffer("weights", None, section, start - first)}
        return section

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

    def spans(self, task: Task) -> dict[Reader, Span]:
        """Return what a task's lanes read, then its table and its constant sources."""
        descriptor = descriptor_of(task)
        spans: dict[Reader, Span] = {}
        if lanes := tuple([lane for lane in task.lanes if lane.size]):
            slot, base = weight_source(descriptor) or (None, 0)
            is_sized = not descriptor.get("kernel_dma.kernel_ocg_stride") or (
                (kernel := kernel_of(descriptor)) and not kernel.unknown
            )
            for core, start, extent in lane_extents(descriptor, lanes):
                spans[core] = self._span(task, slot, base + start, extent if is_sized else None)
        if descriptor.get("kernel_dma.lut_enable") and looks_up(descriptor):
            slot, base = table_source(descriptor) or (None, 0)
            spans["table"] = self._span(task, slot, base, TABLE_BYTES)
        for port in ports_of(descriptor)[:-1]:
            if port.route not in DMA_ROUTES or port.slot is None:
                continue
            is_certain = self._is_constant(task, port.slot)
            if is_certain or self._may_be_constant(task, port.slot):
                start = sum(descriptor.read(base) or 0 for base in port.dram_bases)
                span = self._span(task, port.slot, start, port.dram.size if port.dram else None)
                spans[port.name] = span._replace(is_certain=is_certain)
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
        if buffer := buffers_of(task).get(slot) or self._bare_buffers.get(slot):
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
            slots[task.procedure].add(ports_of(descriptor_of(task))[-1].slot)
        return slots

    def _span(self, task: Task, slot: int | None, start: int, size: int | None) -> Span:
        if slot is None or (buffer := self._buffer(task, slot)) is None:
            if self._is_written(task, slot):
                return Span(size, "run time")
            # These bytes cannot be among the file's constants, however equal those are.
            if slot is None or task.slots or start + (size or 1) > self._limit:
                return Span(size, "unknown slot")
            return Span(size, "unknown slot", (slot, start))
        section, start = buffer.section, buffer.offset + start
        if buffer.place in ("input", "output", "scratch"):
            return Span(size, "run time")
        if not section.offset:
            return Span(size, "stripped")
        if start + (size or 1) > section.size:
            return Span(size, "cut off" if self._is_bare else "out of bounds")
        if size is None:
            return Span(
                size, "unknown size", (str(section), start) if section in self.sections else None
            )
        start += section.offset
        if start + size > self.size:
            return Span(size, "cut off")
        self._ends[start] = max(self._ends.get(start, 0), start + size)
        return Span(size, start)
