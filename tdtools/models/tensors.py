"""Finds the layers of a checkpoint of any architecture in its .safetensors headers.

A checkpoint does not say how a tensor is used. The rules here follow the conventions of PyTorch
and transformers, and a tensor that fits none of them is reported as unsized.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from tdtools import notch
from tdtools.errors import FormatError
from tdtools.models.config import (
    CONFIG,
    HEAD,
    Config,
    architecture,
    derive,
    has_experts,
    is_causal,
    is_headless,
    language_model,
    mlx_packing,
    quantisation_notes,
    quantised_bits,
    widths,
)
from tdtools.models.layers import Model, NamedLayer
from tdtools.models.safetensors import TensorInfo, Tensors
from tdtools.notch.splits import Layer
from tdtools.wording import first_few, in_natural_order, shared_pattern

# A module's weight, also packed or normalised, or the q, k and v of nn.MultiheadAttention.
_WEIGHT = re.compile(
    r"(?:^|\.)(?:q?weight|weight_(?:v|orig|packed)|parametrizations\.weight\.original1?)$"
    r"|(?<=_proj)_weight$"
)
_NUMBER = re.compile(r"(?<![^._])(\d+)(?![^._])")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_PREDICTS_TOKENS = re.compile(
    r"For(?:CausalLM|ConditionalGeneration|(?:Speech|Text)To(?:Speech|Text))$"
    r"|LMHead|DoubleHeads|Decoder(?:Model)?$|MTModel$"
)

# These are patterns of whole words, for `_says`. The last word of a name says what a thing is.
_EMBEDDING = (
    r"(?:pos|tok)?emb(?:ed(?:ding)?)?s?|(?:^|token |text |word )embedder|codebooks?|tables?"
)
_NOT_A_WEIGHT = (
    rf"(?:{_EMBEDDING}|bias(?:es)?|scales?(?: inv)?|q?zeros|zero point|masks?|tokens?|pe|freqs?"
    r"|pos(?:itions)?|encodings?|cis|cos|sin|cached?|embed (?:avg|sum)|absmax|weight g|original 0"
    r"|a log|ids?|idx|index|indices)(?: \d+)*$"
)
_TABLE = (
    rf"(?:{_EMBEDDING}|wte|wpe|embed(?:ding)?s? layers?)(?: \d+)*$"
    r"|embed (?:in$|(?:[a-z]+ )?tokens|positions|chars?)"
)
_SMALL_TABLE = r"(?:tokens?|positions|bias(?: values)?|pe k)$|queries|query feat|reference points"
_TOP_TABLE = r"^(?:shared|w)$"
_BLOCK = r"\d+|mlp|ffn?|attn|attention"
_PROJECTION = r"proj(?:ect(?:ion|or)?)?|linear|dense|fc|head|to|patch|un|output"
_NORM = r"(?:[a-z]*norm|grn)(?: \d+)*$"
_MATRIX = r"weights?$|^w [a-z]+"
_RECURRENT = r"^weight (?:ih|hh|hr)|^w[xh]$|^recurrent kernel$"
# Flax's dense layers, and projections that are applied as `x @ weight`, as CLIP's are.
_INPUTS_FIRST = r"kernel$|projection(?: weight)?$"
_CONV1D = r"^(?:c attn|q attn|c fc|c proj)$"
_CONV = r"[a-z]*conv(?:olution)?s?"
_TRANSPOSED = r"de ?conv[a-z]*|conv ?(?:t|tr|trans[a-z]*)|(?:t|trans(?:posed?)?) ?conv"
_UPSAMPLES = r"ups?|up(?:conv|sampl|scal)[a-z]*"
_DOWNSAMPLES = r"patch(?:ify)?|stem|embeddings?|down(?:sampl[a-z]*)?"
_EXPERTS = r"experts?|moe|switch mlp|(?:in|out)put linear"
_EXPERT_INPUT = r"gate|up|w [13]|v 1|fc 1|c fc|input|wi"
_EXPERT_OUTPUT = r"down|w 2|fc 2|c proj|output|wo"
_ROUTER = r"^(?:gate|router)$"
_HEAD_MODULE = (
    r"lm head|^(?:embed out|proj out|output(?: projection| layer| embeddings?)?|vocab projector"
    r"|head|decoder|ff out|unembed(?:ding)?)$"
)
_MASKED_HEAD = r"lm|^head|(?<!discriminator )predictions|vocab|pred layer"
_OTHER_TABLE = r"per layer|pos(?:itions?|itional)?|wpe"
_NOT_PER_TOKEN = r"experts?|vision|visual|audio|mtp"

# A longer last dimension is that of a stack of matrices, unless the name says "conv".
_LONGEST_KERNEL = 128
# A lane of fewer weights than this takes under 512 KiB, which is far from the notch.
_SMALL_LANE = 1 << 18
_UNKNOWN_USE = "its name does not say how it is used"
_AS_DENSE = "Assumed to be dense layers, stored as [outputs, inputs]"
_AS_RECURRENT = "Recurrent weights, each assumed to become one dense layer"


class Weight(NamedTuple):
    """A tensor that is the weight of one layer, or of `number` stacked experts."""

    name: str
    shape: Layer
    number: int = 1
    assumption: str | None = None


class Unsized(NamedTuple):
    """A tensor that cannot be sized, and why. `is_layer` is false if it may be no weight."""

    name: str
    reason: str
    is_layer: bool = True


def module_of(name: str) -> str:
    """Return the path of the module that a tensor belongs to."""
    return _WEIGHT.sub("", name) or name


def leaf_of(name: str) -> str:
    """Return the last part of a module's path that is not a number."""
    parts = [part for part in module_of(name).split(".") if not part.isdecimal()]
    return parts[-1] if parts else ""


def _says(name: str, pattern: str) -> bool:
    """Say whether a pattern matches whole words of a name: `W_query2` is "w query 2"."""
    return bool(re.search(rf"\b(?:{pattern})\b", " ".join(_WORD.findall(name)).lower()))


def _is_small(shape: Sequence[int]) -> bool:
    """Say whether a tensor's lanes are far below the notch, whichever axis has the outputs."""
    lanes = (-(-size // notch.CORES) * prod(shape) // size for size in shape if size > 1)
    return max(lanes, default=0) < _SMALL_LANE


class Classifier:
    """The tensors of one checkpoint, with what they show about each other.

    `described` has the layers that the config implies, if its family is known.
    """

    def __init__(self, tensors: Tensors, config: Config, described: Sequence[NamedLayer]) -> None:
        self._tensors, self._config, self._described = tensors, config, described
        self._bits = quantised_bits(config)
        matrices = {n: t for n, t in tensors.items() if len(t.shape) > 1 and all(t.shape)}
        unpacked = {n: self._unpacked(n, t) for n, t in matrices.items() if self._is_packed(n)}
        self.packed = {name for name, shape in unpacked.items() if not shape}
        self._matrices = {
            n: t._replace(shape=unpacked.get(n) or t.shape) for n, t in matrices.items()
        }
        self.tables = {n: t for n, t in self._matrices.items() if self._is_table(n, t)}
        # c_attn and c_fc widen their input, which shows whether they are stored as GPT-2's are.
        self._has_conv1d = any(
            leaf_of(name) in ("c_attn", "c_fc") and tensor.shape[0] < tensor.shape[1]
            for name, tensor in self._matrices.items()
            if _WEIGHT.search(name) and len(tensor.shape) == 2 and name not in self.packed
        )
        self._widths = widths(config) or {table.shape[1] for table in self.tables.values()}

    def weights(self) -> Iterator[Weight | Unsized]:
        """Yield every tensor that is, or may be, the weight of a layer."""
        for name, tensor in self._matrices.items():
            if name not in self.tables and (found := self._classify(name, tensor)):
                yield found

    def _is_packed(self, name: str) -> bool:
        """Say whether one of a tensor's elements may hold several weights."""
        dtype = self._tensors[name].dtype
        if f"{name}.absmax" in self._tensors:  # bitsandbytes may keep its packed bytes as floats
            return True
        return not (dtype.startswith(("F", "BF")) or (dtype == "I8" and self._bits == 8))

    def _unpacked(self, name: str, tensor: TensorInfo) -> tuple[int, ...] | None:
        """Return the shape that the config gives a packed weight, if the tensor bears it out."""
        *rows, columns = tensor.shape
        scales, bits = self._beside(name, "scales"), self._bits
        if tensor.dtype == "U32" and scales:  # MLX
            bits, group = mlx_packing(self._config, module_of(name))
            inputs = scales[-1] * group
            return (*rows, inputs) if inputs * bits == columns * 32 else None
        if not (bits and tensor.element_bits and _WEIGHT.search(name)):
            return None
        count = prod(tensor.shape) * tensor.element_bits // bits
        # GPTQ packs the inputs and AWQ the outputs. Both have scales of [groups, outputs].
        if name.endswith("qweight") and scales and scales[-1] in (columns, count // rows[0]):
            return scales[-1], count // scales[-1]
        named = (each.shape for each in self._described if each.name == leaf_of(name))
        shapes = ((each.out_channels, each.in_channels) for each in named)
        return next((shape for shape in shapes if prod(shape) == count), None)

    def _beside(self, name: str, other: str) -> tuple[int, ...]:
        """Return the shape of another tensor of the same module, which is empty if it has none."""
        tensor = self._tensors.get(f"{module_of(name)}.{other}")
        return tensor.shape if tensor and all(tensor.shape) else ()

    def _is_table(self, name: str, tensor: TensorInfo) -> bool:
        leaf = leaf_of(name)
        if len(tensor.shape) != 2 or not _WEIGHT.search(name) or self._beside(name, "bias"):
            return False
        return not _says(leaf, _PROJECTION) and (
            _says(leaf, _TABLE)
            or (_says(leaf, _SMALL_TABLE) and _is_small(tensor.shape))
            or (_says(leaf, _TOP_TABLE) and not _says(name, _BLOCK))
        )

    def _classify(self, name: str, tensor: TensorInfo) -> Weight | Unsized | None:
        leaf, shape = leaf_of(name), tensor.shape
        is_weight = bool(_WEIGHT.search(name))
        if tensor.dtype in ("BOOL", "I64") and not is_weight:
            return None
        if not is_weight and _says(leaf, _NOT_A_WEIGHT) and not _says(leaf, "^w"):
            return None
        if name in self.packed:
            reason = f"it is quantised, and each {tensor.dtype} in it may hold several weights"
            return Unsized(name, reason)
        if _says(leaf, _NORM) and (_is_small(shape) or self._beside(name, "bias") == shape):
            return None
        if len(shape) == 3 and _says(name, _EXPERTS) and not _says(leaf, _CONV):
            return self._experts(name, *shape)
        if is_weight:
            return self._dense(name, *shape) if len(shape) == 2 else self._convolution(name, tensor)
        if prod(shape) == max(shape):
            return None
        assumption = _AS_RECURRENT if _says(leaf, _RECURRENT) else None
        if len(shape) == 2 and _says(leaf, _INPUTS_FIRST):
            return Weight(name, Layer(shape[0], shape[1]), assumption=assumption)
        if len(shape) == 2 and (assumption or _says(leaf, _MATRIX)):
            return Weight(name, Layer(shape[1], shape[0]), assumption=assumption or _AS_DENSE)
        return Unsized(name, _UNKNOWN_USE, is_layer=False)

    def _dense(self, name: str, rows: int, columns: int) -> Weight:
        bias = self._beside(name, "bias")
        if bias in ((rows,), (columns,)):
            is_transposed = bias != (rows,)
        else:
            is_transposed = self._has_conv1d and _says(leaf_of(name), _CONV1D)
        return Weight(name, Layer(rows, columns) if is_transposed else Layer(columns, rows))

    def _convolution(self, name: str, tensor: TensorInfo) -> Weight | Unsized:
        """Return a convolution. A transposed one has its inputs first, which only a bias proves."""
        if tensor.framework == "mlx":
            outputs, *kernel, inputs = tensor.shape
        else:
            outputs, inputs, *kernel = tensor.shape
        if max(kernel) > _LONGEST_KERNEL and not _says(name, _CONV):
            return Unsized(name, _UNKNOWN_USE, is_layer=False)
        layer, bias = Layer(inputs, outputs, kernel_area=prod(kernel)), self._beside(name, "bias")
        if bias == (outputs,) or (not bias and (inputs == outputs or tensor.framework == "mlx")):
            return Weight(name, layer)
        swapped = layer._replace(in_channels=outputs, out_channels=inputs)
        if bias == (inputs,):
            return Weight(name, swapped)
        # Upsampling takes an even kernel as a rule, and so does cutting an image into patches.
        is_plain = all(size % 2 for size in kernel) or _says(name, _DOWNSAMPLES)
        may_upsample = prod(kernel) > 1 and (not is_plain or _says(name, _UPSAMPLES))
        is_large = max(layer.lane_bytes, swapped.lane_bytes) >= 2 * _SMALL_LANE
        if bias or _says(name, _TRANSPOSED) or (may_upsample and is_large):
            reason = "it may be a transposed convolution, so either side may be its input"
            return Unsized(name, reason, is_layer=is_large)
        return Weight(name, layer)

    def _experts(self, name: str, number: int, rows: int, columns: int) -> Weight | Unsized:
        """Return stacked experts, whose input side is told by the model's width and their name."""
        if rows == columns:
            return Weight(name, Layer(rows, columns), number)
        if (rows in self._widths) != (columns in self._widths):
            width, inner = (rows, columns) if rows in self._widths else (columns, rows)
            if _says(leaf_of(name), _EXPERT_OUTPUT):
                return Weight(name, Layer(inner, width), number)
            if _says(leaf_of(name), _EXPERT_INPUT):
                return Weight(name, Layer(width, inner), number)
        return Unsized(name, "it stacks experts, and nothing shows which side is their input")


def model_of(tensors: Tensors, config: Config) -> Model:
    """Return the model that some tensors make up. `config` is empty if there is none."""
    try:
        described = derive(config).layers
    except FormatError:  # the config is of a family that only its tensors show
        return _stored_model(tensors, config, [])
    return _named(_stored_model(tensors, config, described), described)


def _stored_model(tensors: Tensors, config: Config, described: Sequence[NamedLayer]) -> Model:
    classifier = Classifier(tensors, config, described)
    found = sorted(classifier.weights(), key=lambda weight: in_natural_order(weight.name))
    weights = [weight for weight in found if isinstance(weight, Weight)]
    unsized = [weight for weight in found if isinstance(weight, Unsized)]
    notes = quantisation_notes(config)

    if experts := {weight.number for weight in weights if weight.number > 1}:
        weights = [weight for weight in weights if not _is_router(weight, experts)]
        notes.append("Each stacked expert counts as a layer. Their routers were left out.")
    for assumption in (_AS_DENSE, _AS_RECURRENT):
        if assumed := _group(weight for weight in weights if weight.assumption == assumption):
            notes.append(f"{assumption}: {first_few([layer.name for layer in assumed])}.")
    if small := {e for e in unsized if not e.is_layer and _is_small(tensors[e.name].shape)}:
        names = first_few([name for name, _ in _group_unsized(sorted(small))])
        notes.append(f"Left out, being of unknown use and too small for the notch: {names}.")
        unsized = [each for each in unsized if each not in small]

    table = _token_table(classifier.tables, config)
    vocabulary = tensors[table].shape[0] if table else _decoder(config).get("vocab_size")
    layers = [each._replace(is_head=_is_head(each, vocabulary)) for each in _group(weights)]
    stores_head = any(each.is_head for each in layers) or any(HEAD in each.name for each in unsized)
    if table and not stores_head:
        is_tied = _has_tied_head(config, tensors, any(each.is_head for each in described))
        if is_tied and table in classifier.packed:
            unsized.append(Unsized(table, "the output head shares it, and it is quantised"))
        elif is_tied:
            rows, columns = classifier.tables[table].shape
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
    is_named_so = _says(leaf_of(weight.name), _ROUTER)
    return is_named_so and weight.shape.out_channels in experts and _is_small(weight.shape[:2])


def _decoder(config: Config) -> Config:
    nested = config.get("decoder")
    return nested if isinstance(nested, dict) else language_model(config)


def _token_table(tables: Tensors, config: Config) -> str | None:
    """Return the name of the embedding table that an output head would share."""
    size = _decoder(config).get("vocab_size")

    def likelihood(name: str) -> tuple[int, ...]:
        rows = tables[name].shape[0]
        return rows == size, not _says(leaf_of(name), _OTHER_TABLE), rows, "decoder" in name

    return max(tables, key=likelihood, default=None)


def _is_head(layer: NamedLayer, vocabulary: object) -> bool:
    leaf = leaf_of(layer.weight or "")
    fits = layer.shape.out_channels == vocabulary and _says(leaf, _HEAD_MODULE)
    return layer.number == 1 and (leaf == HEAD or fits)


def _has_tied_head(config: Config, tensors: Tensors, is_described: bool) -> bool:
    name = architecture(config)
    if name.endswith(("ForMaskedLM", "ForPreTraining")):
        # Many a bare encoder keeps the config of the model that it was taken from.
        predicts = any(_says(each, _MASKED_HEAD) for each in tensors)
    else:
        predicts = is_described or bool(_PREDICTS_TOKENS.search(name))
    key = "tie_word_embeddings"
    said = [part[key] for part in (config, _decoder(config)) if key in part]
    # Before version 5, transformers left the key out when it was true.
    is_tied_by_default = not re.match(r"[5-9]\.|\d\d", str(config.get("transformers_version")))
    return predicts and (any(said) if said else is_tied_by_default or is_described)


def _reads_every_weight(layers: Sequence[NamedLayer], config: Config) -> bool:
    """Say whether the layers are those of a decoder alone, which uses them all for each token."""
    return (
        is_causal(config)
        and any(layer.is_head for layer in layers)
        and not has_experts(config)
        and not any(_says(layer.name, _NOT_PER_TOKEN) for layer in layers)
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


def _named(stored: Model, described: Sequence[NamedLayer]) -> Model:
    """Give a checkpoint's layers the config's names if the two agree. Extra layers come last."""
    layers, others = [], list(stored.layers)
    for layer in described:
        twin = next((other for other in others if _is_same(layer, other)), None)
        if twin is None:
            note = f"The tensors differ from what {CONFIG} describes, and were planned as they are."
            return stored._replace(notes=[note, *stored.notes])
        layers.append(twin._replace(name=layer.name, shards=layer.shards))
        others.remove(twin)
    has_token_rate = layers[-1].is_head and not stored.unsized
    notes = list(stored.notes)
    if others and has_token_rate:
        notes.append(f"Tokens per second leave out the layers after {HEAD}.")
    layers += (other._replace(is_extra=True) for other in others)
    return Model(layers, notes, stored.unsized, has_token_rate)


def _is_same(derived: NamedLayer, stored: NamedLayer) -> bool:
    is_named_so = (
        stored.is_head if derived.is_head else leaf_of(stored.weight or "") == derived.name
    )
    return is_named_so and (derived.shape, derived.number) == (stored.shape, stored.number)
