"""Apple's container: a Mach-O file with tasks, weights and tensors."""

from tdtools.errors import FormatError
from tdtools.files import Input
from tdtools.filetypes import HWX_MAGIC
from tdtools.programs.containers.contents import Contents
from tdtools.programs.containers.hwx.read import (
    read_buffers,
    read_compiler,
    read_io_tensors,
    read_sections,
)
from tdtools.programs.containers.hwx.structs import read_commands
from tdtools.programs.containers.hwx.symbols import check_symbol_table, read_layers
from tdtools.programs.containers.hwx.write import copy_without_weights, write
from tdtools.programs.descriptors.generations import schema_in
from tdtools.programs.registers.catalog import Catalog

__all__ = ["SUFFIXES", "copy_without_weights", "read", "recognises", "write"]

SUFFIXES: tuple[str, ...] = (".hwx",)


def recognises(file: Input) -> bool:
    """Return whether a file begins with the magic number."""
    return file.read(0, len(HWX_MAGIC)) == HWX_MAGIC


def read(file: Input, known: Catalog, target: str | None) -> Contents:
    """Decode a file with the map of the generation that it names, whatever `target` is."""
    commands = read_commands(file)
    target = known.target_of(commands.subtype)
    if target is None:
        raise FormatError(
            f"CPU subtype {commands.subtype} is a generation that tdtools has no register map for;"
            f' to try the newest, pass --schema a TOML file with the lines extends = "'
            f'{list(known.targets)[-1]}" and subtype = {commands.subtype}',
            offset=8,
        )
    schema = schema_in(known, target)
    check_symbol_table(commands, file)
    sections = tuple(section for section, _ in commands.sections)
    decoded = read_sections(schema, commands, file)
    size = file.size()
    if any(s.holds_weights and s.offset and s.offset + s.size > size for s in sections):
        decoded.warn_of_cut_weights(size)
    compiler, flags = read_compiler(commands)
    tensors = read_io_tensors(commands, file, decoded.warnings.append)
    read_buffers(commands, decoded.streams, tensors, decoded.warnings.append)
    read_layers(commands, file, decoded)
    return Contents("hwx", schema, decoded, sections, tensors, compiler, flags)
