"""What the commands `run` and `weights` do: they save arrays, and keep only their summaries."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tdtools import wording
from tdtools.errors import RunError, UsageError
from tdtools.files import STDIN, Progress, is_within
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.load import opened
from tdtools.programs.program import Program, Task
from tdtools.programs.simulator.arrays import ArraySummary, load_array, load_arrays, saving
from tdtools.programs.simulator.compare import Comparison
from tdtools.programs.simulator.machine import Simulator
from tdtools.programs.simulator.stored import stored_weights


@dataclass
class Saved:
    """The arrays of a job, each with its task if it has one. With `errors`, nothing was written.

    `operands` has the tasks whose weights come only at run time, with the memory that holds them.
    """

    program: Program
    output: Path | None
    arrays: list[tuple[Task | None, ArraySummary]] = field(default_factory=list)
    operands: list[tuple[Task, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    comparison: Comparison | None = None


def run_files(
    program: Program,
    assignments: Iterable[str],
    output: Path | None,
    *,
    procedure: str | None,
    trace: bool,
    buffers: bool,
    expect: str | None,
    tolerances: tuple[float, float],
    progress: Progress,
) -> Saved:
    """Run a program on "NAME=FILE" inputs, and compare it with `expect` within rtol and atol."""
    paths: dict[str, str] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path:
            raise UsageError(f"--input {assignment}: write NAME=FILE.npy")
        if paths.setdefault(name, path := os.path.expanduser(path)) != path:  # noqa: PTH111
            raise UsageError(f"--input {name} is given twice")
    sources = [*paths.values(), *filter(None, [expect])]
    if [program.path, *sources].count(STDIN) > 1:
        raise UsageError("only one file can come from standard input")
    if output and any(is_within(Path(source), output) for source in sources if output.is_file()):
        raise UsageError(f"{output}: this is an input, which would be lost; choose another name")
    saved = Saved(program, output, warnings=[f"{program.path}: {w}" for w in program.warnings])
    with opened(program) as (_, file):
        simulator = Simulator(program, file, procedure, buffers)
        inputs = {name: load_array(path, takes_bytes=buffers) for name, path in paths.items()}
        if expect:
            expected = load_arrays(expect, takes_bytes=buffers)
            saved.comparison = Comparison(simulator, expected, expect, *tolerances)
        traces = trace or bool(saved.comparison and saved.comparison.needs_trace)
        try:
            with saving(output, [file]) as add:
                for name, array, origin in simulator.run(inputs, trace=traces, progress=progress):
                    if saved.comparison:
                        saved.comparison.add(name, array, origin)
                    task = origin if isinstance(origin, Task) else None
                    if trace or not task:
                        saved.arrays.append((task, ArraySummary.of(name, array)))
                        add(name, array)
        except RunError as error:  # the trace so far shows what led to it
            saved.errors.append(str(error))
    saved.warnings += (f"{program.path}: {each}" for each in simulator.warnings)
    if saved.errors:
        return saved
    if errors := sum(finding.severity == "error" for finding in validity_findings(program)):
        saved.warnings.append(
            f"{program.path}: `tdtools lint --strict` finds {wording.count(errors, 'error')} in it,"
            " so an engine may hang or compute something else"
        )
    return saved


def save_weights(
    program: Program, tasks: Sequence[Task], output: Path | None, progress: Progress
) -> Saved:
    """List the stored arrays of some tasks, and save them if all could be read."""
    saved = Saved(program, output, warnings=[f"{program.path}: {w}" for w in program.warnings])
    with opened(program) as (_, file), suppress(RunError), saving(output, [file]) as add:
        for task, arrays, operand, error in stored_weights(
            program, file, progress(tasks, len(tasks), "weights")
        ):
            saved.errors += [str(error)] if error else []
            saved.operands += [(task, operand)] if operand else []
            for name, array in arrays.items():
                saved.arrays.append((task, ArraySummary.of(name, array)))
                add(name, array)
        if saved.errors:
            raise RunError
    return saved
