"""Times `disasm`, `asm` and `convert` on the model of speed.py, which has 1 GiB of weights."""

import sys
import tempfile
from pathlib import Path

import tdtools
from benchmarks import models
from benchmarks.speed import TASKS, baseline, command, compare, report

TENSOR = tdtools.Tensor("x", "main", "input", "float16", (1, 1, 1, 32), (64, 64, 64, 2))


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    model, text, tenth = folder / "model.hwx", folder / "model.tds", folder / "tenth.tds"
    models.write(model, models.repeated(TASKS // 10), models.GIB // 10)
    tdtools.disassemble(model, tenth)
    bare = baseline(models.write(model, models.repeated(TASKS)))
    dump, saving = command("dump", model), command("disasm", model, "-o", text)
    yield "disasm", *compare(command("disasm", model), dump, 3), "× dump", 1
    yield "disasm -o, which also copies 1 GiB of weights", *compare(saving, dump, 3), "× dump", None
    large, small = (command("asm", each, "-o", folder / "out.hwx") for each in (text, tenth))
    cost, ratio = compare(large, bare, 3)
    yield "asm", cost, ratio, "× baseline", 25
    yield "asm", cost, cost.mebibytes, " MiB", 300
    yield "asm", *compare(large, small, 1), "× a tenth of the tasks", 12
    models.write(model, models.repeated(20), tensors=[TENSOR])
    cost = command("convert", model, "-o", folder / "out.anec")()
    yield "convert, 20 tasks", cost, cost.mebibytes, " MiB", 100


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
