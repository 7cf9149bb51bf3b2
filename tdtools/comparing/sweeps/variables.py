"""Finds what D is in each file of a sweep: it is given, or read from a field."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tdtools import wording
from tdtools.errors import UsageError
from tdtools.program import Program
from tdtools.program.selection import tasks_in
from tdtools.program.tasks import Task

# In formulas, the index into an array.
INDEX = "i"
LIMIT = 1 << 48

_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20}")


class Variable(NamedTuple):
    """D has one value per file, ascending. If they were read, `tasks` says from which tasks."""

    name: str
    values: tuple[int, ...]
    field: str | None = None
    tasks: tuple[int, ...] = ()


def in_order(
    programs: Sequence[Program], spec: str, task: int | None = None
) -> tuple[list[Program], Variable]:
    """Return the programs in the order that `spec` gives: "D=2044,2048,2052", or a field's name.

    The field is that of `task`, or else of each program's task that streams the most weights.
    """
    name, given, numbers = (part.strip() for part in spec.partition("="))
    if given:
        values = _given(name, numbers.split(","), len(programs))
        if task is not None:
            for program in programs:
                _task_to_read(program, task)
        variable = Variable(name, values)
    else:
        variable = _read(name, programs, task)
    if len(set(variable.values)) == 1:
        hint = "" if given else "; name another field, or another task with --task"
        raise UsageError(f"--sweep: {name} is {variable.values[0]} in every file{hint}")
    order = sorted(range(len(programs)), key=variable.values.__getitem__)
    return [programs[n] for n in order], variable._replace(
        values=tuple(variable.values[n] for n in order),
        tasks=variable.tasks and tuple(variable.tasks[n] for n in order),
    )


def _given(name: str, texts: Sequence[str], files: int) -> tuple[int, ...]:
    if not name.isidentifier() or name == INDEX:
        raise UsageError(
            f"--sweep: before the = goes a name such as D ({INDEX} is taken), not {name!r}"
        )
    values = tuple(_number(text.strip()) for text in texts)
    if len(values) != files:
        raise UsageError(
            f"--sweep has {wording.count(len(values), 'value')} for {files:,} files; give one per"
            " file, in the order of the files"
        )
    return values


def _number(text: str) -> int:
    number = int(text, 16 if "x" in text.lower() else 10) if _NUMBER.fullmatch(text) else LIMIT
    if number >= LIMIT:
        raise UsageError(f"--sweep: {text!r} is not a whole number from 0 to {LIMIT - 1:#x}")
    return number


def _read(field: str, programs: Sequence[Program], index: int | None) -> Variable:
    if not field or field[0].isdigit() or "," in field:
        raise UsageError(
            "--sweep takes values, as in D=2044,2048,2052, or a field such as common.in_channels"
        )
    tasks = [_task_to_read(program, index) for program in programs]
    values = []
    for program, task in zip(programs, tasks, strict=True):
        if program.schema.find(field) is None:
            raise UsageError(f"--sweep: {program.schema.no_such_name(field)}")
        if (value := task[field]) is None:
            raise UsageError(
                f"{program.path}: task {task.index} does not write {field}, and no default is"
                " known; name another task with --task, or give the values, as in --sweep D=1,2,3"
            )
        values.append(value)
    return Variable("D", tuple(values), field, tuple(task.index for task in tasks))


def _task_to_read(program: Program, index: int | None) -> Task:
    if (index or 0) >= len(program.tasks) and program.errors:
        raise program.errors[0]  # the reason why the task is missing
    if not program.tasks:
        raise UsageError(f"{program.path}: it has no tasks to sweep")
    if index is not None:
        return tasks_in(program, [str(index)])[0]
    return max(program.tasks, key=lambda task: sum(lane.size for lane in task.lanes))
