"""What a task does, in a user's words."""

from math import isclose, prod
from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on

UNKNOWN_OPERATION = "unknown"
LOOK_UP_TABLE = "look-up table"

_AXES = ("channels", "depth", "height", "width")

_SIZES = {side: tuple(f"common.{side}_{axis}" for axis in _AXES) for side in ("in", "out")}

SIZE_FIELDS = (*_SIZES["in"], *_SIZES["out"])
UPSAMPLE_FIELDS = ("common.upsample_x", "common.upsample_y")
SHAPE_FIELDS = (*SIZE_FIELDS, *UPSAMPLE_FIELDS, "common.task_type")
_OPERATION_FIELDS = (
    *SIZE_FIELDS,
    "common.task_type",
    "common.num_groups",
    "common.unicast_enable",
    "common.kernel_width",
    "common.kernel_height",
    "ne.op_mode",
    "ne.kernel_mode",
    "ne.nonlinear_mode",
    "ne.kernel_format",
    "ne.palette_enable",
    "ne.palette_bits",
    "ne.post_scale",
    "ne.sparse_enable",
    "pe.pool_mode",
    "pe.operation",
    "pe.condition",
    "pe.first_source",
    "pe.second_source",
    "pe.post_function",
    "pe.bias",
    "pe.scale",
    "pe.pre_scale",
    "pe.final_scale",
)


class Shape(NamedTuple):
    """A tensor's dimensions. One is None if the task does not write it and no default is known."""

    channels: int | None
    depth: int | None
    height: int | None
    width: int | None

    def __str__(self) -> str:
        channels, depth, height, width = self
        text = (
            f"{channels}x{height}x{width}" if depth == 1 else f"{channels}x{depth}x{height}x{width}"
        )
        return text.replace("None", "?")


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


@depends_on([*SHAPE_FIELDS, *_OPERATION_FIELDS])
def signature_of(task: Descriptor) -> Signature:
    """Return what a task does."""
    groups = task.get("common.num_groups")
    return Signature(*_operation(task), *task_shapes(task), _weight_format(task), groups)


def task_shapes(task: Descriptor) -> tuple[Shape, Shape]:
    """Return the shapes that go in and come out, after any upsampling or reduction."""
    source = _shape(task, "in")
    if reduces(task):  # whatever its output's registers say
        return source, Shape(source.channels, 1, 1, 1)
    result = _shape(task, "out")
    across, down = task.get("common.upsample_x") or 1, task.get("common.upsample_y") or 1
    if across == down == 1:
        return source, result
    channels, depth, height, width = result
    return source, Shape(channels, depth, height and height * down, width and width * across)


def reduces(task: Descriptor) -> bool:
    """Return whether a task collapses its depth, height and width."""
    return (task.label("common.task_type") or "").startswith("reduce")


def upsamples(task: Descriptor) -> bool:
    """Return whether a task upsamples its rows or columns."""
    return any((task.get(name) or 1) > 1 for name in UPSAMPLE_FIELDS)


def _shape(task: Descriptor, side: str) -> Shape:
    shape = Shape._make(map(task.get, _SIZES[side]))
    lacks_depth = shape.depth is None and f"common.{side}_depth" not in task.layout.schema.values
    return shape._replace(depth=1) if lacks_depth else shape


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
    number = task.get_float(name)
    return neutral if number is None else number


def _operation(task: Descriptor) -> tuple[str, str | None]:
    """Return the operator, and the activation that is fused with it."""
    has_types = "common.task_type" in task.layout.schema.values
    kind = _enum_name(task, "common.task_type") if has_types else "ne"
    if kind is None:
        return UNKNOWN_OPERATION, None
    if kind == "ne":
        return _core_operation(task)
    activation = _option(task, "pe.post_function")
    if kind == "pool":
        return f"{_enum_name(task, 'pe.pool_mode')} pool" if task.get(
            "pe.pool_mode"
        ) else kind, activation
    if reduces(task):
        return _reduction(task), activation
    if kind == "gain_offset":
        return " + ".join(["gain and offset", *_finishing_steps(task, _scale(task))]), activation
    if kind.startswith("elementwise"):
        return f"elementwise {' + '.join(_steps(task) or ['copy'])}", activation
    return kind, None


def _core_operation(task: Descriptor) -> tuple[str, str | None]:
    mode, activation = _enum_name(task, "ne.op_mode"), _option(task, "ne.nonlinear_mode")
    if mode == "bypass":
        return f"{activation} activation" if activation else "copy", None
    if mode == "conv" and task.label("ne.kernel_mode") == "kernel":
        kind = "grouped " if (task.get("common.num_groups") or 1) > 1 else ""
        kind = "depthwise " if task.get("common.unicast_enable") else kind
        mode = f"{kind}conv {task.get('common.kernel_height')}x{task.get('common.kernel_width')}"
    elif mode == "conv":
        mode = _unity_operation(task)
    elif mode == "max" and task.get("common.unicast_enable"):
        mode = "channel max"
    return (mode, activation) if mode else (UNKNOWN_OPERATION, None)


def _unity_operation(task: Descriptor) -> str:
    """Return what a convolution does whose weights are all one."""
    inputs, outputs = task.get("common.in_channels") or 0, task.get("common.out_channels") or 1
    count = inputs // outputs if task.get("common.unicast_enable") else inputs
    if count <= 1 or any(task.get(f"common.kernel_{side}") != 1 for side in ("height", "width")):
        return "unity conv"
    return f"channel {'mean' if _averages(_float(task, 'ne.post_scale', 1), count) else 'sum'}"


def _averages(scale: float, count: int) -> bool:
    """Return whether a scale turns a sum into a mean. Apple's compiler rounds some to fp16."""
    return count > 1 and isclose(scale * count, 1, rel_tol=1e-3)


def _reduction(task: Descriptor) -> str:
    """Return a reduction in words. A sum that is divided by its count is a mean."""
    mode, steps = _enum_name(task, "pe.pool_mode"), _steps(task)
    count = prod(size or 0 for size in _shape(task, "in")[1:])
    final_scale = _float(task, "pe.final_scale", 1)
    if mode == "sum" and _averages(final_scale, count):
        mode, final_scale = "mean", 1
    text = f"{mode} reduce" if mode else "reduce"
    text += f" of {' + '.join(steps)}" if steps else ""
    return text if final_scale == 1 else f"{text}, scaled"


def _steps(task: Descriptor) -> list[str]:
    """Return what the pe block does to each element. Subtracting and averaging are kinds of add."""
    operation, scale = _enum_name(task, "pe.operation"), _float(task, "pe.scale", 1)
    first = _float(task, "pe.pre_scale", 1) * (-1 if task.get("pe.first_source") else 1)
    second = -1 if task.label("pe.second_source") == "negated_src2" else 1
    if (task.label("common.task_type") or "").endswith("unary"):
        if operation in (None, "add"):  # there is nothing to add
            return _finishing_steps(task, _scale(task))
        operation = "squares" if operation == "sum_square" else operation
        operation = operation if first == 1 else f"weighted {operation}"
    elif operation in ("add", "sum_square") and {first, second} == {1, -1}:
        operation = "sub" if operation == "add" else "squared differences"
    elif operation and (first, second) != (1, 1):
        operation = f"weighted {operation}"
    elif operation == "add" and scale == 0.5:
        operation, scale = "average", 1
    return [operation or "operation", *_finishing_steps(task, scale)]


def _scale(task: Descriptor) -> float:
    return _float(task, "pe.scale", 1) * _float(task, "pe.pre_scale", 1)


def _finishing_steps(task: Descriptor, scale: float) -> list[str]:
    scale *= 1 if reduces(task) else _float(task, "pe.final_scale", 1)
    steps = (
        _option(task, "pe.condition"),
        {1.0: None, -1.0: "negate"}.get(scale, "scale"),
        "bias" if _float(task, "pe.bias", 0) else None,
    )
    return [step for step in steps if step]


def _weight_format(task: Descriptor) -> str:
    has_no_kernel = task.label("ne.op_mode") == "bypass" or task.label("ne.kernel_mode") == "unity"
    if has_no_kernel and task.label("ne.nonlinear_mode") == "lut":
        return LOOK_UP_TABLE
    name = _enum_name(task, "ne.kernel_format") or "unknown"
    if task.get("ne.palette_enable"):
        name = f"{task.get('ne.palette_bits')}-bit palette of {name}"
    return f"sparse {name}" if task.get("ne.sparse_enable") else name
