"""Reads a language model's dimensions from a Hugging Face config.json."""

import json
from pathlib import Path
from typing import Any

from tdtools import filetypes, wording
from tdtools.errors import FormatError
from tdtools.files import Input, reading
from tdtools.notch.splits import MOST_CHANNELS, Axis
from tdtools.planning.families import FAMILIES, Decoder, plan_decoder
from tdtools.planning.plans import Plan

_LARGEST_CONFIG = 16 << 20
_DIMENSIONS = Decoder._fields[1:]
_DERIVED = ("num_key_value_heads", "head_dim")
_INHERITED = ("model_type", "vocab_size")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_INSTEAD = "pass the model's .mlpackage, or a layer's shape with --in and --out"
_ORIGINAL = "the config.json of the Hugging Face model that it was converted from"
_BY_SUFFIX = {
    ".mlmodelc": f"this is a compiled Core ML model; pass its .mlpackage, or {_ORIGINAL}",
    ".mlmodel": f"this is a bare Core ML model; pass an ML program's .mlpackage, or {_ORIGINAL}",
}


def plan_config(path: str, axis: Axis = "out", bits: int = 16, shards: int | None = None) -> Plan:
    """`path` is the file, or its folder."""
    with reading(_config_at(path)) as file:
        decoder, notes = read_decoder(_parse(file))
    if not shards:  # a head that is clear as a whole, as Gemma 3 4B's is, may not be in shards
        notes.append("lm_head was taken whole. If your converter cuts it, pass --lm-head-shards.")
    return plan_decoder(decoder, axis, bits, shards or 1)._replace(path=file.name, notes=notes)


def read_decoder(config: dict[str, Any]) -> tuple[Decoder, list[str]]:
    """And notes on what was assumed or left out."""
    notes = []
    if isinstance(nested := config.get("text_config"), dict) and nested:
        notes.append("Only the language model, under text_config, was checked.")
        inherited = {key: config.get(key) for key in _INHERITED if nested.get(key) is None}
        config = nested | inherited
    family = _family(config)
    sizes = {key: _size(key, config[key]) for key in _DIMENSIONS if config.get(key) is not None}
    assumed = {key: size for key, size in FAMILIES[family].defaults.items() if key not in sizes}
    if "num_key_value_heads" in config:  # to transformers, null is not the default but "ungrouped"
        assumed.pop("num_key_value_heads", None)
    sizes |= assumed
    if missing := [key for key in _DIMENSIONS if key not in sizes and key not in _DERIVED]:
        raise FormatError(
            f"it gives no {wording.listing(missing)}; add what is missing, or {_INSTEAD}"
        )
    if assumed:
        values = wording.listing([f"{key} {size}" for key, size in assumed.items()])
        notes.append(f"Not in the config, so taken from {family}'s defaults: {values}.")
    return Decoder(family, **_with_attention(sizes)), notes


def _config_at(path: str) -> str:
    place = Path(path)
    if mistake := _BY_SUFFIX.get(place.suffix.lower()):
        raise FormatError(mistake, path=path)
    if not place.is_dir():
        return path
    if not (place / "config.json").exists():
        raise FormatError(f"this folder has no config.json; {_INSTEAD}", path=path)
    return str(place / "config.json")


def _parse(file: Input) -> dict[str, Any]:
    data = file.read(0, _LARGEST_CONFIG)
    if data.startswith(filetypes.HWX_MAGIC):
        raise FormatError("this is a compiled program; run `tdtools lint` on it")
    try:
        # Only keys and numbers matter, so a stray byte in some description does not.
        config = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
    except (ValueError, RecursionError) as error:
        cause = f"not a config.json or an .mlpackage: as JSON, {error}"
        raise FormatError(filetypes.by_content(file) or cause) from error
    if not isinstance(config, dict):
        raise FormatError("not a config.json: it holds no JSON object")
    return config


def _family(config: dict[str, Any]) -> str:
    name = config.get("model_type")
    if any(config.get(key) not in (None, 0, 1) for key in _EXPERT_COUNTS):
        what = f"{name or 'this'} is a mixture of experts, whose layers tdtools cannot derive"
        raise FormatError(f"{what}; {_INSTEAD}")
    is_known = isinstance(name, str) and name in FAMILIES
    # Other families call their dimensions by other names, so any number may be one.
    keys = _DIMENSIONS if is_known else [key for key in config if type(config[key]) is int]
    if all(config.get(key) is None for key in keys):
        named = f"this {name} config" if name else "this config"
        raise FormatError(f"{named} holds no dimensions; pass {_ORIGINAL}, or the .mlpackage")
    if not name:
        raise FormatError(f"it has no model_type, so its layers are unknown; add it, or {_INSTEAD}")
    if not is_known:
        known = ", ".join(FAMILIES)
        raise FormatError(f"cannot derive the layers of {name}, only of {known}; {_INSTEAD}")
    return str(name)


def _size(key: str, value: Any) -> int:
    if type(value) not in (int, float) or not 1 <= value <= MOST_CHANNELS or value % 1:
        given = json.dumps(value)[:40]
        raise FormatError(f"{key} must be a whole number from 1 to {MOST_CHANNELS}, not {given}")
    return int(value)


def _with_attention(sizes: dict[str, int]) -> dict[str, int]:
    width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    if "head_dim" not in sizes and width % heads:
        raise FormatError(
            f"it gives no head_dim, and {heads} heads do not divide a width of {width}"
        )
    sizes = {"num_key_value_heads": heads, "head_dim": width // heads} | sizes
    if heads % (groups := sizes["num_key_value_heads"]):
        raise FormatError(
            f"num_key_value_heads, {groups}, must divide num_attention_heads, {heads}"
        )
    return sizes
