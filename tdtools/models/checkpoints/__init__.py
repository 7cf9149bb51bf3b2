"""Reads the layers of a checkpoint of any architecture from its .safetensors headers."""

import os
from collections.abc import Sequence
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.models import huggingface
from tdtools.models.checkpoints import safetensors
from tdtools.models.checkpoints.layers import find_layers
from tdtools.models.checkpoints.safetensors import Folder, LocalFolder
from tdtools.models.huggingface import CONFIG, Config
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.names import some


def is_checkpoint(path: str) -> bool:
    """Say whether a path names a .safetensors file, an index of them, or a folder with either."""
    try:
        names = os.listdir(path)  # noqa: PTH208 (only names are needed)
    except OSError:
        names = [Path(path).name]
    return any(map(safetensors.is_part, names))


def read_checkpoint(path: str) -> Model:
    """Return the layers of a checkpoint, from its headers and the config.json beside them."""
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        return read_folder(LocalFolder(path))
    file = Path(path)
    return read_files(LocalFolder(str(file.parent)), [file.name])._replace(path=path)


def read_folder(folder: Folder) -> Model:
    """Return the layers of a folder's checkpoint.

    If its config can be read alone, the layers keep the names that they have there, and the config
    stands in for headers that are missing or do not show them.
    """
    config = _config_in(folder)
    try:
        derived = huggingface.derive(config, folder.path(CONFIG))
    except FormatError:
        return read_files(folder, safetensors.choose_files(folder), config)
    try:
        stored = read_files(folder, safetensors.choose_files(folder), config)
    except FormatError as error:
        return derived._replace(notes=[*derived.notes, f"Only the config was read. {error}."])
    return _merge(derived, stored)


def read_files(folder: Folder, names: Sequence[str], config: Config | None = None) -> Model:
    """Return the layers in some of a folder's files, or in the shards that an index lists."""
    tensors = safetensors.read_tensors(folder, names)
    config = _config_in(folder) if config is None else config
    model = find_layers(tensors, config, folder.path())
    if not model.layers and not model.unsized:
        raise FormatError("it holds the weights of no layer", path=folder.path(names[0]))
    shard = safetensors.SHARD.fullmatch(names[0])
    if shard and len(names) < int(shard["count"]):
        note = "This is one shard of the checkpoint. Its folder gives the whole model."
        return model._replace(notes=[note, *model.notes], has_token_rate=False)
    return model


def _config_in(folder: Folder) -> Config:
    return folder.read_json(CONFIG, f"a {CONFIG}") if CONFIG in folder.names else {}


def _merge(derived: Model, stored: Model) -> Model:
    """Return a config's layers with their weights' names, and then the checkpoint's others."""
    layers, others = [], list(stored.layers)
    unsized = some([name for name, _ in stored.unsized])
    for layer in derived.layers:
        twin = next((other for other in others if _is_same(layer, other)), None)
        if twin is None and not layer.is_head:
            why = f"cannot be sized from {unsized}" if unsized else f"has no such {layer.name}"
            note = f"These are the config's layers. The checkpoint beside it {why}."
            return derived._replace(notes=[*derived.notes, note])
        layers.append(layer._replace(weight=twin and twin.weight))
        others = [other for other in others if other is not twin]
    notes = [note for note in derived.notes if note != huggingface.ONLY_TEXT or not others]
    if unsized:
        notes.append(f"Left out, as the config lacks them and they cannot be sized: {unsized}.")
    if others and derived.has_token_rate:
        notes.append(f"Tokens per second leave out the layers after {huggingface.HEAD}.")
    layers += (other._replace(is_extra=True) for other in others)
    return derived._replace(layers=layers, notes=notes)


def _is_same(derived: NamedLayer, stored: NamedLayer) -> bool:
    is_named_so = stored.is_head if derived.is_head else stored.name.endswith(derived.name)
    return is_named_so and (derived.shape, derived.number) == (stored.shape, stored.number)
