"""Recognises a layer that one program runs whole and another in pieces."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tdtools.notch.splits import Axis
from tdtools.program.signatures import Signature, signature_of
from tdtools.program.tasks import Task, descriptor_of

_MAX_PIECES = 256
# How many changed or inserted layers may lie just before a split, on each side; nearest first.
_SKIPS = sorted(product(range(4), repeat=2), key=sum)


class Split(NamedTuple):
    """The channels of `pieces` along `axis` add up to those of `whole`."""

    whole: Task
    pieces: tuple[Task, ...]
    axis: Axis


def find_splits(
    ours: Sequence[Task], theirs: Sequence[Task], pairs: Sequence[tuple[int, int]]
) -> Iterator[tuple[range, range, Split]]:
    """Yield the splits among two lists of layers, with the positions that each covers in both.

    `pairs` aligns the layers of equal shape, but may take a piece for a neighbour that has its
    shape. So both lists are walked in step, and `pairs` only finds the step again when it is lost.
    """
    sides = ours, theirs
    signatures = [[signature_of(descriptor_of(task)) for task in side] for side in sides]
    paired = [{pair[side] for pair in pairs} for side in (0, 1)]
    anchors = iter([*pairs, (len(ours), len(theirs))])

    def split_at(at: tuple[int, int]) -> tuple[range, range, Split] | None:
        for whole, cut in ((0, 1), (1, 0)):
            if at[whole] in paired[whole]:
                continue
            if found := _pieces(signatures[whole][at[whole]], signatures[cut], at[cut]):
                span, axis = found
                spans = {whole: range(at[whole], at[whole] + 1), cut: span}
                pieces = tuple(sides[cut][span.start : span.stop])
                return spans[0], spans[1], Split(sides[whole][at[whole]], pieces, axis)
        return None

    i = j = 0
    anchor = next(anchors)
    while i < len(ours) and j < len(theirs):
        if signatures[0][i] == signatures[1][j]:
            i, j = i + 1, j + 1
            continue
        while anchor[0] < i or anchor[1] < j or anchor == (i, j):
            anchor = next(anchors)
        last = min(anchor[0], len(ours) - 1), min(anchor[1], len(theirs) - 1)
        near = ((i + a, j + b) for a, b in _SKIPS if i + a <= last[0] and j + b <= last[1])
        if found := next(filter(None, map(split_at, near)), None):
            yield found
            i, j = found[0].stop, found[1].stop
        else:
            i, j = anchor


def _pieces(
    whole: Signature, candidates: Sequence[Signature], start: int
) -> tuple[range, Axis] | None:
    """Return the candidates from `start` on that make up `whole`, if two or more do."""
    channels = whole.input.channels, whole.output.channels
    axis: Axis = "out" if candidates[start].input.channels == channels[0] else "in"
    cut, kept = (1, 0) if axis == "out" else (0, 1)
    missing = channels[cut] or 0
    for position in range(start, min(start + _MAX_PIECES, len(candidates))):
        piece = candidates[position]
        sizes = piece.input.channels, piece.output.channels
        missing -= sizes[cut] or 0
        if sizes[kept] != channels[kept] or missing < 0 or _shared(piece) != _shared(whole):
            return None
        if missing == 0:
            return (range(start, position + 1), axis) if position > start else None
    return None


def _shared(layer: Signature) -> object:
    """Return what pieces share with their whole. An activation may move to their sum."""
    return layer.operator, layer.input[1:], layer.output[1:], layer.weight_format
