"""How a task's sources and result are laid out in memory, as far as the task alone says."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, cast, get_args

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.lanes import ELEMENT_BYTES
from tdtools.programs.operations import SHAPE_FIELDS, SIZE_FIELDS, Shape, task_shapes
from tdtools.programs.registers.fields import FieldRef

PortName = Literal["src1", "src2", "dst"]
Route = Literal["dma", "dma_alt", "l2", "l2_chain"]

PORTS: tuple[PortName, ...] = get_args(PortName)
DMA_ROUTES = ("dma", "dma_alt")
DRAM_LINE_BYTES, L2_LINE_BYTES = 64, 16
# The M1's. Later chips may have more.
L2_BYTES = 2 << 20
# The maps have no labels for a port's mem_format.
MEM_FORMAT_16_BITS = 2
GEOMETRY_FIELDS = ("common.task_type", "ne.op_mode", "ne.max_pool_enable")

_STRIDED_AXES = ("row", "channel", "depth", "group")
FORMAT_FIELDS = {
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

    `shape` is that of a group as it lies in memory, after any broadcast and transpose. A footprint
    is None for memory that the port does not stay in, and where the field `unknown` hides it.
    """

    name: PortName
    route: Route
    slot: int | None
    dram: Footprint | None
    l2: Footprint | None
    dram_bases: tuple[FieldRef, ...]
    l2_base: FieldRef
    shape: Shape
    element_type: str | None
    interleave: int
    is_transposed: bool
    unknown: str | None


@dataclass(frozen=True, slots=True)
class _Packing:
    """How one memory holds a port's elements. Rows are padded to a multiple of `alignment`."""

    element_bytes: int
    interleave: int
    alignment: int
    strides: tuple[str, ...]

    def footprint(self, task: Descriptor, shape: Shape, groups: int) -> Footprint | str:
        """Return the footprint, or else the stride that it needs and the task does not write."""
        channels, depth, height, width = cast("tuple[int, ...]", shape)
        row_bytes = width * self.element_bytes * self.interleave
        axes = []
        for index, length in enumerate((height, -(-channels // self.interleave), depth, groups)):
            if length != 1:
                if (stride := task.get(self.strides[index])) is None:
                    return self.strides[index]
                axes.append((stride, index, length))
        return _footprint(row_bytes + -row_bytes % self.alignment, *axes)


@lru_cache(1 << 12)
def _footprint(row_bytes: int, *axes: tuple[int, int, int]) -> Footprint:
    """Return a footprint from each axis's stride, index and length. Equal ports share one."""
    size, named = row_bytes, []
    for stride, index, length in sorted(axes):
        named.append(StridedAxis(_STRIDED_AXES[index], length, stride))
        size += (length - 1) * stride
    return Footprint(row_bytes, tuple(named), size)


@dataclass(frozen=True, slots=True)
class _Mode:
    """A port apart from its shape. `fixed` has the lengths that override the shape."""

    name: PortName
    route: Route
    slot: int | None
    dram: _Packing | None
    l2: _Packing | None
    dram_bases: tuple[FieldRef, ...]
    l2_base: FieldRef
    fixed: dict[str, int]
    element_type: str | None
    interleave: int
    is_transposed: bool
    unknown: str | None

    def port(self, task: Descriptor, shape: Shape, groups: int) -> Port:
        """Return the port for the shape of a task's input or output."""
        if self.fixed:
            shape = shape._replace(**self.fixed)
        if self.is_transposed:
            shape = Shape(shape.width, shape.depth, shape.height, shape.channels)
        unknown = self.unknown or (None if groups and all(shape) else _missing_count(task))
        dram = self.dram.footprint(task, shape, groups) if self.dram and not unknown else None
        l2 = self.l2.footprint(task, shape, groups) if self.l2 and not unknown else None
        if isinstance(dram, str):
            dram, unknown = None, dram
        if isinstance(l2, str):
            l2, unknown = None, l2
        return Port(
            self.name,
            self.route,
            self.slot,
            dram,
            l2,
            self.dram_bases,
            self.l2_base,
            shape,
            self.element_type,
            self.interleave,
            self.is_transposed,
            unknown,
        )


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
    return fields if port == "dst" else [*fields, "tile_dma_src.texture_mode"]


def _mode_fields(port: str) -> list[str]:
    return [
        FORMAT_FIELDS[port],
        f"header.{port}_slot",
        f"header.{port}_slot_enable",
        f"common.{port}_transpose",
        *broadcast_fields(port).values(),
        *(dma_field(port, name) for name in ("interleave", "format_mode", "mem_format")),
        l2_field(port, "interleave"),
        *_unseen_features(port),
    ]


ROUTE_FIELDS = ("common.task_type", "pe.second_source", *(l2_field(port, "type") for port in PORTS))
_RESULT_TRANSPOSES = ("common.out_transpose", "common.pe_out_transpose")
_MODE_FIELDS = (
    *GEOMETRY_FIELDS,
    *ROUTE_FIELDS,
    *_RESULT_TRANSPOSES,
    "common.upsample_z",
    *(name for port in PORTS for name in _mode_fields(port)),
)
_STRIDE_FIELDS = tuple(
    name
    for port in PORTS
    for field in (dma_field, l2_field)
    for name in _stride_fields(field, port)
)


def unknown_geometry(task: Descriptor) -> str | None:
    """Return a field that makes a task unlike the real ones that sizes and rules were checked on.

    None of those pools. It reads GEOMETRY_FIELDS.
    """
    if task.get("common.task_type"):
        return "common.task_type" if task.label("common.task_type") in (None, "pool") else None
    if task.get("ne.max_pool_enable"):
        return "ne.max_pool_enable"
    return "ne.op_mode" if task.get("ne.op_mode") and not task.label("ne.op_mode") else None


def routes_of(task: Descriptor) -> dict[PortName, Route]:
    """Return the route of each port that a task uses. It reads ROUTE_FIELDS."""
    on_cores = not task.get("common.task_type")
    has_src2 = not on_cores and task.label("pe.second_source") in ("src2", "negated_src2")
    return {
        port: cast(Route, task.label(l2_field(port, "type")) or "l2")
        for port in PORTS
        if has_src2 or port != "src2"
    }


@depends_on([*_MODE_FIELDS, *_STRIDE_FIELDS, *SHAPE_FIELDS, "common.num_groups"])
def ports_of(task: Descriptor) -> tuple[Port, ...]:
    """Return a task's sources, and then its result."""
    (source, result), groups = task_shapes(task), task.get("common.num_groups") or 0
    *sources, dst = _modes(task)
    return (*[mode.port(task, source, groups) for mode in sources], dst.port(task, result, groups))


def _missing_count(task: Descriptor) -> str:
    """Return the first dimension that is 0 or not written."""
    names = filter(task.layout.schema.find, (*SIZE_FIELDS, "common.num_groups"))
    return next(name for name in names if not task.get(name))


@depends_on(_MODE_FIELDS)
def _modes(task: Descriptor) -> tuple[_Mode, ...]:
    return tuple(_mode(task, port, route) for port, route in routes_of(task).items())


def _mode(task: Descriptor, name: PortName, route: Route) -> _Mode:
    values = task.layout.schema.values
    bases = tuple(filter(None, (values.get(dma_field(name, part)) for part in ("base", "base_hi"))))
    by_dma, stays_in_l2 = route in DMA_ROUTES, route in ("l2", "dma_alt")
    element_type = task.label(FORMAT_FIELDS[name])
    # On h13, src2 has an interleave of 0, and that of src1 applies.
    interleaves = (task.get(dma_field(port, "interleave")) for port in (name, "src1"))
    interleave = next(interleaves) or (name == "src2" and next(interleaves)) or 1
    transposes = _RESULT_TRANSPOSES if name == "dst" else (f"common.{name}_transpose",)
    transpose = transposes[-1 if task.get("common.task_type") else 0]
    unknown = [
        unknown_geometry(task),
        *filter(task.get, _unseen_features(name)),
        *(other for other in transposes if other != transpose and task.get(other)),
        name == "dst" and (task.get("common.upsample_z") or 1) > 1 and "common.upsample_z",
        element_type not in ELEMENT_BYTES and FORMAT_FIELDS[name],
        by_dma and _conversion(task, name),
        route == "l2" and (task.get(field := l2_field(name, "interleave")) or 1) > 1 and field,
    ]
    size = ELEMENT_BYTES.get(element_type or "", 0)
    in_dram = _Packing(size, interleave, 1, _stride_fields(dma_field, name))
    in_l2 = _Packing(size, 1, L2_LINE_BYTES, _stride_fields(l2_field, name))
    is_plain_in_l2 = stays_in_l2 and (task.get(l2_field(name, "interleave")) or 1) == 1
    return _Mode(
        name,
        route,
        _slot(task, name, bases[0]) if by_dma else None,
        in_dram if by_dma else None,
        in_l2 if is_plain_in_l2 else None,
        bases,
        values[l2_field(name, "base")],
        _fixed_lengths(task, name),
        element_type,
        interleave if by_dma else 1,
        bool(task.get(transpose)),
        next((field for field in unknown if field), None),
    )


def _slot(task: Descriptor, port: str, base: FieldRef) -> int | None:
    """Return the slot that the header names, or from h14 that of the packet which has the base."""
    if task.get(f"header.{port}_slot_enable"):
        return task.get(f"header.{port}_slot")
    return task.layout.head_values.get(base.word.slot)


def _fixed_lengths(task: Descriptor, port: str) -> dict[str, int]:
    """Return the lengths of a source that are not the input's."""
    broadcast = {axis: 1 for axis, field in broadcast_fields(port).items() if task.get(field)}
    if port == "src2" and task.label("common.task_type") == "gain_offset":
        return broadcast | {"depth": 1, "height": 2, "width": 1}  # the offsets, then the gains
    return broadcast


def _conversion(task: Descriptor, port: str) -> str | None:
    """Return a field that would convert a port's elements on their way, in a way not known."""
    mode, memory = dma_field(port, "format_mode"), dma_field(port, "mem_format")
    if (task.get(mode) or 0) > 1:
        return mode
    return None if (task.get(memory) or 0) in (0, MEM_FORMAT_16_BITS) else memory
