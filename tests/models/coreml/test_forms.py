"""Packages and compiled models, real ones where the corpus has them, must be treated alike."""

import shutil
from dataclasses import replace

import pytest

ct = pytest.importorskip("coremltools")

import numpy as np
from coremltools.converters.mil.mil import get_new_symbol

from tdtools import split
from tdtools.models.coreml import (
    protobuf,
    text,
)
from tdtools.models.coreml.load import open_model
from tdtools.models.coreml.mil import (
    Stored,
    Type,
    Value,
    Variable,
    new_value,
)
from tdtools.models.plan import plan
from tests.models.coreml import models
from tests.models.coreml.evaluation import (
    DATA,
    assert_same_results,
    evaluate,
    program_of,
    size_of,
    spec_of,
)
from tests.models.coreml.interpreter import interpret
from tests.models.coreml.models import build, fp16, mb, tensor

SILERO = ["silero_fp16", "silero_int8", "silero_palette4", "silero_pruned"]


def operations(path):
    """A model's operations, without the spelling of either form."""

    def plain(each):
        if not isinstance(each, Value):
            return each
        is_stored = isinstance(each.content, Stored)
        return each.type[:2], each.content if is_stored else list(each.elements)

    (file,) = open_model(path).files
    return [
        (
            op.type,
            [(name, kind[:2]) for name, kind in op.outputs],
            {key: list(map(plain, op.arguments(key))) for key in op.inputs},
            {key: plain(value) for key, value in op.attributes.items()},
        )
        for function in file.programs[""].functions
        for op in function.operations()
    ]


def pair(corpus, name):
    return [corpus / "coreml" / f"{name}{suffix}" for suffix in (".mlpackage", ".mlmodelc")]


@pytest.mark.parametrize("name", [*SILERO, "parakeet_encoder"])
def test_both_forms_have_the_same_operations_and_plan(corpus, name):
    package, compiled = pair(corpus, name)
    assert operations(package) == operations(compiled)
    first, second = (
        [replace(e, path=None) for e in plan(each).layers] for each in (package, compiled)
    )
    assert first and first == second


def test_every_real_package_is_written_back_unchanged(corpus):
    paths = sorted(corpus.glob("coreml/*.mlpackage"))
    assert paths
    for path in paths:
        (file,) = open_model(path).files
        assert protobuf.proto().Model_pb2.Model.FromString(file.serialise({})) == spec_of(path)


def layer_results(package, names):
    """What coremltools decompresses as the weight and bias of each layer, or of its pieces."""
    ops = {op.name: op for op in program_of(package).functions["main"].operations}

    def value(var):
        return var.op.materialized_val_inference() if var.val is None else var.val

    return [
        [(value(ops[n].weight), ops[n].bias and value(ops[n].bias)) for n in each] for each in names
    ]


@pytest.mark.parametrize("axis", ["out", "in"])
@pytest.mark.parametrize("name", SILERO)
def test_cutting_both_forms_gives_the_same_program_and_numbers(
    corpus, tmp_path, in_three, name, axis
):
    sources = pair(corpus, name)
    package, compiled = outputs = [tmp_path / each.name for each in sources]
    layers, _ = (split(*each, axis=axis).layers for each in zip(sources, outputs, strict=True))
    assert len(layers) >= 4
    assert operations(package) == operations(compiled) != operations(sources[1])
    weights = "weights", "weight.bin"
    assert package.joinpath(DATA, *weights).read_bytes() == compiled.joinpath(*weights).read_bytes()
    is_bare = b"= string(" in (compiled / "model.mil").read_bytes()
    assert not is_bare, "program(1.0) spells a scalar as a tensor"
    before, after = interpret(sources[1]), interpret(compiled)
    assert_same_results(evaluate(sources[0]), before, "out")
    assert_same_results(evaluate(package), after, "out")
    assert_same_results(before, after, axis, rounding=0.02)  # it adds up over five layers
    wholes = layer_results(sources[0], [[each.name] for each in layers])
    pieces = layer_results(package, [each.piece_names for each in layers])
    for ((weight, bias),), parts in zip(wholes, pieces, strict=True):
        joined = np.concatenate([part for part, _ in parts], axis=int(axis == "in"))
        np.testing.assert_array_equal(joined, weight)
        biases = [part for _, part in parts if part is not None]
        assert biases == [] if bias is None else np.array_equal(np.concatenate(biases), bias)


def test_real_models_are_named_by_their_weights(corpus):
    layers = plan(corpus / "coreml" / "anemll_llama_lut8.mlpackage").layers
    gate = next(each for each in layers if each.name == "layers_*_mlp_gate_proj")
    assert gate.weight == "model_model_layers_*_mlp_gate_proj_weight_palettized"
    assert (len(layers), gate.count, gate.rows, gate.verdict) == (7, 2, 1, "split")


def test_a_real_encoder_is_left_alone(corpus):
    result = plan(corpus / "coreml" / "vit_1025_rows.mlpackage")
    assert (result.counts, result.fails) == ({None: 5, "note": 2}, False)


def test_a_real_tied_head_is_cut_as_a_copy(corpus):
    path = corpus / "coreml" / "llama_tied.mlpackage"
    assert split(path, dry_run=True).fails
    result = split(path, dry_run=True, copy_shared=True)
    assert (result.fails, result.added_bytes) == (False, pytest.approx(16384 * 2048 * 2, rel=1e-3))


def test_a_copied_weight_gives_the_same_results(cli, tmp_path, in_three):
    def body(x):
        table = mb.const(val=fp16(256, 64))
        return mb.linear(x=x, weight=table), mb.gather(x=table, indices=mb.cast(x=x, dtype="int32"))

    package, output = build(tmp_path / "a.mlpackage", body, tensor(1, 64)), tmp_path / "b.mlpackage"
    assert "twice adds 32 KiB" in cli("split", package, "-o", output, "--copy-shared").out
    assert size_of(output) - size_of(package) == pytest.approx(32 << 10, rel=0.1)
    assert_same_results(evaluate(package), evaluate(output), "out")


@pytest.mark.parametrize("axis", ["out", "in"])
@pytest.mark.parametrize("is_per_channel", [False, True])
@pytest.mark.parametrize("has_relu", [False, True])
def test_quantised_activations_stay_around_each_piece(
    tmp_path, in_three, axis, is_per_channel, has_relu
):
    def rounded(x, step):
        scale = np.float16(step * np.linspace(1, 2, x.shape[1]) if is_per_channel else step)
        settings = {"scale": scale, "axis": 1 if is_per_channel else None}
        return mb.dequantize(
            input=mb.quantize(input=x, output_dtype="int8", **settings), **settings
        )

    def body(x):
        y = mb.linear(x=rounded(x, 0.01), weight=fp16(12, 16), bias=fp16(12))
        return rounded(mb.relu(x=y) if has_relu else y, 0.001)

    package, output = build(tmp_path / "a.mlpackage", body, tensor(2, 16)), tmp_path / "b.mlpackage"
    split(package, output, axis=axis)
    before, after = evaluate(package), evaluate(output)
    for key, expected in before.items():  # a sum that rounds otherwise may move by one step
        np.testing.assert_allclose(after[key], expected, rtol=0, atol=0.0021 * (axis == "in"))
    main = program_of(output).functions["main"]
    pieces = main.find_ops(op_type="linear")
    assert [piece.x.op.op_type for piece in pieces] == ["dequantize"] * 3
    if has_relu and axis == "out":
        pieces = [piece.outputs[0].child_ops[0] for piece in pieces]
    readers = [op.op_type for piece in pieces for op in piece.outputs[0].child_ops]
    assert readers == ["quantize" if axis == "out" else "add"] * 3
    assert len(main.find_ops(op_type="slice_by_index")) == (3 if axis == "in" else 0)


def test_a_pipeline_in_a_folder_without_a_suffix(tmp_path, in_three):
    first = build(
        tmp_path / "a.mlpackage",
        lambda x: mb.linear(x=x, weight=fp16(9, 6), name="h"),
        tensor(1, 6),
    )
    second = build(
        tmp_path / "b.mlpackage", lambda h: mb.linear(x=h, weight=fp16(5, 9)), tensor(1, 9)
    )
    stages = (ct.models.MLModel(str(each), skip_model_load=True) for each in (first, second))
    ct.utils.make_pipeline(*stages).save(str(tmp_path / "both.mlpackage"))
    source = (tmp_path / "both.mlpackage").rename(tmp_path / "model")
    assert [each.stage for each in split(source, tmp_path / "fixed").layers] == ["model0", "model1"]
    for original, stage in zip(
        (first, second), spec_of(tmp_path / "fixed").pipeline.models, strict=True
    ):
        alone = shutil.copytree(tmp_path / "fixed", tmp_path / f"cut_{original.name}")
        (alone / DATA / "model.mlmodel").write_bytes(stage.SerializeToString())
        assert len(program_of(alone).functions["main"].find_ops(op_type="linear")) == 3
        assert_same_results(evaluate(original), evaluate(alone), "out")


def test_both_forms_in_different_folders_count_once(corpus, tmp_path):
    for source, folder in zip(pair(corpus, "silero_fp16"), "ab", strict=True):
        shutil.copytree(source, tmp_path / folder / source.name)
    assert plan(tmp_path).counts == plan(tmp_path / "a").counts
    shutil.copytree(pair(corpus, "silero_int8")[0], tmp_path / "c" / "silero_fp16.mlpackage")
    assert len({each.path for each in plan(tmp_path).layers}) == 2


@pytest.mark.parametrize(
    "shape",
    [
        ct.Shape((1, 8, ct.RangeDim(600, 900))),
        ct.EnumeratedShapes([(1, 8, 900), (1, 8, 600)]),
    ],
    ids=["range", "enumerated"],
)
def test_the_fewest_rows_of_a_flexible_package(tmp_path, shape):
    @mb.program([mb.TensorSpec((1, 8, get_new_symbol()))], opset_version=models.IOS18)
    def program(x):
        x = mb.conv(
            x=x, weight=np.float32(fp16(16, 8, 3)), strides=[2], pad_type="custom", pad=[1, 1]
        )
        return mb.linear(x=mb.transpose(x=x, perm=[0, 2, 1]), weight=np.float32(fp16(4, 16)))

    options = {"minimum_deployment_target": models.IOS18, "skip_model_load": True}
    ct.convert(program, inputs=[ct.TensorType("x", shape)], **options).save(
        str(tmp_path / "a.mlpackage")
    )
    assert [each.rows for each in plan(tmp_path / "a.mlpackage").layers] == [300, 300]


def test_new_values_are_spelt_as_the_compiler_spells_them():
    program, style = text.parse(b"program(1.3)\n{\n func f<ios18>() {\n g(); } -> ();\n}")
    (op,) = program.functions[0].operations()
    op.outputs = [Variable("y", Type("fp16", (-1, 2)))]
    op.inputs["x"] = new_value("fp16", (2, 2), [0.0, -0.5, 1.75, float("inf")])
    expected = "[?, 2]> y = g(x = tensor<fp16, [2, 2]>([[0x0p+0, -0x1p-1], [0x1.cp+0, inf]]));"
    assert expected.encode() in text.unparse(program, style, {})
