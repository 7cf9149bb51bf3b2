"""The names and values that users write: in `set`, `build_task`, `task[…]` and assembly text."""

import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import cast

from tdtools.errors import BuildError
from tdtools.programs.registers.fields import FLOAT_FORMATS, UNNAMED, Field, FieldRef
from tdtools.programs.registers.maps import INDEX_RANGE, RegisterMap, expand_range
from tdtools.wording import number_text

# An integer, an enum's name, a float for a float field, or any of them as text.
Given = int | float | str

_FLOAT_DIGITS = 10
_PREFIXED_INTEGER = re.compile(r"0[xob]", re.IGNORECASE)
# Lanes with equal steps, as `dump` prints them: i*0x800, or 0x40+i*0x800.
_FORMULA = re.compile(r"(?:(-?\w+)([+-]))?i\*(\w+)", re.IGNORECASE)


@lru_cache(1 << 12)
def fields_named(schema: RegisterMap, name: str) -> tuple[FieldRef, ...]:
    """Return the field or whole register that a name stands for, or those of a range of lanes.

    The name may leave out its block. Raises BuildError.
    """
    if not isinstance(name, str):
        raise BuildError(f"{name!r} is no name; give one such as common.in_width, as dump shows it")
    if match := INDEX_RANGE.fullmatch(name):
        if int(match[2]) > int(match[3]):
            raise BuildError(f"{name}: give the lower index first")
        return tuple(ref for element in expand_range(name) for ref in fields_named(schema, element))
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


@lru_cache(1 << 12)
def fields_if_any(schema: RegisterMap, name: str) -> tuple[FieldRef, ...]:
    """Return what `fields_named` does, or nothing for a name that it refuses."""
    with suppress(BuildError):
        return fields_named(schema, name)
    return ()


def has_name(schema: RegisterMap, name: str) -> bool:
    """Return whether a name stands for anything in a generation, even if it is ambiguous."""
    return all(_matches(schema, each) for each in expand_range(name) or [name])


def _matches(schema: RegisterMap, name: str) -> tuple[FieldRef, ...]:
    if ref := schema.find(name):
        return (ref,)
    found = [ref for block in schema.blocks if (ref := schema.find(f"{block}.{name}"))]
    # If a field and a register of another block share the name, the field is meant.
    return tuple([ref for ref in found if ref is not ref.word.whole] or found)


def number_for(ref: FieldRef, given: Given) -> int:
    """Return the number that a field holds for a value. Raises BuildError unless it fits."""
    field = ref.field
    given = parse_value(ref, given) if isinstance(given, str) else given
    if not isinstance(given, float):
        return field.number(given)
    if field.unit not in FLOAT_FORMATS:
        raise BuildError(f"{field.name} holds an integer, not {given}")
    with suppress(OverflowError):
        bits = int.from_bytes(struct.pack(FLOAT_FORMATS[field.unit], given), "little")
        if not given or field.as_float(bits):
            return field.number(bits)
    raise BuildError(f"{given} does not fit {field.name}, which holds an {field.unit} number")


def parse_value(ref: FieldRef, text: str) -> Given:
    """Return the integer, float or enum name that a text stands for, whether or not it fits."""
    field, index = ref.field, ref.word.index
    if (text := text.strip()) in field.enum:
        return text
    if index is not None and (formula := _FORMULA.fullmatch(text)):
        with suppress(ValueError):
            return int(formula[1] or "0", 0) + index * int((formula[2] or "") + formula[3], 0)
    if field.unit not in FLOAT_FORMATS or _PREFIXED_INTEGER.match(text):
        with suppress(ValueError):
            return int(text, 10 if text.isdecimal() else 0)
        return next((name for name in field.enum if name.lower() == text.lower()), text)
    if text.isdecimal() and text.strip("0"):
        raise BuildError(f"{field.name} is a float: write {text}.0, or give its bits in hex")
    try:
        number = float(text)
    except ValueError:
        raise BuildError(f"{field.name} must be a number such as 0.5, not {text!r}") from None
    if math.isinf(number) and "inf" not in text.lower():
        raise BuildError(f"{text} does not fit {field.name}")
    return number


def text_for(field: Field, number: int) -> str:
    """Return the shortest natural text that `number_for` turns back into this number."""
    return writer(field)(number)


@lru_cache(1 << 12)
def writer(field: Field) -> Callable[[int], str]:
    """Return `text_for` for one field."""
    if field.unit in FLOAT_FORMATS:
        return partial(_float_text, field)
    is_bits = field.unit == "bytes" or field.name == UNNAMED or (not field.unit and field.width > 8)
    plain = number_text if is_bits else str
    return (lambda number: field.label(number) or plain(number)) if field.enum else plain


def _float_text(field: Field, number: int) -> str:
    value = cast(float, field.as_float(number))
    if math.isnan(value):
        return f"{number:#x}"
    code = FLOAT_FORMATS[field.unit]
    for digits in range(1, _FLOAT_DIGITS):
        with suppress(OverflowError):
            if struct.pack(code, short := float(f"{value:.{digits}g}")) == struct.pack(code, value):
                return repr(short)
    return repr(value)
