"""Reads the lines of one task in assembly text, and encodes the task."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from tdtools.errors import BuildError, did_you_mean
from tdtools.programs.assembly.conventions import LABEL, OWN_ID, usual_layout, with_high_words
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.encoding import HeadValues, TaskDraft, checked_layout
from tdtools.programs.descriptors.framing import lone_task
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.descriptors.positions import last_flag
from tdtools.programs.operations.lanes import core_counts
from tdtools.programs.operations.operation import Operation
from tdtools.programs.registers.fields import WORD_MASK, FieldRef, Word
from tdtools.programs.registers.vocabulary import Given, fields_if_any, fields_named, number_for

_REFERENCE = re.compile(rf"({LABEL.pattern})([+-]\d{{1,5}})?", re.ASCII)


class Reference(NamedTuple):
    """A field whose value is the id of a labelled task, or of its own task, plus `offset`."""

    ref: FieldRef
    label: str
    offset: int


class Values(NamedTuple):
    """What one line of `name=value` items gives."""

    draft: TaskDraft
    references: tuple[Reference, ...]


class Packets(NamedTuple):
    """The head words of a `packets` line, and the words that it gives for overwritten registers."""

    heads: tuple[int, ...]
    overwritten: tuple[int, ...]


def read_values(schema: Schema, items: Iterable[str]) -> Values:
    """Return a line's values. A short name is first looked for in the block of the one before."""
    draft, references, block = TaskDraft(), list[Reference](), ""
    for item in items:
        name, _, text = item.lower().partition("=")
        if not name or not text:
            raise BuildError(f"{item}: write NAME=VALUE, as in pe.operation=mul")
        if schema.find(f"{block}.{name.partition('[')[0]}{'[0]' * ('[' in name)}"):
            name = f"{block}.{name}"
        refs = fields_named(schema, name)
        block, field = refs[0].word.register.block, refs[0].field
        if field.positional and field.unit != "bytes" and (match := _REFERENCE.fullmatch(text)):
            references += (Reference(ref, match[1], int(match[2] or 0)) for ref in refs)
        else:
            draft.assign(schema, name, text)
    return Values(draft, tuple(references))


@lru_cache(1 << 10)
def read_packets(items: tuple[str, ...]) -> Packets:
    """Return a `packets` line, whose items are HEAD or HEAD=WORD,WORD…."""

    def word(text: str) -> int:
        if not re.fullmatch(r"0x[0-9a-f]{1,8}|0", text, re.IGNORECASE):
            raise BuildError(f"packets: {text} is not a word such as {WORD_MASK:#x}")
        return int(text, 0)

    parts = [item.partition("=") for item in items]
    overwritten = (word(text) for _, _, words in parts if words for text in words.split(","))
    return Packets(tuple(word(head) for head, _, _ in parts), tuple(overwritten))


class LineError(BuildError):
    """A mistake on another line than the one that is being read."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause)
        self.line = line


class TaskText:
    """A task whose lines are being read. `is_last` is False if its text says `last=no`.

    `tensors` has the name that each port gives, and `arrays` those of its kernel, bias and table.
    """

    def __init__(self, schema: Schema, line: int, label: str | None, is_last: bool) -> None:
        self.schema, self.line, self.label, self.is_last = schema, line, label, is_last
        self.draft = TaskDraft()
        self.packets: Packets | None = None
        self.tensors: dict[str, str] = {}
        self.arrays: dict[str, str] = {}
        self._typed: list[tuple[int, Values]] = []

    def add(self, line: int, values: Values) -> None:
        self.draft.update(values.draft)
        self._typed.append((line, values))

    def line_of(self, name: str) -> int:
        """Return the line on which a field is typed, or else that of the task."""
        ref = fields_named(self.schema, name)[0]
        return next((line for line, values in self._typed if values.draft.has(ref)), self.line)

    def is_typed(self, name: str) -> bool:
        ref = self.schema.find(name)
        return bool(ref and self.draft.has(ref) and self.line_of(name) != self.line)

    def typed_names(self) -> list[str]:
        return [
            ref.name for word in self.draft.words for ref in word.fields if self.is_typed(ref.name)
        ]

    def error_at(self, name: str, cause: str) -> LineError:
        return LineError(cause, self.line_of(name))

    def get(self, name: str) -> int:
        """Return a field's value so far, which is 0 if it has none."""
        return self.draft.get(fields_named(self.schema, name)[0])

    def derive(self, name: str, value: Given) -> int:
        """Give a value to a field that has none, and return what it holds then.

        A field that the generation lacks is passed over, and from h14 so is one's default.
        """
        number = 0
        for ref in fields_if_any(self.schema, name):
            is_given = self.draft.has(ref)
            number = self.draft.get(ref) if is_given else number_for(ref, value)
            if number != ref.default or self.schema.framing == "linked":
                self.draft.imply(ref, number)
        return number

    def derive_all(self, values: Mapping[str, Given]) -> None:
        for name, value in values.items():
            self.derive(name, value)

    def settle(self, ends: bool, ids: dict[str, int]) -> None:
        """Fill in what follows from the tasks before this one, and add its label to `ids`."""
        draft, identity = self.draft, self.schema.values["header.task_id"]
        draft.imply(identity, (ids.get(OWN_ID, -1) + 1) % len(identity.field.values))
        ids[OWN_ID] = draft.get(identity)
        for _, values in self._typed:
            for ref, label, offset in values.references:
                if label not in ids:
                    hint = did_you_mean(label, ids)
                    raise BuildError(f"{ref.name}: no earlier task has the label {label}{hint}")
                draft.set(ref, (ids[label] + offset) % len(ref.field.values))
        if self.label:
            ids[self.label] = ids[OWN_ID]
        if ends and self.is_last and (flag := last_flag(self.schema)):
            draft.imply(flag, 1)

    def choose_cores(self) -> None:
        """Use a core for each output channel, as far as there are any, unless the text says."""
        draft, schema, task = self.draft, self.schema, self.decoded()
        cores = schema.values["common.active_cores"]
        outputs, stacked = task.get("common.out_channels") or 1, core_counts(task)[1]
        draft.imply(cores, (min(outputs, max(schema.lane_count // stacked, 1)) - 1).bit_length())
        if enable := schema.find("header.core_enable"):
            draft.imply(enable, draft.get(cores) + stacked.bit_length())

    def decoded(self) -> Descriptor:
        """Return the task as it stands."""
        return lone_task(self.schema, self.encode())

    def operation(self) -> Operation:
        return Operation(self.decoded(), {})

    def encode(self) -> bytes:
        """Return the task's bytes."""
        draft, schema = self.draft, self.schema
        named = schema, draft.settle_header(schema), frozenset(draft.words)
        heads = tuple(draft.heads.items())
        if self.packets is None:
            return draft.encode(usual_layout(*named, heads))
        return draft.encode(*_listed_layout(*named, heads, self.packets))


@lru_cache(1 << 10)
def _listed_layout(
    schema: Schema, header_words: int, words: frozenset[Word], heads: HeadValues, packets: Packets
) -> tuple[Layout, Mapping[int, int]]:
    """Return the listed packets if they fit the values, or else new ones with their registers."""
    layout = checked_layout(schema, header_words, packets.heads)
    stale = layout.overwritten
    if len(stale) != len(packets.overwritten):
        raise BuildError(
            f"its packets overwrite {len(stale)} words, but give {len(packets.overwritten)};"
            " leave the line out to have the registers packed anew"
        )
    listed = set(layout.head_values.items())
    fits = set(heads) <= listed <= set(with_high_words(schema, heads))
    if fits and words <= layout.positions.keys():
        return layout, dict(zip(stale, packets.overwritten, strict=True))
    written = words.union(layout.positions)
    return usual_layout(schema, header_words, written, heads, fill_defaults=False), {}
