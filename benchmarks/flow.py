"""Times `lint --strict` and `tasks --flow` against the baseline of speed.py.

The models are valid h15 programs whose tasks pass their data through scratch memory.
"""

import struct
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import tdtools
from benchmarks import models
from benchmarks.speed import MANY_TASKS, TASKS, baseline, command, compare, report
from fixtures.build import write_container
from tdtools.programs.containers.contents import FIRST_TENSOR_SLOT, SCRATCH_SLOT
from tdtools.programs.containers.image import StreamPlan
from tdtools.testing.recipes import Data, Recipe

LINT, TEXT, JSON = "lint --strict", "tasks --flow", "tasks --flow --format=json"
MEBIBYTES, TIMES_A_TENTH = 200, 12

# Operation and output channels. Each layer is clear of the notch, so that lint finds nothing.
BLOCK = [("conv", 96), ("relu", 96), ("add", 96), ("conv", 64), ("lut", 64), ("add", 64)]
ENDS = [Data(64, 1, 32, slot) for slot in (FIRST_TENSOR_SLOT, FIRST_TENSOR_SLOT + 1)]
STEP = 0x2000
SOURCE_BASES = ("tile_dma_src.src1_base", "tile_dma_src.src2_base")
CHANNELS = ("common.in_channels", "common.out_channels")

# Where each task puts its result. Reuse cuts up old spans, and a descent inserts before them all.
PLACEMENTS = {
    "scratch reused": lambda index, count: index % 7 * STEP + index // 7 % 5 * 64,
    "never reused": lambda index, count: (count - index) * STEP,
}


def write(path, count, place):
    """Write a model in which each task reads what the one before wrote, and return its path."""
    tasks, earlier = [], [ENDS[0]]
    for index in range(count):
        operation, channels = BLOCK[index % len(BLOCK)] if index < count - 1 else ("conv", 64)
        result = Data(channels, 1, 32, SCRATCH_SLOT, place(index, count))
        result = result if index < count - 1 else ENDS[1]
        tasks.append(_task(index, operation, *earlier[: 2 if operation == "add" else 1], result))
        earlier = [result, earlier[0]]
    return _save(path, tasks, *ENDS, (count + 8) * STEP)


def write_unlike(path, count):
    """Write a model in which no two tasks have the same shape, so that none shares work."""
    first, hidden = Data(count, 1, 32, FIRST_TENSOR_SLOT), Data(count, 1, 32, SCRATCH_SLOT)
    last, tasks = Data(1, 1, 32, FIRST_TENSOR_SLOT + 1), []
    for index in range(count):
        ports = hidden if index else first, hidden if index < count - 1 else last
        template, positions = _template("relu", *ports, names=CHANNELS)
        tasks.append(_filled(template, index, dict.fromkeys(positions, count - index)))
    return _save(path, tasks, first, last, hidden.size)


def write_wide(path, count, spans):
    """Write a model in which half the tasks fill some spans, and the others each add two."""
    channels = count // 2 // spans
    first, last = Data(1, 1, 32, FIRST_TENSOR_SLOT), Data(channels, 1, 32, FIRST_TENSOR_SLOT + 1)
    *wide, spare = (Data(channels, 1, 32, SCRATCH_SLOT, n * last.size) for n in range(spans + 1))
    tasks = [
        _task(index, "relu", first, Data(1, 1, 32, SCRATCH_SLOT, index * first.size))
        for index in range(spans * channels)
    ]
    for index in range(len(tasks), count):
        sources = wide[index % spans], wide[(index + 1) % spans]
        tasks.append(_task(index, "add", *sources, spare if index < count - 1 else last))
    return _save(path, tasks, first, last, spare.offset + spare.size)


def _task(index, operation, *ports):
    """Return a task with these sources and this result."""
    names = (*SOURCE_BASES[: len(ports) - 1], "tile_dma_dst.dst_base")
    unplaced = (data._replace(offset=0) for data in ports)
    template, positions = _template(operation, *unplaced, names=names)
    offsets = (data.offset for data in ports)
    return _filled(template, index, dict(zip(positions, offsets, strict=True)))


def _filled(template, index, words):
    """Return a task with its id, and with these words by position."""
    task = bytearray(template)
    struct.pack_into("<H", task, 0, index & 0xFFFF)
    for position, word in words.items():
        struct.pack_into("<I", task, position, word)
    return bytes(task)


def _save(path, tasks, first, last, scratch):
    tensors = [first.tensor("x", "input"), last.tensor("y", "output")]
    streams = [StreamPlan("main", tasks)]
    path.write_bytes(
        write_container(tdtools.schema("h15"), streams, tensors, models.GIB, scratch_bytes=scratch)
    )
    return path


@cache
def _template(operation, *ports, names):
    """Return a task's bytes, and the position of each named field's word in them."""
    recipe = Recipe("h15")
    recipe.add(operation, ports[:-1], ports[-1], {"tile_dma_src.src1_dependency_mode": 1})
    (task,) = recipe.load().tasks
    values = tdtools.schema("h15").values
    positions = {write.address: write.offset for write in task.writes}
    return task.raw, [positions[values[name].word.address] for name in names]


# Each model's writer, its commands, and their target as a multiple of the baseline. JSON lists
# every producer of every read, so with wide spans the output itself is quadratic.
MODELS = {
    **{
        kind: (partial(write, place=place), (LINT, TEXT, JSON), 8)
        for kind, place in PLACEMENTS.items()
    },
    **{f"{n} wide spans": (partial(write_wide, spans=n), (LINT, TEXT), 8) for n in (2, 50)},
    "no two tasks alike": (write_unlike, (LINT, TEXT, JSON), 14),
}


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    for kind, (writer, lines, times) in MODELS.items():
        counts = TASKS, MANY_TASKS, MANY_TASKS // 10
        model, large, small = (writer(folder / f"{n}.hwx", n) for n in counts)
        assert tdtools.lint(small, strict=True) == []
        bare = baseline(model)
        for line in lines:
            name, work = f"{line}, {kind}", command(*line.split(), model)
            cost, ratio = compare(work, bare, 3)
            yield name, cost, ratio, "× baseline", times
            yield name, cost, cost.mebibytes, " MiB", MEBIBYTES
            cost, growth = compare(command(*line.split(), large), command(*line.split(), small), 1)
            yield name, cost, growth, "× a tenth of the tasks", TIMES_A_TENTH


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
