"""Makes an .anec of a program, with its slots numbered as every Linux runtime expects them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from tdtools.errors import BuildError, UsageError
from tdtools.files import Source
from tdtools.programs import containers
from tdtools.programs.containers.anec.header import SCRATCH_SLOTS
from tdtools.programs.containers.anec.write import only_stream
from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, TASK_SLOT, WEIGHT_SLOT
from tdtools.programs.containers.image import Binding, Image, Region, StreamPlan
from tdtools.programs.descriptors.encoding import with_values
from tdtools.programs.load import opened
from tdtools.programs.operations.addresses import address_in, address_values, bases_of, slot_fields
from tdtools.programs.parts import losses, take_apart
from tdtools.programs.program import Program, Task, descriptor_of
from tdtools.programs.registers.catalog import Overlays
from tdtools.programs.writing.output import ContainerName, Output, chosen_container
from tdtools.programs.writing.save import Written, save

# Sections begin on pages in a .hwx, and joining them keeps that.
_PAGE_BYTES = 0x4000


class _Move(NamedTuple):
    """A slot's new number, and how much further into its buffer the tasks must then reach."""

    slot: int
    distance: int = 0


def convert(
    source: Source | Program,
    output: Output = None,
    *,
    container: ContainerName | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Written:
    """Write a .hwx as an .anec, and return that with its validity findings.

    Raises BuildError for what an .anec cannot hold, and then writes nothing.
    """
    is_chosen = container or isinstance(output, str | os.PathLike)
    if is_chosen and chosen_container(output, container) is not containers.anec:
        raise UsageError(
            f"{output or container}: convert writes an .anec, so name it *.anec or *.ane"
        )
    with opened(source, target=target, schema=schema) as (program, file):
        try:
            image, members = take_apart(program, file)
            stream = only_stream(image)
            if not program.tasks[0].slots:
                raise BuildError("it has no table of slots, so its tensors cannot be bound")
            stream = _renumbered(stream, members[0])
            written = save(Image(program.schema, [stream]), output, containers.anec, [file])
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
        """Return a slot's new number. A slot without a buffer gets one that is not in use."""
        if slot not in self._moves:
            taken = {WEIGHT_SLOT, *(move.slot for move in self._moves.values())}
            self._moves[slot] = _Move(next(each for each in count(slot) if each not in taken))
        return self._moves[slot]

    def moved(self, task: Task) -> bytes:
        old, values = descriptor_of(task), {}
        for ref, number in slot_fields(old):
            slot, distance = self._move(number)
            values[ref.name] = slot
            for base in bases_of(old, ref) if distance else ():
                values |= address_values(old, base, address_in(old, base) + distance)
        try:
            return with_values(old, values).words.tobytes()
        except BuildError as error:
            raise BuildError(
                f"task {task.index} cannot reach the joined weights: {error}"
            ) from None
