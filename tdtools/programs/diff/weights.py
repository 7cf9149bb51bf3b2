"""Compares the weights that paired tasks read, one chunk at a time."""

import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, lru_cache
from hashlib import sha256
from itertools import zip_longest
from typing import NamedTuple

from tdtools import wording
from tdtools.errors import FormatError
from tdtools.files import CHUNK
from tdtools.programs.diff.align import Row
from tdtools.programs.diff.constants import Constants, Extent, Reader
from tdtools.programs.operations.constants import REASONS, Reason
from tdtools.programs.program import Program, Task, check_map_fits, slot_table_of

# The files to compare, each with the offset to read from.
_Starts = tuple[tuple[Constants, int], ...]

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


class WeightDiff(NamedTuple):
    """The comparison of weights. `tasks` lists only those that are not known to be the same.

    The counts are of tasks with weights. `errors` names the files that lack bytes which a file
    could hold, and so leaves out the tasks whose weights come at run time in every file. It also
    has the constants that no task was seen to read, if they are not the same.
    """

    tasks: tuple[TaskWeights, ...]
    same: int
    differing: int
    not_compared: int
    unpaired: int
    compared_bytes: int
    errors: tuple[FormatError, ...]


class _Unread(NamedTuple):
    """Up to a chunk of constants that no task was seen to read, without its trailing zeros."""

    offset: int
    size: int
    key: Hashable


class WeightComparer:
    """Compares rows of tasks. It remembers equal blocks, since procedures share their weights."""

    def __init__(self, programs: Sequence[Program], stack: ExitStack) -> None:
        self._files = [Constants(program, stack) for program in programs]
        self._is_same = lru_cache(1 << 14)(_is_same_block)
        self._checksum = lru_cache(1 << 16)(_checksum)
        self.checksum = cache(self._task_checksum)

    @cached_property
    def _file_of(self) -> dict[Task, Constants]:
        return {task: file for file in self._files for task in file.program.tasks}

    def _task_checksum(self, task: Task) -> int | None:
        """Return a number that tasks with the same weights share, or None if none are found."""
        file = self._file_of[task]
        spans = ((at, size) for size, at, _, _ in file.spans(task).values())
        sums = tuple([self._checksum(file, at, size) for at, size in spans if isinstance(at, int)])
        return hash(sums) if sums else None

    def compare(self, rows: Sequence[Row]) -> WeightDiff:
        """Compare the weights of each row. The rows must hold every task."""
        listed: list[TaskWeights] = []
        same = unpaired = compared_bytes = 0
        for row in rows:
            present = zip(self._files, row, strict=True)
            sides = {file: file.spans(task) for file, task in present if task}
            has_weights = any(span.is_certain for each in sides.values() for span in each.values())
            if len(sides) < 2 or not any(sides.values()):
                unpaired += has_weights
                continue
            entry = self._compare_row(row, sides)
            compared_bytes += entry.compared_bytes
            if entry.differing or entry.resized or entry.not_compared:
                listed.append(entry)
            else:
                same += has_weights
        differing = sum(bool(entry.differing or entry.resized) for entry in listed)
        not_compared = sum(bool(entry.not_compared) for entry in listed)
        # Bytes that could not be located are unread too, and one error says enough.
        errors = (*self._misfits(rows), *self._gaps(listed)) or tuple(self._unread_errors())
        return WeightDiff(
            tuple(listed), same, differing, not_compared, unpaired, compared_bytes, errors
        )

    @cached_property
    def _have_equal_constants(self) -> bool:
        """Whether every file has all its constants, in the same sections, with the same bytes."""
        outlines = {tuple((str(s), s.size) for s in file.sections) for file in self._files}
        if len(outlines) > 1 or not all(file.is_whole for file in self._files):
            return False
        return not any(
            _changed_bits(starts, min(CHUNK, sections[0].size - at))
            for sections in zip(*(file.sections for file in self._files), strict=True)
            for at in range(0, sections[0].size, CHUNK)
            for starts in [tuple(zip(self._files, (s.offset + at for s in sections), strict=True))]
        )

    def _misfits(self, rows: Sequence[Row]) -> Iterator[FormatError]:
        misfits = [file.program for file in self._files if check_map_fits(file.program.tasks)]
        if misfits and not (all(map(_are_identical, rows)) and self._have_equal_constants):
            cause = "some weights may not have been compared, since the register map does not fit"
            yield from (FormatError(cause, path=program.path) for program in misfits)

    def _gaps(self, entries: Iterable[TaskWeights]) -> Iterator[FormatError]:
        gaps: Counter[tuple[str, Reason]] = Counter()
        for entry in entries:
            present = zip(self._files, entry.tasks, entry.reasons, strict=True)
            reasons = [(file.program.path, reason) for file, task, reason in present if task]
            if any(reason != "run time" for _, reason in reasons):
                gaps.update({(path, reason): 1 for path, reason in reasons if reason})
        for (path, reason), tasks in gaps.items():
            cause = f"the weights of {wording.count(tasks, 'task')} were not compared"
            yield FormatError(f"{cause}: {REASONS[reason]}", path=path)

    def _unread_errors(self) -> Iterator[FormatError]:
        """Yield the first constants that no task was seen to read, and that are not the same."""
        starts = {tuple(at - s.offset for s, at, _ in file.unread()) for file in self._files}
        for pieces in zip_longest(*(_unread(file, len(starts) > 1) for file in self._files)):
            if len({piece and piece.key for piece in pieces}) == 1:
                continue
            if not self._have_equal_constants:
                for file, piece in zip(self._files, pieces, strict=True):
                    if piece:
                        what = f"{wording.byte_size(piece.size)} of weights"
                        cause = f"no task was seen to read {what}, in which the files differ"
                        yield FormatError(cause, piece.offset, file.program.path)
            return

    def _compare_row(self, row: Row, sides: dict[Constants, dict[Reader, Extent]]) -> TaskWeights:
        differing: dict[Reader, tuple[int, int]] = {}
        reasons: dict[Constants, Reason] = {}
        resized, not_compared, compared_bytes = [], [], 0
        for reader in sorted(set().union(*sides.values()), key=lambda r: (isinstance(r, str), r)):
            spans = {file: each[reader] for file, each in sides.items() if reader in each}
            first, *others = spans.values()
            is_in_all = len(spans) == len(sides)
            sizes = {span.size for span in spans.values() if span.size}
            if (len(sizes) > 1 or not is_in_all) and all(s.is_certain for s in spans.values()):
                resized.append(reader)
                continue
            has_one_address = is_in_all and first.address and all(s == first for s in others)
            if has_one_address and self._have_equal_constants:
                continue
            for file, span in spans.items():
                # An error must not hide behind weights that come at run time.
                if isinstance(span.at, str) and reasons.get(file) in (None, "run time"):
                    reasons[file] = span.at
            starts = tuple((file, s.at) for file, s in spans.items() if isinstance(s.at, int))
            if len(starts) < len(sides):
                not_compared.append(reader)
            if len(starts) > 1 and len(sizes) == 1:
                compared_bytes += (size := sizes.pop())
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


def _checksum(file: Constants, start: int, size: int) -> int:
    value = 0
    for chunk in file.chunks(start, start + size):
        value = zlib.crc32(chunk, value)
    return value


def _are_identical(row: Row) -> bool:
    """Return whether every program has this task, with the same bytes and the same slots."""
    return len({task and (task.raw, tuple(slot_table_of(task))) for task in row}) == 1


def _unread(file: Constants, have_moved: bool) -> Iterator[_Unread]:
    """Yield the constants that no task reads, apart from zeros, which are padding."""
    for gap, (_, start, end) in enumerate(file.unread()):
        for step, chunk in enumerate(file.chunks(start, end)):
            if data := chunk.rstrip(b"\0"):
                key = None if have_moved else gap, step, sha256(data).digest()
                yield _Unread(start + step * CHUNK, len(data), key)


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
