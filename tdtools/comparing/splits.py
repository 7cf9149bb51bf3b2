"""Recognises a layer that one program runs whole and another in pieces."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tdtools.planning.splits import Axis
from tdtools.program.tasks import Task, descriptor_of
from tdtools.program.work import Work, work_of

_MAX_PIECES = 256
_LOOKAHEAD = 4


class Split(NamedTuple):
    """The channels of `pieces` along `axis` add up to those of `whole`."""

    whole: Task
    pieces: tuple[Task, ...]
    axis: Axis


def find_splits(
    ours: Sequence[Task], theirs: Sequence[Task]
) -> Iterator[tuple[range, range, Split]]:
    """Splits of `ours` in `theirs`, in order, with the positions that each covers on both sides."""
    layers = [position for position, task in enumerate(theirs) if task.lanes]
    works = [work_of(descriptor_of(theirs[position])) for position in layers]
    cursor = 0
    for position, whole in enumerate(ours):
        if not whole.lanes:
            continue
        work = work_of(descriptor_of(whole))
        for start in range(cursor, min(cursor + _LOOKAHEAD, len(layers))):
            if found := _pieces(work, works[start : start + _MAX_PIECES]):
                count, axis = found
                cursor = start + count
                split = Split(whole, tuple(theirs[at] for at in layers[start:cursor]), axis)
                yield (
                    range(position, position + 1),
                    range(layers[start], layers[cursor - 1] + 1),
                    split,
                )
                break


def _pieces(whole: Work, candidates: Sequence[Work]) -> tuple[int, Axis] | None:
    """How many of the first candidates make up `whole`, if two or more do."""
    channels = whole.input.channels, whole.output.channels
    axis: Axis = "out" if candidates[0].input.channels == channels[0] else "in"
    cut, kept = (1, 0) if axis == "out" else (0, 1)
    missing = channels[cut] or 0
    for count, piece in enumerate(candidates, 1):
        sizes = piece.input.channels, piece.output.channels
        # An activation may move from the layer to the sum of its pieces.
        same_kind = piece.operation.split(" + ")[0] == whole.operation.split(" + ")[0]
        missing -= sizes[cut] or 0
        if not same_kind or sizes[kept] != channels[kept] or missing < 0:
            return None
        if missing == 0:
            return (count, axis) if count > 1 else None
    return None
