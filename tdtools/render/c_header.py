"""`tdtools schema --format c`: a generation's map as C macros.

The header includes nothing, so that a kernel driver can use it. A user's schema file may hold any
text, so all text passes through `_comment` or `_identifier`.
"""

import re

from tdtools.errors import SchemaError
from tdtools.registers.fields import Field, Register
from tdtools.registers.maps import RegisterMap
from tdtools.render.schema import address_text, field_notes, target_title
from tdtools.render.terminal import printable
from tdtools.render.values import bit_range

_LEGEND = """\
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


def c_header(schema: RegisterMap) -> str:
    """Return the header. Raises SchemaError if two of the map's names give one C name."""
    header = _Header(_identifier(f"ane_{schema.target}"))
    guard = f"{header.prefix}_REGISTERS_H"
    header.lines += [_comment(f"The Apple Neural Engine's registers: {target_title(schema)}")]
    header.lines += [_LEGEND, f"#ifndef {guard}", f"#define {guard}", ""]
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
    return f"({number})" if number < 0 else str(number) if number < 256 else hex(number)


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", text).upper()


def _comment(text: str) -> str:
    """Return a one-line comment that the text can neither end nor nest another in."""
    return f"/* {re.sub(r'(?<=[*])(?=/)|(?<=/)(?=[*])|(?<=[?])(?=[?])', ' ', printable(text))} */"
