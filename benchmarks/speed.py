"""Times the commands against a bare `struct` loop in the same run. `make bench` runs it."""

import struct
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import tdtools
from benchmarks import models

# The largest real program known has about as many tasks. The longer ones show that cost is linear.
TASKS, MANY_TASKS = 14_000, 100_000
ROUNDS = 5
FIXTURES = Path(__file__).parent.parent / "fixtures"

# Each view's target, as a multiple of the baseline. Starting Python takes about 1.5 of that.
VIEWS = {
    "dump": 12,
    "dump --format=json": 8,
    "dump --field=coeff_size": 4,
    "dump --field=coeff_size --format=json": 4,
    "tasks": 4,
    "tasks --format=json": 4,
}

QUERIES = [
    "query",
    "query --format=csv",
    "query --format=json",
    "query --field=coeff_size --where=in_channels>=2048",
]

# For scaling: the layers, and where each side's numbering of distinct tasks begins.
KINDS = {
    "repeated": (models.repeated, None, None),
    "all alike": (models.alike, None, None),
    "none alike": (models.repeated, 0, 0),
    "none alike or shared": (models.repeated, 0, 2 * MANY_TASKS),
}

# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def python(*arguments):
    """Run Python, and return the processor time of the whole process and its peak memory."""
    line = [sys.executable, "-Sc", LAUNCHER, sys.executable, *map(str, arguments)]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    status, seconds, peak = result.stdout.split()
    # Python's own status for a crash is that of findings.
    assert int(status) in (0, 1) and "Traceback" not in result.stderr, (arguments, result.stderr)
    return Cost(float(seconds), int(peak) / 2 ** (20 if sys.platform == "darwin" else 10))


def command(*arguments):
    """Return a function that runs tdtools with these arguments, and returns its cost."""
    return partial(python, "-m", "tdtools", *arguments)


def compare(work, reference, rounds=ROUNDS):
    """Return the median cost and ratio. The two take turns, since a machine's speed drifts."""
    pairs = [(reference(), work()) for _ in range(rounds)]
    ratios = [ours.seconds / theirs.seconds for theirs, ours in pairs]
    return median_low(ours for _, ours in pairs), median_low(ratios)


def bare_walk(data):
    """Read each task's packets into an address → value dict, and return the number of tasks."""
    offset, count = 16, 0
    while offset < len(data):
        size = struct.unpack_from("<I", data, offset)[0] >> 16 & 0x7FF
        words = struct.unpack_from(f"<{size}I", data, offset)
        position, registers = 8 + (words[7] >> 1 & 1), {}
        while position < size:
            head = words[position]
            address = head & 0x7FFF
            position += 1
            if head >> 31:
                mask = (head >> 15 & 0xFFFF) << 1 | 1
                while mask:
                    if mask & 1:
                        registers[address] = words[position]
                        position += 1
                    mask >>= 1
                    address += 1
            else:
                for step in range((head >> 15 & 0x3F) + 1):
                    registers[address + step] = words[position]
                    position += 1
        offset += (size * 4 + 15) & ~15
        count += 1
    return count


def baseline(path):
    """Return a function that times `bare_walk` on a model's tasks."""
    (section,) = (each for each in tdtools.load(path).sections if each.holds_tasks)
    with path.open("rb") as file:
        file.seek(section.offset)
        data = file.read(section.size)

    def run():
        start = time.process_time()
        assert bare_walk(data) == TASKS
        return Cost(time.process_time() - start, 0)

    print(f"Baseline: {run().seconds:.2f} s for {TASKS:,} tasks in {len(data) / 2**20:.0f} MiB\n")
    return run


def views(path, bare, rounds=3):
    """Yield the rows of the commands that print every task of a model."""
    for line, target in VIEWS.items():
        cost, ratio = compare(command(*line.split(), path), bare, rounds)
        yield line, cost, ratio, "× baseline", target
        yield line, cost, cost.mebibytes, " MiB", 150


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and its target, if any."""

    def model(name, layers, **options):
        return models.write(folder / f"{name}.hwx", layers, **options)

    layers = models.repeated(TASKS)
    whole = model("whole", layers)
    bare = baseline(whole)
    for size, path in {1: whole, 10: model("big", layers, weight_bytes=10 << 30)}.items():
        cost, ratio = compare(command("lint", path), bare)
        yield f"lint, {size} GiB of weights", cost, ratio, "× baseline", 4
        yield f"lint, {size} GiB of weights", cost, cost.mebibytes, " MiB", 150
    edited, split = model("edited", models.edited(layers)), model("split", models.split(layers))
    yield "diff, 1% edited", *compare(command("diff", whole, edited), bare), "× baseline", 5
    yield (
        "diff, 700 layers split",
        *compare(command("diff", whole, split), bare),
        "× baseline",
        10,
    )

    yield from views(whole, bare)
    distinct = model("distinct", layers, distinct_from=0)
    for name, cost, figure, unit, target in views(distinct, bare, rounds=1):
        # Caches of repeated work help less here, so only memory has a target.
        yield f"{name}, none alike", cost, figure, unit, target if unit == " MiB" else None

    small = folder / "small"
    small.mkdir()
    for number in range(500):
        models.write(small / f"{number}.hwx", models.repeated(8), distinct_from=8 * number)
    for name, path in {"one model": whole, "none alike": distinct, "500 files": small}.items():
        for line in QUERIES:
            cost, ratio = compare(command(*line.split(), path), command("lint", path), 3)
            yield f"{line}, {name}", cost, ratio, "× lint", 1.5

    for kind, (make, ours, theirs) in KINDS.items():
        pairs = [
            (
                model(f"a{count}", make(count), distinct_from=ours),
                model(f"b{count}", models.edited(make(count)), distinct_from=theirs),
            )
            for count in (MANY_TASKS, MANY_TASKS // 10)
        ]
        for name, files in {"lint": 1, "diff": 2}.items():
            large, small = (command(name, *pair[:files]) for pair in pairs)
            yield f"{name}, {kind}", *compare(large, small, 3), "× a tenth of the tasks", 12

    fixtures = command("diff", FIXTURES / "d2044.hwx", FIXTURES / "d2048.hwx")
    start = partial(python, "-c", "import construct")
    yield "diff of two fixtures", *compare(fixtures, start, 15), "× importing construct", 6


def report(rows):
    """Print rows as `measurements` yields them, and return 1 if any missed its target."""
    status = 0
    for name, cost, figure, unit, target in rows:
        missed = target is not None and figure > target
        goal = "" if target is None else f" (target {target}){'  MISSED' if missed else ''}"
        spent = f"{cost.seconds:6.2f} s {cost.mebibytes:4.0f} MiB"
        print(f"{name:50}{spent}  {figure:6.2f}{unit}{goal}", flush=True)
        status |= missed
    return status


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
