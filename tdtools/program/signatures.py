"""What a task does, in a user's words."""

from typing import NamedTuple

from tdtools.descriptors.descriptor import Descriptor, depends_on

UNKNOWN_OPERATION = "unknown"
_AXES = ("channels", "depth", "height", "width")
_OTHER_FIELDS = (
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
)


class Shape(NamedTuple):
    """A dimension is None if the task does not write it and no default is known."""

    channels: int | None
    depth: int | None
    height: int | None
    width: int | None

    def __str__(self) -> str:
        sizes = self if self.depth != 1 else (self.channels, self.height, self.width)
        return "x".join("?" if size is None else str(size) for size in sizes)


class Signature(NamedTuple):
    """A task's operation and the shapes that it works on. `activation` is a fused one."""

    operator: str
    activation: str | None
    input: Shape
    output: Shape
    weight_format: str

    @property
    def operation(self) -> str:
        return f"{self.operator} + {self.activation}" if self.activation else self.operator


@depends_on(
    [f"common.{side}_{axis}" for side in ("in", "out") for axis in _AXES] + [*_OTHER_FIELDS]
)
def signature_of(task: Descriptor) -> Signature:
    return Signature(
        *_operation(task), _shape(task, "in"), _shape(task, "out"), _weight_format(task)
    )


def _shape(task: Descriptor, side: str) -> Shape:
    shape = Shape(*(task.get(f"common.{side}_{axis}") for axis in _AXES))
    has_depth = f"common.{side}_depth" in task.layout.schema.values
    return shape if has_depth else shape._replace(depth=1)


def _named(task: Descriptor, name: str) -> str | None:
    """An enum's name, "op_mode 5" for a value without one, or None if it is not written."""
    number = task.get(name)
    return None if number is None else task.label(name) or f"{name.partition('.')[2]} {number}"


def _operation(task: Descriptor) -> tuple[str, str | None]:
    has_types = "common.task_type" in task.layout.schema.values
    kind = _named(task, "common.task_type") if has_types else "ne"
    if kind is None:
        return UNKNOWN_OPERATION, None
    if kind == "ne":
        return _core_operation(task)
    if kind.startswith(("pool", "reduce")):
        mode, noun = _named(task, "pe.pool_mode"), kind.partition("_")[0]
        return noun if mode in (None, "none") else f"{mode} {noun}", None
    if kind.startswith(("elementwise", "gain_offset")):
        operation = _named(task, "pe.operation")
        return f"elementwise {operation}" if operation else "elementwise", None
    return kind, None


def _core_operation(task: Descriptor) -> tuple[str, str | None]:
    mode, activation = _named(task, "ne.op_mode"), _named(task, "ne.nonlinear_mode")
    activation = None if activation == "none" else activation
    if mode == "bypass":
        return f"{activation} activation" if activation else "copy", None
    if mode == "conv" and task.label("ne.kernel_mode") == "kernel":
        mode += f" {task.get('common.kernel_height')}x{task.get('common.kernel_width')}"
    elif mode == "conv":
        mode = "unity conv"
    return (mode, activation) if mode else (UNKNOWN_OPERATION, None)


def _weight_format(task: Descriptor) -> str:
    name = _named(task, "ne.kernel_format") or "unknown"
    if task.get("ne.palette_enable"):
        name = f"{task.get('ne.palette_bits')}-bit palette of {name}"
    return f"sparse {name}" if task.get("ne.sparse_enable") else name
