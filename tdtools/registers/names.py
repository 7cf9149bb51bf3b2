"""How the words of registers, and the values in them, get their names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tdtools.registers.fields import HEADER, WORD_MASK, Field, Register, bit_mask

UNKNOWN = "unknown"

# What the head of a packet says about each register that it writes.
SLOT = Field("slot", bit_mask(0, 6), description="Base slot that is added at load time")
HEAD_BITS = Field("head_bits", WORD_MASK, description="Bits of the packet's head with no known use")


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
        """The values that most tasks do not have."""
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
