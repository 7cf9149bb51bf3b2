"""Formulas and crossings, against brute force."""

from fractions import Fraction
from math import ceil, gcd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdtools.programs.diff.sweep import Formula, LaneSize, crossings, fit_line

MIB = 1 << 20
sizes = st.lists(st.integers(0, 5000), min_size=3, max_size=24, unique=True).map(sorted)


@given(sizes, st.integers(-99, 99), st.integers(-(10**6), 10**6), st.integers(1, 12))
def test_a_line_is_found_in_lowest_terms(steps, slope, intercept, divisor):
    ds = [divisor * step + 1 for step in steps]
    found = fit_line(tuple(ds), tuple(slope * step + intercept for step in steps))
    assert (found.points, found.exceptions) == (tuple(ds), ())
    assert Fraction(found.formula.slope, found.formula.divisor) == Fraction(slope, divisor)
    assert found.formula.at(1) == intercept
    assert gcd(*found.formula) == 1 and found.formula.divisor > 0


@given(sizes, st.data())
def test_up_to_a_quarter_of_the_points_may_be_exceptions(ds, data):
    wrong = data.draw(st.sets(st.sampled_from(ds), max_size=len(ds) // 4))
    found = fit_line(tuple(ds), tuple(7 * d + 3 + 64 * (d in wrong) for d in ds))
    assert found.formula == (7, 3, 1)
    assert found.exceptions == tuple(sorted(wrong))


@pytest.mark.parametrize(
    ("ds", "values"),
    [
        ([1, 2], [10, 20]),
        ([1, 1, 2, 2], [10, 10, 20, 20]),
        ([1, 2, 3], [10, None, 30]),
        ([1, 2, 3, 3], [10, 20, 30, 31]),
        ([1, 2, 3], [1 << 60, 2 << 60, (3 << 60) + 1]),  # equal as floats
        (range(40), [d * d for d in range(40)]),
        (range(40), [d // 2 * 2 for d in range(40)]),
    ],
)
def test_no_formula(ds, values):
    assert fit_line(tuple(ds), tuple(values)) is None


def lines_off(formula, d):
    """From the nearest whole MiB, counting a part of a line as a line."""
    lines = ceil(Fraction(formula.slope * d + formula.intercept, formula.divisor * 64))
    return min(abs(lines - laps * 16384) for laps in range(1, lines // 16384 + 2))


@pytest.mark.parametrize(
    "lanes",
    [
        [(512, 0, 1)],
        [(512, 128, 1)],
        [(1376, 0, 1)],
        [(1001, 7, 3)],
        [(48, 900_000, 1)],
        [(-512, 4 * MIB, 1)],
        [(512, 0, 1), (510, 0, 1)],
        [(100_000, 0, 1)],
    ],
)
def test_crossings_match_a_search_of_every_size(lanes):
    formulas = [Formula(*lane) for lane in lanes]
    last = 40 if lanes[0][0] > 10_000 else 4000
    found = list(crossings(LaneSize(formulas[0]), (1, 2, last), list(map(LaneSize, formulas))))
    searched = range(1, last + 1)
    for lines, what in ((1, "on"), (256, "inside")):
        expected = [d for d in searched if lines_off(formulas[0], d) < lines]
        assert sorted(d for c in found for d in getattr(c, what) if d <= last) == expected

    def first_clear(ds):
        return next((d for d in ds if all(lines_off(f, d) >= 256 for f in formulas)), None)

    assert found
    for each in found:
        assert each.clear_below == first_clear(range(each.inside[0], 0, -1))
        assert each.clear_above == first_clear(range(each.inside[-1], 10**6))


def test_lanes_of_whole_laps_are_never_clear():
    lane = LaneSize(Formula(MIB, 0, 1))
    found = list(crossings(lane, (1, 2, 200), [lane]))
    assert [(c.on[0], c.clear_below, c.clear_above) for c in found] == [
        (d, None, None) for d in range(1, 202)
    ]


@given(st.integers(1, 40), st.integers(-3000, 3000), st.sampled_from([1, 3]))
def test_the_period_is_that_of_the_whole_laps(slope, intercept, divisor):
    formula = Formula(1024 * slope, 512 * intercept, divisor)
    numerators = ((d, formula.slope * d + formula.intercept) for d in range(1, 12_000))
    hits = [d for d, size in numerators if size > 0 and size % (MIB * divisor) == 0]
    assert LaneSize(formula).period == ((hits[0], hits[1] - hits[0]) if hits else None)
