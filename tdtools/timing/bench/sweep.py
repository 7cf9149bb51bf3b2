"""Builds one-layer models over a range of sizes, times them, and records each sample."""

import csv
import os
import random
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO

import numpy as np

from tdtools import wording
from tdtools.errors import UsageError
from tdtools.extras import quietly
from tdtools.files import Progress, drafting, unwritable
from tdtools.models.coreml.protobuf import proto
from tdtools.notch.profiles import chip_name
from tdtools.timing.bench.mac import Mac
from tdtools.timing.bench.runtime import CallSpec, CoreML, InputSpec, Runtime, running
from tdtools.timing.shapes import MAX_WEIGHT_BYTES, Channels
from tdtools.timing.table import ENGINE, UNKNOWN_DEVICE, read_table

# A 1×1 conv on this many rows is reported to reach the engine, where a lone `linear` does not.
_ROWS = 32
# No more than this is compiled and loaded at once.
BATCH_BYTES, BATCH_SIZES = MAX_WEIGHT_BYTES, 40

_HEADER = "series,in_channels,out_channels,rows,bits,split,device,time_us,chip,system"
_RESULT = "y"


def build_packages(shapes: Sequence[Channels], folder: Path, progress: Progress) -> list[Path]:
    """Write a package for each shape into a folder, and return their paths."""
    proto()
    paths = [folder / shape.name for shape in shapes]
    if existing := next(filter(os.path.lexists, paths), None):
        raise UsageError(f"{existing}: it exists; remove it, or choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check_space(folder, sum(shape.weight_bytes for shape in shapes))
        for shape in progress(shapes, len(shapes), "building"):
            _build(shape, folder)
    except OSError as error:
        raise unwritable(folder, error) from error
    return paths


def _check_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise UsageError(
            f"{folder}: the sweep needs {wording.byte_size(size)} of disk, and"
            f" {wording.byte_size(free)} is free; free some, or time fewer sizes"
        )


def _build(shape: Channels, folder: Path) -> Path:
    """Write a package of one 1×1 conv. Its weights are random, since the engine skips zeros."""
    import coremltools
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.mil import types

    noise = np.random.default_rng(shape).random((shape.outputs, shape.inputs, 1, 1), np.float32)
    weight = (np.copysign(noise + 0.5, noise - 0.5) / shape.inputs**0.5).astype(np.float16)
    opset, source = coremltools.target.iOS16, Builder.TensorSpec(_input(shape).shape, types.fp16)
    with drafting(folder / shape.name, ".mlpackage") as draft:
        with quietly():
            coremltools.convert(
                Builder.program([source], opset_version=opset)(
                    lambda x: Builder.conv(x=x, weight=weight, name=_RESULT)
                ),
                minimum_deployment_target=opset,
                pass_pipeline=coremltools.PassPipeline.EMPTY,
                compute_precision=coremltools.precision.FLOAT32,  # that is, add no casts
                skip_model_load=True,
                package_dir=str(draft),
            )
        return draft.rename(folder / shape.name)


def _input(shape: Channels) -> InputSpec:
    return InputSpec("x", (1, shape.inputs, 1, _ROWS), is_integer=False)


def time_sweep(
    shapes: Sequence[Channels],
    table: Path,
    mac: Mac,
    rounds: int,
    timeout: float,
    progress: Progress,
) -> list[str]:
    """Append `rounds` samples of each shape to a table, and return any warnings."""
    series = datetime.now().isoformat(timespec="milliseconds")
    shuffler = random.Random(0)
    batches = list(_batches(shuffler.sample(shapes, len(shapes))))
    # The disk holds a batch of compiled models, and one package.
    sizes = [[shape.weight_bytes for shape in batch] for batch in batches]
    _check_space(Path(tempfile.gettempdir()), max(sum(each) + max(each) for each in sizes))
    devices: dict[Channels, str] = {}
    with _appending(table, mac) as file:
        for number, batch in enumerate(batches, 1):
            part = f" {number} of {len(batches)}" if len(batches) > 1 else ""
            with tempfile.TemporaryDirectory(prefix="tdtools-") as folder, running(timeout) as core:
                compiled = {}
                for shape in progress(batch, len(batch), f"building{part}"):
                    compiled[shape], devices[shape] = _prepare(shape, Path(folder), core)
                # A new order in each round spreads the machine's warming over all sizes alike.
                turns = [each for _ in range(rounds) for each in shuffler.sample(batch, len(batch))]
                for shape in progress(turns, len(turns), f"timing{part}"):
                    time = f"{core.call(shape.title, CoreML.time, compiled[shape]):.1f}"
                    row = [series, *shape, _ROWS, 16, "no", devices[shape], time, *mac]
                    csv.writer(file, lineterminator="\n").writerow(row)
    if not (off_engine := [shape.inputs for shape in shapes if devices[shape] != ENGINE]):
        return []
    return [
        f"Core ML kept {len(off_engine)} of {wording.count(len(shapes), 'size')} off the Neural"
        f" Engine (D = {wording.ranges(off_engine)}), so the fit leaves their times out"
    ]


def _batches(shapes: Iterable[Channels]) -> Iterator[list[Channels]]:
    batch: list[Channels] = []
    for shape in shapes:
        size = sum(each.weight_bytes for each in (*batch, shape))
        if size > BATCH_BYTES or len(batch) == BATCH_SIZES:
            yield batch
            batch = []
        batch.append(shape)
    yield batch


def _prepare(shape: Channels, folder: Path, core: Runtime) -> tuple[str, str]:
    """Build, compile and load a layer, and return its compiled path and its device."""
    package = _build(shape, folder)
    compiled = str(package.with_suffix(".mlmodelc"))
    core.call(shape.title, CoreML.compile, str(package), compiled)
    shutil.rmtree(package)
    core.call(shape.title, CoreML.load, compiled, CallSpec(None, (_input(shape),)))
    devices = core.call(shape.title, CoreML.place, compiled)
    return compiled, devices.get(("", "main"), {}).get(_RESULT, UNKNOWN_DEVICE)


@contextmanager
def _appending(table: Path, mac: Mac) -> Iterator[IO[str]]:
    """Open a table so that each row reaches the file as it is written."""
    if table.exists() and not table.is_file():
        raise UsageError(f"{table}: cannot write it: it exists and is not a regular file")
    try:
        file = table.open("a+", buffering=1, encoding="utf-8", errors="replace")
    except OSError as error:
        raise unwritable(table, error) from error
    with file:
        file.seek(0)
        header = file.readline(len(_HEADER) + 2)
        if header and header.rstrip("\n") != _HEADER:
            raise UsageError(f"{table}: bench did not write it; name another file with -o")
        rows = file.read()
        if rows.strip() and (chip := read_table(table).chip) not in ("", chip_name(mac.chip)):
            raise UsageError(f"{table}: it holds the timings of {chip}; name another file with -o")
        if not (header + rows).endswith("\n"):
            file.write("\n" if header else f"{_HEADER}\n")
        yield file
