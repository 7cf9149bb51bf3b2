"""How a task's sources and result are laid out in memory, as far as the task alone says."""

from typing import Literal, NamedTuple, cast

from tdtools.descriptors.descriptor import Descriptor, depends_on
from tdtools.program.signatures import SIGNATURE_FIELDS, Shape, Signature, signature_of
from tdtools.registers.names import FieldRef

Route = Literal["dma", "dma_alt", "l2", "l2_chain"]

DRAM_LINE_BYTES, L2_LINE_BYTES = 64, 16

_ELEMENT_BYTES = {"uint8": 1, "int8": 1, "e4m3": 1, "fp16": 2}
_STRIDED_AXES = ("row", "channel", "depth", "group")
_BROADCAST_AXES = ("channel", "depth", "height", "width")
_UNKNOWN_SHAPE = Shape(None, None, None, None)


class Axis(NamedTuple):
    """`length` items that lie `stride` bytes apart. `name` is row, channel, depth or group."""

    name: str
    length: int
    stride: int


class Footprint(NamedTuple):
    """The bytes that a port touches: rows of `row_bytes`, repeated along `axes`.

    `axes` has those that are longer than 1, by ascending stride. `size` is the span from the first
    byte to the last, gaps included.
    """

    row_bytes: int
    axes: tuple[Axis, ...]
    size: int

    @classmethod
    def dense(cls, size: int) -> "Footprint":
        """Return the footprint of `size` bytes in a row."""
        return cls(size, (), size)

    @property
    def item_bytes(self) -> int:
        """The span of one item of the outermost axis."""
        _, length, stride = self.axes[-1] if self.axes else (None, 1, 0)
        return self.size - (length - 1) * stride

    def next_byte(self, offset: int) -> int | None:
        """Return the first offset from `offset` on that is touched, or None if there is none."""
        if offset <= 0 or offset >= self.size:
            return 0 if offset <= 0 else None
        if not self.axes or not self.axes[-1].stride:
            return offset
        _, length, stride = self.axes[-1]
        inner = Footprint(self.row_bytes, self.axes[:-1], self.item_bytes)
        start = min(offset // stride, length - 1) * stride
        found = inner.next_byte(offset - start)
        return start + (stride if found is None else found)


class Port(NamedTuple):
    """A source or the result. The bases differ between copies of a layer, so they are left unread.

    A footprint is None where it is not known, and for memory that the port does not stay in.
    """

    name: Literal["src1", "src2", "dst"]
    route: Route
    shape: Shape
    slot: int | None
    dram: Footprint | None
    l2: Footprint | None
    dram_bases: tuple[FieldRef, ...]
    l2_base: FieldRef


class _Names(NamedTuple):
    """A port's name, the starts of its fields' names, and the field of its element format."""

    port: Literal["src1", "src2", "dst"]
    dma: str
    l2: str
    format: str


_SRC1 = _Names("src1", "tile_dma_src.src1", "l2.src1", "common.in_format")
_SRC2 = _Names("src2", "tile_dma_src.src2", "l2.src2", "common.in2_format")
_DST = _Names("dst", "tile_dma_dst.dst", "l2.result", "common.out_format")


def _unseen_features(names: _Names) -> list[str]:
    """Return the fields that would change a port's footprint, and that no real task seen sets."""
    dma = ("compressed", "wrap_dim", "wrap_static", "wrap_blocks", "wrap_length", "crop_offset")
    l2 = ("compression", "wrap_addr", "wrap_index", "wrap_start", "crop_x", "crop_y")
    if names is _DST:
        others = ["common.pe_out_transpose"]
    else:
        others = [f"common.{names.port}_transpose", "tile_dma_src.texture_mode"]
    return [
        *(f"{names.dma}_{name}" for name in dma),
        *(f"{names.l2}_{name}" for name in l2),
        "l2.wrap_blocks",
        "l2.wrap_length",
        *others,
    ]


_UNSEEN_FEATURES = {names: _unseen_features(names) for names in (_SRC1, _SRC2, _DST)}


def _fields(names: _Names) -> list[str]:
    strides = [f"{axis}_stride" for axis in _STRIDED_AXES]
    return [
        names.format,
        f"header.{names.port}_slot",
        f"header.{names.port}_slot_enable",
        *(f"common.{names.port}_broadcast_{axis}" for axis in _BROADCAST_AXES),
        *(f"{names.dma}_{name}" for name in (*strides, "interleave", "format_mode", "mem_format")),
        *(f"{names.l2}_{name}" for name in (*strides, "interleave", "type", "from_dma")),
        *_UNSEEN_FEATURES[names],
    ]


@depends_on(
    [*SIGNATURE_FIELDS, "common.out_transpose", "common.upsample_z"]
    + [name for names in (_SRC1, _SRC2, _DST) for name in _fields(names)]
)
def ports_of(task: Descriptor) -> tuple[Port, ...]:
    """Return a task's sources, and then its result."""
    signature = signature_of(task)
    on_cores = not task.get("common.task_type")
    has_src2 = not on_cores and task.label("pe.second_source") in ("src2", "negated_src2")
    used = (_SRC1, _SRC2, _DST) if has_src2 else (_SRC1, _DST)
    return tuple(_port(task, names, signature) for names in used)


def _port(task: Descriptor, names: _Names, signature: Signature) -> Port:
    values = task.layout.schema.values
    route = "dma" if task.get(f"{names.l2}_from_dma") else task.label(f"{names.l2}_type") or "l2"
    shape = _result_shape(task, signature) if names is _DST else _source_shape(task, names)
    bases = tuple(filter(None, map(values.get, (f"{names.dma}_base", f"{names.dma}_base_hi"))))
    by_dma, stays_in_l2 = route in ("dma", "dma_alt"), route in ("l2", "dma_alt")
    is_plain = not any(map(task.get, _UNSEEN_FEATURES[names]))
    return Port(
        names.port,
        cast(Route, route),
        shape,
        _slot(task, names, bases[0]) if by_dma else None,
        _dram_footprint(task, names, shape) if by_dma and is_plain else None,
        _l2_footprint(task, names, shape) if stays_in_l2 and is_plain else None,
        bases,
        values[f"{names.l2}_base"],
    )


def _slot(task: Descriptor, names: _Names, base: FieldRef) -> int | None:
    """Return the slot that the header names, or from h14 that of the packet which has the base."""
    if task.get(f"header.{names.port}_slot_enable"):
        return task.get(f"header.{names.port}_slot")
    return task.layout.head_values.get(base.word.slot)


def _source_shape(task: Descriptor, names: _Names) -> Shape:
    if names is _SRC2 and task.label("common.task_type") == "gain_offset":
        return _UNKNOWN_SHAPE
    sizes = zip(_BROADCAST_AXES, signature_of(task).input, strict=True)
    return Shape(
        *(1 if task.get(f"common.{names.port}_broadcast_{axis}") else size for axis, size in sizes)
    )


def _result_shape(task: Descriptor, signature: Signature) -> Shape:
    channels, depth, height, width = signature.output
    if (task.get("common.upsample_z") or 1) > 1:
        depth = None
    if task.get("common.out_transpose"):
        channels, width = width, channels
    return Shape(channels, depth, height, width)


def _dram_footprint(task: Descriptor, names: _Names, shape: Shape) -> Footprint | None:
    element_bytes = _ELEMENT_BYTES.get(task.label(names.format) or "")
    # Other values than these would convert the elements on their way, in a way that is not known.
    converts = (task.get(f"{names.dma}_format_mode") or 0) > 1
    converts |= (task.get(f"{names.dma}_mem_format") or 0) not in (0, 2)
    if not element_bytes or converts or not shape.width or not shape.channels:
        return None
    interleave = task.get(f"{names.dma}_interleave") or 1
    planes = shape._replace(channels=-(-shape.channels // interleave))
    return _footprint(task, names.dma, planes, shape.width * element_bytes * interleave)


def _l2_footprint(task: Descriptor, names: _Names, shape: Shape) -> Footprint | None:
    """Return a resident buffer's footprint. Only flat, fp16, uninterleaved ones have been seen."""
    interleaved = (task.get(f"{names.l2}_interleave") or 1) > 1
    if task.label(names.format) != "fp16" or interleaved or shape.depth != 1 or not shape.width:
        return None
    return _footprint(task, names.l2, shape, 2 * shape.width + -2 * shape.width % L2_LINE_BYTES)


def _footprint(task: Descriptor, prefix: str, shape: Shape, row_bytes: int) -> Footprint | None:
    lengths = shape.height, shape.channels, shape.depth, task.get("common.num_groups")
    axes = []
    for name, length in zip(_STRIDED_AXES, lengths, strict=True):
        if length != 1:
            stride = task.get(f"{prefix}_{name}_stride")
            if not length or stride is None:
                return None
            axes.append(Axis(name, length, stride))
    axes.sort(key=lambda axis: axis.stride)
    size = row_bytes + sum((axis.length - 1) * axis.stride for axis in axes)
    return Footprint(row_bytes, tuple(axes), size)
