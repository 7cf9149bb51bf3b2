"""Compiled models with layers on the notch, written by hand, split, and run before and after."""

import re
import struct
from math import prod

import pytest

pytest.importorskip("coremltools")

import numpy as np

from tdtools import plan, split
from tests.models.coreml.evaluation import assert_same_results
from tests.models.coreml.interpreter import interpret
from tests.models.coreml.programs import blob, flexible, function, program, tensor


class Weights:
    """A file of weights that is being written."""

    def __init__(self):
        self.data = bytearray(struct.pack("<II", 0, 2).ljust(64, b"\0"))
        self.random = np.random.default_rng(0)

    def add(self, shape, element="fp16", scale=2**-6):
        """Store random values, and return the text that refers to them."""
        if element == "fp16":
            values = (self.random.uniform(-1, 1, shape) * scale).astype(np.float16).tobytes()
        else:
            values = self.random.bytes(prod(shape) * int(element[-1]) // 8)
        offset = len(self.data)
        self.data += struct.pack("<IIQQ", 0xDEADBEEF, 1, len(values), offset + 64).ljust(64, b"\0")
        self.data += values + bytes(-len(values) % 64)
        return blob(shape, offset, element)


def define(name, shape, call, attributes=""):
    return f'{tensor(shape)} {name} = {call}[name = string("{name}"){attributes}];'


def const(name, shape, value):
    return define(name, shape, "const()", f", val = {value}")


def conv(x, rank):
    ones = f"{tensor([rank], 'int32')}({[1] * rank})"
    settings = f'groups = int32(1), pad_type = string("valid"), strides = {ones}'
    return f"conv({settings}, weight = w, x = {x})"


def loop_with_a_state(weights):
    counter, row = "tensor<int32, [1]>", tensor((1, 2048))
    lines = [
        const("w", (4096, 2048), weights.add((4096, 2048))),
        const("b", (4096,), weights.add((4096,))),
        f"{row} old = read_state(input = cache);",
        define("start", (1, 2048), "add(x = old, y = x)"),
        f"{counter} n, {row} y = while_loop(loop_vars = ({counter}([0]), start))",
        f"({counter} i0, {row} h0) {{",
        "tensor<bool, [1]> more = less(x = i0, y = int32(2));",
        "} -> (more)",
        f"({counter} i1, {row} h1) {{",
        define("h", (1, 4096), "linear(bias = b, weight = w, x = h1)"),
        f"{row} p, {row} q = split(axis = int32(-1), num_splits = int32(2), x = h);",
        define("sum", (1, 2048), "add(x = p, y = q)"),
        f"{counter} next = add(x = i1, y = int32(1));",
        "} -> (next, sum);",
        "write_state(data = y, input = cache);",
    ]
    return [function(f"state<{row}> cache, {row} x", lines)]


def functions_that_share_grouped_palettes(weights):
    shape = 8192, 2048, 1, 1
    indices, lut = weights.add(shape, "uint8"), weights.add((1024, 1, 1, 1, 256, 1))
    weight = define("w", shape, f"constexpr_lut_to_dense(indices = {indices}, lut = {lut})")
    return [
        function(
            f"{tensor((1, 2048, 1, rows))} x",
            [weight, define("y", (1, 8192, 1, rows), conv("x", 2))],
            name=name,
        )
        for name, rows in (("prefill", 4), ("infer", 1))
    ]


def flexible_blockwise_int8(weights):
    data, scale = weights.add((8192, 2048), "int8"), weights.add((8192, 64), scale=2**-12)
    lines = [
        define(
            "w", (8192, 2048), f"constexpr_blockwise_shift_scale(data = {data}, scale = {scale})"
        ),
        define("y", (1, "?", 8192), "linear(weight = w, x = x)"),
    ]
    attributes = flexible("RangeDims", "[[1, 1], [1, -1], [2048, 2048]]")
    return [function(f"{tensor((1, '?', 2048))} x", lines, attributes=attributes)]


def ios16_int8_of_rank_3(weights):
    shape = 8192, 1024, 2
    data, scale = weights.add(shape, "int8"), weights.add((8192,), scale=2**-12)
    attributes = (
        f", axis = int32(0), quantized_data = {data}, scale = {scale}, zero_point = int8(3)"
    )
    lines = [
        define("w", shape, "constexpr_affine_dequantize()", attributes),
        define("y", (1, 8192, 2), conv("x", 1)),
    ]
    return [function(f"{tensor((1, 1024, 3))} x", lines)]


def ios16_palette(weights):
    indices, lut = weights.add((8192 * 2048,), "uint8"), weights.add((16,))
    attributes = f", indices = {indices}, lut = {lut}, shape = tensor<uint32, [2]>([8192, 4096])"
    lines = [
        define("w", (8192, 4096), "constexpr_lut_to_dense()", attributes),
        define("y", (8192,), "linear(weight = w, x = x)"),
    ]
    return [function(f"{tensor((4096,))} x", lines)]


def matmul_with_an_inline_weight_of_rank_3(weights):
    flags = "transpose_x = bool(false), transpose_y = bool(false)"
    call = f"matmul({flags}, x = x, y = {weights.add((1, 2048, 4096))})"
    return [function(f"{tensor((1, 2, 2048))} x", [define("y", (1, 2, 4096), call)])]


def as_version_1_0_from_windows(text):
    text = re.sub(r"(?<= )(string|u?int\d+|bool)(?=\()", r"tensor<\1, []>", text)
    return "\ufeff" + text.replace("program(1.3)", "program(1.0)").replace("\n", "\r\n")


@pytest.mark.parametrize("axis", ["out", "in"])
@pytest.mark.parametrize(
    ("functions", "respell"),
    [
        (loop_with_a_state, str),
        (functions_that_share_grouped_palettes, str),
        (flexible_blockwise_int8, str),
        (matmul_with_an_inline_weight_of_rank_3, str),
        (ios16_int8_of_rank_3, as_version_1_0_from_windows),
        (ios16_palette, as_version_1_0_from_windows),
    ],
)
def test_a_split_clears_the_notch_and_keeps_the_numbers(tmp_path, functions, respell, axis):
    source, output, weights = tmp_path / "a.mlmodelc", tmp_path / "b.mlmodelc", Weights()
    (source / "weights").mkdir(parents=True)
    (source / "model.mil").write_bytes(respell(program(*functions(weights))).encode())
    (source / "weights" / "weight.bin").write_bytes(weights.data)
    may_be_clear = functions is functions_that_share_grouped_palettes
    assert plan(source).counts == {"warning" if may_be_clear else "error": 1}
    result = split(source, output, axis=axis)
    assert not result.fails and result.output_bytes < 1.07 * result.input_bytes
    assert set(plan(output).counts) == {None}
    steps = 2 if functions is loop_with_a_state else 1
    assert_same_results(interpret(source, steps), interpret(output, steps), axis)
    text = (output / "model.mil").read_text()
    assert ("tensor<string, []>(" in text) != ("= string(" in text)


def split_text(tmp_path, text, weights):
    source, output = tmp_path / "a.mlmodelc", tmp_path / "b.mlmodelc"
    (source / "weights").mkdir(parents=True)
    (source / "model.mil").write_text(text)
    (source / "weights" / "weight.bin").write_bytes(weights.data)
    assert not split(source, output).fails
    return (output / "model.mil").read_text(), (output / "weights" / "weight.bin").read_bytes()


def test_blobs_inside_lists_move_with_the_rest(tmp_path):
    weights, kind = Weights(), f"list<{tensor((8,))}, 2>"
    weight, (a, b, c) = weights.add((4096, 2048)), (weights.add((8,)) for _ in range(3))
    lines = [
        const("w", (4096, 2048), weight),
        define("y", (1, 4096), "linear(weight = w, x = x)"),
        f"{kind} both = const()[val = {kind}([{a}, {b}])];",
    ]
    extra = f'[extra = dict<string, {tensor((8,))}>({{{{"BLOBFILE(", {c}}}}})] '
    old = program(function(f"{tensor((1, 2048))} x", lines, attributes=extra))

    def small_blobs(text, data):
        offsets = map(int, re.findall(r"\[8\]>\(BLOBFILE.*?uint64\((\d+)", text))
        return [(data[at : at + 16], data[at + 64 : at + 80]) for at in offsets]

    before = small_blobs(old, weights.data)
    assert len(before) == 3 and small_blobs(*split_text(tmp_path, old, weights)) == before


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_comments_are_kept(tmp_path, newline):
    weights = Weights()
    lines = [
        "// 3 above the weight",
        const("w", (4096, 2048), weights.add((4096, 2048))) + " // 4 after the weight",
        '// 5 it\'s "the" layer;',
        define("h", (1, 4096), "linear(weight = w, x = x // 6 inside\n)") + " // 7 after the layer",
        define("y", (1, 4096), "relu(x = h)", ', url = string("a://b")') + " // 8 untouched",
        "// 9 last in the block",
    ]
    body = function(f"{tensor((1, 2048))} x", lines)
    old = "// 1 licence\n" + program("// 2 the function\n", body) + "\n// 10 the end\n"
    new, _ = split_text(tmp_path, old.replace("\n", newline), weights)
    assert re.findall("// .*", new) == re.findall("// .*", old)
    assert re.search(r"concat\(.*; // 7 .*\n.*relu\(.*a://b.*; // 8", new)
