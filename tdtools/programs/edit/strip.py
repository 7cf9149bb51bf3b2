"""Copies a program without its weights."""

from functools import partial

from tdtools.errors import FormatError
from tdtools.files import Source
from tdtools.filetypes import RAW_ADVICE
from tdtools.programs import containers
from tdtools.programs.load import opened
from tdtools.programs.program import Program
from tdtools.programs.registers.catalog import Overlays
from tdtools.programs.writing.output import ContainerName, Output, WrittenFile, write_copy


def strip(
    source: Source | Program,
    output: Output = None,
    *,
    container: ContainerName | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> WrittenFile:
    """Write a copy of a program without its weights. It diffs and lints as the original does."""
    try:
        with opened(source, target=target, schema=schema) as (program, file):
            fill = partial(containers.container_of(file).copy_without_weights, file)
            return WrittenFile(write_copy(program, file, output, container, fill))
    except FormatError as error:
        error.cause = error.cause.replace(RAW_ADVICE, "a bare task stream cannot be stripped")
        raise
