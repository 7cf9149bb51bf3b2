"""Finds the layers of a PyTorch module, and makes a module in which they are cut."""

import copy
import dis
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from inspect import getattr_static
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from tdtools import notch
from tdtools.errors import UsageError
from tdtools.models.layers import Model, NamedLayer
from tdtools.notch.splits import Axis, Layer, may_reach_notch
from tdtools.wording import DIGITS, shared_pattern

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class TorchLayer(NamedTuple):
    """An nn.Linear or a convolution. It cannot be cut if it has an `obstacle`."""

    name: str
    module: nn.Module
    shape: Layer
    obstacle: str | None

    @property
    def groups(self) -> int:
        return int(getattr(self.module, "groups", 1))

    @property
    def is_convolution(self) -> bool:
        return not isinstance(self.module, nn.Linear)


class Layers:
    """The `layers` of a module, and the name and reason of each other part that is `unsized`."""

    def __init__(self, root: nn.Module, profile: notch.Profile) -> None:
        self.layers: list[TorchLayer] = []
        self.unsized: list[tuple[str, str]] = []
        self._holders = defaultdict[int, dict[nn.Module, str]](dict)
        bypassed = {
            child
            for parent in root.modules()
            for name, child in parent.named_children()
            if name in _read_but_never_called(parent.__class__)
        }
        for name, module in root.named_modules():
            own = dict(module.named_parameters(recurse=False))
            for parameter in own.values():
                self._holders[id(parameter)][module] = name
            if isinstance(module, _LAYERS) and not any(map(nn.parameter.is_lazy, own.values())):
                obstacle = _obstacle(module, module in bypassed)
                self.layers.append(TorchLayer(name or "layer", module, _shape(module), obstacle))
            elif _may_hide_a_layer(module, profile):
                kind = f"{type(module).__module__}.{type(module).__name__}"
                reason = f"it is a {kind}, and how that uses its weights is not known"
                self.unsized.append((name or "layer", reason))

    def sharers(self, layer: TorchLayer) -> dict[nn.Module, str]:
        """Return the other modules that hold one of a layer's parameters, with their names."""
        own = layer.module.parameters(recurse=False)
        holders = (pair for each in own for pair in self._holders[id(each)].items())
        return {module: name for module, name in holders if module is not layer.module}

    def as_model(self) -> Model:
        """Return the layers as `plan` takes them. Those of one role and shape count together."""
        groups = defaultdict(list)
        for name, _, shape, _ in self.layers:
            groups[DIGITS.sub("0", name), shape].append(name)
        layers = [
            NamedLayer(name, shape, len(names), f"{name}.weight", name.endswith("lm_head"))
            for (_, shape), names in groups.items()
            for name in [shared_pattern(names)]
        ]
        return Model(layers, unsized=self.unsized)


def _shape(module: nn.Module) -> Layer:
    if isinstance(module, nn.Linear):
        # A plain weight may have been replaced. A quantised one is packed, and has another shape.
        stated = module.out_features, module.in_features
        outputs, inputs = module.weight.shape if type(module.weight) is nn.Parameter else stated
        return Layer(inputs, outputs)
    inputs = module.in_channels // module.groups
    return Layer(inputs, module.out_channels, kernel_area=prod(module.kernel_size))


def _may_hide_a_layer(module: nn.Module, profile: notch.Profile) -> bool:
    """Say whether a module of another kind has weights that are large enough for the notch."""
    if isinstance(
        module, nn.Embedding | nn.EmbeddingBag | nn.utils.parametrize.ParametrizationList | Pieces
    ):
        return False
    own: list[Any] = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if any(map(nn.parameter.is_lazy, own)):
        return True
    sizes = [each.numel() for each in own if each.ndim > 1 and each.is_floating_point()]
    if not list(module.children()) or callable(getattr(module, "weight", None)):  # as if quantised
        sizes.append(getattr(module, "in_features", 0) * getattr(module, "out_features", 0))
    return may_reach_notch(max(sizes, default=0) * 2 // notch.CORES, profile)


def _obstacle(module: nn.Module, is_bypassed: bool) -> str | None:
    kind = next(each for each in _LAYERS if isinstance(module, each))
    methods = (name for name in ("forward", "_conv_forward") if hasattr(kind, name))
    if any(getattr_static(module, name) is not getattr_static(kind, name) for name in methods):
        return f"it is a {type(module).__name__} with a forward method of its own"
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or type(module.weight) is not nn.Parameter
    ):
        return "it has hooks, or its weight is computed or quantised"
    return "its parent computes with its weight, and never calls it" if is_bypassed else None


@cache
def _read_but_never_called(kind: type) -> set[str]:
    """Return the children whose weight a class's methods read, and that they never call."""
    weighed, used_whole = set(), set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        steps = dis.get_instructions(inspect.unwrap(method)) if name != "__init__" else ()
        for step, after in pairwise(steps):
            if step.opname == "LOAD_CONST":  # as in getattr(self, "fc")
                used_whole.add(str(step.argval))
            elif step.opname in _LOADS and (
                after.opname not in _LOADS or after.argval == "forward"
            ):
                used_whole.add(step.argval)
            elif step.opname in _LOADS and after.argval == "weight":
                weighed.add(step.argval)
    return weighed - used_whole


class Pieces(nn.Module):
    """A layer that is cut along its outputs or inputs. It has the layer's attributes too."""

    def __init__(self, layer: TorchLayer, pieces: Sequence[nn.Module], axis: Axis) -> None:
        super().__init__()
        whole = layer.module
        for name, value in vars(whole).items():
            if not name.startswith("_"):
                setattr(self, name, value)
        self.pieces = nn.ModuleList(pieces)
        self.pieces.training = whole.training
        self._dim = -1 - len(getattr(whole, "kernel_size", ()))
        self._is_summed, self._weight_dim = axis == "in", _weight_dim(layer, axis)
        is_input_cut = self._is_summed or layer.groups > 1
        self._inputs = [getattr(each, _size_names(each)[0]) for each in pieces if is_input_cut]

    def forward(self, input: torch.Tensor, *rest: Any, **named: Any) -> torch.Tensor:
        inputs = (
            input.split(self._inputs, self._dim) if self._inputs else [input] * len(self.pieces)
        )
        first, *others = (f(x, *rest, **named) for f, x in zip(self.pieces, inputs, strict=True))
        return sum(others, first) if self._is_summed else torch.cat([first, *others], self._dim)

    @property
    def weight(self) -> torch.Tensor:
        """The whole weight, for code that reads it."""
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            warnings.warn(
                "tdtools: the weight of a layer that was cut is read whole; if the model computes"
                " with it, the exported layer is whole again, so plan the converted model",
                stacklevel=2,
            )
        return torch.cat([each.weight for each in self.pieces], self._weight_dim)

    @property
    def bias(self) -> torch.Tensor | None:
        biases = [each.bias for each in self.pieces if each.bias is not None]
        return torch.cat(biases) if biases else None


def with_pieces(root: nn.Module, cuts: Mapping[TorchLayer, Sequence[int]], axis: Axis) -> nn.Module:
    """Return a module in which some layers are cut. Its tensors share `root`'s memory."""
    # A deep copy takes from here what it has copied before. Each parameter is a new object, since
    # `half()` and `to()` change parameters in place.
    memo: dict[int, Any] = {id(each): each for each in root.buffers()}
    views: dict[object, nn.Parameter] = {}
    with torch.inference_mode(any(each.is_inference() for each in _filled_parameters(root))):
        for each in _filled_parameters(root):
            if type(each) is nn.Parameter:
                memo[id(each)] = nn.Parameter(each.detach(), each.requires_grad)
        for layer, sizes in cuts.items():
            memo[id(layer.module)] = Pieces(layer, list(_pieces(layer, sizes, axis, views)), axis)
    for module in root.modules():
        for each in (*vars(module).values(), *module.parameters(recurse=False)):
            if isinstance(each, torch.Tensor):
                memo.setdefault(id(each), each)
    try:
        new = copy.deepcopy(root, memo)
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"the module cannot be copied: {error}") from None
    for module in new.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and Pieces in map(
            type, module.children()
        ):
            module.activation_relu_or_gelu = 0  # or its fused fast path would join the pieces
    return new


def _filled_parameters(root: nn.Module) -> Iterator[nn.Parameter]:
    return (each for each in root.parameters() if not nn.parameter.is_lazy(each))


def _pieces(
    layer: TorchLayer,
    sizes: Sequence[int],
    axis: Axis,
    views: dict[object, nn.Parameter],
) -> Iterator[nn.Module]:
    def view(whole: nn.Parameter, dim: int, start: int, size: int) -> nn.Parameter:
        """Return a share of a parameter. Layers whose weights are tied get the same one."""
        first, length = (whole.shape[dim] * each // sum(sizes) for each in (start, size))
        part = nn.Parameter(whole.detach().narrow(dim, first, length), whole.requires_grad)
        return views.setdefault((id(whole), dim, first, length), part)

    whole, (inputs, outputs) = layer.module, _size_names(layer.module)
    cut = (
        [inputs] if axis == "in" else [outputs, inputs, "groups"] if layer.groups > 1 else [outputs]
    )
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        piece = copy.deepcopy(whole, {id(each): each for each in whole.parameters()})
        for name in cut:
            setattr(
                piece, name, getattr(whole, name) * size // sum(sizes) if layer.groups > 1 else size
            )
        piece.weight = view(whole.weight, _weight_dim(layer, axis), start, size)
        if whole.bias is not None and axis == "out":
            piece.bias = view(whole.bias, 0, start, size)
        elif start:
            piece.bias = None
        yield piece


def _size_names(module: nn.Module) -> tuple[str, str]:
    unit = "features" if isinstance(module, nn.Linear) else "channels"
    return f"in_{unit}", f"out_{unit}"


def _weight_dim(layer: TorchLayer, axis: Axis) -> int:
    """Return the dimension of a weight that is cut. The first always goes by groups."""
    axes = ("in", "out") if isinstance(layer.module, _TRANSPOSED) else ("out", "in")
    return 0 if layer.groups > 1 else axes.index(axis)
