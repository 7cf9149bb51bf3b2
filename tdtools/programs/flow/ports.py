"""How a task's sources and result are laid out in memory, as far as the task alone says."""

from operator import attrgetter
from typing import Literal, NamedTuple, cast

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations import SHAPE_FIELDS, Shape, shapes_of
from tdtools.programs.registers.fields import FieldRef

Route = Literal["dma", "dma_alt", "l2", "l2_chain"]

DRAM_LINE_BYTES, L2_LINE_BYTES = 64, 16

_ELEMENT_BYTES = {"uint8": 1, "int8": 1, "e4m3": 1, "fp16": 2}
_STRIDED_AXES = ("row", "channel", "depth", "group")
_BROADCAST_AXES = ("channel", "depth", "height", "width")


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
_PORTS = _SRC1, _SRC2, _DST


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


def _mode_fields(names: _Names) -> list[str]:
    return [
        names.format,
        f"header.{names.port}_slot",
        f"header.{names.port}_slot_enable",
        *(f"common.{names.port}_broadcast_{axis}" for axis in _BROADCAST_AXES),
        *(f"{names.dma}_{name}" for name in ("interleave", "format_mode", "mem_format")),
        *(f"{names.l2}_{name}" for name in ("interleave", "type", "from_dma")),
        *_unseen_features(names),
    ]


def _stride_fields(prefix: str) -> tuple[str, ...]:
    return tuple(f"{prefix}_{axis}_stride" for axis in _STRIDED_AXES)


_MODE_FIELDS = (
    "common.task_type",
    "common.num_groups",
    "common.out_transpose",
    "common.upsample_z",
    "ne.op_mode",
    "ne.max_pool_enable",
    "pe.second_source",
    *(name for names in _PORTS for name in _mode_fields(names)),
)
_STRIDE_FIELDS = tuple(
    name for names in _PORTS for block in (names.dma, names.l2) for name in _stride_fields(block)
)


class _Packing(NamedTuple):
    """How one memory holds a port's elements. Rows are padded to a multiple of `alignment`."""

    element_bytes: int
    interleave: int
    alignment: int
    strides: tuple[str, ...]

    def footprint(self, task: Descriptor, shape: Shape, groups: int | None) -> Footprint | None:
        """Return the footprint, or None if a length or a stride that it needs is not known."""
        channels, depth, height, width = shape
        if not channels or not width:
            return None
        row_bytes = width * self.element_bytes * self.interleave
        size = row_bytes = row_bytes + -row_bytes % self.alignment
        lengths, axes = (height, -(-channels // self.interleave), depth, groups), []
        for name, length, field in zip(_STRIDED_AXES, lengths, self.strides, strict=True):
            if length != 1:
                stride = task.get(field)
                if not length or stride is None:
                    return None
                axes.append(Axis(name, length, stride))
                size += (length - 1) * stride
        return Footprint(row_bytes, tuple(sorted(axes, key=attrgetter("stride"))), size)


class _Mode(NamedTuple):
    """What a port is like whatever its shape. `fixed` has the lengths that do not follow that."""

    port: Port
    fixed: dict[str, int | None]
    is_transposed: bool
    dram: _Packing | None
    l2: _Packing | None


@depends_on([*_MODE_FIELDS, *_STRIDE_FIELDS, *SHAPE_FIELDS])
def ports_of(task: Descriptor) -> tuple[Port, ...]:
    """Return a task's sources, and then its result."""
    (source, result), groups = shapes_of(task), task.get("common.num_groups")
    ports = []
    for port, fixed, is_transposed, in_dram, in_l2 in _modes(task):
        shape = result if port.name == "dst" else source
        shape = shape._replace(**fixed) if fixed else shape
        if is_transposed:
            shape = shape._replace(channels=shape.width, width=shape.channels)
        dram = in_dram.footprint(task, shape, groups) if in_dram else None
        # No resident buffer with depth has been seen.
        l2 = in_l2.footprint(task, shape, groups) if in_l2 and shape.depth == 1 else None
        ports.append(Port(port.name, port.route, port.slot, dram, l2, *port[-2:]))
    return tuple(ports)


@depends_on(_MODE_FIELDS)
def _modes(task: Descriptor) -> tuple[_Mode, ...]:
    on_cores = not task.get("common.task_type")
    has_src2 = not on_cores and task.label("pe.second_source") in ("src2", "negated_src2")
    return tuple(_mode(task, names) for names in _PORTS if has_src2 or names is not _SRC2)


def _mode(task: Descriptor, names: _Names) -> _Mode:
    values = task.layout.schema.values
    route = "dma" if task.get(f"{names.l2}_from_dma") else task.label(f"{names.l2}_type") or "l2"
    bases = tuple(filter(None, map(values.get, (f"{names.dma}_base", f"{names.dma}_base_hi"))))
    by_dma, stays_in_l2 = route in ("dma", "dma_alt"), route in ("l2", "dma_alt")
    slot = _slot(task, names, bases[0]) if by_dma else None
    is_known = _fits_formulas(task, names)
    return _Mode(
        Port(names.port, cast(Route, route), slot, None, None, bases, values[f"{names.l2}_base"]),
        _fixed_lengths(task, names),
        is_transposed=names is _DST and bool(task.get("common.out_transpose")),
        dram=_dram_packing(task, names) if by_dma and is_known else None,
        l2=_l2_packing(task, names) if stays_in_l2 and is_known else None,
    )


def _fits_formulas(task: Descriptor, names: _Names) -> bool:
    """Return whether a port is like the real ones that the formulas for sizes were checked on.

    None of those belongs to a task that pools, or to one that has groups on the cores.
    """
    if any(map(task.get, _unseen_features(names))):
        return False
    if task.get("common.task_type"):
        kind = task.label("common.task_type")
        return kind not in (None, "pool") and (kind != "gain_offset" or names is not _SRC2)
    if (task.get("common.num_groups") or 1) > 1 or task.get("ne.max_pool_enable"):
        return False
    return not task.get("ne.op_mode") or task.label("ne.op_mode") in ("multiply", "bypass")


def _slot(task: Descriptor, names: _Names, base: FieldRef) -> int | None:
    """Return the slot that the header names, or from h14 that of the packet which has the base."""
    if task.get(f"header.{names.port}_slot_enable"):
        return task.get(f"header.{names.port}_slot")
    return task.layout.head_values.get(base.word.slot)


def _fixed_lengths(task: Descriptor, names: _Names) -> dict[str, int | None]:
    """Return a source's broadcast axes, or a result's depth if upsampling leaves that unknown."""
    if names is _DST:
        return {"depth": None} if (task.get("common.upsample_z") or 1) > 1 else {}
    return {
        "channels" if axis == "channel" else axis: 1
        for axis in _BROADCAST_AXES
        if task.get(f"common.{names.port}_broadcast_{axis}")
    }


def _dram_packing(task: Descriptor, names: _Names) -> _Packing | None:
    element_bytes = _ELEMENT_BYTES.get(task.label(names.format) or "")
    # Other values than these would convert the elements on their way, in a way that is not known.
    converts = (task.get(f"{names.dma}_format_mode") or 0) > 1
    converts |= (task.get(f"{names.dma}_mem_format") or 0) not in (0, 2)
    if not element_bytes or converts:
        return None
    interleave = task.get(f"{names.dma}_interleave") or 1
    return _Packing(element_bytes, interleave, 1, _stride_fields(names.dma))


def _l2_packing(task: Descriptor, names: _Names) -> _Packing | None:
    """Return how a resident buffer is packed. Only fp16 without interleaving has been seen."""
    if task.label(names.format) != "fp16" or (task.get(f"{names.l2}_interleave") or 1) > 1:
        return None
    return _Packing(_ELEMENT_BYTES["fp16"], 1, L2_LINE_BYTES, _stride_fields(names.l2))
