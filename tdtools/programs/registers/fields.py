"""Registers and their bit fields, with their names and the Construct struct of each word."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Literal

from construct import BitsInteger, BitStruct, ByteSwapped, Construct, Container, ExprAdapter

from tdtools.errors import BuildError, did_you_mean

WORD_BYTES = 4
WORD_BITS = 32
WORD_MASK = (1 << WORD_BITS) - 1
HEADER = "header"
UNKNOWN = "unknown"
UNNAMED = "unnamed"
FLOAT_FORMATS = {"fp16": "<e", "fp32": "<f"}  # by unit, for the struct module

Evidence = Literal["file", "reported", "inferred", "disputed"]


def bit_mask(lsb: int, width: int) -> int:
    return ((1 << width) - 1) << lsb


@dataclass(frozen=True, eq=False)
class Field:
    """Some bits of a register. Its value is those bits times `scale`.

    A view is a further name for bits that other fields have. It is read and set, but not listed.
    """

    name: str
    mask: int
    scale: int = 1
    unit: str = ""
    enum: Mapping[str, int] = dataclasses.field(default_factory=dict)
    default: int | None = None
    evidence: str = "inferred"
    description: str = ""
    positional: bool | Literal["common part"] = False
    aliases: tuple[str, ...] = ()
    view: bool = False

    @cached_property
    def lsb(self) -> int:
        return (self.mask & -self.mask).bit_length() - 1

    @property
    def width(self) -> int:
        return self.mask.bit_count()

    @property
    def signed(self) -> bool:
        return self.unit == "signed"

    @cached_property
    def values(self) -> range:
        """Every value that the field can hold."""
        lowest = -(1 << self.width - 1) if self.signed else 0
        return range(lowest * self.scale, (lowest + (1 << self.width)) * self.scale, self.scale)

    def label(self, value: int) -> str | None:
        """Return the first name of an enum value, or None if it has none."""
        return next((name for name, number in self.enum.items() if number == value), None)

    def as_float(self, value: int) -> float | None:
        """Return the number that these bits are in a floating-point field, or None in any other."""
        code = FLOAT_FORMATS.get(self.unit)
        return struct.unpack_from(code, value.to_bytes(WORD_BYTES, "little"))[0] if code else None

    def number(self, value: int | str) -> int:
        """Return `value`, or the number of that enum name. Raises BuildError unless it fits."""
        if isinstance(value, str) and value in self.enum:
            return self.enum[value]
        if not isinstance(value, int):
            allowed = " or ".join(["an integer", *self.enum])
            raise BuildError(f"{self.name} must be {allowed}, not {value!r}")
        if self.name == UNNAMED:
            if value & ~self.mask:
                raise BuildError(f"{value:#x} is not within the unnamed bits {self.mask:#x}")
        elif int(value) not in self.values:
            step = f" in steps of {self.scale}" if self.scale > 1 else ""
            span = f"{self.values[0]} to {self.values[-1]}{step}"
            raise BuildError(f"{value} does not fit {self.name}, which holds {span}")
        return int(value)


# What the head of a packet says about each register that it writes.
SLOT = Field("slot", bit_mask(0, 6), description="Base slot that is added at load time")
HEAD_BITS = Field("head_bits", WORD_MASK, description="Bits of the packet's head with no known use")


@dataclass(frozen=True, eq=False)
class Register:
    """A word of fields, or an array of them. In the header, `address` is the offset in the task."""

    block: str
    name: str
    address: int
    fields: tuple[Field, ...]
    count: int = 1
    stride: int = WORD_BYTES
    default_word: int | None = None
    reserved: bool = False
    views: tuple[Field, ...] = ()

    @property
    def full_name(self) -> str:
        """The name with its block, as in `ne.mac_config`."""
        return f"{self.block}.{self.name}"

    @cached_property
    def unnamed(self) -> Field:
        """The bits that no field names, as a field whose value is those bits in place."""
        mask = WORD_MASK & ~sum(field.mask for field in self.fields)
        return Field(UNNAMED, mask, description="The bits that no field names, in place")

    @cached_property
    def struct(self) -> Construct[Any, Any]:
        """The Construct struct between four bytes and {field: value, ..., "unnamed": bits}.

        When building, a missing field takes its default, or else 0.
        """
        edges = {0, WORD_BITS}.union(*((f.lsb, f.lsb + f.width) for f in self.fields))
        named = {field.lsb: field for field in self.fields}
        widths = {lsb: end - lsb for lsb, end in pairwise(sorted(edges))}
        gaps = [lsb for lsb in widths if lsb not in named]
        bits = BitStruct(
            *(
                f"bit{lsb}" / BitsInteger(width, signed=lsb in named and named[lsb].signed)
                for lsb, width in reversed(widths.items())
            )
        )

        def decode(pieces: Mapping[str, int], _context: object) -> Container[int]:
            values = {f.name: pieces[f"bit{lsb}"] * f.scale for lsb, f in named.items()}
            values[UNNAMED] = sum(pieces[f"bit{lsb}"] << lsb for lsb in gaps)
            return Container(values)

        def encode(given: Mapping[str, int | str], _context: object) -> dict[str, int]:
            values = self._with_defaults(given)
            pieces = {f"bit{lsb}": values[f.name] // f.scale for lsb, f in named.items()}
            for lsb in gaps:
                pieces[f"bit{lsb}"] = values[UNNAMED] >> lsb & bit_mask(0, widths[lsb])
            return pieces

        return ExprAdapter(ByteSwapped(bits), decode, encode)

    def reader(self, field: Field) -> Callable[[int], int]:
        """Return a function from this register's word to the value of `field`.

        The struct takes tens of microseconds per word, and ids and addresses never repeat. But a
        field's value is the sum of what its bytes give on their own, and bytes do repeat.
        """
        if field.view:
            return lambda word: (word & field.mask) >> field.lsb
        masks = a, b, c, d = [field.mask & 0xFF << lsb for lsb in range(0, WORD_BITS, 8)]
        parts: dict[int, int] = {}

        def read(word: int) -> int:
            try:
                return parts[word & a] + parts[word & b] + parts[word & c] + parts[word & d]
            except KeyError:
                parts.update({word & mask: self._parse(word & mask)[field.name] for mask in masks})
                return read(word)

        return read

    @cached_property
    def blank(self) -> int:
        """The word in which each field has its default, or else 0."""
        return int.from_bytes(self.struct.build({}), "little")

    def default(self, field: Field) -> int | None:
        """Return what `field` holds in a task that does not write this register, or None."""
        if field.view:
            defaults = [self.default(each) for each in self.fields if each.mask & field.mask]
            return None if None in defaults else self.reader(field)(self.blank)
        if field.default is None and self.default_word is not None:
            return self.reader(field)(self.default_word)
        return field.default

    @cached_property
    def _parse(self) -> Callable[[int], Mapping[str, int]]:
        return cache(lambda word: self.struct.parse(word.to_bytes(WORD_BYTES, "little")))

    def _with_defaults(self, given: Mapping[str, int | str]) -> dict[str, int]:
        fields = {field.name: field for field in (*self.fields, self.unnamed)}
        for name in given:
            if name not in fields:
                hint = did_you_mean(name, fields)
                raise BuildError(f"{self.full_name} has no field {name}{hint}")
        return {
            name: field.number(given[name]) if name in given else self.default(field) or 0
            for name, field in fields.items()
        }


@dataclass(frozen=True, eq=False)
class Word:
    """A register, or one element of an array of registers."""

    register: Register
    index: int | None = None

    @classmethod
    def unknown(cls, address: int, *, reserved: bool = False) -> Word:
        """Return the word `unknown.0x…`, for an address that has no register."""
        name = f"{address:#x}"
        return cls(Register(UNKNOWN, name, address, (Field(name, WORD_MASK),), reserved=reserved))

    @cached_property
    def name(self) -> str:
        return self.qualify(self.register.name)

    @cached_property
    def address(self) -> int:
        return self.register.address + (self.index or 0) * self.register.stride

    @property
    def in_header(self) -> bool:
        return self.register.block == HEADER

    @property
    def named(self) -> bool:
        """Whether the map has a register at this address."""
        return self.register.block != UNKNOWN

    @property
    def known(self) -> bool:
        """Whether the map expects tasks to write this address: it is named, or reserved."""
        return self.named or self.register.reserved

    @cached_property
    def fields(self) -> tuple[FieldRef, ...]:
        return tuple(FieldRef(self.qualify(f.name), self, f) for f in self.register.fields)

    @cached_property
    def views(self) -> tuple[FieldRef, ...]:
        return tuple(FieldRef(self.qualify(f.name), self, f) for f in self.register.views)

    @cached_property
    def whole(self) -> FieldRef:
        """All 32 bits, under the register's name."""
        return FieldRef(self.name, self, Field(self.register.name, WORD_MASK, view=True))

    @cached_property
    def slot_fields(self) -> tuple[tuple[FieldRef, FieldRef], ...]:
        """Each field `…_slot` of a header word, with the field `…_slot_enable` that turns it on."""
        named = {value.name: value for value in self.fields if self.in_header}
        return tuple(
            (value, named[f"{name}_enable"])
            for name, value in named.items()
            if name.endswith("_slot") and f"{name}_enable" in named
        )

    @cached_property
    def unnamed(self) -> FieldRef:
        return self._extra(self.register.unnamed)

    @cached_property
    def slot(self) -> FieldRef:
        return self._extra(SLOT)

    @cached_property
    def head_bits(self) -> FieldRef:
        return self._extra(HEAD_BITS)

    @property
    def extras(self) -> tuple[FieldRef, ...]:
        """The values besides the fields: the unnamed bits, and the packet's slot and head bits."""
        return self.unnamed, self.slot, self.head_bits

    def _extra(self, field: Field) -> FieldRef:
        return FieldRef(self.qualify(f"{self.register.name}.{field.name}"), self, field)

    def qualify(self, name: str) -> str:
        """Return a name with this word's block before it, and its index after it."""
        suffix = "" if self.index is None else f"[{self.index}]"
        return f"{self.register.block}.{name}{suffix}"


@dataclass(frozen=True, eq=False)
class FieldRef:
    """One field of one word, which a name such as `kernel_dma.coeff_size[3]` stands for."""

    name: str
    word: Word
    field: Field

    @cached_property
    def array(self) -> str:
        """The name without its index."""
        return self.name.partition("[")[0]

    @property
    def aliases(self) -> list[str]:
        return [self.word.qualify(alias) for alias in self.field.aliases]

    @cached_property
    def in_head(self) -> bool:
        return self.field is SLOT or self.field is HEAD_BITS

    @cached_property
    def default(self) -> int | None:
        return None if self.in_head else self.word.register.default(self.field)

    @cached_property
    def read(self) -> Callable[[int], int]:
        """The function from the register's word to this value."""
        return self.word.register.reader(self.field)

    def replace(self, word: int, number: int) -> int:
        """Return the register's word with another number in this field."""
        field = self.field
        bits = number if field.name == UNNAMED else number // field.scale << field.lsb
        return word & ~field.mask | bits & field.mask
