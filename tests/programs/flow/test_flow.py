"""What tasks read and write, and how `tasks` shows it."""

import shutil
import subprocess
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import residual_block, write_container
from tdtools import testing
from tdtools.programs.containers.image import StreamPlan
from tdtools.programs.flow.trace import Writers
from tdtools.programs.operations.ports import Footprint, StridedAxis
from tdtools.testing.recipes import Data, Recipe


def real(corpus, name):
    (path,) = [*corpus.glob(f"hwx/{name}.hwx"), *corpus.glob(f"*/{name}.bin")][:1]
    return tdtools.load(path, raw=name[:3] if path.suffix == ".bin" else None)


def producers(program):
    return [
        {source.port: source.producers for source in task.sources if source.producers != ()}
        for task in program.tasks
    ]


@pytest.mark.parametrize(
    ("name", "index", "operation"),
    [
        ("h13_abs", 0, "elementwise abs"),
        ("h13_sub", 0, "elementwise sub"),
        ("h13_ave", 0, "elementwise average"),
        ("h13_add", 0, "elementwise add"),
        ("h13_softmin", 0, "elementwise negate"),
        ("h13_norm", 5, "broadcast"),
        ("h14_matmul_runtime_m128_k2048_n2048", 0, "elementwise copy"),
        ("h13_softmax", 0, "max reduce, 2560 groups"),
        ("h13_softmax", 1, "elementwise sub + scale"),
    ],
)
def test_operations(corpus, name, index, operation):
    assert real(corpus, name).tasks[index].operation == operation


def test_shapes_follow_reductions_and_upsampling(corpus):
    reduction, conv = (real(corpus, name).tasks[0] for name in ("h13_softmax", "h19_conv1x9"))
    assert reduction["common.num_groups"] == 2560
    assert (reduction.input_shape, reduction.output_shape) == ((1, 1, 1, 1600), (1, 1, 1, 1))
    assert (conv.input_shape.width, conv.output_shape.width) == (32, 32)


def test_a_look_up_table_is_not_weights(corpus):
    for name in ("h13_sigmoid", "h13_tanh", "h13_rsqrt"):
        assert real(corpus, name).tasks[0].weight_format == "look-up table"
    assert real(corpus, "h14_mlp_m1_k2048_h4096").tasks[1].weight_format == "fp16"


def test_a_real_concatenation(corpus, cli):
    tasks = cli("tasks", corpus / "hwx/h13_concat.hwx", "--flow", "--format=json").json["tasks"]
    output = {"port": "dst", "place": "output", "name": "output@output", "slot": 4}
    assert [task["result"] for task in tasks] == [
        output | {"offset": 0, "size": 1_048_514},
        output | {"offset": 1_048_576, "size": 962},
    ]
    source = {"port": "src1", "place": "input", "name": "input_1", "slot": 5}
    assert tasks[1]["sources"] == [source | {"offset": 0, "size": 962, "from": []}]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "h13_softmax",
            [{}, {"src2": (0,)}, {"src1": (1,)}, {"src1": (2,)}, {"src1": (3,), "src2": (2,)}],
        ),
        ("h14_mlp_m1_k2048_h4096", [{}, {"src1": (0,)}, {"src1": (1,)}]),
        ("h14_matmul_runtime_m128_k2048_n2048", [{}, {"weights": (0,)}]),
        ("h19_conv1x9", [{}, {"src1": (0,)}, {"src1": (0,)}]),
    ],
)
def test_real_producers(corpus, name, expected):
    assert producers(real(corpus, name)) == expected


def test_the_slots_of_a_bare_stream_are_unknown(corpus):
    task = real(corpus, "h13_softmax").tasks[4]
    assert [(each.place, each.slot) for each in task.sources] == [("l2", None), ("unknown", 3)]


def test_run_time_weights_are_an_input(corpus):
    sources = real(corpus, "h15_matmul").tasks[0].sources
    assert [source[:3] for source in sources] == [("src1", "input", "B"), ("weights", "input", "A")]


def test_an_unwritten_stride_leaves_the_size_and_the_readers_unknown():
    recipe = Recipe("h15", scratch_bytes=0x4000)
    first, second = Data(8, 1, 32, 3), Data(8, 1, 32, 3, 0x1000)
    recipe.add("relu", [Data(8, 1, 32, 4)], first)
    recipe.add("relu", [first], second)
    recipe.add("relu", [second], Data(8, 1, 32, 5))
    del recipe.tasks[0]["tile_dma_dst.dst_channel_stride"]
    program = recipe.load()
    assert [task.result.size for task in program.tasks] == [None, 512, 512]
    assert producers(program) == [{}, {"src1": None}, {"src1": (1,)}]


def with_a_middle_task(changes):
    """Return three tasks that pass data through scratch memory, of which the second is changed."""
    places = Data(8, 1, 32, 4), Data(8, 1, 32, 3, 0x1000), Data(8, 1, 32, 3), Data(8, 1, 32, 5)
    recipe = Recipe("h15", scratch_bytes=0x4000)
    for source, result in pairwise(places):
        recipe.add("relu", [source], result)
    recipe.tasks[1] |= changes
    return recipe


@pytest.mark.parametrize(
    "changes",
    [
        {"common.task_type": "pool"},
        {"common.task_type": 9},
        {"ne.op_mode": 5},
    ],
)
def test_sizes_are_not_guessed_for_kinds_of_task_that_were_never_seen(changes):
    _, middle, last = with_a_middle_task(changes).load().tasks
    assert (middle.sources[0].size, middle.result.size) == (None, None)
    assert (last.sources[0].producers, last.sources[0].known_producers) == (None, (1,))


def test_the_views_follow_data_through_a_task_of_unknown_size(cli, save):
    path = save(with_a_middle_task({"common.task_type": "pool"}).build())
    assert "512 bytes, from task 1 and perhaps others" in cli("tasks", path, "--flow").out
    _, edges = drawn(cli("tasks", path, "--format=dot").out)
    assert {edge for edge in edges if "buffer" not in edge} == {"task_0->task_1", "task_1->task_2"}


@pytest.mark.parametrize(("second", "expected"), [("main", (0, 1)), ("other", ())])
def test_data_flows_between_the_streams_of_one_procedure_only(second, expected):
    recipe = residual_block()
    raw = [task.raw for task in recipe.load().tasks]
    streams = [StreamPlan("main", raw[:2]), StreamPlan(second, raw[2:])]
    data = write_container(tdtools.schema("h13"), streams, scratch_bytes=recipe.scratch_bytes)
    assert tdtools.load(data).tasks[2].sources[0].producers == expected


SPANS = st.tuples(st.integers(0, 40), st.integers(1, 20))


@given(st.lists(st.tuples(st.booleans(), SPANS), max_size=40))
def test_memory_agrees_with_a_table_of_bytes(steps):
    memory, writers = Writers(1), {}
    for task, (writes, (start, size)) in enumerate(steps):
        if writes:
            memory.write(task, start, Footprint.dense(size))
            writers |= dict.fromkeys(range(start, start + size), task)
        for first, length in ((start, size), (0, 60)):
            span = range(first, first + length)
            found, gaps = memory.read(first, Footprint.dense(length))
            assert list(found) == sorted({writers[at] for at in span if at in writers})
            assert [at for gap in gaps for at in gap] == [at for at in span if at not in writers]


@given(st.lists(st.tuples(st.integers(0, 130), st.integers(1, 5)), max_size=12))
def test_wide_reads_share_a_history_until_a_write_overlaps_them(writes):
    memory, writers, last = Writers(1), {}, {}
    spans = [range(40), range(40, 80), range(20, 60), range(85, 125), range(125)]
    for task, at in enumerate(at for at in range(130) if at % 7):
        memory.write(task, at, Footprint.dense(1))
        writers[at] = task
    for task, (start, size) in enumerate([(200, 1), *writes], 1000):
        memory.write(task, start, Footprint.dense(size))
        writers |= dict.fromkeys(range(start, start + size), task)
        for span in spans:
            found, gaps = memory.read(span.start, Footprint.dense(len(span)), origin=-5)
            assert list(found) == sorted({writers[at] for at in span if at in writers})
            unwritten = [at + 5 for at in span if at not in writers]
            assert [at for gap in gaps for at in gap] == unwritten
            if len(found) > 16 and span in last and task not in found:
                assert found is last[span]
            last[span] = found


def test_wide_reads_of_interleaved_results_share_a_history():
    def columns(number):
        return Footprint(64 * number, (StridedAxis("row", 2, 64 * 40),), 64 * (40 + number))

    memory = Writers(64)
    for column in range(40):
        memory.write(column, 64 * column, columns(1))
    left, right, again = (memory.read(64 * first, columns(20)) for first in (0, 20, 0))
    assert (left.producers, right.producers) == (tuple(range(20)), tuple(range(20, 40)))
    assert again is left
    memory.write(40, 64 * 3, columns(1))
    assert memory.read(0, columns(20)).producers == (*range(3), *range(4, 20), 40)


def test_every_reader_of_a_wide_span_is_listed_and_checked(cli, save):
    recipe = Recipe("h15", scratch_bytes=0x4000)
    for row in (row for row in range(40) if row != 25):
        recipe.add("relu", [Data(1, 1, 32, 4)], Data(1, 1, 32, 3, 64 * row))
    halves = [Data(20, 1, 32, 3, 64 * row) for row in (0, 20)]
    for sources in (halves, halves[::-1]):
        recipe.add("add", sources, Data(20, 1, 32, 3, 0x2000))
    findings = tdtools.lint(recipe.load(), strict=True)
    assert [(f.task, f.data) for f in findings if f.rule == "unwritten-read"] == [
        (task, {"port": port, "slot": 3, "offset": 64 * 25})
        for task, port in ((39, "src2"), (40, "src1"))
    ]
    text = cli("tasks", save(recipe.build()), "--flow").out
    assert text.count("from 20 tasks (0-19)") == text.count("from 19 tasks (20-38)") == 2


def test_the_high_word_of_a_table_s_base_is_followed(cli, save):
    recipe = Recipe("h15")
    recipe.add("relu", [Data(8, 1, 32, 4)], Data(8, 1, 32, 5))
    table = {"enable": 1, "base": 64, "base.slot": 1, "base_hi": 1 << 32}
    recipe.tasks[0] |= {f"kernel_dma.lut_{name}": value for name, value in table.items()}
    recipe.tasks[0]["ne.nonlinear_mode"] = "lut"
    assert recipe.load().tasks[0].sources[-1].offset == (1 << 32) + 64
    assert cli("lint", "--strict", save(recipe.build())).status in (0, 1)


@given(st.permutations(range(4)), st.integers(0, 1000), st.integers(0, 3), st.integers(1, 4))
def test_interleaved_results_keep_their_own_producers(order, base, first, count):
    def columns(number):
        return Footprint(64 * number, (StridedAxis("row", 5, 256),), 4 * 256 + 64 * number)

    memory, count = Writers(64), min(count, 4 - first)
    for task, column in enumerate(order):
        memory.write(task, 64 * (base + column), columns(1))
    expected = tuple(sorted(order.index(column) for column in range(first, first + count)))
    assert memory.read(64 * (base + first), columns(count)) == (expected, ())


@given(st.integers(1, 5), st.lists(st.tuples(st.integers(2, 3), st.integers(0, 9)), max_size=3))
def test_the_next_byte_of_a_footprint(row_bytes, steps):
    touched, axes = set(range(row_bytes)), []
    for length, padding in steps:
        axes.append(StridedAxis("row", length, max(touched) + 1 + padding))
        touched = {at + i * axes[-1].stride for at in touched for i in range(length)}
    footprint = Footprint(row_bytes, tuple(axes), max(touched) + 1)
    for offset in range(-1, footprint.size + 2):
        expected = min((at for at in touched if at >= offset), default=None)
        assert footprint.next_byte(offset) == expected


def test_several_fields_at_once():
    task = residual_block().load().tasks[1]
    names = "tile_dma_dst.dst_base", "common.kernel_width", "pe.scale", "pe.lut_param[0]"
    assert task.get_many(names) == (0x2000, 1, None, None)


@pytest.mark.parametrize("line", ["tasks", "tasks --format=json", "lint", "diff fixtures/h13.hwx"])
def test_other_commands_do_not_follow_the_flow(cli, monkeypatch, line):
    monkeypatch.delattr("tdtools.programs.flow.trace.Tracer")
    assert cli(*line.split(), "fixtures/flow.hwx").status in (0, 1)
    with pytest.raises(ImportError):
        _ = tdtools.load("fixtures/flow.hwx").tasks[0].sources


@pytest.mark.parametrize(("name", "option"), [("flow", "--flow"), ("dot", "--format=dot")])
def test_text(cli, golden, name, option):
    golden(f"tasks_{name}", cli("tasks", "fixtures/flow.hwx", option).out)


def test_layers_are_always_in_json_and_flow_only_on_request(cli):
    (task,) = cli("tasks", "fixtures/flow.hwx", "--task=2", "--format=json").json["tasks"]
    assert (task["layers"], "sources" in task, "result" in task) == (["gelu"], False, False)
    assert cli("tasks", "fixtures/h15.hwx", "--format=json").json["tasks"][0]["layers"] == []


def drawn(source):
    """Return the texts of the nodes that Graphviz draws, by name, and the edges' names."""
    if not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    result = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    groups = {"node": {}, "edge": {}, "cluster": {}, "graph": {}}
    for group in ElementTree.fromstring(result.stdout).findall(".//{*}g"):
        texts = [text.text.strip() for text in group.findall("{*}text")]
        groups[group.get("class")][group.findtext("{*}title")] = texts
    return groups["node"] | groups["cluster"], set(groups["edge"])


def test_a_narrowed_graph_shows_where_its_sources_come_from(cli):
    nodes, edges = drawn(cli("tasks", "fixtures/flow.hwx", "--format=dot", "--task=2-3").out)
    assert edges == {"task_0->task_2", "task_1->task_2", "task_2->task_3"}
    assert (nodes["task_0"], nodes["task_2"][-1]) == (["task 0: conv 1x1"], "gelu")


@pytest.mark.parametrize("name", ['a"]; b -> c; ["', "\\N\\l end\\", "<b>&amp;</b>{|}", "层"])
def test_names_stay_text_in_a_graph(cli, save, name):
    recipe = residual_block()
    tensors = [Data(64, 1, 32).tensor(name, "input", name)]
    procedures = {name: recipe.tasks, "other": recipe.tasks}
    path = save(tdtools.build_file("h13", procedures, tensors=tensors, layers={0: [name]}))
    nodes, _ = drawn(cli("tasks", path, "--format=dot").out)
    assert (nodes["task_0"][-1], nodes["cluster_0"]) == (name, [name])
    assert nodes["buffer_0_4"] == [f"input {name} (slot 4)"]


@pytest.mark.parametrize("option", ["--flow", "--format=dot"])
def test_control_characters_and_long_names(cli, save, option):
    recipe = residual_block()
    recipe.layers = {0: ["a\x1b[2J\nb"], 1: ["x" * 20_000]}
    text = cli("tasks", save(recipe.build()), option).out
    assert "\x1b" not in text
    if option == "--format=dot":
        assert drawn(text)[0]["task_0"][-1] == "a\\x1b[2J\\nb"


@given(task=testing.tasks(), data=st.data())
def test_get_many_agrees_with_get(task, data):
    others = ["header.task_id", "l2.src1_base.unnamed", "header.task_size", "unknown.0x7000"]
    names = data.draw(st.lists(st.sampled_from([*task.fields, *others])))
    assert task.get_many(names) == tuple(map(task.get, names))
