"""What the commands `run` and `weights` do: they save arrays, and keep only their summaries."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tdtools import wording
from tdtools.errors import RunError, UsageError
from tdtools.files import Progress
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.load import opened
from tdtools.programs.program import Program, Task
from tdtools.programs.simulator.arrays import Summary, load_array, saving
from tdtools.programs.simulator.machine import Machine
from tdtools.programs.simulator.stored import stored_weights


@dataclass
class Saved:
    """The arrays of a job, each with its task if it has one. With `errors`, nothing was written.

    `operands` has the tasks whose weights come only at run time, with the memory that holds them.
    """

    program: Program
    output: Path | None
    arrays: list[tuple[Task | None, Summary]] = field(default_factory=list)
    operands: list[tuple[Task, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def run_files(
    program: Program,
    assignments: Iterable[str],
    output: Path | None,
    *,
    procedure: str | None,
    trace: bool,
    progress: Progress,
) -> Saved:
    """Run a program on "NAME=FILE.npy" inputs."""
    paths: dict[str, Path] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not name or not path:
            raise UsageError(f"--input {assignment}: write NAME=FILE.npy")
        if paths.setdefault(name, Path(path).expanduser()) != Path(path).expanduser():
            raise UsageError(f"--input {name} is given twice")
    saved = Saved(program, output, warnings=[f"{program.path}: {w}" for w in program.warnings])
    with opened(program) as (_, file):
        machine = Machine(program, file, procedure)
        inputs = {name: load_array(path) for name, path in paths.items()}
        tasks = iter(machine.tasks if trace else ())
        try:
            with saving(output, [file]) as add:
                for name, array in machine.run(inputs, trace=trace, progress=progress):
                    saved.arrays.append((next(tasks, None), Summary.of(name, array)))
                    add(name, array)
        except RunError as error:  # the trace so far shows what led to it
            saved.errors.append(str(error))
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
                saved.arrays.append((task, Summary.of(name, array)))
                add(name, array)
        if saved.errors:
            raise RunError
    return saved
