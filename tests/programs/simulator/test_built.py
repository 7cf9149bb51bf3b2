"""Programs that we build, against NumPy."""

import re
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import one_relu, xor
from tdtools.testing.recipes import Data, Recipe

SEEDS = st.integers(0, 1000).map(np.random.default_rng)
TARGETS = st.sampled_from(["h13", "h14", "h16", "h18"])


def recipe_of(target, y, *inputs):
    tensors = [data.tensor(name, "input") for name, data in zip("xz", inputs, strict=False)]
    return Recipe(target, tensors=[y.tensor("y", "output"), *tensors], weights=bytearray())


def bare(recipe):
    tasks = b"".join(task.raw + bytes(-task.size % 16) for task in recipe.load().tasks)
    return tdtools.load(b"\1" + bytes(15) + tasks, raw=recipe.target)


def with_kernels(recipe, folder, *kernels):
    """Return the program with these arrays packed by the assembler, a task's after another's."""
    head, *tasks = re.split(r"(?m)^(?=task)", tdtools.disassemble(recipe.build(), arrays={}))
    for index, (weight, bias) in enumerate(kernels):
        np.save(folder / f"w{index}.npy", weight)
        np.save(folder / f"b{index}.npy", 0 if bias is None else bias)
        tasks[index] += f"kernel w{index}.npy" + f" bias=b{index}.npy" * (bias is not None) + "\n"
    (folder / "p.tds").write_text(re.sub(r"(?m)^weights.*", "", head) + "".join(tasks))
    written = tdtools.assemble(folder / "p.tds", folder / "p.hwx")
    assert written.findings == ()
    return written.program


def correlate(x, weight, padding):
    """Both arrays have the groups first, and the rows and columns last."""
    padded = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in padding)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[3:], (2, 3))
    if x.shape[1] != weight.shape[2]:
        return np.einsum("gohwij,goij->gohw", windows, weight[:, :, 0])
    return np.einsum("gchwij,gocij->gohw", windows, weight)


@given(data=st.data(), target=TARGETS, random=SEEDS)
def test_convolutions(data, target, random, tmp_path_factory):
    groups, inputs, outputs = (data.draw(st.integers(1, most)) for most in (3, 6, 150))
    sides = [data.draw(st.integers(1, 3)) for _ in "hw"]
    padding = [data.draw(st.integers(0, side - 1)) for side in sides]
    is_depthwise, has_bias = data.draw(st.booleans()), data.draw(st.booleans())
    outputs = (
        inputs if is_depthwise else data.draw(st.sampled_from([outputs, outputs // 16 * 16 or 8]))
    )
    x = random.integers(-4, 5, (groups, inputs, 4, 5))
    weight = random.integers(-4, 5, (groups, outputs, 1 if is_depthwise else inputs, *sides))
    bias = random.integers(-9, 9, (groups, outputs, 1, 1)) * has_bias
    expected = np.maximum(correlate(x, weight, padding) + bias, 0) / 2
    source = Data(inputs, 4, 5, 5, groups=groups, by_rows=data.draw(st.booleans()))
    result = Data(*expected.shape[1:], 4, groups=groups)
    recipe = recipe_of(target, result, source)
    names = "kernel_height", "kernel_width", "pad_top", "pad_left", "unicast_enable", "ocg_size"
    keeps_tiles = data.draw(st.booleans())
    values = *sides, *padding, int(is_depthwise), data.draw(st.integers(0, 3))
    options = {f"common.{name}": value for name, value in zip(names, values, strict=True)}
    options |= {"ne.bias_enable": int(has_bias), "ne.nonlinear_mode": "relu", "ne.post_scale": 0.5}
    options["common.fill_lower_cores"] = int(keeps_tiles)
    recipe.add("conv", [source], result, options)
    kernel = weight.reshape(-1, *weight.shape[2:]), bias.ravel() if has_bias else None
    program = with_kernels(recipe, tmp_path_factory.mktemp("conv"), kernel)
    assert np.array_equal(tdtools.run(program, {"x": x})["y"], expected)
    assert np.array_equal(tdtools.weights(program)["task0.weight"], kernel[0])


def one_input_layer(outputs, ocg_size, folder):
    source, result = Data(1, 1, 1, 5), Data(outputs, 1, 1, 4)
    recipe = recipe_of("h14", result, source)
    recipe.add("conv", [source], result, {"common.ocg_size": ocg_size})
    return with_kernels(recipe, folder, (np.arange(1, outputs + 1)[:, None], None))


def test_the_outputs_after_the_whole_rounds_are_shared_evenly(tmp_path):
    """Of 115 outputs, 16 lanes take 64 in tiles of four. Three then take four, the others three."""
    start = one_input_layer(115, 2, tmp_path).tasks[0].weight_location.section.offset
    lanes = np.frombuffer((tmp_path / "p.hwx").read_bytes()[start:], "f2").reshape(16, 32)
    assert lanes[[0, 2, 3, 15], :9].tolist() == [
        [1, 2, 3, 4, 65, 66, 67, 68, 0],
        [9, 10, 11, 12, 73, 74, 75, 76, 0],
        [13, 14, 15, 16, 77, 78, 79, 0, 0],
        [61, 62, 63, 64, 113, 114, 115, 0, 0],
    ]


def test_a_kernel_starts_on_a_line_behind_the_other_weights(save, tmp_path):
    one_input_layer(16, 0, tmp_path)
    save(b"odd", "first.bin")
    text = (tmp_path / "p.tds").read_text().replace("\ntask", "\nweights first.bin\ntask")
    program = tdtools.assemble(save(text, "q.tds"), tmp_path / "q.hwx").program
    assert program.tasks[0].weight_location.offset == 64
    assert tdtools.run(program, {"x": [2]})["y"].ravel().tolist() == list(range(2, 34, 2))


@pytest.mark.parametrize(("target", "cores"), [("h16", range(8)), ("h17", [0, 4])])
def test_a_group_of_cores_reads_the_lane_of_its_first(target, cores, tmp_path):
    source, result = Data(1, 1, 1, 5), Data(6, 1, 1, 4)
    recipe = recipe_of(target, result, source)
    recipe.add("conv", [source], result, {"common.active_cores": 1, "header.core_enable": 4})
    values = {name: value for name, value in recipe.tasks[0].items() if "coeff" not in name}
    recipe.tasks[0] = values | {"common.work_unit_stack": 2}
    program = with_kernels(recipe, tmp_path, (np.arange(1, 7)[:, None], None))
    assert [lane.core for lane in program.tasks[0].lanes] == list(cores)
    assert tdtools.run(program, {"x": [1]})["y"].ravel().tolist() == [1, 2, 3, 4, 5, 6]


@given(target=TARGETS, random=SEEDS, cut=st.integers(1, 39))
def test_splitting_a_layer_leaves_its_result_unchanged(target, random, cut, tmp_path_factory):
    x, weight = random.normal(size=(9000, 3)), random.normal(size=(40, 9000)).astype("f2")
    source, result = Data(9000, 1, 3, 5), Data(40, 1, 3, 4)
    outputs = []
    for edges in ([0, 40], [0, cut, 40]):
        recipe, spans = recipe_of(target, result, source), list(pairwise(edges))
        for first, end in spans:
            recipe.add("conv", [source], result._replace(channels=end - first, offset=first * 64))
        kernels = [(weight[first:end], None) for first, end in spans]
        program = with_kernels(recipe, tmp_path_factory.mktemp("split"), *kernels)
        outputs.append(tdtools.run(program, {"x": x})["y"].reshape(40, 3))
    assert np.array_equal(*outputs)
    assert np.allclose(outputs[0], weight @ x.astype("f2").astype(float), 1e-3, 1e-3)


OPERATIONS = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "sum_square": lambda a, b: (a + b) ** 2,
}
REDUCTIONS = {None: lambda x, **_: x, "sum": np.sum, "max": np.max}


@given(
    target=st.sampled_from(["h13", "h14"]),
    random=SEEDS,
    operation=st.sampled_from(list(OPERATIONS)),
    reduction=st.sampled_from(list(REDUCTIONS)),
    shape=st.tuples(*(st.sampled_from([1, size]) for size in (3, 2, 5))),
    sign=st.sampled_from([1, -1]),
)
def test_elementwise_tasks_and_reductions(target, random, operation, reduction, shape, sign):
    x, z = random.integers(-3, 4, (1, 3, 2, 5)), random.integers(-3, 4, (1, *shape))
    each = abs(OPERATIONS[operation](2 * x, sign * z)) / 2 + 1
    expected = REDUCTIONS[reduction](each, axis=(2, 3), keepdims=True)
    sources, result = [Data(3, 2, 5, 5), Data(*shape, 6)], Data(*expected.shape[1:], 4)
    options = {
        "operation": operation,
        "pre_scale": 2.0,
        "condition": "abs",
        "scale": 0.5,
        "bias": 1.0,
    }
    options |= {
        "second_source": "src2" if sign > 0 else "negated_src2",
        "pool_mode": reduction or 0,
    }
    recipe = recipe_of(target, result, *sources)
    kind = "reduce" if reduction else "add"
    recipe.add(kind, sources, result, {f"pe.{name}": value for name, value in options.items()})
    assert np.array_equal(tdtools.run(recipe.load(), {"x": x, "z": z})["y"], expected)


def test_a_table_and_a_transpose():
    x = np.linspace(-5, 5, 24).reshape(1, 3, 2, 4)
    source, turned, result = Data(3, 2, 4, 5), Data(4, 2, 3, offset=0x1000), Data(4, 2, 3, 4)
    recipe = recipe_of("h15", result, source)
    recipe.add("copy", [source], turned, {"common.out_transpose": 1})
    recipe.add("lut", [turned], result)
    results = tdtools.run(recipe.load(), {"slot5": x}, trace=True)
    assert list(results) == ["task0", "task1", "y"]
    assert np.allclose(results["y"], np.tanh(x).swapaxes(1, 3), atol=0.007)


def test_the_fixture_computes_xor(cli, tmp_path):
    result = cli(
        "run", "fixtures/xor.hwx", "--input", "x=fixtures/xor_x.npy", "-o", tmp_path / "y.npz"
    )
    assert (result.status, result.err) == (0, "")
    assert np.load(tmp_path / "y.npz")["y"].ravel().tolist() == [0, 1, 1, 0]


def test_a_bare_stream_takes_its_weights_as_bytes():
    inputs = {"slot5": [0, 0, 1, 1, 0, 1, 0, 1], "slot1": np.frombuffer(xor().weights, np.uint8)}
    assert tdtools.run(bare(xor()), inputs)["slot4"].tolist() == [[[[0, 1, 1, 0]]]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"common.task_type": "pool"}, "common.task_type is pool"),
        ({"ne.palette_enable": 1, "ne.palette_bits": 3}, "ne.palette_bits is 3"),
        ({"common.upsample_x": 2}, "common.upsample_x is 2"),
        ({"common.stride_x": 2}, "common.stride_x is 2"),
        ({"common.kernel_depth": 2}, "common.kernel_depth is 2"),
        ({"ne.op_mode": "multiply"}, "ne.op_mode is multiply"),
        ({"ne.post_scale_enable": 1}, "ne.post_scale_enable is 1"),
        ({"kernel_dma.post_scale_enable": 1}, "kernel_dma.post_scale_enable is 1"),
        ({"common.upsample_x": 0}, "common.upsample_x is 0"),
        ({"tile_dma_dst.dst_mem_format": 0}, "tile_dma_dst.dst_mem_format is 0"),
        ({"tile_dma_dst.dst_truncate": 1}, "tile_dma_dst.dst_truncate is 1"),
        ({"tile_dma_dst.spare": 1}, "tile_dma_dst.spare is 1"),
        ({"ne.mac_config.unnamed": 1 << 31}, "ne.mac_config.unnamed is 0x80000000"),
        ({"ne.post_scale": 0.0}, "ne.post_scale is 0.0"),
        ({"ne.matrix_bias_enable": 1}, "ne.matrix_bias_enable is 1"),
        ({"ne.acc_bias_shift": 3}, "ne.acc_bias_shift is 3"),
        ({"ne.binary_point": 2}, "ne.binary_point is 2"),
        ({"l2.src1_relu": 1}, "l2.src1_relu is 1"),
        ({"l2.src1_interleave": 2}, "l2.src1_interleave is 2"),
        ({"l2.result_type": "dma_alt"}, "l2.result_type is dma_alt"),
        ({"unknown.0x7000": 5}, "unknown.0x7000 is 5"),
        ({"l2.src1_type": "l2_chain"}, "src1 is chained, but the task before hands on"),
        ({"l2.src1_base": 0x2000}, "src1 reads L2 at 0x2000, which nothing wrote"),
        (
            {"tile_dma_dst.dst_base": 64},
            "the task writes output y up to 0x48, past its end at 0x40",
        ),
        ({"tile_dma_dst.dst_base.slot": 9}, "dst names slot 9, which holds no buffer"),
        ({"kernel_dma.kernel_base": 192}, "the constants from 0xc0 to 0xc4 are not in the file"),
        ({"kernel_dma.coeff_size[0]": 0}, "kernel_dma.coeff_size[0] is 0 ("),
    ],
)
def test_what_is_not_understood_is_refused(changes, message, cli, save, tmp_path):
    recipe = xor()
    recipe.tasks[1] |= changes
    result = cli(
        "run", save(recipe.build()), "--input=x=fixtures/xor_x.npy", "-o", tmp_path / "y.npz"
    )
    assert (result.status, f"task 1: {message}" in result.err) == (2, True), result.err
    assert not (tmp_path / "y.npz").exists()


def test_an_output_that_is_not_all_written_is_refused():
    recipe = one_relu()
    recipe.tasks[0] |= {"common.in_width": 16, "common.out_width": 16}
    with pytest.raises(tdtools.RunError, match="output y at 0x20, which nothing wrote"):
        tdtools.run(recipe.load(), {"x": np.zeros(32)})


def test_a_program_that_needs_too_much_memory_is_refused():
    recipe = one_relu()
    recipe.scratch_bytes = 1 << 40
    with pytest.raises(tdtools.RunError, match="the limit is 4 GiB"):
        tdtools.run(recipe.load(), {"x": np.zeros(32)})


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "no array is given for x."),
        ({"xx": np.zeros(8)}, "there is no input xx; did you mean x?"),
        ({"x": np.zeros(9)}, "x has 9 elements, but its tensor has 8."),
        ({"x": np.zeros(8), "slot5": np.zeros(8)}, "x is given twice."),
        ({"x": ["a"] * 8}, "x must be an array of real numbers"),
    ],
)
def test_a_wrong_input_gets_a_list_of_the_tensors(inputs, cause):
    with pytest.raises(tdtools.UsageError) as error:
        tdtools.run(xor().load(), inputs)
    assert cause in str(error.value)
    assert "Inputs: x (slot5), float16 1x2x1x4. Outputs: y (slot4)" in str(error.value)


def test_no_pickle_is_loaded(cli, tmp_path):
    np.save(tmp_path / "x.npy", np.array([object()] * 8), allow_pickle=True)
    result = cli("run", "fixtures/xor.hwx", f"--input=x={tmp_path / 'x.npy'}")
    assert (result.status, "not an .npy file of numbers" in result.err) == (2, True)


def test_weights_names_a_format_that_it_does_not_know(cli, save, tmp_path):
    recipe = xor()
    recipe.tasks[0] |= {"ne.palette_enable": 1, "ne.palette_bits": 3}
    path, output = save(recipe.build()), tmp_path / "w.npz"
    result = cli("weights", path, "-o", output)
    assert (result.status, "3-bit palette of fp16" in result.err, output.exists()) == (
        2,
        True,
        False,
    )
    assert cli("weights", path, "--task=1", "-o", output).status == 0
    assert np.load(output)["task1.weight"].ravel().tolist() == [1, -2]
    assert "not in the file" in cli("weights", "fixtures/flow.hwx").err


def test_other_commands_do_not_import_numpy(tmp_path):
    commands = [
        ["lint", "fixtures/xor.hwx"],
        ["--help"],
        ["convert", "fixtures/xor.hwx", f"-o{tmp_path}/x.anec"],
    ]
    code = "import sys; from tdtools.cli.main import run; "
    code += f"[*map(run, {commands})]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert ("tdtools.programs.load" in modules, "numpy" in modules) == (True, False)
