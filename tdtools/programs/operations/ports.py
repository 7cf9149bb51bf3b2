"""How a task's sources and result are laid out in memory, as far as the task alone says."""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple, cast, get_args

from tdtools.programs.containers.contents import Buffer
from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations.arithmetic import STEP_FIELDS, arithmetic_of
from tdtools.programs.operations.doubts import Doubts, Unknown
from tdtools.programs.operations.shapes import COUNT_FIELDS, SHAPE_FIELDS, Shape, shapes_of

PortName = Literal["src1", "src2", "dst"]
Route = Literal["dma", "dma_alt", "l2", "l2_chain"]

PORTS: tuple[PortName, ...] = get_args(PortName)
DMA_ROUTES = ("dma", "dma_alt")
DRAM_LINE_BYTES, L2_LINE_BYTES = 64, 16
# The M1's. Later chips may have more.
L2_BYTES = 2 << 20
# The format_mode and mem_format with which DMA moves each type of element unchanged.
DMA_FORMATS = {"uint8": (0, 0), "int8": (0, 1), "fp16": (1, 2)}
ELEMENT_BYTES = {"uint8": 1, "int8": 1, "e4m3": 1, "fp16": 2}

STRIDED_AXES = ("row", "channel", "depth", "group")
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


class Operand(NamedTuple):
    """A source, the result or the look-up table of a task.

    It starts `offset` bytes from its slot's address, or from the start of L2. `buffer` is what the
    slot points into, if the file says. `shape` is that of a group as it lies in memory, after any
    broadcast and transpose. `footprint` is None for a chain, and where it is not known.

    Every port has a place in L2 at `l2_offset`, through which DMA passes. The route "dma_alt"
    leaves a copy there, with the footprint `l2_footprint`.
    """

    offset: int
    l2_offset: int
    buffer: Buffer | None
    port: Literal[PortName, "table"]
    route: Route
    slot: int | None
    shape: Shape
    groups: int
    element_type: str | None
    footprint: Footprint | None
    l2_footprint: Footprint | None = None
    interleave: int = 1
    is_transposed: bool = False

    @property
    def is_in_dram(self) -> bool:
        return self.route in DMA_ROUTES

    @property
    def section_offset(self) -> int:
        """Where it starts in its buffer's section, or from its slot's address if it has none."""
        return self.offset + (self.buffer.offset if self.buffer else 0)

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The bytes between groups, channels, planes and rows. An axis of length 1 has 0."""
        if not self.footprint:
            return None
        steps = {axis.name: axis.stride for axis in self.footprint.axes}
        return tuple(steps.get(name, 0) for name in ("group", "channel", "depth", "row"))


def dma_field(port: str, name: str) -> str:
    """Return the full name of one of a port's DMA fields."""
    return f"tile_dma_{port[:3]}.{port}_{name}"


def l2_field(port: str, name: str) -> str:
    """Return the full name of one of a port's L2 fields."""
    return f"l2.{'result' if port == 'dst' else port}_{name}"


def broadcast_fields(port: str) -> dict[str, str]:
    """Return the field that broadcasts a source along each axis of its shape."""
    return {axis: f"common.{port}_broadcast_{axis.removesuffix('s')}" for axis in Shape._fields}


def _unseen_features(port: str) -> list[str]:
    """Return the fields that would change a port's footprint, and that no real task seen sets."""
    dma = ("compressed", "wrap_dim", "wrap_static", "wrap_blocks", "wrap_length", "crop_offset")
    l2 = ("compression", "wrap_addr", "wrap_index", "wrap_start", "crop_x", "crop_y")
    fields = [*(dma_field(port, name) for name in dma), *(l2_field(port, name) for name in l2)]
    fields += ["l2.wrap_blocks", "l2.wrap_length"]
    return fields if port == "dst" else [*fields, "tile_dma_src.texture_mode"]


def slot_of(task: Descriptor, port: str, base: str) -> int | None:
    """Return the slot that the header names, or from h14 that of the packet which has the base."""
    if task.get(f"header.{port}_slot_enable"):
        return task.get(f"header.{port}_slot")
    return task.get(f"{base}.slot")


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


def _stride_fields(field: Callable[[str, str], str], port: str) -> tuple[str, ...]:
    return tuple(field(port, f"{axis}_stride") for axis in STRIDED_AXES)


ROUTE_FIELDS = ("common.task_type", "pe.second_source", *(l2_field(port, "type") for port in PORTS))
_RESULT_TRANSPOSES = ("common.out_transpose", "common.pe_out_transpose")
_MODE_FIELDS = (
    *STEP_FIELDS,
    *ROUTE_FIELDS,
    *_RESULT_TRANSPOSES,
    "common.upsample_z",
    *(name for port in PORTS for name in _mode_fields(port)),
)
DMA_STRIDES, L2_STRIDES = (
    {port: _stride_fields(field, port) for port in PORTS} for field in (dma_field, l2_field)
)
PORT_FIELDS = (
    *_MODE_FIELDS,
    *SHAPE_FIELDS,
    *(name for port in PORTS for name in (*DMA_STRIDES[port], *L2_STRIDES[port])),
)


def routes_of(task: Descriptor) -> dict[PortName, Route]:
    """Return the route of each port that a task uses. It reads ROUTE_FIELDS."""
    on_cores = not task.get("common.task_type")
    has_src2 = not on_cores and task.label("pe.second_source") in ("src2", "negated_src2")
    return {
        port: cast(Route, task.label(l2_field(port, "type")) or "l2")
        for port in PORTS
        if has_src2 or port != "src2"
    }


class _PortMode(NamedTuple):
    """A port apart from its shape. `fixed` has the lengths that override the shape."""

    name: PortName
    route: Route
    slot: int | None
    element_type: str | None
    interleave: int
    is_transposed: bool
    fixed: dict[str, int]
    is_sized: bool


def operands_of(task: Descriptor) -> tuple[tuple[Operand, ...], tuple[Unknown, ...]]:
    """Return the sources and then the result, all at offset 0, and what is unknown about them.

    It reads PORT_FIELDS.
    """
    (source, result, groups), (modes, unknown), doubts = shapes_of(task), _modes(task), Doubts(task)
    if not (groups and all(source) and all(result)):
        for name in COUNT_FIELDS:
            if not task.get(name):
                doubts.add(name, "1 or more")
    operands = []
    for port, route, slot, element_type, interleave, is_transposed, fixed, is_sized in modes:
        shape = result if port == "dst" else source._replace(**fixed) if fixed else source
        if is_transposed:
            shape = Shape(shape.width, shape.depth, shape.height, shape.channels)
        in_dram = in_l2 = None
        if is_sized and groups and all(shape):
            channels, depth, height, width = cast("tuple[int, ...]", shape)
            row = width * ELEMENT_BYTES[element_type or ""]
            if route in DMA_ROUTES:
                lengths = height, -(-channels // interleave), depth, groups
                in_dram = _read_footprint(
                    task, row * interleave, lengths, DMA_STRIDES[port], doubts
                )
            if route in ("l2", "dma_alt"):
                row, lengths = row + -row % L2_LINE_BYTES, (height, channels, depth, groups)
                in_l2 = _read_footprint(task, row, lengths, L2_STRIDES[port], doubts)
        footprint = in_l2 if route == "l2" else in_dram
        layout = shape, groups or 0, element_type, footprint, in_l2, interleave, is_transposed
        operands.append(Operand(0, 0, None, port, route, slot, *layout))
    return tuple(operands), unknown + doubts.explained()


def _read_footprint(
    task: Descriptor, row: int, lengths: tuple[int, ...], names: tuple[str, ...], doubts: Doubts
) -> Footprint | None:
    """Return a footprint, or None if the task does not write a stride that it needs."""
    axes = []
    for index, length in enumerate(lengths):
        if length != 1:
            if (stride := task.get(names[index])) is None:
                doubts.add(names[index], "a stride that is written")
                return None
            axes.append((stride, index, length))
    return _footprint(row, *axes)


@lru_cache(1 << 12)
def _footprint(row_bytes: int, *axes: tuple[int, int, int]) -> Footprint:
    """Return a footprint from each axis's stride, index and length. Equal ports share one."""
    size, named = row_bytes, []
    for stride, index, length in sorted(axes):
        named.append(StridedAxis(STRIDED_AXES[index], length, stride))
        size += (length - 1) * stride
    return Footprint(row_bytes, tuple(named), size)


@depends_on(_MODE_FIELDS)
def _modes(task: Descriptor) -> tuple[tuple[_PortMode, ...], tuple[Unknown, ...]]:
    doubts = Doubts(task)
    modes = tuple(_mode(task, port, route, doubts) for port, route in routes_of(task).items())
    return modes, doubts.explained()


def _mode(task: Descriptor, port: PortName, route: Route, doubts: Doubts) -> _PortMode:
    on_cores, element_type = not task.get("common.task_type"), task.label(FORMAT_FIELDS[port])
    transposes = _RESULT_TRANSPOSES if port == "dst" else (f"common.{port}_transpose",)
    transpose = transposes[0 if on_cores else -1]
    fixed = {axis: 1 for axis, name in broadcast_fields(port).items() if task.get(name)}
    if port == "src2" and task.label("common.task_type") == "gain_offset":
        fixed |= {"depth": 1, "height": 2, "width": 1}  # the offsets, then the gains

    # Each of these would change the footprint, in a way that is not known.
    limits = dict.fromkeys([*_unseen_features(port), *transposes], 0) | {transpose: 1}
    if route == "l2":
        limits[l2_field(port, "interleave")] = 1
    if port == "dst":
        limits["common.upsample_z"] = 1
    exceeded = [name for name, most in limits.items() if (task.get(name) or 0) > most]
    for name in exceeded:
        doubts.add(name, [limits[name]])
    is_sized = not exceeded and element_type in ELEMENT_BYTES and not arithmetic_of(task).is_opaque

    doubts.expect(FORMAT_FIELDS[port], *DMA_FORMATS)
    if port == "dst":
        doubts.expect("l2.result_type", "dma", "l2", "l2_chain")
    elif on_cores:
        for name in (*broadcast_fields(port).values(), transpose):
            doubts.expect(name, 0, None)
    slot, interleave = None, 1
    if route in DMA_ROUTES:
        slot = slot_of(task, port, dma_field(port, "base"))
        # On h13, src2 has an interleave of 0, and that of src1 applies.
        shared = task.get(dma_field("src1", "interleave")) if port == "src2" else None
        interleave = task.get(dma_field(port, "interleave")) or shared or 1
        is_sized &= _check_conversion(task, port, element_type, doubts)
    is_transposed = bool(task.get(transpose))
    return _PortMode(port, route, slot, element_type, interleave, is_transposed, fixed, is_sized)


def _check_conversion(
    task: Descriptor, port: str, element_type: str | None, doubts: Doubts
) -> bool:
    """Note a format that converts a port's elements. Return whether they are no larger in DRAM."""
    mode, memory = dma_field(port, "format_mode"), dma_field(port, "mem_format")
    if usual := DMA_FORMATS.get(element_type or ""):
        unwritten = [None] if element_type == "uint8" else []
        doubts.expect(mode, usual[0], *unwritten, *([0] if port == "src2" else []))
        doubts.expect(memory, usual[1], *unwritten)
    return (task.get(mode) or 0) <= 1 and (task.get(memory) or 0) <= 2
