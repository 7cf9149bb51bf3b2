"""A diff of files that differ in one size, D: each value as a formula, and where the notch is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from tdtools.comparing.differences import Diff
from tdtools.comparing.groups import Groups, group
from tdtools.comparing.sweeps.fits import Fit, fit
from tdtools.comparing.sweeps.forecasts import Forecast, forecasts
from tdtools.comparing.sweeps.variables import Variable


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


def sweep(variable: Variable, diff: Diff, task: int | None = None) -> Sweep:
    """`diff` is of the programs as `in_order` gave them. With `task`, forecast only for that."""
    fit_values = lru_cache(1 << 12)(partial(fit, variable.values))
    entries = [entry for entry in diff.tasks if task is None or task in entry.indices]
    return Sweep(variable, diff, fit_values, forecasts(entries, fit_values))
