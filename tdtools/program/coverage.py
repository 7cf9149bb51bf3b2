"""Notices a register map that does not fit a file, as when a new chip has moved a block."""

from collections import Counter
from collections.abc import Iterable

from tdtools import wording
from tdtools.program.tasks import Task, descriptor_of

# The enable words of 16 lanes could hide among this many. Real tasks have at most ten.
_MANY_UNKNOWN = 16


def check_map_fits(tasks: Iterable[Task]) -> str | None:
    """Return a warning if tasks write mostly unknown registers, which may hide their lanes."""
    layouts = Counter(descriptor_of(task).layout for task in tasks)
    strange = {
        layout: count
        for layout, count in layouts.items()
        if len(layout.unknown_addresses) >= max(_MANY_UNKNOWN, len(layout.writes) // 2)
    }
    if not strange:
        return None
    return (
        f"the register map of {next(iter(strange)).schema.target} does not fit it: in"
        f" {wording.count(sum(strange.values()), 'task')} most registers are unknown, so lanes may"
        " be missed"
    )
