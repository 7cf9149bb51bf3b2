"""How a task's sources and result are laid out in memory, as far as the task alone says."""

from collections.abc import Callable
from operator import attrgetter
from typing import Literal, NamedTuple, cast, get_args

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations import SHAPE_FIELDS, Shape, task_shapes
from tdtools.programs.registers.fields import FieldRef

PortName = Literal["src1", "src2", "dst"]
Route = Literal["dma", "dma_alt", "l2", "l2_chain"]

PORTS: tuple[PortName, ...] = get_args(PortName)
DMA_ROUTES = ("dma", "dma_alt")
DRAM_LINE_BYTES, L2_LINE_BYTES = 64, 16
# The maps have no labels for a port's mem_format.
MEM_FORMAT_16_BITS = 2
GEOMETRY_FIELDS = ("common.task_type", "common.num_groups", "ne.op_mode", "ne.max_pool_enable")

_ELEMENT_BYTES = {"uint8": 1, "int8": 1, "e4m3": 1, "fp16": 2}
_STRIDED_AXES = ("row", "channel", "depth", "group")
_FORMAT_FIELDS = {
    "src1": "common.in_format",
    "src2": "common.in2_format",
    "dst": "common.out_format",
}


class StridedAxis(NamedTuple):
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
    axes: tuple[StridedAxis, ...]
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

    name: PortName
    route: Route
    slot: int | None
    dram: Footprint | None
    l2: Footprint | None
    dram_bases: tuple[FieldRef, ...]
    l2_base: FieldRef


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
                axes.append(StridedAxis(name, length, stride))
                size += (length - 1) * stride
        return Footprint(row_bytes, tuple(sorted(axes, key=attrgetter("stride"))), size)


class _Mode(NamedTuple):
    """A port's settings apart from its shape. `fixed` has the lengths that override the shape."""

    port: Port
    fixed: dict[str, int | None]
    is_transposed: bool
    dram: _Packing | None
    l2: _Packing | None


def dma_field(port: str, name: str) -> str:
    """Return the full name of one of a port's DMA fields."""
    return f"tile_dma_{port[:3]}.{port}_{name}"


def l2_field(port: str, name: str) -> str:
    """Return the full name of one of a port's L2 fields."""
    return f"l2.{'result' if port == 'dst' else port}_{name}"


def broadcast_fields(port: str) -> dict[str, str]:
    """Return the field that broadcasts a source along each axis of its shape."""
    return {axis: f"common.{port}_broadcast_{axis.removesuffix('s')}" for axis in Shape._fields}


def _stride_fields(field: Callable[[str, str], str], port: str) -> tuple[str, ...]:
    return tuple(field(port, f"{axis}_stride") for axis in _STRIDED_AXES)


def _unseen_features(port: str) -> list[str]:
    """Return the fields that would change a port's footprint, and that no real task seen sets."""
    dma = ("compressed", "wrap_dim", "wrap_static", "wrap_blocks", "wrap_length", "crop_offset")
    l2 = ("compression", "wrap_addr", "wrap_index", "wrap_start", "crop_x", "crop_y")
    fields = [*(dma_field(port, name) for name in dma), *(l2_field(port, name) for name in l2)]
    fields += ["l2.wrap_blocks", "l2.wrap_length"]
    if port == "dst":
        return [*fields, "common.pe_out_transpose"]
    return [*fields, f"common.{port}_transpose", "tile_dma_src.texture_mode"]


def _mode_fields(port: str) -> list[str]:
    return [
        _FORMAT_FIELDS[port],
        f"header.{port}_slot",
        f"header.{port}_slot_enable",
        *broadcast_fields(port).values(),
        *(dma_field(port, name) for name in ("interleave", "format_mode", "mem_format")),
        l2_field(port, "interleave"),
        *_unseen_features(port),
    ]


ROUTE_FIELDS = (
    "common.task_type",
    "pe.second_source",
    *(l2_field(port, name) for port in PORTS for name in ("type", "from_dma")),
)
_MODE_FIELDS = (
    *GEOMETRY_FIELDS,
    *ROUTE_FIELDS,
    "common.out_transpose",
    "common.upsample_z",
    *(name for port in PORTS for name in _mode_fields(port)),
)
_STRIDE_FIELDS = tuple(
    name
    for port in PORTS
    for field in (dma_field, l2_field)
    for name in _stride_fields(field, port)
)


def has_known_geometry(task: Descriptor) -> bool:
    """Return whether a task is like the real ones that sizes and validity rules were checked on.

    None of those pools, or has groups on the cores. It reads GEOMETRY_FIELDS.
    """
    if task.get("common.task_type"):
        return task.label("common.task_type") not in (None, "pool")
    if (task.get("common.num_groups") or 1) > 1 or task.get("ne.max_pool_enable"):
        return False
    return not task.get("ne.op_mode") or task.label("ne.op_mode") in ("multiply", "bypass")


def routes_of(task: Descriptor) -> dict[PortName, Route]:
    """Return the route of each port that a task uses. It reads ROUTE_FIELDS."""
    on_cores = not task.get("common.task_type")
    has_src2 = not on_cores and task.label("pe.second_source") in ("src2", "negated_src2")
    return {port: _route(task, port) for port in PORTS if has_src2 or port != "src2"}


def _route(task: Descriptor, port: str) -> Route:
    if task.get(l2_field(port, "from_dma")):
        return "dma"
    return cast(Route, task.label(l2_field(port, "type")) or "l2")


@depends_on([*_MODE_FIELDS, *_STRIDE_FIELDS, *SHAPE_FIELDS])
def ports_of(task: Descriptor) -> tuple[Port, ...]:
    """Return a task's sources, and then its result."""
    (source, result), groups = task_shapes(task), task.get("common.num_groups")
    ports = []
    for port, fixed, is_transposed, in_dram, in_l2 in _modes(task):
        shape = result if port.name == "dst" else source
        shape = shape._replace(**fixed) if fixed else shape
        if is_transposed:
            shape = shape._replace(channels=shape.width, width=shape.channels)
        dram = in_dram.footprint(task, shape, groups) if in_dram else None
        # No resident buffer with depth has been seen.
        l2 = in_l2.footprint(task, shape, groups) if in_l2 and shape.depth == 1 else None
        ports.append(
            Port(port.name, port.route, port.slot, dram, l2, port.dram_bases, port.l2_base)
        )
    return tuple(ports)


@depends_on(_MODE_FIELDS)
def _modes(task: Descriptor) -> tuple[_Mode, ...]:
    return tuple(_mode(task, port, route) for port, route in routes_of(task).items())


def _mode(task: Descriptor, port: PortName, route: Route) -> _Mode:
    values = task.layout.schema.values
    bases = tuple(filter(None, (values.get(dma_field(port, name)) for name in ("base", "base_hi"))))
    by_dma, stays_in_l2 = route in DMA_ROUTES, route in ("l2", "dma_alt")
    slot = _slot(task, port, bases[0]) if by_dma else None
    is_known = has_known_geometry(task) and not any(map(task.get, _unseen_features(port)))
    if port == "src2" and task.label("common.task_type") == "gain_offset":
        is_known = False
    return _Mode(
        Port(port, route, slot, None, None, bases, values[l2_field(port, "base")]),
        _fixed_lengths(task, port),
        is_transposed=port == "dst" and bool(task.get("common.out_transpose")),
        dram=_dram_packing(task, port) if by_dma and is_known else None,
        l2=_l2_packing(task, port) if stays_in_l2 and is_known else None,
    )


def _slot(task: Descriptor, port: str, base: FieldRef) -> int | None:
    """Return the slot that the header names, or from h14 that of the packet which has the base."""
    if task.get(f"header.{port}_slot_enable"):
        return task.get(f"header.{port}_slot")
    return task.layout.head_values.get(base.word.slot)


def _fixed_lengths(task: Descriptor, port: str) -> dict[str, int | None]:
    """Return a source's broadcast axes, or a result's depth if upsampling leaves that unknown."""
    if port == "dst":
        return {"depth": None} if (task.get("common.upsample_z") or 1) > 1 else {}
    return {axis: 1 for axis, field in broadcast_fields(port).items() if task.get(field)}


def _dram_packing(task: Descriptor, port: str) -> _Packing | None:
    element_bytes = _ELEMENT_BYTES.get(task.label(_FORMAT_FIELDS[port]) or "")
    # Other values than these would convert the elements on their way, in a way that is not known.
    converts = (task.get(dma_field(port, "format_mode")) or 0) > 1
    converts |= (task.get(dma_field(port, "mem_format")) or 0) not in (0, MEM_FORMAT_16_BITS)
    if not element_bytes or converts:
        return None
    interleave = task.get(dma_field(port, "interleave")) or 1
    return _Packing(element_bytes, interleave, 1, _stride_fields(dma_field, port))


def _l2_packing(task: Descriptor, port: str) -> _Packing | None:
    """Return how a resident buffer is packed. Only fp16 without interleaving has been seen."""
    if (
        task.label(_FORMAT_FIELDS[port]) != "fp16"
        or (task.get(l2_field(port, "interleave")) or 1) > 1
    ):
        return None
    return _Packing(_ELEMENT_BYTES["fp16"], 1, L2_LINE_BYTES, _stride_fields(l2_field, port))
