"""Times `disasm`, `asm`, `convert` and `split` on models with 1 GiB of weights."""

import struct
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import tdtools
from benchmarks import models
from benchmarks.speed import TASKS, baseline, command, compare, report
from fixtures.build import write_container
from tdtools.programs.containers.image import StreamPlan
from tdtools.testing.recipes import Data, Recipe

TENSOR = tdtools.Tensor("x", "main", "input", "float16", (1, 1, 1, 32), (64, 64, 64, 2))


def on_the_notch(path):
    """Write a model whose every other task is on the notch. Its 64 layers take turns."""
    x, hidden = Data(2048, 1, 1, 4), Data(4096, 1, 1, offset=0x100000)
    y = hidden._replace(slot=5, offset=0)
    recipe = Recipe("h15", tensors=[x.tensor("x", "input"), y.tensor("y", "output")])
    for number in range(64):
        has_table = {"ne.nonlinear_mode": "lut"} if number % 2 else {}
        recipe.add("conv", [x], hidden, {"common.ocg_size": 4, **has_table})
        recipe.add("relu", [hidden], y)
    schema, tasks = tdtools.schema("h15"), [task.raw for task in recipe.load().tasks]
    tasks = [struct.pack("<H", n) + task[2:] for n, task in zip(range(TASKS), cycle(tasks))]
    size = recipe.weight_bytes
    with path.open("wb") as file:
        file.write(write_container(schema, [StreamPlan("main", tasks)], recipe.tensors, size, True))
        file.truncate(file.tell() + size)
    return path


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    model, text, tenth = folder / "model.hwx", folder / "model.tds", folder / "tenth.tds"
    models.write(model, models.repeated(TASKS // 10), models.GIB // 10)
    tdtools.disassemble(model, tenth)
    bare = baseline(models.write(model, models.repeated(TASKS)))
    dump, saving = command("dump", model), command("disasm", model, "-o", text)
    yield "disasm", *compare(command("disasm", model), dump, 3), "× dump", 1.5
    yield "disasm -o, which also copies 1 GiB of weights", *compare(saving, dump, 3), "× dump", None
    large, small = (command("asm", each, "-o", folder / "out.hwx") for each in (text, tenth))
    cost, ratio = compare(large, bare, 3)
    yield "asm", cost, ratio, "× baseline", 40
    yield "asm", cost, cost.mebibytes, " MiB", 300
    yield "asm", *compare(large, small, 1), "× a tenth of the tasks", 12
    models.write(model, models.repeated(20), tensors=[TENSOR])
    cost = command("convert", model, "-o", folder / "out.anec")()
    yield "convert, 20 tasks", cost, cost.mebibytes, " MiB", 100
    saving = command("disasm", on_the_notch(model), "-o", folder / "notch.tds")
    cost, ratio = compare(command("split", model, "-o", folder / "out.hwx"), saving, 3)
    yield "split", cost, ratio, "× disasm -o", 2
    yield "split", cost, cost.mebibytes, " MiB", 300


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
