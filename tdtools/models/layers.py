"""What a reader finds in a config or a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple

from tdtools.errors import FormatError
from tdtools.notch.splits import Layer


class NamedLayer(NamedTuple):
    """A layer, or `number` alike. `weight` is its tensor's name, if the source has tensors.

    `is_extra` marks a checkpoint's layer that is outside the language model of its config.
    `shards` is the number of parts that ANEMLL makes of an output head, if it converts that family.
    """

    name: str
    shape: Layer
    number: int = 1
    weight: str | None = None
    is_head: bool = False
    is_extra: bool = False
    shards: int | None = None


class Model(NamedTuple):
    """The layers of a model that is not converted yet.

    `notes` say what was assumed, `unsized` gives the name of each weight that could not be sized,
    with the reason, and `unread` has an error for each of its files that could not be read.
    `has_token_rate` marks a decoder that reads every weight once per token. `parameters` counts all
    that it stores, and is 0 if that is not known. For a LoRA adapter, `adapts` has the inputs and
    outputs of the layers that it changes.
    """

    layers: Sequence[NamedLayer]
    notes: Sequence[str] = ()
    unsized: Sequence[tuple[str, str]] = ()
    has_token_rate: bool = False
    unread: Sequence[FormatError] = ()
    parameters: int = 0
    adapts: Sequence[tuple[int, int]] = ()
