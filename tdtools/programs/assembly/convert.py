"""Makes an .anec of a program, with its slots numbered as every Linux runtime expects them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tdtools.errors import BuildError, UsageError
from tdtools.files import Source
from tdtools.programs import containers
from tdtools.programs.containers.anec.header import SCRATCH_SLOTS
from tdtools.programs.containers.anec.write import only_stream
from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, TASK_SLOT, WEIGHT_SLOT
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan
from tdtools.programs.descriptors.descriptor import Descriptor, words_of
from tdtools.programs.descriptors.encoding import HIGH_WORD
from tdtools.programs.descriptors.packets import SLOT_LSB
from tdtools.programs.load import opened
from tdtools.programs.operations.lanes import active_lanes
from tdtools.programs.operations.ports import PORTS, dma_field
from tdtools.programs.parts import losses, take_apart
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.catalog import Overlays, overlay_paths
from tdtools.programs.registers.fields import SLOT, WORD_BITS, WORD_MASK, Word
from tdtools.programs.writing.save import Written, save

# Sections begin on pages in a .hwx, and joining them keeps that.
_PAGE_BYTES = 0x4000
_TRANSFERS = ("bias", "post_scale", "palette", "lut")


class _Move(NamedTuple):
    """A slot's new number, and how much further into its buffer the tasks must then reach."""

    slot: int
    distance: int = 0


def convert(
    source: Source | Program,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    schema: Overlays = (),
) -> Written:
    """Write a .hwx as an .anec, and return that with its validity findings.

    Raises BuildError for what an .anec cannot hold, and then writes nothing.
    """
    path, overlays = Path(output), overlay_paths(schema)
    if containers.named(path) is not containers.anec:
        raise UsageError(f"{path}: convert writes an .anec, so name it *.anec or *.ane")
    with opened(source, target=target, schema=overlays) as (program, file):
        try:
            image, members = take_apart(program, file)
            stream = only_stream(image)
            if not program.tasks[0].slots:
                raise BuildError("it has no table of slots, so its tensors cannot be bound")
            stream = _renumbered(stream, members[0])
            written = save(Image(program.schema, [stream]), path, [file], overlays)
        except BuildError as error:
            raise BuildError(f"{program.path}: {error}") from None
    warnings = (f"{program.path}: {each}" for each in losses(program, members))
    return replace(written, warnings=(*warnings, *written.warnings))


def _renumbered(stream: StreamPlan, tasks: Sequence[Task]) -> StreamPlan:
    """Return a stream with weights in slot 1, then scratch memory, the outputs and the inputs."""
    bound = sorted((each for each in stream.bindings if each.slot), key=lambda each: each.slot or 0)
    tensors = [
        each for place in ("output", "input") for each in bound if each.region.place == place
    ]
    moves = {old.slot: _Move(slot) for slot, old in enumerate(tensors, FIRST_TENSOR_SLOT)}
    bindings = [old._replace(slot=moves[old.slot].slot) for old in tensors]
    # Slot 3 is the usual one for scratch memory.
    scratch = dict.fromkeys(
        each.region for each in reversed(bound) if each.region.place == "scratch"
    )
    if len(scratch) > len(SCRATCH_SLOTS):
        raise BuildError(f"an .anec has two buffers of scratch memory, but it needs {len(scratch)}")
    places = {
        region: _Move(slot) for region, slot in zip(scratch, SCRATCH_SLOTS[::-1], strict=False)
    }
    bindings += (Binding(move.slot, region) for region, move in places.items())
    weights, starts = _joined([each.region for each in bound if each.region.place == "weights"])
    places |= {region: _Move(WEIGHT_SLOT, start) for region, start in starts.items()}
    for each in bound:
        if place := places.get(each.region):
            moves[each.slot] = _Move(place.slot, place.distance + each.offset)
    mover = _Mover({slot or 0: move for slot, move in moves.items()})
    encoded = [mover.moved(task) for task in tasks]
    return StreamPlan(
        stream.name, encoded, bindings=[*bindings, Binding(WEIGHT_SLOT, weights)], gaps=stream.gaps
    )


def _joined(regions: Sequence[Region]) -> tuple[Region, dict[Region, int]]:
    """Return one region with the bytes of several, and where each begins in it."""
    starts, size = dict[Region, int](), 0
    for region in dict.fromkeys(regions):
        starts[region] = size + -size % _PAGE_BYTES
        size = starts[region] + region.size

    def content() -> Iterator[bytes]:
        end = 0
        for region, start in starts.items():
            yield bytes(start - end)
            yield from region.content() if region.content else ()
            end = start + region.size

    is_whole = all(region.content or not region.size for region in regions)
    return Region("weights", size, content if is_whole else None), starts


class _Mover:
    """Rewrites the slots that tasks name, and the addresses that count from them."""

    def __init__(self, moves: Mapping[int, _Move]) -> None:
        self._moves = {TASK_SLOT: _Move(TASK_SLOT), **moves}

    def _move(self, slot: int) -> _Move:
        """Return where a slot goes. One with no buffer, as from h15 on, must still have none."""
        if slot not in self._moves:
            taken = {WEIGHT_SLOT, *(move.slot for move in self._moves.values())}
            self._moves[slot] = _Move(next(each for each in count(slot) if each not in taken))
        return self._moves[slot]

    def moved(self, task: Task) -> bytes:
        old = descriptor_of(task)
        words, layout = words_of(bytearray(task.raw)), old.layout
        for position, head in layout.packets():
            if head.slot is not None:
                slot, distance = self._move(head.slot)
                words[position] = words[position] & ~(SLOT.mask << SLOT_LSB) | slot << SLOT_LSB
                word = layout.schema.word_at(head.addresses[0])
                if not word.register.name.endswith(HIGH_WORD):
                    _advance(task, words, word, distance)
        for word in layout.schema.header[: layout.header_words]:
            for ref, switch in word.slot_fields:
                if old.read(switch):
                    slot, distance = self._move(old.read(ref) or 0)
                    words[layout.positions[word]] = ref.replace(words[layout.positions[word]], slot)
                    for base in _bases(old, ref.field.name) if distance else ():
                        _advance(task, words, base, distance)
        return words.tobytes()


def _bases(task: Descriptor, slot_field: str) -> list[Word]:
    """Return the registers that count from one of the slots in a linked task's header."""
    port = slot_field.removesuffix("_slot")
    if port in PORTS:
        names = [dma_field(port, "base")]
    elif port == "kernel0":
        names = [f"kernel_dma.coeff_base[{lane.core}]" for lane in active_lanes(task)]
        names += (f"kernel_dma.{n}_base" for n in _TRANSFERS if task.get(f"kernel_dma.{n}_enable"))
    else:
        raise BuildError(
            f"it is not known what counts from header.{slot_field}, so that cannot be moved"
        )
    return [task.layout.schema.values[name].word for name in names]


def _advance(task: Task, words: memoryview, base: Word, distance: int) -> None:
    """Add to an address in a task's words, and carry into its high word."""
    layout = descriptor_of(task).layout
    high = layout.schema.find(base.name + HIGH_WORD)
    for word in (base, high.word if high else None):
        if distance:
            if word is None or word not in layout.positions:
                raise BuildError(
                    f"{base.name} of task {task.index} cannot reach the joined weights"
                )
            total = words[layout.positions[word]] + distance
            words[layout.positions[word]], distance = total & WORD_MASK, total >> WORD_BITS
