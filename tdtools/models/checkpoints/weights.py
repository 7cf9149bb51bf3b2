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
        self._is_int8 = (huggingface.quantisation(config) or (None, None))[1] == 8
        # c_attn and c_fc widen their input, which shows whether they are stored as GPT-2's are.
        self._has_conv1d = any(
            leaf_of(name) in ("c_attn", "c_fc") and tensor.shape[0] < tensor.shape[1]
            for name, tensor in self._matrices.items()
            if _WEIGHT.search(name) and len(tensor.shape) == 2
        )
        decoder = huggingface.language_model(config)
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

    def _convolution(self, name: str, tensor: Tensor) -> Weight | Unsized:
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
