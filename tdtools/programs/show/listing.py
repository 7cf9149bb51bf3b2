"""The result of `tasks`, which its views show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tdtools import notch
from tdtools.programs.operations.lanes import Lane
from tdtools.programs.operations.words import Signature
from tdtools.programs.program import Program, Task


class TaskSummary(NamedTuple):
    """What is listed of a task, apart from its index and layers. Many tasks have equal ones."""

    procedure: str
    signature: Signature
    lanes: tuple[Lane, ...]
    cycles: int | None

    @property
    def weight_format(self) -> str | None:
        return self.signature.weight_format if self.lanes else None


@dataclass(frozen=True, eq=False)
class Listing:
    """Some tasks of a program, and where they stand to the notch on `chip`, or else on the M3.

    It stores nothing per task, so that a long listing can be streamed.
    """

    program: Program
    tasks: Sequence[Task]
    chip: notch.Profile | None = None

    @cached_property
    def profile(self) -> notch.Profile:
        return notch.profile_for(self.chip)

    def summaries(self) -> Iterator[TaskSummary]:
        """Yield the summary of each of `tasks`."""
        for task in self.tasks:
            yield TaskSummary(
                task.procedure, task.op.signature, task.lanes, task.get("header.exe_cycles")
            )

    def notch_of(self, task: Task | TaskSummary) -> notch.Estimate | None:
        """Return the estimate for a task in the notch, or None for any other."""
        estimate = notch.estimate(task.lanes, self.profile) if task.lanes else None
        return estimate if estimate and estimate.severity else None

    @cached_property
    def consumed(self) -> set[int]:
        """The indices of the tasks whose results another task reads. This traces the flow."""
        sources = (source for task in self.program.tasks for source in task.sources)
        return {index for source in sources for index in source.known_producers}
