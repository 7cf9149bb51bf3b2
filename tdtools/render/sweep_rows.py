"""A sweep's changes in words, a row a value, for the terminal and the page alike."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

from tdtools import wording
from tdtools.comparing.differences import TaskDiff
from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.fits import FEWEST_POINTS, Fit, Formula
from tdtools.comparing.sweeps.variables import INDEX, Variable
from tdtools.render.diff import cell_text, runs_of
from tdtools.render.terminal import text_of
from tdtools.render.values import Run

_MOST_STRETCHES = 4
_MOST_LISTED = 4


class Row(NamedTuple):
    """`fit` is that of the run's first element. `departures` are the values that `formula` does
    not give: all of them, if it only says why there is none."""

    run: Run
    fit: Fit | None
    formula: str
    support: str
    departures: str


def rows_of(sweep: Sweep, entry: TaskDiff) -> Iterator[Row]:
    for folded in runs_of(entry):
        fits = [sweep.fit(tuple(numbers)) for numbers in folded.rows]
        start = 0
        # One formula in i needs the same points behind every element.
        for _, alike in groupby(fits, lambda fit: fit and fit.points):
            part = slice(start, start := start + len(list(alike)))
            run = Run(folded.values[part], folded.rows[part])
            yield _row(sweep.variable, entry, run, fits[part])


def _row(variable: Variable, entry: TaskDiff, run: Run, fits: Sequence[Fit | None]) -> Row:
    first, last = fits[0], fits[-1]
    exact = set(first.points if first else ())
    # That a file lacks the task is said once, not in each row.
    cells = [
        text_of(cell_text(run, column, task))
        if task and (number is None or d not in exact)
        else None
        for column, (d, number, task) in enumerate(
            zip(variable.values, run.rows[0], entry.tasks, strict=True)
        )
    ]
    departures = stretches_text(variable, cells)
    if first is None or last is None:
        return Row(run, None, no_formula_text(variable, run.rows[0]), "", departures)
    (slope, constant), (last_slope, last_constant) = _parts(first.formula), _parts(last.formula)
    steps, start = max(len(fits) - 1, 1), run.values[0].word.index or 0
    slope_step, constant_step = (last_slope - slope) / steps, (last_constant - constant) / steps
    formula = _sum(
        (slope_step, f"{variable.name}·{INDEX}"),
        (slope - start * slope_step, variable.name),
        (constant_step, INDEX),
        (constant - start * constant_step, ""),
    )
    support = support_text(variable, first)
    return Row(run, first, formula, support, departures and f"except {departures}")


def formula_text(variable: Variable, formula: Formula) -> str:
    return _sum(*zip(_parts(formula), (variable.name, ""), strict=True))


def no_formula_text(variable: Variable, numbers: Sequence[int | None]) -> str:
    points = {d for d, number in zip(variable.values, numbers, strict=True) if number is not None}
    return "not linear" if len(points) >= FEWEST_POINTS else "too few points"


def support_text(variable: Variable, fit: Fit) -> str:
    """ "3 points, D = 2044–2052"."""
    fitted, tried = len(fit.points), len(set(variable.values))
    points = f"{fitted:,} points" if fitted == tried else f"{fitted:,} of {tried:,} points"
    return f"{points}, {variable.name} = {span_text(fit.points)}"


def span_text(ds: Sequence[int]) -> str:
    return str(ds[0]) if ds[0] == ds[-1] else f"{ds[0]}–{ds[-1]}"


def where_text(variable: Variable, ds: Sequence[int]) -> str:
    """A bare span would claim the sizes between the files too."""
    distinct = list(dict.fromkeys(ds))
    if len(distinct) <= _MOST_LISTED:
        return f"at {variable.name} = {', '.join(map(str, distinct))}"
    return f"in {len(ds):,} files of {variable.name} = {span_text(ds)}"


def stretches_text(variable: Variable, cells: Sequence[str | None]) -> str:
    """ "0x40 at D = 8, 16; 0x80 at D = 32": neighbouring files with one text are one stretch."""
    found = [
        (text, [d for d, _ in files])
        for text, files in groupby(zip(variable.values, cells, strict=True), lambda file: file[1])
        if text is not None
    ]
    shown = found if len(found) <= _MOST_STRETCHES else found[: _MOST_STRETCHES - 1]
    parts = [f"{text} {where_text(variable, ds)}" for text, ds in shown]
    if rest := sum(len(ds) for _, ds in found[len(shown) :]):
        parts.append(f"and {wording.count(rest, 'more file')}")
    return "; ".join(parts)


def _parts(formula: Formula) -> tuple[Fraction, Fraction]:
    return Fraction(formula.slope, formula.divisor), formula.at(0)


def _sum(*terms: tuple[Fraction, str]) -> str:
    """ "3·D/4 − 21"."""
    text = ""
    for factor, symbol in terms:
        if factor:
            product = f"{abs(factor.numerator)}·{symbol}".removeprefix("1·" if symbol else "")
            divisor = "" if factor.denominator == 1 else f"/{factor.denominator}"
            sign = (" − " if text else "−") if factor < 0 else (" + " if text else "")
            text += f"{sign}{product.removesuffix('·')}{divisor}"
    return text or "0"
