"""Pairs the tasks of several programs by what they do.

Each stage matches what it can, in order, and hands the gaps between its matches to the next: split
layers that have no equal, then tasks of equal weights if those are compared, equal tasks, those of
one operation and shape, of one operation, and last by position.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from tdtools.notch.splits import Axis
from tdtools.programs.operations.words import Signature
from tdtools.programs.program import Program, Task

_MAX_PIECES = 256
# How many changed or inserted layers may lie just before a split, on each side; nearest first.
_SKIPS = sorted(product(range(4), repeat=2), key=sum)
# A longest common subsequence takes a bit of memory for each pair of tasks.
_MAX_SUBSEQUENCE_CELLS = 1 << 28

# One task per program, or None where a program lacks it.
Row = tuple[Task | None, ...]


class TaskSplit(NamedTuple):
    """A layer and its pieces, whose channels along `axis` add up to the layer's."""

    whole: Task
    pieces: tuple[Task, ...]
    axis: Axis


class Match(NamedTuple):
    """Positions on both sides that pair one to one, or that hold a split."""

    ours: range
    theirs: range
    split: TaskSplit | None = None


Key = Callable[[Task], Hashable]
Stage = Callable[[Sequence[Task], Sequence[Task]], Iterable[Match]]


def align(
    programs: Sequence[Program], kind: Key, is_sweep: bool, weights: Key | None = None
) -> tuple[list[Row], list[TaskSplit]]:
    """Return rows that hold every task once, and the splits. Equal tasks are of one `kind`.

    Each program is aligned with the rows of those before it. Tasks that read the same weights
    have one value of `weights`, which is None for those that read none.
    """
    stages: list[Stage] = [
        *(
            [partial(_by_new_split, weights), partial(_by_weights, kind, weights)]
            if weights
            else [_by_split]
        ),
        partial(_by_key, kind),
        partial(_by_key, _operation_and_shapes),
        partial(_by_key, _operation),
        _by_position,
    ]
    rows: list[Row] = []
    splits: list[TaskSplit] = []
    for first, *others in _same_procedures(programs):
        merged: list[Row] = [(task,) for task in first]
        for width, tasks in enumerate(others, 1):
            ours = [next(filter(None, row)) for row in merged]
            matches = list(_match(stages, ours, tasks))
            splits += [match.split for match in matches if match.split]
            merged = list(_merge(merged, width, tasks, matches))
        rows += merged
    # In a sweep, one file's D → 2·D may be another's 2·D → 4·D, so equal shapes mislead.
    if is_sweep and any(None in row for row in rows) and _have_same_operations(programs):
        return list(zip(*(program.tasks for program in programs), strict=True)), []
    return rows, splits


def _have_same_operations(programs: Sequence[Program]) -> bool:
    return len({tuple(map(_operation, program.tasks)) for program in programs}) == 1


def _same_procedures(programs: Sequence[Program]) -> list[list[Sequence[Task]]]:
    """Pair procedures by name. If each program has one left over, as `net` and `main`, pair it."""
    named = [{each.name: each.tasks for each in program.procedures} for program in programs]
    shared = [name for name in named[0] if all(name in procedures for procedures in named)]
    if all(len(procedures) == len(shared) + 1 for procedures in named):
        ours = next(name for name in named[0] if name not in shared)
        named = [{n if n in shared else ours: t for n, t in each.items()} for each in named]
    names = dict.fromkeys(name for procedures in named for name in procedures)
    return [[procedures.get(name, ()) for procedures in named] for name in names]


def _merge(
    rows: list[Row], width: int, tasks: Sequence[Task], matches: list[Match]
) -> Iterator[Row]:
    end = _run(len(rows), len(tasks), 0)
    ours = theirs = 0
    for match in [*matches, end]:
        if match.split:
            continue
        yield from ((*row, None) for row in rows[ours : match.ours.start])
        yield from ((None,) * width + (task,) for task in tasks[theirs : match.theirs.start])
        yield from ((*rows[i], tasks[j]) for i, j in zip(match.ours, match.theirs, strict=True))
        ours, theirs = match.ours.stop, match.theirs.stop


def _match(
    stages: Sequence[Stage],
    ours: Sequence[Task],
    theirs: Sequence[Task],
    origin: tuple[int, int] = (0, 0),
) -> Iterator[Match]:
    if not (stages and ours and theirs):
        return
    i = j = 0
    for a, b, split in stages[0](ours, theirs):
        yield from _match(
            stages[1:], ours[i : a.start], theirs[j : b.start], (origin[0] + i, origin[1] + j)
        )
        yield Match(_shift(a, origin[0]), _shift(b, origin[1]), split)
        i, j = a.stop, b.stop
    yield from _match(stages[1:], ours[i:], theirs[j:], (origin[0] + i, origin[1] + j))


def _by_key(key: Key, ours: Sequence[Task], theirs: Sequence[Task]) -> Iterator[Match]:
    numbers: dict[Hashable, int] = {}
    a, b = ([numbers.setdefault(key(t), len(numbers)) for t in side] for side in (ours, theirs))
    if a == b:
        yield from _by_position(ours, theirs)
        return
    if set(a).isdisjoint(b):
        return
    from rapidfuzz.distance import LCSseq, Levenshtein

    # Among repeated layers, the fewest edits with substitution keep a changed task in its place,
    # where a longest common subsequence would slide the whole run. Its time grows with the edits.
    i = j = 0
    for block in Levenshtein.editops(a, b, score_hint=64).as_matching_blocks():
        if 1 < (block.a - i) * (block.b - j) <= _MAX_SUBSEQUENCE_CELLS:
            # Substitutions may have passed over equal tasks.
            for inner in LCSseq.editops(a[i : block.a], b[j : block.b]).as_matching_blocks()[:-1]:
                yield _run(i + inner.a, j + inner.b, inner.size)
        if block.size:
            yield _run(block.a, block.b, block.size)
        i, j = block.a + block.size, block.b + block.size


def _by_weights(
    kind: Key, weights: Key, ours: Sequence[Task], theirs: Sequence[Task]
) -> Iterator[Match]:
    """Match by kind, but a task whose weights the other side has too only with such a task."""

    def keys(task: Task) -> list[Hashable]:
        if (own := weights(task)) is None:
            return []
        return [(own, kind(task)), (own, _operation_and_shapes(task))]

    a, b = ({key for task in side for key in keys(task)} for side in (ours, theirs))
    shared = a & b
    return _by_key(lambda t: next(filter(shared.__contains__, keys(t)), kind(t)), ours, theirs)


def _by_split(ours: Sequence[Task], theirs: Sequence[Task]) -> Iterator[Match]:
    positions = [[at for at, task in enumerate(side) if task.lanes] for side in (ours, theirs)]
    if len(positions[0]) == len(positions[1]):  # two layers that were halved are no split
        return
    layers = [ours[at] for at in positions[0]], [theirs[at] for at in positions[1]]
    matches = _by_key(_operation_and_shapes, *layers)
    pairs = [pair for match in matches for pair in zip(match.ours, match.theirs, strict=True)]
    for *spans, split in _find_splits(*layers, pairs):
        a, b = (range(at[s[0]], at[s[-1]] + 1) for at, s in zip(positions, spans, strict=True))
        yield Match(a, b, split)


def _by_new_split(weights: Key, ours: Sequence[Task], theirs: Sequence[Task]) -> Iterator[Match]:
    """Match splits, except where the other side has the weights of every piece as they are."""
    shared = set(map(weights, ours)) & set(map(weights, theirs)) - {None}
    for match in _by_split(ours, theirs):
        if match.split and not shared.issuperset(map(weights, match.split.pieces)):
            yield match


def _find_splits(
    ours: Sequence[Task], theirs: Sequence[Task], pairs: Sequence[tuple[int, int]]
) -> Iterator[tuple[range, range, TaskSplit]]:
    """Yield the splits among two lists of layers, with the positions that each covers in both.

    `pairs` aligns the layers of equal shape, but may take a piece for a neighbour that has its
    shape. So both lists are walked together, and `pairs` is used only to resynchronise them.
    """
    sides = ours, theirs
    signatures = [[task.op.signature for task in side] for side in sides]
    paired = [{pair[side] for pair in pairs} for side in (0, 1)]
    anchors = iter([*pairs, (len(ours), len(theirs))])

    def split_at(at: tuple[int, int]) -> tuple[range, range, TaskSplit] | None:
        for whole, cut in ((0, 1), (1, 0)):
            if at[whole] in paired[whole]:
                continue
            if found := _pieces(signatures[whole][at[whole]], signatures[cut], at[cut]):
                span, axis = found
                spans = {whole: range(at[whole], at[whole] + 1), cut: span}
                pieces = tuple(sides[cut][span.start : span.stop])
                return spans[0], spans[1], TaskSplit(sides[whole][at[whole]], pieces, axis)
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
    """Return what a split leaves unchanged. The activation may move, so it is left out."""
    return layer.operator, layer.input[1:], layer.output[1:], layer.weight_format


def _by_position(ours: Sequence[Task], theirs: Sequence[Task]) -> list[Match]:
    return [_run(0, 0, len(ours))] if len(ours) == len(theirs) else []


def _operation(task: Task) -> Hashable:
    signature = task.op.signature
    return signature.operator, signature.activation


def _operation_and_shapes(task: Task) -> Hashable:
    signature = task.op.signature
    return signature.operator, signature.activation, signature.input, signature.output


def _run(ours: int, theirs: int, size: int) -> Match:
    return Match(range(ours, ours + size), range(theirs, theirs + size))


def _shift(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
