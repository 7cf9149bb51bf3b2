"""Pairs the tasks of several programs by what they do.

Each stage matches what it can, in order, and hands the gaps between its matches to the next: split
layers that have no equal, then equal tasks, those of one operation and shape, of one operation,
and last by position.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tdtools.comparing.splits import Split, find_splits
from tdtools.program import Program
from tdtools.program.signatures import signature_of
from tdtools.program.tasks import Task, descriptor_of

# One task per program, or None where a program lacks it.
Row = tuple[Task | None, ...]

# A longest common subsequence takes a bit of memory for each pair of tasks.
_SUBSEQUENCE_CELLS = 1 << 28


class Match(NamedTuple):
    """These positions on both sides pair one to one, unless they are a split."""

    ours: range
    theirs: range
    split: Split | None = None


Key = Callable[[Task], Hashable]
Stage = Callable[[Sequence[Task], Sequence[Task]], Iterable[Match]]


def align(programs: Sequence[Program], kind: Key, is_sweep: bool) -> tuple[list[Row], list[Split]]:
    """Return rows that hold every task once, and the splits. Equal tasks are of one `kind`.

    Each program is aligned with the rows of those before it.
    """
    stages: list[Stage] = [
        _by_split,
        partial(_by_key, kind),
        partial(_by_key, _operation_and_shapes),
        partial(_by_key, _operation),
        _by_position,
    ]
    rows: list[Row] = []
    splits: list[Split] = []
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
    """Pair procedures by name, and a last one left in each: `net` is another compiler's `main`."""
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
        if 1 < (block.a - i) * (block.b - j) <= _SUBSEQUENCE_CELLS:
            # Substitutions may have passed over equal tasks.
            for inner in LCSseq.editops(a[i : block.a], b[j : block.b]).as_matching_blocks()[:-1]:
                yield _run(i + inner.a, j + inner.b, inner.size)
        if block.size:
            yield _run(block.a, block.b, block.size)
        i, j = block.a + block.size, block.b + block.size


def _by_split(ours: Sequence[Task], theirs: Sequence[Task]) -> Iterator[Match]:
    positions = [[at for at, task in enumerate(side) if task.lanes] for side in (ours, theirs)]
    if len(positions[0]) == len(positions[1]):  # two layers that were halved are no split
        return
    layers = [ours[at] for at in positions[0]], [theirs[at] for at in positions[1]]
    matches = _by_key(_operation_and_shapes, *layers)
    pairs = [pair for match in matches for pair in zip(match.ours, match.theirs, strict=True)]
    for *spans, split in find_splits(*layers, pairs):
        a, b = (range(at[s[0]], at[s[-1]] + 1) for at, s in zip(positions, spans, strict=True))
        yield Match(a, b, split)


def _by_position(ours: Sequence[Task], theirs: Sequence[Task]) -> list[Match]:
    return [_run(0, 0, len(ours))] if len(ours) == len(theirs) else []


def _operation(task: Task) -> Hashable:
    signature = signature_of(descriptor_of(task))
    return signature.operator, signature.activation


def _operation_and_shapes(task: Task) -> Hashable:
    signature = signature_of(descriptor_of(task))
    return signature.operator, signature.activation, signature.input, signature.output


def _run(ours: int, theirs: int, size: int) -> Match:
    return Match(range(ours, ours + size), range(theirs, theirs + size))


def _shift(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
