"""Follows the data through a procedure: what each task reads and writes, and who wrote it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

from tdtools.containers.buffers import Section
from tdtools.containers.streams import Stream
from tdtools.descriptors.descriptor import Descriptor
from tdtools.program.lanes import Lane, active_lanes, lane_span, weight_source
from tdtools.program.memory import Memory
from tdtools.program.ports import DRAM_LINE_BYTES, L2_LINE_BYTES, Footprint, Port, Route, ports_of

Place = Literal["input", "output", "scratch", "weights", "l2", "unknown"]


class Access(NamedTuple):
    """The bytes that a task reads or writes at one port. What cannot be worked out is None.

    `offset` counts from the slot's address, or from the start of L2, and `size` is the span from
    there to the last byte. For a source, `producers` has the indices of the tasks that last wrote
    that span, and `known_producers` those of them that are certain even where it is None. `gaps`
    has the parts of the span that no earlier task of the procedure wrote, apart from padding.
    Inputs and weights have none, since they are filled before the program runs.
    """

    port: Literal["src1", "src2", "weights", "dst"]
    place: Place
    name: str | None
    slot: int | None
    offset: int | None
    size: int | None
    producers: tuple[int, ...] | None
    known_producers: tuple[int, ...]
    gaps: tuple[range, ...]
    route: Route
    footprint: Footprint | None


class StreamFlow(NamedTuple):
    """The sources and the result of each task of a stream."""

    sources: list[tuple[Access, ...]]
    results: list[Access]


class Flow:
    """The accesses of one procedure's tasks. They are worked out when they are first asked for."""

    def __init__(self, streams: Sequence[tuple[int, Stream]]) -> None:
        """Take each of the procedure's streams, with the index of its first task."""
        self._streams = streams

    @cached_property
    def by_stream(self) -> dict[int, StreamFlow]:
        """Each stream's accesses, by the index of its first task."""
        tracer = _Tracer()
        return {first: tracer.trace(stream, first) for first, stream in self._streams}


class _Binding(NamedTuple):
    """What a slot is bound to. The slot points `start` bytes into `memory`."""

    place: Place
    name: str | None
    memory: Memory
    start: int

    def read(
        self, offset: int, footprint: Footprint | None
    ) -> tuple[tuple[int, ...] | None, tuple[int, ...], tuple[range, ...]]:
        """Return a source's producers, known producers, and gaps from the slot's address."""
        place, _, memory, start = self
        if self is _NOWHERE:
            return None, (), ()
        producers, gaps = memory.read(start + offset, footprint)
        if producers is None:
            return None, memory.writers_at(start + offset), ()
        if place in ("input", "weights"):
            gaps = ()
        elif start and gaps:
            gaps = tuple(range(gap.start - start, gap.stop - start) for gap in gaps)
        return producers, producers, gaps


# The binding of a port that uses DMA and names no slot.
_NOWHERE = _Binding("unknown", None, Memory(DRAM_LINE_BYTES), 0)


class _Tracer:
    """Plays tasks in order, and keeps who last wrote each part of DRAM and of L2."""

    def __init__(self) -> None:
        # Two slots may point into one section. A slot that no table explains stands for itself.
        self._dram = defaultdict[Section | int, Memory](partial(Memory, DRAM_LINE_BYTES))
        self._l2 = _Binding("l2", None, Memory(L2_LINE_BYTES), 0)
        self._chained: tuple[int, ...] = ()
        self._bindings: dict[int, _Binding] = {}

    def trace(self, stream: Stream, first_index: int) -> StreamFlow:
        """Return the accesses of the procedure's next stream."""
        flow = StreamFlow([], [])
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
            sources = [self._access(index, task, port) for port in ports[:-1]]
            if lanes := active_lanes(task):
                sources.append(self._read_weights(task, lanes))
            for port in ports:
                if port.route == "dma_alt":
                    self._l2.memory.write(index, task.read(port.l2_base) or 0, port.l2)
            # No real task has a second result, so its size is not known.
            if (second_result := task.get("l2.result2_base")) is not None:
                self._l2.memory.write(index, second_result, None)
            flow.sources.append(tuple(sources))
            flow.results.append(self._access(index, task, ports[-1]))
            self._chained = (index,) if ports[-1].route == "l2_chain" else ()
        return flow

    def _binding(self, slot: int) -> _Binding:
        if slot not in self._bindings:
            self._bindings[slot] = _Binding("unknown", None, self._dram[slot], 0)
        return self._bindings[slot]

    def _access(self, index: int, task: Descriptor, port: Port) -> Access:
        """Look up who wrote a source, or record who wrote a result."""
        name, route, slot, footprint, resident, dram_bases, l2_base = port
        if route in ("l2", "l2_chain"):
            binding, offset, footprint = self._l2, task.read(l2_base) or 0, resident
        else:
            binding, offset = _NOWHERE if slot is None else self._binding(slot), 0
            for base in dram_bases:
                offset += task.read(base) or 0
        producers: tuple[int, ...] | None = ()
        known: tuple[int, ...] = ()
        gaps: tuple[range, ...] = ()
        if name == "dst":
            if binding is not _NOWHERE and route != "l2_chain":
                binding.memory.write(index, binding.start + offset, footprint)
        elif route == "l2_chain":
            producers = known = self._chained
        else:
            producers, known, gaps = binding.read(offset, footprint)
        size = footprint.size if footprint else None
        place, tensor, _, _ = binding
        return Access(
            name, place, tensor, slot, offset, size, producers, known, gaps, route, footprint
        )

    def _read_weights(self, task: Descriptor, lanes: tuple[Lane, ...]) -> Access:
        start, end = lane_span(lanes)
        size = end - start
        if not (source := weight_source(task)):
            return Access("weights", "unknown", None, None, None, size, None, (), (), "dma", None)
        slot, offset = source[0], source[1] + start
        binding = self._binding(slot)
        if binding.memory.is_empty and binding.place == "weights":
            return _constant_weights(slot, offset, size)
        place, name, _, _ = binding
        producers, known, gaps = binding.read(offset, Footprint.dense(size))
        return Access(
            "weights", place, name, slot, offset, size, producers, known, gaps, "dma", None
        )


@lru_cache(1 << 10)
def _constant_weights(slot: int, offset: int, size: int) -> Access:
    """Return a read of a weight section. The tiles of a layer read the same, and share it."""
    return Access("weights", "weights", None, slot, offset, size, (), (), (), "dma", None)
