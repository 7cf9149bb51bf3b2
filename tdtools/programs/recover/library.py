"""Reads the accessors and the code of a Mach-O library, with LIEF."""

import os
import warnings
from bisect import bisect_right
from typing import NamedTuple

import lief

from tdtools import filetypes, wording
from tdtools.errors import FormatError
from tdtools.files import Input, reading
from tdtools.programs.containers.hwx.symbols import lief_name
from tdtools.programs.recover.accessors import Accessor, accessor
from tdtools.programs.recover.arm64.instructions import Code

_MAX_BYTES = 1 << 30
_CPU_ARM64, _SUBTYPE_ARM64E, _SUBTYPE_MASK = 0x0100000C, 2, 0xFFFFFF
_SYMBOL_KIND, _DEFINED_IN_SECTION = 0xEE, 0x0E  # of n_type: no debugging entry, and N_SECT

_EXTRACT = (
    "extract ANECompiler, with its symbols, from the arm64e dyld shared cache"
    " (ipsw and dyld-shared-cache-extractor can) and pass that file"
)
_OTHER_FILES = {
    b"dyld_v": f"this is a whole dyld shared cache; {_EXTRACT}",
    b"--- !tapi": f"this is a linker's stub, which has no code; {_EXTRACT}",
    filetypes.HWX_MAGIC: "this is a .hwx program; pass Apple's ANECompiler library",
}


class Library(NamedTuple):
    """The accessors of one architecture of a library, and the code that they may run."""

    architecture: str
    accessors: list[Accessor]
    code: Code


def read_library(path: str) -> Library:
    """Read a library. Raises FormatError, with what to pass instead, if it is not one."""
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise FormatError(f"this is a folder; {_EXTRACT}", path=path)
    if path.startswith("/System/") and not os.path.exists(path):  # noqa: PTH110
        raise FormatError(f"macOS does not keep its libraries as files; {_EXTRACT}", path=path)
    # LIEF warns of each number that its enums lack.
    with reading(path) as file, warnings.catch_warnings(action="ignore"):
        slices = _parse(file)  # must outlive every part of it that is in use
        binary = _arm64_slice(slices)
        text = _text_segment(binary, file)
        sections = {section.virtual_address: bytes(section.content) for section in text.sections}
        starts = binary.function_starts.functions if binary.function_starts else []
        edges = {text.virtual_address + offset for offset in starts}
        edges |= {start + len(content) for start, content in sections.items()}
        return Library(_architecture(binary), _accessors(binary, edges), Code(sections))


def _parse(file: Input) -> lief.MachO.FatBinary:
    start = file.read(0, 16)
    if not start.startswith(filetypes.THIN_MAGICS + filetypes.UNIVERSAL_MAGICS):
        causes = (cause for magic, cause in _OTHER_FILES.items() if start.startswith(magic))
        raise FormatError(next(causes, f"this is not a Mach-O library; {_EXTRACT}"))
    if file.size(_MAX_BYTES + 1) > _MAX_BYTES:
        raise FormatError(f"it is over {wording.byte_size(_MAX_BYTES)}; {_EXTRACT}")
    lief.logging.disable()
    slices = lief.MachO.parse(file.read(0, _MAX_BYTES), config=lief.MachO.ParserConfig.quick)
    stated = int.from_bytes(start[4:8]) if start.startswith(filetypes.UNIVERSAL_MAGICS) else 1
    if not slices or len(slices) < stated or not all(binary.header.nb_cmds for binary in slices):
        raise FormatError("LIEF cannot read it; it is damaged or cut off, so extract it again")
    return slices


def _arm64_slice(slices: lief.MachO.FatBinary) -> lief.MachO.Binary:
    """Return the arm64e slice, which is the one that macOS runs, or else the arm64 one."""
    found = {_architecture(binary): binary for binary in slices}
    for wanted in ("arm64e", "arm64"):
        if wanted in found:
            return found[wanted]
    raise FormatError(f"its code is for {wording.listing(list(found))}, not arm64; {_EXTRACT}")


def _architecture(binary: lief.MachO.Binary) -> str:
    cpu = binary.header.cpu_type
    if getattr(cpu, "value", cpu) != _CPU_ARM64:  # LIEF has enums for the CPUs that it knows
        return cpu.name.lower() if hasattr(cpu, "name") else "an unknown CPU"
    return "arm64e" if binary.header.cpu_subtype & _SUBTYPE_MASK == _SUBTYPE_ARM64E else "arm64"


def _text_segment(binary: lief.MachO.Binary, file: Input) -> lief.MachO.SegmentCommand:
    """Return the segment of code. LIEF accepts a file that is cut off, so that is checked here."""
    for segment in binary.segments:
        if binary.fat_offset + segment.file_offset + segment.file_size > file.size():
            raise FormatError(f"it is cut off at offset {file.size():#x}; extract it again")
    text = binary.get_segment("__TEXT")
    if text is None:
        raise FormatError("it has no __TEXT segment; if it is an object file, link it first")
    return text


def _accessors(binary: lief.MachO.Binary, edges: set[int]) -> list[Accessor]:
    """Return the accessors. Each ends at the next symbol, or at the next of `edges`."""
    symbols = {
        (lief_name(symbol.name), symbol.value)
        for symbol in binary.symbols
        if symbol.raw_type & _SYMBOL_KIND == _DEFINED_IN_SECTION
    }
    ends = sorted({*edges, *(address for _, address in symbols), 1 << 64})
    found = [
        accessor(name, range(address, ends[bisect_right(ends, address)]))
        for name, address in symbols
    ]
    if not any(found):
        raise FormatError(
            "no symbol names a ZinAneTd<N>::Set or ZinGetRegisterProgramming<N>::Get function,"
            f" so it is stripped or is another library; {_EXTRACT}"
        )
    return sorted(filter(None, found), key=lambda a: (a.name, a.symbol, a.extent.start))
