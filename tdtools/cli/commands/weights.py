from tdtools.cli import common
from tdtools.cli.common import FormatOption
from tdtools.cli.programs import (
    ArraysOption,
    FileArgument,
    RawOption,
    SchemaOption,
    TargetOption,
    TaskOption,
)
from tdtools.extras import needing_extra
from tdtools.programs.load import load
from tdtools.programs.selection import tasks_in

_MAX_ERRORS = 10


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    output: ArraysOption = None,
    raw: RawOption = None,
    target: TargetOption = None,
    overlays: SchemaOption = None,
    form: FormatOption = "text",
) -> None:
    """List or save the weights, biases and look-up tables.

    If any are in a format that is not known, or are not in the file, the status is 2 and nothing
    is written. --task chooses the others.
    """
    with needing_extra("run", "weights"):
        from tdtools.programs.simulator.jobs import save_weights
        from tdtools.programs.simulator.report import saved_json, saved_text

    program = load(path, raw=raw, target=target, schema=overlays or ())
    tasks = tasks_in(program, ranges or ())
    saved = save_weights(program, tasks, output, common.with_progress)
    common.show(saved_json(saved) if form == "json" else saved_text(saved))
    errors, rest = saved.errors[:_MAX_ERRORS], len(saved.errors[_MAX_ERRORS:])
    errors += [f"and {rest:,} more tasks; --format json lists them"] if rest else []
    common.conclude(saved.warnings, errors, found=False)
