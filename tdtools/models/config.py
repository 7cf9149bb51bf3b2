"""Derives a language model's layers from a Hugging Face config.json."""

import json
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from tdtools import filetypes, wording
from tdtools.documents import parse_json
from tdtools.errors import FormatError
from tdtools.files import reading
from tdtools.models.layers import Model, NamedLayer
from tdtools.notch.splits import MAX_CHANNELS, Layer

Config = dict[str, Any]

CONFIG = "config.json"
HEAD = "lm_head"
# The index of a checkpoint with 200,000 tensors takes about 20 MiB.
MAX_JSON_BYTES = 64 << 20


class _Family(NamedTuple):
    """A `model_type`.

    transformers takes `defaults` for the keys that any config leaves out, and `sizes` for the
    _REQUIRED keys that a text_config leaves out. A `fused` family has one layer for q, k and v, and
    one for gate and up. ANEMLL cuts the output head of a family that it converts into `shards`.
    """

    sizes: tuple[int, int, int, int, int]
    defaults: Mapping[str, int] = {}
    fused: bool = False
    shards: int | None = None


_FAMILIES = {
    "gemma": _Family((3072, 24576, 28, 16, 256000), {"head_dim": 256, "num_key_value_heads": 16}),
    "gemma2": _Family((2304, 9216, 26, 8, 256000), {"head_dim": 256, "num_key_value_heads": 4}),
    "gemma3_text": _Family(
        (2304, 9216, 26, 8, 262208),
        {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208},
        shards=16,
    ),
    "granite": _Family((4096, 11008, 32, 32, 32000)),
    "llama": _Family((4096, 11008, 32, 32, 32000), shards=8),
    "mistral": _Family((4096, 14336, 32, 32, 32000), {"num_key_value_heads": 8}),
    "olmo": _Family((4096, 11008, 32, 32, 50304)),
    "olmo2": _Family((4096, 11008, 32, 32, 50304)),
    "phi3": _Family((3072, 8192, 32, 32, 32064), fused=True),
    "qwen2": _Family((4096, 22016, 32, 32, 151936), {"num_key_value_heads": 32}, shards=16),
    "qwen3": _Family(
        (4096, 22016, 32, 32, 151936), {"head_dim": 128, "num_key_value_heads": 32}, shards=16
    ),
    "smollm3": _Family((2048, 11008, 36, 16, 128256), {"num_key_value_heads": 4}),
}
_REQUIRED = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)
_DIMENSIONS = (*_REQUIRED, "num_key_value_heads", "head_dim")
# The family of a text_config that names none, by the model_type around it.
_TEXT_FAMILIES = {
    "gemma3": "gemma3_text",
    "idefics2": "mistral",
    "idefics3": "llama",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "paligemma": "gemma",
    "smolvlm": "llama",
    "video_llava": "llama",
    "vipllava": "llama",
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_WITHOUT_HEAD = ("Model", "Classification", "ForQuestionAnswering", "ForRetrieval", "Detection")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
_INSTEAD = "pass the model's .safetensors checkpoint, which may be in another repository"


def read(path: Path) -> Model:
    """Return the layers of the model that a config.json describes."""
    return derive(read_object(path))


def widths(config: Config) -> set[int]:
    """Return the width of the model that a config of any family describes, if it names one."""
    decoder = language_model(config)
    return {decoder[key] for key in _WIDTHS if type(decoder.get(key)) is int}


def dimensions(config: Config) -> set[int]:
    """Return the numbers in a config that may be dimensions. A stub, such as ANEMLL's, has none."""

    def numbers(value: Any) -> set[int]:
        if isinstance(value, dict):
            value = [each for key, each in value.items() if "token" not in key]
        if isinstance(value, list):
            return {number for each in value for number in numbers(each)}
        return {value} if type(value) is int else set()

    # Other families call their dimensions by other names, so any number may be one.
    is_known = str(config.get("model_type")) in _FAMILIES
    return numbers([config.get(key) for key in _DIMENSIONS] if is_known else config)


def read_object(path: Path, what: str = f"a {CONFIG}") -> Config:
    """Return the JSON object in a file, which should be `what`."""
    with reading(str(path)) as file:  # as text, "-" is standard input
        if mistake := filetypes.not_a_model_by_content(file):
            raise FormatError(mistake)
        content = parse_json(file.whole(MAX_JSON_BYTES))
        if not isinstance(content, dict):
            raise FormatError(f"not {what}: it holds no JSON object")
    return content


def derive(config: Config) -> Model:
    """Return the layers that a config implies, or raise FormatError if its family is unknown."""
    notes = []
    decoder = language_model(config)
    family = _family(decoder)
    defaults = dict(_FAMILIES[family].defaults)
    if decoder is not config:
        notes.append("Only the language model, under text_config, was checked.")
        # transformers saves only what differs from the defaults in a text_config, so there any key
        # may be missing. At the top of a config a missing key is more likely a mistake.
        defaults |= zip(_REQUIRED, _FAMILIES[family].sizes, strict=True)
    sizes = _sizes(decoder)
    assumed = {key: size for key, size in defaults.items() if key not in sizes}
    if "num_key_value_heads" in decoder:  # to transformers, null is not the default but "ungrouped"
        assumed.pop("num_key_value_heads", None)
    sizes |= assumed
    if missing := [key for key in _REQUIRED if key not in sizes]:
        raise FormatError(
            f"it gives no {wording.listing(missing)}; add what is missing, or {_INSTEAD}"
        )
    if sizes["num_attention_heads"] % assumed.get("num_key_value_heads", 1):
        raise FormatError(
            f"it gives no num_key_value_heads, and {family}'s default does not divide"
            f" num_attention_heads; add it, or {_INSTEAD}"
        )
    if assumed:
        values = wording.listing([f"{key} {size}" for key, size in assumed.items()])
        notes.append(f"Not in the config, so taken from {family}'s defaults: {values}.")
    layers = _blocks(_FAMILIES[family], sizes, decoder.get("per_layer_config"))
    has_head = not is_headless(config)
    if has_head:
        head = Layer(sizes["hidden_size"], sizes["vocab_size"])
        layers.append(NamedLayer(HEAD, head, is_head=True, shards=_FAMILIES[family].shards))
    else:
        notes.append(f"{architecture(config)} has no {HEAD}.")
    parameters = sum(each.number * prod(each.shape[:2]) for each in layers)
    notes += quantisation_notes(config)
    is_whole = decoder is config
    return Model(layers, notes, has_token_rate=has_head, parameters=parameters if is_whole else 0)


def language_model(config: Config) -> Config:
    """Return the part of a config that describes the language model."""
    nested = config.get("text_config")
    if not isinstance(nested, dict) or not nested:
        return config
    outer = config.get("model_type")
    return nested | {
        "model_type": nested.get("model_type") or _TEXT_FAMILIES.get(str(outer), outer)
    }


def architecture(config: Config) -> str:
    """Return the name of the class that the model was saved from, or "" if it is not given."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def is_causal(config: Config) -> bool:
    """Say whether a config names a class that is a decoder with an output head."""
    return architecture(config).endswith(_CAUSAL)


def is_headless(config: Config) -> bool:
    """Say whether a config names a class that predicts no tokens, such as a classifier."""
    return architecture(config).endswith(_WITHOUT_HEAD) and not is_causal(config)


def has_experts(config: Config) -> bool:
    """Say whether a config describes a mixture of experts."""
    return any(config.get(key) not in (None, 0, 1) for key in _EXPERT_COUNTS)


def quantised_bits(config: Config) -> int | None:
    """Return the bits per weight of a quantised model, if its config gives just one width."""
    block = _quantisation_block(config)
    widths = [block.get("bits"), block.get("load_in_4bit") and 4, block.get("load_in_8bit") and 8]
    if isinstance(groups := block.get("config_groups"), dict):
        weights = (group.get("weights") for group in groups.values() if isinstance(group, dict))
        widths += [each.get("num_bits") for each in weights if isinstance(each, dict)]
    stated = {width for width in widths if type(width) is int and width > 0}
    return stated.pop() if len(stated) == 1 else None


def mlx_packing(config: Config, module: str) -> tuple[int, int]:
    """Return the bits and the group size of a module that MLX packed, or else zeros."""
    block = _quantisation_block(config)
    if isinstance(own := block.get(module), dict):
        block = block | own
    bits, group = block.get("bits", 0), block.get("group_size", 0)
    return (bits, group) if type(bits) is type(group) is int and group > 0 else (0, 0)


def _quantisation_block(config: Config) -> Config:
    keys = "quantization", "quantization_config", "compression_config"
    blocks = (part.get(key) for part in (config, language_model(config)) for key in keys)
    return next((block for block in blocks if isinstance(block, dict) and block), {})


def quantisation_notes(config: Config) -> list[str]:
    """Return a note for a config that has a quantisation block."""
    if not (block := _quantisation_block(config)):
        return []
    method, bits = block.get("quant_method"), quantised_bits(config)
    how = f" to {bits} bits" if bits else ""
    if method and isinstance(method, str):
        how += f" with {method}"
    return [
        f"The config says that the weights are quantised{how}. That was not applied: what counts"
        " is the width that they have in Core ML."
    ]


def _family(config: Config) -> str:
    name = config.get("model_type")
    if has_experts(config):
        what = f"{name or 'this'} is a mixture of experts, whose layers a config does not show"
        raise FormatError(f"{what}; {_INSTEAD}")
    if not dimensions(config) and config.get("hidden_size") is None:
        named = f"this {name} config" if name else "this config"
        raise FormatError(
            f"{named} holds no dimensions; pass the Core ML model that it came with, or the"
            " checkpoint that the model was converted from"
        )
    if not name:
        raise FormatError(f"it has no model_type, so its layers are unknown; add it, or {_INSTEAD}")
    if str(name) not in _FAMILIES:
        raise FormatError(f"cannot derive the layers of {name} from a config; {_INSTEAD}")
    return str(name)


def _sizes(config: Config) -> dict[str, int]:
    return {key: _size(key, config[key]) for key in _DIMENSIONS if config.get(key) is not None}


def _size(key: str, value: Any) -> int:
    if type(value) not in (int, float) or not 1 <= value <= MAX_CHANNELS or value % 1:
        given = json.dumps(value)[:40]
        raise FormatError(f"{key} must be a whole number from 1 to {MAX_CHANNELS}, not {given}")
    return int(value)


def _blocks(family: _Family, sizes: dict[str, int], per_layer: Any) -> list[NamedLayer]:
    """Return the layers of all blocks, with those of one name and shape counted together."""
    overrides = _overrides(per_layer, sizes["num_hidden_layers"])
    usual = _projections(family, sizes)
    counts = Counter(dict.fromkeys(usual.items(), sizes["num_hidden_layers"] - len(overrides)))
    for override in overrides:
        counts.update(_projections(family, sizes | _sizes(override)).items())
    layers = [NamedLayer(name, shape, number) for (name, shape), number in counts.items() if number]
    return sorted(layers, key=lambda layer: list(usual).index(layer.name))


def _overrides(per_layer: Any, blocks: int) -> list[Config]:
    if not per_layer:
        return []
    if not isinstance(per_layer, dict) or not all(isinstance(v, dict) for v in per_layer.values()):
        raise FormatError("per_layer_config must map the numbers of layers to objects")
    for key, override in per_layer.items():
        if not (key.isdecimal() and len(key) <= 10 and int(key) < blocks):
            raise FormatError(f"per_layer_config names layer {key[:40]}, of 0 to {blocks - 1}")
        if override.get("skip") or has_experts(override):
            raise FormatError(f"per_layer_config changes the parts of layer {key}; {_INSTEAD}")
    return list({int(key): override for key, override in per_layer.items()}.values())


def _projections(family: _Family, sizes: dict[str, int]) -> dict[str, Layer]:
    """Return the layers of one block."""
    width, inner = sizes["hidden_size"], sizes["intermediate_size"]
    heads = sizes["num_attention_heads"]
    groups = sizes.get("num_key_value_heads", heads)
    if "head_dim" not in sizes and width % heads:
        raise FormatError(
            f"it gives no head_dim, and {heads} heads do not divide a width of {width}"
        )
    if heads % groups:
        raise FormatError(
            f"num_key_value_heads, {groups}, must divide num_attention_heads, {heads}"
        )
    head_dim = sizes.get("head_dim", width // heads)
    queries, keys = heads * head_dim, groups * head_dim
    if family.fused:
        attention, gates = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}
    else:
        attention = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        gates = {"gate_proj": inner, "up_proj": inner}
    return {
        **{name: Layer(width, size) for name, size in attention.items()},
        "o_proj": Layer(queries, width),
        **{name: Layer(width, size) for name, size in gates.items()},
        "down_proj": Layer(inner, width),
    }
