"""The conditions of `--where`."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tdtools.errors import BuildError, UsageError
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.fields import FieldRef
from tdtools.programs.registers.vocabulary import (
    fields_if_any,
    fields_named,
    has_name,
    number_for,
    parse_value,
)

Predicate = Callable[[Task], bool]

_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Condition(NamedTuple):
    """A name, an operator and a value, as they were typed."""

    name: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = re.fullmatch(r"\s*([^\s=!<>]+)\s*([=!<>]+)\s*([^\s=!<>][^=!<>]*)", text)
        if not match or match[2] not in _OPERATORS:
            raise UsageError(
                f"--where {text}: write a name, one of = != < <= > >= and a value, and quote it for"
                " the shell, as in 'in_channels>=2048'"
            )
        return cls(match[1], match[2], match[3].strip())


def matching(program: Program, conditions: Iterable[Condition]) -> Iterator[Task]:
    """Return the tasks that meet every condition."""
    tasks = iter(program.tasks)
    for condition in conditions:
        tasks = filter(predicate_for(condition, program.schema), tasks)
    return tasks


@lru_cache(1 << 8)
def predicate_for(condition: Condition, schema: Schema) -> Predicate:
    """Return a condition for one generation. It is false if only others have such a value."""
    try:
        return _predicate(condition, schema)
    except BuildError as error:
        is_ambiguous = has_name(schema, condition.name) and not fields_if_any(
            schema, condition.name
        )
        if not is_ambiguous and any(_is_valid(condition, other) for other in schema.others()):
            return lambda task: False
        raise UsageError(f"--where {''.join(condition)}: {error}") from None


def _is_valid(condition: Condition, schema: Schema) -> bool:
    with suppress(BuildError):
        return bool(_predicate(condition, schema))
    return False


def _predicate(condition: Condition, schema: Schema) -> Predicate:
    """Return whether any value of the name meets the condition, as no unknown value does."""
    holds = _OPERATORS[condition.operator]
    # The table's own columns outrank short names, or every convolution would be an "add".
    if condition.name == "task":
        if not re.fullmatch("[0-9]{1,18}", condition.value):
            raise BuildError("a task's index is a whole number")
        return lambda task: holds(task.index, int(condition.value))
    if condition.name == "operation":
        if holds not in (operator.eq, operator.ne):
            raise BuildError("an operation takes only = or !=; the field is pe.operation")
        words = re.compile(rf"(?<!\w){re.escape(condition.value)}(?!\w)", re.IGNORECASE)
        return lambda task: holds(bool(words.search(task.operation)), True)
    bounds = [(ref, _bound(ref, condition.value)) for ref in _fields(schema, condition.name)]

    def predicate(task: Task) -> bool:
        for ref, bound in bounds:
            number = descriptor_of(task).read(ref)
            if number is not None and holds(_comparable(ref, number), bound):
                return True
        return False

    return predicate


def _fields(schema: Schema, name: str) -> Sequence[FieldRef]:
    if has_name(schema, first := f"{name}[0]"):
        name += f"[0-{fields_named(schema, first)[0].word.register.count - 1}]"
    return fields_named(schema, name)


def _bound(ref: FieldRef, text: str) -> float:
    """Return what a value is compared with. An integer need not be one that the field can hold."""
    value = parse_value(ref, text)
    is_plain = isinstance(value, int) and ref.field.as_float(0) is None
    return int(value) if is_plain else _comparable(ref, number_for(ref, value))


def _comparable(ref: FieldRef, number: int) -> float:
    value = ref.field.as_float(number)
    return number if value is None else value
