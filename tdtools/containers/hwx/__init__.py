"""Apple's container: a Mach-O file with tasks, weights and tensors."""

from collections.abc import Sequence

from tdtools.containers.buffers import Buffer, Section
from tdtools.containers.hwx.commands import read_container
from tdtools.containers.hwx.metadata import read_compiler, read_tensors
from tdtools.containers.hwx.procedures import read_sections
from tdtools.containers.hwx.strings import check_symbol_table
from tdtools.containers.streams import Contents
from tdtools.descriptors.generations import schema_in
from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.registers.catalog import Catalog


def read(file: Input, known: Catalog) -> Contents:
    """Decode a file with the map of the generation that it names."""
    container = read_container(file)
    target = known.target_of(container.subtype)
    if target is None:
        raise FormatError(
            f"CPU subtype {container.subtype} is a generation that tdtools has no register map for;"
            f' to try the newest, pass --schema a TOML file with the lines extends = "'
            f'{list(known.targets)[-1]}" and subtype = {container.subtype}',
            offset=8,
        )
    schema = schema_in(known, target)
    check_symbol_table(container, file)
    sections = tuple(section for section, _ in container.sections)
    decoded = read_sections(schema, container, file)
    size = file.size()
    if any(s.holds_weights and s.offset and s.offset + s.size > size for s in sections):
        decoded.warnings.append(f"it is cut off at offset {size:#x}, before the end of its weights")
    compiler, flags = read_compiler(container)
    tensors = read_tensors(container, file, decoded.warnings.append)
    for stream in decoded.streams:
        stream.buffers = _buffers(stream.slots, sections)
    return Contents("hwx", schema, decoded, sections, tensors, compiler, flags)


def _buffers(slots: Sequence[int], sections: Sequence[Section]) -> dict[int, Buffer]:
    weights = [section for section in sections if section.holds_weights]
    return {
        slot: Buffer("weights", None, section, address - section.address)
        for slot, address in enumerate(slots)
        if address
        for section in weights
        if 0 <= address - section.address < section.size
    }
