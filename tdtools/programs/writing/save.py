"""Writes an image as the container that a file's name asks for, and checks what it wrote."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from tdtools.errors import BuildError, FormatError
from tdtools.files import Input
from tdtools.programs import containers
from tdtools.programs.containers.contents import Tensor
from tdtools.programs.containers.hwx.write import is_built
from tdtools.programs.containers.image import Image
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.lint.rule import Finding
from tdtools.programs.lint.rules import partly_checked
from tdtools.programs.load import decode, reopener, require_complete
from tdtools.programs.program import Program, buffers_of
from tdtools.programs.registers.catalog import catalog
from tdtools.programs.writing.ports import Port, ports_of, why_needed, why_refused
from tdtools.saving import writing


class LostTensorError(BuildError):
    """A tensor that would not be the same in the file."""

    def __init__(self, cause: str, tensor: Tensor) -> None:
        super().__init__(cause)
        self.tensor = tensor


@dataclass(frozen=True)
class Written:
    """A program that was written, with its validity findings.

    `not_fully_checked` has the tasks that the rules could not judge, by the reason. `warnings` say
    what was left out. An .anec from h14 on has the `ports` of the M2's loader, and `needs_ports`
    says why that needs them, if it does. For assembly text, `embedded` has the files that it names,
    and `lines` says where each task begins.
    """

    program: Program
    findings: tuple[Finding, ...]
    not_fully_checked: Mapping[str, Sequence[int]]
    warnings: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    needs_ports: str | None = None
    embedded: tuple[Path, ...] = ()
    lines: Sequence[int] = field(default=(), repr=False)


def save(
    image: Image,
    output: Path,
    inputs: Sequence[Input],
    overlays: Sequence[str | os.PathLike[str]],
    check: Callable[[Program], None] = lambda program: None,
) -> Written:
    """Write an image, and empty it. Raises BuildError if it does not fit the container.

    `check` sees the program before its file appears, and may raise.
    """
    tensors = {each.slot: each.tensor for each in image.bindings if each.tensor}
    container, target = containers.named(output), image.schema.target
    raw = None if container else target
    if raw and image.schema.framing == "linked":  # constants could pass for more packets
        raw += f":{len(image.streams[0].tasks[0])}"
    weights = [region for region in image.regions if region.place == "weights" and region.size]
    kind = containers.output_kind(container, catalog(overlays))
    if container is containers.hwx:  # one of Apple's has symbols and relocations, which ours lack
        kind = kind._replace(what="a .hwx that tdtools wrote", recognises=is_built)
    with writing(output, kind, inputs) as draft:
        containers.write(image, container, draft)
        image.streams = ()  # reading the file back takes as much memory again
        try:
            file = Input(str(output), draft, None)
            program = require_complete(decode(file, raw=raw, target=target, schema=overlays))
        except FormatError as error:
            raise BuildError(f"the result could not be read back: {error.message}") from None
        if program.anec:
            _check_tensors_kept(tensors, program)
        check(program)
        findings = tuple(validity_findings(replace(program, reopen=lambda: nullcontext(file))))
    ports, warnings = ports_of(program, {slot: each.name for slot, each in tensors.items()}), []
    if ports and (reason := why_refused(program, ports)):
        warnings.append(f"the M2's loader would refuse {output}: {reason}")
    if any(not region.content for region in weights):
        warnings.append(f"{output} has no weights, since its source has only their size")
    elif weights and not container and image.schema.framing == "packed":
        warnings.append(f"{output} has no weights, since a bare {target} stream cannot hold any")
    return Written(
        replace(program, reopen=reopener(output)),
        findings,
        partly_checked(program),
        tuple(warnings),
        ports,
        why_needed(program, ports) if ports else None,
    )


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
