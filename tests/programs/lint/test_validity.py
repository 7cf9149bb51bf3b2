"""The validity rules: silent on what is valid or unknown, and right about each kind of mistake."""

import csv
import json
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tdtools
from fixtures.build import residual_block, write_container
from tdtools import testing
from tdtools.programs.containers.image import StreamPlan
from tdtools.programs.descriptors import framing
from tdtools.programs.lint import rules as builtin
from tdtools.programs.lint.rules import VALIDITY_RULES, partly_checked
from tdtools.programs.registers.vocabulary import fields_named
from tdtools.testing.recipes import Data, Recipe
from tdtools.testing.valid import valid_recipes


def found(program):
    rules = [*VALIDITY_RULES, builtin.weights.kernel_dma_out_of_bounds]
    return {(finding.rule, finding.task) for finding in tdtools.lint(program, rules)}


def count_partly_checked(program):
    return sum(map(len, partly_checked(program).values()))


def raw_target(path):
    return path.name[:3] if path.suffix == ".bin" else None


def edited(path, index, changes):
    """Return a real program with some fields of one task changed."""
    data, program = bytearray(path.read_bytes()), tdtools.load(path, raw=raw_target(path))
    task = program.tasks[index]
    positions = {write.address: write.offset for write in task.writes}
    for name, number in changes.items():
        value = program.schema.find(name)
        word = value.word
        at = task.offset + (word.address if word.in_header else positions[word.address])
        fields = word.register.struct.parse(bytes(data[at : at + 4]))
        data[at : at + 4] = word.register.struct.build({**fields, value.field.name: number})
    return tdtools.load(bytes(data), raw=raw_target(path))


def test_no_real_file_has_a_finding(corpus):
    paths = [*corpus.glob("hwx/*"), *corpus.glob("anec/*"), *corpus.glob("*/*.bin")]
    assert len(paths) >= 48
    for path in paths:
        program = tdtools.load(path, raw=raw_target(path))
        assert found(program) == set(), path.name
        assert raw_target(path) or count_partly_checked(program) == 0


GEMM, SOFTMAX = "hwx/h13_gemm512.hwx", "streams/h13_softmax.bin"
CHAIN = "streams/h13_matmul_chain.bin"


@pytest.mark.parametrize(
    ("file", "index", "name", "value", "rule"),
    [
        (GEMM, 0, "header.end_of_network", 0, "end-of-network"),
        (GEMM, 0, "common.in_channels", 0, "bad-shape"),
        (GEMM, 0, "common.stride_x", 0, "bad-shape"),
        (GEMM, 0, "common.kernel_depth", 0, "bad-shape"),
        (GEMM, 0, "common.stride_z", 0, "bad-shape"),
        ("hwx/h13_sigmoid.hwx", 0, "kernel_dma.coeff_size[0]", 0, "missing-weights"),
        (GEMM, 0, "common.pad_left", 1, "bad-shape"),
        (GEMM, 0, "kernel_dma.coeff_size[3]", 64, "missing-weights"),
        (GEMM, 0, "kernel_dma.coeff_base[1]", 0, "overlapping-lanes"),
        (GEMM, 0, "kernel_dma.coeff_enable[7]", 0, "core-mismatch"),
        (GEMM, 0, "kernel_dma.master_enable", 0, "dma-mismatch"),
        (GEMM, 0, "tile_dma_dst.dst_base", 1 << 30, "buffer-out-of-bounds"),
        (GEMM, 0, "tile_dma_dst.dst_base", 64, "buffer-out-of-bounds"),
        (GEMM, 0, "tile_dma_dst.dst_channel_stride", 0, "aliased-strides"),
        (GEMM, 0, "header.dst_slot", 1, "bad-slot"),
        (GEMM, 0, "header.dst_slot", 0, "bad-slot"),
        (GEMM, 0, "header.src1_slot", 20, "bad-slot"),
        (GEMM, 0, "header.src1_slot", 4, "bad-slot"),
        (GEMM, 0, "header.kernel0_slot", 20, "bad-slot"),
        (GEMM, 0, "header.kernel0_slot", 0, "bad-slot"),
        (GEMM, 0, "header.kernel0_slot_enable", 0, "bad-slot"),
        (GEMM, 0, "tile_dma_dst.dst_enable", 0, "dma-mismatch"),
        (GEMM, 0, "tile_dma_src.src1_interleave", 2, "dma-mismatch"),
        (GEMM, 0, "l2.result_base", 0, "l2-overlap"),
        (GEMM, 0, "l2.result_base.unnamed", 1 << 21, "stray-bits"),
        (GEMM, 0, "l2.src1_type", "l2", "unwritten-read"),
        ("hwx/h13_matmul.hwx", 0, "kernel_dma.coeff_size[1]", 0x90000, "buffer-out-of-bounds"),
        ("hwx/h13_sigmoid.hwx", 0, "kernel_dma.coeff_enable[0]", 0, "missing-weights"),
        ("hwx/h13_add.hwx", 0, "l2.src2_base", 0, "l2-overlap"),
        ("hwx/h13_relu.hwx", 0, "tile_dma_src.src1_enable", 0, "dma-mismatch"),
        (SOFTMAX, 2, "header.end_of_network", 1, "end-of-network"),
        (SOFTMAX, 4, "header.end_of_network", 0, "end-of-network"),
        (SOFTMAX, 3, "tile_dma_src.src1_base", 64, "unwritten-read"),
        (SOFTMAX, 4, "tile_dma_src.src2_base", 1 << 24, "unwritten-read"),
        (SOFTMAX, 0, "header.src1_slot", 3, "unwritten-read"),
        (SOFTMAX, 1, "l2.src2_base", 0x100000, "unwritten-read"),
        (SOFTMAX, 2, "l2.src1_base", 0xA030, "broken-chain"),
        (SOFTMAX, 2, "common.in_height", 2559, "broken-chain"),
        (SOFTMAX, 3, "l2.result_base", 0x1FF000, "buffer-out-of-bounds"),
        (SOFTMAX, 4, "l2.result_base", 0x100, "l2-overlap"),
        (CHAIN, 2, "header.dependency_task_id", 2, "bad-dependency"),
        (CHAIN, 3, "kernel_dma.coeff_base[0]", 0x140, "unwritten-read"),
        (CHAIN, 4, "l2.result_type", "l2", "unused-tensor"),
    ],
)
def test_an_edit_of_a_real_file(corpus, file, index, name, value, rule):
    assert (rule, index) in found(edited(corpus / file, index, {name: value}))


@pytest.mark.parametrize(
    ("file", "index", "changes", "text"),
    [
        (GEMM, 0, {"header.dst_slot": 1}, "header.dst_slot (slots: output 4)"),
        (GEMM, 0, {"header.src1_slot": 20}, "slot 20, which holds no buffer"),
        (GEMM, 0, {"kernel_dma.coeff_size[3]": 64}, "coeff_size[3], which is the smallest at 0x40"),
        (GEMM, 0, {"tile_dma_dst.dst_base": 1 << 30}, "writes from 0x40000000 to"),
        ("hwx/h13_concat.hwx", 0, {"header.dst_slot": 1}, "which is the weights"),
        (SOFTMAX, 2, {"header.dst_slot_enable": 0}, "no slot is named"),
    ],
)
def test_one_mistake_gives_one_finding_that_names_it(corpus, file, index, changes, text):
    (finding,) = tdtools.lint(edited(corpus / file, index, changes), strict=True)
    assert finding.task == index
    assert text in finding.message


def test_an_anec_with_swapped_slots(corpus):
    program = edited(
        corpus / "anec/h13_conv.anec", 0, {"header.src1_slot": 4, "header.dst_slot": 5}
    )
    assert [(each.rule, each.severity) for each in tdtools.lint(program)] == [
        ("slot-order", "warning")
    ]


@given(testing.valid_programs())
def test_valid_programs_have_no_findings(program):
    assert found(program) == set()
    # An h19 file has no slot table.
    assert program.target == "h19" or count_partly_checked(program) == 0


@given(testing.programs())
def test_any_fields_can_be_followed_and_judged(program):
    assert {task for _, task in found(program)} <= {None, *range(len(program.tasks))}
    assert 0 <= count_partly_checked(program) <= len(program.tasks)


def slot_field(task, port):
    linked = "header.dst_slot" in task
    return f"header.{port}_slot" if linked else f"tile_dma_{port[:3]}.{port}_base.slot"


def base_field(source):
    return f"{'l2' if source.place == 'l2' else 'tile_dma_src'}.{source.port}_base"


# For each rule, the changes that break a task, or something false if they do not apply to it.
BREAKAGES = {
    "end-of-network": lambda task: (
        "header.end_of_network" in task
        and {"header.end_of_network": 1 - task["header.end_of_network"]}
    ),
    "bad-dependency": lambda task: {"header.dependency_task_id": task.index},
    "broken-chain": lambda task: (
        task.sources[0].route != "l2_chain" and {"l2.src1_type": "l2_chain"}
    ),
    "bad-shape": lambda task: {"common.out_height": 0},
    "missing-weights": lambda task: (
        task.operation == "conv 1x1" and {"common.in_channels": task.input_shape.channels + 999}
    ),
    "excess-weights": lambda task: task.lanes and {"kernel_dma.coeff_size[0]": 1 << 28},
    "overlapping-lanes": lambda task: (
        len(task.lanes) > 1 and {"kernel_dma.coeff_size[0]": task.lanes[0].size + 64}
    ),
    "core-mismatch": lambda task: "header.core_enable" in task and {"header.core_enable": 7},
    "dma-mismatch": lambda task: {"tile_dma_dst.dst_enable": int(task.result.place == "l2")},
    "bad-slot": lambda task: task.slots and task.result.slot and {slot_field(task, "dst"): 4},
    "aliased-strides": lambda task: (
        task.result.slot
        and task.output_shape.channels > 1
        and not task.get("common.out_transpose")
        and {"tile_dma_dst.dst_channel_stride": 0}
    ),
    "stray-bits": lambda task: {"l2.result_base.unnamed": 2},
    "buffer-out-of-bounds": lambda task: (
        task.slots and task.result.slot and {"tile_dma_dst.dst_base": 1 << 30}
    ),
    "unwritten-read": lambda task: (
        task.sources[0].route != "l2_chain"
        and task.sources[0].place in ("scratch", "l2")
        and {base_field(task.sources[0]): 0x1C0000 if task.sources[0].place == "l2" else 1 << 30}
    ),
    "unused-tensor": lambda task: task.result.place == "output" and {slot_field(task, "dst"): 3},
    "l2-overlap": lambda task: task.result.slot and {"l2.result_base": task["l2.src1_base"]},
}


@pytest.mark.parametrize("rule", BREAKAGES)
@settings(max_examples=settings().max_examples // 4)
@given(recipe=valid_recipes("h13", 4) | valid_recipes(None, 4), data=st.data())
def test_each_breakage_is_found_by_its_rule(rule, recipe, data):
    recipe.scratch_bytes += 64  # Slot 3 is then a valid place for a result.
    options = [(task.index, BREAKAGES[rule](task)) for task in recipe.load().tasks]
    options = [option for option in options if option[1]]
    assume(options)
    index, changes = data.draw(st.sampled_from(options))
    recipe.tasks[index] |= changes
    assert (rule, index) in found(recipe.load())


def single_task(operation, changes, target="h13"):
    source, result = Data(32, 4, 32, 4), Data(32, 4, 32, 5)
    recipe = Recipe(target, tensors=[source.tensor("x", "input"), result.tensor("y", "output")])
    recipe.add(operation, [source], result)
    recipe.tasks[0] |= changes
    return recipe


BIG_KERNEL = {"common.kernel_width": 3, "common.pad_left": 1}
POOL = {"common.task_type": "pool", "common.out_width": 1, "common.in_height": 400}


@pytest.mark.parametrize(
    ("operation", "changes"),
    [
        ("relu", POOL),
        ("conv", BIG_KERNEL | {"ne.palette_enable": 1, "ne.palette_bits": 3}),
        ("conv", BIG_KERNEL | {"ne.sparse_enable": 1}),
        ("conv", BIG_KERNEL | {"kernel_dma.palette_enable": 1}),
        ("conv", BIG_KERNEL | {"ne.group_kernel_reuse": 1}),
        ("conv", BIG_KERNEL | {"ne.kernel_format": 3}),
    ],
)
def test_what_no_real_task_shows_is_counted_and_not_judged(operation, changes):
    program = single_task(operation, changes).load()
    assert (found(program), count_partly_checked(program)) == (set(), 1)


def test_a_larger_kernel_needs_more_weights():
    assert found(single_task("conv", BIG_KERNEL).load()) == {("missing-weights", 0)}


@pytest.mark.parametrize("target", ["h13", "h16"])
@pytest.mark.parametrize(("kernel_format", "needed"), [("fp16", 4096), ("int8", 2048)])
def test_the_lanes_must_hold_every_byte_of_every_weight(target, kernel_format, needed):
    """A layer of 64 → 32 channels has 2,048 weights, which 16 lanes share."""

    def findings(last_lane):
        sizes = [needed // 16] * 15 + [last_lane]
        changes = {f"kernel_dma.coeff_size[{core}]": size for core, size in enumerate(sizes)}
        changes |= {"common.in_channels": 64, "ne.kernel_format": kernel_format}
        program = single_task("conv", changes, target).load()
        return [each.data for each in tdtools.lint(program, [builtin.weights.missing_weights])]

    assert findings(needed // 16) == []
    assert findings(needed // 16 - 64) == [{"needed_bytes": needed, "lane_bytes": needed - 64}]


@pytest.mark.parametrize(
    ("axis", "letter", "side"), [("width", "x", "left"), ("height", "y", "top")]
)
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_every_window_touches_the_input_and_none_is_left_out(axis, letter, side, kernel, stride):
    size = 6
    for padding, output in product(range(kernel + 1), range(1, size + 2 * kernel)):
        starts = [n * stride - padding for n in range(output)]
        all_touch = all(set(range(at, at + kernel)) & set(range(size)) for at in starts)
        another_fits = starts[-1] + stride + kernel <= size
        changes = {
            f"common.in_{axis}": size,
            f"common.out_{axis}": output,
            f"common.kernel_{axis}": kernel,
            f"common.stride_{letter}": stride,
            f"common.pad_{side}": padding,
        }
        is_reported = ("bad-shape", 0) in found(single_task("conv", changes).load())
        assert is_reported == (another_fits or not all_touch), changes


@pytest.mark.parametrize("excess", [0, 16])
def test_a_resident_buffer_may_end_at_the_last_byte_of_the_m1s_l2(excess):
    """The M1 has 2 MiB of L2, and 32 × 4 × 32 values of fp16 take 8 KiB."""
    source, result = Data(32, 4, 32, 4), Data(32, 4, 32, 5)
    resident = Data(32, 4, 32, offset=(2048 - 8) * 1024 + excess)
    recipe = Recipe("h13", tensors=[source.tensor("x", "input"), result.tensor("y", "output")])
    recipe.add("relu", [source], resident)
    recipe.add("relu", [resident], result)
    findings = tdtools.lint(recipe.load(), VALIDITY_RULES)
    expected = [("buffer-out-of-bounds", task, "warning", excess) for task in (0, 1) if excess]
    assert [(f.rule, f.task, f.severity, f.data["excess_bytes"]) for f in findings] == expected


def test_lanes_may_step_through_the_kernel():
    """Each of 16 lanes has two tiles of one channel, and the second lies 0x800 bytes on."""
    sizes = {f"kernel_dma.coeff_size[{core}]": 64 for core in range(16)}
    stepping = sizes | {"kernel_dma.kernel_ocg_stride": 0x800, "common.ocg_size": 0}
    recipe = single_task("conv", stepping, "h14")
    recipe.weight_bytes += 0x800
    program = recipe.load()
    last = program.tasks[0].lanes[-1].base
    assert (found(program), program.tasks[0].sources[-1].size) == (set(), last + 0x800 + 64)
    short = tdtools.build_file("h14", recipe.tasks, tensors=recipe.tensors, weight_bytes=last + 64)
    assert found(tdtools.load(short)) == {("kernel-dma-out-of-bounds", 0)}


def test_the_edits_that_hung_an_m1_are_found(corpus):
    path = corpus / "hwx/h13_relu.hwx"
    start, flagged = tdtools.load(path).tasks[0].offset, Counter()
    for row in csv.DictReader((corpus / "m1_edits.tsv").read_text().splitlines(), delimiter="\t"):
        data, at = bytearray(path.read_bytes()), start + int(row["offset"], 16)
        data[at : at + 4] = int(row["word"], 16).to_bytes(4, "little")
        findings = tdtools.lint(tdtools.load(bytes(data)), strict=True)
        flagged[row["outcome"]] += bool(findings)
        if row["outcome"] == "hang":
            rules = [rule for rule in VALIDITY_RULES if rule.name in {f.rule for f in findings}]
            assert any("On an engine:" in rule.description for rule in rules), row
    assert flagged["hang"] == 17
    assert flagged["same output"] <= 6


@pytest.mark.parametrize("target", ["h13", "h14", "h16"])
@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"common.tile_height": 0}, "bad-shape"),
        ({"common.patch_width": 7}, "bad-shape"),
        ({"l2.src1_channel_stride": 48}, "aliased-strides"),
        ({"ne.op_mode": "conv", "ne.kernel_mode": 0, "ne.palette_enable": 1}, "missing-weights"),
        ({"ne.op_mode": "conv", "ne.kernel_mode": 0, "unicast_enable": 1}, "missing-weights"),
        (
            {f"dst_{name}": 0 for name in ("format_mode", "mem_format", "interleave", "truncate")},
            "dma-mismatch",
        ),
    ],
)
def test_what_hung_an_engine_is_found_as_a_kind_of_mistake(target, changes, rule):
    recipe = single_task("relu", {}, target)
    schema = tdtools.schema(target)
    recipe.tasks[0] |= {fields_named(schema, name)[0].name: n for name, n in changes.items()}
    assert found(recipe.load()) == {(rule, 0)}


def test_lanes_of_no_size_are_an_error_by_default(cli, tmp_path):
    path = tmp_path / "empty.hwx"
    tdtools.patch("fixtures/d2048.hwx", path, {0: {"coeff_size[0-15]": 0}})
    result = cli("lint", path)
    assert (result.status, "error kernel-dma-empty-lane" in result.out) == (1, True)


@pytest.mark.parametrize(
    ("changes", "needed"),
    [
        ({"common.num_groups": 4}, 4 * 32 * 32 * 2),
        ({"ne.bias_enable": 1, "common.in_channels": 64}, 32 * (64 + 1) * 2),
        ({"ne.nonlinear_mode": "lut", "common.in_channels": 64}, 32 * 64 * 2 + 16 * 128),
        (
            {"common.unicast_enable": 1, "common.kernel_width": 9, "common.kernel_height": 9},
            32 * 81 * 2,
        ),
    ],
)
def test_lanes_hold_every_group_bias_and_table(changes, needed):
    program = single_task("conv", changes).load()
    (finding,) = tdtools.lint(program, [builtin.weights.missing_weights])
    assert finding.data["needed_bytes"] == needed


def test_lint_says_which_task_was_not_fully_checked_and_why(cli, save):
    path = save(single_task("relu", POOL).build())
    reason = tdtools.load(path).tasks[0].op.unknown[0].reason
    assert reason.startswith("common.task_type is pool (kind of task")
    assert f"task 0: {reason}" in " ".join(cli("lint", "--strict", path).out.split())
    assert "task_type is pool" in cli("lint", "--strict", path, "--format=html").out
    listed = json.loads(cli("lint", "--strict", path, "--format=json").out)["not_fully_checked"]
    assert listed == [{"path": str(path), "task": 0, "reason": reason}]


def test_an_unwritten_stride_is_counted_and_not_judged():
    recipe = single_task("relu", {"tile_dma_dst.dst_base": 64}, "h15")
    del recipe.tasks[0]["tile_dma_dst.dst_channel_stride"]
    assert (found(recipe.load()), count_partly_checked(recipe.load())) == (set(), 1)


@pytest.mark.parametrize("names", [("kv", "kv"), ("kv", "kv@output")])
def test_state_may_be_read_and_written_either_way(names):
    source, result = Data(8, 1, 32, 4), Data(8, 1, 32, 5)
    tensors = [source.tensor(names[0], "input"), result.tensor(names[1], "output")]
    recipe = Recipe("h15", tensors=tensors)
    recipe.add("relu", [result], source)
    assert found(recipe.load()) == set()


def test_the_lanes_of_a_bare_stream_may_find_their_weights_in_slot_3():
    (task,) = single_task("conv", {"kernel_dma.kernel_base.slot": 3}, "h15").load().tasks
    assert found(tdtools.load(framing.join_packed([task.raw]), raw="h15")) == set()


def test_a_second_result_may_be_what_a_later_task_reads():
    recipe = single_task("relu", {}, "h16")
    recipe.add("relu", [Data(32, 4, 32, offset=0x8000)], Data(32, 4, 32, 5))
    assert found(recipe.load()) == {("unwritten-read", 1)}
    recipe.tasks[0]["l2.result2_base"] = 0x8000
    assert found(recipe.load()) == set()


def test_lanes_may_share_a_look_up_table():
    shared = {f"kernel_dma.coeff_base[{core}]": 0 for core in range(16)}
    assert found(single_task("lut", shared).load()) == set()


def test_a_task_may_read_an_output_square_a_resident_source_and_work_in_place():
    source, result, resident = Data(8, 1, 32, 4), Data(8, 1, 32, 5), Data(8, 1, 32, offset=0x4000)
    recipe = Recipe("h15", tensors=[source.tensor("x", "input"), result.tensor("y", "output")])
    recipe.add("relu", [source], result)
    recipe.add("relu", [result], resident)
    recipe.add("add", [resident, resident], resident)
    recipe.add("relu", [resident], result)
    assert found(recipe.load()) == set()


def test_the_gaps_between_a_readers_rows_need_not_be_written():
    source, result = Data(1, 1, 32, 4), Data(1, 2, 32, 5)
    tensors = [source.tensor("x", "input"), result.tensor("y", "output")]
    recipe = Recipe("h13", tensors=tensors, scratch_bytes=0x4000)
    for offset in (0, 0x1000):
        recipe.add("relu", [source], Data(1, 1, 32, 3, offset))
    recipe.add("relu", [Data(1, 2, 32, 3)], result)
    recipe.tasks[2]["tile_dma_src.src1_row_stride"] = 0x1000
    assert found(recipe.load()) == set()
    recipe.tasks[2]["tile_dma_src.src1_row_stride"] = 0x800
    assert found(recipe.load()) == {("unwritten-read", 2)}


@given(testing.valid_programs("h15"), st.integers(1, 6))
def test_the_start_of_a_program_as_a_bare_stream(program, count):
    stream = framing.join_packed([task.raw for task in program.tasks[:count]])
    assert found(tdtools.load(stream, raw="h15")) == set()


def test_each_procedure_has_its_own_end_and_tensors():
    recipe = residual_block()
    tensors = [
        Data(64, 1, 32).tensor(tensor.name, tensor.direction, procedure)
        for procedure in ("prefill", "decode")
        for tensor in recipe.tensors
    ]
    procedures = {"prefill": recipe.tasks, "decode": recipe.tasks}
    data = tdtools.build_file("h13", procedures, tensors=tensors, scratch_bytes=0x4000)
    assert found(tdtools.load(data)) == set()


@pytest.mark.parametrize("first", [("main", "__TEXT"), ("init", "__INIT")])
def test_an_earlier_stream_may_prepare_data(first):
    recipe = single_task("relu", {}, "h15")
    hidden, (source, result) = Data(32, 4, 32, 3), (Data(32, 4, 32, slot) for slot in (4, 5))
    recipe.tasks = []
    recipe.add("relu", [Data(32, 4, 32, 1)], hidden)
    recipe.add("add", [hidden, source], result)
    before, after = ([task.raw] for task in recipe.load().tasks)
    streams = [StreamPlan(first[0], before, first[1]), StreamPlan("main", after)]
    sizes = {"weight_bytes": hidden.size, "scratch_bytes": hidden.size}
    data = write_container(tdtools.schema("h15"), streams, recipe.tensors, **sizes)
    assert found(tdtools.load(data)) == set()


def test_the_builder_ends_the_network_unless_it_is_told():
    def flags(tasks):
        program = tdtools.load(tdtools.build_file("h13", tasks))
        return [task["header.end_of_network"] for task in program.tasks]

    task = residual_block().tasks[0]
    assert flags({"a": [task, task], "b": [task]}) == [0, 1, 1]
    assert flags([task, task | {"header.end_of_network": 0}]) == [0, 0]


def test_every_rule_explains_itself_and_is_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/programs/lint.md").read_text(encoding="utf-8")
    for rule in VALIDITY_RULES:
        parts = [part.partition(":")[0] for part in rule.description.split("\n\n")[1:]]
        parts = [part for part in parts if part != "On an engine"]
        assert parts == ["What goes wrong", "Evidence", "Example", "Fix"], rule.name
        assert not rule.default
        mark = " †" * ("On an engine:" in rule.description)
        assert f"| `{rule.name}`{mark} |" in page


@pytest.mark.parametrize("target", ["h13", "h14"])
@pytest.mark.parametrize("operation", ["copy", "relu", "lut", "add", "reduce"])
def test_a_large_lane_is_too_large_for_a_task_without_weights(operation, target):
    lane = {"kernel_dma.coeff_enable[0]": 1, "kernel_dma.coeff_size[0]": 0x10000}
    assert ("excess-weights", 0) in found(single_task(operation, lane, target).load())


@pytest.mark.parametrize("has_bias", [0, 1])
def test_a_lane_without_weights_may_hold_biases(has_bias):
    """Each of 16 lanes has a table, and 1,024 of the 16,384 biases."""
    lanes = {"kernel_dma.coeff_enable[0-15]": 1, "kernel_dma.coeff_size[0-15]": 128 + 1024 * 2}
    changes = {"common.out_channels": 16384, "ne.bias_enable": has_bias}
    task = tdtools.load(single_task("lut", changes).build()).tasks[0]
    values = {name: value for name, value in task.fields.items() if "coeff" not in name}
    program = tdtools.load(tdtools.build_file("h13", [values | lanes]))
    assert bool(tdtools.lint(program, [builtin.weights.excess_weights])) != has_bias


@pytest.mark.parametrize("operation", ["copy", "relu", "add"])
def test_only_a_convolution_makes_more_channels(operation):
    """This hung an M1. The finding is about the task, whatever room its output has."""
    recipe = single_task(operation, {})
    recipe.tasks[0]["common.out_channels"] = recipe.tasks[0]["common.in_channels"] + 1
    program = tdtools.load(tdtools.build_file("h13", recipe.tasks))
    (finding,) = tdtools.lint(program, [builtin.shapes.bad_shape])
    assert (finding.severity, finding.data["fields"]) == ("error", ["common.out_channels"])


def two_copies(target, between=None):
    """Return x → scratch memory or L2 → y."""
    x, y = Data(8, 1, 32, 5), Data(8, 1, 32, 4)
    between = between or Data(8, 1, 32, 3)
    tensors = [y.tensor("y", "output"), x.tensor("x", "input")]
    recipe = Recipe(target, tensors=tensors, scratch_bytes=between.size)
    recipe.add("conv", [x], between)
    recipe.add("conv", [between], y)
    return recipe


@pytest.mark.parametrize("target", ["h13", "h14", "h16"])
@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"tile_dma_src.src1_dependency_mode": 0}, "missing-wait"),
        ({"l2.src1_dma_format": "bits8"}, "dma-mismatch"),
        ({"common.upsample_x": 0}, "bad-shape"),
        ({"ne.post_scale": 0.0}, "zero-scale"),
    ],
)
def test_what_holds_in_every_real_task(target, changes, rule):
    recipe = two_copies(target)
    assert found(recipe.load()) == set()
    recipe.tasks[1] |= changes
    assert found(recipe.load()) == {(rule, 1)}


def test_only_the_first_task_may_leave_a_lanes_size_out():
    recipe = two_copies("h14")
    for task in recipe.tasks:
        assert task.pop("kernel_dma.coeff_size[3]") == 0x40
    assert found(recipe.load()) == {("unwritten-lane-size", 1)}


@pytest.mark.parametrize(("base", "is_wrong"), [(0x10000, True), (0x101F0, True), (0x10200, False)])
@pytest.mark.parametrize("field", ["l2.src1_base", "l2.result_base"])
def test_staging_on_a_result_that_is_still_needed(field, base, is_wrong):
    recipe = two_copies("h14", Data(8, 1, 32, offset=0x10000))
    recipe.add("relu", [Data(8, 1, 32, 5)], Data(8, 1, 32, 4))
    recipe.tasks[2][field] = base
    assert found(recipe.load()) == set()  # the result is no longer needed
    recipe.tasks[1:] = recipe.tasks[:0:-1]
    assert found(recipe.load()) == ({("staging-overlap", 1)} if is_wrong else set())


def test_interleaved_channels_share_a_line_in_l2():
    """aurora-silicon/mil-hwx-compiler records this stride, in a ResNet-50 for h16."""
    recipe = two_copies("h16")
    recipe.tasks[1]["l2.src1_channel_stride"] = 0x10
    assert found(recipe.load()) == {("aliased-strides", 1)}
    recipe.tasks[1] |= {"tile_dma_src.src1_interleave": 8, "l2.src1_interleave": 8}
    assert ("aliased-strides", 1) not in found(recipe.load())
