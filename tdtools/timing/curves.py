"""Fits the cost model to sizes, with a robust loss and with terms for what misleads a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low
from typing import Self

import numpy as np
from scipy.optimize import least_squares, nnls

from tdtools.notch import NOTCH_LINES
from tdtools.timing.sizes import MIB, SLOW, Floats, Mask, Sizes

# Residuals are logarithms of time in units of this, so the loss flattens beyond a few times 5%.
_SCALE = 0.05
_LEAST_NOISE, MOST_NOISE = 0.01, 0.15
# What is expected of the terms that the data may not settle.
_SERIES_US, _SERIES_SHARE, _DRIFT_SHARE = 30, 0.02, 0.1
_USUAL_WIDTH = 190
_WIDTHS = (_USUAL_WIDTH / 3, _USUAL_WIDTH, _USUAL_WIDTH * 2.5)
_SIZES_FOR_STEP, _DENSE = 10, 24
# A step must lower the sum of squares by this many variances, since every place is tried.
_STEP_GAIN = 14
_LOWEST = {"call_us": 0, "mib_us": 1e-3, "notch_mib_us": 1e-3, "width": 1, "drift": -0.9}


@dataclass(frozen=True, eq=False)
class Curve:
    """A time for every size.

    `mib_us` is the time per MiB of lane off the notch, and `notch_mib_us` that at its centre. The
    loss ends `width` lines from the centre. `step_us` is added to the sizes that are `stepped`, and
    times grow by the share `drift` during a series. `errors` holds relative standard errors.
    """

    call_us: float
    mib_us: float
    period: float | None = None
    notch_mib_us: float = 0
    width: float = _USUAL_WIDTH
    step_us: float = 0
    stepped: Mask | bool = False
    drift: float = 0
    series_us: Floats | float = 0
    series_share: Floats | float = 0
    noise: float = _SCALE
    errors: dict[str, float] = field(default_factory=dict)

    @property
    def lap_us(self) -> float:
        return self.notch_mib_us * (self.period or 0) / MIB

    @property
    def recovery_us_per_line(self) -> float:
        return (self.notch_mib_us - self.mib_us) * (self.period or 0) / MIB / self.width

    @property
    def tolerance(self) -> float:
        """The factor by which a time may miss the curve and still be no outlier."""
        return max(SLOW, float(np.exp(4 * min(self.noise, MOST_NOISE))))

    def without_notch(self) -> Self:
        return replace(self, period=None)

    def task_us(self, sizes: Sizes) -> Floats:
        floor = self.mib_us * sizes.lane / MIB
        if self.period is None:
            return floor
        laps, distance = sizes.place(self.period)
        on_slope = self.lap_us - self.recovery_us_per_line * np.minimum(distance, self.width)
        return np.where(distance < self.width, np.maximum(floor, laps * on_slope), floor)

    def time_us(self, sizes: Sizes) -> Floats:
        time = self.call_us + self.series_us + self.task_us(sizes) + self.step_us * self.stepped
        growth = np.exp(self.series_share) * (1 + self.drift * sizes.progress)
        return np.asarray(np.maximum(time * growth, 1e-3))

    def misses(self, sizes: Sizes) -> Floats:
        """Return each measured time as a multiple of the curve's."""
        return sizes.time / self.time_us(sizes)


def fit_curve(
    sizes: Sizes, usable: Mask, period: float | None = None, *, refine_period: bool = False
) -> tuple[Curve, Mask]:
    """Return the curve through the usable sizes, and the sizes that it rests on in the end."""
    terms = ["call_us", "mib_us"]
    starts = [_first_line(sizes, usable, period)]
    used = usable & sizes.is_large
    # In a sparse table, the few middling sizes would tilt the line more than they deserve.
    if sizes.count_rows(used) < _DENSE and len({*sizes.lane[used & sizes.is_ample]}) >= 4:
        used &= sizes.is_ample
    if period:
        terms += ["notch_mib_us", "width", *(["period"] if refine_period else [])]
        distance = sizes.place(period)[1]
        if np.any((distance > 0) & (distance < max(_WIDTHS))):
            starts = [replace(starts[0], width=width) for width in _WIDTHS]
    if used.sum() >= _DENSE:
        terms.append("drift")
    curve, _, jacobian = min(
        (_solve(start, terms, sizes, used) for start in starts), key=lambda solved: solved[1]
    )
    if (stepped := _find_step(curve, jacobian, sizes, used)) is not None:
        terms.append("step_us")
        curve = _solve(replace(curve, stepped=stepped), terms, sizes, used)[0]

    agrees = abs(np.log(curve.misses(sizes))) <= np.log(curve.tolerance)
    # Small sizes sharpen the cost of a call, but only where they bear the large ones out.
    small = usable & ~used
    if small.any() and np.median(abs(np.log(curve.misses(sizes)[small]))) < 3 * _SCALE:
        used = usable
    used = used & agrees if np.any(used & agrees) else used
    return _solve(curve, terms, sizes, used)[0], used


def _first_line(sizes: Sizes, usable: Mask, period: float | None) -> Curve:
    """Return a starting point that the slow sizes have not pulled up."""
    distance = sizes.place(period)[1] if period else np.full(len(sizes), np.inf)
    large = usable & sizes.is_large
    off = large & ~sizes.is_slow & (distance >= NOTCH_LINES)
    off = off if off.any() else large
    mib, time = sizes.lane / MIB, sizes.time
    call = nnls(np.column_stack([1 / time, mib / time])[off], np.ones(off.sum()))[0][0]
    call = float(min(call, time[off].min() / 2))
    rates = (time - call) / mib
    dips = large & sizes.is_slow & (distance < NOTCH_LINES)
    dips &= distance <= np.median(distance[dips]) if dips.any() else False
    notch_rate = median_low(rates[dips]) if dips.any() else 0
    return Curve(call, float(median_low(rates[off])), period, float(notch_rate))


def _solve(
    start: Curve, terms: Sequence[str], sizes: Sizes, used: Mask
) -> tuple[Curve, float, Floats]:
    """Return the best curve near `start`, its cost, and the Jacobian of its residuals."""
    series = int(sizes.series.max()) + 1 if np.ptp(sizes.series[used]) else 0
    points, named = int(used.sum()), len(terms)

    def curve_of(values: Floats) -> Curve:
        curve = replace(start, **dict(zip(terms, values.tolist(), strict=False)))
        if not series:
            return curve
        # Centred, so that the named terms are those of the average series.
        own = values[named:].reshape(2, -1)
        offsets, shares = (own - own.mean(axis=1, keepdims=True))[:, sizes.series]
        return replace(curve, series_us=_SERIES_US * offsets, series_share=_SERIES_SHARE * shares)

    def residuals(values: Floats) -> Floats:
        curve = curve_of(values)
        expected = [curve.drift / _DRIFT_SHARE, np.log(curve.width / _USUAL_WIDTH) / 4]
        misses = np.log(curve.misses(sizes)[used]) / _SCALE
        return _cauchy(np.concatenate([misses, values[named:], expected]))

    lowest = np.array([_LOWEST.get(term, -np.inf) for term in terms] + [-np.inf] * 2 * series)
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
    # The last row only steadies the width, and must not make it look measured.
    jacobian = np.asarray(solved.jac)[:-1]
    information = jacobian.T @ jacobian + 1e-12 * np.eye(len(first))
    spread = np.sqrt(abs(np.diag(np.linalg.inv(information)))) * noise / _SCALE
    errors = dict(zip(terms, (spread / np.maximum(abs(solved.x), 1e-9)).tolist(), strict=False))
    return replace(curve_of(solved.x), noise=noise, errors=errors), solved.cost, jacobian


def _cauchy(residuals: Floats) -> Floats:
    """Return residuals whose squares are the Cauchy loss.

    SciPy's own `loss="cauchy"` gives outliers no curvature, and its first steps can leap to them.
    """
    return np.asarray(np.copysign(2 * np.sqrt(np.log1p((residuals / 2) ** 2)), residuals))


def _noise(residuals: Floats, terms: int) -> float:
    """Return the relative noise of a time. With few sizes it leans on the usual 5%."""
    spare = max(len(residuals) - terms, 0)
    variance = (1.4826 * np.median(abs(residuals))) ** 2 * len(residuals) if spare else 0
    return max(float(np.sqrt((variance + _SCALE**2) / (spare + 1))), _LEAST_NOISE)


def _find_step(curve: Curve, jacobian: Floats, sizes: Sizes, used: Mask) -> Mask | None:
    """Return the sizes beyond the task time at which times step up, or None without a step."""
    residuals = np.log(curve.misses(sizes))[used]
    fits = abs(residuals) <= np.log(curve.tolerance)
    if fits.sum() < _SIZES_FOR_STEP:
        return None
    task = curve.task_us(sizes)
    order = np.argsort(-task[used][fits])
    tasks, residuals = task[used][fits][order], residuals[fits][order]
    effect = 1 / curve.time_us(sizes)[used][fits][order]
    # Each place is scored by what a step there explains beyond the terms that are already fitted.
    basis = np.linalg.qr(jacobian[: len(fits)][fits][order])[0]
    residuals -= basis @ (basis.T @ residuals)
    overlap = np.cumsum(effect * residuals)
    length = np.cumsum(effect**2) - (np.cumsum(effect[:, None] * basis, axis=0) ** 2).sum(axis=1)
    gains = np.maximum(overlap, 0) ** 2 / np.maximum(length, 1e-18)
    gains[:2] = gains[-3:] = 0
    gains[:-1][tasks[:-1] == tasks[1:]] = 0
    best = int(gains.argmax())
    variance = (residuals @ residuals - gains[best]) / max(len(tasks) - basis.shape[1] - 2, 1)
    if gains[best] < _STEP_GAIN * max(variance, _LEAST_NOISE**2):
        return None
    return np.asarray(task >= tasks[best])
