"""`split`, which takes a Core ML model, a compiled program or a PyTorch module."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdtools.errors import UsageError
from tdtools.files import STDIN, reading
from tdtools.models.advice import Globs, make_options
from tdtools.models.read import is_module, path_of
from tdtools.models.split import Split, split_coreml
from tdtools.notch.profiles import Chip
from tdtools.notch.splits import Axis
from tdtools.programs import containers
from tdtools.programs.program import Program
from tdtools.programs.registers.catalog import Overlays
from tdtools.severity import FailLevel

if TYPE_CHECKING:
    from tdtools.programs.writing.output import ContainerName, Output


def split(
    path: Any,
    output: "Output" = None,
    *,
    axis: Axis = "out",
    dry_run: bool = False,
    copy_shared: bool = False,
    rows: int | None = None,
    chip: Chip = None,
    only: Globs = None,
    ignore: Globs = None,
    fail_on: FailLevel = "warning",
    progress: Callable[[Iterable[Any], int], Iterable[Any]] | None = None,
    container: "ContainerName | None" = None,
    raw: str | None = None,
    target: str | None = None,
    schema: Overlays = (),
) -> Split:
    """Cut the layers of a model or a program so that they miss the notch.

    A Core ML model, or a folder of them, is copied to `output`. `progress(items, total)` may wrap
    the blobs of each file of its weights. A compiled program is written as `patch` writes one, and
    takes the keywords from `container` on. A torch.nn.Module gives a new one, as `model`.
    """
    options = make_options(
        chip, only, ignore, axis=axis, rows=rows, fail_on=fail_on, copy_shared=copy_shared
    )
    if is_module(path):
        from tdtools.splitting.module import split_module

        if output is not None:
            raise UsageError("a module is not written; the result has the new one as `model`")
        return split_module(path, options, dry_run)
    if raw or _is_program(path):
        from tdtools.programs.load import as_program
        from tdtools.splitting.program import split_program

        program = as_program(path, raw=raw, target=target, schema=schema)
        return split_program(program, output, container, options, dry_run)
    if not isinstance(output, str | os.PathLike) and (output is not None or not dry_run):
        raise UsageError(
            f"{path_of(path)} is no compiled program; for a model, pass `output`, or `dry_run`"
        )
    return split_coreml(path, output, options, dry_run, progress)


def _is_program(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        is_file = hasattr(source, "read")
        return is_file or isinstance(source, Program | bytes | bytearray | memoryview)
    if source == STDIN:
        return True
    if os.path.isdir(source):  # noqa: PTH112 (never raises)
        return False
    if containers.named(Path(source)):
        return True
    if not os.path.isfile(source):  # noqa: PTH113
        return os.path.exists(source)  # noqa: PTH110 (a pipe, which cannot hold a Core ML model)
    with reading(source) as file:
        return bool(containers.recognise(file))
