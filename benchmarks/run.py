"""Times `run` against NumPy computing the same function from the same fp16 arrays."""

import struct
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import tdtools
from benchmarks.speed import Cost, compare, report
from tdtools.testing.recipes import Data, Recipe

RANDOM = np.random.default_rng(0)


def softmax():
    """Return the five tasks of Apple's softmax, its input, and the function."""
    y, x, scratch = (Data(2560, 1, 1600, slot) for slot in (4, 5, 3))
    chained, per_row = Data(2560, 1, 1600, chained=True), Data(2560, 1, 1, offset=0x100000)
    tensors = [y.tensor("y", "output"), x.tensor("x", "input")]
    recipe = Recipe("h13", tensors=tensors, scratch_bytes=scratch.size)
    recipe.add("reduce", [x], per_row, {"pe.pool_mode": "max"})
    recipe.add("add", [x, per_row], chained, {"pe.second_source": "negated_src2"})
    recipe.add("lut", [chained], scratch, {"ne.post_scale": float(np.log2(np.e))})
    recipe.add("reduce", [scratch], per_row, {"pe.post_function": "reciprocal"})
    recipe.add("add", [scratch, per_row], y, {"pe.operation": "mul"})
    for task in recipe.tasks:  # a chain takes no room in L2, but the recipe leaves it 8 MB
        task |= {k: 0 for k, v in task.items() if k[:3] == "l2." and type(v) is int and v >> 21}
    knots = 2 ** (np.arange(33) / 32)
    exp2 = struct.pack("<41e2h", -25, 16, 0, np.inf, *knots, 0, 0, 0, 0, 5, 0x0A).ljust(128, b"\0")
    recipe.weights = bytearray(exp2 * 16)

    def reference(x):
        x = x.astype(np.float32)
        powers = np.exp(x - x.max(-1, keepdims=True))
        return (powers / powers.sum(-1, keepdims=True)).astype(np.float16)

    return recipe, RANDOM.uniform(-3, 3, (2560, 1600)).astype(np.float16), reference


def matmul():
    """Return a layer of 2048 → 4096, its input, and the function."""
    y, x = Data(4096, 1, 1, 4), Data(2048, 1, 1, 5)
    recipe = Recipe("h14", tensors=[y.tensor("y", "output"), x.tensor("x", "input")])
    recipe.add("conv", [x], y, {"common.ocg_size": 4})
    weight = RANDOM.uniform(-0.03, 0.03, (4096, 2048)).astype(np.float16)
    recipe.weights = bytearray(weight.reshape(16, 16, 16, 2048).transpose(1, 0, 3, 2).tobytes())

    def reference(x):
        return (weight.astype(np.float32) @ x.astype(np.float32)).astype(np.float16)

    return recipe, RANDOM.uniform(-1, 1, 2048).astype(np.float16), reference


def timed(work):
    start = time.perf_counter()
    work()
    return Cost(time.perf_counter() - start, 0)


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    for make, target in {softmax: 10, matmul: 3}.items():
        (recipe, x, reference), path = make(), folder / f"{make.__name__}.hwx"
        path.write_bytes(recipe.build())
        program = tdtools.load(path)
        work = partial(tdtools.run, program, {"x": x})
        tracemalloc.start()
        np.testing.assert_allclose(work()["y"].ravel(), reference(x).ravel(), 0.02, 1e-3)
        tracemalloc.reset_peak()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cost, ratio = compare(partial(timed, work), partial(timed, partial(reference, x)), 9)
        cost = cost._replace(mebibytes=peak / 2**20)
        buffers = sum(section.size for section in program.sections)
        yield f"run, {make.__name__}", cost, ratio, "× NumPy", target
        yield f"run, {make.__name__}", cost, peak / buffers, "× its buffers", 4


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
