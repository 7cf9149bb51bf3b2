"""Times `lint --strict` and `tasks --flow` against the baseline of speed.py.

The models are valid h15 programs in which every task reads, from scratch memory, what the task
before it wrote.
"""

import struct
import sys
import tempfile
from functools import cache
from pathlib import Path

import tdtools
from benchmarks import models
from benchmarks.speed import TASKS, baseline, command, compare, report
from tdtools.containers.hwx.writing import (
    FIRST_TENSOR_SLOT,
    SCRATCH_SLOT,
    StreamPlan,
    write_container,
)
from tdtools.testing.recipes import Data, Recipe

COMMANDS = ["lint --strict", "tasks --flow", "tasks --flow --format=json"]
TIMES_BASELINE, MEBIBYTES, TIMES_A_TENTH = 8, 200, 12

# Operation and output channels. Each layer is clear of the notch, so that lint finds nothing.
BLOCK = [("conv", 96), ("relu", 96), ("add", 96), ("conv", 64), ("lut", 64), ("add", 64)]
ENDS = [Data(64, 1, 32, slot) for slot in (FIRST_TENSOR_SLOT, FIRST_TENSOR_SLOT + 1)]
STEP = 0x2000

# Where each task puts its result. Reuse cuts up old spans, and a descent inserts before them all.
PLACEMENTS = {
    "scratch reused": lambda index, count: index % 7 * STEP + index // 7 % 5 * 64,
    "never reused": lambda index, count: (count - index) * STEP,
}


def write(path, count, place):
    """Write a model of `count` tasks, and return its path."""
    tasks, earlier = [], [ENDS[0]]
    for index in range(count):
        operation, channels = BLOCK[index % len(BLOCK)] if index < count - 1 else ("conv", 64)
        result = Data(channels, 1, 32, SCRATCH_SLOT, place(index, count))
        result = result if index < count - 1 else ENDS[1]
        ports = [*earlier[: 2 if operation == "add" else 1], result]
        template, positions = _template(operation, *(data._replace(offset=0) for data in ports))
        task = bytearray(template)
        struct.pack_into("<H", task, 0, index & 0xFFFF)
        for position, data in zip(positions, ports, strict=True):
            struct.pack_into("<I", task, position, data.offset)
        tasks.append(bytes(task))
        earlier = [result, earlier[0]]
    tensors = [ENDS[0].tensor("x", "input"), ENDS[1].tensor("y", "output")]
    streams, scratch = [StreamPlan("main", tasks)], (count + 8) * STEP
    path.write_bytes(
        write_container(tdtools.schema("h15"), streams, tensors, models.GIB, scratch_bytes=scratch)
    )
    return path


@cache
def _template(operation, *ports):
    """Return a task's bytes, and the position of each port's base in them."""
    recipe = Recipe("h15")
    recipe.add(operation, ports[:-1], ports[-1])
    (task,) = recipe.load().tasks
    names = ["tile_dma_src.src1_base", "tile_dma_src.src2_base"][: len(ports) - 1]
    values = tdtools.schema("h15").values
    positions = {write.address: write.offset for write in task.writes}
    bases = [values[name].word.address for name in (*names, "tile_dma_dst.dst_base")]
    return task.raw, [positions[address] for address in bases]


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    for kind, place in PLACEMENTS.items():
        large, small = (write(folder / f"{n}.hwx", n, place) for n in (TASKS, TASKS // 10))
        assert tdtools.lint(tdtools.load(small), strict=True) == []
        bare = baseline(large)
        for line in COMMANDS:
            name, work = f"{line}, {kind}", command(*line.split(), large)
            cost, ratio = compare(work, bare, 3)
            yield name, cost, ratio, "× baseline", TIMES_BASELINE
            yield name, cost, cost.mebibytes, " MiB", MEBIBYTES
            growth = cost.seconds / command(*line.split(), small)().seconds
            yield name, cost, growth, "× a tenth of the tasks", TIMES_A_TENTH


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
