"""The layers of the families of language models that tdtools knows."""

from collections.abc import Mapping
from typing import NamedTuple

from tdtools.notch.splits import Axis, Layer
from tdtools.planning.plans import Kind, Plan, advise, sharded, tokens_per_second


class Family(NamedTuple):
    """`defaults` are what transformers takes for a key that a config leaves out. A `fused` family
    has one layer for q, k and v, and one for gate and up."""

    defaults: Mapping[str, int] = {}
    fused: bool = False


FAMILIES = {
    "gemma": Family({"head_dim": 256}),
    "gemma2": Family({"head_dim": 256, "num_key_value_heads": 4}),
    "gemma3_text": Family(
        {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
    ),
    "granite": Family(),
    "llama": Family(),
    "mistral": Family({"num_key_value_heads": 8}),
    "olmo": Family(),
    "olmo2": Family(),
    "phi3": Family(fused=True),
    "qwen2": Family(),
    "qwen3": Family({"head_dim": 128}),
    "smollm3": Family({"num_key_value_heads": 4}),
}


class Decoder(NamedTuple):
    """A language model's dimensions, under their names in config.json."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    num_key_value_heads: int
    head_dim: int

    def projections(self) -> dict[str, tuple[int, int]]:
        """The input and output channels of one block's layers."""
        width, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        if FAMILIES[self.model_type].fused:
            attention, gates = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}
        else:
            attention = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            gates = {"gate_proj": inner, "up_proj": inner}
        return {
            **{name: (width, size) for name, size in attention.items()},
            "o_proj": (queries, width),
            **{name: (width, size) for name, size in gates.items()},
            "down_proj": (inner, width),
        }


def plan_decoder(decoder: Decoder, axis: Axis = "out", bits: int = 16, shards: int = 1) -> Plan:
    """With a speed for fp16 only: no one has timed quantised weights."""
    kinds = [
        Kind(name, decoder.num_hidden_layers, advise(Layer(*channels, bits), axis))
        for name, channels in decoder.projections().items()
    ]
    kinds += sharded("lm_head", Layer(decoder.hidden_size, decoder.vocab_size, bits), axis, shards)
    return Plan(None, kinds, tokens_per_second(kinds) if bits == 16 else None)
