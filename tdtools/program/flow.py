"""Follows the data through a procedure: what each task reads and writes, and who wrote it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from tdtools.containers.buffers import Section
from tdtools.containers.streams import Stream
from tdtools.descriptors.descriptor import Descriptor
from tdtools.program.lanes import active_lanes, lane_span, weight_source
from tdtools.program.memory import NEVER_WRITTEN, UNKNOWN_HISTORY, History, Memory
from tdtools.program.ports import Footprint, Port, Route, ports_of
from tdtools.program.signatures import Shape

Place = Literal["input", "output", "scratch", "weights", "l2", "unknown"]


class Access(NamedTuple):
    """The bytes that a task reads or writes at one port. What cannot be worked out is None.

    `offset` counts from the slot's address, or from the start of L2, and `size` is the span from
    there to the last byte. For a source, `producers` has the indices of the tasks that last wrote
    that span. `gaps` has the parts of it that no earlier task of the procedure wrote, except in
    inputs and weights, which are filled before the program runs.
    """

    port: Literal["src1", "src2", "weights", "dst"]
    place: Place
    name: str | None
    slot: int | None
    offset: int | None
    size: int | None
    producers: tuple[int, ...] | None
    gaps: tuple[range, ...]
    route: Route
    shape: Shape | None
    footprint: Footprint | None


class Flow:
    """The accesses of one procedure's tasks. They are worked out when they are first asked for."""

    def __init__(self, streams: Sequence[tuple[int, Stream]]) -> None:
        """Take each of the procedure's streams, with the index of its first task."""
        self._streams = streams

    @cached_property
    def sources(self) -> dict[int, tuple[Access, ...]]:
        """Each task's sources, by its index."""
        return self._accesses[0]

    @cached_property
    def results(self) -> dict[int, Access]:
        """Each task's result, by its index."""
        return self._accesses[1]

    @cached_property
    def _accesses(self) -> tuple[dict[int, tuple[Access, ...]], dict[int, Access]]:
        tracer, sources, results = _Tracer(), {}, {}
        for first_index, stream in self._streams:
            for index, read, written in tracer.trace(stream, first_index):
                sources[index], results[index] = read, written
        return sources, results


class _Binding(NamedTuple):
    """What a slot is bound to. The slot points `start` bytes into `memory`."""

    place: Place
    name: str | None
    memory: Memory
    start: int


class _Tracer:
    """Plays tasks in order, and keeps who last wrote each part of DRAM and of L2."""

    def __init__(self) -> None:
        # Two slots may point into one section. A slot that no table explains stands for itself.
        self._dram: defaultdict[Section | int, Memory] = defaultdict(Memory)
        self._l2 = Memory()
        self._chained = NEVER_WRITTEN
        self._bindings: dict[int, _Binding] = {}

    def trace(
        self, stream: Stream, first_index: int
    ) -> Iterator[tuple[int, tuple[Access, ...], Access]]:
        """Yield each task's index, sources and result."""
        self._bindings = {
            slot: _Binding(
                "unknown" if buffer.place == "tasks" else buffer.place,
                buffer.name,
                self._dram[buffer.section],
                buffer.offset,
            )
            for slot, buffer in stream.buffers.items()
        }
        for index, task in enumerate(stream.tasks, first_index):
            ports = ports_of(task)
            sources = [self._read(task, port) for port in ports[:-1]]
            if weights := self._read_weights(task):
                sources.append(weights)
            for port in ports:
                if port.route == "dma_alt":
                    self._l2.write(index, task.read(port.l2_base) or 0, port.l2 and port.l2.size)
            yield index, tuple(sources), self._write(index, task, ports[-1])

    def _binding(self, slot: int) -> _Binding:
        if slot not in self._bindings:
            self._bindings[slot] = _Binding("unknown", None, self._dram[slot], 0)
        return self._bindings[slot]

    def _locate(
        self, task: Descriptor, port: Port
    ) -> tuple[_Binding | None, int, Footprint | None]:
        """Return the memory that a port uses, if it has any, and its offset and footprint there."""
        if port.route in ("l2", "l2_chain"):
            return _Binding("l2", None, self._l2, 0), task.read(port.l2_base) or 0, port.l2
        offset = 0
        for base in port.dram_bases:
            offset += task.read(base) or 0
        return None if port.slot is None else self._binding(port.slot), offset, port.dram

    def _read(self, task: Descriptor, port: Port) -> Access:
        binding, offset, footprint = self._locate(task, port)
        if port.route == "l2_chain":
            history = self._chained
        else:
            history = _history(binding, offset, footprint and footprint.size)
        return _access(port, binding, offset, footprint, history)

    def _write(self, index: int, task: Descriptor, port: Port) -> Access:
        binding, offset, footprint = self._locate(task, port)
        self._chained = History((index,)) if port.route == "l2_chain" else NEVER_WRITTEN
        if binding and port.route != "l2_chain":
            binding.memory.write(index, binding.start + offset, footprint and footprint.size)
        return _access(port, binding, offset, footprint, NEVER_WRITTEN)

    def _read_weights(self, task: Descriptor) -> Access | None:
        if not (lanes := active_lanes(task)):
            return None
        start, end = lane_span(lanes)
        size = end - start
        if not (source := weight_source(task)):
            return Access("weights", "unknown", None, None, None, size, None, (), "dma", None, None)
        slot, offset = source[0], source[1] + start
        place, name, _, _ = binding = self._binding(slot)
        history = _history(binding, offset, size)
        return Access("weights", place, name, slot, offset, size, *history, "dma", None, None)


def _history(binding: _Binding | None, offset: int, size: int | None) -> History:
    """Return who wrote a span, with its gaps counted from the slot's address."""
    if binding is None:
        return UNKNOWN_HISTORY
    place, _, memory, start = binding
    if place in ("input", "weights"):
        return NEVER_WRITTEN if memory.is_empty else History(memory.read(start + offset, size)[0])
    history = memory.read(start + offset, size)
    if start and history.gaps:
        gaps = tuple(range(gap.start - start, gap.stop - start) for gap in history.gaps)
        return History(history.producers, gaps)
    return history


def _access(
    port: Port, binding: _Binding | None, offset: int, footprint: Footprint | None, history: History
) -> Access:
    place, name = binding[:2] if binding else ("unknown", None)
    size = footprint and footprint.size
    return Access(
        port.name, place, name, port.slot, offset, size, *history, port.route, port.shape, footprint
    )
