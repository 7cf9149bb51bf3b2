"""Collects the values of a task that are not understood."""

from collections.abc import Collection
from math import isfinite
from typing import NamedTuple

from tdtools import wording
from tdtools.programs.descriptors.descriptor import Descriptor


class Unknown(NamedTuple):
    """A field that is not understood. `reason` gives its value, and those that are known."""

    field: str
    reason: str


class Doubts:
    """The fields of one task that are not understood, each with what would be."""

    def __init__(self, task: Descriptor) -> None:
        self._task = task
        self._notes: dict[str, tuple[str | Collection[object], str]] = {}

    def add(self, name: str, understood: str | Collection[object], because: str = "") -> None:
        """Note a field, unless the task's generation lacks it. The first note on a field holds."""
        if self._task.layout.schema.find(name):
            self._notes.setdefault(name, (understood, because))

    def expect(self, name: str, *values: object) -> None:
        """Note a field unless it has one of these numbers or labels."""
        if self._task.get(name) not in values and (self._task.label(name) or "") not in values:
            self.add(name, values)

    def label(self, name: str, *labels: str) -> str | None:
        """Return a field's label or else "op_mode 5", and note it unless it is a known one."""
        self.expect(name, *labels)
        number = self._task.get(name)
        unlabelled = None if number is None else f"{name.partition('.')[2]} {number}"
        return self._task.label(name) or unlabelled

    def number(self, name: str, neutral: float) -> float:
        """Return a floating-point field's value, or note it and return `neutral` if it has none."""
        number = self._task.get_float(name)
        if number is None or not isfinite(number):
            self.add(name, "a finite number")
        return neutral if number is None else number

    def explained(self) -> tuple[Unknown, ...]:
        return tuple(Unknown(name, self._reason(name)) for name in self._notes)

    def _reason(self, name: str) -> str:
        (understood, because), field = self._notes[name], self._task.layout.reader(name)[2]
        if not isinstance(understood, str):
            values = (each for each in understood if each is not None)
            texts = [wording.number_text(v) if isinstance(v, int) else str(v) for v in values]
            understood = wording.listing(texts, "or")
        meaning = field.description.partition(";")[0]
        meaning = f" ({meaning[0].lower()}{meaning[1:]})" if meaning else ""
        if self._task.get(name) is None:
            return f"{self._task.describe(name)}{meaning}, and its default is not known"
        return f"{self._task.describe(name)}{meaning}, but only {understood} is understood" + (
            because and f", since {because}"
        )
