"""Computes the odds that the slow sizes lie at the multiples of a period, rather than by chance."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import log
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from tdtools.notch import LINE_BYTES
from tdtools.notch.profiles import NOTCH_LINES
from tdtools.timing.fit.curve import MAX_NOISE, Curve, fit_curve
from tdtools.timing.fit.sizes import MIB, SLOW, Floats, Mask, Sizes

_MIN_PERIOD, _MAX_PERIOD = MIB // 8, 8 * MIB
# One slow row usually gives odds of at most 1 / _CHANCE, which is not enough.
CONVINCING_ODDS, SUSPICIOUS_ODDS = 25, 2

# The probability that a row is slow for no reason, and the same at the start of a series.
_CHANCE, _CHANCE_AT_START = 0.05, 0.25
# That probability is far smaller in a long table with little noise and no other slow row.
_CHANCE_IF_STEADY, _STEADY_SIZES, _STEADY_NOISE = 0.005, 24, 0.025
# Of the rows that are slow by chance, this share is taken to look like the notch of known chips:
# several laps, each with a time in this range.
_SHARE_LIKE_KNOWN, _KNOWN_LAP_US = 0.2, (500, 1100)
# The rows near one multiple may share a cause, so together they give no more than these odds.
_MAX_LOG_ODDS_PER_LAP = log(1000)
# The distances from the centre, in lines, up to which a notch may make every size slow.
_REACHES = (4, 32, 64, 128)
# The round periods: a small odd number times a power of two.
_ROUND = sorted(
    odd << shift
    for odd in range(1, 16, 2)
    for shift in range(13, 24)
    if _MIN_PERIOD <= odd << shift <= _MAX_PERIOD
)
_MAX_SEED_SIZES, _MAX_FITS = 24, 3


class Notch(NamedTuple):
    """The best curve with a notch.

    `periods` fit equally well, in ascending order, and `dips` are the sizes that support them.
    `assumes_halves` says that a shorter period was ruled out only by a split layer.
    """

    odds: float
    curve: Curve
    used: Mask
    periods: Sequence[int]
    dips: Mask
    assumes_halves: bool


def find_notch(sizes: Sizes) -> Notch | None:
    """Return the likeliest notch, or None if the sizes give no reason to suspect one."""
    dips = sizes.is_slow & sizes.is_large & ~sizes.is_split
    priors = _priors(sizes, dips)
    chances = np.full(len(sizes), _CHANCE)
    scores = {
        period: prior + _log_odds(sizes, period, dips, sizes.is_fast, chances)
        for period, prior in priors.items()
    }
    found = []
    for period in sorted(scores, key=lambda each: (scores[each], each), reverse=True)[:_MAX_FITS]:
        if scores[period] >= log(SUSPICIOUS_ODDS):
            found.append(_confirm(sizes, period, dips, priors))
            if found[-1].odds >= CONVINCING_ODDS:
                break
    suspects = [notch for notch in found if notch.odds >= SUSPICIOUS_ODDS]
    return max(suspects, key=lambda notch: notch.odds, default=None)


def _confirm(sizes: Sizes, best: int, dips: Mask, priors: Mapping[int, float]) -> Notch:
    """Fit a notch of about this period, and compute its odds again."""
    everything = np.ones(len(sizes), bool)
    curve, used = fit_curve(sizes, everything, best, refine_period=best not in _ROUND)
    periods = _best_periods(curve, sizes)
    if periods[-1] in _ROUND and best not in periods:
        curve, used = fit_curve(sizes, everything, periods[-1])
    # Only the dips that the fitted curve explains count as evidence.
    ratios = curve.ratios(sizes)
    dips = dips & (abs(np.log(ratios)) < max(0.15, 3 * min(curve.noise, MAX_NOISE)))
    dips &= curve.task_us(sizes) > SLOW**0.5 * curve.without_notch().task_us(sizes)
    fast = sizes.is_fast | (ratios < 1 / SLOW)
    chances = _chances(sizes, periods[-1], curve.noise)
    if MIB in periods:
        chances[_is_like_known_notch(sizes)] *= _SHARE_LIKE_KNOWN
    min_prior = min(priors.values())
    total = logsumexp(
        [priors.get(p, min_prior) + _log_odds(sizes, p, dips, fast, chances) for p in periods]
    )
    # A layer of one lap is split by halving it, so if that helped, half a lap is not a period.
    halved = np.any(used & sizes.is_split & (sizes.lane == periods[-1]))
    kept = [period for period in periods if not halved or periods[-1] // 2 % period]
    return Notch(float(np.exp(min(total, 100))), curve, used, kept, dips, kept != periods)


def _priors(sizes: Sizes, dips: Mask) -> dict[int, float]:
    """Return each period that is worth trying, with the logarithm of its prior probability.

    A counter wraps at a power of two, so the rounder a period is, the less evidence it needs.
    """
    slowest = np.flatnonzero(dips)[np.argsort(-sizes.excess[dips])][:_MAX_SEED_SIZES]
    others = {
        _whole_lines(lane / laps)
        for lane in sizes.lane[slowest]
        for laps in range(int(lane // _MAX_PERIOD) + 1, min(int(lane // _MIN_PERIOD), 64) + 1)
    }
    priors = dict.fromkeys(others, log(0.005 / max(len(others), 100)))
    for period in _ROUND:
        odd = period // (period & -period)
        priors[period] = log((0.22 if MIB / 2 <= period <= 2 * MIB else 0.08) / odd**2)
    return priors


def _log_odds(sizes: Sizes, period: int, dips: Mask, fast: Mask, chances: Floats) -> float:
    """Return the log Bayes factor of this period against no notch."""
    laps, distance = sizes.position(period)
    near = np.flatnonzero(distance <= _REACHES[-1])
    if not dips[near].any():
        return -np.inf
    warm = sizes.warm_rows[near]
    weights = dips[near] * warm * -np.log(chances[near]) + fast[near] * log(_CHANCE)
    at_start = dips[near] & (warm == 0)
    lap = np.unique(laps[near], return_inverse=True)[1]
    totals = []
    for reach in _REACHES:
        inside = distance[near] <= reach
        is_at_start = np.bincount(lap, at_start & inside) > 0
        per_lap = np.bincount(lap, weights * inside) - log(_CHANCE_AT_START) * is_at_start
        totals.append(per_lap.clip(-_MAX_LOG_ODDS_PER_LAP, _MAX_LOG_ODDS_PER_LAP).sum())
    return float(np.logaddexp.reduce(totals)) - log(len(_REACHES))


def _chances(sizes: Sizes, period: int, noise: float) -> Floats:
    """Return, for each size, how often the sizes off the notch are as slow as it is."""
    off = np.sort(sizes.excess[sizes.is_large & (sizes.position(period)[1] >= NOTCH_LINES)])
    # Only the known period gets the lower chance, since any slow row fits some period.
    if period == MIB and len(off) >= _STEADY_SIZES and off[-1] <= 1.1 and noise <= _STEADY_NOISE:
        return np.full(len(sizes), _CHANCE_IF_STEADY)
    as_slow = len(off) - np.searchsorted(off, sizes.excess)
    return np.maximum((as_slow + 1) / (len(off) + 1 / _CHANCE), _CHANCE)


def _is_like_known_notch(sizes: Sizes) -> Mask:
    laps, distance = sizes.position(MIB)
    least, most = _KNOWN_LAP_US
    is_as_long = (sizes.time >= laps * least) & (sizes.time <= laps * most)
    return (laps >= 2) & (distance <= _REACHES[0]) & is_as_long


def _best_periods(curve: Curve, sizes: Sizes) -> list[int]:
    """Return the periods with which the curve has the fewest outliers, round ones if possible."""
    # A notch slows only the streaming, which may be a small part of the call.
    streaming = curve.task_us(sizes) / curve.time_us(sizes)
    tolerance = np.maximum(1 + (SLOW - 1) * streaming, np.exp(4 * min(curve.noise, MAX_NOISE)))
    # A size that is slow at the start of a series would be so with any period.
    telling = sizes.is_large & (sizes.warm_rows > 0)

    def outliers(period: float) -> int:
        ratios = replace(curve, period=period).ratios(sizes)
        # Noise makes calls slower, so a time that is too short counts double.
        return int(np.sum((ratios > tolerance) + 2 * (ratios < 1 / tolerance), where=telling))

    found = curve.period or MIB
    parts = [found / part for part in range(1, int(found // _MIN_PERIOD) + 1)]
    counts = {period: outliers(period) + 2 * (period not in _ROUND) for period in [*_ROUND, *parts]}
    fewest = min(counts.values())
    best = sorted({_whole_lines(period) for period, count in counts.items() if count == fewest})
    return [period for period in best if period in _ROUND] or best


def _whole_lines(size: float) -> int:
    return round(size / LINE_BYTES) * LINE_BYTES
