"""Recognises files that a command cannot use, and says what to pass instead."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tdtools.errors import FormatError
from tdtools.files import COREMLC, MIL_TO_HWX, Input, reading

RAW_ADVICE = "if it is a bare task stream, pass --raw TARGET"
HWX_MAGIC = 0xBEEFFACE.to_bytes(4, "little")
# Mach-O files for a CPU begin with one of these.
THIN_MAGICS = b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe"
UNIVERSAL_MAGICS = b"\xca\xfe\xba\xbe", b"\xca\xfe\xba\xbf"


class _FileType(NamedTuple):
    """A kind of file, and the advice for it from commands that read programs and from those that
    read models. Commands that do read the file have no advice.

    `names` are patterns in lower case, and one of `magics` lies at `offset`. It `is_export` if a
    checkpoint is commonly published in this format too.
    """

    what: str
    for_programs: str | None
    for_models: str | None
    names: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()
    offset: int = 0
    is_export: bool = False


_PLAN = "run `tdtools plan` on it"
_PLAN_OR_COMPILE = f"{_PLAN}, or make a .hwx on a Mac with {MIL_TO_HWX}"
_ORIGINAL = "the .safetensors checkpoint that it was made from, which may be in another repository"
_ML_PROGRAM = 'convert the model again with convert_to="mlprogram"'


def _unread_model(what: str, instead: str = _ORIGINAL) -> tuple[str, str, str]:
    what = f"{what}, which tdtools does not read"
    return what, f"run `tdtools plan` on {instead}", f"pass {instead}"


def _export(what: str) -> tuple[str, str, str]:
    advice = "call `tdtools.plan` and `tdtools.split` on the PyTorch module before you export it"
    what, for_programs, for_models = _unread_model(what)
    return what, f"{advice}, or {for_programs}", f"{advice}, or {for_models}"


def _wrapper(what: str, advice: str) -> tuple[str, str, str]:
    return what, advice, advice


_PYTORCH = _FileType(
    *_unread_model("a PyTorch file", "the model saved as .safetensors"),
    names=(
        "*.pt",
        "*.pth",
        "*.ckpt",
        "*.pt2",
        "*.ptl",
        "*pytorch_model*.bin",
        "pytorch_model*.json",
    ),
    is_export=True,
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
_FAILED_DOWNLOADS = (
    _FileType(
        *_wrapper("a Git LFS pointer, not the file itself", "run `git lfs pull`"),
        magics=(b"version https://git-lfs",),
    ),
    _FileType(
        *_wrapper("a web page, not the file itself", "download the raw file"),
        magics=(b"<!DOCTYPE", b"<!doctype", b"<html", b"<HTML", b"<?xml", b"Entry not found"),
    ),
)
_TYPES = (
    *_FAILED_DOWNLOADS,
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
    _FileType(
        *_wrapper("assembly text", "make a program of it with `tdtools asm`"), names=("*.tds",)
    ),
    _FileType(
        "a Core ML package, with no .hwx in it",
        f"{_PLAN}, or make a .hwx on a Mac with {COREMLC} and {MIL_TO_HWX}",
        None,
        ("*.mlpackage",),
    ),
    _FileType(
        "a compiled Core ML model, with no .hwx in it", _PLAN_OR_COMPILE, None, ("*.mlmodelc",)
    ),
    _FileType(
        *_wrapper("a zipped Core ML model", "unpack it first"),
        names=("*.mlmodelc.zip", "*.mlpackage.zip"),
    ),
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
    _FileType(
        *_unread_model("a part of a Core ML model", "the whole .mlmodelc or .mlpackage"),
        names=("coremldata.bin", "weight.bin"),
    ),
    _FileType(
        *_unread_model("ANEMLL's list of a model's parts", "the folder that holds it"),
        names=("meta.yaml",),
    ),
    _FileType(
        *_unread_model("a GGUF model for llama.cpp"), ("*.gguf",), (b"GGUF",), is_export=True
    ),
    _FileType(*_export("an ExecuTorch program"), ("*.pte",), (b"ET12",), offset=4, is_export=True),
    _FileType(*_export("a Core AI model"), ("*.aimodel", "*.aimodelc")),
    _FileType(*_export("an ONNX model"), ("*.onnx", "*.onnx[._]data*", "*.ort"), is_export=True),
    _FileType(
        *_unread_model("a LiteRT model"),
        ("*.tflite", "*.litertlm"),
        (b"TFL3",),
        offset=4,
        is_export=True,
    ),
    _FileType(
        *_unread_model("a Keras or Flax model"),
        ("*.h5", "*.keras", "flax_model*.msgpack"),
        is_export=True,
    ),
    _FileType(
        *_unread_model("an OpenVINO or rust-bert model"), ("openvino_*.bin", "*.ot"), is_export=True
    ),
    _FileType(*_unread_model("a NumPy array"), ("*.npy",)),
    _FileType(*_unread_model("a GGML model"), ("*.ggml", "ggml*.bin"), is_export=True),
    _FileType(*_unread_model("a NumPy or NeMo archive"), ("*.npz", "*.nemo"), is_export=True),
    _PYTORCH,
    _FileType(
        "an ordinary Mach-O file, which holds code for the CPU, not for the Neural Engine",
        "pass a .hwx",
        "pass an .mlmodelc or an .mlpackage",
        magics=THIN_MAGICS + UNIVERSAL_MAGICS,
    ),
    *(
        _FileType(*_wrapper(f"an archive ({kind})", "unpack it first"), magics=(magic,))
        for kind, magic in _ARCHIVES.items()
    ),
    _FileType(
        *_wrapper("an archive", "unpack it first"),
        names=("*.zip", "*.7z", "*.aar", "*.rar", "*.tar", "*.tgz", "*.tar.*"),
    ),
    _FileType(*_wrapper("an archive (tar)", "unpack it first"), magics=(b"ustar",), offset=257),
)
_AdviceOf = Callable[[_FileType], str | None]
_FOR_PROGRAMS: _AdviceOf = attrgetter("for_programs")
_FOR_MODELS: _AdviceOf = attrgetter("for_models")
_EMPTY = "the file is empty; copy or compile it again"


def by_name(path: str) -> str | None:
    """Return what a file or folder is, if its name shows that it is no compiled program."""
    return _sentence(_named(path), _FOR_PROGRAMS)


def by_content(file: Input) -> str | None:
    """Return what a file is, if its first bytes show that it is no compiled program."""
    return _by_content(file, _FOR_PROGRAMS)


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
    return _sentence(_named(path), _FOR_MODELS)


def not_a_model_by_content(file: Input) -> str | None:
    """Return what a file is, if its first bytes show that `plan` cannot read it."""
    return _by_content(file, _FOR_MODELS)


def what_is(name: str) -> str | None:
    """Return the kind of file that a name stands for, in words."""
    kind = _named(name)
    return kind.what if kind else None


def is_export(name: str) -> bool:
    kind = _named(name)
    return bool(kind and kind.is_export)


def failed_download(file: Input) -> str | None:
    """Return what a file is, if a download left it in the place of the real one."""
    kind = _recognised(file)
    return _by_content(file, _FOR_MODELS) if kind in _FAILED_DOWNLOADS or not file.size() else None


def _by_content(file: Input, advice_of: _AdviceOf) -> str | None:
    return _sentence(_recognised(file), advice_of) if file.size(at_most=1) else _EMPTY


def _sentence(kind: _FileType | None, advice_of: _AdviceOf) -> str | None:
    return f"this is {kind.what}; {advice}" if kind and (advice := advice_of(kind)) else None


def _named(path: str) -> _FileType | None:
    name = Path(path).name.lower()
    return next((kind for kind in _TYPES if any(fnmatchcase(name, n) for n in kind.names)), None)


def _recognised(file: Input) -> _FileType | None:
    start = file.read(0, 512)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(_FAILED_DOWNLOADS[1].magics):
        return _FAILED_DOWNLOADS[1]
    if start.startswith(_ZIP) and (b"/data.pkl" in start or _named(file.name) is _PYTORCH):
        return _PYTORCH  # torch.save writes a zip archive
    return next((kind for kind in _TYPES if start.startswith(kind.magics, kind.offset)), None)
