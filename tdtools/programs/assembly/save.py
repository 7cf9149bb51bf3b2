"""Writes an image as the container that a file's name asks for, and checks what it wrote."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tdtools.errors import BuildError, FormatError
from tdtools.files import Input
from tdtools.programs import containers
from tdtools.programs.containers.hwx.write import is_built
from tdtools.programs.containers.image import Image
from tdtools.programs.lint.engine import validity_findings
from tdtools.programs.lint.rule import Finding
from tdtools.programs.load import decode, reopener, require_complete
from tdtools.programs.program import Program
from tdtools.programs.registers.catalog import catalog
from tdtools.saving import writing


@dataclass(frozen=True)
class Written:
    """A program that was written, with its validity findings.

    `warnings` say what was left out. For assembly text, `embedded` has the files that it names, and
    `lines` says where each task begins.
    """

    program: Program
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...] = ()
    embedded: tuple[Path, ...] = ()
    lines: Sequence[int] = field(default=(), repr=False)


def save(
    image: Image, output: Path, inputs: Sequence[Input], overlays: Sequence[str | os.PathLike[str]]
) -> Written:
    """Write an image, and empty it. Raises BuildError if it does not fit the container."""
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
        findings = tuple(validity_findings(program))
    warnings = []
    if any(not region.content for region in weights):
        warnings.append(f"{output} has no weights, since its source has only their size")
    elif weights and not container and image.schema.framing == "packed":
        warnings.append(f"{output} has no weights, since a bare {target} stream cannot hold any")
    return Written(replace(program, reopen=reopener(output)), findings, tuple(warnings))
