"""A diff of files that differ in one size, D: each value as a formula, and where the notch is."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from tdtools.comparing.differences import Diff, diff_aligned
from tdtools.comparing.groups import Groups, group
from tdtools.comparing.sweeps.fits import Fit, fit
from tdtools.comparing.sweeps.forecasts import Forecast, forecasts
from tdtools.comparing.sweeps.pairing import align_sweep
from tdtools.comparing.sweeps.variables import Variable, in_order
from tdtools.program import Program


@dataclass(frozen=True, eq=False)
class Sweep:
    """`fit` takes a change's values."""

    variable: Variable
    diff: Diff
    fit: Callable[[tuple[int | None, ...]], Fit | None]
    forecasts: Sequence[Forecast]

    def groups(self, everything: bool) -> Groups:
        """Where sizes change anyway, channels that add up do not show that a layer was split."""
        return group(replace(self.diff, splits=()), everything=everything)


def sweep(
    programs: Sequence[Program],
    spec: str,
    task: int | None = None,
    *,
    fields: Iterable[str] = (),
    ignore: Iterable[str] = (),
    everything: bool = False,
) -> Sweep:
    """`spec` and `task` are as for `in_order`, and the rest as for `diff`. With `task`, only that
    one gets a forecast."""
    ordered, variable = in_order(programs, spec, task)
    result = diff_aligned(tuple(ordered), align_sweep, fields, ignore, everything)
    fit_values = lru_cache(1 << 12)(partial(fit, variable.values))
    entries = [entry for entry in result.tasks if task is None or task in entry.indices]
    return Sweep(variable, result, fit_values, forecasts(entries, fit_values))
