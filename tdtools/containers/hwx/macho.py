"""The structs of the container: a 64-bit Mach-O whose thread commands are Apple's own."""

from __future__ import annotations

from typing import Any

from construct import (
    Bytes,
    Const,
    Construct,
    Default,
    Int8ul,
    Int16ul,
    Int32ul,
    Int64ul,
    Padded,
    Padding,
    Struct,
)

from tdtools.filetypes import HWX_MAGIC

CPU_TYPE = 0x80
LC_SYMTAB, LC_THREAD, LC_IDENT, LC_SEGMENT = 0x2, 0x4, 0x8, 0x19
LC_BINDING_32, LC_BINDING_64 = 0x6, 0x40
LINKED_PROCEDURE_FLAVOR, TENSOR_FLAVOR, PACKED_PROCEDURE_FLAVOR = 1, 3, 4
NAME_BYTES = 16
SLOT_COUNTS = {"linked": 256, "packed": 128}
STREAM_SYMBOL = "text_section_start_for_"

DIRECTIONS = {1: "input", 2: "output"}
# These are the same in every compiler seen. Later numbers are looked up in the file's symbols.
ELEMENT_TYPES = {2: "int8", 3: "uint8", 4: "int16", 5: "float16", 6: "float"}

_OPTIONAL = Default(Int32ul, 0)

HEADER = Struct(
    "magic" / Const(HWX_MAGIC),
    "cpu_type" / Default(Int32ul, CPU_TYPE),
    "subtype" / Int32ul,
    "file_type" / Default(Int32ul, 2),
    "command_count" / Int32ul,
    "command_bytes" / Int32ul,
    "flags" / Default(Int32ul, 0x200000),
    "reserved" / _OPTIONAL,
)

# Every command begins with these two words; the structs below are what follows them.
COMMAND = Struct("kind" / Int32ul, "size" / Int32ul)

SEGMENT = Struct(
    "name" / Bytes(NAME_BYTES),
    "address" / Int64ul,
    "size" / Int64ul,
    "offset" / Int64ul,
    "file_size" / Int64ul,
    "max_protection" / _OPTIONAL,
    "protection" / _OPTIONAL,
    "section_count" / Int32ul,
    "flags" / _OPTIONAL,
)
SECTION = Struct(
    "name" / Bytes(NAME_BYTES),
    "segment" / Bytes(NAME_BYTES),
    "address" / Int64ul,
    "size" / Int64ul,
    "offset" / Int32ul,
    "alignment" / _OPTIONAL,
    "relocation_offset" / _OPTIONAL,
    "relocation_count" / _OPTIONAL,
    "flags" / _OPTIONAL,
    "reserved" / Default(Int32ul[3], [0, 0, 0]),
)
SYMBOL_TABLE = Struct(
    "offset" / Int32ul, "count" / Int32ul, "strings_offset" / Int32ul, "strings_size" / Int32ul
)
SYMBOL = Struct(
    "name_offset" / Int32ul,
    "type" / Int8ul,
    "section" / Int8ul,
    "description" / Int16ul,
    "value" / Int64ul,
)
RELOCATION_BYTES = 8
# A binding ties an input or output, by name, to the address of its section.
BINDINGS = {
    LC_BINDING_32: Struct("name_offset" / Int32ul, Padding(4), "address" / Int32ul),
    LC_BINDING_64: Struct("name_offset" / Int32ul, Padding(4), "address" / Int64ul),
}
OUTPUT_SUFFIX = "@output"

# Thread commands are never rebuilt from a parse, so Padding may stand for what is not understood.
THREAD = Struct("flavor" / Int32ul, "word_count" / Int32ul)
LINKED_PROCEDURE = Struct(
    "slots" / Int64ul[SLOT_COUNTS["linked"]],
    "address" / Int64ul,
    "first_words_minus_one" / Int32ul,
    "task_count" / Int32ul,
    Padding(0x1C),
    "name_offset" / Int32ul,
)
PACKED_PROCEDURE = Struct(
    "slots" / Padded(16, Int64ul)[SLOT_COUNTS["packed"]],
    "address" / Int64ul,
    Padding(8),
    "opener_words" / Int32ul,
    "stream_words" / Int32ul,
    Padding(8),
    "task_count" / Int32ul,
    Padding(0x14),
    "name_offset" / Int32ul,
)
TENSOR = Struct(
    Padding(4),
    "direction" / Int32ul,
    "procedure_offset" / Int32ul,
    Padding(4),
    "name_offset" / Int32ul,
    "element_type" / Int32ul,
    "shape" / Int32ul[4],
    Padding(0x18),
    "strides" / Int64ul[4],
)
PROCEDURES: dict[str, tuple[int, Construct[Any, Any]]] = {
    "linked": (LINKED_PROCEDURE_FLAVOR, LINKED_PROCEDURE),
    "packed": (PACKED_PROCEDURE_FLAVOR, PACKED_PROCEDURE),
}


def text(data: bytes, start: int = 0) -> str:
    """Return the NUL-terminated string at `start`, whatever its bytes."""
    end = data.find(0, start)
    return data[start : None if end < 0 else end].decode(errors="backslashreplace")
