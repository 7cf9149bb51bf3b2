"""Time and peak memory of `tdtools plan` and `tdtools split` on packages of about 1 GB.

Run as `python -m benchmarks.split`, with the coreml extra. Making the packages takes a few
minutes, several GB of memory and 2 GB in the temporary folder; none of that is measured.
"""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tdtools.saving import files_in, write_folder

RUNS = 3
# Pairs of layers, out to 8192 channels and back. Every one is on the notch.
MODELS = {"fp16": (15, 2048), "4-bit palette": (30, 4096)}


def make(name, path):
    from tests.models.coreml import models

    pairs, width = MODELS[name]

    def body(x):
        for seed, channels in enumerate([8192, width] * pairs):
            shape = channels, x.shape[1], 1, 1
            weight = models.fp16(*shape, seed=seed) if name == "fp16" else models.palette(4, *shape)
            x = models.mb.conv(x=x, weight=weight)
        return x

    models.build(path, body, models.tensor(1, width, 1, 1))


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def measure(*arguments, status=0):
    return measure_python("-m", "tdtools", *arguments, status=status)


def measure_python(*arguments, status=0):
    """Return the elapsed and CPU seconds, and the peak resident bytes, of a new process."""
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ending)
    if process.returncode != status:
        sys.exit(f"{command} gave status {process.returncode}, not {status}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def copy_seconds(package, output):
    """Return what the disk alone costs: a plain copy, flushed as `split` flushes its output."""
    start = time.perf_counter()
    write_folder(output, lambda draft: shutil.copytree(package, draft, dirs_exist_ok=True))
    seconds = time.perf_counter() - start
    shutil.rmtree(output)
    return seconds


def report(label, runs, remark=""):
    seconds, cpu, peaks = zip(*runs, strict=True)
    times = f"{statistics.median(seconds):5.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    times += f"  {statistics.median(cpu):4.1f} s of CPU"
    print(f"  {label:18} {times}  {max(peaks) / 2**20:4.0f} MiB  {remark}".rstrip(), flush=True)


def benchmark(name, folder):
    package, output = folder / "in.mlpackage", folder / "out.mlpackage"
    # Elsewhere, since a child's peak memory starts from its parent's.
    maker = multiprocessing.get_context("spawn").Process(target=make, args=(name, package))
    maker.start()
    maker.join()
    copy = statistics.median(copy_seconds(package, output) for _ in range(RUNS))
    print(f"{name}: {size_of(package) / 1e9:.2f} GB, which takes {copy:.1f} s to copy")
    report("plan", [measure("plan", package, status=1) for _ in range(RUNS)])
    for axis in ("out", "in"):
        runs = []
        for _ in range(RUNS):
            shutil.rmtree(output, ignore_errors=True)
            runs.append(measure("split", package, "-o", output, "--axis", axis))
        measure("plan", output)
        report(f"split --axis {axis}", runs, f"{size_of(output) / size_of(package) - 1:+.3%}")


if __name__ == "__main__":
    for model in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(model, Path(scratch))
