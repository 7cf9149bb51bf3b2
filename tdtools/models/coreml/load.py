"""Finds Core ML models and opens their programs. No weights are read."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tdtools import filetypes
from tdtools.errors import FormatError
from tdtools.files import reading, unreadable
from tdtools.models.coreml import protobuf, text
from tdtools.models.coreml.mil import MilProgram, Offsets
from tdtools.wording import in_natural_order

PACKAGE, COMPILED = ".mlpackage", ".mlmodelc"

# A folder's models in these forms are not read, but are reported so that it does not pass as clear.
UNREAD_SUFFIXES = ".mlmodel", f"{PACKAGE}.zip", f"{COMPILED}.zip"

_MANIFEST = "Manifest.json"
_TEXT = "model.mil"
_OLDER_NETWORK = "model.espresso.net"
_CONVERT = 'tdtools reads only ML programs, so convert it with convert_to="mlprogram"'


class ProgramFile(NamedTuple):
    """A model.mil or a package's specification.

    `programs` are keyed by their stage in a pipeline, which is "" outside one. `serialise` returns
    the file's bytes for the programs as they now are.
    """

    path: Path
    programs: Mapping[str, MilProgram]
    serialise: Callable[[Offsets], bytes]

    def weight_file(self, name: str) -> Path:
        """Return the path of a file that a program names."""
        return self.path.parent / _inside(self.path, name.removeprefix("@model_path/"))


class CoreMLModel(NamedTuple):
    """A package or a compiled model. `unread` gives each stage that has layers in some other form
    than a program, with the reason."""

    path: Path
    files: Sequence[ProgramFile]
    unread: Sequence[tuple[str, str]] = ()


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Report a program that is well formed but has no meaning, such as a shape that cannot be."""
    try:
        yield
    except (ArithmeticError, LookupError, ValueError, RecursionError) as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise FormatError(f"its program is malformed: {cause}", path=str(path)) from error


def form_of(path: Path) -> str | None:
    """Return PACKAGE or COMPILED for a Core ML model, whatever its name, and otherwise None."""
    suffix = path.suffix.lower()
    if suffix in (PACKAGE, COMPILED):
        return suffix
    if os.path.isdir(path / "Data" / "com.apple.CoreML"):  # noqa: PTH112  (Path's can raise)
        return PACKAGE
    marks = (path / name for name in (_TEXT, _OLDER_NETWORK, "coremldata.bin", f"model0/{_TEXT}"))
    return COMPILED if suffix == ".mil" or any(map(os.path.isfile, marks)) else None


def find_models(folder: Path) -> list[Path]:
    """Return the Core ML models in a folder and below it, leaving out hidden ones."""
    seen = set()

    def search(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        for entry in _entries(folder):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if entry.suffix.lower() == ".zip" and entry.with_suffix("").is_dir():
                continue  # it has been unpacked
            if entry.name.lower().endswith(UNREAD_SUFFIXES) or (entry.is_dir() and form_of(entry)):
                yield entry
            elif entry.is_dir() and entry.resolve() not in seen:
                yield from search(entry)

    try:
        return list(search(folder)) if folder.is_dir() else []
    except OSError as error:
        raise unreadable(error.filename, error) from error


def second_forms(models: Sequence[Path]) -> dict[Path, Path]:
    """Return the models that also lie there compiled, each with its compiled form."""
    stems = {each: (each.parent, Path(each.name.removesuffix(".zip")).stem) for each in models}
    compiled = {stems[each]: each for each in models if form_of(each) == COMPILED}
    return {
        each: compiled[stem]
        for each, stem in stems.items()
        if form_of(each) != COMPILED and stem in compiled
    }


def open_model(path: Path) -> CoreMLModel:
    try:
        path.stat()
        if not form_of(path):
            return CoreMLModel(path, [], [("", filetypes.not_a_model_by_name(str(path)) or "")])
        return _open_package(path) if form_of(path) == PACKAGE else _open_compiled(path)
    except OSError as error:
        raise unreadable(str(path), error) from error


def _open_compiled(path: Path) -> CoreMLModel:
    if not path.is_dir():
        return CoreMLModel(path, [_read_text(path, "")])
    files, unread = [], []
    for stage, folder in _compiled_stages(path, ""):
        if os.path.lexists(folder / _TEXT):
            files.append(_read_text(folder / _TEXT, stage))
        elif (folder / _OLDER_NETWORK).exists():
            unread.append((stage, filetypes.not_a_model_by_name(_OLDER_NETWORK) or ""))
        elif stage and (folder / "weights").exists():
            raise FormatError(f"its stage {stage} has weights but no {_TEXT}", path=str(path))
    if not files and not unread:
        cause = f"it has no {_TEXT}, so it is incomplete or is not an ML program"
        raise FormatError(cause, path=str(path))
    return CoreMLModel(path, files, unread)


def _compiled_stages(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    yield name, folder
    for entry in _entries(folder):
        if re.fullmatch(r"model\d+", entry.name) and entry.is_dir():
            yield from _compiled_stages(entry, f"{name}/{entry.name}".lstrip("/"))


def _read_text(path: Path, stage: str) -> ProgramFile:
    with reading(path) as file:
        if mistake := filetypes.not_a_model_by_content(file):
            raise FormatError(mistake)
        program, style = text.parse(file.whole(text.MAX_BYTES))
    return ProgramFile(path, {stage: program}, lambda moved: text.unparse(program, style, moved))


def _open_package(path: Path) -> CoreMLModel:
    # coremltools' own `load_spec` would write the manifest anew.
    if not path.is_dir():
        cause = f"not an {PACKAGE}, which is a folder with a {_MANIFEST}"
        raise FormatError(cause, path=str(path))
    spec = protobuf.proto().Model_pb2.Model()
    spec_file = _spec_file(path)
    with reading(spec_file) as file:
        data = file.read(0, file.size())
        try:
            spec.ParseFromString(data)
        except Exception as error:  # protobuf's own, whose package is optional too
            cause = (
                filetypes.not_a_model_by_content(file) or "damaged, or not a Core ML specification"
            )
            raise FormatError(cause) from error
        stages = dict(protobuf.stages(spec))
        programs = {
            name: protobuf.read_program(stage)
            for name, stage in stages.items()
            if stage.mlProgram.functions
        }
    unread = [
        (name, f"this is a {kind} model; {_CONVERT}")
        for name, stage in stages.items()
        if (kind := stage.WhichOneof("Type") or "").startswith("neuralNetwork")
        or (not name and kind not in ("", "mlProgram"))
    ]
    if not programs and not unread:
        raise FormatError("its specification holds no program; save it again", path=str(path))

    def serialise(offsets: Offsets) -> bytes:
        for name, program in programs.items():
            protobuf.write_program(program, stages[name], offsets)
        return bytes(spec.SerializeToString(deterministic=True))

    return CoreMLModel(
        path, [ProgramFile(spec_file, programs, serialise)] if programs else [], unread
    )


def _spec_file(package: Path) -> Path:
    with reading(package / _MANIFEST) as file:
        try:
            manifest = json.loads(file.read(0, file.size()))
            name = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
            return package / "Data" / _inside(package, name)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise FormatError(
                filetypes.not_a_model_by_content(file) or "damaged: it names no model"
            ) from error


def _inside(owner: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise FormatError(f"it refers to {name}, which is not inside it", path=str(owner))
    return Path(path)


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda entry: in_natural_order(entry.name))
