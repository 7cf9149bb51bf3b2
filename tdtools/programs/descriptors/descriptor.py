"""A task descriptor as a view of its words. A field is decoded only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import count, takewhile
from typing import Any, Self, TypeVar

from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.registers.fields import WORD_BITS, WORD_BYTES, FieldRef, Word
from tdtools.programs.registers.maps import RegisterMap

Result = TypeVar("Result")

# What each cached function keeps.
_MAX_RESULTS, _MAX_LAYOUTS, _MAX_CURSORS = 1 << 12, 1 << 12, 1 << 7
_MISSING = object()
_from_bytes = int.from_bytes  # looking it up takes a tenth of a cached call


def words_of(data: bytes | bytearray) -> memoryview:
    """Return the whole words of `data` without a copy. Hosts are little-endian, like the format."""
    return memoryview(data)[: len(data) - len(data) % WORD_BYTES].cast("I")


class Descriptor:
    """The task that starts at word `start` of a section."""

    __slots__ = ("layout", "section", "start")

    def __init__(self, layout: Layout, section: memoryview, start: int) -> None:
        self.layout = layout
        self.section = section
        self.start = start

    @classmethod
    def from_bits(cls, layout: Layout, bits: int) -> Self:
        return cls(layout, words_of(bits.to_bytes(layout.size * WORD_BYTES, "little")), 0)

    @property
    def words(self) -> memoryview:
        return self.section[self.start : self.start + self.layout.size]

    @property
    def bits(self) -> int:
        """The task as one integer, which one `&` with a layout's mask turns into a cache key."""
        return int.from_bytes(self.section[self.start : self.start + self.layout.size], "little")

    def read(self, value: FieldRef) -> int | None:
        """Return what the task writes, or else the default, or else None."""
        if value.in_head:
            return self.layout.head_values.get(value)
        position = self.layout.positions.get(value.word)
        if position is None:
            return value.default
        return value.read(self.section[self.start + position])

    def get(self, name: str) -> int | None:
        """Return what `read` does for a name, or None if the generation lacks it."""
        value = self.layout.schema.find(name)
        return None if value is None else self.read(value)

    def get_float(self, name: str) -> float | None:
        """Return the number in a floating-point field, or None if it has none."""
        value, bits = self.layout.schema.find(name), self.get(name)
        return None if value is None or bits is None else value.field.as_float(bits)

    def label(self, name: str) -> str | None:
        """Return the name of an enum field's value, if it has one."""
        value = self.layout.schema.find(name)
        number = None if value is None else self.read(value)
        return None if value is None or number is None else value.field.label(number)

    def describe(self, name: str) -> str:
        """Return a clause such as "ne.op_mode is bypass"."""
        number = self.get(name)
        return f"{name} is {'not written' if number is None else self.label(name) or number}"

    def written(self) -> Iterator[tuple[FieldRef, int]]:
        """Yield the header's values and those of the written registers, in the task's order."""
        for word, position in self.layout.positions.items():
            yield from decode_word(word, self.section[self.start + position])
        yield from self.layout.head_values.items()


@lru_cache(1 << 13)
def decode_word(word: Word, raw: int) -> tuple[tuple[FieldRef, int], ...]:
    """Return the values of a word's fields, and then its unnamed bits if any are set."""
    unnamed = (word.unnamed,) if raw & word.register.unnamed.mask else ()
    return tuple((value, value.read(raw)) for value in word.fields + unnamed)


class _Scope:
    """The fields that a cached function declares, in the tasks of one layout, and its results.

    `mask` has the fields' bits, and `key_mask` is the same in the words from `first` up to `end`.
    """

    __slots__ = ("declared", "end", "first", "key_mask", "mask", "results")

    def __init__(self, layout: Layout, declared: frozenset[FieldRef]) -> None:
        mask = 0
        for value in declared:
            if not value.in_head and value.word in layout.positions:
                mask |= value.field.mask << layout.positions[value.word] * WORD_BITS
        self.first = ((mask & -mask or 1).bit_length() - 1) // WORD_BITS
        self.end = -(-mask.bit_length() // WORD_BITS)
        self.declared, self.mask, self.key_mask = declared, mask, mask >> self.first * WORD_BITS
        self.results: dict[int, Any] = {}


class _Cursor(Descriptor):
    """A task as a cached function sees it. Reading a field that is not declared raises.

    It keeps what has been asked for, so `get` and `label` are look-ups in a dict. Tasks of one
    layout differ in few words, and only those are decoded when it moves to the next task.
    """

    __slots__ = ("_key", "_labels", "_readers", "_values", "get", "label", "scope")

    def __init__(self, layout: Layout, scope: _Scope) -> None:
        self.layout, self.scope, self._key = layout, scope, 0
        self._readers: dict[int, list[tuple[str, Callable[[int], int]]]] = {}
        self._values, self._labels = _Memo(self._fetch), _Memo(self._label)
        self.get = self._values.__getitem__  # type: ignore[method-assign,assignment]
        self.label = self._labels.__getitem__  # type: ignore[method-assign,assignment]

    def move(self, task: Descriptor, key: int) -> None:
        changed, self._key = key ^ self._key, key
        self.section, self.start = task.section, task.start
        while changed:
            offset = (changed.bit_length() - 1) // WORD_BITS
            changed &= (1 << offset * WORD_BITS) - 1
            position = self.scope.first + offset
            for name, read in self._readers.get(position, ()):
                self._values[name] = read(task.section[task.start + position])
                self._labels.pop(name, None)

    def read(self, value: FieldRef) -> int | None:
        return self.get(value.name)

    def written(self) -> Iterator[tuple[FieldRef, int]]:
        raise AssertionError("every field is read, but depends_on declares only some")

    def _fetch(self, name: str) -> int | None:
        """Read a value for the first time, and follow its word from now on."""
        if (value := self.layout.schema.find(name)) is None:
            return None
        if not value.in_head:
            if value not in self.scope.declared:
                raise AssertionError(f"{value.array} is read, but depends_on does not declare it")
            if (position := self.layout.positions.get(value.word)) is not None:
                self._readers.setdefault(position, []).append((name, value.read))
        return super().read(value)

    def _label(self, name: str) -> str | None:
        self.get(name)  # so that it is followed under this name, which may be an alias
        return super().label(name)


class _Memo(dict[str, Result]):
    """The results of a function by name. One that is missing is worked out, and kept."""

    __slots__ = ("_compute",)

    def __init__(self, compute: Callable[[str], Result]) -> None:
        self._compute = compute

    def __missing__(self, name: str) -> Result:
        return self.setdefault(name, self._compute(name))


def depends_on(
    names: Iterable[str],
) -> Callable[[Callable[[Descriptor], Result]], Callable[[Descriptor], Result]]:
    """Cache a function of a task by the only fields that it reads (arrays without an index).

    Layers repeat with other ids, tags and addresses, so it then runs once per kind of layer.
    Reading a field that `names` lacks raises AssertionError.
    """
    wanted = tuple(names)

    @lru_cache(1 << 6)
    def fields_in(schema: RegisterMap) -> frozenset[FieldRef]:
        return frozenset(value for name in wanted for value in _elements(schema, name))

    def decorate(compute: Callable[[Descriptor], Result]) -> Callable[[Descriptor], Result]:
        scopes: dict[Layout, _Scope] = {}
        cursors: dict[_Scope, _Cursor] = {}
        misses = count(1)

        def run(task: Descriptor, scope: _Scope, key: int) -> Result:
            if next(misses) % _MAX_RESULTS == 0:
                for each in list(scopes.values()):
                    each.results.clear()
            # It is taken out while in use, so that no other thread moves it.
            cursor = cursors.pop(scope, None) or _Cursor(task.layout, scope)
            cursor.move(task, key)
            result = scope.results[key] = compute(cursor)
            del cursor.section  # which would keep the file in memory
            if len(cursors) >= _MAX_CURSORS:
                cursors.clear()
            cursors[scope] = cursor
            return result

        def cached(task: Descriptor) -> Result:
            if (scope := scopes.get(task.layout)) is None:
                if len(scopes) >= _MAX_LAYOUTS:
                    scopes.clear()
                scope = scopes[task.layout] = _Scope(task.layout, fields_in(task.layout.schema))
            if type(task) is _Cursor and scope.mask & task.scope.mask != scope.mask:
                raise AssertionError(f"depends_on does not declare what {compute.__name__} reads")
            if key := scope.key_mask:
                words = task.section[task.start + scope.first : task.start + scope.end]
                key &= _from_bytes(words.tobytes(), "little")
            result = scope.results.get(key, _MISSING)
            return run(task, scope, key) if result is _MISSING else result

        return cached

    return decorate


def _elements(schema: RegisterMap, name: str) -> Iterator[FieldRef]:
    """Return the field of that name, or each element of the array, if the generation has it."""
    elements = takewhile(bool, (schema.find(f"{name}[{index}]") for index in count()))
    return filter(None, [schema.find(name), *elements])
