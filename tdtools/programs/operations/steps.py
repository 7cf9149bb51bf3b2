"""The steps of an operation. Each takes the result of the one before, or else the first source."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conv:
    """A correlation with weights. Each pair is for the rows and then the columns.

    Output row y and tap i read row y × stride + i − padding. Rows outside the source are zero, or
    with `repeats_edge` a copy of the nearest row. With `is_depthwise`, each output reads only its
    own run of inputs. With `is_unity`, every weight is 1. `upsampling` is the number of results
    for each position.
    """

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    upsampling: tuple[int, int] = (1, 1)
    is_depthwise: bool = False
    is_unity: bool = False
    has_bias: bool = False
    repeats_edge: bool = False


@dataclass(frozen=True)
class ChannelMax:
    """For each output channel, the maximum of its own run of inputs."""


@dataclass(frozen=True)
class Combine:
    """An "add", "mul", "max" or "min" with the second source, which first takes the steps `second`.

    With "gain_offset" that source is two rows, and the result is (x + offset) × gain. `second` then
    applies to the offsets alone.
    """

    how: str
    second: tuple["Step", ...] = ()


@dataclass(frozen=True)
class Scale:
    """A multiplication by a constant."""

    factor: float


@dataclass(frozen=True)
class Offset:
    """An addition of a constant."""

    bias: float


@dataclass(frozen=True)
class Abs:
    """The absolute value."""


@dataclass(frozen=True)
class Square:
    """The square."""


@dataclass(frozen=True)
class Clamp:
    """A limit on both sides. ReLU is Clamp(0, inf)."""

    low: float
    high: float


@dataclass(frozen=True)
class Reduce:
    """The "sum" or "max" over depth, height and width."""

    how: str


@dataclass(frozen=True)
class Function:
    """The "reciprocal", "rsqrt" or "sqrt"."""

    name: str


@dataclass(frozen=True)
class Lookup:
    """The look-up table `op.table`, which starts the first lane or has a transfer of its own."""

    is_in_lane: bool


@dataclass(frozen=True)
class Opaque:
    """Work that no real program has explained, such as pooling. `op.unknown` says why."""

    name: str


Step = (
    Conv | ChannelMax | Combine | Scale | Offset | Abs | Square | Clamp | Reduce | Function | Lookup
) | Opaque
