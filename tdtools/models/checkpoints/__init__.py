"""Reads the layers of a checkpoint of any architecture from its .safetensors headers."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.models import huggingface
from tdtools.models.checkpoints import safetensors
from tdtools.models.checkpoints.safetensors import Folder, LocalFolder, Tensors
from tdtools.models.checkpoints.weights import Classifier, Unsized, Weight, leaf_of, module_of
from tdtools.models.huggingface import CONFIG, HEAD, Config
from tdtools.models.layers import Model, NamedLayer
from tdtools.notch.splits import Layer

_NUMBER = re.compile(r"(?<![^._])(\d+)(?![^._])")
_HEAD_MODULES = re.compile(
    r"lm_head|^(?:embed_out|proj_out|output_projection|output_layer|vocab_projector|output|head"
    r"|decoder|ff_out)$"
)
_GENERATES = re.compile(
    r"For(?:CausalLM|ConditionalGeneration|MaskedLM|PreTraining|SpeechToText|TextToText)$|LMHead"
    r"|EncoderDecoderModel$|MTModel$|DoubleHeads"
)
_ROUTERS = re.compile(r"(?:^|\.)(?:gate|router)\.weight$")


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
    return read_files(LocalFolder(str(Path(path).parent)), [Path(path).name])._replace(path=path)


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
    model = _model_of(tensors, config, folder.path())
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
    for layer in derived.layers:
        twin = next((other for other in others if _is_same(layer, other)), None)
        if twin is None and not layer.is_head:
            note = "These are the config's layers: the checkpoint's tensors have other shapes."
            return derived._replace(notes=[*derived.notes, note])
        layers.append(layer._replace(weight=twin and twin.weight))
        others = [other for other in others if other is not twin]
    notes = [note for note in derived.notes if note != huggingface.ONLY_TEXT or not others]
    has_token_rate = derived.has_token_rate and not others
    return Model(derived.path, layers + others, notes, stored.unsized, has_token_rate)


def _is_same(derived: NamedLayer, stored: NamedLayer) -> bool:
    is_named_so = stored.is_head if derived.is_head else stored.name.endswith(derived.name)
    return is_named_so and (derived.shape, derived.number) == (stored.shape, stored.number)


def _model_of(tensors: Tensors, config: Config, path: str) -> Model:
    classifier = Classifier(tensors, config)
    found = sorted(classifier.weights(), key=lambda weight: _natural(weight.name))
    weights = [weight for weight in found if isinstance(weight, Weight)]
    unsized = [weight for weight in found if isinstance(weight, Unsized)]
    notes = huggingface.quantisation_notes(config)
    if stacked := {weight.number for weight in weights if weight.number > 1}:
        weights = [weight for weight in weights if not _is_router(weight, stacked)]
        notes.append("Each expert counts as a layer of its own. Their routers were left out.")
    layers = _grouped(weights)
    table = _token_table(classifier.tables, config)
    vocabulary = {huggingface.language_model(config).get("vocab_size") if not table else None}
    vocabulary |= {tensors[table].shape[0]} if table else set()
    heads = [layer for layer in layers if _is_head(layer, vocabulary)]
    layers = [layer for layer in layers if layer not in heads]
    layers += [head._replace(is_head=True) for head in heads]
    if table and not heads and not any(_HEAD_MODULES.search(leaf_of(u.name)) for u in unsized):
        if not huggingface.architecture(config):
            notes.append(
                f"No {CONFIG} names the architecture, so an output head that shares"
                f" {table} was not counted."
            )
        elif _has_tied_head(config) and classifier.is_packed(tensors[table]):
            unsized.append(Unsized(table, "the output head shares it, and it is quantised"))
        elif _has_tied_head(config):
            rows, columns = tensors[table].shape
            layers.append(NamedLayer(HEAD, Layer(columns, rows), weight=table, is_head=True))
    has_token_rate = (
        huggingface.is_causal(config)
        and any(layer.is_head for layer in layers)
        and not (unsized or stacked or any("expert" in layer.name for layer in layers))
        and not any(key in config for key in ("vision_config", "audio_config"))
    )
    return Model(path, layers, notes, _grouped_unsized(unsized), has_token_rate)


def _is_router(weight: Weight, experts: set[int]) -> bool:
    return weight.shape.out_channels in experts and bool(_ROUTERS.search(weight.name))


def _token_table(tables: Tensors, config: Config) -> str | None:
    """Return the name of the embedding table that an output head would share."""
    decoder = config["decoder"] if isinstance(config.get("decoder"), dict) else config
    size = huggingface.language_model(decoder).get("vocab_size")
    return max(
        tables,
        key=lambda name: (tables[name].shape[0] == size, tables[name].shape[0], "decoder" in name),
        default=None,
    )


def _is_head(layer: NamedLayer, vocabulary: set[object]) -> bool:
    leaf = leaf_of(layer.weight or "")
    is_as_wide = layer.shape.out_channels in vocabulary and bool(_HEAD_MODULES.search(leaf))
    return layer.number == 1 and (leaf == HEAD or is_as_wide)


def _has_tied_head(config: Config) -> bool:
    # Older configs leave the key out when it is true.
    parts = config, huggingface.language_model(config)
    said = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
    return bool(_GENERATES.search(huggingface.architecture(config))) and (any(said) or not said)


def _grouped(weights: Iterable[Weight]) -> list[NamedLayer]:
    """Return one layer for all the weights of one shape whose names differ only in numbers."""
    groups = defaultdict(list)
    for weight in weights:
        groups[_NUMBER.sub("*", weight.name), weight.shape].append(weight)
    layers = []
    for (_, shape), group in groups.items():
        pattern = _pattern([weight.name for weight in group])
        name = re.sub(r"^(?:model\.)+", "", module_of(pattern)).replace(".", "_")
        layers.append(NamedLayer(name, shape, sum(weight.number for weight in group), pattern))
    return layers


def _grouped_unsized(unsized: Iterable[Unsized]) -> list[tuple[str, str]]:
    groups = defaultdict(list)
    for name, reason in unsized:
        groups[_NUMBER.sub("*", name), reason].append(name)
    return [(_pattern(names), reason) for (_, reason), names in groups.items()]


def _pattern(names: Sequence[str]) -> str:
    """Return the name that some tensors share, with `*` for each number in which they differ."""
    columns = zip(*map(_NUMBER.split, names), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _natural(name: str) -> str:
    return _NUMBER.sub(lambda number: number[0].zfill(8), name)
