"""Rules about the registers that a task writes."""

from collections.abc import Iterator

from tdtools import wording
from tdtools.linting.rules import Problem, rule
from tdtools.program.tasks import Task


@rule("unknown-register", severity="warning", default=False)
def unknown_register(task: Task) -> Iterator[Problem]:
    """A task writes an address that the register map does not name.

    What goes wrong: Nothing need be wrong with the program, but tdtools can show such a register
    only as a word. It is for those who extend the maps, so it runs only when selected.

    Evidence: Every real h13 task seen writes ten such addresses; no real task from h14 on does.

    Example: An h13 task writes 0x13840, which dump and diff show as unknown.0x13840.

    Fix: Name the register in a file of your own, and pass that with --schema.
    """
    if addresses := task.unknown_addresses:
        yield Problem(
            f"writes to {wording.count(len(addresses), 'unknown register')}:"
            f" {', '.join(map(hex, addresses))}. Name them in a --schema file.",
            data={"addresses": list(addresses)},
        )
