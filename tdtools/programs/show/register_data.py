"""The decoded words of many tasks, as the data of a page. Each distinct word is decoded once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Generic, TypeVar

from tdtools.output.html import as_text
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.program import Task, descriptor_of
from tdtools.programs.registers.fields import FLOAT_FORMATS, FieldRef, Word
from tdtools.programs.registers.maps import RegisterMap
from tdtools.programs.registers.report import meaning
from tdtools.programs.registers.vocabulary import fields_if_any
from tdtools.programs.show.values import head_text
from tdtools.wording import bit_range

Item = TypeVar("Item", bound=Hashable)


class Pool(dict[Item, int], Generic[Item]):
    """Numbers distinct items from 0, as they are looked up."""

    def __missing__(self, item: Item) -> int:
        self[item] = number = len(self)
        return number


def register_data(schema: RegisterMap, tasks: Sequence[Task]) -> dict[str, Any]:
    """Return the tasks' words, and what they mean.

    A task has a layout and a row. For each position, the layout gives one of `words`, and the row
    gives a place in that word's columns: one of raw words, and one for each field. A column is
    sorted by the raw word and stored as steps, which deflate well.
    """
    descriptors = list(map(descriptor_of, tasks))
    layouts = {each: _words_of(each) for each in dict.fromkeys(d.layout for d in descriptors)}
    seen = defaultdict[Word | str, set[int]](set, {word: set() for word in schema.words})
    for task in descriptors:
        for word, raw in zip(layouts[task.layout], task.words, strict=True):
            seen[word].add(raw)
    places = {word: _numbered(sorted(raws)) for word, raws in seen.items()}
    word_numbers, layout_numbers = _numbered(seen), _numbered(layouts)
    # A field is often its whole word, and lanes are often equal, so columns repeat.
    columns = Pool[tuple[int, ...]]()

    def row(task: Descriptor) -> list[int]:
        pairs = zip(layouts[task.layout], task.words, strict=True)
        return [places[word][raw] for word, raw in pairs]

    return {
        "rows": [(layout_numbers[task.layout], row(task)) for task in descriptors],
        "layouts": [
            {
                "words": [word_numbers[word] for word in words],
                "heads": [
                    (word_numbers[value.word], as_text(value.name), number)
                    for value, number in layout.head_values.items()
                ],
            }
            for layout, words in layouts.items()
        ],
        "words": [_word(schema, word, tuple(raws), columns) for word, raws in places.items()],
        "columns": [[b - a for a, b in pairwise((0, *column))] for column in columns],
    }


def _numbered(items: Iterable[Item]) -> dict[Item, int]:
    return {item: number for number, item in enumerate(items)}


def _words_of(layout: Layout) -> list[Word | str]:
    """Return the register at each position of a task, or else what stands there."""
    found: dict[int, Word | str] = {at: head_text(head) for at, head in layout.packets()}
    found |= {at: f"{word.name}, written again later" for at, word, _ in layout.writes}
    found |= {at: word for word, at in layout.positions.items()}
    return [found.get(at, "padding") for at in range(layout.size)]


def _word(
    schema: RegisterMap, word: Word | str, raws: tuple[int, ...], columns: Pool[tuple[int, ...]]
) -> dict[str, Any]:
    if isinstance(word, str):
        return {"name": as_text(word), "raws": columns[raws], "fields": []}
    has_unnamed = any(raw & word.register.unnamed.mask for raw in raws)
    fields = []
    for value in (*word.fields, word.unnamed) if has_unnamed else word.fields:
        numbers = tuple(map(value.read, raws))
        fields.append(_field(schema, value, numbers) | {"values": columns[numbers]})
    address = "" if word.in_header else f"@{word.address:#07x}"
    return {
        "name": as_text(word.name),
        "address": address,
        "raws": columns[raws],
        "fields": fields,
    }


def _field(schema: RegisterMap, value: FieldRef, numbers: Iterable[int]) -> dict[str, Any]:
    """Return what is known of a field. Its "names" are those that `query` reads as this field."""
    names = [n for full in (value.name, *value.aliases) for n in (full, full.partition(".")[2])]
    field = value.field
    floats = {*numbers, value.default or 0} if field.unit in FLOAT_FORMATS else ()
    possible = {*floats, *field.enum.values()}
    return {
        "name": as_text(value.name),
        "names": [name for name in names if fields_if_any(schema, name) == (value,)],
        "labels": list(field.enum.items()),
        "bits": "" if value is value.word.unnamed else bit_range(field.lsb, field.width),
        "unit": as_text(field.unit),
        "description": as_text(field.description),
        "evidence": field.evidence if value in value.word.fields and value.word.named else "",
        "default": value.default,
        "meanings": {n: as_text(text) for n in sorted(possible) if (text := meaning(field, n))},
    }
