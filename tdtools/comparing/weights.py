"""Compares the bytes that the lanes of paired tasks read, one chunk at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Literal, NamedTuple

from tdtools import wording
from tdtools.comparing.alignment import Row
from tdtools.errors import FormatError, UsageError
from tdtools.files import CHUNK, Input, unreadable
from tdtools.program import Program
from tdtools.program.coverage import check_map_fits
from tdtools.program.lanes import weight_source
from tdtools.program.tasks import Task, buffers_of, descriptor_of

Reason = Literal["run time", "stripped", "cut off", "out of bounds", "unknown slot"]

# Why a file lacks the bytes of a lane.
REASONS: dict[Reason, str] = {
    "run time": "the weights are an input or are computed at run time",
    "stripped": "the file holds no weights",
    "cut off": "the file ends before the weights do",
    "out of bounds": "lanes reach past the end of their section",
    "unknown slot": "the file does not say where the weights lie",
}

# In every real bare h13 stream with constants, they are this slot's, and follow the last task.
_BARE_TARGET, _BARE_SLOT = "h13", 1
# They start on a multiple of 64 bytes if cut from a .hwx, and of 16 if cut from an .anec.
_BARE_ALIGNMENTS = (16, 64)
# For a smaller lane, reading the whole block around it would cost more than it can save.
_LARGE_LANE = CHUNK // 16


class TaskWeights(NamedTuple):
    """The lanes, by core, in which paired tasks do not read the same bytes, or may not.

    Lanes in `resized` differ in size or are not active in every task, so their bytes are not read.
    `reasons` says, for each program, why it lacks bytes of the lanes in `not_compared`.
    """

    tasks: Row
    differing: tuple[int, ...]
    resized: tuple[int, ...]
    not_compared: tuple[int, ...]
    reasons: tuple[Reason | None, ...]
    compared_bytes: int
    differing_bytes: int
    first_difference: int | None  # from the start of the first lane of `differing`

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
        comparer = _LaneComparer([_WeightFile(program, stack) for program in programs])
        for row in rows:
            if not any(task and task.lanes for task in row):
                continue
            if len(row) - row.count(None) < 2:
                unpaired += 1
                continue
            entry = comparer.compare(row)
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
        if any(reason != "run time" for _, reason in reasons):
            gaps.update({(path, reason): 1 for path, reason in reasons if reason})
    for (path, reason), tasks in gaps.items():
        cause = f"the weights of {wording.count(tasks, 'task')} were not compared"
        yield FormatError(f"{cause}: {REASONS[reason]}", path=path)


class _WeightFile:
    """A program's open file, which knows where in it a task's lanes lie."""

    def __init__(self, program: Program, stack: ExitStack) -> None:
        if program.reopen is None:
            raise UsageError(f"{program.path}: only a program from tdtools.load has weights")
        self._file: Input = stack.enter_context(program.reopen())
        try:
            self.size = self._file.size()
        except ValueError as error:
            cause = "its weights cannot be read, since its file has been closed"
            raise UsageError(f"{program.path}: {cause}") from error
        self._constants = _bare_constants(program)

    def read(self, offset: int, count: int) -> bytes:
        try:
            data = self._file.read(offset, count)
        except OSError as error:
            raise unreadable(self._file.name, error) from error
        if len(data) < count:
            raise FormatError("it was cut short while it was being read", offset, self._file.name)
        return data

    def lanes(self, task: Task) -> dict[int, tuple[int, int | Reason]]:
        """Return, by core, each lane's size with its offset in the file or why it has none."""
        slot, base = weight_source(descriptor_of(task)) or (None, 0)
        return {
            lane.core: (lane.size, self._locate(task, slot, base + lane.base, lane.size))
            for lane in task.lanes
            if lane.size
        }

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


def _bare_constants(program: Program) -> int | None:
    """Return where the constants of a bare stream begin, if that is beyond doubt."""
    if program.container != "bare" or program.target != _BARE_TARGET or program.errors:
        return None
    end = max(task.offset + task.size for task in program.tasks)
    starts = {end + -end % alignment for alignment in _BARE_ALIGNMENTS}
    return starts.pop() if len(starts) == 1 else None


# The files to compare, each with the offset to read from.
_Starts = tuple[tuple[_WeightFile, int], ...]


class _LaneComparer:
    """Compares rows of tasks. It remembers equal blocks, since procedures share their weights."""

    def __init__(self, files: Sequence[_WeightFile]) -> None:
        self._files = files
        self._is_same = lru_cache(1 << 14)(_is_same_block)

    def compare(self, row: Row) -> TaskWeights:
        sides = {file: file.lanes(t) for file, t in zip(self._files, row, strict=True) if t}
        differing: dict[int, tuple[int, int]] = {}
        reasons: dict[_WeightFile, Reason] = {}
        resized, not_compared, compared_bytes = [], [], 0
        for core in sorted(set().union(*sides.values())):
            lanes = {file: each.get(core, (0, 0)) for file, each in sides.items()}
            size, *other_sizes = {size for size, _ in lanes.values()}
            if other_sizes:
                resized.append(core)
                continue
            if lacking := {file: at for file, (_, at) in lanes.items() if isinstance(at, str)}:
                not_compared.append(core)
                reasons = lacking | reasons
            starts = tuple((file, at) for file, (_, at) in lanes.items() if isinstance(at, int))
            if len(starts) > 1:
                compared_bytes += size
                if found := self._differences(starts, size):
                    differing[core] = found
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
