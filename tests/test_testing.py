"""The strategies for rule authors: what they draw, and what a failing example prints."""

import operator
from functools import cache

import pytest
from hypothesis import Phase, given, settings

import tdtools
from fixtures.build import TARGETS
from tdtools import testing
from tdtools.testing.recipes import Data, Recipe


@cache
def drawn(target):
    programs = []

    @settings(max_examples=100 if target in ("h13", "h16") else 20, phases=[Phase.generate])
    @given(testing.valid_programs(target))
    def keep(program):
        programs.append(program)

    keep()
    return programs


def drawn_tasks(*targets):
    return [task for target in targets for program in drawn(target) for task in program.tasks]


@pytest.mark.parametrize(
    "strategy", [testing.tasks("h13"), testing.programs("h13"), testing.valid_programs("h13")]
)
def test_a_failing_example_prints_its_values_briefly(strategy):
    @settings(phases=[Phase.generate, Phase.shrink])
    @given(strategy)
    def fails(example):
        assert getattr(example, "tasks", [example])[0]["common.out_channels"] < 8

    with pytest.raises(AssertionError) as caught:
        fails()
    text = "\n".join(caught.value.__notes__)
    assert "h13 <Task 0: " in text
    assert " out_channels=8" in text
    assert len(text) < 2000


@pytest.mark.parametrize("target", TARGETS)
def test_valid_programs_lint_clean(target):
    for program in drawn(target):
        assert tdtools.lint(program, strict=True) == []


def test_every_kind_of_task_is_drawn():
    tasks = drawn_tasks(*TARGETS)
    kinds = ["copy", "relu", "lut", "conv 1x1", "conv 3x3", "depthwise", "grouped", "sum reduce"]
    kinds += ["max reduce", "elementwise add", "elementwise mul", "elementwise abs"]
    assert [kind for kind in kinds if not any(t.operation.startswith(kind) for t in tasks)] == []
    for name in (
        "ne.bias_enable",
        "common.ocg_size",
        "common.out_transpose",
        "common.src2_dma_enable",
    ):
        assert any(task.get(name) for task in tasks), name
    assert {task.result.route for task in tasks} == {"dma", "l2", "l2_chain"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_source_has_the_shape_and_layout_that_its_producer_wrote(target):
    pairs = 0
    for program in drawn(target):
        written = {}
        for task in program.tasks:
            *sources, result = zip(
                (*task.sources[: len(task.op.sources)], task.result),
                task.op.operands,
                strict=True,
            )
            for access, port in sources:
                if access.slot in (None, 3):
                    assert written[access.slot, access.offset] == (port.shape, access.footprint)
                    pairs += 1
            access, port = result
            written[access.slot, access.offset] = port.shape, access.footprint
    assert pairs


@pytest.mark.parametrize("target", TARGETS)
def test_a_task_has_a_value_for_each_field_that_its_kind_reads(target):
    common = ["upsample_x", "upsample_z", "kernel_depth", "unicast_enable", "src1_transpose"]
    ne = ["op_mode", "kernel_format", "bias_enable", "acc_bias", "post_scale", "nonlinear_mode"]
    pe = ["operation", "scale", "pre_scale", "bias", "epsilon", "final_scale"]
    for task in drawn_tasks(target):
        block, own = ("pe", pe) if task.get("common.task_type") else ("ne", ne)
        names = [f"common.{name}" for name in common] + [f"{block}.{name}" for name in own]
        assert [name for name in names if name in task and task[name] is None] == []
        if target in TARGETS[TARGETS.index("h15") :]:
            assert not {"pe.scale", "pe.pre_scale", "pe.bias", "pe.epsilon"} & set(task.fields)


DEPTHWISE = {"common.unicast_enable": 1, "common.kernel_width": 3, "common.kernel_height": 3}


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "groups", "options", "sizes"),
    [
        ("lut", 8, 8, 1, {}, [128] * 8),
        ("conv", 3, 3, 1, {}, [64] * 3),
        ("conv", 64, 64, 1, DEPTHWISE, [128] * 16),
        ("conv", 256, 256, 4, {"common.ocg_size": 4}, [32768] * 16),
        ("conv", 2048, 4096, 1, {"common.ocg_size": 5, "ne.nonlinear_mode": "lut"}, [1048704] * 16),
    ],
)
def test_lanes_are_those_of_real_layers(kind, inputs, outputs, groups, options, sizes):
    recipe = Recipe("h14")
    source, result = Data(inputs, 1, 1, 4, groups=groups), Data(outputs, 1, 1, 5, groups=groups)
    recipe.add(kind, [source], result, options)
    assert [lane.size for lane in recipe.load().tasks[0].lanes] == sizes


def test_what_holds_for_a_tenth_of_real_tasks_is_mostly_drawn(corpus):
    streams = [*corpus.glob("*/*.bin"), *corpus.glob("*/*.stream")]
    programs = [tdtools.load(path, raw=path.name[:3]) for path in streams]
    programs += map(tdtools.load, corpus.glob("*/*.hwx"))
    real, tasks = [task for program in programs for task in program.tasks], drawn_tasks(*TARGETS)
    found = []
    for name in {name for target in TARGETS for name in tdtools.schema(target).values}:
        if name.endswith("]") and not name.endswith("[0]"):
            continue
        theirs = [value for task in real if (value := task.get(name)) is not None]
        ours = {task.get(name) for task in tasks} - {None}
        predicates = [(operator.gt, 16**power - 1) for power in range(5)]
        for compare, bound in predicates + [(operator.eq, value) for value in set(theirs)]:
            if sum(compare(value, bound) for value in theirs) >= len(real) / 10:
                found.append(any(compare(value, bound) for value in ours))
    assert len(found) > 500
    assert sum(found) > 0.9 * len(found)
