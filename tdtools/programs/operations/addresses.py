"""The registers of a task that hold an address, each with the slot that it counts from."""

from collections.abc import Iterator

from tdtools.errors import BuildError
from tdtools.programs.descriptors.descriptor import Descriptor
from tdtools.programs.descriptors.encoding import HIGH_WORD
from tdtools.programs.operations.lanes import active_lanes
from tdtools.programs.operations.ports import PORTS, dma_field
from tdtools.programs.registers.fields import SLOT, WORD_MASK, FieldRef

_TRANSFERS = ("bias", "post_scale", "palette", "lut")


def slot_fields(task: Descriptor) -> Iterator[tuple[FieldRef, int]]:
    """Yield each value that names a slot, with that slot. It lies in the header or in a packet."""
    layout = task.layout
    yield from ((ref, slot) for ref, slot in layout.head_values.items() if ref.field is SLOT)
    for word in layout.schema.header[: layout.header_words]:
        yield from ((ref, task.read(ref) or 0) for ref, on in word.slot_fields if task.read(on))


def bases_of(task: Descriptor, slot: FieldRef) -> list[str]:
    """Return the addresses that count from one of those slots, without their high words."""
    port = slot.field.name.removesuffix("_slot")
    if slot.in_head:
        return [] if slot.word.name.endswith(HIGH_WORD) else [slot.word.name]
    if port in PORTS:
        return [dma_field(port, "base")]
    if port != "kernel0":
        raise BuildError(f"it is not known what counts from {slot.name}, so that cannot be moved")
    names = [f"kernel_dma.coeff_base[{lane.core}]" for lane in active_lanes(task)]
    return names + [
        f"kernel_dma.{n}_base" for n in _TRANSFERS if task.get(f"kernel_dma.{n}_enable")
    ]


def address_in(task: Descriptor, base: str) -> int:
    """Return an address with its high word."""
    return (task.get(base) or 0) + (task.get(base + HIGH_WORD) or 0)


def address_values(task: Descriptor, base: str, address: int) -> dict[str, int]:
    """Return the values that give a task another address."""
    if not task.layout.schema.find(base + HIGH_WORD):
        return {base: address}
    return {base: address & WORD_MASK, base + HIGH_WORD: address & ~WORD_MASK}
