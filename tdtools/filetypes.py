"""Recognises what people pass in place of a .hwx, and says what to do instead."""

from pathlib import Path

from tdtools.errors import FormatError
from tdtools.files import Input

HWX_MAGIC = 0xBEEFFACE.to_bytes(4, "little")
# Mach-O files for a CPU begin with one of these.
THIN_MAGICS = b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe"
UNIVERSAL_MAGICS = b"\xca\xfe\xba\xbe", b"\xca\xfe\xba\xbf"

_COMPILE = "compile it to a .hwx on a Mac, with `xcrun coremlc compile` and `mil_to_hwx -a h15`"
_ANEC = (
    "an .anec or .ane file, Asahi Linux's own container, which tdtools does not read;"
    " pass the .hwx that it was made from"
)
_BY_SUFFIX = {
    ".mlpackage": f"a Core ML package, with no .hwx in it; run `tdtools plan` on it, or {_COMPILE}",
    ".mlmodel": f"a Core ML model, with no .hwx in it; {_COMPILE}",
    ".mlmodelc": (
        "a compiled Core ML model, with no .hwx in it; make one from it on a Mac, with"
        " `mil_to_hwx -a h15`, or run `tdtools plan` on its .mlpackage"
    ),
    ".anec": _ANEC,
    ".ane": _ANEC,
}
_ORDINARY_MACHO = (
    "an ordinary Mach-O file, which holds code for the CPU, not for the Neural Engine; pass a .hwx"
)
_ARCHIVES = {
    "zip": b"PK\x03\x04",
    "gzip": b"\x1f\x8b\x08",
    "bzip2": b"BZh",
    "xz": b"\xfd7zXZ",
    "zstd": b"\x28\xb5\x2f\xfd",
    "7z": b"7z\xbc\xaf",
    "ar": b"!<arch>",
}
_BY_START = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    **dict.fromkeys(THIN_MAGICS + UNIVERSAL_MAGICS, _ORDINARY_MACHO),
    **{start: f"an archive ({kind}); unpack it first" for kind, start in _ARCHIVES.items()},
}
_TAR_MAGIC_AT = 257


def by_name(path: str) -> str | None:
    """What a file or folder is, if its name tells."""
    what = _BY_SUFFIX.get(Path(path).suffix.lower())
    return what and f"this is {what}"


def by_content(file: Input) -> str | None:
    """What a file is, if its first bytes tell."""
    start = file.read(0, 512)
    if not start:
        return "the file is empty; copy or compile it again"
    if start.startswith(b"ustar", _TAR_MAGIC_AT):
        return "this is an archive (tar); unpack it first"
    return next((f"this is {what}" for s, what in _BY_START.items() if start.startswith(s)), None)


def not_a_program(file: Input) -> FormatError:
    """The error for a file that lacks the magic number."""
    fallback = (
        f"not a .hwx file: it begins with {file.read(0, 4).hex(' ')}, not with the magic number"
        " 0xbeefface; if it is a bare task stream, pass --raw TARGET"
    )
    return FormatError(by_content(file) or by_name(file.name) or fallback, 0)
