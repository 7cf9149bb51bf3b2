"""What a reader finds in a config or a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple

from tdtools.notch.splits import Layer


class NamedLayer(NamedTuple):
    """A layer, or `number` alike. `weight` is its tensor's name, if the source has tensors.

    It `is_extra` if it is in a checkpoint, but not in the language model that the config describes.
    """

    name: str
    shape: Layer
    number: int = 1
    weight: str | None = None
    is_head: bool = False
    is_extra: bool = False


class Model(NamedTuple):
    """A model's layers.

    `notes` say what was assumed, and `unsized` gives the name of each weight that could not be
    sized, with the reason. A decoder that reads every weight once per token `has_token_rate`.
    """

    path: str
    layers: Sequence[NamedLayer]
    notes: Sequence[str] = ()
    unsized: Sequence[tuple[str, str]] = ()
    has_token_rate: bool = False
