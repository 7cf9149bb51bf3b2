"""Checks a split on its operations, before it is written."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from tdtools import notch
from tdtools.errors import BuildError
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.lint.rule import Finding
from tdtools.programs.operations.operation import Operation
from tdtools.programs.operations.ports import Operand
from tdtools.programs.program import Program, Task
from tdtools.programs.split.pieces import result_offset
from tdtools.programs.split.weights import Lanes, Relayout, Relayouts, operands_read


def check_split(
    old: Program,
    wholes: Sequence[Task],
    relayouts: Relayouts,
    profile: notch.Profile,
    new: Program,
    findings: Iterable[Finding],
) -> None:
    """Raise BuildError unless `new` computes what `old` does. Its tasks are parts of `wholes`."""
    groups: dict[Task, list[Operation]] = {}
    for whole, task in zip(wholes, new.tasks, strict=True):
        groups.setdefault(whole, []).append(task.op)
    for whole, pieces in groups.items():
        if fault := next(_faults(whole.op, pieces, relayouts, profile), None):
            raise BuildError(f"task {whole.index} would {fault}, so nothing was written")
    caused = {(e.rule, None if e.task is None else wholes[e.task].index): e for e in findings}
    known = {(each.rule, each.task) for each in validity_findings(old)} if caused else set()
    if finding := next((caused[key] for key in caused if key not in known), None):
        raise BuildError(
            f"the split would cause {finding.rule}, so nothing was written: {finding.message}"
        )


def _faults(
    whole: Operation,
    pieces: Sequence[Operation],
    relayouts: Relayouts,
    profile: notch.Profile,
) -> Iterator[str]:
    first, is_cut = 0, len(pieces) > 1
    for piece in pieces:
        if piece.steps != whole.steps or (is_cut and piece.unknown):
            yield "compute something else"
        for ours, theirs in zip(operands_read(whole), operands_read(piece), strict=True):
            if not _is_same_source(ours, theirs, relayouts):
                yield f"read another {ours.port}"
        distance = result_offset(whole.result, first) if first else 0
        offset = whole.result.offset + distance
        if (piece.result.offset, piece.result.slot) != (offset, whole.result.slot):
            yield "write its result elsewhere"
        first += piece.kernel.outputs if piece.kernel else 0
        if is_cut and (estimate := notch.estimate(piece.lanes, profile)) and estimate.severity:
            yield "stay in the notch"
    if whole.kernel and first != whole.kernel.outputs:
        yield "lose outputs"
    if whole.weights:
        relayout = relayouts.get(whole.weights.buffer and whole.weights.buffer.section)
        header = whole.kernel.header_bytes if whole.kernel and is_cut else 0
        if not _are_same_weights(_placed(whole), tuple(map(_placed, pieces)), header, relayout):
            yield "read other weights"


def _is_same_source(old: Operand, new: Operand, relayouts: Relayouts) -> bool:
    if (old.route, new.route) == ("dma_alt", "l2"):
        return (old.l2_offset, old.l2_footprint) == (new.offset, new.footprint)
    start = new.section_offset
    if old.buffer and (relayout := relayouts.get(old.buffer.section)):
        start = next(relayout.origin(start, 1), range(start, start)).start
    is_alike = (old.slot, old.route, old.footprint) == (new.slot, new.route, new.footprint)
    return is_alike and start == old.section_offset


def _placed(op: Operation) -> tuple[int, Lanes]:
    """Return a task's lanes, and where in their section they count from."""
    assert op.weights
    return op.weights.section_offset, op.lanes


@lru_cache(1 << 10)
def _are_same_weights(
    whole: tuple[int, Lanes],
    pieces: tuple[tuple[int, Lanes], ...],
    header: int,
    relayout: Relayout | None,
) -> bool:
    """Say whether each core gets its old tiles in order, and its old header in each piece."""
    start, lanes = whole
    for index, (_, base, size) in enumerate(lanes):
        reached = start + base + header
        for offset, own in pieces:
            first, length = offset + own[index].base, own[index].size
            parts = (
                list(relayout.origin(first, length)) if relayout else [range(first, first + length)]
            )
            expected = [
                range(start + base, start + base + header),
                range(reached, reached + length - header),
            ]
            if _joined(parts) != _joined(expected):
                return False
            reached += length - header
        if reached != start + base + size:
            return False
    return True


def _joined(parts: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for part in filter(None, parts):
        is_next = joined and joined[-1].stop == part.start
        joined.append(range(joined.pop().start if is_next else part.start, part.stop))
    return joined
