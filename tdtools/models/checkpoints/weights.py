"""Tells from a tensor's name and shape which layer it is the weight of, if any.

A checkpoint does not say how a tensor is used. The rules here follow the conventions of PyTorch
and transformers, and a tensor that fits none of them is reported as unsized.
"""

import re
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tdtools.models import huggingface
from tdtools.models.checkpoints.safetensors import Tensor, Tensors
from tdtools.models.huggingface import Config
from tdtools.notch.splits import Layer

# A module's weight, also under weight normalisation, or the q, k and v of nn.MultiheadAttention.
_WEIGHT = re.compile(
    r"(?:^|\.)(?:weight|weight_v|weight_orig|parametrizations\.weight\.original1?)$"
    r"|(?<=_proj)_weight$"
)
_PACKED = re.compile(r"(?:qweight|weight_packed|W_q|_blocks|\.blocks|weight\._data)$")
_TABLE = re.compile(r"emb|^(?:wte|wpe|shared|w)$|bias$|codebook|token|quer(?:ies|y_feat)|table")
_PROJECTION = re.compile(r"proj|linear|dense|fc|mapping|_out$|head|^to_|_to_|patch")
_NOT_A_WEIGHT = re.compile(
    r"bias|scale|zero|mask|norm|emb|token|pos|freq|table|quer|latent|absmax|quant_|codebook"
    r"|weight_g$|original0$|^a_log$|_ids?$|idx|index|indices"
)
_RECURRENT = re.compile(r"weight_(?:ih|hh|hr)")
_EXPERTS = re.compile(r"expert|moe|switch_mlp")
_EXPERT_INPUT = re.compile(r"gate|up|w1|w3|v1|fc1|c_fc|input|wi")
_EXPERT_OUTPUT = re.compile(r"down|w2|fc2|c_proj|output|wo")
_TRANSPOSED_CONVOLUTION = re.compile(r"deconv|conv_?tr|trans(?:posed?)?_?conv|upscale|^ups$")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_fc", "c_proj")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")


class Weight(NamedTuple):
    """A tensor that is the weight of one layer, or of `number` stacked experts."""

    name: str
    shape: Layer
    number: int = 1


class Unsized(NamedTuple):
    """A tensor that may be a layer's weight, and the reason why it gives no size."""

    name: str
    reason: str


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
        self._is_int8 = (huggingface.quantisation(config) or (None, None))[1] == 8
        # c_attn and c_fc widen their input, which shows whether they are stored as GPT-2's are.
        self._has_conv1d = any(
            leaf_of(name) in ("c_attn", "c_fc") and shape[0] < shape[1]
            for name, (_, shape) in self._matrices.items()
            if _WEIGHT.search(name) and len(shape) == 2
        )
        decoder = huggingface.language_model(config)
        widths = [decoder[key] for key in _WIDTHS if type(decoder.get(key)) is int]
        self._widths = set(widths) or {table.shape[1] for table in self.tables.values()}

    def weights(self) -> Iterator[Weight | Unsized]:
        """Yield every tensor that is, or may be, the weight of a layer."""
        for name, tensor in self._matrices.items():
            if name not in self.tables and (found := self._classify(name, tensor)):
                yield found

    def is_packed(self, tensor: Tensor) -> bool:
        """Say whether one of a tensor's elements may hold several weights."""
        is_float = tensor.dtype.startswith(("F", "BF"))
        return not (is_float or (tensor.dtype == "I8" and self._is_int8))

    def _is_table(self, name: str, tensor: Tensor) -> bool:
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

    def _classify(self, name: str, tensor: Tensor) -> Weight | Unsized | None:
        last = name.rpartition(".")[2].lower()
        is_weight = bool(_WEIGHT.search(name))
        if _PACKED.search(name) or (is_weight and self.is_packed(tensor)):
            return Unsized(name, f"it is quantised to {tensor.dtype}, which may pack its weights")
        if _RECURRENT.match(last):
            return Unsized(name, "it belongs to a recurrent layer")
        if not is_weight and (self.is_packed(tensor) or _NOT_A_WEIGHT.search(last)):
            return None
        if len(tensor.shape) == 3 and _EXPERTS.search(name.lower()) and "conv" not in leaf_of(name):
            return self._experts(name, *tensor.shape)
        if not is_weight:
            is_vector = prod(tensor.shape) == max(tensor.shape)
            return None if is_vector else Unsized(name, "its name does not say how it is used")
        if "norm" in leaf_of(name):
            return None
        if len(tensor.shape) == 2:
            return self._dense(name, *tensor.shape)
        return self._convolution(name, *tensor.shape)

    def _dense(self, name: str, rows: int, columns: int) -> Weight:
        bias = self._bias_length(name)
        if bias in (rows, columns):
            is_transposed = bias != rows
        else:
            is_transposed = self._has_conv1d and leaf_of(name) in _CONV1D_MODULES
        return Weight(name, Layer(rows, columns) if is_transposed else Layer(columns, rows))

    def _convolution(self, name: str, outputs: int, inputs: int, *kernel: int) -> Weight | Unsized:
        is_named_so = _TRANSPOSED_CONVOLUTION.search(leaf_of(name))
        if is_named_so or self._bias_length(name) not in (None, outputs):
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
