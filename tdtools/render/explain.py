"""`tdtools explain`."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tdtools import wording
from tdtools.explaining import Entry, HeadEntry, Place, RegisterEntry
from tdtools.linting.rules import Rule
from tdtools.registers.fields import HEADER, WORD_BITS, Field, Register
from tdtools.render.rules import rule_heading, rule_json
from tdtools.render.terminal import Line, Span, Styled, headings, paragraph, table
from tdtools.render.values import bit_range, head_text, value_text

_MOST_IN_FULL = 4
_KEYS = "abcdefghijklmnopqrstuvwxyzABCDEF"
_EVIDENCE = {
    "file": "real values fit it",
    "reported": "a public source says so",
    "inferred": "taken from a neighbouring generation",
    "disputed": "sources disagree",
}


def explain_text(entries: Sequence[Entry]) -> Iterator[Line]:
    if len(entries) > _MOST_IN_FULL:
        yield from table([row for entry in entries for row in _index_rows(entry)])
        yield Styled(f"{len(entries)} matches. Name one to see it in full.", "dim")
        return
    for number, entry in enumerate(entries):
        if number:
            yield ""
        if isinstance(entry, Rule):
            yield from _rule(entry)
        elif isinstance(entry, HeadEntry):
            yield Styled(f"{entry.raw:#010x} is the head of a {head_text(entry.head)}", "heading")
            yield from (f"  @{word.address:#07x}  {word.name}" for word in entry.words)
        else:
            yield from _register(entry)


def _index_rows(entry: Entry) -> Iterator[list[Span]]:
    if isinstance(entry, Rule):
        yield [entry.name, "rule", entry.summary]
    elif isinstance(entry, RegisterEntry):
        register = entry.word.register
        names = [field.name for field in register.fields]
        about = entry.field.description if entry.field else wording.listing(names)
        where = f"{entry.schema.target} {_address(register)}"
        yield [f"{register.block}.{(entry.field or register).name}", where, about]


def _rule(rule: Rule) -> Iterator[Line]:
    yield rule_heading(rule)
    for text in filter(None, rule.description.split("\n\n")):
        yield ""
        yield from paragraph(" ".join(text.split()), indent="  ")


def _register(entry: RegisterEntry) -> Iterator[Line]:
    register, schema = entry.word.register, entry.schema
    chips = f" ({', '.join(schema.chips)})" if schema.chips else ""
    subject = entry.field or register
    yield Styled(f"{register.block}.{subject.name}", "heading")
    if entry.field and entry.field.description:
        yield from paragraph(f"{entry.field.description}.", indent="  ")
    if entry.extra:
        yield from paragraph(f"Its .{entry.extra.name}: {entry.extra.description}.", indent="  ")
    yield ""
    yield f"  On {schema.target}{chips}: register {register.name}, at {_address(register)}"
    if entry.word.index or (entry.raw is not None and entry.word.index is not None):
        yield f"  {entry.word.name} is at {entry.word.address:#x}"
    yield ""
    keys = dict(zip(reversed(register.fields), _KEYS, strict=False))
    yield from _drawing(keys, entry.raw)
    yield ""
    yield from _fields(entry, keys)
    if entry.places:
        yield ""
        yield from _places(entry.places)
    used = {f.evidence for f in register.fields} | {
        p.field.evidence for p in entry.places if p.field
    }
    legend = "; ".join(f"{level}: {text}" for level, text in _EVIDENCE.items() if level in used)
    if entry.word.named:
        yield ""
        yield from (Styled(line, "dim") for line in paragraph(f"Evidence. {legend}.", indent="  "))


def _drawing(keys: dict[Field, str], raw: int | None) -> Iterator[Line]:
    """A column a bit, from 31 down, marked with its field's letter, or a dot if it has none."""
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
        rows.append([key, bits, name, _unit(field), default_text, evidence])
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
            notes.append(", ".join(f"{n} = {name}" for name, n in field.enum.items()) + ".")
        if field.positional:
            part = "It" if field.positional is True else "The part common to all lanes"
            notes.append(f"{part} follows from the task's position.")
        yield from paragraph(" ".join(notes), indent=" " * 12)


def _places(places: Sequence[Place]) -> Iterator[Line]:
    rows: dict[tuple[str, ...], list[str]] = {}
    for target, register, field in places:
        details = (bit_range(field.lsb, field.width), field.evidence) if field else ()
        rows.setdefault((register.name, _address(register), *details), []).append(target)
    names = ["generation", "register", "at", "bits", "evidence"][: 1 + len(next(iter(rows)))]
    body: list[list[Span]] = [[", ".join(targets), *row] for row, targets in rows.items()]
    yield from table([headings(*names), *body], indent="  ")


def _address(register: Register) -> str:
    start = f"TD+{register.address:#05x}" if register.block == HEADER else f"{register.address:#x}"
    array = f" + {register.stride:#x}*i, i < {register.count}" if register.count > 1 else ""
    return start + array


def _unit(field: Field) -> str:
    return f"{field.unit}, in steps of {field.scale}" if field.scale > 1 else field.unit or "-"


def explain_json(entries: Sequence[Entry]) -> dict[str, Any]:
    return {
        "rules": (rule_json(e) for e in entries if isinstance(e, Rule)),
        "registers": (_register_json(e) for e in entries if isinstance(e, RegisterEntry)),
        "packets": (
            {"head": e.raw, "kind": e.head.kind, "slot": e.head.slot, "addresses": e.head.addresses}
            for e in entries
            if isinstance(e, HeadEntry)
        ),
    }


def _register_json(entry: RegisterEntry) -> dict[str, Any]:
    register = entry.word.register

    def placed(target: str, register: Register) -> dict[str, Any]:
        name = f"{register.block}.{register.name}"
        where = {key: getattr(register, key) for key in ("address", "count", "stride")}
        return {"target": target, "name": name, **where}

    def bits(field: Field | None) -> dict[str, Any]:
        return {key: getattr(field, key) for key in ("lsb", "width", "evidence") if field}

    fields = [
        {
            "name": f"{register.block}.{field.name}",
            **bits(field),
            **{key: getattr(field, key) for key in ("scale", "unit", "enum", "description")},
            "default": register.default(field),
            "value": None if entry.raw is None else register.reader(field)(entry.raw),
        }
        for field in register.fields
    ]
    return placed(entry.schema.target, register) | {
        "index": entry.word.index,
        "word": entry.raw,
        "fields": fields,
        "generations": [placed(p.target, p.register) | bits(p.field) for p in entry.places],
    }
