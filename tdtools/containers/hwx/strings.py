"""The few things that decoding needs from the symbol table, which may have a million entries."""

import re
from itertools import islice

from tdtools.containers.hwx import macho
from tdtools.containers.hwx.commands import Container
from tdtools.descriptors.descriptor import words_of
from tdtools.errors import FormatError
from tdtools.files import Input

MAX_SYMBOL_BYTES = 1 << 30
_MAX_NAMES = 1 << 10
_STREAM_NAME = re.compile(rb"(?<![^\0])_?" + macho.STREAM_SYMBOL.encode() + rb"([^\0]{0,1024})")
_TYPE_NAME = re.compile(rb"(?<![^\0])(\w{1,32}):t(\d{1,9})=(?!ar)")


def check_symbol_table(container: Container, file: Input) -> None:
    if container.symbol_table is None:
        return
    for _, start, size in container.symbol_spans:
        if size and (size > MAX_SYMBOL_BYTES or file.size(start + size) < start + size):
            cause = f"the symbol table claims {size} bytes at {start:#x}, more than there are"
            raise FormatError(cause, container.symbol_table.offset)


def stream_names(container: Container, file: Input) -> dict[int, str]:
    """The names that symbols give to task streams, by address."""
    found = islice(_STREAM_NAME.finditer(_strings(container, file)), _MAX_NAMES)
    names = {match.start(): macho.text(match[1]) for match in found}
    if not names or container.symbol_table is None:
        return {}
    table, size = container.symbol_table.fields, macho.SYMBOL.sizeof()
    entries = file.read(table.offset, table.count * size)
    name_offsets = words_of(entries)[:: size // 4]
    numbers = {offset: number for number, offset in enumerate(name_offsets) if offset in names}
    return {
        macho.SYMBOL.parse(entries[number * size : (number + 1) * size]).value: names[offset]
        for offset, number in numbers.items()
    }


def element_types(container: Container, file: Input) -> dict[int, str]:
    """The element types that the file's own symbols name, by number."""
    found = islice(_TYPE_NAME.finditer(_strings(container, file)), _MAX_NAMES)
    return {int(match[2]): match[1].decode() for match in found}


def _strings(container: Container, file: Input) -> bytes:
    if container.symbol_table is None:
        return b""
    table = container.symbol_table.fields
    return file.read(table.strings_offset, table.strings_size)
