"""`split` on compiled programs: the pieces compute what the layer did, and miss the notch."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tdtools
from tdtools import testing
from tdtools.programs.assembly.activations import TABLES
from tdtools.programs.split import tasks as encoder
from tdtools.testing.recipes import Data, Recipe
from tests.programs.real import layer_programs

RANDOM = np.random.default_rng(0)
# With a notch at every 128 KiB, a layer of 512 → 2048 channels meets it.
PERIOD = 1 << 17
SHORT = replace(tdtools.notch.profile_for("m3"), period_bytes=PERIOD, lap_us=100)
REAL = [
    "h13_matmul_m1_k2048_n4096",
    "h14_matmul_m1_k2048_n4096",
    "h14_matmul_m1_k4096_n4096",
    "h14_matmul_m1_k8192_n4096",
    "h14_mlp_m1_k2048_h4096",
]


def draw(*shape):
    return RANDOM.uniform(-1, 1, shape).astype("f2")


def check(before, after, inputs, chip=None):
    """The results are the same to the bit, since the order of summing does not show in them."""
    assert tdtools.lint(after, strict=True, chip=chip) == []
    ours, theirs = (tdtools.run(each, inputs) for each in (before, after))
    assert ours.keys() == theirs.keys() and all((ours[k] == theirs[k]).all() for k in ours)
    assert all(np.isfinite(each).all() and each.any() for each in ours.values())
    summary = tdtools.diff(before, after).summary
    assert summary.split and not summary.changed and not summary.unpaired


def with_weights(stream):
    """Return a real stream as a .hwx, with weights of our own, and its input."""
    layers = [task for task in stream.tasks if task.op.kernel]
    end = max(t.op.weights.offset + lane.base + lane.size for t in layers for lane in t.lanes)
    weights = (draw(end // 2) / 32).view(np.uint8)
    for task in (each for each in layers if each.op.lookup):
        for lane in task.lanes:
            weights[task.op.weights.offset + lane.base :][:128] = list(TABLES["gelu"])
    first, last = stream.tasks[0].op.sources[0], stream.tasks[-1].op.result
    sizes = layers[0].op.kernel.inputs, layers[-1].op.kernel.outputs
    head = f"input x shape=1x1x1x{sizes[0]} slot={first.slot}\nweights w\n"
    head += f"output y shape=1x1x1x{sizes[1]} slot={last.slot}\n"
    text = re.sub(r"(?m)^(?=task)", head, tdtools.disassemble(stream), count=1)
    return tdtools.assemble(text, arrays={"w": weights}).program, {"x": draw(sizes[0])}


@pytest.mark.parametrize("name", REAL)
def test_the_real_streams_on_the_notch(corpus, name):
    before, inputs = with_weights(tdtools.load(corpus / f"streams/{name}.bin", raw=name[:3]))
    result = tdtools.split(before)
    check(before, result.program, inputs)
    advised = [tdtools.suggest_split(task) for task in before.tasks if task.op.kernel]
    assert [layer.pieces for layer in result.layers] == advised and not result.fails
    assert result.program.weight_bytes - before.weight_bytes == 16 * 128 * ("mlp" in name)


def test_a_real_bare_stream_keeps_its_weights(corpus, cli, tmp_path):
    data = (corpus / f"streams/{REAL[0]}.bin").read_bytes()
    weights = (draw(2048 * 4096) / 32).tobytes()
    (tmp_path / "in.bin").write_bytes(data + bytes(-len(data) % 16) + weights)
    assert cli("split", "--raw=h13", tmp_path / "in.bin", "-o", tmp_path / "out.bin").status == 0
    programs = (tdtools.load(tmp_path / name, raw="h13") for name in ("in.bin", "out.bin"))
    check(*programs, inputs := {"slot5": draw(2048)})
    # Without its weights, the pieces read their slices where those are.
    bare = tdtools.load(data, raw="h13")
    check(bare, tdtools.split(bare).program, inputs | {"slot1": weights})


@pytest.mark.parametrize(
    ("name", "first", "count"),
    [("h14_matmul_m256_k2048_n2048_split", 1, 8), ("h16_pw1024_x6_split", 2, 2)],
)
def test_the_pieces_are_apples(corpus, name, first, count):
    """Apple's pieces are joined into one task, which is then cut as they were."""
    (apple,) = (program for each, _, program in layer_programs(corpus) if each == name)
    pieces = apple.tasks[first : first + count]
    size, lowest = pieces[0].lanes[0].size, min(task["dst_base"] for task in pieces)
    whole = pieces[0].fields | {"common.out_channels": count * pieces[0]["out_channels"]}
    whole |= {"tile_dma_dst.dst_base": lowest, "header.exe_cycles": 0}
    whole |= {"kernel_dma.kernel_base.slot": 1, "kernel_dma.kernel_base_hi.slot": 1}
    for core in range(16):
        whole[f"kernel_dma.coeff_base[{core}]"] = core * size * count
        whole[f"kernel_dma.coeff_size[{core}]"] = size * count
    before = [*(task.raw for task in apple.tasks[:first]), whole]
    program = tdtools.load(tdtools.build_file(apple.target, before))
    # The notch lies at every size of lane but that of Apple's pieces.
    chip = replace(SHORT, period_bytes=2 * size)
    ours = tdtools.split(program, chip=chip, only=f"task{first}").program.tasks[first:]
    same = ["task_id", "out_channels", "master_tag", "coeff_user_tag[0-15]", "dst_user_tag"]
    same += ["kernel_base", "coeff_base[0-15]", "coeff_size[0-15]", "l2.src1_type", "l2.src1_base"]
    for mine, theirs in zip(ours, pieces, strict=True):
        assert [mine[each] for each in same] == [theirs[each] for each in same]
        assert mine.get("src1_alias_conv_result", 0) == theirs.get("src1_alias_conv_result", 0)
        assert mine.op.result.footprint == theirs.op.result.footprint
    assert {task["dst_base"] for task in ours} == {task["dst_base"] for task in pieces}


def layers(target, options=(), hidden=None, width=1, outputs=2048, inputs=512):
    """Return x → a layer on the short notch → ReLU → a small layer → y."""
    x, y = Data(inputs, 1, width, 5), Data(8, 1, width, 4)
    hidden = (hidden or Data(0, 0, 0, 3))._replace(channels=outputs, height=1, width=width)
    after = hidden._replace(slot=None, offset=0x100000, chained=False)
    tensors = [y.tensor("y", "output"), x.tensor("x", "input")]
    recipe = Recipe(target, tensors=tensors, scratch_bytes=hidden.size, weights=bytearray())
    recipe.add("conv", [x], hidden, dict(options))
    recipe.add("lut", [hidden], after)
    recipe.add("conv", [after], y)
    return recipe


@settings(max_examples=25)
@given(
    target=testing.targets(),
    options=st.fixed_dictionaries(
        {"common.ocg_size": st.integers(0, 3)},
        optional={"ne.bias_enable": st.just(1), "ne.nonlinear_mode": st.just("lut")},
    ),
    in_l2=st.booleans(),
    width=st.sampled_from([1, 3, 40]),
    laps=st.integers(1, 3),
    rest=st.sampled_from([0, 0, 5]),
)
def test_a_built_program_of_any_generation(target, options, in_l2, width, laps, rest):
    cores = tdtools.schema(target).lane_count
    hidden = Data(0, 0, 0, None if in_l2 else 3, offset=0x80000 * in_l2)
    outputs, chip = laps * cores * PERIOD // (2 * 1024) + rest, SHORT
    before = layers(target, options, hidden, width, outputs, 1024).load()
    result = tdtools.split(before, chip=chip, only="task0")
    x = draw(*before.tensors[1].shape) / 4
    assert np.array_equal(*(tdtools.run(each, {"x": x})["y"] for each in (before, result.program)))
    assert [e for e in tdtools.lint(result.program, strict=True, chip=chip) if e.task < 2] == []
    pieces, has_table = result.layers[0].pieces, "ne.nonlinear_mode" in options
    assert result.added_bytes == (len(pieces) - 1) * cores * 128 * has_table
    assert [task["task_id"] for task in result.program.tasks] == list(range(len(pieces) + 2))


def test_what_follows_from_position():
    x, y = draw(1, 512, 1, 1), "output y shape=1x2048x1x1\n"
    text = f"format_version 1\ntarget h14\ninput x shape=1x512x1x1\n{y}tensor t shape=1x512x1x1\n"
    text += (
        "task first src1=x dst=t\ntable tanh\ntask layer=up src1=t dst=y\nkernel w\ntable gelu\n"
    )
    text += "dependency_task_id=first"
    before = tdtools.assemble(text, arrays={"w": draw(2048, 512)}).program
    after = tdtools.split(before, chip=SHORT).program
    check(before, after, {"x": x}, SHORT)
    columns = {
        "master_tag": [1, 2, 3],
        "dst_user_tag": [0, 1, 2],
        "master_last_task": [0, 0, 1],
        "log_events": [8, 0, 0x22],
        "debug_log_events": [0xFFF868, 0xFFF800, 0xFFF868],
        "src1_dependency_mode": [0, 1, 1],
        "tile_dma_src.src1_config.unnamed": [0, 0, 1 << 24],
        "dependency_task_id": [None, 0, 0],
    }
    assert {name: [task[name] for task in after.tasks] for name in columns} == columns
    assert [task.layers for task in after.tasks] == [(), ("up",), ("up",)]


def test_a_source_in_l2_stays_live():
    recipe = layers("h14")
    recipe.tasks[0] |= {"l2.src1_type": "dma_alt", "l2.src1_base": 0x1F000}
    before = recipe.load()
    after = tdtools.split(before, chip=SHORT).program
    check(before, after, {"x": draw(512)}, SHORT)
    found = [(task.op.sources[0].route, task["live_outs"]) for task in after.tasks[:2]]
    assert found == [("dma_alt", 0b110), ("l2", 0)]


@pytest.mark.parametrize("has_table", [False, True])
def test_shared_weights_are_stored_once(has_table):
    recipe = layers("h13", {"ne.nonlinear_mode": "lut"} if has_table else {})
    recipe.tasks.insert(0, recipe.tasks[0])
    recipe.layers = {0: ["a"], 1: ["b"]}
    before, inputs = recipe.load(), {"x": draw(512)}
    result = tdtools.split(before, chip=SHORT)
    check(before, result.program, inputs, SHORT)
    assert result.added_bytes == 16 * 128 * has_table
    # The other task needs the old order.
    result = tdtools.split(before, chip=SHORT, ignore="a")
    assert result.fails == has_table and result.added_bytes == 0
    assert not has_table or "task 0 needs its weights whole" in result.layers[0].reason
    result = tdtools.split(before, chip=SHORT, ignore="a", copy_shared=True)
    assert (len(result.program.tasks), result.layers[0].is_copied) == (5, has_table)
    assert np.array_equal(*(tdtools.run(each, inputs)["y"] for each in (before, result.program)))


@pytest.mark.parametrize(
    ("hidden", "changes", "reason"),
    [
        (Data(0, 0, 0, offset=0x80000, chained=True), {}, "chained"),
        (None, {"src1_base.slot": 3}, "overwrites its source"),
        (None, {"ne.sparse_enable": 1}, "sparse"),
        (None, {"ne.post_scale_shift": 1}, "ne.post_scale_shift is 1"),
        (None, {"common.in_channels": 500}, "hold more than its weights"),
    ],
)
def test_what_cannot_be_cut_is_named(cli, save, tmp_path, hidden, changes, reason):
    recipe = layers("h14", hidden=hidden, outputs=16384)
    recipe.tasks[0] |= {
        k.replace("src1_base", "tile_dma_src.src1_base"): v for k, v in changes.items()
    }
    result = cli("split", path := save(recipe.build()), "-o", tmp_path / "out.hwx")
    assert result.status == 1 and "not rewritten: task 0 in main" in result.out
    assert reason in result.out and (tmp_path / "out.hwx").read_bytes() == path.read_bytes()


def test_an_anec(cli, tmp_path):
    before = tdtools.convert(layers("h14", outputs=16384).build(), tmp_path / "in.anec").program
    report = cli("split", before.path, "-o", tmp_path / "out.anec", "--format=json").json
    assert report["layers"][0]["piece_names"] == ["task0", "task1"] and report["written"]
    check(before, tdtools.load(tmp_path / "out.anec"), {"slot5": draw(512) / 8})
    assert tdtools.split(before, file := io.BytesIO()).data == file.getvalue()
    assert file.getvalue() == (tmp_path / "out.anec").read_bytes()
    assert "takes no --axis" in cli("split", before.path, "--dry-run", "--axis=in").err


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("kernel_dma.coeff_base[3]", "read other weights"),
        ("tile_dma_dst.dst_base", "write its result elsewhere"),
        ("l2.result_base", "cause l2-overlap"),
    ],
)
def test_a_wrong_split_is_not_written(monkeypatch, tmp_path, name, fault):
    right = encoder._piece
    monkeypatch.setattr(encoder, "_piece", lambda *given: right(*given) | {name: 0})
    with pytest.raises(tdtools.BuildError, match=fault):
        tdtools.split(layers("h14").load(), tmp_path / "out.hwx", chip=SHORT)
    assert list(tmp_path.iterdir()) == []


def test_a_bare_stream_with_weights_behind_the_last_cut():
    text = (
        "format_version 1\ntarget h14\ninput x shape=1x512x1x1\noutput y shape=1x8x1x1\n"
        "tensor h shape=1x2048x1x1\ntask src1=x dst=h\nkernel a.npy\n"
        "task src1=h dst=y\nkernel b.npy\n"
    )
    arrays = {"a.npy": draw(2048, 512), "b.npy": draw(8, 2048)}
    old = tdtools.assemble(text, arrays=arrays, container="raw").program
    new = tdtools.split(old, chip=SHORT).program
    assert len(new.tasks) > 2 and new.tasks[-1].op.weights == old.tasks[-1].op.weights


def test_the_published_layer_is_cut(cli, tmp_path):
    assert (
        cli("split", "fixtures/d2048.hwx", "-o", tmp_path / "a.hwx", "--only", "task 0").status == 0
    )
    assert tdtools.lint(tmp_path / "a.hwx") == []
