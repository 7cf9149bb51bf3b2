"""`tdtools schema` as text and JSON: a generation's whole map, with its ancestors merged in."""

from collections.abc import Iterator
from typing import Any

from tdtools import wording
from tdtools.registers.fields import HEADER, Field, Register
from tdtools.registers.maps import RegisterMap
from tdtools.render.terminal import Line, Styled, paragraph
from tdtools.render.values import bit_range, value_text

EVIDENCE = {
    "file": "real values fit it",
    "reported": "a public source says so",
    "inferred": "taken from a neighbouring generation",
    "disputed": "sources disagree",
}


def schema_text(schema: RegisterMap) -> Iterator[Line]:
    """Yield one line per field. Columns are fixed, so that a change to a map alters few lines."""
    yield [
        Styled(target_title(schema), "heading"),
        f": subtype {schema.subtype}, {schema.framing} framing,"
        f" {wording.count(schema.header_words, 'header word')},"
        f" {wording.count(schema.lane_count, 'lane')}",
    ]
    yield Styled("Each field has its bits, name and evidence, then what else is known.", "dim")
    for register in schema.registers.values():
        word = register.default_word
        default = "" if word is None else f", default word {word:#x}"
        yield ""
        yield [Styled(register.full_name, "heading"), f" at {address_text(register)}{default}"]
        for field in register.fields:
            bits, name = bit_range(field.lsb, field.width), f"{register.block}.{field.name}"
            yield f"  {bits:5}  {name:40}  {field.evidence:8}  {field_notes(register, field)}"
    if schema.reserved:
        yield ""
        yield Styled("Written by real tasks, with no known meaning", "heading")
        yield from (f"  {schema.word_at(address).name}" for address in schema.reserved)
    yield ""
    legend = "; ".join(f"{level}: {text}" for level, text in EVIDENCE.items())
    yield from (Styled(line, "dim") for line in paragraph(f"Evidence. {legend}."))


def target_title(schema: RegisterMap) -> str:
    """Return a generation with its chips, as in "h15 (A16, M3)"."""
    return f"{schema.target} ({', '.join(schema.chips)})" if schema.chips else schema.target


def address_text(register: Register) -> str:
    """Return where a register is, as in "TD+0x004" or "0x55a0 + 0x4*i, i < 16"."""
    start = f"TD+{register.address:#05x}" if register.block == HEADER else f"{register.address:#x}"
    array = f" + {register.stride:#x}*i, i < {register.count}" if register.count > 1 else ""
    return start + array


def unit_text(field: Field) -> str:
    """Return a field's unit, with its scale if it has one."""
    return f"{field.unit}, in steps of {field.scale}" if field.scale > 1 else field.unit


def enum_text(field: Field) -> str:
    """Return a field's named values, as in "0 = none, 1 = abs"."""
    return ", ".join(f"{number} = {name}" for name, number in field.enum.items())


def field_notes(register: Register, field: Field) -> str:
    """Return what a map says of a field beyond its name, bits and evidence, on one line."""
    default = register.default(field)
    notes = [
        unit_text(field),
        enum_text(field),
        "" if default is None else f"default {value_text(field, default)}",
        "positional" if field.positional is True else "",
        "its common part is positional" if field.positional == "common part" else "",
        *(f"also called {alias}" for alias in field.aliases),
        "also part of unnamed" if field.also_unnamed else "",
    ]
    facts = "; ".join(filter(None, notes))
    return " ".join(filter(None, [field.description, facts and f"[{facts}]"]))


def schema_json(schema: RegisterMap) -> dict[str, Any]:
    """Return the document of a map."""
    return {
        "target": schema.target,
        "subtype": schema.subtype,
        "chips": schema.chips,
        "framing": schema.framing,
        "header_words": schema.header_words,
        "lane_count": schema.lane_count,
        "blocks": [{"name": block.name, "base": block.base} for block in schema.blocks.values()],
        "reserved": schema.reserved,
        "registers": (
            register_json(register)
            | {
                "block": register.block,
                "default_word": register.default_word,
                "fields": [field_json(register, field) for field in register.fields],
            }
            for register in schema.registers.values()
        ),
    }


def register_json(register: Register) -> dict[str, Any]:
    """Return a register's name and where it is."""
    return {
        "name": register.full_name,
        "address": register.address,
        "count": register.count,
        "stride": register.stride,
    }


def bits_json(field: Field) -> dict[str, Any]:
    """Return where a field is in its register, and the evidence for that."""
    return {"lsb": field.lsb, "width": field.width, "evidence": field.evidence}


def field_json(register: Register, field: Field) -> dict[str, Any]:
    """Return all that a map says of a field."""
    return {
        "name": f"{register.block}.{field.name}",
        **bits_json(field),
        "scale": field.scale,
        "unit": field.unit,
        "enum": field.enum,
        "description": field.description,
        "default": register.default(field),
        "positional": bool(field.positional),
        "aliases": [f"{register.block}.{alias}" for alias in field.aliases],
    }
