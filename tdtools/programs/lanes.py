"""The lanes that bring weights to the cores, and how a kernel is laid out in them."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.descriptors.packets import Layout

LANE_LINE_BYTES, TABLE_BYTES, BIAS_BYTES = 64, 128, 2
ELEMENT_BYTES = {"uint8": 1, "int8": 1, "e4m3": 1, "fp16": 2}

LANE_FIELDS = tuple(f"kernel_dma.coeff_{name}" for name in ("enable", "base", "size"))
# With any of these, the lanes may hold the kernel in another form, or only a part of it.
_UNSEEN_FEATURES = (
    "common.elem_mult_mode",
    "common.winograd_1d",
    "ne.group_kernel_reuse",
    "ne.palette_enable",
    "ne.passthrough_enable",
    "ne.sparse_binary",
    "kernel_dma.aligned_coeff_size",
    "kernel_dma.bias_enable",
    "kernel_dma.master_group_reuse",
    "kernel_dma.palette_enable",
)
_UNSEEN_ABOVE_1 = ("common.kernel_depth", *(f"common.upsample_{axis}" for axis in "xyz"))
_KERNEL_COUNTS = (
    "common.out_channels",
    "common.in_channels",
    "common.kernel_height",
    "common.kernel_width",
    "common.num_groups",
)
CONVOLUTION_FIELDS = ("common.task_type", "ne.op_mode", "ne.kernel_mode")
TABLE_FIELDS = ("common.task_type", "ne.nonlinear_mode", "kernel_dma.lut_enable")
TABLE_BASES = ("kernel_dma.lut_base", "kernel_dma.lut_base_hi")
KERNEL_FIELDS = (
    *_UNSEEN_FEATURES,
    *_UNSEEN_ABOVE_1,
    *_KERNEL_COUNTS,
    *CONVOLUTION_FIELDS,
    *TABLE_FIELDS,
    "common.active_cores",
    "common.fill_lower_cores",
    "common.ocg_size",
    "common.stride_x",
    "common.stride_y",
    "common.unicast_enable",
    "ne.kernel_format",
    "ne.bias_enable",
    "ne.sparse_enable",
    "kernel_dma.master_sparse",
    "kernel_dma.kernel_ocg_stride",
    "kernel_dma.kernel_group_stride",
)


class Lane(NamedTuple):
    """One core's weight transfer, in bytes. `base` counts from the task's weight location."""

    core: int
    base: int
    size: int


class Kernel(NamedTuple):
    """A convolution's weights. `outputs` is per group, and `inputs` is what one output reads.

    The outputs are cut into tiles of `tile_size` channels, which are dealt to the cores in turn.
    A lane holds a look-up table if the task `has_table`, and then its tiles, group after group.
    With an `ocg_stride`, a lane is one tile long, and its later tiles lie that far apart.
    `unknown` is a field with which the layout is not known.
    """

    outputs: int
    inputs: int
    height: int
    width: int
    stride: tuple[int, int]
    groups: int
    element_type: str | None
    cores: int
    tile_size: int
    keeps_tile_size: bool
    has_bias: bool
    has_table: bool
    is_sparse: bool
    ocg_stride: int
    group_stride: int
    unknown: str | None

    @property
    def output_bytes(self) -> int:
        """The bytes of one output channel's bias and dense weights."""
        weights = self.inputs * self.height * self.width
        return self.has_bias * BIAS_BYTES + weights * ELEMENT_BYTES.get(self.element_type or "", 1)

    def group_bytes(self, core: int) -> int:
        """Return the bytes of a core's dense tiles in one group, padding included."""
        size = self.share(core)[1] * self.output_bytes
        return size + -size % LANE_LINE_BYTES

    def tiles(self, core: int) -> Iterator[range]:
        """Yield the output channels of each of a core's tiles. The last may have unused ones."""
        for starts, size in self.runs(core):
            yield from (range(start, start + size) for start in starts)

    def share(self, core: int) -> tuple[int, int]:
        """Return how many tiles a core has in each group, and how many channels those take."""
        runs = [(len(starts), len(starts) * size) for starts, size in self.runs(core)]
        return sum(tiles for tiles, _ in runs), sum(channels for _, channels in runs)

    def runs(self, core: int) -> Iterator[tuple[range, int]]:
        """Yield a core's tiles of each size. The size is halved when a round cannot be filled."""
        first, size = 0, self.tile_size
        while first < self.outputs:
            step = size * self.cores
            is_last = self.keeps_tile_size or size == 1
            end = self.outputs - (0 if is_last else (self.outputs - first) % step)
            yield range(first + core * size, end, step), size
            first, size = end, size // 2


def convolves(task: Descriptor) -> bool:
    """Return whether a task multiplies by weights. It reads CONVOLUTION_FIELDS."""
    on_cores = not task.get("common.task_type")
    return on_cores and task.label("ne.op_mode") == "conv" and not task.get("ne.kernel_mode")


def looks_up(task: Descriptor) -> bool:
    """Return whether a task's activation is a look-up table. It reads TABLE_FIELDS."""
    return not task.get("common.task_type") and task.label("ne.nonlinear_mode") == "lut"


@depends_on(KERNEL_FIELDS)
def kernel_of(task: Descriptor) -> Kernel | None:
    """Return the layout of a task's weights, or None if it is no convolution."""
    if not convolves(task):
        return None
    counts = {name: task.get(name) or 0 for name in _KERNEL_COUNTS}
    outputs, inputs, height, width, groups = counts.values()
    element_type, log2_cores = task.label("ne.kernel_format"), task.get("common.active_cores")
    is_unicast = bool(task.get("common.unicast_enable") and outputs)
    unknown = [
        *filter(task.get, _UNSEEN_FEATURES),
        *(name for name in _UNSEEN_ABOVE_1 if (task.get(name) or 1) > 1),
        *(name for name, count in counts.items() if not count),
        *["ne.kernel_format"] * (element_type not in ("uint8", "int8", "fp16")),
        *["common.unicast_enable"] * bool(is_unicast and inputs % outputs),
    ]
    return Kernel(
        outputs,
        inputs // outputs if is_unicast else inputs,
        height,
        width,
        (task.get("common.stride_y") or 1, task.get("common.stride_x") or 1),
        groups,
        element_type,
        cores=task.layout.schema.lane_count if log2_cores is None else 1 << log2_cores,
        tile_size=1 << (task.get("common.ocg_size") or 0),
        keeps_tile_size=bool(task.get("common.fill_lower_cores")),
        has_bias=bool(task.get("ne.bias_enable")),
        has_table=looks_up(task) and not task.get("kernel_dma.lut_enable"),
        is_sparse=bool(task.get("ne.sparse_enable") or task.get("kernel_dma.master_sparse")),
        ocg_stride=task.get("kernel_dma.kernel_ocg_stride") or 0,
        group_stride=task.get("kernel_dma.kernel_group_stride") or 0,
        unknown=next(iter(unknown), None),
    )


@depends_on(["kernel_dma.coeff_enable"])
def lane_cores(task: Descriptor) -> tuple[int, ...]:
    """Return the cores whose lanes are enabled."""
    cores = range(task.layout.schema.lane_count)
    return tuple(core for core in cores if task.get(f"kernel_dma.coeff_enable[{core}]"))


@depends_on(LANE_FIELDS)
def active_lanes(task: Descriptor) -> tuple[Lane, ...]:
    """Return the lanes that are enabled."""

    def read(name: str, core: int) -> int:
        return task.get(f"kernel_dma.coeff_{name}[{core}]") or 0

    return tuple(Lane(core, read("base", core), read("size", core)) for core in lane_cores(task))


@depends_on(["kernel_dma.kernel_ocg_stride"])
def _is_strided(task: Descriptor) -> bool:
    return bool(task.get("kernel_dma.kernel_ocg_stride"))


def lane_extents(task: Descriptor, lanes: tuple[Lane, ...]) -> tuple[Lane, ...]:
    """Return a task's lanes, each with the size that reaches to the end of its last tile."""
    kernel = kernel_of(task) if _is_strided(task) else None
    return _strided(lanes, kernel) if kernel and not kernel.unknown else lanes


@lru_cache(1 << 12)
def _strided(lanes: tuple[Lane, ...], kernel: Kernel) -> tuple[Lane, ...]:
    def reach(core: int) -> int:
        later_tiles = max(kernel.share(core)[0] - 1, 0)
        return later_tiles * kernel.ocg_stride + (kernel.groups - 1) * kernel.group_stride

    return tuple(lane._replace(size=lane.size + reach(lane.core)) for lane in lanes)


@lru_cache(1 << 12)
def lane_span(lanes: tuple[Lane, ...]) -> tuple[int, int]:
    """Return where the first of these lanes starts and where the last ends."""
    return min(lane.base for lane in lanes), max(lane.base + lane.size for lane in lanes)


def weight_source(task: Descriptor) -> tuple[int, int] | None:
    """Return the base slot that the lanes read from and the offset in it, if a slot is named."""
    return _source_reader(task.layout)(task)


@lru_cache(1 << 14)
def _source_reader(layout: Layout) -> Callable[[Descriptor], tuple[int, int] | None]:
    find = layout.schema.find
    base, base_hi = find("kernel_dma.kernel_base"), find("kernel_dma.kernel_base_hi")
    slot = layout.head_values.get(base.word.slot) if base else None

    def from_packet(task: Descriptor) -> tuple[int, int] | None:
        if base is None or slot is None:
            return None
        return slot, (task.read(base) or 0) + ((base_hi and task.read(base_hi)) or 0)

    def from_header(task: Descriptor) -> tuple[int, int] | None:
        enabled = task.get("header.kernel0_slot_enable")
        return (task.get("header.kernel0_slot") or 0, 0) if enabled else None

    return from_packet if base else from_header


@depends_on([*TABLE_FIELDS, *TABLE_BASES])
def table_source(task: Descriptor) -> tuple[int, int] | None:
    """Return the base slot and offset of a look-up table that has a transfer of its own."""
    if not (looks_up(task) and task.get("kernel_dma.lut_enable")):
        return None
    slot = task.get("kernel_dma.lut_base.slot")
    return None if slot is None else (slot, sum(task.get(name) or 0 for name in TABLE_BASES))
