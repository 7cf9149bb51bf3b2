"""Chart layout in percent, so that a plot stretches to any width and its text does not."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

ZONES = {"clear": "clear", "near": "inside the notch", "on": "on the notch"}
_MAX_TICKS = 6
# Dots closer than this, in percent of the plot, would hide each other.
_MIN_CELL = 0.4
_MIN_BAND_WIDTH = 1.6
# The styles of dots, in the order of drawing. Only the zones of the notch get a legend.
_STYLES = ("value", "exception", *ZONES)


class ChartAxis(NamedTuple):
    """An axis whose ticks are at round multiples of `unit`."""

    title: str
    low: float
    high: float
    label: Callable[[int], str] = str
    unit: int = 1

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        steps = (self.unit * digit * 10**power for power in count() for digit in (1, 2, 5))
        step = next(step for step in steps if (self.high - self.low) / step < _MAX_TICKS)
        values = range(int(-(-self.low // step)) * step, int(self.high // 1) + 1, step)
        return [(self.percent(value), self.label(value)) for value in values]

    def band(self, low: float, high: float) -> tuple[float, float]:
        """Return a band's start and its width, which is never too thin to see."""
        start, end = max(self.percent(low), 0), min(self.percent(high), 100)
        width = max(end - start, _MIN_BAND_WIDTH)
        return round((start + end - width) / 2, 2), round(width, 2)


class Point(NamedTuple):
    """A data point. Its `style` is a key of ZONES, "value" or "exception"."""

    x: float
    y: float
    style: str
    title: str


class Chart(NamedTuple):
    """A chart in percent from the bottom left. `merged` counts the points that share a dot."""

    title: str
    x: ChartAxis
    y: ChartAxis
    dots: Sequence[Point]
    merged: int
    curve: Sequence[tuple[float, float]]
    x_bands: Sequence[tuple[float, float]]
    y_bands: Sequence[tuple[float, float]]

    @property
    def legend(self) -> dict[str, str]:
        used = {dot.style for dot in self.dots}
        return {style: meaning for style, meaning in ZONES.items() if style in used}


def around(title: str, values: Iterable[float], label: Callable[[int], str] = str) -> ChartAxis:
    """Return an axis for these values, with a margin so that no dot sits on its end."""
    ordered = sorted(values)
    margin = (ordered[-1] - ordered[0]) / 25 or 0.5
    return ChartAxis(title, ordered[0] - margin, ordered[-1] + margin, label)


def chart(
    title: str,
    x: ChartAxis,
    y: ChartAxis,
    points: Sequence[Point],
    max_dots: int,
    *,
    curve: Iterable[tuple[float, float]] = (),
    x_bands: Iterable[tuple[float, float]] = (),
    y_bands: Iterable[tuple[float, float]] = (),
) -> Chart:
    placed = [Point(x.percent(p.x), y.percent(p.y), p.style, p.title) for p in points]
    dots = sorted(_thinned(placed, max_dots), key=lambda dot: _STYLES.index(dot.style))
    return Chart(
        title,
        x,
        y,
        dots,
        len(points) - len(dots),
        list(dict.fromkeys((x.percent(a), y.percent(b)) for a, b in curve)),
        list(dict.fromkeys(x.band(*band) for band in x_bands)),
        list(dict.fromkeys(y.band(*band) for band in y_bands)),
    )


def _thinned(dots: Sequence[Point], max_dots: int) -> Sequence[Point]:
    """Return one dot per style and cell of a grid, so that a lone finding is never dropped."""
    cell = _MIN_CELL
    while len(dots) > max(max_dots, len(ZONES)):
        dots = list({(dot.x // cell, dot.y // cell, dot.style): dot for dot in dots}.values())
        cell *= 1.5
    return dots
