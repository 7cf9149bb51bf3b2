"""Recognises files that a command cannot use, and says what to pass instead."""

from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tdtools.errors import FormatError
from tdtools.files import COREMLC, MIL_TO_HWX, Input, reading

RAW_ADVICE = "if it is a bare task stream, pass --raw TARGET"
HWX_MAGIC = 0xBEEFFACE.to_bytes(4, "little")
# Mach-O files for a CPU begin with one of these.
THIN_MAGICS = b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe"
UNIVERSAL_MAGICS = b"\xca\xfe\xba\xbe", b"\xca\xfe\xba\xbf"


class _FileType(NamedTuple):
    """A kind of file, and what to do with it.

    `for_programs` is the advice of the commands that read programs, and `for_models` that of those
    that read models. Each is None if those commands do read the file.
    `names` are patterns in lower case, and one of `magics` lies at `offset`. `is_export` says that
    a checkpoint is commonly published in this format too.
    """

    what: str
    for_programs: str | None
    for_models: str | None
    names: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()
    offset: int = 0
    is_export: bool = False

    def why_no_program(self) -> str | None:
        return self.for_programs and f"this is {self.what}; {self.for_programs}"

    def why_no_model(self) -> str | None:
        return self.for_models and f"this is {self.what}; {self.for_models}"


_PLAN = "run `tdtools plan` on it"
_PLAN_OR_COMPILE = f"{_PLAN}, or make a .hwx on a Mac with {MIL_TO_HWX}"
_ORIGINAL = "the .safetensors checkpoint that it was made from, which may be in another repository"
_ML_PROGRAM = 'convert the model again with convert_to="mlprogram"'
_MODULE = "call `tdtools.plan` and `tdtools.split` on the PyTorch module before you export it, or "
_UNPACK = "unpack it first"


def _unread_model(
    what: str, *names: str, instead: str = _ORIGINAL, first: str = "", **others: Any
) -> _FileType:
    """Return a format that no command reads. Its advice begins with `first`."""
    advice = f"{first}run `tdtools plan` on {instead}", f"{first}pass {instead}"
    return _FileType(f"{what}, which tdtools does not read", *advice, names, **others)


def _wrapper(what: str, advice: str, *names: str, **others: Any) -> _FileType:
    """Return a kind of file for which every command has the same advice."""
    return _FileType(what, advice, advice, names, **others)


_export = partial(_unread_model, is_export=True)
_PYTORCH = _export(
    "a PyTorch file",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.pt2",
    "*.ptl",
    "*pytorch_model*.bin",
    "pytorch_model*.json",
    instead="the model saved as .safetensors",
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
_ZIP = _ARCHIVES["zip"]
_LFS_POINTER = _wrapper(
    "a Git LFS pointer, not the file itself",
    "run `git lfs pull`",
    magics=(b"version https://git-lfs",),
)
_WEB_PAGE = _wrapper(
    "a web page, not the file itself",
    "download the raw file",
    magics=(b"<!DOCTYPE", b"<!doctype", b"<html", b"<HTML", b"<?xml", b"Entry not found"),
)
_TYPES = (
    _LFS_POINTER,
    _WEB_PAGE,
    # It comes early, because the low half of its header's length can look like a magic number.
    _FileType(
        "a checkpoint",
        _PLAN,
        None,
        ("*.safetensors", "*.safetensors.index.json"),
        (b'\0\0\0\0{"',),
        offset=4,
    ),
    _FileType(
        "a .hwx, a compiled program",
        None,
        "run `tdtools lint` on it",
        ("*.hwx",),
        (HWX_MAGIC,),
    ),
    _FileType(
        "an .anec, a compiled program for Asahi Linux",
        "its header is damaged, so copy it again, or pass the .hwx that it was made from",
        "run `tdtools lint` on it",
        ("*.anec", "*.ane"),
    ),
    _wrapper("assembly text", "make a program of it with `tdtools asm`", "*.tds"),
    _FileType(
        "a Core ML package, with no .hwx in it",
        f"{_PLAN}, or make a .hwx on a Mac with {COREMLC} and {MIL_TO_HWX}",
        None,
        ("*.mlpackage",),
    ),
    _FileType(
        "a compiled Core ML model, with no .hwx in it", _PLAN_OR_COMPILE, None, ("*.mlmodelc",)
    ),
    _wrapper("a zipped Core ML model", _UNPACK, "*.mlmodelc.zip", "*.mlpackage.zip"),
    _FileType("the text of a Core ML program", _PLAN_OR_COMPILE, None, ("*.mil",), (b"program(",)),
    _FileType("a model's config", _PLAN, None, ("config.json",)),
    _FileType(
        "a bare Core ML model: a neural network of the older kind, or a part of a package",
        "make a .hwx on a Mac with `xcrun coremlc compile X.mlmodel .` and " + MIL_TO_HWX,
        f"pass the whole .mlpackage, or {_ML_PROGRAM}",
        ("*.mlmodel",),
    ),
    _FileType(
        "a Core ML neural network of the older kind, not an ML program",
        "pass a .hwx that was compiled from it",
        f"{_ML_PROGRAM}, or pass {_ORIGINAL}",
        ("*.espresso.net", "*.espresso.shape", "*.espresso.weights"),
    ),
    _unread_model(
        "a part of a Core ML model",
        "coremldata.bin",
        "weight.bin",
        instead="the whole .mlmodelc or .mlpackage",
    ),
    _unread_model(
        "ANEMLL's list of a model's parts", "meta.yaml", instead="the folder that holds it"
    ),
    _export("a GGUF model for llama.cpp", "*.gguf", magics=(b"GGUF",)),
    _export("an ExecuTorch program", "*.pte", magics=(b"ET12",), offset=4, first=_MODULE),
    _unread_model("a Core AI model", "*.aimodel", "*.aimodelc", first=_MODULE),
    _export("an ONNX model", "*.onnx", "*.onnx[._]data*", "*.ort", first=_MODULE),
    _export("a LiteRT model", "*.tflite", "*.litertlm", magics=(b"TFL3",), offset=4),
    _export("a Keras or Flax model", "*.h5", "*.keras", "flax_model*.msgpack"),
    _export("an OpenVINO or rust-bert model", "openvino_*.bin", "*.ot"),
    _unread_model("a NumPy array", "*.npy"),
    _export("a GGML model", "*.ggml", "ggml*.bin"),
    _export("a NumPy or NeMo archive", "*.npz", "*.nemo"),
    _PYTORCH,
    _FileType(
        "an ordinary Mach-O file, which holds code for the CPU, not for the Neural Engine",
        "pass a .hwx",
        "pass an .mlmodelc or an .mlpackage",
        magics=THIN_MAGICS + UNIVERSAL_MAGICS,
    ),
    *(
        _wrapper(f"an archive ({kind})", _UNPACK, magics=(magic,))
        for kind, magic in _ARCHIVES.items()
    ),
    _wrapper("an archive", _UNPACK, "*.zip", "*.7z", "*.aar", "*.rar", "*.tar", "*.tgz", "*.tar.*"),
    _wrapper("an archive (tar)", _UNPACK, magics=(b"ustar",), offset=257),
)
_UNKNOWN = _FileType("", None, None)
_EMPTY = "the file is empty; copy or compile it again"


def by_name(path: str) -> str | None:
    """Return what a file or folder is, if its name shows that it is no compiled program."""
    return _named(path).why_no_program()


def by_content(file: Input) -> str | None:
    """Return what a file is, if its first bytes show that it is no compiled program."""
    return _recognised(file).why_no_program() if file.size(at_most=1) else _EMPTY


def not_a_program(file: Input) -> FormatError:
    """Return the error for a file that no container recognises."""
    fallback = (
        f"not a .hwx file: it begins with {file.read(0, 4).hex(' ')}, not with the magic number"
        f" 0xbeefface; {RAW_ADVICE}"
    )
    return FormatError(by_content(file) or by_name(file.name) or fallback, 0)


def not_a_model(path: str) -> str | None:
    """Return what a file or folder is and what to pass instead, if `plan` cannot read it.

    A pipe is judged by its name alone, so that its bytes are left for the reader.
    """
    place = Path(path)
    try:
        if place.is_file():
            with reading(path) as file:
                return not_a_model_by_content(file) or not_a_model_by_name(path)
        return not_a_model_by_name(path) if place.exists() else None
    except (OSError, FormatError):  # the reader will say why it cannot be read
        return None


def not_a_model_by_name(path: str) -> str | None:
    """Return what a file or folder is, if its name shows that `plan` cannot read it."""
    return _named(path).why_no_model()


def not_a_model_by_content(file: Input) -> str | None:
    """Return what a file is, if its first bytes show that `plan` cannot read it."""
    return _recognised(file).why_no_model() if file.size(at_most=1) else _EMPTY


def what_is(name: str) -> str | None:
    """Return the kind of file that a name stands for, in words."""
    return _named(name).what or None


def is_export(name: str) -> bool:
    return _named(name).is_export


def failed_download(file: Input) -> str | None:
    """Return what a file is, if a download left it in the place of the real one."""
    has_failed = _recognised(file) in (_LFS_POINTER, _WEB_PAGE) or not file.size()
    return not_a_model_by_content(file) if has_failed else None


def _named(path: str) -> _FileType:
    name = Path(path).name.lower()
    matching = (kind for kind in _TYPES if any(fnmatchcase(name, each) for each in kind.names))
    return next(matching, _UNKNOWN)


def _recognised(file: Input) -> _FileType:
    start = file.read(0, 512)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(_WEB_PAGE.magics):
        return _WEB_PAGE
    if start.startswith(_ZIP) and (b"/data.pkl" in start or _named(file.name) is _PYTORCH):
        return _PYTORCH  # torch.save writes a zip archive
    return next((kind for kind in _TYPES if start.startswith(kind.magics, kind.offset)), _UNKNOWN)
