"""The built-in rules. They know of a task only what any plugin can: its public interface."""

from collections.abc import Iterator
from functools import lru_cache

from tdtools import notch, wording
from tdtools.linting.rules import Problem, rule
from tdtools.planning.splits import suggest_split
from tdtools.program.lanes import Lane
from tdtools.program.tasks import Task


@rule("kernel-dma-notch", severity="error")
def kernel_dma_notch(task: Task) -> Iterator[Problem]:
    """A core's weight transfer is a multiple of 1 MiB, which M3 and M4 stream at a third of their
    speed."""
    estimate = notch.estimate(task.lanes)
    if estimate and estimate.worst.on_notch:
        yield _notch_problem(task, estimate)


@rule("kernel-dma-near-notch", severity="warning")
def kernel_dma_near_notch(task: Task) -> Iterator[Problem]:
    """A core's weight transfer is less than 16 KiB from a multiple of 1 MiB. Graded by its
    estimated loss."""
    estimate = notch.estimate(task.lanes)
    if estimate and estimate.worst.in_notch and not estimate.worst.on_notch:
        yield _notch_problem(task, estimate)


@rule("kernel-dma-out-of-bounds", severity="error")
def kernel_dma_out_of_bounds(task: Task) -> Iterator[Problem]:
    """A lane reaches outside the weight section that its base slot points into."""
    lanes = task.lanes
    if not lanes or (location := task.weight_location) is None:
        return
    section, offset = location
    excess = offset + _reach(lanes) - section.size
    if excess > 0:
        cores = [lane.core for lane in lanes if offset + lane.base + lane.size > section.size]
        yield Problem(
            f"{_layer(task)}: {wording.count(len(cores), 'lane')} would read past the end of"
            f" {section} ({section.size:#x} bytes), by up to {excess:#x} bytes. The file was"
            " damaged or edited, or tdtools misreads it: compile it again.",
            data={"lanes": cores, "section": str(section), "excess_bytes": excess},
        )


@rule("unknown-register", severity="warning", default=False)
def unknown_register(task: Task) -> Iterator[Problem]:
    """A task writes an address that the register map does not name."""
    if addresses := task.unknown_addresses:
        yield Problem(
            f"writes to {wording.count(len(addresses), 'unknown register')}:"
            f" {', '.join(map(hex, addresses))}. Name them in a --schema file.",
            data={"addresses": list(addresses)},
        )


NOTCH_RULES = (kernel_dma_notch, kernel_dma_near_notch)
RULES = (*NOTCH_RULES, kernel_dma_out_of_bounds, unknown_register)


@lru_cache(1 << 12)
def _reach(lanes: tuple[Lane, ...]) -> int:
    return max(lane.base + lane.size for lane in lanes)


def _layer(task: Task) -> str:
    channels = task.input_shape.channels, task.output_shape.channels
    return " → ".join("?" if size is None else str(size) for size in channels) + " channels"


def _notch_problem(task: Task, estimate: notch.Estimate) -> Problem:
    worst = estimate.worst
    data = worst._asdict() | {"lanes": list(estimate.cores), "lost_us": round(estimate.lost_us)}
    message = f"{_layer(task)}: {_diagnosis(estimate, suggest_split(task))}"
    return Problem(message, estimate.severity, data)


@lru_cache(1 << 12)
def _diagnosis(estimate: notch.Estimate, pieces: tuple[int, ...] | None) -> str:
    size, laps, distance = estimate.worst
    side = f"{wording.count(abs(distance), 'line')} {'above' if distance > 0 else 'below'}"
    place = f"{side if distance else 'exactly'} {laps} MiB"
    lanes = f"{wording.count(len(estimate.cores), 'lane')} of {size:#x} bytes, {place}."
    if estimate.severity == "note":
        return f"{lanes} No loss is estimated on an M3 at this distance, so leave it."
    loss = f"{wording.duration(estimate.lost_us)} of {wording.duration(estimate.time_us)}"
    advice = (
        f"Split the output channels into {wording.pieces(pieces)}."
        if pieces
        else "Split the layer so that every lane is 32 KiB or more from a multiple of 1 MiB."
    )
    return f"{lanes} Estimated loss on an M3: {loss} a task. {advice}"
