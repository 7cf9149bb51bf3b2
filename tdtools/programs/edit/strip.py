"""Copies a program without its weights."""

import os
from pathlib import Path

from tdtools.errors import FormatError
from tdtools.files import Source
from tdtools.filetypes import RAW_ADVICE
from tdtools.programs import containers
from tdtools.programs.load import decode, reading_program, require_complete
from tdtools.programs.registers.catalog import Overlays, catalog, overlay_paths
from tdtools.saving import writing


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
        container = containers.container_of(file)
        kind = containers.output_kind(container, catalog(overlays))
        with writing(Path(output), kind, [file]) as copy:
            container.copy_without_weights(file, copy)
