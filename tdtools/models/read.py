"""Turns paths, on disk or on the Hub, into the models that they hold and what could not be read.

A folder is searched to any depth, and each thing in it is offered to the table of readers. A layer
that is there in several forms counts once: as a Core ML model has it, or else a checkpoint.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tdtools import filetypes, notch, wording
from tdtools.errors import FormatError, UsageError
from tdtools.files import STDIN, reading, real_path, unreadable, walk
from tdtools.models import checkpoint, config, hub
from tdtools.models.coreml import load
from tdtools.models.coreml.load import CoreMLModel
from tdtools.models.duplicates import HeldLayers, identity, is_export, is_whole_model
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.other_files import may_hold_layer, stated_size

# Tools' metadata, and the blobs of the Hub's cache, which are read through the links to them.
_RECORDS = re.compile(
    r"(^|/)(\._[^/]*|\.git|\.AppleDouble|__MACOSX|\.no_exist|\.cache/huggingface/download"
    r"|(hub|models--[^/]*)/blobs)$"
)
_UNKNOWN_FILE = (
    "it is large enough to hold a layer on the notch, and in no format that tdtools reads"
)


class Reader(NamedTuple):
    """A format of models. `parts` gives the files and folders that the model at a path takes up."""

    recognises: Callable[[Path], object]
    read: Callable[[Path], CoreMLModel | Model]
    parts: Callable[[Path], Iterable[Path]] = lambda path: [path]


READERS = (
    Reader(load.form_of, load.open_model, load.parts),
    Reader(checkpoint.recognises, checkpoint.read, checkpoint.parts),
)
# A shard that is named is planned alone.
_NAMED_READERS = (Reader(checkpoint.is_shard, checkpoint.read_shard), *READERS)


class Unread(NamedTuple):
    """Something that may hold a layer, and why it could not be read."""

    path: str
    reason: str
    stage: str | None = None


@dataclass
class Found:
    """What some paths hold. The models are keyed by the path or URL that messages call them.

    `twins` names the packages that are also among `coreml` as compiled models with the same layers.
    `ignored` has the names by which files and folders were left out.
    """

    coreml: dict[str, CoreMLModel] = field(default_factory=dict)
    unconverted: dict[str, Model] = field(default_factory=dict)
    twins: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    unread: list[Unread] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read(
    models: Iterable[object], profile: notch.Profile = notch.M3, ignore: Collection[str] = ()
) -> Found:
    """Return what some paths or MLModels hold. A model that several of them lead to counts once.

    `ignore` may have the names or paths of files and folders in them that are to be left out.
    """
    found, taken = Found(), set[Path]()
    for path, model in {path_of(each): each for each in models}.items():
        if hub.is_hub(path):
            with hub.mirror(path, _is_opened) as (root, url_of, failures):
                _Search(root, found, set(), url_of, failures, profile, ignore).run()
        else:
            _Search(Path(path), found, taken, str, {}, profile, ignore).run(spec_of(model))
    _check_bases(found)
    compiled = {identity(each) for each in found.coreml.values() if not each.is_package}
    packages = {name: each for name, each in found.coreml.items() if each.is_package}
    found.twins = {name for name, each in packages.items() if identity(each) in compiled}
    if names := wording.first_few(sorted(found.twins)):
        found.notes.append(f"A model that is there in both forms counts once: {names}.")
    return found


def is_module(model: object) -> bool:
    """Say whether a model is a torch.nn.Module. If it is, its caller has imported torch."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def path_of(model: object) -> str:
    """Return a path as text, or the package of one of coremltools' MLModels."""
    path = getattr(model, "package_path", model)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"pass a model's path, not a {type(model).__name__}; save it first")
    return str(os.fspath(path))


def spec_of(model: object) -> object:
    """Return an MLModel's specification, which may have changed since its package was written."""
    return model.get_spec() if hasattr(model, "get_spec") else None


def _check_bases(found: Found) -> None:
    """Report each LoRA adapter whose layers are in no model that was read."""
    if not any(model.adapts for model in found.unconverted.values()):
        return
    held = HeldLayers(found.coreml.values(), found.unconverted.values())
    for name, model in found.unconverted.items():
        if model.adapts and not held.has_any(model.adapts):
            cause = "this is a LoRA adapter, and its base model was not checked; pass that too"
            found.unread.append(Unread(name, cause))


def _is_opened(path: Path) -> bool:
    """Say whether a reader looks inside a file, and not only at its name."""
    return load.is_description(path) or checkpoint.recognises(path) or path.name == config.CONFIG


def _real(path: Path) -> Path:
    """Return a path with its links to folders resolved. A link to a file keeps its own name."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
    return real_path(path) if is_folder else _real(path.parent) / path.name


class _Search:
    """The search of one path. `name_of` gives what messages call a place."""

    def __init__(
        self,
        root: Path,
        found: Found,
        taken: set[Path],
        name_of: Callable[[Path], str],
        failures: Mapping[Path, str],
        profile: notch.Profile,
        ignore: Collection[str],
    ) -> None:
        self._root, self._found, self._taken = root, found, taken
        self._name_of, self._failures = name_of, failures
        self._profile, self._ignore = profile, {os.path.normpath(name): name for name in ignore}
        self._coreml: list[CoreMLModel] = []
        self._checkpoints: dict[Path, Model] = {}
        self._configs: list[Path] = []
        self._others: dict[Path, int] = {}  # each with its size
        self._is_empty = True

    def run(self, spec: object = None) -> None:
        """Search the path. `spec` stands in for the specification of a package that lies there."""
        if spec is not None:
            self._offer(self._root, Reader(bool, partial(load.open_model, spec=spec), load.parts))
        elif os.path.isdir(self._root):  # noqa: PTH112 (never raises)
            self._search(self._root)
        else:
            self._read_named(self._root)

    def _read_named(self, file: Path) -> None:
        reader = next((each for each in _NAMED_READERS if each.recognises(file)), None)
        if not reader and str(file) != STDIN and (advice := filetypes.not_a_model(str(file))):
            self._fail(file, FormatError(advice))
            return
        self._offer(file, reader or Reader(bool, config.read))
        for model in self._checkpoints.values():
            if not model.layers and not model.unsized and not model.unread:
                self._fail(file, FormatError("it holds the weights of no layer"))
            self._add_unconverted(file, model, model.layers)

    def _search(self, root: Path) -> None:
        def fail(error: FormatError) -> None:
            self._fail(Path(error.path or root), error)

        listed: list[Path] = []
        for folder, folders, names in walk(root, fail):
            if folder != root and ("pyvenv.cfg" in names or "conda-meta" in folders):
                self._found.notes.append(
                    f"{self._name_of(folder)} is a Python environment, and was not searched."
                )
                folders.clear()
                continue
            listed += (folder / name for name in folders)
            folders[:] = [name for name in folders if not self._skips(folder / name)]
            self._visit(folder)
            # An index comes first, so that it takes its shards.
            for name in sorted(names, key=lambda name: not name.endswith(".json")):
                if not self._skips(folder / name):
                    self._visit(folder / name)
        models = [model.path for model in self._coreml if model.path != root]
        for path in load.missing_chunks(models, listed):
            self._fail(path, FormatError("this chunk of the model is missing"))
        if self._checkpoints:
            self._add_checkpoints()
        self._add_others(self._add_configs() if self._configs else {})
        if self._is_empty:
            what = "no Core ML model, .safetensors checkpoint or config.json"
            self._fail(root, FormatError(f"this folder has {what}"))

    def _skips(self, path: Path) -> bool:
        """Say whether a path is a tool's record, or is one that `ignore` names in full."""
        names = path.name, path.relative_to(self._root), path.absolute(), self._name_of(path)
        spellings = {os.path.normpath(str(name)) for name in names}
        ignored = {given for normal, given in self._ignore.items() if given and normal in spellings}
        if ignored and _real(path) not in self._taken:
            self._is_empty = False
            self._found.ignored |= ignored
            self._found.notes.append(f"`ignore` left out {self._name_of(path)}.")
            return True
        return bool(_RECORDS.search(path.as_posix()))

    def _visit(self, path: Path) -> None:
        if _real(path) in self._taken:
            self._is_empty = False
            return
        reader = next((each for each in READERS if each.recognises(path)), None)
        try:
            path.stat()  # a dangling link may stand for a whole folder of models
        except OSError as error:
            self._fail(path, unreadable(str(path), error))
            return
        if reader and not (path.is_dir() or path.is_file()):
            self._fail(path, FormatError("it is not a regular file"))
        elif reader:
            self._offer(path, reader)
        elif path.name == config.CONFIG and path.is_file():
            self._configs.append(path)
        elif path.is_file():
            try:
                with reading(path) as file:
                    if may_hold_layer(file, self._profile):
                        self._others[path] = stated_size(file)
            except FormatError as error:
                self._fail(path, error)

    def _offer(self, path: Path, reader: Reader) -> None:
        names = {_real(path), real_path(path)}  # they differ for a link to a file
        if names & self._taken:
            self._is_empty = False
            return
        self._taken.update(names, map(_real, reader.parts(path)))
        try:
            model = reader.read(path)
        except UsageError as error:  # an extra is missing, which other models may not need
            if path == self._root:
                raise
            self._fail(path, FormatError(str(error)))
            return
        except FormatError as error:
            self._fail(path, error)
            return
        if isinstance(model, Model):
            self._checkpoints[path] = model
            for fault in model.unread:
                self._fail(Path(fault.path or path), fault)
            return
        name = self._name_of(path)
        self._is_empty = False
        self._coreml.append(model)
        self._found.unread += (Unread(name, reason, at or None) for at, reason in model.unread)
        if model.files:
            self._found.coreml[name] = model

    def _fail(self, path: Path, error: FormatError) -> None:
        self._is_empty = False
        inner = Path(error.path or path)
        prefix = f"{inner.relative_to(path)}: " if path in inner.parents else ""
        reason = prefix + self._failures.get(inner, error.message)
        self._found.unread.append(Unread(self._name_of(path), reason))

    def _add_checkpoints(self) -> None:
        """Add the layers of each checkpoint that no Core ML model was made from."""
        held = HeldLayers(self._coreml)
        checkpoints = {p: m for p, m in self._checkpoints.items() if m.layers or m.unsized}
        per_folder = Counter(path.parent for path in checkpoints)
        for path, model in checkpoints.items():
            place = path if per_folder[path.parent] > 1 else path.parent
            self._add_unconverted(place, model, held.lacking(model.layers))

    def _add_configs(self) -> dict[Path, Model]:
        """Add the layers of each config whose shapes no model has. Return what they describe."""
        held, described = HeldLayers(self._coreml, self._checkpoints.values()), {}
        for path in self._configs:
            self._taken.add(_real(path))
            try:
                model = self._described(path, held)
            except FormatError as error:
                self._fail(path, error)
                continue
            if model:
                described[path] = model
                lacking = [each for each in model.layers if not held.has_shape_of(each)]
                self._add_unconverted(path, model, lacking)
        return described

    def _described(self, path: Path, held: HeldLayers) -> Model | None:
        """Return a config's model, or None if it describes none, or one that was read."""
        content = config.read_object(path)
        try:
            return config.derive(content)
        except FormatError:
            widths, sizes = config.widths(content), config.dimensions(content)
            # Other programs have a config.json too, as has a module of sentence-transformers.
            if not self._is_empty and not (widths or (sizes and "model_type" in content)):
                return None
            # The family is not known, so any layer from its width to one of its sizes is a match.
            is_beside = not widths and path.with_name("model.safetensors") in self._checkpoints
            if not (is_beside or held.has_any(product(widths, sizes))):
                raise
        self._found.notes.append(_left_out(self._name_of(path)))
        return None

    def _add_others(self, described: Mapping[Path, Model]) -> None:
        """Report each file that may hold a layer, unless it is a part or an export of a model."""
        parameters = {path.parent: model.parameters for path, model in described.items()}
        for path, model in self._checkpoints.items():
            places = [path.with_suffix("")]
            if is_whole_model(path):
                places.append(path.parent)
            for place in places:
                parameters[place] = max(model.parameters, parameters.get(place, 0))
        weights = (path for model in self._coreml for path in model.weight_files())
        parts = set(map(real_path, [*self._taken, *weights])) if self._others else set()
        exports = []
        for path, size in self._others.items():
            if is_export(path, size, parameters):
                exports.append(self._name_of(path))
            elif real_path(path) not in parts:
                by_name = filetypes.not_a_model_by_name
                cause = by_name(path.name) or by_name(path.parent.name) or _UNKNOWN_FILE
                self._fail(path, FormatError(f"{cause}; `ignore` leaves it out"))
        if names := wording.first_few(exports):
            self._found.notes.append(f"Not read, as other forms of a model that was: {names}.")

    def _add_unconverted(self, path: Path, model: Model, layers: Sequence[NamedLayer]) -> None:
        """Add a model with only `layers`, and note that other models have the rest."""
        self._is_empty = False
        name = self._name_of(path)
        if number := sum(each.number for each in model.layers) - sum(e.number for e in layers):
            some = f"{wording.count(number, 'layer')} of {name}"
            self._found.notes.append(_left_out(some if layers else name))
            model = model._replace(layers=layers, has_token_rate=False)
        if model.layers or model.unsized:
            self._found.unconverted[name] = model


def _left_out(what: str) -> str:
    return f"Left out, since a model that was read has the same shapes: {what}."
