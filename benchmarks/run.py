"""Times `run` against NumPy computing the same function from the same fp16 arrays."""

import struct
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from itertools import pairwise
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

    return recipe.build(), RANDOM.uniform(-3, 3, (2560, 1600)).astype(np.float16), reference


def matmul():
    """Return a layer of 2048 → 4096, its input, and the function."""
    y, x = Data(4096, 1, 1, 4), Data(2048, 1, 1, 5)
    recipe = Recipe("h14", tensors=[y.tensor("y", "output"), x.tensor("x", "input")])
    recipe.add("conv", [x], y, {"common.ocg_size": 4})
    weight = RANDOM.uniform(-0.03, 0.03, (4096, 2048)).astype(np.float16)
    recipe.weights = bytearray(weight.reshape(16, 16, 16, 2048).transpose(1, 0, 3, 2).tobytes())

    def reference(x):
        return (weight.astype(np.float32) @ x.astype(np.float32)).astype(np.float16)

    return recipe.build(), RANDOM.uniform(-1, 1, 2048).astype(np.float16), reference


def pointwise_chain():
    """Return six layers of 1024 → 1024 on 28 × 28, each in two pieces as Apple cuts them on h16."""
    y, x = Data(1024, 28, 28, 4), Data(1024, 28, 28, 5)
    hidden = [x._replace(slot=3, offset=n % 2 * x.size) for n in range(5)]
    tensors = [y.tensor("y", "output"), x.tensor("x", "input")]
    recipe = Recipe("h16", tensors=tensors, scratch_bytes=2 * x.size)
    for source, result in pairwise([x, *hidden, y]):
        for offset in (0, x.size // 2):
            piece = result._replace(channels=512, offset=result.offset + offset)
            recipe.add("conv", [source], piece, {"common.ocg_size": 4, "ne.nonlinear_mode": "relu"})
    weights = RANDOM.uniform(-0.07, 0.07, (6, 1024, 1024)).astype(np.float16)
    tiles = weights.reshape(12, 2, 16, 16, 1024)  # piece, round, core, output and input
    recipe.weights = bytearray(tiles.transpose(0, 2, 1, 4, 3).tobytes())

    def reference(x):
        for weight in weights:
            x = np.maximum(weight.astype(np.float32) @ x.astype(np.float32), 0).astype(np.float16)
        return x

    return recipe.build(), RANDOM.uniform(-1, 1, (1024, 784)).astype(np.float16), reference


def assembled(lines, **arrays):
    """Return the bytes of a program in the short form."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for key, array in arrays.items():
            np.save(folder / f"{key}.npy", array)
        (folder / "p.tds").write_text("\n".join(["format_version 1", "target h14", *lines]))
        tdtools.assemble(folder / "p.tds", folder / "p.hwx")
        return (folder / "p.hwx").read_bytes()


def depthwise_chain():
    """Return three depthwise layers with a stride of 2, from 64 × 112 × 112 on."""
    weight = RANDOM.uniform(-0.5, 0.5, (64, 1, 3, 3)).astype(np.float16)
    sides = {"input x": 112, "tensor a": 56, "tensor b": 28, "output y": 14}
    lines = [f"{name} shape=1x64x{side}x{side}" for name, side in sides.items()]
    lines += (f"task src1={a} dst={b}\nkernel w.npy" for a, b in pairwise("xaby"))

    def reference(x):
        for _ in range(3):
            padded, size = np.pad(x.astype(np.float32), [(0, 0), (0, 1), (0, 1)]), x.shape[1]
            taps = (
                padded[:, i : i + size : 2, j : j + size : 2] * weight[:, :, i, j, None]
                for i, j in np.ndindex(3, 3)
            )
            x = sum(taps).astype(np.float16)
        return x

    x = RANDOM.uniform(-1, 1, (64, 112, 112)).astype(np.float16)
    return assembled(lines, w=weight), x, reference


def sparse_layer(outputs):
    """Return a program with one sparse lane, which has 9,800 bytes for each output."""
    lines = ["input x shape=1x512x4x4", f"output y shape=1x{outputs}x2x2", "task src1=x dst=y"]
    lines += ["kernel w.npy", "common.active_cores=0 stride_x=2"]
    return tdtools.load(assembled(lines, w=RANDOM.uniform(-1, 1, (outputs, 512, 3, 3))))


def timed(work):
    start = time.perf_counter()
    work()
    return Cost(time.perf_counter() - start, 0)


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    for make, target in {softmax: 10, matmul: 3, pointwise_chain: 3, depthwise_chain: 3}.items():
        (data, x, reference), path = make(), folder / f"{make.__name__}.hwx"
        path.write_bytes(data)
        program = tdtools.load(path)
        work = partial(tdtools.run, program, {"x": x})
        tracemalloc.start()
        np.testing.assert_allclose(work()["y"].ravel(), reference(x).ravel(), 0.02, 5e-3)
        tracemalloc.reset_peak()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        cost, ratio = compare(partial(timed, work), partial(timed, partial(reference, x)), 9)
        cost = cost._replace(mebibytes=peak / 2**20)
        buffers = sum(section.size for section in program.sections)
        yield f"run, {make.__name__}", cost, ratio, "× NumPy", target
        yield (
            f"run, {make.__name__}",
            cost,
            peak / buffers,
            "× its buffers",
            4 if target > 3 else None,
        )
    large, small = (partial(timed, partial(tdtools.weights, sparse_layer(n))) for n in (400, 40))
    yield "weights, a sparse lane of 3.9 MB", *compare(large, small), "× a tenth of it", 12


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
