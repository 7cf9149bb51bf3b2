"""Looks up what a name, an address, an offset in a task or a chip stands for."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tdtools.errors import UsageError, did_you_mean
from tdtools.notch.profiles import PROFILES, Profile, chip_name, is_path, profile_for
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.descriptors.packets import Head
from tdtools.programs.lint.rule import Rule
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.registers.fields import UNKNOWN, WORD_BYTES, Field, Register, Word
from tdtools.programs.registers.maps import name_matcher

# The generation to draw when none is asked for: that of the chip on which the notch was found.
DEFAULT_TARGET = "h15"

_NUMBER = r"(0x[0-9a-f]{1,8}|[0-9]{1,10})"
_PROGRAM_SUFFIXES = (".hwx", ".anec", ".ane", ".bin")
_CHIP = r"auto|[am]-?[0-9]{1,2}(-?[xz])?(-(pro|max|ultra|bionic))?"


class Location(NamedTuple):
    """Where one generation keeps a register, or a field of it."""

    target: str
    register: Register
    field: Field | None


class RegisterEntry(NamedTuple):
    """A register that matched, with the one `field` that was asked for and a task's `raw` word."""

    schema: Schema
    word: Word
    field: Field | None
    locations: list[Location]
    raw: int | None = None
    extra: Field | None = None  # the slot, unnamed bits or head bits, if those were asked for


class HeadEntry(NamedTuple):
    """A packet's head word, with the registers that it names."""

    raw: int
    head: Head
    words: list[Word]


class ChipTable(NamedTuple):
    """All the chips of which something is known."""

    profiles: list[Profile]


Explanation = Rule | RegisterEntry | HeadEntry | Profile | ChipTable


def explain(
    what: str,
    schemas: Sequence[Schema],
    rules: Sequence[Rule],
    chosen: Schema | None,
    task: Task | None,
) -> list[Explanation]:
    """Return what `what` stands for, in the generation `chosen` or else in any.

    An offset needs a `task`. A rule, register or field comes before a chip of the same name.
    """
    if match := re.fullmatch(rf"td\+{_NUMBER}", what.lower()):
        if task is None:
            raise UsageError(f"an offset differs from task to task; try: explain {what} FILE")
        return [_at_offset(task, _integer(match[1]), schemas)]
    if match := re.fullmatch(rf"(?:@|{UNKNOWN}\.)?{_NUMBER}", what.lower()):
        if chosen is None:
            raise UsageError(
                f"addresses differ by generation; add one, as in --target {DEFAULT_TARGET}"
            )
        return [_entry(chosen, _at_address(chosen, _integer(match[1])), None, schemas, task)]
    if match := re.fullmatch(r"(.+)\.(slot|head_bits|unnamed)(\[.*\])?", what):
        return [
            entry._replace(extra=value.field)
            for entry in explain(match[1] + (match[3] or ""), schemas, (), chosen, task)
            if isinstance(entry, RegisterEntry)
            for value in entry.word.extras
            if value.field.name == match[2]
        ]
    if any(what in schema.blocks for schema in schemas):
        what += ".*"
    default_first = sorted(schemas, key=lambda each: (each.target != DEFAULT_TARGET, -each.subtype))
    matches = name_matcher([what])
    entries: list[Explanation] = [rule for rule in rules if matches(rule.name)]
    entries += _by_name(what, [chosen] if chosen else default_first, schemas, task)
    if entries:
        return entries
    if chip := _chip(what, schemas):
        return [chip]
    raise _not_found(what, schemas, rules, chosen)


def _chip(what: str, schemas: Sequence[Schema]) -> Profile | ChipTable | None:
    if what.lower() == "chips":
        return ChipTable(list(PROFILES.values()))
    if any(what.lower() == schema.target for schema in schemas):  # m10 looks like a chip
        raise UsageError(f"{what} is a target, not a chip; `schema {what}` prints its registers")
    is_name = re.fullmatch(_CHIP, chip_name(what)) and not re.search(r"[*?\[]", what)
    is_profile = is_path(what) and not what.lower().endswith(_PROGRAM_SUFFIXES)
    return profile_for(what) if is_name or is_profile else None


def _integer(text: str) -> int:
    return int(text, 16 if text.startswith("0x") else 10)


def _at_offset(task: Task, offset: int, schemas: Sequence[Schema]) -> Explanation:
    if offset >= task.size or offset % WORD_BYTES:
        last = f"TD+{task.size - WORD_BYTES:#x}"
        raise UsageError(f"task {task.index} has a word every 4 bytes from TD+0x0 to {last}")
    layout, position = descriptor_of(task).layout, offset // WORD_BYTES
    schema = next(each for each in schemas if each.target == layout.schema.target)
    raw = descriptor_of(task).words[position]
    if head := dict(layout.packets()).get(position):
        return HeadEntry(raw, head, list(map(schema.word_at, head.addresses)))
    words = dict(enumerate(schema.header)) | {at: word for at, word, _ in layout.writes}
    return _entry(schema, words[position], None, schemas, None)._replace(raw=raw)


def _at_address(schema: Schema, address: int) -> Word:
    word = schema.word_at(address)
    if not word.named:
        known = (each for each in schema.words if not each.in_header)
        near = min(known, key=lambda each: abs(each.address - address))
        nearest = f"the nearest is {near.name} at {near.address:#x}"
        at = f"{address:#x}, though real tasks write it" if word.known else f"{address:#x}"
        raise UsageError(f"{schema.target} has no known register at {at}; {nearest}")
    return word


def _by_name(
    pattern: str, searched: Sequence[Schema], schemas: Sequence[Schema], task: Task | None
) -> Iterator[RegisterEntry]:
    """Yield each register once, in the first generation that has what was asked for."""
    matches, seen = name_matcher([pattern]), set[str]()
    for schema in searched:
        for word in schema.words:
            named = [v for v in word.fields if any(map(matches, (v.name, *v.aliases)))]
            whole = matches(word.name)
            names = {value.array for value in (word.fields if whole else named)}
            register = word.register.full_name
            # Another generation's register of this name is listed among the locations.
            is_repeat = whole and register in seen
            if names - seen and not is_repeat:
                field = named[0].field if len(names) == 1 and named else None
                yield _entry(schema, word, field, schemas, task)
                seen |= {*names, register} if whole else names


def _entry(
    schema: Schema, word: Word, field: Field | None, schemas: Sequence[Schema], task: Task | None
) -> RegisterEntry:
    if field is None and len(word.fields) == 1 and word.named:
        field = word.fields[0].field
    locations = [found for each in schemas for found in _locations(each, word.register, field)]
    position = descriptor_of(task).layout.positions.get(word) if task else None
    raw = descriptor_of(task).words[position] if task and position is not None else None
    return RegisterEntry(schema, word, field, locations, raw)


def _locations(schema: Schema, like: Register, field: Field | None) -> Iterator[Location]:
    for register in schema.registers.values():
        if register.block != like.block:
            continue
        if field is None and register.name == like.name:
            yield Location(schema.target, register, None)
        for each in register.fields:
            if field and each.name == field.name:
                yield Location(schema.target, register, each)


def _not_found(
    what: str, schemas: Sequence[Schema], rules: Sequence[Rule], chosen: Schema | None
) -> UsageError:
    others = [each.target for each in schemas if any(_by_name(what, [each], [], None))]
    if chosen and others:
        return UsageError(f"{chosen.target} has no {what}; {', '.join(others)} have it")
    names = {"chips", *PROFILES, *(rule.name for rule in rules)}
    for schema in [chosen] if chosen else schemas:
        full = {value.array for value in schema.values.values()} | set(schema.registers)
        names |= full if "." in what else {name.partition(".")[2] for name in full}
    hint = did_you_mean(what.partition("[")[0], sorted(names))
    hint = hint or "; try a pattern such as *stride*"
    return UsageError(f"no rule, register, field or chip is named {what}{hint}")
