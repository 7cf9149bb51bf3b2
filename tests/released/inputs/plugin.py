import tdtools


@tdtools.rule("wide-output", severity="warning")
def wide_output(task):
    """More output channels than we want."""
    channels = task.get("common.out_channels", 0)
    if channels > 2048:
        yield tdtools.Problem("too wide", data={"channels": channels})


@tdtools.rule("task-count", severity="note", scope="program", default=False)
def task_count(program):
    """Counts the tasks."""
    yield f"{len(program.tasks)} tasks"
    yield tdtools.Problem("the first", severity="error", task=0)
