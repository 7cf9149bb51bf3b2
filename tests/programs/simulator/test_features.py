"""What real programs use and the recipes do not, in programs that we build."""

import struct

import numpy as np
import pytest

import tdtools
from fixtures.build import xor
from tdtools.testing.recipes import Data
from tests.programs.simulator.test_built import bare, recipe_of

RANDOM = np.random.default_rng(0)


def integers(*shape):
    return RANDOM.integers(-4, 5, shape)


def sparse_tile(weight, bias, stride, mask_bits, columns):
    """Return the bytes of a tile of 3×3 kernels, one weight at a time."""
    side = range(3 + 3 % stride)
    taps = sorted(np.ndindex(len(side), len(side)), key=lambda t: (t[0] % stride, t[1] % stride, t))
    padded = np.pad(weight, [(0, columns - len(weight)), (0, 0), (0, 1), (0, 1)]).astype("f2")
    values = [v for c in range(weight.shape[1]) for y, x in taps for v in padded[:, c, y, x]]
    data = b""
    for first in range(0, len(values), mask_bits):
        some = values[first : first + mask_bits]
        mask = sum(1 << bit for bit, value in enumerate(some) if value)
        data += mask.to_bytes(mask_bits // 8, "little")
        data += b"".join(value.tobytes() for value in some if value)
    return bias.astype("f2").tobytes() + len(data).to_bytes(3, "little") + data


def with_lanes(recipe, *lanes):
    """Give a recipe's one task these lanes, 2 KiB apart."""
    recipe.weights, recipe.weight_bytes = (
        b"".join(e.ljust(2048, b"\0") for e in lanes),
        2048 * len(lanes),
    )
    for core in range(len(lanes)):
        recipe.tasks[0] |= {f"kernel_dma.coeff_size[{core}]": 2048}
        recipe.tasks[0] |= {f"kernel_dma.coeff_base[{core}]": 2048 * core}
    return recipe


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("target", "mask_bits"), [("h13", 8), ("h14", 16)])
@pytest.mark.parametrize(("size", "is_small", "columns"), [(4, 0, 4), (1, 0, 2), (1, 1, 4)])
def test_sparse_weights(stride, target, mask_bits, size, is_small, columns):
    x, weight, bias = integers(3, 6, 6), integers(16, 3, 3, 3), integers(16)
    source, result = Data(3, 6, 6, 5), Data(16, 6 // stride, 6 // stride, 4)
    recipe = recipe_of(target, result, source)
    common = {"kernel_height": 3, "kernel_width": 3, "stride_y": stride, "stride_x": stride}
    common |= {"pad_top": 1, "pad_left": 1, "ocg_size": size // 2, "active_cores": 1}
    options = {f"common.{name}": value for name, value in common.items()}
    options |= {"ne.bias_enable": 1, "ne.sparse_enable": 1, "common.small_source_mode": is_small}
    recipe.add("conv", [source], result, options)
    tiles = [
        sparse_tile(weight[n : n + size], bias[n : n + size], stride, mask_bits, columns)
        for n in range(0, 16, size)
    ]
    with_lanes(recipe, b"".join(tiles[::2]), b"".join(tiles[1::2]))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0,), (1,), (1,)]), (3, 3), (1, 2)
    )
    expected = np.einsum("chwij,ocij->ohw", windows, weight) + bias[:, None, None]
    assert np.array_equal(
        tdtools.run(recipe.load(), {"x": x})["y"][0], expected[:, ::stride, ::stride]
    )
    assert np.array_equal(tdtools.weights(recipe.load())["task0.weight"], weight)
    recipe.weights = recipe.weights[: 2 * size] + b"\xff\xff" + recipe.weights[2 * size + 2 :]
    with pytest.raises(tdtools.RunError, match=r"a sparse tile in lane 0 has .* but says 65535"):
        tdtools.weights(recipe.load())


@pytest.mark.parametrize("target", ["h13", "h16"])
def test_interleaved_channels(target):
    x, planes, pairs = integers(4, 2, 3), Data(4, 2, 3, 5), Data(2, 2, 6, 5)
    woven = x.reshape(2, 2, 2, 3).transpose(0, 2, 3, 1).reshape(2, 2, 6)
    for field, source, result, given, expected in [
        ("tile_dma_src.src1_interleave", pairs, planes, woven, x),
        ("tile_dma_dst.dst_interleave", planes, pairs, x, woven),
    ]:
        recipe = recipe_of(target, result._replace(slot=4), source)
        recipe.add("copy", [planes], planes._replace(slot=4), {field: 2})
        assert np.array_equal(tdtools.run(recipe.load(), {"x": given})["y"][0], expected)


@pytest.mark.parametrize(("second", "sign"), [("src2", 1), ("negated_src2", -1)])
def test_gain_offset(second, sign):
    x, z = integers(3, 4, 5), integers(3, 2, 1)
    source, rows, result = Data(3, 4, 5, 5), Data(3, 2, 1, 6), Data(3, 4, 5, 4)
    recipe = recipe_of("h14", result, source, rows)
    options = {"common.task_type": "gain_offset", "pe.second_source": second}
    recipe.add("add", [source, rows], result, options)
    y = tdtools.run(recipe.load(), {"x": x, "z": z})["y"]
    assert np.array_equal(y[0], (x + sign * z[:, :1]) * z[:, 1:])


def test_dma_alt_keeps_a_source_in_l2():
    x, source, result = integers(3, 2, 8), Data(3, 2, 8, 5), Data(3, 2, 8, 4)
    kept, sums = Data(3, 2, 8, offset=0x8000), Data(3, 1, 1, offset=0x9000)
    recipe = recipe_of("h14", result, source)
    options = {f"l2.src1_{axis}_stride": step for axis, step in kept.strides.items()}
    recipe.add("reduce", [source], sums, options | {"l2.src1_base": kept.offset})
    recipe.add("add", [kept, sums], result, {"pe.first_source": "negated_src1"})
    with pytest.raises(tdtools.RunError, match="task 1: src1 reads L2 at 0x8000, which nothing"):
        tdtools.run(recipe.load(), {"x": x})
    recipe.tasks[0]["l2.src1_type"] = "dma_alt"
    y = tdtools.run(recipe.load(), {"x": x})["y"]
    assert np.array_equal(y[0], x.sum((1, 2), keepdims=True) - x)


def through_table(x, mode, shift, knots, lines=(0, 0, 0, 0), limits=(-np.inf, np.inf)):
    source, result = Data(1, 1, len(x), 5), Data(1, 1, len(x), 4)
    recipe = recipe_of("h14", result, source)
    recipe.add("lut", [source], result)
    recipe.weights[:86] = struct.pack("<41e2h", *limits, -7, 7, *knots, *lines, shift, mode)
    return tdtools.run(recipe.load(), {"x": x})["y"].ravel()


K = np.arange(33)
SIGNED, POSITIVE = np.linspace(-4, 4, 65), np.geomspace(0.01, 900, 65)


@pytest.mark.parametrize(
    ("mode", "shift", "knots", "function", "x"),
    [
        (0x01, 2, np.sin(K / 4 - 4), np.sin, SIGNED),
        (0x02, 3, np.exp(K / 8 - 4), np.exp, -abs(SIGNED)),
        (0x60, 3, np.tanh(K / 8), np.tanh, SIGNED),
        (0x63, 0, 0 * K, lambda x: x - np.trunc(x), SIGNED),
        (0x64, 0, 0 * K, np.trunc, SIGNED),
        (0x67, 6, 1 / (0.5 + K / 64), np.reciprocal, np.r_[POSITIVE, -POSITIVE]),
        (0xC9, 6, np.log2(0.5 + K / 64), np.log2, POSITIVE),
        (0xC5, 4, np.sqrt(K / 16), np.sqrt, POSITIVE),
        (0xC6, 4, (K.clip(1) / 16) ** -0.5, lambda x: x**-0.5, POSITIVE),
        (0x0A, 5, 2 ** (K / 32), np.exp2, SIGNED * 1.7),
    ],
)
def test_the_modes_of_a_table(mode, shift, knots, function, x):
    assert np.allclose(through_table(x, mode, shift, knots), function(x), rtol=0.01, atol=0.002)


def test_a_tables_limits_and_lines():
    x = [-5, -4, -2, 0, 2, 6, 9]
    y = through_table(x, 0x01, 64, K, lines=(0.5, 1, 2, -1), limits=(-4, 6))
    assert y.tolist() == [-7, -7, 0, 16, 3, 7, 7]
    with pytest.raises(tdtools.RunError, match="task 0: its look-up table has the mode 0x3,"):
        through_table(x, 0x03, 0, K)


def test_the_fp32_scale_and_bias_of_newer_chips():
    x, source, result = integers(2, 1, 4), Data(2, 1, 4, 5), Data(2, 1, 4, 4)
    recipe = recipe_of("h18", result, source)
    recipe.add("add", [source], result, {"pe.scale": 0.5, "pe.bias": -1.5})
    assert np.array_equal(tdtools.run(recipe.load(), {"x": x})["y"][0], x / 2 - 1.5)
    recipe.tasks[0]["pe.pre_scale"] = 0.25
    with pytest.raises(tdtools.RunError, match=r"pe.pre_scale is 0\.25 "):
        tdtools.run(recipe.load(), {"x": x})


@pytest.mark.parametrize(
    ("target", "values"),
    [
        ("h16", {"pe.lut_param[0]": 0x80000000, "common.l2_barrier": 1}),
        ("h13", {"common.task_config.unnamed": 0x800001}),
    ],
)
def test_values_of_apples_residual_blocks(target, values):
    """aurora-silicon/mil-hwx-compiler records these, in a ResNet-50 and in a hardswish."""
    x, source, result = integers(2, 1, 4), Data(2, 1, 4, 5), Data(2, 1, 4, 4)
    recipe = recipe_of(target, result, source)
    recipe.add("add", [source, source], result, {"pe.relu_enable": 1, **values})
    assert np.array_equal(tdtools.run(recipe.load(), {"x": x})["y"][0], np.maximum(2 * x, 0))


def test_the_output_of_a_bare_stream_has_its_axes_in_the_order_of_memory():
    x, source, result = integers(3, 2, 4), Data(3, 2, 4, 5), Data(3, 2, 4, 4, by_rows=True)
    recipe = recipe_of("h14", result, source)
    recipe.add("copy", [source], result)
    assert np.array_equal(tdtools.run(bare(recipe), {"slot5": x})["slot4"][0], x.swapaxes(0, 1))


def test_weights_of_several_types_can_be_given_only_as_bytes():
    recipe = xor()
    recipe.tasks[1]["ne.kernel_format"] = "int8"
    with pytest.raises(tdtools.UsageError, match="slot1, uint8 14"):
        tdtools.run(bare(recipe), {})


def test_an_array_in_place_of_the_weights_is_their_bytes():
    inputs = {"x": [0, 0, 1, 1, 0, 1, 0, 1], "slot1": np.zeros(192, np.uint8)}
    assert not tdtools.run(xor().load(), inputs)["y"].any()
    with pytest.raises(tdtools.UsageError, match="slot1 holds the weights: give 192 bytes"):
        tdtools.run(xor().load(), inputs | {"slot1": np.zeros(24)})


def single(kind, options, *shapes, target="h14"):
    """Return the recipe of one task, from the shapes of its sources and then of its result."""
    sources = [Data(*shape, slot) for slot, shape in enumerate(shapes[:-1], 5)]
    recipe = recipe_of(target, Data(*shapes[-1], 4), *sources)
    recipe.add(kind, sources, Data(*shapes[-1], 4), options)
    return recipe


def test_upsampling_with_a_repeated_edge():
    """Each phase takes one corner of a 3×3 window, and the phases lie innermost."""
    x, weight = integers(1, 3, 4), np.zeros((3, 3, 2, 2), "f2")
    for row, column in np.ndindex(2, 2):
        weight[2 * row, 2 * column, row, column] = 1
    sides = {f"common.{name}": 3 for name in ("kernel_height", "kernel_width")}
    sides |= {"common.pad_top": 1, "common.pad_left": 1, "l2.padding_mode": 2}
    recipe = single(
        "conv", sides | {"common.upsample_x": 2, "common.upsample_y": 2}, (1, 3, 4), (1, 6, 8)
    )
    recipe.tasks[0] |= {"common.out_height": 3, "common.out_width": 4}
    program = with_lanes(recipe, weight.tobytes()).load()
    y, padded = tdtools.run(program, {"x": x})["y"][0, 0], np.pad(x[0], 1, "edge")
    for row, column in np.ndindex(2, 2):
        assert np.array_equal(y[row::2, column::2], padded[2 * row :, 2 * column :][:3, :4])
    assert program.tasks[0].operation == "upsampling conv 3x3"


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 8])
def test_a_palette(bits):
    x, palette, codes = (
        integers(8),
        integers(1 << bits).astype("f2"),
        RANDOM.integers(0, 1 << bits, 8),
    )
    packed = sum(int(code) << bits * n for n, code in enumerate(codes)).to_bytes(bits, "little")
    recipe = single("conv", {"ne.palette_enable": 1, "ne.palette_bits": bits}, (8, 1, 1), (1, 1, 1))
    with_lanes(recipe, palette.tobytes().ljust(64, b"\0") + packed)
    assert tdtools.run(recipe.load(), {"x": x})["y"].item() == palette[codes] @ x


@pytest.mark.parametrize(
    ("options", "function", "words"),
    [
        ({"pe.relu_enable": 1}, lambda x, z: (x + z).clip(0), "add + relu"),
        ({"pe.relu_enable": 1, "pe.relu_max": 6.0}, lambda x, z: (x + z).clip(0, 6), "add + relu6"),
        ({"l2.src2_relu": 1}, lambda x, z: x + z.clip(0), "add of relu"),
        (
            {"l2.src1_relu": 1, "pe.pre_scale": -1.0},
            lambda x, z: z - x.clip(0),
            "weighted add of relu",
        ),
    ],
)
def test_rectifiers_of_the_planar_engine(options, function, words):
    x, z = integers(2, 4, 3, 8)
    program = single("add", options, x.shape, x.shape, x.shape).load()
    assert np.array_equal(tdtools.run(program, {"x": x, "z": z})["y"][0], function(x, z))
    assert program.tasks[0].operation == f"elementwise {words}"


def test_the_maximum_of_each_run_of_channels():
    x = integers(6, 2, 5)
    program = single("copy", {"ne.op_mode": "max"}, x.shape, (2, 2, 5)).load()
    assert np.array_equal(tdtools.run(program, {"x": x})["y"][0], x.reshape(2, 3, 2, 5).max(1))


def test_weights_of_one_need_no_lanes():
    x, options = integers(6, 2, 5), {"ne.kernel_mode": "unity", "ne.acc_bias": 0.5}
    program = single("conv", options, x.shape, (1, 2, 5)).load()
    assert np.array_equal(tdtools.run(program, {"x": x})["y"][0, 0], x.sum(0) + 0.5)


def test_acc_bias_has_no_effect_on_a_bypass():
    program = single("copy", {"ne.acc_bias": 1.0}, (1, 1, 2), (1, 1, 2)).load()
    assert tdtools.run(program, {"x": [3, 4]})["y"].ravel().tolist() == [3, 4]


def test_quantising():
    options = {"pe.scale": 8.0, "common.out_format": "int8", "tile_dma_dst.dst_mem_format": 1}
    recipe = single(
        "add", options | {"tile_dma_dst.dst_format_mode": 0}, (1, 1, 4), (1, 1, 4), target="h16"
    )
    y = tdtools.run(bare(recipe), {"slot5": [0.3, -1, 20, -20]})["slot4"]
    assert (y.dtype, y.ravel().tolist()) == (np.int8, [2, -8, 127, -128])


def test_an_unwritten_group_stride_is_0():
    x, z, source, result = (
        integers(2, 3, 1, 4),
        integers(3, 1, 4),
        Data(3, 1, 4, 5, groups=2),
        Data(3, 1, 4, 4, groups=2),
    )
    recipe = recipe_of("h15", result, source, Data(3, 1, 4, 6))
    recipe.add("add", [source, Data(3, 1, 4, 6)], result)
    del recipe.tasks[0]["tile_dma_src.src2_group_stride"]
    assert np.array_equal(tdtools.run(recipe.load(), {"x": x, "z": z})["y"], x + z)


def test_the_copy_of_an_interleaved_source_in_l2_is_planar():
    x, planes, kept = integers(4, 2, 8), Data(4, 2, 8, 5), Data(4, 2, 8, offset=0x8000)
    recipe = recipe_of("h16", planes._replace(slot=4), Data(2, 2, 16, 5))
    options = {f"l2.src1_{axis}_stride": step for axis, step in kept.strides.items()}
    options |= {"l2.src1_base": kept.offset, "l2.src1_type": "dma_alt", "l2.src1_interleave": 2}
    recipe.add(
        "copy", [planes], kept._replace(offset=0), options | {"tile_dma_src.src1_interleave": 2}
    )
    recipe.add("copy", [kept], planes._replace(slot=4))
    woven = x.reshape(2, 2, 2, 8).transpose(0, 2, 3, 1)
    assert np.array_equal(tdtools.run(recipe.load(), {"x": woven})["y"][0], x)


def test_the_weights_of_a_bare_stream_do_not_move_with_its_padding(cli, save, tmp_path):
    recipe = single("lut", {}, (1, 1, 4), (1, 1, 4), target="h13")
    task = recipe.load().tasks[0].raw
    padding = bytes(-len(task) % 16 - 1)
    for last in (b"\0", b"\1"):
        data = task + padding + last + recipe.weights
        program = tdtools.load(data, raw=f"h13:{len(task)}")
        assert np.allclose(
            tdtools.run(program, {"slot5": [-1, 0, 1, 2]})["slot4"],
            np.tanh([-1, 0, 1, 2]),
            atol=1e-3,
        )
        assert (len(program.warnings), program.tasks[0].sources[1].place) == (last[0], "weights")
        tdtools.disassemble(program, tmp_path / "p.tds")
        tdtools.assemble(tmp_path / "p.tds", tmp_path / "p.bin")
        assert (tmp_path / "p.bin").read_bytes() == data
