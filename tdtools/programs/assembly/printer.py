"""Prints the tasks of assembly text: a line for each register, without what can be left out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from tdtools.programs.assembly.conventions import (
    LABEL,
    OWN_ID,
    always_written,
    quoted,
    usual_layout,
    with_high_words,
)
from tdtools.programs.containers.image import StreamPlan
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.encoding import HeadValues
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.descriptors.positions import FRAMING_FIELDS, last_flag, tag_offset
from tdtools.programs.operations.words import Signature
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.registers.fields import UNNAMED, WORD_MASK, FieldRef, Register, Word
from tdtools.programs.registers.runs import fold
from tdtools.programs.registers.vocabulary import text_for

_INDENT = "  "
_TAG_MASK = 0xFF


@dataclass(frozen=True, eq=False)
class _Group:
    """The words of one register that a task writes, with the values in their packets' heads."""

    words: tuple[Word, ...]
    heads: HeadValues


class _GroupStep(NamedTuple):
    """How to find a group's numbers in a task. Of a header word, only the bits of `mask` matter."""

    group: _Group
    pick: Callable[[list[int]], Any]
    mask: int | None
    has_tags: bool


class _Line(NamedTuple):
    """A register's line, and those of its words that the line does not name."""

    text: str
    unnamed: tuple[Word, ...]


class TaskPrinter:
    """Makes the text of tasks. Registers and layouts repeat, so their lines are kept."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._flag = schema, last_flag(schema)
        self._id = schema.values["header.task_id"]
        self._dependency = schema.values["header.dependency_task_id"]
        framing = map(schema.find, (*FRAMING_FIELDS, "header.dependency_enable"))
        self._implied = {self._id, self._dependency, *framing}
        self._group = lru_cache(1 << 12)(_Group)
        self._steps = lru_cache(1 << 9)(self._make_steps)
        self._fields = lru_cache(1 << 12)(self._make_fields)
        self._line = lru_cache(1 << 14)(self._make_line)
        self._packets = lru_cache(1 << 9)(self._make_packets)

    def stream(self, stream: StreamPlan, tasks: Sequence[Task]) -> Iterator[str]:
        """Yield the text of each task of a stream."""
        labels, latest = self._labels(tasks), dict[int, str]()
        number = -1
        for position, task in enumerate(tasks):
            descriptor = descriptor_of(task)
            previous, number = number, descriptor.read(self._id) or 0
            is_last = task is tasks[-1]
            ends = is_last and bool(self._flag and descriptor.read(self._flag))
            items = ["task", labels[position]] if position in labels else ["task"]
            items += (f"layer={quoted(name)}" for name in task.layers)
            items += [f"gap={stream.gaps[position]:#x}"] if position in stream.gaps else []
            items += ["last=no"] if is_last and not ends else []
            text = f"\n{' '.join(items)}  # {task.index}: {_comment(task.op.signature)}\n"
            if number != (previous + 1) % len(self._id.field.values):
                text += f"{_INDENT}{self._id.name}={number}\n"
            if (awaited := descriptor.read(self._dependency)) is not None:
                text += f"{_INDENT}{self._dependency.name}={latest.get(awaited, awaited)}\n"
            # A chain that was cut short by hand still has the size of the task that followed.
            if is_last and (size := descriptor.get("header.next_size")):
                text += f"{_INDENT}header.next_size={size}\n"
            if position in labels:
                latest[number] = labels[position]
            yield text + self._registers(descriptor, number & _TAG_MASK, ends)

    def _labels(self, tasks: Sequence[Task]) -> dict[int, str]:
        """Return a label for each task that a later one waits for, by its position."""
        positions, labels = dict[int | None, int](), {}
        if all(
            descriptor_of(task).layout.header_words == self._schema.header_words for task in tasks
        ):
            return {}
        for position, descriptor in enumerate(map(descriptor_of, tasks)):
            if (awaited := positions.get(descriptor.read(self._dependency))) is not None:
                labels[awaited] = f"t{tasks[awaited].index}"
            positions[descriptor.read(self._id)] = position
        return labels

    def _registers(self, task: Descriptor, tag: int, ends: bool) -> str:
        layout, words = task.layout, task.words.tolist()
        lines = [
            self._line(
                group, pick(words) if mask is None else pick(words) & mask, has_tags and tag, ends
            )
            for group, pick, mask, has_tags in self._steps(layout)
        ]
        texts, unnamed = zip(*lines, strict=True)
        template, stale = self._packets(layout, tuple(chain.from_iterable(unnamed)))
        return "".join(texts) + template % tuple([words[position] for position in stale])

    def _make_steps(self, layout: Layout) -> list[_GroupStep]:
        by_register = defaultdict[Register, list[Word]](list)
        for word in sorted(layout.positions, key=layout.positions.__getitem__):
            by_register[word.register].append(word)
        heads, steps = self._named_heads(layout), []
        for words in by_register.values():
            refs = [ref for word in words for ref in word.fields]
            implied = sum(ref.field.mask for ref in refs if ref in self._implied)
            steps.append(
                _GroupStep(
                    self._group(
                        tuple(words), tuple(each for each in heads if each[0].word in words)
                    ),
                    itemgetter(*(layout.positions[word] for word in words)),
                    WORD_MASK & ~implied if implied else None,
                    any(tag_offset(ref) is not None for ref in refs),
                )
            )
        return steps

    def _named_heads(self, layout: Layout) -> HeadValues:
        """Return a layout's head values, without the slots that high words take from below."""
        named: HeadValues = ()
        for pair in sorted(layout.head_values.items(), key=lambda p: layout.positions[p[0].word]):
            named += () if pair in with_high_words(self._schema, named) else (pair,)
        return named

    def _make_line(self, group: _Group, picked: Any, tag: int, ends: bool) -> _Line:
        values, unnamed, flag = list[tuple[FieldRef, int]](), [], self._flag if ends else None
        raws = [picked] if isinstance(picked, int) else picked
        for word, raw in zip(group.words, raws, strict=True):
            shown = self._shown(word, raw, tag, flag)
            if not (
                shown or (flag and word is flag.word) or any(r.word is word for r, _ in group.heads)
            ):
                # That a register is written matters where its default is not known.
                shown = self._first_without_default(word)
                unnamed += [] if shown or word.in_header else [word]
            values += shown
        if len(group.words) == 1:
            items = [
                f"{ref.name}={_value(ref, number, tag)}" for ref, number in (*values, *group.heads)
            ]
        else:
            values.sort(key=lambda pair: (pair[0].field.name == UNNAMED, pair[0].field.lsb))
            items = [
                f"{run.name}={run.formula(0) or _value(run.values[0], run.rows[0][0] or 0, tag)}"
                for run in fold((ref, (number,)) for ref, number in (*values, *group.heads))
            ]
        items[1:] = [item.partition(".")[2] for item in items[1:]]
        return _Line(f"{_INDENT}{' '.join(items)}\n" if items else "", tuple(unnamed))

    def _shown(
        self, word: Word, raw: int, tag: int, flag: FieldRef | None
    ) -> list[tuple[FieldRef, int]]:
        """Return a word's values that are not at their default, and those that go with them."""
        changed, shown, is_changed = raw ^ word.register.blank, [], False
        for ref, mask, is_choice, may_be_tag in self._fields(word):
            if ref is flag:
                continue
            if changed & mask:
                is_changed = True
                shown.append((ref, ref.read(raw)))
            elif is_choice or (may_be_tag and _is_tag(ref, 0, tag)):
                shown.append((ref, 0))
        return shown if is_changed else []

    def _make_fields(self, word: Word) -> list[tuple[FieldRef, int, bool, bool]]:
        """Return each field with its mask, and whether its 0 is a choice or may be a tag."""
        return [
            (ref, ref.field.mask, _is_choice(ref), not ref.default and tag_offset(ref) is not None)
            for ref in (*word.fields, word.unnamed)
            if ref not in self._implied
        ]

    def _first_without_default(self, word: Word) -> list[tuple[FieldRef, int]]:
        fields = () if word in always_written(self._schema) else word.fields
        return [(ref, 0) for ref in fields if ref.default is None and ref not in self._implied][:1]

    def _make_packets(self, layout: Layout, unnamed: tuple[Word, ...]) -> tuple[str, list[int]]:
        """Return the `packets` line if a task needs one, and where its overwritten words lie."""
        if not layout.unknown_addresses:
            named, heads = frozenset(layout.positions.keys() - unnamed), self._named_heads(layout)
            if usual_layout(self._schema, layout.header_words, named, heads).heads == layout.heads:
                return "", []
        items, stale = [], layout.overwritten
        for (start, head), word in zip(layout.packets(), layout.head_words, strict=True):
            gaps = ["%#x" for at in stale if start < at <= start + len(head.addresses)]
            items.append(f"{word:#x}={','.join(gaps)}" if gaps else f"{word:#x}")
        return f"{_INDENT}{' '.join(['packets', *items])}\n", stale


def _is_choice(ref: FieldRef) -> bool:
    """Return whether a field's 0 is a choice with a name, and is not known to be its default."""
    return ref.default is None and ref.field.label(0) not in (None, "none")


def _is_tag(ref: FieldRef, number: int, tag: int) -> bool:
    offset = tag_offset(ref)
    return offset is not None and number == (tag + offset) % len(ref.field.values)


def _value(ref: FieldRef, number: int, tag: int) -> str:
    if _is_tag(ref, number, tag):
        return f"{OWN_ID}+{offset}" if (offset := tag_offset(ref)) else OWN_ID
    text = text_for(ref.field, number)
    # A user's map may give an enum names that are no single word.
    return str(number) if text in ref.field.enum and not LABEL.fullmatch(text) else text


@lru_cache(1 << 10)
def _comment(signature: Signature) -> str:
    return ascii(f"{signature.operation}, {signature.input} -> {signature.output}")[1:-1]
