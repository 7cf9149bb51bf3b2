"""The built-in rules. They know of a task only what any plugin can: its public interface."""

from collections.abc import Iterator
from functools import lru_cache

from tdtools import notch, wording
from tdtools.linting.rules import Problem, rule
from tdtools.notch.splits import suggest_split
from tdtools.program.lanes import Lane
from tdtools.program.tasks import Task


@rule("kernel-dma-notch", severity="error")
def kernel_dma_notch(task: Task) -> Iterator[Problem]:
    """A core's weight transfer is a multiple of 1 MiB, which the M3 and M4 stream at as little as a
    third of their speed.

    What goes wrong: Each of the 16 cores streams its share of a layer's weights, its lane, in
    64-byte lines. The prefetcher appears to count lines in 14 bits, so a whole number of MiB looks
    empty to it and it stops reading ahead. Results stay right. One such lane slows the whole task.

    Evidence: Eileen Yoon measured 17-19 GB/s in place of 45-60 on an M3 ("Getting 50 GB/s Back Out
    of the ANE", 2026), and others report the same on an M4. The M1 and M5 Max are reported
    unaffected, at second hand. Apple's compiler does emit such lanes. tdtools has timed nothing:
    its figures come from a model of her measurements, all in fp16.

    Example: An fp16 layer of 2048 → 8192 channels has lanes of 8192 / 16 × 2048 × 2 = 0x200000
    bytes. It takes an estimated 1,732 µs, of which 1,209 µs are lost.

    Fix: Split the layer so that no piece is in the notch, here into 2816 + 2816 + 2560 output
    channels; two halves would be 1 MiB each. `tdtools split` does this to a Core ML package.
    Then compile, lint and time it.
    """
    lanes = task.lanes
    if lanes and (estimate := notch.estimate(lanes)) and estimate.worst.on_notch:
        yield _notch_problem(task, estimate)


@rule("kernel-dma-near-notch", severity="warning")
def kernel_dma_near_notch(task: Task) -> Iterator[Problem]:
    """A core's weight transfer is less than 16 KiB from a multiple of 1 MiB. An error, a warning
    or a note, by its estimated loss.

    What goes wrong: The slowdown of kernel-dma-notch fades over 256 lines of 64 bytes on either
    side. The finding is an error from half of the centre's loss, a warning below that, and a note
    where no loss is estimated, from about 190 lines.

    Evidence: On an M3, Eileen Yoon measured a recovery of 3.18 µs a line for each MiB ("Getting
    50 GB/s Back Out of the ANE", 2026). In real files, Apple's compiler adds a look-up table to
    such a lane, which moves it off the centre but not out of the notch.

    Example: An fp16 layer of 2048 → 4096 channels, fused with a GELU, has lanes of 0x100080 bytes:
    2 lines above 1 MiB. It takes an estimated 860 µs, of which 598 µs are lost.

    Fix: Split the layer, here into 2048 + 2048 output channels. Padding it by a few channels is
    not enough. A note needs no fix.
    """
    lanes = task.lanes
    if lanes and (estimate := notch.estimate(lanes)) and estimate.worst.near_notch:
        yield _notch_problem(task, estimate)


@rule("kernel-dma-out-of-bounds", severity="error")
def kernel_dma_out_of_bounds(task: Task) -> Iterator[Problem]:
    """A lane reaches outside the weight section that its base slot points into.

    What goes wrong: The core would read something other than its weights. The rule is silent where
    the slot is a run-time tensor, scratch memory or unknown, and so for bare streams.

    Evidence: No real file seen does this. What the engine would do is not known.

    Example: Lane 15 starts at 0x3c00 and is 0x400 bytes long, in a section of 0x3f00 bytes.

    Fix: Compile the model again. If you edited the file, check kernel_dma.kernel_base, coeff_base
    and coeff_size. If Apple's compiler wrote it, tdtools misreads it: please report that, with the
    output of `tdtools strip`.
    """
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
    """A task writes an address that the register map does not name.

    What goes wrong: Nothing need be wrong with the program, but tdtools can show such a register
    only as a word. It is for those who extend the maps, so it runs only when selected.

    Evidence: Every real h13 task seen writes ten such addresses; no real task from h14 on does.

    Example: An h13 task writes 0x13840, which dump and diff show as unknown.0x13840.

    Fix: Name the register in a file of your own, and pass that with --schema.
    """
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
    return Problem(_message(_layer(task), estimate, suggest_split(task)), estimate.severity, data)


@lru_cache(1 << 12)
def _message(layer: str, estimate: notch.Estimate, pieces: tuple[int, ...] | None) -> str:
    size, laps, distance = estimate.worst
    side = f"{wording.count(abs(distance), 'line')} {'above' if distance > 0 else 'below'}"
    place = f"{side if distance else 'exactly'} {laps} MiB"
    lanes = f"{layer}: {wording.count(len(estimate.cores), 'lane')} of {size:#x} bytes, {place}."
    if estimate.severity == "note":
        return f"{lanes} No loss is estimated on an M3 at this distance, so leave it."
    loss = f"{wording.duration(estimate.lost_us)} of {wording.duration(estimate.time_us)}"
    advice = (
        f"Split the output channels into {wording.pieces(pieces)}."
        if pieces
        else "Split the layer so that every lane is 32 KiB or more from a multiple of 1 MiB."
    )
    return f"{lanes} Estimated loss on an M3: {loss} a task. {advice}"
