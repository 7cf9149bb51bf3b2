"""Encodes the tasks of a stream in which some are cut, and mends what follows from position."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

from tdtools.programs.descriptors.descriptor import Descriptor, words_of
from tdtools.programs.descriptors.encoding import with_values
from tdtools.programs.descriptors.packets import Layout
from tdtools.programs.descriptors.positions import (
    CLOSING_EVENTS,
    OPENING_EVENTS,
    last_flag,
    tag_offset,
)
from tdtools.programs.operations.addresses import address_in, address_values, bases_of, slot_fields
from tdtools.programs.operations.ports import dma_field, l2_field
from tdtools.programs.program import Task, buffers_of, descriptor_of
from tdtools.programs.registers.fields import FieldRef
from tdtools.programs.split.pieces import Piece, result_offset
from tdtools.programs.split.weights import Cut, Lanes, Relayouts

Values = dict[str, int]

_KERNEL_BASE, _AWAITED = "kernel_dma.kernel_base", "header.dependency_task_id"
_WAITS, _INTERVAL = (dma_field("src1", f"dependency_{name}") for name in ("mode", "interval"))
_POSITION = ("header.task_id", "header.next_pointer", "header.next_size")
_LONGEST_INTERVAL, _IDS = 15, 1 << 16
_BANK_BYTES, _BANKS = 1 << 16, 32
# From h16, only a program's last task has these.
_CLOSING = ("header.log_events.unnamed", "header.control.unnamed", "cache_dma.enable")
# Only the first piece waits for a source in L2. The others find it there.
_FROM_L2 = (
    *(l2_field("src1", name) for name in ("type", "dependent", "alias_conv_result")),
    *(dma_field("src1", "enable"), _WAITS, "header.src_loc"),
)


def encoded(
    tasks: Sequence[Task], starts: Sequence[int], cuts: Mapping[Task, Cut], relayouts: Relayouts
) -> Iterator[bytes]:
    """Yield the bytes of a stream's new tasks. `starts` has the position of each task's first."""
    last_ids: dict[int | None, int] = {}
    kinds: dict[object, list[Descriptor]] = {}  # layers repeat, and are then cut only once
    for at, task in enumerate(tasks):
        old, cut = descriptor_of(task), cuts.get(task)
        kind = old.layout, old.bits & _bits_without_identity(old.layout), cut, at == 0
        if kind not in kinds:
            kinds[kind] = list(_pieces(task, cut, relayouts, opens=at == 0))
        own_id, awaited = old.get("header.task_id") or 0, old.get(_AWAITED)
        for position, piece in enumerate(kinds[kind], starts[at]):
            waits = {_AWAITED: last_ids[awaited]} if awaited in last_ids else {}
            if piece.get(_WAITS) and (field := _interval_field(old)):
                waits |= _stretched(old, field, position, starts, at)
            new_id = (own_id + position - at) % _IDS
            yield _identified(with_values(piece, waits) if waits else piece, old, new_id)
        last_ids[own_id] = new_id


def _pieces(task: Task, cut: Cut | None, relayouts: Relayouts, opens: bool) -> Iterator[Descriptor]:
    """Yield what a task becomes, but for its id, tags and waits. The first `opens` its stream."""
    old, moved = descriptor_of(task), dict(_moved_addresses(task, relayouts))
    if not cut:
        yield with_values(old, moved)
        return
    for piece, lanes in zip(cut.pieces, relayouts[cut.section].lanes(cut), strict=True):
        values = moved | _piece(task, piece, lanes, relayouts)
        if piece.first:
            values |= _later_piece(task, opens)
        if piece is not cut.pieces[-1]:
            values |= _earlier_piece(task, values, opens and not piece.first)
        yield with_values(old, values)


@lru_cache(1 << 10)
def _bits_without_identity(layout: Layout) -> int:
    return ~layout.mask(lambda ref: tag_offset(ref) is not None or ref.name in _POSITION)


def _identified(piece: Descriptor, old: Descriptor, new_id: int) -> bytes:
    """Return a task's bytes with its new id. Its tags follow that, if they followed the old one."""
    words, old_id = words_of(bytearray(piece.words)), old.get("header.task_id") or 0
    for ref, offset, source, target in _identity(old.layout, piece.layout):
        size, number = len(ref.field.values), ref.read(old.words[source])
        if number == (old_id + offset) % size:
            number = (new_id + offset) % size
        words[target] = ref.replace(words[target], number)
    return words.tobytes()


@lru_cache(1 << 10)
def _identity(old: Layout, new: Layout) -> list[tuple[FieldRef, int, int, int]]:
    """Return the id and each tag, with what it adds to the id and its position in both layouts."""
    return [
        (ref, tag_offset(ref) or 0, position, new.positions[word])
        for word, position in old.positions.items()
        for ref in word.fields
        if ref.name == "header.task_id" or tag_offset(ref) is not None
    ]


def _interval_field(task: Descriptor) -> tuple[str, int] | None:
    """Return the name and the shift of the number of tasks between a task and the one it awaits."""
    if task.layout.schema.find(_INTERVAL):
        return _INTERVAL, 0
    return (dma_field("src1", "config.unnamed"), 24) if task.layout.schema.target == "h14" else None


def _stretched(
    task: Descriptor, field: tuple[str, int], position: int, starts: Sequence[int], at: int
) -> Values:
    """Return that number for the new task at `position`. `starts` has each old task's first."""
    name, shift = field
    bits = task.get(name) or 0
    old = bits >> shift & _LONGEST_INTERVAL
    new = min(position - starts[max(at - old, 0)], _LONGEST_INTERVAL)
    return {name: bits & ~(_LONGEST_INTERVAL << shift) | new << shift} if new != old else {}


def _moved_addresses(task: Task, relayouts: Relayouts) -> Iterator[tuple[str, int]]:
    """Yield the addresses that change because earlier weights have grown."""
    old = descriptor_of(task)
    for ref, slot in slot_fields(old):
        buffer = buffers_of(task).get(slot)
        if buffer and (relayout := relayouts.get(buffer.section)) and relayout.has_grown:
            for base in bases_of(old, ref):
                # The lanes count from kernel_base, and may begin well past it.
                lead = min(e.base for e in task.lanes) if base == _KERNEL_BASE and task.lanes else 0
                target = relayout.moved(buffer.offset + address_in(old, base) + lead) - lead
                yield from address_values(old, base, target - relayout.moved(buffer.offset)).items()


def _piece(task: Task, piece: Piece, lanes: Lanes, relayouts: Relayouts) -> Values:
    """Return the outputs, lanes and result of a piece."""
    old, op = descriptor_of(task), task.op
    assert op.kernel and op.weights
    buffer, values = op.weights.buffer, {"common.out_channels": piece.outputs}
    origin = relayouts[buffer.section].moved(buffer.offset) if buffer else 0
    if old.layout.schema.framing == "packed":
        first = min(lane.base for lane in lanes)
        values, origin = values | address_values(old, _KERNEL_BASE, first - origin), first
    for core, base, size in lanes:
        values[f"kernel_dma.coeff_base[{core}]"] = base - origin
        values[f"kernel_dma.coeff_size[{core}]"] = size
    result = (dma_field if op.result.is_in_dram else l2_field)("dst", "base")
    values |= address_values(old, result, op.result.offset + result_offset(op.result, piece.first))
    cycles = (old.get("header.exe_cycles") or 0) * piece.outputs // op.kernel.outputs
    return values | {"header.exe_cycles": cycles}


def _later_piece(task: Task, opens: bool) -> Values:
    """Return what differs in a piece that is not the first. A stream's first task `opens` it."""
    old, values = descriptor_of(task), {}
    if task.op.sources[0].route != "dma":
        values = {name: 0 for name in _FROM_L2 if old.get(name)}
        values[l2_field("src1", "interleave")] = 1
    if opens:
        values["header.last_network_id"] = 1
        for name, events in OPENING_EVENTS.items():
            only_opening = events & ~CLOSING_EVENTS[name] if _ends(old) else events
            values[name] = (old.get(name) or 0) & ~only_opening
    return values


def _earlier_piece(task: Task, values: Values, opens: bool) -> Values:
    """Return what differs in a piece that is not the last."""
    old, source, changes = descriptor_of(task), task.op.sources[0], {}
    if source.l2_footprint:  # the later pieces still need these banks
        first, last = (
            at // _BANK_BYTES
            for at in (source.l2_offset, source.l2_offset + source.l2_footprint.size - 1)
        )
        banks = ((2 << last) - (1 << first)) % (1 << _BANKS)
        changes["header.live_outs"] = (old.get("header.live_outs") or 0) | banks
    if _ends(old) and (flag := last_flag(old.layout.schema)):
        changes |= {name: 0 for name in (flag.name, *_CLOSING) if old.get(name)}
        for name, events in CLOSING_EVENTS.items():
            only_closing = events & ~OPENING_EVENTS[name] if opens else events
            changes[name] = values.get(name, old.get(name) or 0) & ~only_closing
    return changes


def _ends(task: Descriptor) -> bool:
    flag = last_flag(task.layout.schema)
    return bool(flag and task.read(flag))
