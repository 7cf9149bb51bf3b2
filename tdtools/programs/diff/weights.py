"""Compares the weights that paired tasks read, one chunk at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Literal, NamedTuple

from tdtools import wording
from tdtools.errors import FormatError, UsageError
from tdtools.files import CHUNK, Input, unreadable
from tdtools.programs.diff.align import Row
from tdtools.programs.flow.ports import ports_of
from tdtools.programs.lanes import weight_source
from tdtools.programs.program import Program, Task, buffers_of, check_map_fits, descriptor_of

Reason = Literal["run time", "stripped", "cut off", "out of bounds", "unknown slot", "unknown size"]
# What reads weights: a lane, by its core, or a source that is a constant, by its port's name.
Reader = int | str

# Each reader's size, with its offset in the file or why it has none.
_Spans = dict[Reader, tuple[int, int | Reason]]
# The files to compare, each with the offset to read from.
_Starts = tuple[tuple["_WeightFile", int], ...]

# Why the bytes of a reader cannot be found.
REASONS: dict[Reason, str] = {
    "run time": "the weights are an input or are computed at run time",
    "stripped": "the file holds no weights",
    "cut off": "the file ends before the weights do",
    "out of bounds": "they reach past the end of their section",
    "unknown slot": "the file does not say where the weights lie",
    "unknown size": "the size of this constant cannot be worked out",
}
# These are not errors in a file, so they do not set the exit status.
_NOT_ERRORS = ("run time", "unknown size")

# In every real bare h13 stream with constants, they are this slot's, and follow the last task.
_BARE_TARGET, _BARE_SLOT = "h13", 1
# They start on a multiple of 64 bytes if cut from a .hwx, and of 16 if cut from an .anec.
_BARE_ALIGNMENTS = (16, 64)
# For a smaller lane, reading the whole block around it would cost more than it can save.
_LARGE_LANE = CHUNK // 16


class TaskWeights(NamedTuple):
    """The lanes and sources in which paired tasks do not read the same weights, or may not.

    Those in `resized` differ in size or are not used by every task, so their bytes are not read.
    `reasons` says, for each program, why it lacks bytes of those in `not_compared`.
    """

    tasks: Row
    differing: tuple[Reader, ...]
    resized: tuple[Reader, ...]
    not_compared: tuple[Reader, ...]
    reasons: tuple[Reason | None, ...]
    compared_bytes: int
    differing_bytes: int
    first_difference: int | None  # from the start of the first of `differing`

    @property
    def indices(self) -> tuple[int | None, ...]:
        return tuple(task.index if task else None for task in self.tasks)


class Weights(NamedTuple):
    """The comparison of weights. `tasks` lists only those that are not known to be the same.

    The counts are of tasks with weights. `errors` names the files that lack bytes which a file
    could hold, and so leaves out the tasks whose weights come at run time in every file.
    """

    tasks: tuple[TaskWeights, ...]
    same: int
    differing: int
    not_compared: int
    unpaired: int
    compared_bytes: int
    errors: tuple[FormatError, ...]


def compare_weights(programs: Sequence[Program], rows: Iterable[Row]) -> Weights:
    """Compare the weights of each row of tasks, reading them from the programs' files."""
    listed: list[TaskWeights] = []
    same = unpaired = compared_bytes = 0
    with ExitStack() as stack:
        files = [_WeightFile(program, stack) for program in programs]
        comparer = _WeightComparer(files)
        for row in rows:
            sides = {file: file.spans(task) for file, task in zip(files, row, strict=True) if task}
            if not any(sides.values()):
                continue
            if len(sides) < 2:
                unpaired += 1
                continue
            entry = comparer.compare(row, sides)
            compared_bytes += entry.compared_bytes
            if entry.differing or entry.resized or entry.not_compared:
                listed.append(entry)
            else:
                same += 1
    differing = sum(bool(entry.differing or entry.resized) for entry in listed)
    not_compared = sum(bool(entry.not_compared) for entry in listed)
    errors = tuple(_errors(programs, listed))
    return Weights(tuple(listed), same, differing, not_compared, unpaired, compared_bytes, errors)


def _errors(programs: Sequence[Program], entries: Iterable[TaskWeights]) -> Iterator[FormatError]:
    for program in programs:
        if check_map_fits(program.tasks):
            cause = "some weights may not have been compared, since the register map does not fit"
            yield FormatError(cause, path=program.path)
    gaps: Counter[tuple[str, Reason]] = Counter()
    for entry in entries:
        present = zip(programs, entry.tasks, entry.reasons, strict=True)
        reasons = [(program.path, reason) for program, task, reason in present if task]
        if any(reason not in _NOT_ERRORS for _, reason in reasons):
            gaps.update({(path, reason): 1 for path, reason in reasons if reason})
    for (path, reason), tasks in gaps.items():
        cause = f"the weights of {wording.count(tasks, 'task')} were not compared"
        yield FormatError(f"{cause}: {REASONS[reason]}", path=path)


class _WeightFile:
    """A program's open file, in which it locates each task's weights."""

    def __init__(self, program: Program, stack: ExitStack) -> None:
        if program.reopen is None:
            raise UsageError(f"{program.path}: only a program from tdtools.load has weights")
        self._file: Input = stack.enter_context(program.reopen())
        try:
            self.size = self._file.size()
        except ValueError as error:
            cause = "its weights cannot be read, since its file has been closed"
            raise UsageError(f"{program.path}: {cause}") from error
        is_bare = program.container == "bare" and program.target == _BARE_TARGET
        self._bare_slot = _BARE_SLOT if is_bare else None
        self._constants = self._find_constants(program) if is_bare else None

    def _find_constants(self, program: Program) -> int | None:
        """Return where the constants of a bare stream begin, or None if that is ambiguous."""
        if program.errors:
            return None
        end = program.tasks[-1].offset + program.tasks[-1].size
        starts = {end + -end % alignment for alignment in _BARE_ALIGNMENTS}
        if any(self._file.read(end, min(starts) - end)):
            return end  # padding would be zeros
        return starts.pop() if len(starts) == 1 else None

    def read(self, offset: int, count: int) -> bytes:
        try:
            data = self._file.read(offset, count)
        except OSError as error:
            raise unreadable(self._file.name, error) from error
        if len(data) < count:
            raise FormatError("it was cut short while it was being read", offset, self._file.name)
        return data

    def spans(self, task: Task) -> _Spans:
        """Return what a task's lanes read, and then its sources that lie among the weights."""
        descriptor, spans = descriptor_of(task), _Spans()
        if lanes := [lane for lane in task.lanes if lane.size]:
            slot, base = weight_source(descriptor) or (None, 0)
            for lane in lanes:
                spans[lane.core] = lane.size, self._locate(task, slot, base + lane.base, lane.size)
        for port in ports_of(descriptor)[:-1]:
            if port.slot is None or not self._holds_weights(task, port.slot):
                continue
            if port.dram is None:
                spans[port.name] = 0, "unknown size"
            else:
                start, size = sum(descriptor.read(b) or 0 for b in port.dram_bases), port.dram.size
                spans[port.name] = size, self._locate(task, port.slot, start, size)
        return spans

    def _holds_weights(self, task: Task, slot: int) -> bool:
        buffer = buffers_of(task).get(slot)
        return buffer.place == "weights" if buffer else slot == self._bare_slot

    def _locate(self, task: Task, slot: int | None, start: int, size: int) -> int | Reason:
        if slot == _BARE_SLOT and self._constants is not None:
            if self.size <= self._constants:
                return "stripped"
            start += self._constants
        elif slot is None or (buffer := buffers_of(task).get(slot)) is None:
            return "unknown slot"
        elif buffer.place in ("input", "output", "scratch"):
            return "run time"
        elif not buffer.section.offset:
            return "stripped"
        elif buffer.offset + start + size > buffer.section.size:
            return "out of bounds"
        else:
            start += buffer.section.offset + buffer.offset
        return start if start + size <= self.size else "cut off"


class _WeightComparer:
    """Compares rows of tasks. It remembers equal blocks, since procedures share their weights."""

    def __init__(self, files: Sequence[_WeightFile]) -> None:
        self._files = files
        self._is_same = lru_cache(1 << 14)(_is_same_block)

    def compare(self, row: Row, sides: dict[_WeightFile, _Spans]) -> TaskWeights:
        differing: dict[Reader, tuple[int, int]] = {}
        reasons: dict[_WeightFile, Reason] = {}
        resized, not_compared, compared_bytes = [], [], 0
        for reader in sorted(set().union(*sides.values()), key=lambda r: (isinstance(r, str), r)):
            spans = {file: each.get(reader, (0, 0)) for file, each in sides.items()}
            size, *other_sizes = {size for size, _ in spans.values()}
            if other_sizes:
                resized.append(reader)
                continue
            if lacking := {file: at for file, (_, at) in spans.items() if isinstance(at, str)}:
                not_compared.append(reader)
                reasons = lacking | reasons
            starts = tuple((file, at) for file, (_, at) in spans.items() if isinstance(at, int))
            if len(starts) > 1:
                compared_bytes += size
                if found := self._differences(starts, size):
                    differing[reader] = found
        return TaskWeights(
            row,
            tuple(differing),
            tuple(resized),
            tuple(not_compared),
            tuple(map(reasons.get, self._files)),
            compared_bytes,
            sum(count for _, count in differing.values()),
            next((first for first, _ in differing.values()), None),
        )

    def _differences(self, starts: _Starts, size: int) -> tuple[int, int] | None:
        """Return the offset of the first byte that differs, and the count of those that do."""
        first, count = None, 0
        origin = starts[0][1]
        for block in range(-(origin % CHUNK), size, CHUNK):
            if size >= _LARGE_LANE and self._is_same(_moved(starts, block)):
                continue
            offset = max(block, 0)
            length = min(block + CHUNK, size) - offset
            changed = _changed_bits(_moved(starts, offset), length)
            count += len(changed) - changed.count(0)
            if changed and first is None:
                first = offset + length - len(changed.lstrip(b"\0"))
        return None if first is None else (first, count)


def _moved(starts: _Starts, by: int) -> _Starts:
    return tuple([(file, start + by) for file, start in starts])


def _is_same_block(starts: _Starts) -> bool:
    """Return whether every file has a whole block here, and the same one."""
    if any(not 0 <= start <= file.size - CHUNK for file, start in starts):
        return False
    blocks = (file.read(start, CHUNK) for file, start in starts)
    return all(map(next(blocks).__eq__, blocks))


def _changed_bits(starts: _Starts, length: int) -> bytes:
    """Return the bits in which any file differs from the first, or b"" if there are none."""
    chunks = (file.read(start, length) for file, start in starts)
    ours, bits = next(chunks), 0
    for theirs in chunks:
        if theirs != ours:
            bits |= int.from_bytes(ours, "little") ^ int.from_bytes(theirs, "little")
    return bits.to_bytes(length, "little") if bits else b""
