"""Changes values of tasks in a copy of a file, and leaves every other byte as it was."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tdtools import wording
from tdtools.errors import BuildError, UsageError
from tdtools.files import Input, Source
from tdtools.programs import containers
from tdtools.programs.descriptors.packets import SLOT_LSB
from tdtools.programs.descriptors.positions import FRAMING_FIELDS
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.lint.rule import Finding, any_harmful
from tdtools.programs.load import decode, reading_program, require_complete
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.catalog import Overlays, catalog, overlay_paths
from tdtools.programs.registers.fields import (
    HEAD_BITS,
    SLOT,
    WORD_BYTES,
    FieldRef,
)
from tdtools.programs.registers.vocabulary import Given, fields_named, number_for
from tdtools.programs.selection import tasks_in
from tdtools.saving import writing

Assignments = Mapping[str, Given]

_FRAMING = (*FRAMING_FIELDS, "header.dependency_enable")


class Edit(NamedTuple):
    """One value of one task, before and after it was set."""

    task: int
    name: str
    before: int
    after: int


@dataclass(frozen=True)
class Patched:
    """The result of `patch`. `findings` are the validity findings that only the copy has."""

    program: Program
    edits: tuple[Edit, ...]
    findings: tuple[Finding, ...]

    @property
    def is_harmful(self) -> bool:
        """Whether the edits caused an error or a warning."""
        return any_harmful(self.findings)


def patch(
    source: Source,
    output: str | os.PathLike[str],
    values: Mapping[int, Assignments],
    *,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Patched:
    """Write a copy of a program with `{task_index: {name: value}}` set, and say what that caused.

    A value is an integer, an enum's name or, for a floating-point field, a float. The keywords
    are as for `load`. Raises BuildError for what cannot be set, and then writes nothing.
    """
    overlays = overlay_paths(schema)
    with reading_program(source) as file:
        original = require_complete(decode(file, raw=raw, target=target, schema=overlays))
        return _write_copy(file, original, Path(output), values, raw, target, overlays)


def patch_tasks(
    path: str,
    output: Path,
    assignments: Iterable[str],
    ranges: Sequence[str],
    *,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Patched:
    """Make the same "NAME=VALUE" assignments in the tasks that `ranges` name, as `set` does."""
    values, overlays = _parse_assignments(assignments), overlay_paths(schema)
    with reading_program(path) as file:
        original = require_complete(decode(file, raw=raw, target=target, schema=overlays))
        if not ranges and len(original.tasks) > 1:
            tasks = wording.count(len(original.tasks), "task")
            raise UsageError(f"{path} has {tasks}; choose with --task N, or --task 0- for all")
        chosen = {task.index: values for task in tasks_in(original, ranges)}
        return _write_copy(file, original, output, chosen, raw, target, overlays)


def _parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = map(str.strip, assignment.partition("="))
        if not name or not value:
            raise UsageError(f"{assignment}: write NAME=VALUE, as in pe.operation=mul")
        if values.setdefault(name, value) != value:
            raise UsageError(f"{name} is given two values")
    return values


def _write_copy(
    file: Input,
    original: Program,
    output: Path,
    values: Mapping[int, Assignments],
    raw: str | None,
    target: str | None,
    overlays: Sequence[str | os.PathLike[str]],
) -> Patched:
    kind = containers.output_kind(containers.recognise(file), catalog(overlays))
    edits = [edit for index in values for edit in _edits(original, index, values[index])]
    with writing(output, kind, [file]) as draft:
        draft.writelines(file.chunks(0, file.size()))
        for offset, word in _edited_words(original, edits).items():
            draft.seek(offset)
            draft.write(word.to_bytes(WORD_BYTES, "little"))
        # Reading the copy back catches what one value alone cannot show.
        edited = decode(Input(str(output), draft, None), raw=raw, target=target, schema=overlays)
        _check_result(original, edited, edits)
        found = _validity_findings(edited)
        known = _validity_findings(original) if found else {}
        caused = [finding for key, finding in found.items() if key not in known]
    return Patched(edited, tuple(edits), tuple(caused))


def _validity_findings(program: Program) -> dict[tuple[str, int | None, str], Finding]:
    findings = validity_findings(program)
    return {(finding.rule, finding.task, finding.message): finding for finding in findings}


def _edits(program: Program, index: int, values: Assignments) -> Iterator[Edit]:
    if not isinstance(index, int) or not 0 <= index < len(program.tasks):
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
            yield Edit(index, ref.name, before, after)


def _check_framing(ref: FieldRef, word: int, number: int) -> None:
    """Refuse a header value that changes the framing, as a field or as a part of its word."""
    changed = word ^ ref.replace(word, number)
    for each in ref.word.fields:
        if each.name in _FRAMING and changed & each.field.mask:
            raise BuildError(f"{each.name} is part of the framing, which cannot be changed")


def _edited_words(program: Program, edits: Iterable[Edit]) -> dict[int, int]:
    """Return the words that the edits touch, by their offset in the file."""
    words: dict[int, int] = {}
    for edit in edits:
        task = program.tasks[edit.task]
        position, mask, bits = _encode(task, fields_named(program.schema, edit.name)[0], edit.after)
        offset = task.offset + position * WORD_BYTES
        words[offset] = words.get(offset, descriptor_of(task).words[position]) & ~mask | bits
    return words


def _encode(task: Task, ref: FieldRef, number: int) -> tuple[int, int, int]:
    """Return which word of a task holds a value, the value's mask there, and its new bits."""
    layout = descriptor_of(task).layout
    position = layout.positions[ref.word]
    if ref.field is SLOT:
        head = max(start for start, _ in layout.packets() if start < position)
        return head, SLOT.mask << SLOT_LSB, number << SLOT_LSB
    return position, ref.field.mask, ref.replace(0, number)


def _check_result(original: Program, edited: Program, edits: Iterable[Edit]) -> None:
    def framing(program: Program) -> list[tuple[int, int]]:
        return [(task.offset, task.size) for task in program.tasks]

    if edited.errors or framing(edited) != framing(original):
        cause = "".join(f": {error.message}" for error in edited.errors[:1])
        raise BuildError(f"these values would change the framing of the tasks{cause}")
    for edit in edits:
        if edited.tasks[edit.task][edit.name] != edit.after:
            raise BuildError(f"{edit.name} shares its bits with another assignment, which differs")
