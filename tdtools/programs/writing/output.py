"""Delivers a new program to a path, to a binary file or only to the caller, and reads it back."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Literal, NamedTuple, get_args

from tdtools.errors import UsageError
from tdtools.files import UNNAMED, Input, kept_open, name_of
from tdtools.programs import containers
from tdtools.programs.containers import Container
from tdtools.programs.descriptors.generations import Schema
from tdtools.programs.load import decode, reopener
from tdtools.programs.program import Program
from tdtools.saving import OutputKind, write_stream, writing

Output = str | os.PathLike[str] | IO[bytes] | None
ContainerName = Literal["hwx", "anec", "raw"]

_CONTAINERS: dict[str, Container | None] = {"hwx": containers.hwx, "anec": containers.anec}
_IN_MEMORY_BYTES = 64 << 20


@dataclass(frozen=True)
class WrittenFile:
    """A program that was written. It keeps its weights, wherever it went."""

    program: Program

    @property
    def data(self) -> bytes:
        """The bytes of the file."""
        return self.program.data


def chosen_container(output: Output, name: ContainerName | None) -> Container | None:
    """Return the container of a name, or else of a path's suffix, or else that of a .hwx."""
    if name not in (None, *get_args(ContainerName)):
        raise UsageError(f'container must be "hwx", "anec" or "raw", not {name!r}')
    if name:
        return _CONTAINERS.get(name)
    named = None if output is None else containers.named(Path(name_of(output)))
    return named if isinstance(output, str | os.PathLike) else named or containers.hwx


def own_container(program: Program, name: ContainerName | None) -> Container | None:
    """Return a program's container, which a copy keeps. Raises UsageError if `name` is another."""
    own = _CONTAINERS.get(program.container)
    if name and chosen_container(None, name) is not own:
        raise UsageError(f"{program.path}: a copy keeps its container; `convert` makes an .anec")
    return own


class Form(NamedTuple):
    """What a new file is. A bare stream has no `container`."""

    container: Container | None
    schema: Schema
    first_task_bytes: int

    @property
    def raw(self) -> str | None:
        """How to read it back. Through h13, constants could pass for more of the first task."""
        size = f":{self.first_task_bytes}" if self.schema.framing == "linked" else ""
        return None if self.container else self.schema.target + size


def write_program(
    output: Output,
    form: Form,
    fill: Callable[[IO[bytes]], object],
    inputs: Sequence[Input],
    check: Callable[[Program], object] = id,
    kind: OutputKind | None = None,
) -> Program:
    """Have `fill` write a program, and return it as it is read back.

    Nothing reaches `output` if `check` raises. A path may replace a file of this `kind`, which is
    by default that of the container, but none of `inputs`.
    """
    known = form.schema.catalog

    def checked(draft: IO[bytes]) -> tuple[Program, Input]:
        fill(draft)
        file = Input(UNNAMED if output is None else name_of(output), draft, None)
        program = decode(file, known, form.raw, form.schema.target)
        check(program)
        return program, file

    if isinstance(output, str | os.PathLike):
        kind = kind or containers.output_kind(form.container, known)
        with writing(Path(output), kind, inputs) as draft:
            program, _ = checked(draft)
        return replace(program, reopen=reopener(Path(output)))
    with ExitStack() as stack:
        program, file = checked(stack.enter_context(SpooledTemporaryFile(_IN_MEMORY_BYTES)))
        if output is not None:
            write_stream(output, file.chunks(0, file.size()), inputs)
        if file.size() <= _IN_MEMORY_BYTES:  # a spooled file goes to disk once its status is asked
            file = Input(file.name, io.BytesIO(file.read(0, file.size())), None)
            stack.close()
        return replace(program, reopen=kept_open(file, stack))


def write_copy(
    program: Program,
    file: Input,
    output: Output,
    container: ContainerName | None,
    fill: Callable[[IO[bytes]], object],
    check: Callable[[Program], object] = id,
) -> Program:
    """Do the same for a changed copy of a program, whose `file` is open."""
    form = Form(own_container(program, container), program.schema, program.tasks[0].size)
    return write_program(output, form, fill, [file], check)
