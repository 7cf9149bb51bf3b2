"""Builds one-layer models over a range of sizes, times them, and records each sample."""

import csv
import os
import random
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from tdtools import wording
from tdtools.documents import text_of
from tdtools.errors import UsageError
from tdtools.files import CHUNK, STDIN, Progress, reading
from tdtools.models.coreml.protobuf import proto
from tdtools.notch.profiles import chip_name
from tdtools.saving import unwritable
from tdtools.timing.bench.mac import Mac
from tdtools.timing.bench.package import RESULT, ROWS, SOURCE, activations, write_package
from tdtools.timing.bench.runtime import CallSpec, CoreML, InputSpec, Runtime, running
from tdtools.timing.shapes import MAX_WEIGHT_BYTES, Channels
from tdtools.timing.table import ENGINE, UNKNOWN_DEVICE, read_table

# No more than this is compiled and loaded at once.
BATCH_BYTES, BATCH_SIZES = MAX_WEIGHT_BYTES, 40

_HEADER = "series,in_channels,out_channels,rows,bits,split,device,time_us,chip,system"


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
            write_package(shape, folder)
    except OSError as error:
        raise unwritable(folder, error) from error
    return paths


def _check_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise UsageError(
            f"{folder}: the sweep needs {wording.byte_size(size)} of disk, and"
            f" {wording.byte_size(free)} is free; free some, or time fewer sizes"
        )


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
    _start_table(table, mac)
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
                _append(table, [series, *shape, ROWS, 16, "no", devices[shape], time, *mac])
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
    package = write_package(shape, folder)
    compiled = str(package.with_suffix(".mlmodelc"))
    core.call(shape.title, CoreML.compile, str(package), compiled)
    shutil.rmtree(package)
    source = InputSpec(SOURCE, activations(shape.inputs), is_integer=False)
    core.call(shape.title, CoreML.load, compiled, CallSpec(None, (source,)))
    devices = core.call(shape.title, CoreML.place, compiled)
    return compiled, devices.get(("", "main"), {}).get(RESULT, UNKNOWN_DEVICE)


def _start_table(table: Path, mac: Mac) -> None:
    """Make a table ready for rows, unless it is not one that bench wrote for this chip."""
    if str(table) == STDIN:
        raise UsageError("the output must be a file, not standard output")
    if os.path.exists(table) and not table.is_file():  # noqa: PTH110 (never raises)
        raise UsageError(f"{table}: cannot write it: it exists and is not a regular file")
    _append(table)  # this makes the file, or shows early that it cannot be written
    with reading(table) as file:
        if not (size := file.size()):
            _append(table, _HEADER.split(","))
            return
        header, _, rows = file.read(0, CHUNK).partition(b"\n")
        if text_of(header).rstrip("\r") != _HEADER:
            raise UsageError(f"{table}: bench did not write it; name another file with -o")
        if rows.strip() and (chip := read_table(table).chip) not in ("", chip_name(mac.chip)):
            raise UsageError(f"{table}: it holds the timings of {chip}; name another file with -o")
        if file.read(size - 1, 1) != b"\n":
            _append(table, [])  # an empty row ends the last line


def _append(table: Path, *rows: Iterable[object]) -> None:
    """Add rows to a table at once, so that an interrupted run loses none."""
    try:
        with table.open("a", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
    except OSError as error:
        raise unwritable(table, error) from error
