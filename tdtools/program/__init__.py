"""What library users hold: a Program, its Procedures and their Tasks."""

from dataclasses import dataclass, field

from tdtools.containers.buffers import Section, Tensor
from tdtools.descriptors.generations import Schema
from tdtools.errors import FormatError
from tdtools.program.reopening import Reopen
from tdtools.program.tasks import Task, join_streams


@dataclass(frozen=True, eq=False)
class Procedure:
    """One function of a model."""

    name: str
    tasks: tuple[Task, ...] = field(repr=False)

    def __post_init__(self) -> None:
        join_streams(self.tasks)


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A decoded file. `errors` is empty, unless it came from an IncompleteError."""

    path: str
    schema: Schema
    tasks: tuple[Task, ...]
    procedures: tuple[Procedure, ...]
    tensors: tuple[Tensor, ...] = ()
    sections: tuple[Section, ...] = ()
    compiler: str | None = None
    flags: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    errors: tuple[FormatError, ...] = ()
    container: str = "hwx"
    reopen: Reopen | None = None

    def __repr__(self) -> str:
        return f"<Program {self.path!r}: {self.target}, {len(self.tasks)} tasks>"

    @property
    def target(self) -> str:
        """The name of the generation, such as "h15"."""
        return self.schema.target

    @property
    def weight_bytes(self) -> int | None:
        """The size of the weight sections, or None for a bare stream."""
        sizes = [section.size for section in self.sections if section.holds_weights]
        return sum(sizes) if self.sections else None


class IncompleteError(FormatError):
    """A file that could be decoded only in part. `program` has the tasks that were found."""

    program: Program
