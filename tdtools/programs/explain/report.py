"""The text and JSON views of `tdtools explain`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tdtools import wording
from tdtools.notch import Profile
from tdtools.notch.report import chip_json, chip_text, chips_text
from tdtools.output.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.programs.explain.lookup import (
    ChipTable,
    Explanation,
    HeadEntry,
    Location,
    RegisterEntry,
)
from tdtools.programs.lint.report import rule_heading, rule_json
from tdtools.programs.lint.rule import Rule
from tdtools.programs.program import Task
from tdtools.programs.registers.fields import WORD_BITS, Field
from tdtools.programs.registers.report import (
    address_text,
    bits_json,
    enum_text,
    evidence_legend,
    field_json,
    register_json,
    target_title,
    unit_text,
    value_text,
)
from tdtools.programs.show.values import head_text
from tdtools.wording import bit_range

_MAX_IN_FULL = 4
_KEYS = "abcdefghijklmnopqrstuvwxyzABCDEF"


def explain_text(
    entries: Sequence[Explanation], task: Task | None, path: str | None
) -> Iterator[Line]:
    """Yield each entry in full, or an index of them if there are many."""
    if task and any(isinstance(entry, RegisterEntry | HeadEntry) for entry in entries):
        yield from (f"In task {task.index} of {path}:", "")
    if len(entries) > _MAX_IN_FULL:
        yield from table([row for entry in entries for row in _index_rows(entry)])
        yield Styled(f"{len(entries)} matches. Name one to see it in full.", "dim")
        return
    for number, entry in enumerate(entries):
        if number:
            yield ""
        if isinstance(entry, Rule):
            yield from _rule(entry)
        elif isinstance(entry, Profile):
            yield from chip_text(entry)
        elif isinstance(entry, ChipTable):
            yield from chips_text(entry.profiles)
        elif isinstance(entry, HeadEntry):
            yield Styled(f"{entry.raw:#010x} is the head of a {head_text(entry.head)}", "heading")
            yield from (f"  @{word.address:#07x}  {word.name}" for word in entry.words)
        else:
            yield from _register(entry)


def _index_rows(entry: Explanation) -> Iterator[list[Span]]:
    if isinstance(entry, Rule):
        yield [entry.name, "rule", entry.summary]
    elif isinstance(entry, RegisterEntry):
        register = entry.word.register
        names = [field.name for field in register.fields]
        about = entry.field.description if entry.field else wording.listing(names)
        where = f"{entry.schema.target} {address_text(register)}"
        yield [f"{register.block}.{(entry.field or register).name}", where, about]


def _rule(rule: Rule) -> Iterator[Line]:
    yield rule_heading(rule)
    for text in filter(None, rule.description.split("\n\n")):
        yield ""
        yield from paragraph(" ".join(text.split()), indent="  ")


def _register(entry: RegisterEntry) -> Iterator[Line]:
    register, schema = entry.word.register, entry.schema
    subject = entry.field or register
    yield Styled(f"{register.block}.{subject.name}", "heading")
    if entry.field and entry.field.description:
        yield from paragraph(f"{entry.field.description}.", indent="  ")
    if entry.extra:
        yield from paragraph(f"Its .{entry.extra.name}: {entry.extra.description}.", indent="  ")
    yield ""
    yield f"  On {target_title(schema)}: register {register.name}, at {address_text(register)}"
    if entry.word.index or (entry.raw is not None and entry.word.index is not None):
        yield f"  {entry.word.name} is at {entry.word.address:#x}"
    yield ""
    keys = dict(zip(reversed(register.fields), _KEYS, strict=False))
    yield from _drawing(keys, entry.raw)
    yield ""
    yield from _fields(entry, keys)
    if entry.locations:
        yield ""
        yield from _locations(entry.locations)
    if entry.word.named:
        shown = [*register.fields, *(each.field for each in entry.locations if each.field)]
        yield ""
        yield from evidence_legend({field.evidence for field in shown}, indent="  ")


def _drawing(keys: dict[Field, str], raw: int | None) -> Iterator[Line]:
    """Draw one column per bit, from 31 down, with its field's letter or else a dot."""
    bits = range(WORD_BITS - 1, -1, -1)
    owners = [next((key for f, key in keys.items() if f.mask >> bit & 1), ".") for bit in bits]
    spans = [len(list(run)) for _, run in groupby(owners)]

    def boxed(cells: Sequence[str]) -> str:
        remaining = iter(cells)
        return "  |" + "".join(" ".join(next(remaining) for _ in range(n)) + "|" for n in spans)

    yield Styled("   " + " ".join(str(bit // 10 or " ") for bit in bits), "dim")
    yield Styled("   " + " ".join(str(bit % 10) for bit in bits), "dim")
    yield boxed(owners)
    if raw is not None:
        yield f"{boxed([str(raw >> bit & 1) for bit in bits])}  {raw:#010x} in this task"


def _fields(entry: RegisterEntry, keys: dict[Field, str]) -> Iterator[Line]:
    register = entry.word.register
    rows: list[list[Span]] = [headings("", "bits", "field", "unit", "default", "evidence")]
    for field, key in keys.items():
        default = register.default(field)
        name = Styled(field.name, "heading") if field is entry.field else field.name
        default_text = "not known" if default is None else value_text(field, default)
        evidence = field.evidence if entry.word.named else "none"
        bits = bit_range(field.lsb, field.width)
        rows.append([key, bits, name, unit_text(field) or "-", default_text, evidence])
        if entry.raw is not None:
            rows[-1].append(value_text(field, register.reader(field)(entry.raw)))
    if entry.raw is not None:
        rows[0] += headings("in this task")
    head, *lines = table(rows, indent="  ")
    yield head
    for field, line in zip(keys, lines, strict=True):
        yield line
        notes = [f"{field.description}."] if field.description and field is not entry.field else []
        if field.enum:
            notes.append(f"{enum_text(field)}.")
        if field.positional:
            part = "It" if field.positional is True else "The part common to all lanes"
            notes.append(f"{part} follows from the task's position.")
        yield from paragraph(" ".join(notes), indent=" " * 12)


def _locations(locations: Sequence[Location]) -> Iterator[Line]:
    rows: dict[tuple[str, ...], list[str]] = {}
    for target, register, field in locations:
        details = (bit_range(field.lsb, field.width), field.evidence) if field else ()
        rows.setdefault((register.name, address_text(register), *details), []).append(target)
    names = ["generation", "register", "at", "bits", "evidence"][: 1 + len(next(iter(rows)))]
    body: list[list[Span]] = [[", ".join(targets), *row] for row, targets in rows.items()]
    yield from table([headings(*names), *body], indent="  ")


def explain_json(entries: Sequence[Explanation]) -> dict[str, Any]:
    """Return the document, with one list per kind of entry."""
    profiles = [entry for entry in entries if isinstance(entry, Profile)]
    profiles += [each for e in entries if isinstance(e, ChipTable) for each in e.profiles]
    return {
        "rules": (rule_json(e) for e in entries if isinstance(e, Rule)),
        "registers": (_register_json(e) for e in entries if isinstance(e, RegisterEntry)),
        "packets": (
            {"head": e.raw, "kind": e.head.kind, "slot": e.head.slot, "addresses": e.head.addresses}
            for e in entries
            if isinstance(e, HeadEntry)
        ),
        "chips": map(chip_json, profiles),
    }


def _register_json(entry: RegisterEntry) -> dict[str, Any]:
    register, raw = entry.word.register, entry.raw
    return {
        "target": entry.schema.target,
        **register_json(register),
        "index": entry.word.index,
        "word": raw,
        "fields": [
            field_json(register, field)
            | {"value": None if raw is None else register.reader(field)(raw)}
            for field in register.fields
        ],
        "generations": [
            {"target": target, **register_json(other), **(bits_json(field) if field else {})}
            for target, other, field in entry.locations
        ],
    }
