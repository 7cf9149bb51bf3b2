"""What a task does in a user's words, and which weights it streams."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on
from tdtools.programs.descriptors.packets import Layout

UNKNOWN_OPERATION = "unknown"
LOOK_UP_TABLE = "look-up table"

_AXES = ("channels", "depth", "height", "width")
_FLOAT_CODES = {"fp16": "<e", "fp32": "<f"}

_SIZES = {side: tuple(f"common.{side}_{axis}" for axis in _AXES) for side in ("in", "out")}

SIZE_FIELDS = (*_SIZES["in"], *_SIZES["out"])
UPSAMPLE_FIELDS = ("common.upsample_x", "common.upsample_y")
SHAPE_FIELDS = (*SIZE_FIELDS, *UPSAMPLE_FIELDS, "common.task_type")
_OPERATION_FIELDS = (
    "common.task_type",
    "common.kernel_width",
    "common.kernel_height",
    "ne.op_mode",
    "ne.kernel_mode",
    "ne.nonlinear_mode",
    "ne.kernel_format",
    "ne.palette_enable",
    "ne.palette_bits",
    "ne.sparse_enable",
    "pe.pool_mode",
    "pe.operation",
    "pe.condition",
    "pe.second_source",
    "pe.post_function",
    "pe.bias",
    "pe.scale",
    "pe.pre_scale",
    "pe.final_scale",
)


class Lane(NamedTuple):
    """One core's weight transfer, in bytes. `base` counts from the task's weight location."""

    core: int
    base: int
    size: int


class Shape(NamedTuple):
    """A tensor's dimensions. One is None if the task does not write it and no default is known."""

    channels: int | None
    depth: int | None
    height: int | None
    width: int | None

    def __str__(self) -> str:
        sizes = self if self.depth != 1 else (self.channels, self.height, self.width)
        return "x".join("?" if size is None else str(size) for size in sizes)


class Signature(NamedTuple):
    """A task's operation and the shapes of each of its groups. `activation` is a fused one."""

    operator: str
    activation: str | None
    input: Shape
    output: Shape
    weight_format: str
    groups: int | None = 1

    @property
    def operation(self) -> str:
        """The operation as the commands print it, such as "conv 3x3 + relu, 4 groups"."""
        text = f"{self.operator} + {self.activation}" if self.activation else self.operator
        return f"{text}, {self.groups} groups" if (self.groups or 1) > 1 else text


@depends_on([*SHAPE_FIELDS, *_OPERATION_FIELDS, "common.num_groups"])
def signature_of(task: Descriptor) -> Signature:
    """Return what a task does."""
    groups = task.get("common.num_groups")
    return Signature(*_operation(task), *task_shapes(task), _weight_format(task), groups)


def task_shapes(task: Descriptor) -> tuple[Shape, Shape]:
    """Return the shapes that go in and come out, after any upsampling or reduction."""
    channels, depth, height, width = _shape(task, "out")
    height = height and height * (task.get("common.upsample_y") or 1)
    width = width and width * (task.get("common.upsample_x") or 1)
    reduces = (task.label("common.task_type") or "").startswith("reduce")
    return _shape(task, "in"), Shape(channels, depth, height, 1 if reduces else width)


def upsamples(task: Descriptor) -> bool:
    """Return whether a task upsamples its rows or columns."""
    return any((task.get(name) or 1) > 1 for name in UPSAMPLE_FIELDS)


def _shape(task: Descriptor, side: str) -> Shape:
    shape = Shape(*map(task.get, _SIZES[side]))
    has_depth = f"common.{side}_depth" in task.layout.schema.values
    return shape if has_depth else shape._replace(depth=1)


def _enum_name(task: Descriptor, name: str) -> str | None:
    """Return an enum's name, "op_mode 5" for a value without one, or None if it is not written."""
    number = task.get(name)
    return None if number is None else task.label(name) or f"{name.partition('.')[2]} {number}"


def _option(task: Descriptor, name: str) -> str | None:
    """Return an enum's name, or None if it is "none" or not written."""
    option = _enum_name(task, name)
    return None if option == "none" else option


def _float(task: Descriptor, name: str, neutral: float) -> float:
    """Return a floating-point field's value, or `neutral` if it is not written."""
    value, bits = task.layout.schema.find(name), task.get(name)
    code = value and _FLOAT_CODES.get(value.field.unit)
    if bits is None or not code:
        return neutral
    return float(struct.unpack_from(code, bits.to_bytes(8, "little"))[0])


@depends_on(_OPERATION_FIELDS)
def _operation(task: Descriptor) -> tuple[str, str | None]:
    """Return the operator, and the activation that is fused with it."""
    has_types = "common.task_type" in task.layout.schema.values
    kind = _enum_name(task, "common.task_type") if has_types else "ne"
    if kind is None:
        return UNKNOWN_OPERATION, None
    if kind == "ne":
        return _core_operation(task)
    activation = _option(task, "pe.post_function")
    if kind.startswith(("pool", "reduce")):
        mode, noun = _option(task, "pe.pool_mode"), kind.partition("_")[0]
        return f"{mode} {noun}" if mode else noun, activation
    if kind.startswith(("elementwise", "gain_offset")):
        steps = _unary_steps(task) if kind == "elementwise_unary" else _binary_steps(task)
        return f"elementwise {' + '.join(steps)}".rstrip(), activation
    return kind, None


def _core_operation(task: Descriptor) -> tuple[str, str | None]:
    mode, activation = _enum_name(task, "ne.op_mode"), _option(task, "ne.nonlinear_mode")
    if mode == "bypass":
        return f"{activation} activation" if activation else "copy", None
    if mode == "conv" and task.label("ne.kernel_mode") == "kernel":
        mode += f" {task.get('common.kernel_height')}x{task.get('common.kernel_width')}"
    elif mode == "conv":
        mode = "unity conv"
    return (mode, activation) if mode else (UNKNOWN_OPERATION, None)


def _unary_steps(task: Descriptor) -> list[str]:
    """Return what is done to a lone source. Its operation is add, but there is nothing to add."""
    operation = _enum_name(task, "pe.operation")
    steps = [] if operation in (None, "add") else [str(operation)]
    return steps + _finishing_steps(task, _float(task, "pe.scale", 1)) or ["copy"]


def _binary_steps(task: Descriptor) -> list[str]:
    """Return how two sources are combined. Subtracting and averaging are kinds of add."""
    operation = _enum_name(task, "pe.operation")
    if operation is None:
        return []
    scale, pre_scale = _float(task, "pe.scale", 1), _float(task, "pe.pre_scale", 1)
    negated = task.label("pe.second_source") == "negated_src2"
    if operation == "add" and (pre_scale, negated) in ((-1, False), (1, True)):
        operation = "sub"
    elif pre_scale != 1 or negated:
        operation = f"weighted {operation}"
    elif operation == "add" and scale == 0.5:
        operation, scale = "average", 1
    return [operation, *_finishing_steps(task, scale)]


def _finishing_steps(task: Descriptor, scale: float) -> list[str]:
    scale *= _float(task, "pe.final_scale", 1)
    steps = (
        _option(task, "pe.condition"),
        {1.0: None, -1.0: "negate"}.get(scale, "scale"),
        "bias" if _float(task, "pe.bias", 0) else None,
    )
    return [step for step in steps if step]


@depends_on(_OPERATION_FIELDS)
def _weight_format(task: Descriptor) -> str:
    has_no_kernel = task.label("ne.op_mode") == "bypass" or task.label("ne.kernel_mode") == "unity"
    if has_no_kernel and task.label("ne.nonlinear_mode") == "lut":
        return LOOK_UP_TABLE
    name = _enum_name(task, "ne.kernel_format") or "unknown"
    if task.get("ne.palette_enable"):
        name = f"{task.get('ne.palette_bits')}-bit palette of {name}"
    return f"sparse {name}" if task.get("ne.sparse_enable") else name


@depends_on(["kernel_dma.coeff_enable"])
def lane_cores(task: Descriptor) -> tuple[int, ...]:
    """Return the cores whose lanes are enabled."""
    cores = range(task.layout.schema.lane_count)
    return tuple(core for core in cores if task.get(f"kernel_dma.coeff_enable[{core}]"))


@depends_on(f"kernel_dma.coeff_{name}" for name in ("enable", "base", "size"))
def active_lanes(task: Descriptor) -> tuple[Lane, ...]:
    """Return the lanes that are enabled."""

    def read(name: str, core: int) -> int:
        return task.get(f"kernel_dma.coeff_{name}[{core}]") or 0

    return tuple(Lane(core, read("base", core), read("size", core)) for core in lane_cores(task))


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
