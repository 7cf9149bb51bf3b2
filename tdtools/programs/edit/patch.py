"""Changes values of tasks in a copy of a file, and leaves every other byte as it was."""

import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tdtools import wording
from tdtools.errors import BuildError, UsageError
from tdtools.files import Input, Source, writing
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import SLOT_LSB
from tdtools.programs.lint.engine import lint
from tdtools.programs.lint.rule import Finding
from tdtools.programs.lint.rules.weights import kernel_dma_out_of_bounds
from tdtools.programs.load import decode, reading_program, require_complete
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.catalog import Overlays, overlay_paths
from tdtools.programs.registers.fields import (
    FLOAT_FORMATS,
    HEAD_BITS,
    SLOT,
    WORD_BYTES,
    Field,
    FieldRef,
)
from tdtools.programs.registers.maps import INDEX_RANGE, expand_range
from tdtools.programs.selection import tasks_in

Assignments = Mapping[str, int | float | str]

_FRAMING = tuple(
    f"header.{name}" for name in ("task_size", "next_size", "next_pointer", "dependency_enable")
)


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
        return any(finding.severity != "note" for finding in self.findings)


def patch(
    source: Source,
    output: str | os.PathLike[str],
    values: Mapping[int, Assignments],
    *,
    raw: str | None = None,
    schema: Overlays = (),
) -> Patched:
    """Write a copy of a program with `{task_index: {name: value}}` set, and say what that caused.

    A value is an integer, an enum's name or, for a floating-point field, a float. `raw` and
    `schema` are as for `load`. Raises BuildError for what cannot be set, and then writes nothing.
    """
    overlays = overlay_paths(schema)
    with reading_program(source) as file:
        original = require_complete(decode(file, raw=raw, schema=overlays))
        return _write_copy(file, original, Path(output), values, raw, overlays)


def patch_tasks(
    path: str,
    output: Path,
    assignments: Iterable[str],
    ranges: Sequence[str],
    *,
    raw: str | None = None,
    schema: Overlays = (),
) -> Patched:
    """Make the same "NAME=VALUE" assignments in the tasks that `ranges` name, as `set` does."""
    values, overlays = _parse_assignments(assignments), overlay_paths(schema)
    with reading_program(path) as file:
        original = require_complete(decode(file, raw=raw, schema=overlays))
        if not ranges and len(original.tasks) > 1:
            tasks = wording.count(len(original.tasks), "task")
            raise UsageError(f"{path} has {tasks}; choose with --task N, or --task 0- for all")
        chosen = {task.index: values for task in tasks_in(original, ranges)}
        return _write_copy(file, original, output, chosen, raw, overlays)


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
    overlays: Sequence[str | os.PathLike[str]],
) -> Patched:
    edits = [edit for index in values for edit in _edits(original, index, values[index])]
    with writing(output, [file, *overlays]) as draft:
        draft.writelines(file.chunks(0, file.size()))
        for offset, word in _edited_words(original, edits).items():
            draft.seek(offset)
            draft.write(word.to_bytes(WORD_BYTES, "little"))
        # Reading the copy back catches what one value alone cannot show.
        edited = decode(Input(str(output), draft, None), raw=raw, schema=overlays)
        _check_result(original, edited, edits)
        found = _validity_findings(edited)
        known = _validity_findings(original) if found else {}
        caused = [finding for key, finding in found.items() if key not in known]
    return Patched(edited, tuple(edits), tuple(caused))


def _validity_findings(program: Program) -> dict[tuple[str, int | None, str], Finding]:
    findings = lint(program, [kernel_dma_out_of_bounds], strict=True)
    return {(finding.rule, finding.task, finding.message): finding for finding in findings}


def _edits(program: Program, index: int, values: Assignments) -> Iterator[Edit]:
    if not isinstance(index, int) or not 0 <= index < len(program.tasks):
        last = len(program.tasks) - 1
        raise UsageError(f"{program.path}: there is no task {index!r}; the last is {last}")
    descriptor = descriptor_of(program.tasks[index])
    for name, given in values.items():
        for ref in _refs(program.schema, name):
            before = descriptor.read(ref)
            if ref.word not in descriptor.layout.positions:
                raise BuildError(
                    f"task {index} does not write {ref.word.name}, and values are only changed in"
                    " place; `tdtools dump` shows what it writes"
                )
            if before is None or ref.field is HEAD_BITS:
                raise BuildError(f"{ref.name} would change the kind of a packet in task {index}")
            after = _number(ref.field, given)
            if ref.name in _FRAMING and after != before:
                raise BuildError(f"{ref.name} is part of the framing, which cannot be changed")
            yield Edit(index, ref.name, before, after)


def _refs(schema: Schema, name: str) -> list[FieldRef]:
    """Return the fields that a name stands for. It may have a range, and leave out its block."""
    if match := INDEX_RANGE.fullmatch(name):
        if int(match[2]) > int(match[3]):
            raise BuildError(f"{name}: give the lower index first")
        return [ref for element in expand_range(name) for ref in _refs(schema, element)]
    found = _matches(schema, name)
    if len(found) > 1:
        raise BuildError(f"{name} is ambiguous; write {' or '.join(ref.name for ref in found)}")
    if found:
        return found
    array = name.partition("[")[0]
    if elements := _matches(schema, f"{array}[0]"):
        last = elements[0].word.register.count - 1
        raise BuildError(f"{name}: give an index or a range of them, within {array}[0-{last}]")
    raise BuildError(schema.no_such_name(name))


def _matches(schema: Schema, name: str) -> list[FieldRef]:
    if ref := schema.find(name):
        return [ref]
    blocks = dict.fromkeys(["header", *schema.blocks])
    return [ref for block in blocks if (ref := schema.find(f"{block}.{name}"))]


def _number(field: Field, given: int | float | str) -> int:
    """Return the number that a field holds for a value, or for text as a user types it."""
    if isinstance(given, str) and given not in field.enum:
        given = _parse_number(field, given)
    if not isinstance(given, float):
        return field.number(given)
    if field.unit not in FLOAT_FORMATS:
        raise BuildError(f"{field.name} holds an integer, not {given}")
    with suppress(OverflowError):
        data = struct.pack(FLOAT_FORMATS[field.unit], given)
        if not given or struct.unpack(FLOAT_FORMATS[field.unit], data) != (0,):
            return field.number(int.from_bytes(data, "little"))
    raise BuildError(f"{given} does not fit {field.name}, which holds an {field.unit} number")


def _parse_number(field: Field, text: str) -> int | float | str:
    is_float = field.unit in FLOAT_FORMATS
    if is_float and text.isdecimal() and text.strip("0"):
        raise BuildError(f"{field.name} is a float: write {text}.0, or give its bits in hex")
    if not (is_float and text.startswith("-")):
        with suppress(ValueError):
            return int(text, 0)
    if is_float:
        try:
            number = float(text)
        except ValueError:
            raise BuildError(f"{field.name} must be a number such as 0.5, not {text!r}") from None
        if math.isinf(number) and "inf" not in text.lower():
            raise BuildError(f"{text} does not fit {field.name}")
        return number
    return text


def _edited_words(program: Program, edits: Iterable[Edit]) -> dict[int, int]:
    """Return the words that the edits touch, by their offset in the file."""
    words: dict[int, int] = {}
    for edit in edits:
        task = program.tasks[edit.task]
        position, mask, bits = _encode(task, _refs(program.schema, edit.name)[0], edit.after)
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
    word = int.from_bytes(ref.word.register.struct.build({ref.field.name: number}), "little")
    return position, ref.field.mask, word & ref.field.mask


def _check_result(original: Program, edited: Program, edits: Iterable[Edit]) -> None:
    def framing(program: Program) -> list[tuple[int, int]]:
        return [(task.offset, task.size) for task in program.tasks]

    if edited.errors or framing(edited) != framing(original):
        cause = "".join(f": {error.message}" for error in edited.errors[:1])
        raise BuildError(f"these values would change the framing of the tasks{cause}")
    for edit in edits:
        if edited.tasks[edit.task][edit.name] != edit.after:
            raise BuildError(f"{edit.name} shares its bits with another assignment, which differs")
