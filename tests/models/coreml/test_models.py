"""Models of real sizes: the same results, a clean plan, and all else unchanged."""

import pytest

ct = pytest.importorskip("coremltools")

import coremltools.optimize.coreml as optimize
from coremltools.converters.mil.mil import get_new_symbol

from tests.models.coreml import models
from tests.models.coreml.evaluation import assert_same_results, evaluate, size_of, spec_of
from tests.models.coreml.models import build, fp16, mb, tensor


@pytest.fixture
def check(cli, split):
    """Returns the plan of the package as it was."""

    def run(package, axis, expected=None, steps=1):
        plan = cli("plan", package, "--axis", axis, "--format", "json")
        result, output = split(package, "--axis", axis)
        assert (plan.status, result.status, result.err) == (1, 0, "")
        assert cli("plan", output).status == 0
        assert size_of(output) < 1.01 * size_of(package)
        old, new = spec_of(package), spec_of(output)
        for spec in (old, new):
            for function in spec.mlProgram.functions.values():
                del function.block_specializations[function.opset].operations[:]
        assert new == old
        assert_same_results(expected or evaluate(package, steps), evaluate(output, steps), axis)
        return plan.json["layers"]

    return run


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Two functions that share weights and states, and their results over two steps."""
    folder = tmp_path_factory.mktemp("decoder")
    infer, prefill = (models.decoder(folder / f"{n}.mlpackage", tokens=n) for n in (1, 4))
    package = models.merge(folder / "decoder.mlpackage", infer=infer, prefill=prefill)
    assert size_of(package) < 1.01 * size_of(infer)
    return package, evaluate(package, steps=2)


@pytest.mark.parametrize("axis", ["out", "in"])
def test_a_stateful_decoder_of_two_functions(check, decoder, axis):
    package, expected = decoder
    layers = check(package, axis, expected, steps=2)
    assert [(each["name"], each["count"], each["verdict"]) for each in layers] == [
        *((f"layers_*_{name}_proj", 2, "clear") for name in "qkvo"),
        *((f"layers_*_{name}_proj", 2, "split") for name in ("gate", "up", "down")),
    ]


def test_what_users_read(cli, decoder, golden, monkeypatch):
    monkeypatch.chdir(decoder[0].parent)
    golden("plan_package", cli("plan", "decoder.mlpackage").out)
    golden("split_dry_run", cli("split", "decoder.mlpackage", "--dry-run").out)


@pytest.mark.parametrize(
    ("weight", "axis"),
    [
        (lambda: models.palette(4, 8192, 4096), "out"),
        (lambda: models.palette(4, 8192, 4096), "in"),
        (lambda: models.blockwise("int4", 8192, 4096), "out"),
        (lambda: models.blockwise("int4", 8192, 4096), "in"),
    ],
    ids=["palette-out", "palette-in", "int4-out", "int4-in"],
)
def test_4_bit_layers(check, tmp_path, weight, axis):
    def body(x):
        return mb.linear(x=x, weight=weight(), bias=fp16(8192))

    (layer,) = check(build(tmp_path / "in.mlpackage", body, tensor(1, 4096)), axis)
    assert (layer["bits"], layer["lane_bytes"]) == (4, 8192 // 16 * 4096 // 2)


@pytest.mark.parametrize(
    ("target", "bits", "config"),
    [
        (models.IOS16, 8, optimize.OpLinearQuantizerConfig()),
        (models.IOS16, 8, optimize.OpPalettizerConfig("uniform", 8)),
        (models.IOS18, 4, optimize.OpLinearQuantizerConfig(dtype="int4", granularity="per_block")),
        (
            models.IOS18,
            4,
            optimize.OpPalettizerConfig(
                "uniform", 4, granularity="per_grouped_channel", group_size=8
            ),
        ),
    ],
)
def test_weights_that_coremltools_compressed(check, tmp_path, target, bits, config):
    channels = 4096 * 8 // bits

    @mb.program([tensor(1, 4096, 1, 1)], opset_version=target)
    def program(x):
        return mb.conv(x=x, weight=fp16(channels, 4096, 1, 1))

    is_palette = isinstance(config, optimize.OpPalettizerConfig)
    compress = optimize.palettize_weights if is_palette else optimize.linear_quantize_weights
    model = compress(models.convert(program, target), optimize.OptimizationConfig(config))
    model.save(str(tmp_path / "in.mlpackage"))
    (layer,) = check(tmp_path / "in.mlpackage", "out")
    # Halves of linear int4 would be on the notch again if the compiler widened them.
    pieces = [2816, 2816, 2560] if bits == 4 and not is_palette else [channels // 2] * 2
    assert (layer["bits"], layer["split"]["pieces"]) == (bits, pieces)


@pytest.mark.parametrize("axis", ["out", "in"])
@pytest.mark.parametrize(
    "shape",
    [ct.Shape((ct.RangeDim(1, 64), 2048)), ct.EnumeratedShapes([(1, 2048), (3, 2048)])],
    ids=["range", "enumerated"],
)
def test_flexible_shapes_and_metadata(check, tmp_path, shape, axis):
    @mb.program([mb.TensorSpec((get_new_symbol(), 2048))], opset_version=models.IOS18)
    def program(x):
        return mb.matmul(x=x, y=fp16(2048, 4096).astype("float32"), name="logits")

    model = ct.convert(
        program,
        inputs=[ct.TensorType("x", shape)],
        minimum_deployment_target=models.IOS18,
        skip_model_load=True,
    )
    model.author, model.user_defined_metadata["context"] = "Someone", "512"
    model.save(str(tmp_path / "in.mlpackage"))
    assert (
        spec_of(tmp_path / "in.mlpackage")
        .description.input[0]
        .type.multiArrayType.WhichOneof("ShapeFlexibility")
    )
    check(tmp_path / "in.mlpackage", axis)


def test_functions_share_the_zero_bias_of_their_pieces(check, tmp_path):
    """One for each function would be 3 × 64 KiB, or 1.2% of the 16 MiB of weights."""

    def body(x):
        return mb.linear(x=x, weight=fp16(32768, 256), bias=fp16(32768))

    one = build(tmp_path / "one.mlpackage", body, tensor(1, 256))
    check(models.merge(tmp_path / "in.mlpackage", a=one, b=one, c=one), "in")


def test_no_cut_goes_through_a_block(check, tmp_path):
    def body(x):
        return mb.linear(x=x, weight=models.blockwise("int8", 8192, 4096, block=(512,)))

    (layer,) = check(build(tmp_path / "in.mlpackage", body, tensor(1, 4096)), "out")
    assert layer["split"]["pieces"] == [3072, 2560, 2560]
