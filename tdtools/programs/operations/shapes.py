"""The shapes that go into a task and come out of it."""

from typing import NamedTuple

from tdtools.programs.descriptors.descriptor import Descriptor, depends_on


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


_SIZES = {side: tuple(f"common.{side}_{axis}" for axis in Shape._fields) for side in ("in", "out")}
COUNT_FIELDS = (*_SIZES["in"], *_SIZES["out"], "common.num_groups")
SHAPE_FIELDS = (*COUNT_FIELDS, "common.upsample_x", "common.upsample_y", "common.task_type")


@depends_on(SHAPE_FIELDS)
def shapes_of(task: Descriptor) -> tuple[Shape, Shape, int | None]:
    """Return a group's input, its output after any upsampling or reduction, and the groups."""
    source, groups = _shape(task, "in"), task.get("common.num_groups")
    if (task.label("common.task_type") or "").startswith("reduce"):
        return source, Shape(source.channels, 1, 1, 1), groups  # whatever the output's fields say
    channels, depth, height, width = _shape(task, "out")
    across, down = task.get("common.upsample_x") or 1, task.get("common.upsample_y") or 1
    return (
        source,
        Shape(channels, depth, height and height * down, width and width * across),
        groups,
    )


def _shape(task: Descriptor, side: str) -> Shape:
    channels, depth, height, width = map(task.get, _SIZES[side])
    has_depth = f"common.{side}_depth" in task.layout.schema.values
    return Shape(channels, depth if has_depth else 1, height, width)
