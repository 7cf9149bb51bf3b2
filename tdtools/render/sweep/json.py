"""Shows a sweep as JSON, which is the diff's with more keys."""

from collections.abc import Iterator, Sequence
from typing import Any

from tdtools.comparing.sweeps import Sweep
from tdtools.comparing.sweeps.forecasts import Crossing, Forecast
from tdtools.comparing.sweeps.formulas import Fit, Formula
from tdtools.render.diff.json import diff_json


def sweep_json(sweep: Sweep) -> dict[str, Any]:
    def with_fits(entry: dict[str, Any]) -> dict[str, Any]:
        changes = [change | _fit(sweep.fit(change["values"])) for change in entry["changes"]]
        return entry | {"changes": changes}

    document = diff_json(sweep.diff)
    name, values, field, tasks = sweep.variable
    return document | {
        "tasks": map(with_fits, document["tasks"]),
        "sweep": {"name": name, "values": values, "field": field, "indices": tasks or None},
        "predictions": (each for forecast in sweep.forecasts for each in _predictions(forecast)),
    }


def _fit(fit: Fit | None) -> dict[str, Any]:
    # A script must be able to trust "fit", so a formula with exceptions goes by another name.
    formula = fit and _formula(fit.formula)
    exceptions = fit.exceptions if fit else ()
    return {
        "fit": None if exceptions else formula,
        "partial_fit": formula if exceptions else None,
        "points": len(fit.points) if fit else 0,
        "range": fit and _ends(fit.points),
        "exceptions": exceptions,
    }


def _formula(formula: Formula) -> dict[str, int]:
    return {"slope": formula.slope, "intercept": formula.intercept, "divisor": formula.divisor}


def _predictions(forecast: Forecast) -> Iterator[dict[str, Any]]:
    for group in forecast.groups:
        period = group.size and group.size.period
        yield {
            "tasks": [entry.indices for entry in forecast.entries],
            "lanes": group.cores,
            **_fit(group.fit),
            "period": period and {"first": period[0], "step": period[1]},
            "notches": list(map(_notch, forecast.crossings.get(group, ()))),
        }


def _notch(crossing: Crossing) -> dict[str, Any]:
    return {
        "laps": crossing.laps,
        "on": _ends(crossing.on),
        "inside": _ends(crossing.inside),
        "clear_below": crossing.clear_below,
        "clear_above": crossing.clear_above,
    }


def _ends(ds: Sequence[int]) -> tuple[int, int] | None:
    return (ds[0], ds[-1]) if ds else None
