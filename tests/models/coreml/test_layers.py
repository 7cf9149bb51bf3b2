"""Weights that are not simply a linear's or a convolution's: each is planned, or is named."""

import cProfile
import pstats

import pytest

from tdtools import plan, split
from tests.models.coreml.programs import blob, const, function, linear, tensor, write

X, Y, W = tensor((1, 2048)), tensor((1, 4096)), tensor((4096, 2048))


@pytest.fixture
def model(tmp_path):
    return lambda inputs, *lines: write(tmp_path / "a.mlmodelc", function(inputs, lines))


def sizes(result):
    return [(each.in_channels, each.out_channels, each.rows, each.count) for each in result.layers]


def assert_sized_but_not_cut(cli, path, kind):
    result = cli("plan", path)
    assert result.status == 1 and f"weights of {kind} are assumed" in " ".join(result.out.split())
    result = cli("split", path, "--dry-run")
    assert result.status == 1 and f"the operation {kind} cannot be rewritten" in result.out
    assert "Would split 0 of" in result.out


@pytest.mark.parametrize(
    ("equation", "values", "x", "weight", "y"),
    [
        ("nchw,nwhu->nchu", "x, w", (1, 3, 1, 2048), (1, 2048, 1, 4096), (1, 3, 1, 4096)),
        ("nchw,nwhu->nchu", "w, x", (1, 2048, 1, 3), (1, 4096, 1, 2048), (1, 4096, 1, 3)),
        ("chw,whr->chr", f"x, {blob((2048, 1, 4096))}", (3, 1, 2048), (1,), (3, 1, 4096)),
    ],
    ids=["second", "first", "inline"],
)
def test_an_einsum_is_a_dense_layer(cli, model, equation, values, x, weight, y):
    call = f'einsum(equation = string("{equation}"), values = ({values}))'
    path = model(f"{tensor(x)} x", const("w", weight), f"{tensor(y)} y = {call};")
    assert sizes(plan(path)) == [(2048, 4096, 3, 1)]
    assert_sized_but_not_cut(cli, path, "einsum")


@pytest.mark.parametrize(
    ("kind", "gates", "directions"), [("lstm", 4, 1), ("lstm", 4, 2), ("gru", 3, 1), ("rnn", 1, 1)]
)
def test_recurrent_weights_are_dense_layers(cli, model, kind, gates, directions):
    weights = ", ".join(
        f"weight_{role}{way} = {blob((gates * 4096, inputs), 64 * (inputs + len(way)))}"
        for way in ["", "_back"][:directions]
        for role, inputs in (("ih", 80), ("hh", 4096))
    )
    result = tensor((500, 2, directions * 4096))
    path = model(f"{tensor((500, 2, 80))} x", f"{result} y = {kind}({weights}, x = x);")
    assert sizes(plan(path)) == [(n, gates * 4096, 2, directions) for n in (80, 4096)]
    assert_sized_but_not_cut(cli, path, kind)


def test_the_same_layers_in_a_package(cli, tmp_path):
    pytest.importorskip("coremltools")
    from tests.models.coreml import models

    def body(x):
        mb, fp16 = models.mb, models.fp16
        state = {"initial_h": fp16(1, 1024), "initial_c": fp16(1, 1024)}
        y, *_ = mb.lstm(x=x, weight_ih=fp16(4096, 2048), weight_hh=fp16(4096, 1024), **state)
        return mb.einsum(values=(y, fp16(1024, 1, 8192)), equation="chw,whr->chr")

    path = models.build(tmp_path / "a.mlpackage", body, models.tensor(1, 1, 2048))
    found = {(each.in_channels, each.out_channels): each.severity for each in plan(path).layers}
    assert found == {(2048, 4096): "error", (1024, 4096): None, (1024, 8192): "error"}
    for kind in ("lstm", "einsum"):
        assert_sized_but_not_cut(cli, path, kind)


def test_a_real_lstm_is_sized(cli, corpus):
    path = corpus / "coreml/silero_fp16.mlmodelc"
    assert (128, 512, 1, 2) in sizes(plan(path))  # four gates of 128, from 128 inputs and states
    assert cli("plan", path).status == cli("split", path, "--dry-run").status == 0


def test_real_models_are_checked_whole_and_nothing_clear_leaves_the_engine(corpus):
    result = plan(corpus / "coreml")
    assert not result.errors
    assert all(each.time_us for each in result.layers if each.verdict == "clear")


@pytest.mark.parametrize(
    ("call", "bits", "severity"),
    [
        ("add(x = q, y = fp16(0x0p+0))", 16, "error"),
        ("add(x = fp16(0x0p+0), y = q)", 16, "error"),
        ("reshape(shape = tensor<int32, [2]>([4096, 2048]), x = q)", 8, "note"),
    ],
)
def test_blockwise_int8_keeps_its_risk_behind_another_operation(model, call, bits, severity):
    data, scale = blob((4096, 2048), 64, "int8"), blob((4096, 64), 128)
    path = model(
        f"{X} x",
        f"{W} q = constexpr_blockwise_shift_scale(data = {data}, scale = {scale});",
        f"{W} w = {call};",
        linear("y", "x", "w", (1, 4096)),
    )
    assert [(each.bits, each.severity) for each in plan(path).layers] == [(bits, severity)]
    assert split(path, dry_run=True).fails == (severity == "error")


def test_a_transposed_convolution_has_the_rows_of_its_input(model):
    call = "conv_transpose(strides = tensor<int32, [1]>([8]), weight = w, x = x)"
    lines = const("w", (1024, 1024, 8)), f"{tensor((1, 1024, 512))} y = {call};"
    (layer,) = plan(model(f"{tensor((1, 1024, 64))} x", *lines)).layers
    assert (layer.rows, layer.severity) == (64, "error")


USE = linear("y", "x", "v", (1, 4096))
LIST = f"list<{W}, 1>"
UNSIZED = {
    "unknown operation": [const("w", (4096, 2048)), f"{Y} y = new_dense(w = w, x = x);"],
    "in a tuple": [const("w", (4096, 2048)), f"{Y} y = new_dense(values = (x, w));"],
    "batched einsum": [
        const("w", (1, 2048, 2, 2048)),
        f'{Y} y = einsum(equation = string("nchw,nwhu->nchu"), values = (x, w));',
    ],
    "attention": [
        const("w", (4096, 2048)),
        f"{X} y = scaled_dot_product_attention(key = w, query = x, value = w);",
    ],
    "expert": [const("w", (8, 4096, 2048)), f"{W} v = gather(indices = i, x = w);", USE],
    "expert that is cast": [
        const("w", (8, 4096, 2048)),
        f"{W} u = gather(indices = i, x = w);",
        f'{W} v = cast(dtype = string("fp16"), x = u);',
        USE,
    ],
    "recurrent, in part": [
        const("w", (4096, 2048)),
        f"{Y} y = rnn(weight_hh = x, weight_ih = w, x = x);",
    ],
    "adapter": [const("w", (4096, 2048)), f"{W} v = add(x = w, y = x);", USE],
    "list": [
        f"{LIST} w = const()[val = {LIST}([{blob((4096, 2048))}])];",
        f"{W} v = list_read(index = i, ls = w);",
        USE,
    ],
    "branch": [
        const("w", (4096, 2048)),
        f"{W} v = cond(pred = i) () {{ }} -> (w) () {{ }} -> (w);",
        USE,
    ],
    "loop": [
        const("w", (4096, 2048)),
        f"{W} last = while_loop(loop_vars = (w)) ({W} u) {{ }} -> (i) ({W} v) {{ {USE} }} -> (v);",
        f"{X} y = identity(x = x);",
    ],
}


@pytest.mark.parametrize("lines", UNSIZED.values(), ids=UNSIZED)
def test_a_large_constant_that_may_be_a_weight_is_named(cli, model, lines):
    path = model(f"int32 i, {X} x", *lines)
    result = cli("plan", path)
    assert result.status == 2 and "y in main was not checked" in result.err
    assert cli("split", path, "--dry-run").status == 2
    assert cli("plan", path, "--ignore", "w").status == 0


def test_tables_and_masks_are_no_layers(cli, model):
    rows, scores = tensor((64, 2048)), tensor((4096, 4096))
    path = model(
        f"{tensor((64,), 'int32')} i, {tensor(('?',), 'int32')} any, {scores} s",
        const("table", (128_256, 2048)),
        const("mask", (4096, 4096), 128),
        f"{rows} e = gather(indices = i, x = table);",
        f"{tensor((64, 64))} a = matmul(transpose_y = bool(true), x = e, y = e);",
        f"{scores} masked = add(x = s, y = mask);",
        f"{scores} p = softmax(x = masked);",
        f"{scores} b = matmul(x = p, y = s);",
        f"{scores} y = scaled_dot_product_attention(attn_mask = mask, key = s, query = b);",
        f"{tensor(('?', 2048))} some = gather(indices = any, x = table);",
        f"{tensor(('?', '?'))} c = matmul(transpose_y = bool(true), x = some, y = some);",
    )
    assert cli("plan", path).status == 0


@pytest.mark.parametrize("axis", ["out", "in"])
def test_the_uses_of_one_weight_cost_linear_work(tmp_path, axis):
    def calls(uses):
        lines = [linear(f"y{n}", "x", "w", (1, 4096)) for n in range(uses)]
        body = function(f"{X} x", [const("w", (4096, 2048)), *lines], "y0")
        path = write(tmp_path / f"{uses}.mlmodelc", body)
        with cProfile.Profile() as profile:
            assert plan(path).counts == {"error": uses}
            assert len(split(path, dry_run=True, axis=axis).layers) == uses
        return pstats.Stats(profile).total_calls

    assert calls(50) * 8 > calls(400) * 0.95
