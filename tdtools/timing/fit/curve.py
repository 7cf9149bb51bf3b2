"""Fits the cost model to sizes, with a robust loss and terms for drift, series and a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.linalg import orth
from scipy.ndimage import median_filter
from scipy.optimize import least_squares, nnls

from tdtools.notch.profiles import NOTCH_LINES
from tdtools.timing.fit.sizes import MIB, SLOW, Floats, Mask, Sizes

# Residuals are logarithms of time in units of this, so the loss flattens beyond a few times 5%.
_SCALE = 0.05
_MIN_NOISE, MAX_NOISE = 0.01, 0.15
# The standard deviations of the priors on the series' offsets and on the drift.
_SERIES_US, _SERIES_SCALE, _DRIFT_FRACTION, _DRIFT_US = 30, 0.02, 0.08, 150
_PRIOR_WIDTH = 190
_WIDTHS = (_PRIOR_WIDTH / 3, _PRIOR_WIDTH, _PRIOR_WIDTH * 2.5)
_SIZES_FOR_STEP, _DENSE_ROWS = 10, 24
# A step must lower the sum of squares by this many variances more than chance would.
_STEP_GAIN = 4
# The reported step follows the task's time, so a step of another kind must gain this much more.
_OTHER_STEP_GAIN = 4
# A slope that is cut off must fit better than a whole one by this much.
_CUTOFF_COST = 2
_FIGURES = ("call_us", "mib_us", "notch_mib_us", "recovery_us_per_line")
_EPSILON = 1e-3
_LOWER_BOUNDS = {"call_us": 0, "mib_us": 1e-3, "notch_mib_us": 1e-3, "width": 1, "drift": -0.9}

_Axis = Literal["task", "lane", "order"]


class StepLocation(NamedTuple):
    """The sizes that a step slows: those past a threshold of task time, lane size or run order."""

    axis: _Axis
    sizes: Mask


@dataclass(frozen=True, eq=False)
class Curve:
    """The cost model with its fitted parameters.

    `mib_us` is the time per MiB of lane off the notch, and `notch_mib_us` that at its centre. The
    loss falls to nothing `width` lines from the centre, unless it ends abruptly at `cutoff` lines.
    `step_us` is added to the sizes of `step`, and times grow by the fraction `drift` during a
    series. `series_scale` is a logarithm, and `errors` holds relative standard errors.
    """

    call_us: float
    mib_us: float
    period: float | None = None
    notch_mib_us: float = 0
    width: float = _PRIOR_WIDTH
    cutoff: float = np.inf
    step_us: float = 0
    step: StepLocation | None = None
    drift: float = 0
    series_us: Floats | float = 0
    series_scale: Floats | float = 0
    noise: float = _SCALE
    errors: dict[str, float] = field(default_factory=dict)

    @property
    def lap_us(self) -> float:
        return self.notch_mib_us * (self.period or 0) / MIB

    @property
    def recovery_us_per_line(self) -> float:
        return (self.notch_mib_us - self.mib_us) * (self.period or 0) / MIB / self.width

    @property
    def reach(self) -> float:
        """The distance from the centre, in lines, at which the loss ends."""
        return min(self.width, self.cutoff)

    @property
    def tolerance(self) -> float:
        """The factor by which a time may differ from the curve without being an outlier."""
        return max(SLOW, float(np.exp(4 * min(self.noise, MAX_NOISE))))

    def without_notch(self) -> Self:
        return replace(self, period=None)

    def task_us(self, sizes: Sizes) -> Floats:
        floor = self.mib_us * sizes.lane / MIB
        if self.period is None:
            return floor
        laps, distance = sizes.position(self.period)
        on_slope = self.lap_us - self.recovery_us_per_line * np.minimum(distance, self.width)
        return np.where(distance < self.reach, np.maximum(floor, laps * on_slope), floor)

    def time_us(self, sizes: Sizes) -> Floats:
        step = self.step_us * self.step.sizes if self.step else 0
        time = self.call_us + self.series_us + self.task_us(sizes) + step
        growth = np.exp(self.series_scale) * (1 + self.drift * sizes.progress)
        return np.asarray(np.maximum(time * growth, 1e-3))

    def ratios(self, sizes: Sizes) -> Floats:
        """Return each measured time as a multiple of the curve's."""
        return sizes.time / self.time_us(sizes)


def fit_curve(
    sizes: Sizes, usable: Mask, period: float | None = None, *, refine_period: bool = False
) -> tuple[Curve, Mask]:
    """Return the curve through the usable sizes, and the sizes that its final fit used."""
    terms = ["call_us", "mib_us"]
    starts = [_initial_curve(sizes, usable, period)]
    used = usable & sizes.is_large
    # In a sparse table, the few medium sizes would have too much leverage.
    if (
        sizes.count_rows(used) < _DENSE_ROWS
        and len({*sizes.lane[used & sizes.is_bandwidth_bound]}) >= 4
    ):
        used &= sizes.is_bandwidth_bound
    if period:
        terms += ["notch_mib_us", "width"]
        if refine_period:
            terms.append("period")
        distance = sizes.position(period)[1]
        if np.any((distance > 0) & (distance < max(_WIDTHS))):
            starts = [replace(starts[0], width=width) for width in _WIDTHS]
            # The cost model cuts the M3's slope off at 256 lines, which may follow the period.
            cutoffs = {NOTCH_LINES, round(NOTCH_LINES * period / MIB)}
            starts += [replace(starts[-1], cutoff=cutoff) for cutoff in sorted(cutoffs)]
    if sizes.count_rows(used) >= _DENSE_ROWS:
        terms.append("drift")
    drift = _drift_of_repeats(sizes)
    solved = [_solve(start, terms, sizes, used, drift) for start in starts]
    curve = min(solved, key=lambda each: each[1] + _CUTOFF_COST * (each[0].cutoff < np.inf))[0]
    if step := _find_step(curve, terms, sizes, used):
        terms.append("step_us")
        curve = _solve(replace(curve, step=step), terms, sizes, used, drift)[0]

    agrees = abs(np.log(curve.ratios(sizes))) <= np.log(curve.tolerance)
    # Small sizes improve the estimate of a call's cost, if they agree with the large ones.
    small = usable & ~used
    if small.any() and np.median(abs(np.log(curve.ratios(sizes)[small]))) < 3 * _SCALE:
        used = usable
    used = used & agrees if np.any(used & agrees) else used
    return _solve(curve, terms, sizes, used, drift)[0], used


def _drift_of_repeats(sizes: Sizes) -> tuple[float, float]:
    """Return the drift that the repeats of each size show, and its standard error."""
    # The second term absorbs a change in the cost of a call, which is not proportional.
    products, squares = np.zeros(2), np.diag([_SCALE / _DRIFT_FRACTION, _SCALE / _DRIFT_US]) ** 2
    for rows, progress, time in zip(sizes.rows, sizes.row_progress, sizes.time, strict=True):
        # Repeats that follow one another show how a size warms up, not how the run drifts.
        if progress[-1] - progress[0] >= 0.25:
            offsets = np.outer([1, 1 / time], progress - progress.mean())
            products += offsets @ np.log([row.time_us for row in rows])
            squares += offsets @ offsets.T
    inverse = np.linalg.inv(squares)
    return float(np.expm1(inverse[0] @ products)), _SCALE * float(inverse[0, 0]) ** 0.5


def _initial_curve(sizes: Sizes, usable: Mask, period: float | None) -> Curve:
    """Return a starting point that the slow sizes do not bias."""
    distance = sizes.position(period)[1] if period else np.full(len(sizes), np.inf)
    large = usable & sizes.is_large
    off = large & ~sizes.is_slow & (distance >= NOTCH_LINES)
    off = off if off.any() else large
    mib, time = sizes.lane / MIB, sizes.time
    call = nnls(np.column_stack([1 / time, mib / time])[off], np.ones(off.sum()))[0][0]
    call = float(min(call, time[off].min() / 2))
    rates = (time - call) / mib
    dips = large & sizes.is_slow & (distance < NOTCH_LINES)
    notch_rate = 0.0
    if dips.any():
        notch_rate = float(median_low(rates[dips & (distance <= np.median(distance[dips]))]))
    return Curve(call, float(median_low(rates[off])), period, notch_rate)


def _solve(
    start: Curve, terms: Sequence[str], sizes: Sizes, used: Mask, drift: tuple[float, float]
) -> tuple[Curve, float]:
    """Return the best curve near `start`, and its cost. `drift` is a prior's mean and SD."""
    series = int(sizes.series.max()) + 1 if np.ptp(sizes.series[used]) else 0
    points, named = int(used.sum()), len(terms)

    def curve_of(values: Floats) -> Curve:
        curve = replace(start, **dict(zip(terms, values.tolist(), strict=False)))
        if not series:
            return curve
        # Centred, so that the named terms are those of the average series.
        own = values[named:].reshape(2, -1)
        offsets, scales = (own - own.mean(axis=1, keepdims=True))[:, sizes.series]
        return replace(curve, series_us=_SERIES_US * offsets, series_scale=_SERIES_SCALE * scales)

    def residuals(values: Floats) -> Floats:
        curve = curve_of(values)
        priors = [(curve.drift - drift[0]) / drift[1], np.log(curve.width / _PRIOR_WIDTH) / 4]
        scaled = np.log(curve.ratios(sizes)[used]) / _SCALE
        return _cauchy(np.concatenate([scaled, values[named:], priors]))

    lowest = np.array([_LOWER_BOUNDS.get(term, -np.inf) for term in terms] + [-np.inf] * 2 * series)
    first = np.array([getattr(start, term) for term in terms] + [0] * 2 * series, float)
    solved = least_squares(
        residuals,
        np.maximum(first, lowest + 1e-3),
        bounds=(lowest, np.inf),
        x_scale="jac",
        ftol=1e-5,
        max_nfev=60,
    )
    noise = _noise(solved.fun[:points] * _SCALE, named)
    # The last row is the width's prior, which must not lower its standard error.
    jacobian = np.asarray(solved.jac)[:-1]
    jacobian[:points] *= _SCALE / noise
    information = jacobian.T @ jacobian + 1e-12 * np.eye(len(first))
    covariance = np.linalg.inv(information)[:named, :named]
    curve = curve_of(solved.x)
    errors = {}
    for figure in _FIGURES:
        if value := getattr(curve, figure):
            slopes = np.array([getattr(_perturbed(curve, term), figure) - value for term in terms])
            errors[figure] = float(abs(slopes @ covariance @ slopes) ** 0.5 / _EPSILON / abs(value))
    return replace(curve, noise=noise, errors=errors), solved.cost


def _perturbed(curve: Curve, term: str) -> Curve:
    return replace(curve, **{term: getattr(curve, term) + _EPSILON})


def _cauchy(residuals: Floats) -> Floats:
    """Return residuals whose squares are the Cauchy loss.

    SciPy's own `loss="cauchy"` gives outliers no curvature, and its first steps can leap to them.
    """
    return np.asarray(np.copysign(2 * np.sqrt(np.log1p((residuals / 2) ** 2)), residuals))


def _noise(residuals: Floats, terms: int) -> float:
    """Return the relative noise of a time. With few sizes it shrinks towards a prior of 5%."""
    freedom = max(len(residuals) - terms, 0)
    variance = (1.4826 * np.median(abs(residuals))) ** 2 * len(residuals) if freedom else 0
    return max(float(np.sqrt((variance + _SCALE**2) / (freedom + 1))), _MIN_NOISE)


def _find_step(curve: Curve, terms: Sequence[str], sizes: Sizes, used: Mask) -> StepLocation | None:
    """Return the place where times step up, or None without a step."""
    fitted = curve.time_us(sizes)
    effects = [_perturbed(curve, term).time_us(sizes) - fitted for term in terms]
    for series in np.unique(sizes.series[used]):
        effects += [sizes.series == series, (sizes.series == series) * fitted]
    axes: dict[_Axis, Floats] = {
        "task": curve.task_us(sizes),
        "lane": sizes.lane,
        "order": sizes.progress,
    }
    best, threshold = None, _STEP_GAIN
    for name, axis in axes.items():
        order = np.flatnonzero(used)[np.argsort(axis[used])]
        # The curve may follow one side of a step and miss the other, so a size is compared with
        # those next to it.
        ratios = curve.ratios(sizes)[order]
        local = median_filter(ratios, 9, mode="mirror")
        fits = abs(np.log(ratios / local)) <= np.log(curve.tolerance)
        if fits.sum() < _SIZES_FOR_STEP:
            continue
        order, weights = order[fits], 1 / (fitted[order] * local)[fits]
        gains = _step_gains(
            (sizes.time - fitted)[order] * weights,
            np.column_stack(effects)[order] * weights[:, None],
            weights,
        )
        gains[1:][np.diff(axis[order]) == 0] = 0
        if gains.max() > threshold:
            best = StepLocation(name, axis >= axis[order][gains.argmax()])
            threshold = gains.max() + _OTHER_STEP_GAIN
        elif not best:
            threshold = _STEP_GAIN + _OTHER_STEP_GAIN
    return best


def _step_gains(residuals: Floats, effects: Floats, step: Floats) -> Floats:
    """Return the variances that a step from each row on explains, beyond chance and `effects`."""

    def from_each_row(values: Floats) -> Floats:
        return np.cumsum(values[::-1], axis=0)[::-1]

    basis = orth(effects / np.maximum(np.linalg.norm(effects, axis=0), 1e-300), 1e-6)
    residuals = residuals - basis @ (basis.T @ residuals)
    length = from_each_row(step**2) - (from_each_row(step[:, None] * basis) ** 2).sum(axis=1)
    gains = np.maximum(from_each_row(step * residuals), 0) ** 2 / np.maximum(length, 1e-18)
    gains[:3] = gains[-2:] = 0
    freedom = max(len(step) - basis.shape[1] - 2, 1)
    variance = max((residuals @ residuals - gains.max()) / freedom, _MIN_NOISE**2)
    # With few degrees of freedom the variance is uncertain, so a gain counts for less.
    return np.asarray(freedom * np.log1p(gains / variance / freedom) - 2 * np.log(len(step)))
