"""Opens an .mlpackage: a manifest, a protobuf specification, and files of weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tdtools import filetypes
from tdtools.errors import FormatError
from tdtools.files import reading
from tdtools.models.coreml.library import Message, proto

SUFFIX = ".mlpackage"
_MANIFEST = "Manifest.json"


class Package(NamedTuple):
    """`spec_file` is counted from `path`."""

    path: Path
    spec_file: Path
    spec: Message

    def weight_file(self, name: str) -> Path:
        """Where a file that the specification names is, counted from `path`."""
        return self.spec_file.parent / _inside(self.path, name.removeprefix("@model_path/"))

    @contextmanager
    def interpreting(self) -> Iterator[None]:
        """Protobuf checks no meaning, so a damaged program shows only as a name that is missing
        or a shape that does not fit."""
        try:
            yield
        except (ArithmeticError, LookupError, ValueError) as error:
            cause = f"its program is malformed ({type(error).__name__}: {error})"
            raise FormatError(cause, path=str(self.path)) from error


def is_package(path: str) -> bool:
    return Path(path).suffix.lower() == SUFFIX or Path(path, "Data", "com.apple.CoreML").is_dir()


def open_package(path: str) -> Package:
    """No weights are read. coremltools' own `load_spec` would write the manifest anew."""
    _check_folder(path)
    spec = proto().Model_pb2.Model()
    spec_file = _spec_file(path)
    with reading(Path(path, spec_file)) as file:
        data = file.read(0, file.size())
        try:
            spec.ParseFromString(data)
        except Exception as error:  # protobuf's own, whose package is optional too
            cause = filetypes.by_content(file) or "damaged, or not a Core ML specification"
            raise FormatError(cause) from error
    kind = spec.WhichOneof("Type")
    if kind not in (None, "mlProgram"):
        cause = f"this is a {kind} model, and tdtools reads only ML programs"
        remedy = 'convert it with convert_to="mlprogram"'
        if kind.startswith("pipeline"):
            remedy = "pass the packages that it was made from"
        raise FormatError(f"{cause}; {remedy}", path=path)
    if not spec.mlProgram.functions:
        raise FormatError("its specification holds no program; save it again", path=path)
    return Package(Path(path), spec_file, spec)


def _check_folder(path: str) -> None:
    if Path(path).suffix.lower() == ".mlmodelc":
        cause = "this is a compiled Core ML model; pass the .mlpackage that it was compiled from"
        raise FormatError(cause, path=path)
    if not Path(path).exists():
        raise FormatError("cannot read it: No such file or directory", path=path)
    if not Path(path).is_dir() or not is_package(path):
        raise FormatError(f"not an .mlpackage, which is a folder with a {_MANIFEST}", path=path)


def _spec_file(path: str) -> Path:
    with reading(Path(path, _MANIFEST)) as file:
        try:
            manifest = json.loads(file.read(0, file.size()))
            name = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
            return "Data" / _inside(Path(path), name)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise FormatError(filetypes.by_content(file) or "damaged: it names no model") from error


def _inside(package: Path, name: str) -> Path:
    place = PurePosixPath(name)
    if place.is_absolute() or ".." in place.parts or "\0" in name:
        raise FormatError(f"it refers to {name}, which is not inside it", path=str(package))
    return Path(place)
