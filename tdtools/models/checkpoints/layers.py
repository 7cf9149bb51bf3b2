"""Groups a checkpoint's weights into named layers, and finds its output head."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod

from tdtools.models import huggingface
from tdtools.models.checkpoints.safetensors import Tensors
from tdtools.models.checkpoints.weights import Classifier, Unsized, Weight, leaf_of, module_of
from tdtools.models.huggingface import CONFIG, HEAD, Config
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.names import in_natural_order, shared_pattern, some
from tdtools.notch.splits import Layer

_NUMBER = re.compile(r"(?<![^._])(\d+)(?![^._])")
_ROUTER = re.compile(r"(?:^|\.)(?:gate|router)\.weight$")
_HEAD_MODULE = re.compile(
    r"lm_head|^(?:embed_out|proj_out|output_projection|output_layer|vocab_projector|output|head"
    r"|decoder|ff_out)$"
)
_PREDICTS_TOKENS = re.compile(
    r"For(?:CausalLM|ConditionalGeneration|(?:Speech|Text)To(?:Speech|Text))$"
    r"|LMHead|DoubleHeads|Decoder(?:Model)?$|MTModel$"
)
_MASKED_HEAD = re.compile(r"lm_|^head\.|(?<!discriminator_)predictions|vocab_|pred_layer")
_OTHER_TABLE = re.compile(r"per_layer|pos|wpe")
# A tensor with fewer elements than this takes under 512 KiB in all, however it is used.
_SMALL = 1 << 18


def find_layers(tensors: Tensors, config: Config, path: str) -> Model:
    """Return the model that some tensors make up. `config` is empty if there is none."""
    classifier = Classifier(tensors, config)
    found = sorted(classifier.weights(), key=lambda weight: in_natural_order(weight.name))
    weights = [weight for weight in found if isinstance(weight, Weight)]
    unsized = [weight for weight in found if isinstance(weight, Unsized)]
    notes = huggingface.quantisation_notes(config)

    if experts := {weight.number for weight in weights if weight.number > 1}:
        weights = [weight for weight in weights if not _is_router(weight, experts)]
        notes.append("Each stacked expert counts as a layer. Their routers were left out.")
    if small := {each for each in unsized if _is_small(each, tensors)}:
        names = some([name for name, _ in _group_unsized(sorted(small))])
        notes.append(f"Left out, being of unknown use and under 512 KiB each: {names}.")
        unsized = [each for each in unsized if each not in small]

    table = _token_table(classifier.tables, config)
    vocabulary = tensors[table].shape[0] if table else _decoder(config).get("vocab_size")
    layers = [each._replace(is_head=_is_head(each, vocabulary)) for each in _group(weights)]
    stores_head = any(each.is_head for each in layers) or any(HEAD in each.name for each in unsized)
    if table and not stores_head:
        is_tied = _has_tied_head(config, tensors)
        if is_tied and classifier.is_packed(table):
            unsized.append(Unsized(table, "the output head shares it, and it is quantised"))
        elif is_tied:
            rows, columns = tensors[table].shape
            layers.append(NamedLayer(HEAD, Layer(columns, rows), weight=table, is_head=True))
        elif not huggingface.is_headless(config):
            notes.append(
                f"No output head was counted: none is stored, and no {CONFIG} shows that one"
                f" shares {table}."
            )

    layers.sort(key=lambda layer: layer.is_head)
    has_token_rate = not unsized and _reads_every_weight(layers, config)
    return Model(path, layers, notes, _group_unsized(unsized), has_token_rate)


def _is_router(weight: Weight, experts: set[int]) -> bool:
    return weight.shape.out_channels in experts and bool(_ROUTER.search(weight.name))


def _is_small(unsized: Unsized, tensors: Tensors) -> bool:
    return not unsized.is_layer and prod(tensors[unsized.name].shape) < _SMALL


def _decoder(config: Config) -> Config:
    nested = config.get("decoder")
    return nested if isinstance(nested, dict) else huggingface.language_model(config)


def _token_table(tables: Tensors, config: Config) -> str | None:
    """Return the name of the embedding table that an output head would share."""
    size = _decoder(config).get("vocab_size")

    def likelihood(name: str) -> tuple[bool, ...]:
        return tables[name].shape[0] == size, not _OTHER_TABLE.search(leaf_of(name))

    return max(
        tables,
        key=lambda name: (likelihood(name), tables[name].shape[0], "decoder" in name),
        default=None,
    )


def _is_head(layer: NamedLayer, vocabulary: object) -> bool:
    leaf = leaf_of(layer.weight or "")
    fits = layer.shape.out_channels == vocabulary and bool(_HEAD_MODULE.search(leaf))
    return layer.number == 1 and (leaf == HEAD or fits)


def _has_tied_head(config: Config, tensors: Tensors) -> bool:
    name = huggingface.architecture(config)
    if name.endswith(("ForMaskedLM", "ForPreTraining")):
        # Many a bare encoder keeps the config of the model that it was taken from.
        predicts = any(map(_MASKED_HEAD.search, tensors))
    else:
        predicts = bool(_PREDICTS_TOKENS.search(name))
    key = "tie_word_embeddings"
    said = [part[key] for part in (config, _decoder(config)) if key in part]
    # Before version 5, transformers left the key out when it was true.
    is_tied_by_default = not re.match(r"[5-9]\.|\d\d", str(config.get("transformers_version")))
    return predicts and (any(said) if said else is_tied_by_default)


def _reads_every_weight(layers: Sequence[NamedLayer], config: Config) -> bool:
    """Say whether the layers are those of a decoder alone, which uses them all for each token."""
    return (
        huggingface.is_causal(config)
        and any(layer.is_head for layer in layers)
        and not huggingface.has_experts(config)
        and not any(re.search("expert|vision|visual|audio|mtp", layer.name) for layer in layers)
    )


def _group(weights: Iterable[Weight]) -> list[NamedLayer]:
    """Return one layer for all the weights of one shape whose names differ only in numbers."""
    groups = defaultdict(list)
    for weight in weights:
        groups[tuple(_NUMBER.split(weight.name)[::2]), weight.shape].append(weight)
    layers = []
    for (_, shape), group in groups.items():
        pattern = shared_pattern([weight.name for weight in group], _NUMBER)
        name = re.sub(r"^(?:model\.)+", "", module_of(pattern)).replace(".", "_")
        layers.append(NamedLayer(name, shape, sum(weight.number for weight in group), pattern))
    return layers


def _group_unsized(unsized: Iterable[Unsized]) -> list[tuple[str, str]]:
    groups = defaultdict(list)
    for each in unsized:
        groups[tuple(_NUMBER.split(each.name)[::2]), each.reason].append(each.name)
    return [(shared_pattern(names, _NUMBER), reason) for (_, reason), names in groups.items()]
