"""A generation's whole map as text, as JSON and as a C header.

The header includes nothing, so that a kernel driver can use it. A user's schema file may hold any
text, so all text in it passes through `_comment` or `_identifier`.
"""

import re
from collections.abc import Container, Iterator
from typing import Any

from tdtools import wording
from tdtools.errors import SchemaError
from tdtools.output.terminal import Line, Styled, paragraph, printable
from tdtools.programs.registers.fields import HEADER, Field, Register
from tdtools.programs.registers.maps import RegisterMap
from tdtools.wording import bit_range, number_text

_EVIDENCE_MEANINGS = {
    "file": "real values fit it",
    "reported": "a public source says so",
    "inferred": "taken from a neighbouring generation",
    "disputed": "sources disagree",
}
_C_LEGEND = """\
/*
 * Written by `tdtools schema --format c`. Apple does not document these registers; each field's
 * comment gives the evidence for it.
 *
 *   REG_BLOCK_REGISTER        its byte address; in the header block, its offset in the task
 *   REG_BLOCK_REGISTER(i)     the same for element i of an array, which also has a _COUNT
 *   BLOCK_FIELD_SHIFT, _MASK  where the field is in its register's word
 *   BLOCK_FIELD_GET(word)     its value, scaled and signed as tdtools shows it
 *   BLOCK_FIELD_PACK(value)   its bits in place; a value that does not fit is cut short
 *   BLOCK_FIELD_DEFAULT       its value in a task that does not write it, where that is known
 *   ENUM_BLOCK_FIELD_NAME     a named value
 */"""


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
    yield from evidence_legend(_EVIDENCE_MEANINGS)


def evidence_legend(levels: Container[str], indent: str = "") -> list[Line]:
    """Return a paragraph that says what these levels of evidence mean."""
    parts = [f"{level}: {text}" for level, text in _EVIDENCE_MEANINGS.items() if level in levels]
    return [Styled(line, "dim") for line in paragraph(f"Evidence. {'; '.join(parts)}.", indent)]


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
    """Return a field's named values, as in "0 = none, 1 = abs", each by its first name."""
    return ", ".join(f"{n} = {field.label(n)}" for n in dict.fromkeys(field.enum.values()))


def meaning(field: Field, number: int) -> str | None:
    """Return a value's readable form: an enum's name, a float, or a count in decimal."""
    if (real := field.as_float(number)) is not None:
        return f"{real:.6g}"
    if field.unit in ("elements", "words") and number >= 10:
        return str(number)
    return field.label(number)


def value_text(field: Field, number: int) -> str:
    """Return a field's value with its meaning, as in "2 (fp16)"."""
    explained = meaning(field, number)
    return f"{number_text(number)} ({explained})" if explained else number_text(number)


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


def c_header(schema: RegisterMap) -> str:
    """Return the header. Raises SchemaError if two of the map's names give one C name."""
    header = _Header(_identifier(f"ane_{schema.target}"))
    guard = f"{header.prefix}_REGISTERS_H"
    header.lines += [_comment(f"The Apple Neural Engine's registers: {target_title(schema)}")]
    header.lines += [_C_LEGEND, f"#ifndef {guard}", f"#define {guard}", ""]
    header.define("subtype", schema.subtype)
    header.define(f"framing_{schema.framing}", 1)
    header.define("header_words", schema.header_words)
    header.define("lane_count", schema.lane_count)
    for register in schema.registers.values():
        header.add_register(register)
    return "\n".join([*header.lines, "", "#endif", ""])


class _Header:
    """Collects the lines of a header, and makes sure that no macro is defined twice."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.lines: list[str] = []
        self.macros: set[str] = set()

    def macro(self, name: str) -> str:
        return f"{self.prefix}_{_identifier(name)}"

    def define(self, name: str, body: str | int, parameter: str = "") -> None:
        macro = self.macro(name)
        if macro in self.macros:
            raise SchemaError(f"two names of the map would both be {macro} in C; rename one")
        self.macros.add(macro)
        text = body if isinstance(body, str) else _literal(body)
        self.lines.append(f"#define {macro}{f'({parameter})' if parameter else ''} {text}")

    def add_register(self, register: Register) -> None:
        name = f"reg_{register.full_name}"
        self.lines += ["", _comment(f"{register.full_name}, at {address_text(register)}")]
        if register.count > 1:
            self.define(name, f"({register.address:#x}u + {register.stride:#x}u * (i))", "i")
            self.define(f"{name}_count", register.count)
        else:
            self.define(name, f"{register.address:#x}u")
        for field in register.fields:
            self.add_field(register, field)

    def add_field(self, register: Register, field: Field) -> None:
        name, mask = f"{register.block}.{field.name}", f"{field.mask:#x}u"
        where = f"{name}, bits {bit_range(field.lsb, field.width)} (evidence: {field.evidence})"
        self.lines.append(_comment(f"{where}. {field_notes(register, field)}".rstrip(". ")))
        self.define(f"{name}_shift", field.lsb)
        self.define(f"{name}_mask", mask)
        self.define(f"{name}_get", _getter(field), "word")
        steps = "(value)" if field.scale == 1 else f"((value) / {field.scale:#x}LL)"
        self.define(f"{name}_pack", f"(((unsigned){steps} << {field.lsb}) & {mask})", "value")
        if (default := register.default(field)) is not None:
            self.define(f"{name}_default", default)
        for label, number in field.enum.items():
            # A label is any text, so two may differ only in what C cannot spell.
            constant = f"enum_{name}_{label}"
            while self.macro(constant) in self.macros:
                constant += f"_{number}"
            self.define(constant, number)


def _getter(field: Field) -> str:
    """Return the C expression for a field's value, given its register's `word`."""
    bits = f"(((word) & {field.mask:#x}u) >> {field.lsb})"
    if field.signed:
        sign = 1 << field.width - 1
        bits = f"((long long)({bits} ^ {sign:#x}u) - {sign:#x}LL)"
    suffix = "LL" if field.signed else "ULL"
    return bits if field.scale == 1 else f"({bits} * {field.scale:#x}{suffix})"


def _literal(number: int) -> str:
    if number < 0:
        return f"({number})"
    return str(number) if number < 256 else hex(number)


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", text).upper()


def _comment(text: str) -> str:
    """Return a one-line comment that the text can neither end nor nest another in."""
    return f"/* {re.sub(r'(?<=[*])(?=/)|(?<=/)(?=[*])|(?<=[?])(?=[?])', ' ', printable(text))} */"
