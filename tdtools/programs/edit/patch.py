"""Changes values of tasks in a copy of a file, and leaves every other byte as it was."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from numbers import Integral
from operator import attrgetter
from typing import IO, NamedTuple

from tdtools import wording
from tdtools.errors import BuildError, UsageError
from tdtools.files import Source
from tdtools.programs.descriptors.encoding import with_values
from tdtools.programs.descriptors.positions import FRAMING_FIELDS
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.lint.rule import Finding, any_harmful
from tdtools.programs.load import opened
from tdtools.programs.program import Program, descriptor_of
from tdtools.programs.registers.catalog import Overlays
from tdtools.programs.registers.fields import HEAD_BITS, FieldRef
from tdtools.programs.registers.vocabulary import Given, fields_named, number_for
from tdtools.programs.selection import tasks_in
from tdtools.programs.writing.output import ContainerName, Output, WrittenFile, write_copy

Assignments = Mapping[str, Given]

_FRAMING = (*FRAMING_FIELDS, "header.dependency_enable")


class Edit(NamedTuple):
    """One value of one task, before and after it was set."""

    task: int
    name: str
    before: int
    after: int


@dataclass(frozen=True)
class Patched(WrittenFile):
    """The result of `patch`. `findings` are the validity findings that only the copy has."""

    edits: tuple[Edit, ...]
    findings: tuple[Finding, ...]

    @property
    def is_harmful(self) -> bool:
        """Whether the edits caused an error or a warning."""
        return any_harmful(self.findings)


def patch(
    source: Source | Program,
    output: Output = None,
    values: Mapping[int, Assignments] | None = None,
    *,
    container: ContainerName | None = None,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Patched:
    """Write a copy of a program with `{task_index: {name: value}}` set, and say what that caused.

    A value is an integer, an enum's name or, for a floating-point field, a float. Raises BuildError
    for what cannot be set, and then writes nothing.
    """
    if not isinstance(values, Mapping) or not all(isinstance(e, Mapping) for e in values.values()):
        raise UsageError("patch needs values, as in patch(program, values={0: {name: value}})")
    with opened(source, raw=raw, target=target, schema=schema) as (original, file):
        edits = [edit for index in values for edit in _edits(original, index, values[index])]

        def fill(draft: IO[bytes]) -> None:
            draft.writelines(file.chunks(0, file.size()))
            for index, own in groupby(edits, attrgetter("task")):
                task = original.tasks[index]
                draft.seek(task.offset)
                draft.write(with_values(descriptor_of(task), {e.name: e.after for e in own}).words)

        # Reading the copy back catches what one value alone cannot show.
        check = partial(_check_result, original, edits)
        edited = write_copy(original, file, output, container, fill, check)
        found = _validity_findings(edited)
        known = _validity_findings(original) if found else {}
    return Patched(edited, tuple(edits), tuple(found[key] for key in found if key not in known))


def assignments_for(
    program: Program, assignments: Iterable[str], ranges: Sequence[str]
) -> dict[int, Assignments]:
    """Return the "NAME=VALUE" assignments of `set` for each task that `ranges` name."""
    values = _parse_assignments(assignments)
    if not ranges and len(program.tasks) > 1:
        tasks = wording.count(len(program.tasks), "task")
        raise UsageError(f"{program.path} has {tasks}; choose with --task N, or --task 0- for all")
    return {task.index: values for task in tasks_in(program, ranges)}


def _parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = map(str.strip, assignment.partition("="))
        if not name or not value:
            raise UsageError(f"{assignment}: write NAME=VALUE, as in pe.operation=mul")
        if values.setdefault(name, value) != value:
            raise UsageError(f"{name} is given two values")
    return values


def _validity_findings(program: Program) -> dict[tuple[str, int | None, str], Finding]:
    findings = validity_findings(program)
    return {(finding.rule, finding.task, finding.message): finding for finding in findings}


def _edits(program: Program, index: int, values: Assignments) -> Iterator[Edit]:
    if not isinstance(index, Integral) or not 0 <= index < len(program.tasks):
        last = len(program.tasks) - 1
        raise UsageError(f"{program.path}: there is no task {index!r}; the last is {last}")
    descriptor = descriptor_of(program.tasks[index])
    for name, given in values.items():
        for ref in fields_named(program.schema, name):
            before = descriptor.read(ref)
            if ref.word not in descriptor.layout.positions:
                raise BuildError(
                    f"task {index} does not write {ref.word.name}, and values are only changed in"
                    " place; `tdtools dump` shows what it writes"
                )
            if before is None or ref.field is HEAD_BITS:
                raise BuildError(f"{ref.name} would change the kind of a packet in task {index}")
            after = number_for(ref, given)
            if ref.word.in_header:
                _check_framing(ref, descriptor.words[descriptor.layout.positions[ref.word]], after)
            yield Edit(int(index), ref.name, before, after)


def _check_framing(ref: FieldRef, word: int, number: int) -> None:
    """Refuse a header value that changes the framing, as a field or as a part of its word."""
    changed = word ^ ref.replace(word, number)
    for each in ref.word.fields:
        if each.name in _FRAMING and changed & each.field.mask:
            raise BuildError(f"{each.name} is part of the framing, which cannot be changed")


def _check_result(original: Program, edits: Iterable[Edit], edited: Program) -> None:
    def framing(program: Program) -> list[tuple[int, int]]:
        return [(task.offset, task.size) for task in program.tasks]

    if edited.errors or framing(edited) != framing(original):
        cause = "".join(f": {error.message}" for error in edited.errors[:1])
        raise BuildError(f"these values would change the framing of the tasks{cause}")
    for edit in edits:
        if edited.tasks[edit.task][edit.name] != edit.after:
            raise BuildError(f"{edit.name} shares its bits with another assignment, which differs")
