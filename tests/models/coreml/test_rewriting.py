"""Every kind of layer and weight. The layers are small and told where to cut, unevenly, so that
pieces begin in the middle of bytes. test_models.py has layers that are really on the notch."""

import pytest

ct = pytest.importorskip("coremltools")

import numpy as np

from tests.models.coreml import models
from tests.models.coreml.evaluation import assert_same_results, evaluate, program_of
from tests.models.coreml.models import IOS16, IOS18, build, fp16, mb, tensor

pytestmark = pytest.mark.parametrize("axis", ["out", "in"])

WEIGHTS = {
    "fp16": (IOS18, lambda: fp16(24, 15)),
    "fp16, iOS 16": (IOS16, lambda: fp16(24, 15)),
    "cast from fp32": (IOS18, lambda: mb.cast(x=fp16(24, 15).astype(np.float32), dtype="fp16")),
    **{
        f"{bits}-bit palette": (IOS18, lambda bits=bits: models.palette(bits, 24, 15, group=(3,)))
        for bits in (1, 2, 3, 4, 6, 8)
    },
    "one palette": (IOS18, lambda: models.palette(6, 24, 15, group=())),
    "palettes by input": (IOS18, lambda: models.palette(4, 24, 15, group=(None, 3))),
    "vector palette": (IOS18, lambda: models.palette(4, 24, 15, group=(), vector=2)),
    "scaled palette": (IOS18, lambda: models.scaled_palette(24, 15)),
    "quantised palette": (IOS18, lambda: models.quantised_palette(24, 15)),
    "int4 blocks": (IOS18, lambda: models.blockwise("int4", 24, 15, block=(1, 3))),
    "uint4 offsets": (
        IOS18,
        lambda: models.blockwise("uint4", 24, 15, block=(8, 5), has_offset=True),
    ),
    "int8 channels": (IOS18, lambda: models.blockwise("int8", 24, 15, block=(1,))),
    "iOS 16 int8": (IOS16, lambda: models.ios16_affine(24, 15)),
    "iOS 16 int8 by input": (IOS16, lambda: models.ios16_affine(24, 15, axis=-1)),
    "iOS 16 4-bit palette": (IOS16, lambda: models.ios16_palette(4, 24, 15)),
    "iOS 16 6-bit palette": (IOS16, lambda: models.ios16_palette(6, 24, 15)),
}

LAYERS = {
    "conv": ((1, 6, 1, 2), lambda x: mb.conv(x=x, weight=fp16(9, 6, 1, 1))),
    "conv 3x2": (
        (2, 6, 7, 5),
        lambda x: mb.conv(x=x, weight=fp16(9, 6, 3, 2), bias=fp16(9), strides=[2, 1]),
    ),
    "linear": ((2, 3, 6), lambda x: mb.linear(x=x, weight=fp16(12, 6))),
    "linear of a vector": ((6,), lambda x: mb.linear(x=x, weight=fp16(9, 6), bias=fp16(9))),
    "compressed bias": (
        (2, 6),
        lambda x: mb.linear(x=x, weight=fp16(12, 6), bias=models.blockwise("int8", 12, block=(4,))),
    ),
    "fp32": (
        (2, 6),
        lambda x: mb.cast(
            x=mb.linear(
                x=mb.cast(x=x, dtype="fp32"),
                weight=np.float32(fp16(3, 6)),
                bias=np.float32(fp16(3)),
            ),
            dtype="fp16",
        ),
    ),
    "x @ w": ((2, 4, 6), lambda x: mb.matmul(x=x, y=fp16(6, 9))),
    "x @ w.T": ((4, 6), lambda x: mb.matmul(x=x, y=fp16(1, 9, 6), transpose_y=True)),
    "x.T @ w": ((6, 4), lambda x: mb.matmul(x=x, y=fp16(6, 9), transpose_x=True)),
    "vector @ w": ((6,), lambda x: mb.matmul(x=x, y=fp16(6, 9))),
    "w @ x": ((2, 6, 4), lambda x: mb.matmul(x=fp16(9, 6), y=x)),
    "w.T @ x.T": (
        (4, 6),
        lambda x: mb.matmul(x=fp16(6, 9), y=x, transpose_x=True, transpose_y=True),
    ),
    "x @ transpose(w)": (
        (2, 6),
        lambda x: mb.matmul(
            x=x, y=mb.transpose(x=models.palette(4, 9, 6, group=(3,)), perm=[1, 0])
        ),
    ),
}


@pytest.fixture
def check(split, tmp_path, in_three, axis):
    """Builds a package, cuts each layer in three, and compares. Returns the new operations."""

    def run(body, shape, target=IOS18):
        package = build(tmp_path / "in.mlpackage", body, tensor(*shape), target=target)
        result, output = split(package, "--axis", axis)
        assert (result.status, result.err) == (0, "")
        assert_same_results(evaluate(package), evaluate(output), axis)
        before, after = (program_of(each).functions["main"] for each in (package, output))
        for kind in ("conv", "linear", "matmul"):
            assert len(after.find_ops(op_type=kind)) == 3 * len(before.find_ops(op_type=kind))
        return before, after

    return run


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_stay_as_they_are_compressed(check, name):
    def storage(function):
        ops = [op for op in function.operations if op.op_type.startswith("constexpr_")]
        return {(op.op_type, *(var.dtype for var in op.inputs.values())) for op in ops}

    target, weight = WEIGHTS[name]
    before, after = check(lambda x: mb.linear(x=x, weight=weight(), bias=fp16(24)), (2, 15), target)
    assert storage(after) == storage(before)
    shapes = {op.outputs[0].shape for op in after.operations}
    assert not shapes & {(24, 15), (15, 24)}, "the whole weight is still there"


@pytest.mark.parametrize("name", LAYERS)
def test_layers(check, name):
    shape, body = LAYERS[name]
    check(body, shape)


def test_new_names_do_not_clash_with_old_ones(check):
    def body(x):
        taken = [mb.add(x=x, y=x, name=f"y_{stem}_0") for stem in ("piece", "axis", "input", "sum")]
        return mb.linear(x=x, weight=fp16(9, 6), name="y"), *(mb.mul(x=t, y=t) for t in taken)

    check(body, (2, 6))


def test_a_weight_that_two_layers_use(check):
    def body(x):
        weight = mb.const(val=fp16(6, 6))
        return mb.linear(x=mb.linear(x=x, weight=weight), weight=weight)

    check(body, (2, 6))


def test_layers_in_branches(check):
    def body(x):
        outer = mb.const(val=fp16(9, 6))
        return mb.cond(
            pred=mb.greater(x=mb.reduce_max(x=x), y=np.float16(0)),
            _true_fn=lambda: mb.linear(x=x, weight=outer),
            _false_fn=lambda: mb.linear(x=x, weight=fp16(9, 6, seed=1)),
        )

    _, after = check(body, (2, 6))
    assert len(after.find_ops(op_type="linear")) == 6
