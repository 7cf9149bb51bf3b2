"""Turns a table of timings into a verdict, figures, and the sizes to time next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tdtools import wording
from tdtools.notch import CORES, LINE_BYTES
from tdtools.notch.profiles import NOTCH_LINES
from tdtools.timing.fit.curve import MAX_NOISE, Curve, fit_curve
from tdtools.timing.fit.detect import CONVINCING_ODDS, Notch, find_notch
from tdtools.timing.fit.result import (
    Fit,
    FitVerdict,
    Measurement,
    Role,
    Step,
    gb_per_second,
    lane_text,
    likeliest_period,
)
from tdtools.timing.fit.sizes import (
    FASTEST_GB_S,
    MIB,
    MILDEST_NOTCH,
    SMALL_BYTES,
    TOO_FAST_ADVICE,
    Mask,
    Sizes,
    merge_rows,
    stream_us,
)
from tdtools.timing.shapes import LANE_BYTES_PER_INPUT
from tdtools.timing.table import LeftOut, TimingTable

# A figure whose standard error is a larger fraction of it than this is not reported.
_MAX_ERROR = 0.25
# With a larger standard error than this, a figure may well be 10% off.
_ROUGH_ERROR = 0.07
# Within this many lines of the centre, a size has nearly all of the notch's loss.
_CENTRE_LINES = 32
# This far from a multiple of the period, a lane is well clear of the notch.
_CLEAR_OFFSET = 4 * NOTCH_LINES * LINE_BYTES
_CURVE_POINTS = 200


def fit_table(table: TimingTable) -> Fit:
    """Return what a table says of its chip."""
    sizes, left_out = merge_rows(table)
    notch = find_notch(sizes) if sizes.is_large.any() else None
    verdict, evidence, curve, used = _verdict(sizes, notch)
    for index in np.flatnonzero(~used).tolist():
        reason = _reason(sizes, index, curve, notch)
        left_out += [LeftOut(row.line, reason) for row in sizes.rows[index]]
    fit = Fit(
        table.path,
        table.chip or ("fitted" if table.path == "-" else Path(table.path).stem),
        verdict,
        evidence,
        points=sizes.count_rows(used),
        left_out=sorted([*table.left_out, *left_out]),
        measurements=list(_measurements(sizes, curve, used)),
        periods=notch.periods if notch and verdict == "affected" else (),
    )
    if curve:
        fit = _with_figures(fit, sizes, curve, notch)
    return replace(fit, suggestions=dict(_suggestions(fit, sizes, notch)))


def _verdict(sizes: Sizes, notch: Notch | None) -> tuple[FitVerdict, str, Curve | None, Mask]:
    """Return the verdict, its evidence, the curve, and the sizes that were fitted."""
    if notch and notch.odds >= CONVINCING_ODDS:
        return "affected", _dips_text(sizes, notch), notch.curve, notch.used
    if not sizes:
        return "unknown", "No row can be used.", None, sizes.is_large
    if not sizes.is_large.any():
        evidence = "No usable row has 8 MB of weights, and smaller layers cannot show the notch."
        return "unknown", evidence, None, sizes.is_large

    centred = sizes.position(MIB)[1] <= _CENTRE_LINES
    fast, slow = centred & sizes.is_fast, centred & sizes.is_slow
    if notch:
        evidence = f"{_dips_text(sizes, notch)} It may be a notch, but chance could explain it."
    elif fast.sum() > slow.sum():
        curve, used = fit_curve(sizes, np.ones(len(sizes), bool))
        if not (evidence := _doubt(sizes, curve, fast)):
            lanes = lane_text(*np.unique(sizes.position(MIB)[0][fast | (centred & used)]) * MIB)
            evidence = f"Layers with lanes of {lanes} are about as fast as the sizes beside them."
            return "no dip", evidence, curve, used
    elif slow.any():
        evidence = "Some layers at multiples of 1 MiB per lane are slow, but they show no pattern."
    elif centred.any():
        evidence = "The sizes where a notch would show have no close neighbour that is clear of it."
    else:
        evidence = "No size is at a multiple of 1 MiB per lane, where the known notch would show."
    if not sizes.is_clear.any():
        return "unknown", evidence, None, sizes.is_clear
    return "unknown", evidence, *fit_curve(sizes, sizes.is_clear | ~sizes.is_large)


def _doubt(sizes: Sizes, curve: Curve, fast: Mask) -> str:
    """Return why the fast sizes do not rule a notch out, or "" if they do."""
    longest = curve.mib_us * (1 + 2 * curve.errors.get("mib_us", 0))
    if gb_per_second(MIB, longest) > FASTEST_GB_S:
        return f"The times grow too little with size for any engine; {TOO_FAST_ADVICE}."
    # If the bandwidth is unknown, assume the fastest engine, on which a notch adds the least time.
    least = curve.task_us(sizes) if _has_bandwidth(curve) else stream_us(sizes.lane, FASTEST_GB_S)
    # The times of the mildest notch must lie two standard deviations above those measured.
    room = (curve.time_us(sizes) + (MILDEST_NOTCH - 1) * least) / sizes.time
    if curve.noise > MAX_NOISE:
        return f"The times scatter by {curve.noise:.0%}, which could hide a notch."
    if np.log(room[fast].max()) < 2 * sizes.scatter:
        return "Streaming may be so small a part of these calls that scatter could hide a notch."
    return ""


def _has_bandwidth(curve: Curve) -> bool:
    """Say whether the sizes determine a bandwidth that an engine could have."""
    is_determined = curve.errors.get("mib_us", np.inf) <= _MAX_ERROR
    return is_determined and gb_per_second(MIB, curve.mib_us) <= FASTEST_GB_S


def _dips_text(sizes: Sizes, notch: Notch) -> str:
    period = notch.periods[-1]
    lanes = lane_text(*np.unique(sizes.position(period)[0][notch.dips]) * period)
    factor = notch.curve.without_notch().ratios(sizes)[notch.dips].max()
    text = f"Layers with lanes of {lanes} take up to {factor:.1f} times as long as they should."
    if sizes.count_rows(notch.dips) == 1:
        text += " This rests on one row."
    if notch.assumes_halves:
        text += f" The split of {lane_text(period)} is taken to be into halves."
    return text


def _reason(sizes: Sizes, index: int, curve: Curve | None, notch: Notch | None) -> str:
    """Return why the rows of a size were not used."""
    if sizes.is_slow[index] and not sizes.warm_rows[index]:
        return "slow at the start of a series"
    is_dip = notch and notch.dips[index]
    if curve and _has_bandwidth(curve) and sizes.is_large[index] and not is_dip:
        ratio = curve.ratios(sizes)[index]
        if max(ratio, 1 / ratio) > curve.tolerance:
            return f"an outlier, at {ratio:.1f} times the fitted time"
    if sizes.is_slow[index]:
        return "slow beside the sizes around it"
    if not sizes.is_bandwidth_bound[index]:
        return "under 16 MB of weights, so much of the time is the call's"
    return "possibly on a notch, so no guide to the speed off it"


def _measurements(sizes: Sizes, curve: Curve | None, used: Mask) -> Iterator[Measurement]:
    in_notch = np.zeros(len(sizes), bool)
    if curve and curve.period:
        in_notch = sizes.position(curve.period)[1] < curve.reach
    for index, (first, *_) in enumerate(sizes.rows):
        role: Role = "on" if in_notch[index] else "clear"
        if not used[index]:
            role = "left out"
        shape = first.in_channels, first.out_channels, first.is_split, first.lane_bytes
        yield Measurement(first.series, *shape, float(sizes.time[index]), role)


def _with_figures(fit: Fit, sizes: Sizes, curve: Curve, notch: Notch | None) -> Fit:
    errors = {}

    def known(name: str, term: str, figure: float, digits: int) -> float | None:
        if not (error := curve.errors.get(term, np.inf)) <= _MAX_ERROR:
            return None
        errors[name] = round(error, 4)
        return round(figure, digits)

    fit = replace(fit, call_us=known("call_us", "call_us", curve.call_us, 1), errors=errors)
    if _has_bandwidth(curve):
        speed = known("bandwidth_gb_s", "mib_us", gb_per_second(MIB, curve.mib_us), 1)
        fit = replace(fit, bandwidth_gb_s=speed)
    if curve.step:
        tasks = (curve if curve.step.axis == "task" else curve.without_notch()).task_us(sizes)
        after = None if curve.step.axis == "order" else round(tasks[curve.step.sizes].min())
        fit = replace(fit, step=Step(round(curve.step_us), after))
    if notch and curve.period:
        speed = known("lap_us", "notch_mib_us", gb_per_second(MIB, curve.notch_mib_us), 2)
        fit = replace(fit, notch_bandwidth_gb_s=speed)
        # One slow row beside the notch could be an outlier that the slope was fitted to.
        on_slope = notch.dips & (sizes.position(curve.period)[1] >= _CENTRE_LINES / 4)
        if fit.period_bytes and sizes.warm_rows[on_slope].sum() >= 2:
            name = "recovery_us_per_line"
            recovery = known(name, name, curve.recovery_us_per_line, 3)
            fit = replace(fit, recovery_us_per_line=recovery)
    if fit.bandwidth_gb_s is None and fit.notch_bandwidth_gb_s is None:
        return fit
    scored = sizes.is_bandwidth_bound if sizes.is_bandwidth_bound.any() else sizes.is_large
    error = round(float(np.median(abs(1 / curve.ratios(sizes) - 1)[scored])), 4)
    return replace(fit, median_error=error, curve=_curve_points(fit, sizes, curve))


def _curve_points(fit: Fit, sizes: Sizes, curve: Curve) -> list[tuple[int, float]]:
    """Return the curve between the sizes, for an average series and the likeliest period."""
    first, last = sizes.rows[0][0], sizes.rows[-1][0]
    lanes = np.linspace(first.lane_bytes, last.lane_bytes, _CURVE_POINTS)
    if fit.periods:
        curve = replace(curve, period=(period := likeliest_period(fit.periods)))
        centres = period * np.arange(1, min(lanes[-1] // period, _CURVE_POINTS) + 2)
        reach = curve.reach * LINE_BYTES
        around = centres[:, None] + np.array([-1, -0.99, -0.5, 0, 0.5, 0.99, 1]) * reach
        lanes = np.union1d(lanes, around.clip(lanes[0], lanes[-1]))
    shapes = [first._replace(in_channels=int(lane) // 2, out_channels=CORES) for lane in lanes]
    task = curve.task_us(Sizes([[shape._replace(is_split=False)] for shape in shapes]))
    if fit.step and fit.step.after_us:
        task += fit.step.added_us * (task >= fit.step.after_us)
    times = (curve.call_us + task) * (1 + curve.drift * sizes.progress.mean())
    return list(zip(lanes.astype(int).tolist(), times.tolist(), strict=True))


def _suggestions(fit: Fit, sizes: Sizes, notch: Notch | None) -> Iterator[tuple[str, set[int]]]:
    """Yield each thing that is still to learn, with the input channels to time for it."""

    def inputs(lanes: Sequence[float], offsets: Sequence[int]) -> set[int]:
        return {round((lane + by) / LANE_BYTES_PER_INPUT) for lane in lanes for by in offsets}

    around = (-_CLEAR_OFFSET, 0, _CLEAR_OFFSET)
    if fit.verdict == "unknown":
        period = notch.periods[-1] if notch else MIB
        yield "whether there is a notch", inputs([MIB, 2 * MIB, period, 2 * period], around)
        return
    if fit.verdict == "no dip":
        if not np.any(sizes.is_fast & (sizes.position(2 * MIB)[1] <= _CENTRE_LINES)):
            yield "whether there is a notch with a longer period", inputs([2 * MIB], around)
    elif not fit.period_bytes:
        lanes = [_distinguishing_lane(period, fit.periods) for period in fit.periods[:-1]]
        yield "the period", inputs(lanes, (0, _CLEAR_OFFSET))
    if fit.periods and fit.errors.get("recovery_us_per_line", np.inf) > _ROUGH_ERROR:
        offsets = [lines * LINE_BYTES for lines in (-128, -64, 0, 32, 96)] + [_CLEAR_OFFSET]
        purpose = f"the recovery per line{' more exactly' if fit.recovery_us_per_line else ''}"
        yield purpose, inputs([_distinguishing_lane(fit.periods[-1], ())], offsets)
    figures = {"the bandwidth": fit.bandwidth_gb_s, "the cost of a call": fit.call_us}
    if missing := [name for name, figure in figures.items() if figure is None]:
        yield wording.listing(missing), inputs([MIB / 2, MIB, 2 * MIB, 4 * MIB], [_CLEAR_OFFSET])


def _distinguishing_lane(period: int, others: Sequence[int]) -> int:
    """Return the first multiple of a period that is large enough and fits no longer period."""
    longer = [other for other in others if other > period]
    lanes = range(period, 1 << 40, period)
    return next(n for n in lanes if n * CORES >= SMALL_BYTES and all(n % p for p in longer))
