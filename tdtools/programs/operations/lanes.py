"""The lanes that bring weights to the cores, and how a kernel is laid out in them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.operations.arithmetic import STEP_FIELDS, arithmetic_of
from tdtools.programs.operations.doubts import Doubts, Unknown
from tdtools.programs.operations.ports import ELEMENT_BYTES
from tdtools.programs.operations.shapes import SHAPE_FIELDS
from tdtools.programs.operations.table import TABLE_BYTES

LANE_LINE_BYTES, BIAS_BYTES = 64, 2
LANE_FIELDS = tuple(f"kernel_dma.coeff_{name}" for name in ("enable", "base", "size"))
# With any of these, the lanes may hold the kernel in another form, or only a part of it.
_UNSEEN_FEATURES = (
    "common.elem_mult_mode",
    "ne.group_kernel_reuse",
    "ne.sparse_binary",
    "kernel_dma.aligned_coeff_size",
    "kernel_dma.bias_enable",
    "kernel_dma.master_group_reuse",
    "kernel_dma.palette_enable",
)
CORE_FIELDS = ("common.active_cores", "common.fat_tile_enable", "common.work_unit_stack")
KERNEL_FIELDS = (
    *STEP_FIELDS,
    *SHAPE_FIELDS,
    *_UNSEEN_FEATURES,
    *CORE_FIELDS,
    *(f"common.{name}" for name in ("fill_lower_cores", "ocg_size", "small_source_mode")),
    *(f"common.{name}" for name in ("kernel_depth", "upsample_z")),
    *(f"kernel_dma.{name}" for name in ("master_sparse", "kernel_ocg_stride")),
    "kernel_dma.kernel_group_stride",
)
_LAST_SUBTYPE_WITH_COPIES = 7  # h16


class Lane(NamedTuple):
    """One core's weight transfer, in bytes. `base` counts from the task's weight location."""

    core: int
    base: int
    size: int


class Kernel(NamedTuple):
    """How a convolution's weights lie in its lanes.

    `outputs` is per group, and `inputs` is what one output reads. The outputs are dealt in rounds
    to `core_groups` groups of `group_cores` cores, a tile of `tile_size` to each. The first core of
    a group reads its lane, and the others read copies if the kernel `has_copies`.

    A lane holds a table or a palette if there is one, and then its tiles, group after group. A
    tile holds its biases, and then weights by input, row, column, output and, innermost, the
    `phases` of upsampling. With an `ocg_stride`, a lane is one tile long, and its later tiles lie
    that far apart. A sparse tile has masks of `mask_bits`, and is padded to a multiple of
    `tile_multiple` outputs. The layout is not known unless `unknown` is empty.
    """

    outputs: int
    inputs: int
    height: int
    width: int
    stride: int
    phases: int
    groups: int
    element_type: str | None
    core_groups: int
    group_cores: int
    has_copies: bool
    tile_size: int
    keeps_tile_size: bool
    has_bias: bool
    has_table: bool
    palette_bits: int
    mask_bits: int
    tile_multiple: int
    ocg_stride: int
    group_stride: int
    unknown: tuple[Unknown, ...] = ()

    @property
    def is_sparse(self) -> bool:
        return bool(self.mask_bits)

    @property
    def bits(self) -> int:
        """The size of one weight, or of its code in a palette. It is 0 if that is not known."""
        return self.palette_bits or 8 * ELEMENT_BYTES.get(self.element_type or "", 0)

    @property
    def sides(self) -> tuple[int, int]:
        """The height and width as they are stored, which are multiples of the stride."""
        return self.height + -self.height % self.stride, self.width + -self.width % self.stride

    @property
    def taps(self) -> int:
        """The weights that are stored for one output and phase."""
        return self.inputs * prod(self.sides)

    @property
    def header_bytes(self) -> int:
        """The bytes of a lane before its tiles."""
        palette = ELEMENT_BYTES["fp16"] << self.palette_bits if self.palette_bits else 0
        return self.has_table * TABLE_BYTES + whole_lines(palette)

    def columns(self, size: int) -> int:
        """Return how many weights a tile of this size has for each tap."""
        return size * self.phases + -(size * self.phases) % self.tile_multiple

    def tile_bytes(self, size: int) -> int:
        """Return the bytes of a tile, unless it is sparse."""
        weight_bits = self.taps * self.columns(size) * (self.bits or 8)
        return self.has_bias * size * BIAS_BYTES + -(-weight_bits // 8)

    def group_bytes(self, share: int) -> int:
        """Return the bytes that one group of cores has of each group, without padding."""
        return sum(len(starts) * self.tile_bytes(size) for starts, size in self.runs(share))

    def lane_bytes(self, share: int) -> int:
        """Return the bytes that a lane needs, unless it is sparse. Its end is not padded."""
        if self.ocg_stride:
            return self.header_bytes + self.tile_bytes(next(self.runs(share))[1])
        size = self.group_bytes(share)
        return self.header_bytes + (self.groups - 1) * whole_lines(size) + size

    def runs(self, share: int) -> Iterator[tuple[range, int]]:
        """Yield the first outputs and the size of the tiles that one group of cores gets.

        The outputs that remain after the whole rounds are shared evenly. If it `keeps_tile_size`
        they are not, and the last tile is partly unused.
        """
        step = self.tile_size * self.core_groups
        end = self.outputs - (0 if self.keeps_tile_size else self.outputs % step)
        if starts := range(share * self.tile_size, end, step):
            yield starts, self.tile_size
        size, larger = divmod(self.outputs - end, self.core_groups)
        if size or share < larger:
            first = end + share * size + min(share, larger)
            yield range(first, first + 1), size + (share < larger)

    @property
    def shares(self) -> range:
        """The groups of cores that get any outputs."""
        tiles = -(-self.outputs // self.tile_size) if self.keeps_tile_size else self.outputs
        return range(min(self.core_groups, tiles))

    @property
    def cores(self) -> list[int]:
        """The cores whose lanes Apple's compiler turns on."""
        copies = range(self.group_cores if self.has_copies else 1)
        return [share * self.group_cores + copy for share in self.shares for copy in copies]


def whole_lines(size: int) -> int:
    return size + -size % LANE_LINE_BYTES


def core_counts(task: Descriptor) -> tuple[int, int]:
    """Return how many groups of cores an ne task has, and how many cores each group has."""
    stacked = (task.get("common.fat_tile_enable") or 0) + (task.get("common.work_unit_stack") or 0)
    return 1 << (task.get("common.active_cores") or 0), 1 << stacked


@depends_on(KERNEL_FIELDS)
def kernel_of(task: Descriptor) -> Kernel | None:
    """Return the layout of a task's weights, or None if it has none."""
    conv, lookup = (arithmetic := arithmetic_of(task)).conv, arithmetic.lookup
    if not conv or conv.is_unity:
        return None
    schema = task.layout.schema
    inputs, outputs = task.get("common.in_channels") or 0, task.get("common.out_channels") or 0
    is_sparse = task.get("ne.sparse_enable") or task.get("kernel_dma.master_sparse")
    sparse_multiple = 4 if task.get("common.small_source_mode") else 2
    core_groups, group_cores = core_counts(task)
    kernel = Kernel(
        outputs,
        inputs // (outputs or 1) if conv.is_depthwise else inputs,
        *conv.kernel,
        stride=max(*conv.stride, 1),
        phases=prod(conv.upsampling) or 1,
        groups=task.get("common.num_groups") or 0,
        element_type=task.label("ne.kernel_format"),
        core_groups=core_groups,
        group_cores=group_cores,
        has_copies=schema.subtype <= _LAST_SUBTYPE_WITH_COPIES,
        tile_size=1 << (task.get("common.ocg_size") or 0),
        keeps_tile_size=bool(task.get("common.fill_lower_cores")),
        has_bias=conv.has_bias,
        has_table=bool(lookup and lookup.is_in_lane),
        palette_bits=(task.get("ne.palette_bits") or 0) if task.get("ne.palette_enable") else 0,
        mask_bits=(8 if schema.framing == "linked" else 16) if is_sparse else 0,
        tile_multiple=sparse_multiple if is_sparse else 1,
        ocg_stride=task.get("kernel_dma.kernel_ocg_stride") or 0,
        group_stride=task.get("kernel_dma.kernel_group_stride") or 0,
    )
    window = (each for each in arithmetic.unknown if each.field.startswith("common."))
    return kernel._replace(unknown=(*window, *_layout_doubts(task, kernel).explained()))


def _layout_doubts(task: Descriptor, kernel: Kernel) -> Doubts:
    doubts = Doubts(task)
    for name in filter(task.get, _UNSEEN_FEATURES):
        doubts.add(name, [0])
    for name in ("common.kernel_depth", "common.upsample_z"):
        doubts.expect(name, 1, 0, None)
    for name in ("common.out_channels", "common.in_channels", "common.num_groups"):
        if not task.get(name):
            doubts.add(name, "1 or more")
    if not kernel.inputs or (task.get("common.in_channels") or 0) % kernel.inputs:
        doubts.add("common.out_channels", "a divisor of common.in_channels")
    if kernel.core_groups * kernel.group_cores > (cores := task.layout.schema.lane_count):
        doubts.add("common.active_cores", f"a count of up to {cores} cores in all")
    is_packed = kernel.is_sparse or task.get("ne.palette_enable")
    doubts.expect("ne.kernel_format", "fp16", *(() if is_packed else ("int8", "uint8")))
    if is_packed and kernel.ocg_stride:
        doubts.add("kernel_dma.kernel_ocg_stride", [0], "the weights are sparse or have a palette")
    if kernel.is_sparse:
        doubts.expect("ne.sparse_enable", 1)
    elif kernel.stride > 1:
        doubts.add("common.stride_x", [1], "the weights are not sparse")
    if task.get("ne.palette_enable"):
        doubts.expect("ne.palette_bits", 1, 2, 4, 6, 8)
        has_several_tiles = kernel.outputs > kernel.tile_size * kernel.core_groups
        tile_bits = kernel.taps * kernel.columns(kernel.tile_size) * kernel.palette_bits
        if kernel.is_sparse or kernel.has_table or (has_several_tiles and tile_bits % 8):
            doubts.add(
                "ne.palette_enable",
                [0],
                "it has sparse weights, a table, or tiles that end inside a byte",
            )
    return doubts


@depends_on(LANE_FIELDS)
def active_lanes(task: Descriptor) -> tuple[Lane, ...]:
    """Return the lanes that are enabled."""
    return tuple(
        Lane(core, task.get(base) or 0, task.get(size) or 0)
        for core, (enable, base, size) in enumerate(_LANE_NAMES[: task.layout.schema.lane_count])
        if task.get(enable)
    )


_LANE_NAMES = [[f"{name}[{core}]" for name in LANE_FIELDS] for core in range(64)]


@lru_cache(1 << 12)
def lane_extents(lanes: tuple[Lane, ...], kernel: Kernel) -> tuple[Lane, ...] | None:
    """Return lanes with an `ocg_stride`, each up to the end of its last tile, if that is known."""

    def reach(core: int) -> int:
        tiles = sum(len(starts) for starts, _ in kernel.runs(core // kernel.group_cores))
        return max(tiles - 1, 0) * kernel.ocg_stride + (kernel.groups - 1) * kernel.group_stride

    extents = (lane._replace(size=lane.size + reach(lane.core)) for lane in lanes)
    return None if kernel.unknown else tuple(extents)


@lru_cache(1 << 12)
def lane_span(lanes: tuple[Lane, ...]) -> tuple[int, int]:
    """Return where the first of these lanes starts and where the last ends."""
    return min(lane.base for lane in lanes), max(lane.base + lane.size for lane in lanes)


def check_lanes(
    kernel: Kernel | None, lanes: Sequence[Lane], has_table: bool, doubts: Doubts
) -> None:
    """Note each lane that lacks what its cores read, or holds what they do not."""
    needs = {lanes[0].core if lanes else 0: TABLE_BYTES} if has_table else {}
    if kernel and not kernel.unknown:
        for share in kernel.shares:
            least = kernel.header_bytes + 1 if kernel.is_sparse else kernel.lane_bytes(share)
            needs[share * kernel.group_cores] = least
    elif lanes and not (kernel or has_table):
        doubts.add(f"kernel_dma.coeff_enable[{lanes[0].core}]", [0], "it has no weights or table")
    sizes = {lane.core: lane.size for lane in lanes}
    for core, least in needs.items():
        if core not in sizes:
            doubts.add(f"kernel_dma.coeff_enable[{core}]", [1], "that core reads its lane")
            return
        if sizes[core] < least:
            doubts.add(f"kernel_dma.coeff_size[{core}]", f"{whole_lines(least):#x} or more")
            return
