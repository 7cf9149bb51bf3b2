"""Decides whether a task can be cut along its outputs, and where."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from math import gcd, lcm
from typing import NamedTuple

from tdtools import notch
from tdtools.notch.splits import MAX_PIECES, is_well_outside
from tdtools.programs.lint.pieces import suggest_split
from tdtools.programs.operations.lanes import LANE_LINE_BYTES, Kernel, whole_lines
from tdtools.programs.operations.ports import DRAM_LINE_BYTES, ELEMENT_BYTES, L2_LINE_BYTES, Operand
from tdtools.programs.program import Task


class UncuttableTaskError(Exception):
    """The reason why a task cannot be cut safely."""


class Piece(NamedTuple):
    """Some outputs of a layer. In each lane, `start` bytes of tiles lie before theirs."""

    first: int
    outputs: int
    start: int


def pieces_of(task: Task, profile: notch.Profile) -> tuple[Piece, ...]:
    """Return the fewest pieces of whole rounds that miss the notch. Raises UncuttableTaskError."""
    if reason := next(_obstacles(task), None):
        raise UncuttableTaskError(reason)
    kernel, result = task.op.kernel, task.op.result
    assert kernel
    # A piece must begin on a line, in the lanes and in the result.
    rounds = LANE_LINE_BYTES // gcd(kernel.tile_bytes(kernel.tile_size), LANE_LINE_BYTES)
    line = DRAM_LINE_BYTES if result.is_in_dram else L2_LINE_BYTES
    step = lcm(rounds * _round(kernel), line if result.is_transposed else result.interleave)
    return _pieces(kernel, step, suggest_split(task, profile), profile)


@lru_cache(1 << 10)
def _pieces(
    kernel: Kernel, step: int, advised: tuple[int, ...] | None, profile: notch.Profile
) -> tuple[Piece, ...]:
    for sizes in _candidates(kernel.outputs, step, advised):
        lanes = (lane_size(kernel, size, share) for size in {*sizes} for share in kernel.shares)
        if all(is_well_outside(lane, profile) for lane in lanes):
            tile = kernel.tile_bytes(kernel.tile_size)
            firsts = accumulate(sizes, initial=0)
            return tuple(
                Piece(first, size, first // _round(kernel) * tile)
                for first, size in zip(firsts, sizes, strict=False)
            )
    raise UncuttableTaskError(f"no cut at a multiple of {step} outputs clears the notch")


def _candidates(
    outputs: int, step: int, advised: tuple[int, ...] | None
) -> Iterator[Sequence[int]]:
    """Yield lint's pieces if they fit, and then more and more near-equal ones."""
    if advised and not any(size % step for size in advised[:-1]) and advised[-1] >= step:
        yield advised
    units, rest = divmod(outputs, step)
    for count in range(2, min(units, MAX_PIECES) + 1):
        size, larger = divmod(units, count)
        yield [(size + (n < larger)) * step + rest * (n == count - 1) for n in range(count)]


def _round(kernel: Kernel) -> int:
    """Return the outputs of one round, in which each group of cores gets a tile."""
    return kernel.tile_size * kernel.core_groups


@lru_cache(1 << 12)
def lane_size(kernel: Kernel, outputs: int, share: int) -> int:
    """Return the size of a lane, if the kernel had only so many outputs."""
    return whole_lines(kernel._replace(outputs=outputs).lane_bytes(share))


def result_offset(result: Operand, first: int) -> int:
    """Return how far into a result one of its task's output channels begins."""
    if result.is_transposed:
        return first * result.interleave * ELEMENT_BYTES[result.element_type or ""]
    return first // result.interleave * (result.strides or (0, 0))[1]


def _obstacles(task: Task) -> Iterator[str]:
    op, kernel, weights = task.op, task.op.kernel, task.op.weights
    yield from (each.reason for each in op.unknown)
    if not (kernel and weights and op.conv):
        yield "it is no convolution with weights"
        return
    if kernel.is_sparse:
        yield "its weights are sparse, so its lanes cannot be sliced"
    if kernel.groups > 1 or op.conv.is_depthwise:
        yield "it is a grouped or depthwise convolution"
    if kernel.ocg_stride or kernel.keeps_tile_size:
        yield "its weights lie in rounds with a stride, as those computed at run time do"
    if any(each.route == "l2_chain" for each in op.operands):
        yield "its source or its result is chained, and a chain joins only two tasks"
    if _overlap(op.sources[0], op.result):
        yield "its result overwrites its source, which the later pieces would still need"
    sizes = ((lane.size, lane.core // kernel.group_cores) for lane in op.lanes)
    if any(size != lane_size(kernel, kernel.outputs, share) for size, share in sizes):
        yield "its lanes hold more than its weights"


def _overlap(source: Operand, result: Operand) -> bool:
    """Say whether a result may lie on a source, or on the copy of it that stays in L2."""
    if not result.is_in_dram:
        spans = [(each.l2_offset, each.l2_footprint) for each in (source, result)]
    elif source.is_in_dram and _memory(source) == _memory(result):
        spans = [(each.section_offset, each.footprint) for each in (source, result)]
    else:
        return False
    (ours, our_bytes), (theirs, their_bytes) = spans
    return bool(our_bytes and their_bytes and -our_bytes.size < ours - theirs < their_bytes.size)


def _memory(operand: Operand) -> object:
    return operand.buffer.section if operand.buffer else operand.slot
