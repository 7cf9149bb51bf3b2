"""The rules that find the kernel-DMA notch."""

from collections.abc import Iterator
from functools import lru_cache, partial, update_wrapper

from tdtools import notch, wording
from tdtools.programs.lint.pieces import suggest_split
from tdtools.programs.lint.rule import Problem, Rule, rule
from tdtools.programs.program import Task


@lru_cache(16)
def notch_rules(profile: notch.Profile) -> tuple[Rule, ...]:
    """Return both rules, with one chip's figures."""
    on, near = (
        update_wrapper(partial(check, profile), check)
        for check in (kernel_dma_notch, kernel_dma_near_notch)
    )
    return (
        rule("kernel-dma-notch", severity="error")(on),
        rule("kernel-dma-near-notch", severity="warning")(near),
    )


def kernel_dma_notch(profile: notch.Profile, task: Task) -> Iterator[Problem]:
    """A layer can run at a third of its speed on an M3, M4 or M4 Max, because its weights come to a
    multiple of 1 MiB per core.

    What goes wrong: Each of the 16 cores streams its share of a layer's weights, its lane, in
    64-byte lines. The prefetcher appears to count lines in 14 bits, so a whole number of MiB looks
    empty to it and it stops reading ahead. Results stay right. One such lane slows the whole task.

    Evidence: Eileen Yoon measured 17-19 GB/s in place of 45-60 on an M3 ("Getting 50 GB/s Back Out
    of the ANE", 2026), and others report the same on an M4. `tdtools explain chips` has what is
    known of each chip. Apple's compiler does emit such lanes. tdtools has timed nothing: its
    figures come from a model of others' measurements, all in fp16.

    Example: An fp16 layer of 2048 → 8192 channels has lanes of 8192 / 16 × 2048 × 2 = 0x200000
    bytes. On an M3 it takes an estimated 1,732 µs, of which 1,209 µs are lost.

    Fix: Split the layer so that no piece is in the notch, here into 2816 + 2816 + 2560 output
    channels; two halves would be 1 MiB each. `tdtools split` does this to a compiled program, a
    Core ML model or a PyTorch module.
    """
    lanes = task.lanes
    if lanes and (estimate := notch.estimate(lanes, profile)) and estimate.worst.on_notch:
        yield _notch_problem(task, estimate)


def kernel_dma_near_notch(profile: notch.Profile, task: Task) -> Iterator[Problem]:
    """A core's weight transfer is less than 16 KiB from a multiple of 1 MiB. An error, a warning
    or a note, by its estimated loss.

    What goes wrong: The slowdown of kernel-dma-notch fades over 256 lines of 64 bytes on either
    side. The finding is an error from half of the centre's loss, a warning below that, and a note
    where no loss is estimated, from about 190 lines on an M3.

    Evidence: On an M3, Eileen Yoon measured a recovery of 3.18 µs per line and MiB ("Getting
    50 GB/s Back Out of the ANE", 2026). In real files, Apple's compiler adds a look-up table to
    such a lane, which moves it off the centre but not out of the notch.

    Example: An fp16 layer of 2048 → 4096 channels, fused with a GELU, has lanes of 0x100080 bytes:
    2 lines above 1 MiB. On an M3 it takes an estimated 860 µs, of which 598 µs are lost.

    Fix: Split the layer, here into 2048 + 2048 output channels. Padding it by a few channels is
    not enough. A note needs no fix.
    """
    lanes = task.lanes
    if lanes and (estimate := notch.estimate(lanes, profile)) and estimate.worst.near_notch:
        yield _notch_problem(task, estimate)


def _notch_problem(task: Task, estimate: notch.Estimate) -> Problem:
    worst = estimate.worst
    channels = task.input_shape.channels, task.output_shape.channels
    return Problem(
        _message(channels, estimate, suggest_split(task, worst.profile), worst.profile),
        estimate.severity,
        {
            "lane_bytes": worst.lane_bytes,
            "laps": worst.laps,
            "distance_lines": worst.distance_lines,
            "lanes": list(estimate.cores),
            "lost_us": round(estimate.lost_us),
        },
    )


@lru_cache(1 << 12)
def _message(
    channels: tuple[int | None, int | None],
    estimate: notch.Estimate,
    pieces: tuple[int, ...] | None,
    profile: notch.Profile,
) -> str:
    worst = estimate.worst
    size, laps, distance = worst.lane_bytes, worst.laps, worst.distance_lines
    side = f"{wording.count(abs(distance), 'line')} {'above' if distance > 0 else 'below'}"
    lanes = (
        f"{wording.channels(*channels)}: {wording.count(len(estimate.cores), 'lane')} of"
        f" {size:#x} bytes, {side if distance else 'exactly'} {profile.laps_text(laps)}."
    )
    if profile.lap_us is None:
        return f"{lanes} No loss is estimated {profile.estimates_on}, which shows no dip there."
    if not estimate.lost_us:
        return f"{lanes} No loss is estimated {profile.estimates_on} at this distance, so leave it."
    loss = f"{wording.duration(estimate.lost_us)} of {wording.duration(estimate.time_us)}"
    clearance = wording.byte_size(2 * profile.notch_lines * notch.LINE_BYTES)
    advice = (
        f"Split the output channels into {wording.pieces(pieces)}."
        if pieces
        else f"Split the layer so that every lane is {clearance} or more from a multiple of"
        f" {profile.laps_text(1)}."
    )
    return f"{lanes} Estimated loss {profile.estimates_on}: {loss} per task. {advice}"
