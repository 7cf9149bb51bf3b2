"""Writes an image as the container that a file's name asks for, and checks what it wrote."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tdtools.errors import BuildError, FormatError
from tdtools.files import Input
from tdtools.programs import containers
from tdtools.programs.containers import Container
from tdtools.programs.containers.contents import Tensor
from tdtools.programs.containers.hwx.write import is_built
from tdtools.programs.containers.image import Image
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.lint.rule import Finding
from tdtools.programs.lint.rules import partly_checked
from tdtools.programs.load import require_complete
from tdtools.programs.program import Program, buffers_of
from tdtools.programs.writing.output import Form, Output, WrittenFile, write_program
from tdtools.programs.writing.ports import Port, ports_of, why_needed, why_refused


class LostTensorError(BuildError):
    """A tensor that would not be the same in the file."""

    def __init__(self, cause: str, tensor: Tensor) -> None:
        super().__init__(cause)
        self.tensor = tensor


@dataclass(frozen=True)
class Written(WrittenFile):
    """A program that was written, with its validity findings.

    `warnings` say what was left out. An .anec from h14 on has the `ports` of the M2's loader, and
    `needs_ports` says why that needs them, if it does. For assembly text, `embedded` has the files
    that it names, and `lines` says where each task begins.
    """

    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    needs_ports: str | None = None
    embedded: tuple[Path, ...] = ()
    lines: Sequence[int] = field(default=(), repr=False)

    @property
    def not_fully_checked(self) -> dict[str, list[int]]:
        """The tasks that the rules could not judge in full, by the reason."""
        return partly_checked(self.program)


def save(
    image: Image,
    output: Output,
    container: Container | None,
    inputs: Sequence[Input],
    check: Callable[[Program, Sequence[Finding]], None] = lambda *_: None,
) -> Written:
    """Write an image, and empty it. Raises BuildError if it does not fit the container.

    `check` sees the program and its findings before the output does, and may raise.
    """
    schema, findings = image.schema, list[Finding]()
    tensors = {each.slot: each.tensor for each in image.bindings if each.tensor}
    weights = [region for region in image.regions if region.place == "weights" and region.size]
    form = Form(container, schema, len(image.streams[0].tasks[0]))
    kind = containers.output_kind(container, schema.catalog)
    if container is containers.hwx:  # one of Apple's has symbols and relocations, which ours lack
        kind = kind._replace(what="a .hwx that tdtools wrote", recognises=is_built)

    def fill(draft: IO[bytes]) -> None:
        containers.write(image, container, draft)
        image.streams = ()  # reading the file back takes as much memory again

    def check_all(program: Program) -> None:
        if require_complete(program).anec:
            _check_tensors_kept(tensors, program)
        findings.extend(validity_findings(program))
        check(program, findings)

    try:
        program = write_program(output, form, fill, inputs, check_all, kind)
    except FormatError as error:
        raise BuildError(f"the result could not be read back: {error.message}") from None
    ports, warnings = ports_of(program, {slot: each.name for slot, each in tensors.items()}), []
    if ports and (reason := why_refused(program, ports)):
        warnings.append(f"the M2's loader would refuse {program.path}: {reason}")
        ports = ()
    if any(not region.content for region in weights):
        warnings.append("the result has no weights, since its source has only their size")
    elif weights and not container and schema.framing == "packed":
        cause = f"since a bare {schema.target} stream cannot hold any"
        warnings.append(f"the result has no weights, {cause}")
    needs_ports = why_needed(program, ports) if ports else None
    return Written(program, tuple(findings), tuple(warnings), ports, needs_ports)


def _check_tensors_kept(tensors: Mapping[int | None, Tensor], program: Program) -> None:
    """Raise unless an .anec gives each tensor's elements back, though its header has no types."""
    for slot, buffer in buffers_of(program.tasks[0]).items():
        if (given := tensors.get(slot)) and (kept := buffer.tensor):
            meant, found = (
                f"{e.element_type} in steps of {e.strides[-1]} bytes" for e in (given, kept)
            )
            if meant != found:
                cause = (
                    f"an .anec has no types, so {given.name}, which is {meant}, would be {found}"
                )
                raise LostTensorError(f"{cause}; give it the type that its tasks use", given)
