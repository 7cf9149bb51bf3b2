from tdtools.cli import common
from tdtools.cli.common import (
    FileArgument,
    Format,
    FormatOption,
    RawOption,
    SchemaOption,
    TaskOption,
)
from tdtools.program.selection import tasks_in
from tdtools.render.tasks import tasks_json, tasks_text


def run(
    path: FileArgument,
    ranges: TaskOption = None,
    raw: RawOption = None,
    overlays: SchemaOption = None,
    output: FormatOption = Format.TEXT,
) -> None:
    """List the tasks: operation, shapes, weights and the notch."""
    program = common.open_program(path, raw, overlays)
    tasks = tasks_in(program, ranges or ())
    if output is Format.JSON:
        common.show(tasks_json(program, tasks))
    else:
        common.show(tasks_text(program, tasks))
    common.finish(program)
