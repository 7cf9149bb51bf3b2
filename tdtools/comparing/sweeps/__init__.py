"""A diff of files that differ in one size, D: each value as a formula, and where the notch is."""

from collections.abc import Sequence
from dataclasses import dataclass

from tdtools.comparing.differences import Diff, Options, compare
from tdtools.comparing.sweeps.forecasts import Forecast, forecasts
from tdtools.comparing.sweeps.formulas import Fit, Values, fit
from tdtools.comparing.sweeps.variables import Variable, in_order
from tdtools.program import Program


@dataclass(frozen=True, eq=False)
class Sweep:
    """A diff whose programs are in the order of `variable`."""

    variable: Variable
    diff: Diff
    forecasts: Sequence[Forecast]

    def fit(self, values: Values) -> Fit | None:
        """Return the formula that a change's values follow, if there is one."""
        return fit(self.variable.values, values)


def sweep(programs: Sequence[Program], spec: str, task: int | None, options: Options) -> Sweep:
    """Compare programs in the order that `spec` gives. With `task`, no other gets a forecast."""
    ordered, variable = in_order(programs, spec, task)
    diff = compare(ordered, options._replace(is_sweep=True))
    entries = [entry for entry in diff.tasks if task is None or task in entry.indices]
    return Sweep(variable, diff, forecasts(entries, variable.values, diff.profile))
