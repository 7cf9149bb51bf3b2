"""Reads what a .hwx says besides its tasks: its compiler, its tensors and its buffers."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cache

from tdtools.containers.buffers import Buffer, Tensor, place_of
from tdtools.containers.hwx import macho
from tdtools.containers.hwx.commands import LoadCommands
from tdtools.containers.hwx.symbols import element_types
from tdtools.containers.streams import Stream
from tdtools.errors import FormatError
from tdtools.files import Input


def read_tensors(
    commands: LoadCommands, file: Input, warn: Callable[[str], None]
) -> tuple[Tensor, ...]:
    """Return the inputs and outputs. One that cannot be read is only a warning."""
    named_types = cache(lambda: element_types(commands, file))
    tensors = []
    for command in commands.threads.get(macho.TENSOR_FLAVOR, []):
        try:
            raw = command.parse_thread(macho.TENSOR)
            names = command.string(raw.name_offset), command.string(raw.procedure_offset)
        except FormatError as error:
            warn(f"a tensor is left out: {error.message}")
            continue
        direction = macho.DIRECTIONS.get(raw.direction, f"direction {raw.direction}")
        types = macho.ELEMENT_TYPES if raw.element_type in macho.ELEMENT_TYPES else named_types()
        kind = types.get(raw.element_type, f"type {raw.element_type}")
        tensors.append(Tensor(*names, direction, kind, tuple(raw.shape), tuple(raw.strides)))
    return tuple(tensors)


def read_buffers(
    commands: LoadCommands,
    streams: Iterable[Stream],
    tensors: Iterable[Tensor],
    warn: Callable[[str], None],
) -> None:
    """Tell each stream what its base slots point into."""
    sections = sorted(
        (section for section, _ in commands.sections if section.size and place_of(section)),
        key=lambda section: section.address,
    )
    names = _bound_names(commands, warn)
    outputs = {tensor.name for tensor in tensors if tensor.direction == "output"}

    def buffer_at(address: int) -> Buffer | None:
        below = bisect_right(sections, address, key=lambda section: section.address)
        if not address or not below:
            return None
        section = sections[below - 1]
        place, offset = place_of(section), address - section.address
        if place is None or offset >= section.size:
            return None
        name = names.get(address, names.get(section.address))
        # Newer compilers leave the suffix out of the binding, but not out of the tensor's name.
        if place == "output" and f"{name}{macho.OUTPUT_SUFFIX}" in outputs:
            name = f"{name}{macho.OUTPUT_SUFFIX}"
        return Buffer(place, name, section, offset)

    for stream in streams:
        found = enumerate(map(buffer_at, stream.slots))
        stream.buffers = {slot: buffer for slot, buffer in found if buffer}


def _bound_names(commands: LoadCommands, warn: Callable[[str], None]) -> dict[int, str]:
    """Return the names of inputs and outputs, by the address of their section."""
    names = {}
    for command in commands.bindings:
        try:
            binding = command.parse(macho.BINDINGS[command.kind]).fields
            names[binding.address] = command.string(binding.name_offset)
        except FormatError as error:
            warn(f"an input or output has no name: {error.message}")
    return names


def read_compiler(commands: LoadCommands) -> tuple[str | None, tuple[str, ...]]:
    """Return the compiler's name and version, and its flags."""
    lines = [line for line in map(str.strip, commands.identity.splitlines()) if line]
    flags = tuple(line for line in lines if line.startswith("-"))
    compiler = next((line for line in lines if not line.startswith(("ANEC v", "-"))), None)
    return compiler, flags
