"""Opens the programs of a Core ML model, and finds their layers. No weights are read."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tdtools import filetypes
from tdtools.documents import parse_json
from tdtools.errors import FormatError
from tdtools.files import MAX_DEPTH, Input, reading, unreadable
from tdtools.models.coreml import protobuf, text
from tdtools.models.coreml.layers import ProgramLayers, find_layers
from tdtools.models.coreml.mil import MilProgram, Offsets, Stored, Type
from tdtools.wording import DIGITS, in_natural_order

PACKAGE, COMPILED = ".mlpackage", ".mlmodelc"

_MANIFEST = "Manifest.json"
_TEXT = "model.mil"
_OLDER_NETWORK = "model.espresso.net"
_DATA = "coremldata.bin"
_METADATA = "metadata.json"
_CHUNK = re.compile(r"(.*chunk_?)(\d{1,3})(of(\d{1,3}).*)")
_STAGE = re.compile(r"model\d+")
_COMPILED_FILES = (
    _TEXT,
    _DATA,
    _METADATA,
    *(f"model.espresso.{suffix}" for suffix in ("net", "shape", "weights")),
    *(f"{folder}/{_DATA}" for folder in ("analytics", "model", "neural_network_optionals")),
)
_PACKAGE_FOLDER = "Data/com.apple.CoreML"
MAX_SPECIFICATION_BYTES = 256 << 20
_MAX_MANIFEST_BYTES = 16 << 20
# The kinds of model that have no weights, by their field numbers in Core ML's Model.proto.
_WITHOUT_LAYERS = {
    560: "classConfidenceThresholding",
    600: "oneHotEncoder",
    601: "imputer",
    602: "featureVectorizer",
    603: "dictVectorizer",
    604: "scaler",
    606: "categoricalMapping",
    607: "normalizer",
    609: "arrayFeatureExtractor",
    610: "nonMaximumSuppression",
    900: "identity",
}
_CONVERT = 'tdtools reads only ML programs, so convert it with convert_to="mlprogram"'


class ProgramFile(NamedTuple):
    """A model.mil or a package's specification.

    `programs` are keyed by their stage in a pipeline, which is "" outside one. `serialise` returns
    the file's bytes for the programs as they now are.
    """

    path: Path
    programs: Mapping[str, MilProgram]
    serialise: Callable[[Offsets], bytes]

    def blobs(self) -> dict[Stored, Type]:
        """Return all that the programs keep in files of weights."""
        return {key: kind for each in self.programs.values() for key, kind in each.blobs().items()}

    def blobs_by_path(self) -> dict[Path, list[Stored]]:
        """Return the blobs in each file of weights that the programs name."""
        paths = defaultdict(list)
        for stored in self.blobs():
            name = stored.file.removeprefix("@model_path/")
            paths[self.path.parent / _inside(self.path, name)].append(stored)
        return paths


class CoreMLModel(NamedTuple):
    """A package or a compiled model, with the `layers` of each stage that is a program.

    `unread` gives each other stage that may have layers, with the reason.
    """

    path: Path
    files: Sequence[ProgramFile]
    unread: Sequence[tuple[str, str]]
    layers: Mapping[str, ProgramLayers]
    is_package: bool

    def weight_files(self) -> list[Path]:
        """Return the files of weights that its programs name."""
        return [path for file in self.files for path in file.blobs_by_path()]


_Stages = tuple[list[ProgramFile], list[tuple[str, str]]]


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
    if not os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
        return COMPILED if suffix == ".mil" else None
    if os.path.lexists(path / _PACKAGE_FOLDER):
        return PACKAGE
    marks = (path / name for name in (_TEXT, _OLDER_NETWORK, _DATA, f"model0/{_TEXT}"))
    return COMPILED if any(map(os.path.lexists, marks)) else None


def is_description(path: Path) -> bool:
    """Say whether `open_model` may read this file. It reads no other."""
    is_in_package = path.parent.name == "com.apple.CoreML" and path.suffix == ".mlmodel"
    is_of_stage = path.name == _DATA and bool(_STAGE.fullmatch(path.parent.name))
    is_listing = path.name in (_MANIFEST, _METADATA)
    return path.suffix.lower() == ".mil" or is_listing or is_in_package or is_of_stage


def missing_chunks(models: Iterable[Path], folders: Iterable[Path]) -> list[Path]:
    """Return the first chunk that is not among `folders`, of each series such as chunk_01of02."""

    def series(path: Path) -> tuple[Path, str]:
        return path.parent, DIGITS.sub("", path.stem)  # chunks may differ in their bits

    numbers = defaultdict(set)
    for folder in folders:
        if chunk := _CHUNK.fullmatch(folder.name):
            numbers[series(folder)].add(int(chunk[2]))
    missing = []
    for key, model in {series(each): each for each in models}.items():
        if (chunk := _CHUNK.fullmatch(model.name)) and len(numbers[key]) < int(chunk[4]):
            absent = min({*range(1, int(chunk[4]) + 1)} - numbers[key])
            missing.append(model.with_name(f"{chunk[1]}{absent:0{len(chunk[2])}}{chunk[3]}"))
    return missing


def parts(model: Path) -> list[Path]:
    """Return the files and folders that belong to a model by their names, even if it is damaged."""
    found = []
    with suppress(OSError, FormatError):  # `open_model` reports it
        if form_of(model) == PACKAGE:
            folders = [model / _PACKAGE_FOLDER]
            found += [model / _MANIFEST, *folders[0].glob("*.mlmodel"), *folders[0].glob("*.json")]
        else:
            folders = [folder for _, folder in _compiled_stages(model)]
            found += (folder / name for folder in folders for name in _COMPILED_FILES)
        found += (file for folder in folders for file in folder.glob("weights/*.bin"))
        found += folders
    present = filter(os.path.lexists, found)
    inside = (each for path in present for each in (path, *path.parents) if model in each.parents)
    return [model, *dict.fromkeys(inside)]


def open_model(path: Path, spec: Any = None) -> CoreMLModel:
    """Return a model that `form_of` recognises. `spec` stands in for a package's specification."""
    is_package = form_of(path) == PACKAGE
    try:
        path.stat()
        files, unread = _open_package(path, spec) if is_package else _open_compiled(path)
    except OSError as error:
        raise unreadable(str(path), error) from error
    with interpreting(path):
        layers = {name: find_layers(each) for file in files for name, each in file.programs.items()}
    return CoreMLModel(path, files, unread, layers, is_package)


def _open_compiled(path: Path) -> _Stages:
    if not path.is_dir():
        return [_read_text(path, "")], []
    files, unread = [], []
    stages = _compiled_stages(path)
    pipelines = {folder.parent for _, folder in stages[1:]}
    for stage, folder in stages:
        if os.path.lexists(folder / _TEXT):
            files.append(_read_text(folder / _TEXT, stage))
        elif os.path.lexists(folder / _OLDER_NETWORK):
            unread.append((stage, filetypes.not_a_model_by_name(_OLDER_NETWORK) or ""))
        elif folder not in pipelines and _compiled_kind(folder) not in _WITHOUT_LAYERS:
            unread.append(
                (stage, f"it has no {_TEXT}, so it is incomplete or is not an ML program")
            )
    # Stages count from 0, so each one implies the one before it.
    promised = _listed_stages(path)
    for stage, folder in stages[1:]:
        if number := int(folder.name.removeprefix("model")):
            promised.append(f"{stage.removesuffix(folder.name)}model{number - 1}")
    missing = sorted(set(promised).difference(dict(stages)), key=in_natural_order)
    return files, unread + [(stage, "this stage of the pipeline is missing") for stage in missing]


def _listed_stages(model: Path) -> list[str]:
    """Return the stages that a pipeline's metadata.json lists, if it has that optional file."""

    def below(kind: Any, prefix: str) -> Iterator[str]:
        for number, stage in enumerate(kind.get("structure", ())):
            yield f"{prefix}model{number}"
            yield from below(stage, f"{prefix}model{number}/")

    if os.path.lexists(model / _TEXT) or not os.path.lexists(model / _METADATA):
        return []
    with opening(model / _METADATA) as file:
        metadata = parse_json(file.whole(_MAX_MANIFEST_BYTES))
        try:
            return list(below(metadata[0].get("modelType", {}), ""))
        except (AttributeError, LookupError, TypeError) as error:
            raise FormatError("damaged: it describes no model") from error


def _compiled_stages(model: Path) -> list[tuple[str, Path]]:
    """Return the model and each stage below it, with their names."""
    stages, seen = [("", model)], {os.path.realpath(model)}
    for name, folder in stages:
        for entry in _entries(folder):
            if _STAGE.fullmatch(entry.name) and not entry.is_file():
                if (real := os.path.realpath(entry)) in seen or name.count("/") >= MAX_DEPTH:
                    raise FormatError("its stages lead in a circle, or too deep", path=str(entry))
                seen.add(real)
                stages.append((f"{name}/{entry.name}".lstrip("/"), entry))
    return stages


def _compiled_kind(stage: Path) -> int | None:
    """Return the field number of a stage's kind, with which its coremldata.bin begins."""
    if not (stage / _DATA).is_file():
        return None
    with reading(stage / _DATA) as file:
        return int.from_bytes(file.read(0, 4), "little")


def opening(path: Path) -> AbstractContextManager[Input]:
    """Open a file of a model. A pipe in its place would never end."""
    if path.exists() and not path.is_file():
        raise FormatError("it is not a regular file", path=str(path))
    return reading(path)


def _read_text(path: Path, stage: str) -> ProgramFile:
    with opening(path) as file:
        if mistake := filetypes.not_a_model_by_content(file):
            raise FormatError(mistake)
        program, style = text.parse(file.whole(text.MAX_BYTES))
    return ProgramFile(path, {stage: program}, lambda moved: text.unparse(program, style, moved))


def _open_package(path: Path, given: Any) -> _Stages:
    # coremltools' own `load_spec` would write the manifest anew.
    if not path.is_dir():
        cause = f"not an {PACKAGE}, which is a folder with a {_MANIFEST}"
        raise FormatError(cause, path=str(path))
    spec = protobuf.proto().Model_pb2.Model()
    spec_file = _spec_file(path)
    with opening(spec_file) as file:
        data = file.whole(MAX_SPECIFICATION_BYTES) if given is None else given.SerializeToString()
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
        (name, _why_unread(kind))
        for name, stage in stages.items()
        if name not in programs
        and (kind := stage.WhichOneof("Type")) not in _WITHOUT_LAYERS.values()
    ]

    def serialise(offsets: Offsets) -> bytes:
        for name, program in programs.items():
            protobuf.write_program(program, stages[name], offsets)
        return bytes(spec.SerializeToString(deterministic=True))

    return [ProgramFile(spec_file, programs, serialise)] if programs else [], unread


def _why_unread(kind: str | None) -> str:
    if kind in (None, "mlProgram"):
        return "its specification holds no program; save it again"
    return f"this is a {kind} model; {_CONVERT}"


def _spec_file(package: Path) -> Path:
    with opening(package / _MANIFEST) as file:
        data = file.whole(_MAX_MANIFEST_BYTES)
        try:
            manifest = parse_json(data)
            name = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
            if not isinstance(name, str):
                raise TypeError(name)
        except (FormatError, LookupError, TypeError) as error:
            cause = filetypes.not_a_model_by_content(file) or "damaged: it names no model"
            raise FormatError(cause) from error
    return package / "Data" / _inside(package, name)


def _inside(owner: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise FormatError(f"it refers to {name}, which is not inside it", path=str(owner))
    return Path(path)


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda entry: in_natural_order(entry.name))
