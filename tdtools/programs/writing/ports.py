"""The table with which the M2's loader binds a program's slots, and whether it needs one.

The facts are from libane/ane_m2.c of joshuaswarren/omarchy-ane, commit 7674e891.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tdtools.programs.containers.anec.header import LATE_BODY, TILE_SIZES, tiles_for
from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, WEIGHT_SLOT
from tdtools.programs.program import Program, buffers_of, descriptor_of

_DIRECTIONS = ("input", "output", "scratch")
_SCRATCH_BUFFER = 0x40
_MOST_TASKS, _MOST_INPUTS = 128, 3
# Without a table, the loader binds a slot by the first register of a task that names it.
_GUESSES = {"dst_base": 4, "src1_base": 5, "src2_base": 6}


class Port(NamedTuple):
    """A row of the table, as `struct ane_m2_port_spec`. `dir` is 0, 1 or 2, as in _DIRECTIONS."""

    name: str
    dir: int
    buffer_id: int
    bar_slot: int
    tile_bytes: int


def ports_of(program: Program, names: Mapping[int | None, str]) -> tuple[Port, ...]:
    """Return the table of an .anec from h14 on. `names` are those of its tensors, by slot."""
    if not program.anec or program.schema.framing == "linked":
        return ()
    ports = (
        Port(
            names.get(slot, buffer.name or buffer.place),
            _DIRECTIONS.index(buffer.place),
            program.anec.header_slots.get(slot, _SCRATCH_BUFFER),
            slot,
            tiles_for(buffer.section.size) * TILE_SIZES[0],
        )
        for slot, buffer in buffers_of(program.tasks[0]).items()
        if buffer.place in _DIRECTIONS
    )
    return tuple(sorted(ports, key=lambda port: port.dir))


def why_refused(program: Program, ports: tuple[Port, ...]) -> str | None:
    """Return why the loader would refuse a program even with its table, if it would."""
    if program.anec and program.anec.body.start != LATE_BODY:
        return f"it reads the body at {LATE_BODY:#x}"
    directions = [_DIRECTIONS[port.dir] for port in ports]
    if directions.count("scratch") > 1 or "output" not in directions:
        return "it needs an output, and takes only one buffer of scratch memory"
    bound = {WEIGHT_SLOT, *(port.bar_slot for port in ports)}
    unbound = sorted({slot for slot, _ in _first_uses(program)} - bound)
    return f"the tasks name slot {unbound[0]}, which holds no buffer" if unbound else None


def why_needed(program: Program, ports: tuple[Port, ...]) -> str | None:
    """Return why the loader needs the table, unless its simplest guess binds all as meant."""
    inputs = [port.bar_slot for port in ports if _DIRECTIONS[port.dir] == "input"]
    outputs = [port.bar_slot for port in ports if _DIRECTIONS[port.dir] == "output"]
    if program.target != "h14" or len(program.tasks) > _MOST_TASKS:
        return f"takes only up to {_MOST_TASKS} tasks of h14"
    slots = outputs + inputs
    is_in_order = slots == list(range(FIRST_TENSOR_SLOT, FIRST_TENSOR_SLOT + len(slots)))
    if len(outputs) != 1 or not 1 <= len(inputs) <= _MOST_INPUTS or not is_in_order:
        return f"takes only one output, in slot 4, and 1 to {_MOST_INPUTS} inputs behind it"
    buffers = {port.bar_slot: port.buffer_id for port in ports}
    for slot, register in _first_uses(program):
        is_constant = register not in _GUESSES or (slot == WEIGHT_SLOT and register != "dst_base")
        if buffers.get(slot) != (None if is_constant else _GUESSES[register]):
            return f"binds by register, and may not give {register} the buffer of slot {slot}"
    return None


def _first_uses(program: Program) -> list[tuple[int, str]]:
    """Return each slot with the first register that names it, for each kind of task."""
    uses: list[tuple[int, str]] = []
    for layout in dict.fromkeys(descriptor_of(task).layout for task in program.tasks):
        first: dict[int, str] = {}
        for _, word, head in layout.writes:
            if head.slot is not None:
                first.setdefault(head.slot, word.register.name)
        uses += first.items()
    return uses
