"""Turns paths, on disk or on the Hub, into the models that they hold and what could not be read.

A folder is searched to any depth, and each thing in it is offered to the table of readers. What is
there outranks a description of it: Core ML models, then checkpoints, then configs.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tdtools import filetypes, wording
from tdtools.errors import FormatError, UsageError
from tdtools.files import STDIN, unreadable, walk
from tdtools.models import checkpoint, config, hub
from tdtools.models.coreml import load
from tdtools.models.coreml.load import CoreMLModel
from tdtools.models.duplicates import identity, is_copy, is_main, not_converted
from tdtools.models.layers import Model

# These hold only what tools record about files, under those files' names.
_RECORDS = re.compile(
    r"(^|/)(\._[^/]*|\.git|\.AppleDouble|__MACOSX|\.no_exist|\.cache/huggingface/download)$"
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
    """

    coreml: dict[str, CoreMLModel] = field(default_factory=dict)
    unconverted: dict[str, Model] = field(default_factory=dict)
    twins: set[str] = field(default_factory=set)
    unread: list[Unread] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read(paths: Iterable[str]) -> Found:
    """Return what these paths hold. A model that several of them lead to counts once."""
    found, taken = Found(), set[Path]()
    for path in dict.fromkeys(paths):
        if hub.is_hub(path):
            with hub.mirror(path, _is_opened) as mirror:
                _Search(mirror.root, found, set(), mirror.url_of, mirror.failures).run()
        else:
            _Search(Path(path), found, taken, str, {}).run()
    compiled = {identity(each) for each in found.coreml.values() if not each.is_package}
    packages = {name: each for name, each in found.coreml.items() if each.is_package}
    found.twins = {name for name, each in packages.items() if identity(each) in compiled}
    if names := wording.first_few(sorted(found.twins)):
        found.notes.append(f"A model that is there in both forms counts once: {names}.")
    return found


def path_of(model: object) -> str:
    """Return a path as text, or the package of one of coremltools' MLModels."""
    path = getattr(model, "package_path", model)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"pass a model's path, not a {type(model).__name__}; save it first")
    return str(os.fspath(path))


def _is_opened(path: Path) -> bool:
    """Say whether a reader looks inside a file, and not only at its name."""
    return load.is_description(path) or checkpoint.recognises(path) or path.name == config.CONFIG


def _real(path: Path) -> Path:
    """Return the one name of a folder, or of a file in a folder, whatever links lead there."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
    return Path(os.path.realpath(path)) if is_folder else _real(path.parent) / path.name


class _Search:
    """The search of one path. `name_of` gives what messages call a place."""

    def __init__(
        self,
        root: Path,
        found: Found,
        taken: set[Path],
        name_of: Callable[[Path], str],
        failures: Mapping[Path, str],
    ) -> None:
        self._root, self._found, self._taken = root, found, taken
        self._name_of, self._failures = name_of, failures
        self._coreml: list[CoreMLModel] = []
        self._checkpoints: dict[Path, Model] = {}
        self._configs: list[Path] = []
        self._others: list[Path] = []
        self._failed: list[Path] = []
        self._is_empty = True

    def run(self) -> None:
        if os.path.isdir(self._root):  # noqa: PTH112 (never raises)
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
            self._add_unconverted(file, model)

    def _search(self, root: Path) -> None:
        def fail(error: FormatError) -> None:
            self._fail(Path(error.path or root), error)

        for folder, folders, names in walk(root, fail):
            folders[:] = [name for name in folders if not _RECORDS.search(f"{folder}/{name}")]
            # An index comes first, so that it takes its shards.
            files = sorted(names, key=lambda name: not name.endswith(".json"))
            for path in (folder, *(folder / name for name in files if not _RECORDS.search(name))):
                self._visit(path)
        self._rank()
        if self._is_empty:
            what = "no Core ML model, .safetensors checkpoint or config.json"
            self._fail(root, FormatError(f"this folder has {what}"))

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
        elif filetypes.may_hold_layers(path.name):
            self._others.append(path)

    def _offer(self, path: Path, reader: Reader) -> None:
        parts = [*map(_real, reader.parts(path)), Path(os.path.realpath(path))]
        if _real(path) in self._taken or parts[-1] in self._taken:
            self._is_empty = False
            return
        self._taken.update(parts, [_real(path)])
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
        self._failed.append(path)
        inner = Path(error.path or path)
        prefix = f"{inner.relative_to(path)}: " if path in inner.parents else ""
        reason = prefix + self._failures.get(inner, error.message)
        self._found.unread.append(Unread(self._name_of(path), reason))

    def _rank(self) -> None:
        """Add the checkpoints, configs and other files that nothing better stands for."""
        checkpoints = {p: m for p, m in self._checkpoints.items() if m.layers or m.unsized}
        copies = [path for path in self._others if is_copy(path, checkpoints)]
        for path in self._others:
            if path not in copies:
                self._fail(path, FormatError(filetypes.not_a_model_by_name(path.name) or ""))
        if names := wording.first_few([self._name_of(path) for path in copies]):
            self._found.notes.append(f"Not read, as other forms of a checkpoint: {names}.")
        per_folder = Counter(path.parent for path in checkpoints)
        for path, model in checkpoints.items():
            self._add_unconverted(path if per_folder[path.parent] > 1 else path.parent, model)
        present = (*(each.path for each in self._coreml), *filter(is_main, checkpoints), *copies)
        described, explained = (
            {folder for path in paths for folder in (path, *path.parents)}
            for paths in (present, (*self._failed, *checkpoints))
        )
        for path in self._configs:
            if path.parent not in described and _real(path) not in self._taken:
                self._taken.add(_real(path))
                self._add_config(path, is_explained=path.parent in explained)

    def _add_config(self, path: Path, *, is_explained: bool) -> None:
        """Add a config's layers, unless a checkpoint of any name in its folder has one of them."""
        below = (model for at, model in self._checkpoints.items() if path.parent in at.parents)
        stored = {layer.shape for model in below for layer in model.layers}
        try:
            # Other programs have a config.json too, as has a module of sentence-transformers.
            if self._is_empty or config.describes_a_model(path):
                model = config.read(path)
                if stored.isdisjoint(layer.shape for layer in model.layers):
                    self._add_unconverted(path, model)
        except FormatError as error:
            if not is_explained:
                self._fail(path, error)

    def _add_unconverted(self, path: Path, model: Model) -> None:
        """Add the layers that no Core ML model of this search was made from."""
        self._is_empty = False
        name, layers = self._name_of(path), not_converted(model.layers, self._coreml)
        if number := sum(each.number for each in model.layers) - sum(e.number for e in layers):
            self._found.notes.append(
                f"{name}: the Core ML models stand for {wording.count(number, 'layer')} of it,"
                " since they have the same shapes."
            )
            model = model._replace(layers=layers, has_token_rate=False)
        if model.layers or model.unsized:
            self._found.unconverted[name] = model
