"""A generation's register map, searchable by name, pattern and address."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import cached_property
from weakref import WeakValueDictionary

from tdtools.errors import did_you_mean
from tdtools.programs.registers.fields import HEADER, UNKNOWN, WORD_BYTES, FieldRef, Register, Word

_UNKNOWN_NAME = re.compile(rf"{UNKNOWN}\.(0x[0-9a-f]{{1,8}})")
INDEX_RANGE = re.compile(r"(.*)\[([0-9]{1,3})-([0-9]{1,3})\]")


@dataclass(frozen=True)
class RegisterBlock:
    """A unit of the engine. `object_offset` is where Apple's compiler keeps its registers."""

    name: str
    base: int
    object_offset: int | None = None
    reserved: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class RegisterMap:
    """Everything that one file of schemas/ and its ancestors say."""

    target: str
    subtype: int
    chips: tuple[str, ...]
    framing: str
    header_words: int
    procedure_commands: bool
    td_version: int | None
    blocks: Mapping[str, RegisterBlock]
    registers: Mapping[str, Register]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.target}>"

    @cached_property
    def words(self) -> tuple[Word, ...]:
        return tuple(
            Word(register, index if register.count > 1 else None)
            for register in self.registers.values()
            for index in range(register.count)
        )

    @cached_property
    def header(self) -> tuple[Word, ...]:
        """The fixed header words in order, then the optional one."""
        return tuple(sorted((w for w in self.words if w.in_header), key=lambda w: w.address))

    @cached_property
    def values(self) -> Mapping[str, FieldRef]:
        """Every field by its full name."""
        return {value.name: value for word in self.words for value in word.fields}

    @cached_property
    def lane_count(self) -> int:
        return self.values["kernel_dma.coeff_size[0]"].word.register.count

    @cached_property
    def reserved(self) -> tuple[int, ...]:
        """The addresses that real tasks write, but at which the map has no register."""
        return tuple(address for address, word in self._by_address.items() if not word.named)

    def word_at(self, address: int) -> Word:
        """Return the word that a packet writes at `address`, or `unknown.0x…` if none is there."""
        word = self._by_address.get(address) or self._unknown_words.get(address)
        if word is None:
            word = self._unknown_words[address] = Word.unknown(address)
        return word

    def find(self, name: str) -> FieldRef | None:
        """Return the field, register, unnamed bits, slot or unknown word of that full name."""
        if value := self.values.get(name) or self._other_values.get(name):
            return value
        if match := _UNKNOWN_NAME.match(name):
            word = self.word_at(int(match[1], 16))
            # An address that has since been named is still found by its number.
            values = {"": word.whole if word.named else word.fields[0]}
            values |= {f".{each.field.name}": each for each in word.extras}
            return values.get(name[match.end() :]) if match[1] == hex(word.address) else None
        return None

    def no_such_name(self, name: str) -> str:
        """Return the message for a name that `find` does not know."""
        return f"{self.target} has no value named {name}{name_hint(name, self.values)}"

    def header_position(self, name: str) -> int:
        """Return the position in a task of the word that holds the header field `name`."""
        return self.values[f"{HEADER}.{name}"].word.address // WORD_BYTES

    @cached_property
    def _by_address(self) -> dict[int, Word]:
        reserved = (block.base + at for block in self.blocks.values() for at in block.reserved)
        words = {address: Word.unknown(address, reserved=True) for address in reserved}
        return words | {word.address: word for word in self.words if not word.in_header}

    @cached_property
    def _unknown_words(self) -> WeakValueDictionary[int, Word]:
        """A weak cache of words, which compare by identity and so must be unique while in use."""
        return WeakValueDictionary()

    @cached_property
    def _other_values(self) -> dict[str, FieldRef]:
        aliases = {alias: value for value in self.values.values() for alias in value.aliases}
        others = (value for word in self.words for value in (word.whole, *word.views, *word.extras))
        return {value.name: value for value in others} | aliases


def name_hint(name: str, known: Collection[str]) -> str:
    """Return a clause that suggests the full names that may be meant, or "" if none is close."""
    short = name.split(".", 1)[-1]
    same_field = [n for n in known if n.partition(".")[2] == short or n == f"{name}[0]"]
    return f"; did you mean {' or '.join(same_field)}?" if same_field else did_you_mean(name, known)


def name_matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a name matches a pattern, which may leave out block or index."""
    expanded = (each for pattern in patterns for each in expand_range(pattern))
    regex = re.compile("|".join(translate(p.replace("[", "[[]")) for p in expanded) or "(?!)")

    def matches(name: str) -> bool:
        return any(
            regex.match(form)
            for full in (name, name.partition("[")[0])
            for form in (full, full.split(".", 1)[-1])
        )

    return matches


def matcher(patterns: Sequence[str]) -> Callable[[FieldRef], bool]:
    """Return a test of whether a value's name or alias matches, or its register or block."""
    matches = name_matcher(patterns)
    names_whole = name_matcher(p for p in patterns if "*" not in p and "?" not in p)

    def wanted(value: FieldRef) -> bool:
        register = value.word.register
        is_a_field_too = any(field.name == register.name for field in register.fields)
        return (
            any(map(matches, (value.name, *value.aliases)))
            or register.block in patterns
            or (not is_a_field_too and names_whole(value.word.name))
        )

    return wanted


def expand_range(pattern: str) -> list[str]:
    """Return one pattern per element for a range such as `coeff_size[0-15]`."""
    match = INDEX_RANGE.fullmatch(pattern)
    if not match:
        return [pattern]
    return [f"{match[1]}[{index}]" for index in range(int(match[2]), int(match[3]) + 1)]
