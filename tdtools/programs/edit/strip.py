"""Copies a program without its weights."""

import os
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.files import Source, writing
from tdtools.filetypes import RAW_ADVICE
from tdtools.programs import containers
from tdtools.programs.edit.output import check_suffix
from tdtools.programs.load import decode, reading_program, require_complete
from tdtools.programs.registers.catalog import Overlays, overlay_paths


def strip(
    source: Source,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    schema: Overlays = (),
) -> None:
    """Write a copy of a program without its weights. It diffs and lints as the original does."""
    overlays = overlay_paths(schema)
    with reading_program(source) as file:
        try:
            require_complete(decode(file, target=target, schema=overlays))
        except FormatError as error:
            error.cause = error.cause.replace(RAW_ADVICE, "a bare task stream cannot be stripped")
            raise
        check_suffix(file, Path(output))
        with writing(Path(output), [file, *overlays]) as copy:
            containers.container_of(file).copy_without_weights(file, copy)
