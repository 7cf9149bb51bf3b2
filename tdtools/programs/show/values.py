"""Register values, offsets and lanes as text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple

from tdtools import notch, wording
from tdtools.output.terminal import Span, Styled
from tdtools.programs.descriptors.packets import Head
from tdtools.programs.lanes import Lane
from tdtools.programs.operations import Signature, signature_of
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.fields import FieldRef

_MIN_PROGRESSION = 3


class Run(NamedTuple):
    """Neighbouring elements of an array, or one value alone, with a row of numbers for each."""

    values: Sequence[FieldRef]
    rows: Sequence[Sequence[int | None]]

    @property
    def name(self) -> str:
        first, last = self.values[0], self.values[-1]
        return (
            first.name if first is last else f"{first.array}[{first.word.index}-{last.word.index}]"
        )

    def formula(self, column: int) -> str | None:
        """Return a column as "i*0x800" or "0x40+i*0x800", or None if it is constant."""
        first, last = self.rows[0][column], self.rows[-1][column]
        if first == last or first is None or last is None:
            return None
        step = (last - first) // (len(self.rows) - 1)
        start = first - step * (self.values[0].word.index or 0)
        return f"{start:#x}{'-' if step < 0 else '+'}i*{abs(step):#x}".removeprefix("0x0+")


def fold(items: Iterable[tuple[FieldRef, Sequence[int | None]]]) -> Iterator[Run]:
    """Yield runs of an array's elements in which each column is constant or has equal steps."""
    arrays: dict[str, list[tuple[FieldRef, Sequence[int | None]]]] = {}
    for item in items:
        arrays.setdefault(item[0].array, []).append(item)
    for elements in arrays.values():
        if len(elements) == 1:
            ((value, row),) = elements
            yield Run((value,), (row,))
            continue
        elements.sort(key=lambda item: item[0].word.index or 0)
        while elements:
            length = _run_length(elements)
            yield Run(*zip(*elements[:length], strict=True))
            del elements[:length]


def _run_length(elements: Sequence[tuple[FieldRef, Sequence[int | None]]]) -> int:
    def step(a: int | None, b: int | None) -> int | None:
        if a == b:
            return 0
        return None if a is None or b is None else b - a

    steps = (
        [*map(step, before, after)] if (a.word.index or 0) + 1 == b.word.index else [None]
        for (a, before), (b, after) in pairwise(elements)
    )
    for first, equal in groupby(steps):
        length = 1 + sum(1 for _ in equal)
        return 1 if None in first or (any(first) and length < _MIN_PROGRESSION) else length
    return 1


def offsets_text(offsets: Sequence[int]) -> str:
    """Return the span of some offsets in a task, as in "TD+0x0b4-0x0f0"."""
    first, last = min(offsets), max(offsets)
    return f"TD+{first:#05x}" + ("" if first == last else f"-{last:#05x}")


def head_text(head: Head) -> str:
    """Return what the head of a packet says, such as "run packet: 16 registers"."""
    text = f"{head.kind} packet: {wording.count(len(head.addresses), 'register')}"
    text += "" if head.slot is None else f", plus base slot {head.slot}"
    return text + (f", unknown head bits {head.odd_bits:#x}" if head.odd_bits else "")


def lanes_text(lanes: Sequence[Lane]) -> str:
    """Return the number and size of a task's lanes, as in "16 × 0x100000"."""
    sizes = sorted({lane.size for lane in lanes})
    if not sizes:
        return "-"
    return f"{len(lanes)} × {sizes[0]:#x}" + (f"-{sizes[-1]:#x}" if len(sizes) > 1 else "")


def standing_text(estimate: notch.Estimate | None) -> Span:
    """Return where a task stands to the notch."""
    if estimate is None:
        return "no weights"
    if estimate.severity is None:
        return "clear"
    lines = estimate.worst.distance_lines
    if lines == 0:
        return Styled("on it", estimate.severity)
    sign = "+" if lines > 0 else "-"
    return Styled(sign + wording.count(abs(lines), "line"), estimate.severity)


def work_text(task: Task) -> str:
    """Return a task's operation and shapes."""
    return _signature_text(signature_of(descriptor_of(task)))


@lru_cache(1 << 10)
def _signature_text(signature: Signature) -> str:
    return f"{signature.operation}, {signature.input} → {signature.output}"


def zone_of(estimate: notch.Estimate | None) -> str:
    """Return the key of ZONES that says where a task stands to the notch."""
    if estimate is None or not estimate.worst.in_notch:
        return "clear"
    return "on" if estimate.worst.on_notch else "near"


def errors_json(program: Program) -> list[dict[str, str]]:
    return [{"path": program.path, "message": error.message} for error in program.errors]
