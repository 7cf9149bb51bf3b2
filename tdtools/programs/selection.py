"""Chooses fields by pattern, and tasks by index."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from tdtools.errors import UsageError
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.fields import UNKNOWN, FieldRef
from tdtools.programs.registers.maps import matcher

Patterns = str | Iterable[str]


def selector(
    programs: Sequence[Program], fields: Patterns, ignore: Patterns = ()
) -> Callable[[FieldRef], bool]:
    """Return a test of whether a field matches `fields`, if there are any, and not `ignore`.

    A misspelt pattern is refused, since selecting nothing would pass for "no difference".
    """
    fields, ignore = as_tuple(fields), as_tuple(ignore)
    for message in unmatched(programs, fields):
        raise UsageError(message)
    included, ignored = matcher(fields), matcher(ignore)
    if not fields and not ignore:
        return lambda value: True
    return cache(lambda value: (not fields or included(value)) and not ignored(value))


def unmatched(programs: Sequence[Program], patterns: Iterable[str]) -> Iterator[str]:
    """Yield an error message for each pattern that can match nothing."""
    for pattern in patterns:
        could_be_written = re.fullmatch(rf"{UNKNOWN}(\.(0x[0-9a-f]+|.*[*?].*))?", pattern)
        if not could_be_written and not any(map(matcher([pattern]), _every_field(programs))):
            yield programs[0].schema.no_such_name(pattern)


def _every_field(programs: Sequence[Program]) -> Iterator[FieldRef]:
    for program in programs:
        yield from program.schema.values.values()
    for program in programs:
        layouts = {descriptor_of(task).layout for task in program.tasks}
        for word in set(program.schema.words).union(*(layout.positions for layout in layouts)):
            yield from word.fields + word.extras


def tasks_in(program: Program, ranges: Iterable[str]) -> Sequence[Task]:
    """Return the tasks that "3", "0-5", "7-" or "1,4" name, in file order, or else all of them."""
    last, chosen = len(program.tasks) - 1, set[int]()
    for part in (part.strip() for text in ranges for part in text.split(",")):
        match = re.fullmatch(r"([0-9]{1,18})(-([0-9]{1,18})?)?", part)
        if not match or (match[3] and int(match[3]) < int(match[1])):
            raise UsageError(f"--task {part}: give an index or a range, such as 3, 0-5 or 7-")
        start = int(match[1])
        if start > last:
            raise UsageError(f"{program.path}: there is no task {start}; the last is {last}")
        end = min(int(match[3] or last), last) if match[2] else start
        chosen.update(range(start, end + 1))
    return [program.tasks[index] for index in sorted(chosen)] if chosen else program.tasks


def as_tuple(patterns: Patterns) -> tuple[str, ...]:
    """Return one pattern or several as a tuple."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)
