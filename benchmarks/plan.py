"""Time and peak memory of `tdtools plan` on the text of a compiled language model's chunk.

Run as `python -m benchmarks.plan`, with the coreml extra: importing coremltools is the baseline.
The exit status is 1 if a target is missed.
"""

import statistics
import sys
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.split import measure, measure_python, report
from tests.models.coreml.programs import blob, function, tensor, write

RUNS = 5
BLOCKS = 38  # with two functions, these make 7,000 operations in 1 MB
PROJECTIONS = {"q": 2048, "k": 512, "v": 512, "o": 2048, "gate": 8192, "up": 8192, "down": 2048}
SETTINGS = {
    "dilations": "tensor<int32, [2]>([1, 1])",
    "groups": "int32(1)",
    "pad": "tensor<int32, [4]>([0, 0, 0, 0])",
    "pad_type": 'string("valid")',
    "strides": "tensor<int32, [2]>([1, 1])",
}


def operations(blocks, rows):
    """Yield lines like ANEMLL's: convolutions with palettes, among constants and arithmetic."""
    numbers, offsets, x, width = count(), count(64, 64), "x", 2048

    def line(kind, name, call, more=""):
        return f'{kind} {name} = {call}[name = string("{name}"){more}];'

    for block in range(blocks):
        for role, channels in PROJECTIONS.items():
            y, shape = f"var_{next(numbers)}", (channels, width, 1, 1)
            weight = f"model_model_layers_{block}_{role}_proj_weight_palettized"
            indices = blob(shape, next(offsets), "uint8")
            lut = blob((channels // 8, 1, 1, 1, 256, 1), next(offsets))
            yield line(
                tensor(shape), weight, f"constexpr_lut_to_dense(indices = {indices}, lut = {lut})"
            )
            for key, value in SETTINGS.items():
                yield line(value.partition("(")[0], f"{y}_{key}_0", "const()", f", val = {value}")
            settings = ", ".join(f"{key} = {y}_{key}_0" for key in SETTINGS)
            kind, width = tensor((1, channels, 1, rows)), channels
            yield line(kind, y, f"conv({settings}, weight = {weight}, x = {x})")
            for _ in range(3):
                x, y = y, f"var_{next(numbers)}_cast_fp16"
                yield line("fp16", f"{y}_y", "const()", ", val = fp16(0x1.6ap-1)")
                yield line(kind, y, f"mul(x = {x}, y = {y}_y)")
            x = y
    yield line(kind, "y", f"identity(x = {x})")


def make(path, blocks):
    functions = (
        function(f"{tensor((1, 2048, 1, rows))} x", operations(blocks, rows), name=name)
        for name, rows in (("infer", 1), ("prefill", 64))
    )
    text = (write(path, *functions) / "model.mil").read_text()
    print(f"{path.name}: {len(text) / 1e6:.1f} MB, {text.count(';') - 2:,} operations")


def main(folder):
    small, large = folder / "chunk.mlmodelc", folder / "tenfold.mlmodelc"
    make(small, BLOCKS)
    first = [
        (measure_python("-c", "import coremltools"), measure("plan", small, status=1))
        for _ in range(RUNS)
    ]
    baseline, text = zip(*first, strict=True)
    as_json = [measure("plan", small, "--format", "json", status=1) for _ in range(RUNS)]
    make(large, 10 * BLOCKS)  # only now, since a child's peak memory starts from its parent's
    tenfold = [measure("plan", large, status=1) for _ in range(RUNS)]

    def cpu(runs):
        return statistics.median(seconds for _, seconds, _ in runs)

    report("import coremltools", baseline)
    is_met = True
    for label, runs, base, most in (
        ("plan", text, baseline, 1),
        ("plan, JSON", as_json, baseline, 1),
        ("plan, tenfold", tenfold, text, 12),
    ):
        report(label, runs, f"{cpu(runs) / cpu(base):.2f}× (at most {most}×)")
        is_met &= cpu(runs) <= most * cpu(base)
    return is_met and max(peak for _, _, peak in [*text, *as_json]) <= 80 << 20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "a target was missed")
