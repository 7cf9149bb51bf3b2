"""Finds the layers of a checkpoint of any architecture in its .safetensors headers.

A checkpoint does not say how a tensor is used. The rules here follow the conventions of PyTorch
and transformers, and a tensor that fits none of them is reported as unsized.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from tdtools.errors import FormatError
from tdtools.models.config import (
    CONFIG,
    HEAD,
    ONLY_TEXT,
    Config,
    architecture,
    derive,
    has_experts,
    is_causal,
    is_headless,
    language_model,
    quantisation,
    quantisation_notes,
)
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.safetensors import TensorInfo, Tensors
from tdtools.notch.splits import Layer
from tdtools.wording import first_few, in_natural_order, shared_pattern

# A module's weight, also under weight normalisation, or the q, k and v of nn.MultiheadAttention.
_WEIGHT = re.compile(
    r"(?:^|\.)(?:weight|weight_v|weight_orig|parametrizations\.weight\.original1?)$"
    r"|(?<=_proj)_weight$"
)

# These match the last word of a tensor's name.
_NOT_A_WEIGHT = re.compile(
    r"bias|scale|zero|mask|norm|emb|token|pos|freq|table|quer|latent|absmax|quant_|codebook"
    r"|weight_g$|original0$|^a_log$|_ids?$|idx|index|indices"
)
_RECURRENT = re.compile(r"weight_(?:ih|hh|hr)")
# Flax's dense layers, and projections that are applied as `x @ weight`, as CLIP's are.
_INPUTS_FIRST = re.compile(r"^kernel$|projection(?:_weight)?$")

# These match the last word of a module's path.
_TABLE = re.compile(
    r"emb|^(?:wte|wpe|shared|w|pe_k)$|bias(?:_values)?$|codebook|token|quer(?:ies|y_feat)|table"
    r"|reference_points"
)
_PROJECTION = re.compile(r"proj|linear|dense|fc|mapping|_out$|head|^to_|_to_|patch")
_NORM = re.compile(r"norm$|^grn$")
_EXPERT_INPUT = re.compile(r"gate|up|w1|w3|v1|fc1|c_fc|input|wi")
_EXPERT_OUTPUT = re.compile(r"down|w2|fc2|c_proj|output|wo")
_TRANSPOSED = re.compile(r"deconv|conv_?tr|convt_|trans(?:posed?)?_?conv|upscale|^ups$")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_fc", "c_proj")

_EXPERTS = re.compile(r"expert|moe|switch_mlp|(?:in|out)put_linear")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
# A longer last dimension is that of a stack of matrices, unless the name says "conv".
_LONGEST_KERNEL = 128
_UNKNOWN_USE = "its name does not say how it is used"


class Weight(NamedTuple):
    """A tensor that is the weight of one layer, or of `number` stacked experts."""

    name: str
    shape: Layer
    number: int = 1


class Unsized(NamedTuple):
    """A tensor that gives no size, and why. Unless it `is_layer`, it may be no weight at all."""

    name: str
    reason: str
    is_layer: bool = True


def module_of(name: str) -> str:
    """Return the path of the module that a tensor belongs to."""
    return _WEIGHT.sub("", name) or name


def leaf_of(name: str) -> str:
    """Return the last word of a module's path that is not a number, in lower case."""
    words = [word for word in module_of(name).split(".") if not word.isdecimal()]
    return words[-1].lower() if words else ""


class Classifier:
    """The tensors of one checkpoint, with what they show about each other."""

    def __init__(self, tensors: Tensors, config: Config) -> None:
        self._tensors = tensors
        self._matrices = {
            name: tensor
            for name, tensor in tensors.items()
            if len(tensor.shape) > 1 and all(tensor.shape)
        }
        self.tables = {n: t for n, t in self._matrices.items() if self._is_table(n, t)}
        self._is_int8 = (quantisation(config) or (None, None))[1] == 8
        # c_attn and c_fc widen their input, which shows whether they are stored as GPT-2's are.
        self._has_conv1d = any(
            leaf_of(name) in ("c_attn", "c_fc") and tensor.shape[0] < tensor.shape[1]
            for name, tensor in self._matrices.items()
            if _WEIGHT.search(name) and len(tensor.shape) == 2
        )
        decoder = language_model(config)
        widths = [decoder[key] for key in _WIDTHS if type(decoder.get(key)) is int]
        self._widths = set(widths) or {table.shape[1] for table in self.tables.values()}

    def weights(self) -> Iterator[Weight | Unsized]:
        """Yield every tensor that is, or may be, the weight of a layer."""
        for name, tensor in self._matrices.items():
            if name not in self.tables and (found := self._classify(name, tensor)):
                yield found

    def is_packed(self, name: str) -> bool:
        """Say whether one of a tensor's elements may hold several weights."""
        dtype = self._tensors[name].dtype
        if f"{name}.absmax" in self._tensors:  # bitsandbytes may keep its packed bytes as floats
            return True
        return not (dtype.startswith(("F", "BF")) or (dtype == "I8" and self._is_int8))

    def _is_table(self, name: str, tensor: TensorInfo) -> bool:
        leaf = leaf_of(name)
        return bool(
            len(tensor.shape) == 2
            and _WEIGHT.search(name)
            and _TABLE.search(leaf)
            and not _PROJECTION.search(leaf)
            and self._bias_length(name) is None
        )

    def _bias_length(self, name: str) -> int | None:
        bias = self._tensors.get(f"{module_of(name)}.bias")
        return bias.shape[0] if bias and len(bias.shape) == 1 else None

    def _classify(self, name: str, tensor: TensorInfo) -> Weight | Unsized | None:
        last, shape = name.rpartition(".")[2].lower(), tensor.shape
        is_weight = bool(_WEIGHT.search(name))
        if _NORM.search(leaf_of(name)) or tensor.dtype in ("BOOL", "I64"):
            return None
        if not is_weight and _NOT_A_WEIGHT.search(last):
            return None
        if self.is_packed(name):
            reason = f"it is quantised, and each {tensor.dtype} in it may hold several weights"
            return Unsized(name, reason)
        if _RECURRENT.match(last):
            return Unsized(name, "it belongs to a recurrent layer")
        if len(shape) == 3 and _EXPERTS.search(name.lower()) and "conv" not in leaf_of(name):
            return self._experts(name, *shape)
        if is_weight:
            return self._dense(name, *shape) if len(shape) == 2 else self._convolution(name, tensor)
        if len(shape) == 2 and _INPUTS_FIRST.search(last):
            return Weight(name, Layer(shape[0], shape[1]))
        is_vector = prod(shape) == max(shape)
        return None if is_vector else Unsized(name, _UNKNOWN_USE, is_layer=False)

    def _dense(self, name: str, rows: int, columns: int) -> Weight:
        bias = self._bias_length(name)
        if bias in (rows, columns):
            is_transposed = bias != rows
        else:
            is_transposed = self._has_conv1d and leaf_of(name) in _CONV1D_MODULES
        return Weight(name, Layer(rows, columns) if is_transposed else Layer(columns, rows))

    def _convolution(self, name: str, tensor: TensorInfo) -> Weight | Unsized:
        if tensor.framework == "mlx":
            outputs, *kernel, inputs = tensor.shape
        else:
            outputs, inputs, *kernel = tensor.shape
        if max(kernel) > _LONGEST_KERNEL and "conv" not in name.lower():
            return Unsized(name, _UNKNOWN_USE, is_layer=False)
        if _TRANSPOSED.search(leaf_of(name)) or self._bias_length(name) not in (None, outputs):
            return Unsized(name, "it is a transposed convolution")
        return Weight(name, Layer(inputs, outputs, kernel_area=prod(kernel)))

    def _experts(self, name: str, number: int, rows: int, columns: int) -> Weight | Unsized:
        """Experts are stacked either way round, but each has the model's width at one end."""
        if rows == columns:
            return Weight(name, Layer(rows, columns), number)
        if (rows in self._widths) != (columns in self._widths):
            width, inner = (rows, columns) if rows in self._widths else (columns, rows)
            if _EXPERT_OUTPUT.search(leaf_of(name)):
                return Weight(name, Layer(inner, width), number)
            if _EXPERT_INPUT.search(leaf_of(name)):
                return Weight(name, Layer(width, inner), number)
        return Unsized(name, "it stacks experts, and nothing shows which side is their input")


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


def model_of(tensors: Tensors, config: Config) -> Model:
    """Return the model that some tensors make up. `config` is empty if there is none."""
    stored = _stored_model(tensors, config)
    try:
        return _merge(derive(config), stored)
    except FormatError:  # the config is of a family that only its tensors show
        return stored


def _stored_model(tensors: Tensors, config: Config) -> Model:
    classifier = Classifier(tensors, config)
    found = sorted(classifier.weights(), key=lambda weight: in_natural_order(weight.name))
    weights = [weight for weight in found if isinstance(weight, Weight)]
    unsized = [weight for weight in found if isinstance(weight, Unsized)]
    notes = quantisation_notes(config)

    if experts := {weight.number for weight in weights if weight.number > 1}:
        weights = [weight for weight in weights if not _is_router(weight, experts)]
        notes.append("Each stacked expert counts as a layer. Their routers were left out.")
    if small := {each for each in unsized if _is_small(each, tensors)}:
        names = first_few([name for name, _ in _group_unsized(sorted(small))])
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
        elif not is_headless(config):
            notes.append(
                f"No output head was counted: none is stored, and no {CONFIG} shows that one"
                f" shares {table}."
            )

    layers.sort(key=lambda layer: layer.is_head)
    has_token_rate = not unsized and _reads_every_weight(layers, config)
    return Model(layers, notes, _group_unsized(unsized), has_token_rate)


def _is_router(weight: Weight, experts: set[int]) -> bool:
    return weight.shape.out_channels in experts and bool(_ROUTER.search(weight.name))


def _is_small(unsized: Unsized, tensors: Tensors) -> bool:
    return not unsized.is_layer and prod(tensors[unsized.name].shape) < _SMALL


def _decoder(config: Config) -> Config:
    nested = config.get("decoder")
    return nested if isinstance(nested, dict) else language_model(config)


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
    name = architecture(config)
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
        is_causal(config)
        and any(layer.is_head for layer in layers)
        and not has_experts(config)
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


def _merge(derived: Model, stored: Model) -> Model:
    """Return a config's layers with their weights' names, and then the checkpoint's others."""
    layers, others = [], list(stored.layers)
    for layer in derived.layers:
        twin = next((other for other in others if _is_same(layer, other)), None)
        if twin is None and not layer.is_head:
            return stored
        layers.append(layer._replace(weight=twin and twin.weight))
        others = [other for other in others if other is not twin]
    notes = [note for note in derived.notes if note != ONLY_TEXT or not others]
    if others and derived.has_token_rate:
        notes.append(f"Tokens per second leave out the layers after {HEAD}.")
    layers += (other._replace(is_extra=True) for other in others)
    return derived._replace(layers=layers, notes=notes, unsized=stored.unsized)


def _is_same(derived: NamedLayer, stored: NamedLayer) -> bool:
    is_named_so = stored.is_head if derived.is_head else stored.name.endswith(derived.name)
    return is_named_so and (derived.shape, derived.number) == (stored.shape, stored.number)
