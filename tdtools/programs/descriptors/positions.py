"""The values of a task that follow from its position in a stream."""

from functools import cache, lru_cache

from tdtools.programs.registers.fields import FieldRef
from tdtools.programs.registers.maps import RegisterMap

# These say where a task ends and the next begins.
FRAMING_FIELDS = ("header.task_size", "header.next_size", "header.next_pointer")
# The events that only a stream's first task logs, and those that only its last does.
OPENING_EVENTS = {"header.log_events": 0x08, "header.debug_log_events": 0x68}
CLOSING_EVENTS = {"header.log_events": 0x22, "header.debug_log_events": 0x6A}


@cache
def last_flag(schema: RegisterMap) -> FieldRef | None:
    """Return the field that only a stream's last task sets."""
    return schema.find("header.end_of_network") or schema.find("kernel_dma.master_last_task")


@lru_cache(1 << 12)
def tag_offset(ref: FieldRef) -> int | None:
    """Return what a field adds to its task's id, if it is a tag that follows the id."""
    name = ref.field.name
    return 1 if name == "master_tag" else 0 if name.endswith("user_tag") else None
