"""Runs a program's tasks with NumPy, and reads their weights."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tdtools.errors import UsageError
from tdtools.extras import needing_extra
from tdtools.files import Source
from tdtools.programs.load import opened
from tdtools.programs.program import Program
from tdtools.programs.registers.catalog import Overlays

if TYPE_CHECKING:
    from tdtools.programs.simulator.memory import Array


def run(
    program: Program | Source,
    inputs: Mapping[str, Any],
    *,
    procedure: str | None = None,
    trace: bool = False,
    buffers: bool = False,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> dict[str, "Array"]:
    """Return the outputs that a program computes from arrays for its inputs, both by name.

    `trace` adds each task's result as "taskN". With `buffers`, inputs and outputs are whole slots'
    bytes, as uint8. An overflow gives a RuntimeWarning, and what cannot be computed a RunError.
    """
    if not isinstance(inputs, Mapping):
        raise UsageError('pass the inputs by name, as in run(program, {"x": array})')
    with needing_extra("run", "run"):
        from tdtools.programs.simulator.machine import Simulator

    with opened(program, raw=raw, target=target, schema=schema) as (loaded, file):
        simulator = Simulator(loaded, file, procedure, buffers)
        if trace:
            simulator.check_memory(keeps_trace=True)
        arrays = {name: array for name, array, _ in simulator.run(inputs, trace=trace)}
    for warning in simulator.warnings:
        warnings.warn(f"{loaded.path}: {warning}", RuntimeWarning, stacklevel=2)
    return arrays


def weights(
    program: Program | Source,
    *,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> dict[str, "Array"]:
    """Return the arrays that a file stores: "taskN.weight", "taskN.bias" and "taskN.table".

    Raises RunError if any are in a format that is not known, or are missing from the file.
    """
    with needing_extra("run", "weights"):
        from tdtools.programs.simulator.stored import stored_weights

    arrays: dict[str, Array] = {}
    with opened(program, raw=raw, target=target, schema=schema) as (loaded, file):
        for each in stored_weights(loaded, file, loaded.tasks):
            if each.error:
                raise each.error
            arrays |= each.arrays
    return arrays
