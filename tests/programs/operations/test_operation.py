"""`task.op`: its steps, its words and its numbers agree."""

import ast
import re
import warnings
from collections import Counter
from contextlib import suppress
from math import inf

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures.build import xor
from tdtools import Clamp, Conv, Scale, testing
from tdtools.testing.valid import valid_recipes
from tests.conftest import ROOT
from tests.programs.simulator.test_features import single

PROGRAMS = ROOT / "tdtools/programs"


def test_the_parts_of_an_operation():
    first, second = (task.op for task in xor().load().tasks)
    assert (first.unit, first.unknown) == ("ne", ())
    assert first.steps == (Conv(has_bias=True), Clamp(0, inf))
    (source,) = first.sources
    assert (source.route, source.buffer.name, source.strides) == ("dma", "x", (0, 64, 0, 0))
    assert (first.result.route, first.result.offset, first.result.shape) == (
        "l2",
        0x1000,
        (2, 1, 1, 4),
    )
    assert first == xor().load().tasks[0].op != second
    with pytest.raises(AttributeError):
        first.steps = ()


def test_a_floats_value():
    task = single("copy", {"ne.post_scale": 0.5}, (3, 1, 1), (3, 1, 1)).load().tasks[0]
    assert (task.value("post_scale"), task.value("in_channels"), task.op.steps) == (
        0.5,
        3,
        (Scale(0.5),),
    )


def test_an_address_keeps_its_number_once_it_is_named():
    data = tdtools.build_file("h14", [{"unknown.0x910": 0x46000000}])
    assert tdtools.load(data).tasks[0].value("pe.relu_max") == 6


def run(program, random):
    """Return random inputs, and the trace of a run on them."""
    inputs = {
        t.name: random.normal(size=t.shape).astype("f2")
        for t in program.tensors
        if t.direction == "input"
    }
    with warnings.catch_warnings(action="ignore"):
        return inputs, tdtools.run(program, inputs, trace=True)


MEANINGS = {
    "copy": lambda x: x,
    "transpose": lambda x: x.swapaxes(1, 3),
    "negate": lambda x: -x,
    "scale": lambda x: 2 * x,
    "abs": abs,
    "bias": lambda x: x + 1,
    "squares": lambda x: x * x,
    "relu": lambda x: x.clip(0),
}
SETTINGS = {
    "copy": {"ne.post_scale": [2.0, -1.0], "ne.nonlinear_mode": ["relu"], "ne.acc_bias": [1.0]},
    "add": {
        "pe.first_source": ["negated_src1"],
        "pe.scale": [2.0, -1.0],
        "pe.bias": [1.0],
        "pe.condition": ["abs"],
        "pe.operation": ["sum_square"],
        "pe.relu_enable": [1],
        "l2.src1_relu": [1],
    },
}


@given(
    data=st.data(), kind=st.sampled_from([*SETTINGS]), target=st.sampled_from(["h13", "h14", "h17"])
)
def test_a_task_computes_what_its_words_say(data, kind, target):
    choices = {name: st.sampled_from(values) for name, values in SETTINGS[kind].items()}
    options = data.draw(st.fixed_dictionaries({}, optional=choices))
    if kind == "copy" and not options and data.draw(st.booleans()):
        options = {"common.out_transpose": 1}
    program = single(kind, options, (3, 2, 3), (3, 2, 3), target=target).load()
    inputs, results = run(program, np.random.default_rng(0))
    x = inputs["x"].astype(float)
    for word in re.sub("elementwise | activation", "", program.tasks[0].operation).split(" + "):
        x = MEANINGS[word](x)
    assert np.allclose(results["y"], x, 1e-3, 1e-3)


def reference(values, x, z=None):
    """Return what the values of a drawn task make of its sources, or None if that takes weights."""
    number = values.get
    if "pe.second_source" not in values:
        if number("ne.op_mode") != "bypass" or number("ne.nonlinear_mode") == "lut":
            return None
        x = x.clip(0) if number("ne.nonlinear_mode") else x
        return x.swapaxes(1, 3) if number("common.out_transpose") else x
    x = x * number("pe.pre_scale", 1)
    if z is not None:
        z = -z if number("pe.second_source") == "negated_src2" else z
        operations = {"mul": x * z, "max": np.maximum(x, z), "sum_square": (x + z) ** 2}
        x = operations.get(number("pe.operation"), x + z)
    x = (abs(x) if number("pe.condition") else x) * number("pe.scale", 1) + number("pe.bias", 0)
    if values["common.task_type"].startswith("elementwise"):
        return x
    x = (np.max if number("pe.pool_mode") else np.sum)(x, (2, 3), keepdims=True)
    return (
        None
        if number("pe.post_function")
        else x * number("pe.final_scale", 1) + number("pe.epsilon", 0)
    )


@given(valid_recipes())
def test_every_valid_program_runs(recipe):
    program = recipe.load()
    inputs, results = run(program, np.random.default_rng(0))
    assert np.array_equal(results["y"], results[f"task{len(recipe.tasks) - 1}"])
    for task, values in zip(program.tasks, recipe.tasks, strict=True):
        assert not task.op.unknown and not np.isnan(result := results[f"task{task.index}"]).any()
        sources = [
            (results[f"task{each.producers[0]}"] if each.producers else inputs[each.name]).astype(
                float
            )
            for each in task.sources[: len(task.op.sources)]
        ]
        if (
            all(abs(each).max() < 100 for each in sources)
            and (expected := reference(values, *sources)) is not None
        ):
            assert (
                np.allclose(result, expected.clip(-65504, 65504), 5e-3, 5e-2)
                or np.isinf(result).any()
            )


def test_any_fields_are_run_or_refused():
    outcomes = Counter()

    @given(valid_recipes(max_tasks=2), st.randoms())
    def check(recipe, random):
        fields = tdtools.schema(recipe.target).values
        for _ in range(6):
            values = random.choice(recipe.tasks)
            name = random.choice([each for each in values if each in fields])
            before, values[name] = values[name], random.choice(fields[name].field.values[:9])
            program, outcome = recipe.load(), "refused"
            with suppress(tdtools.RunError):
                run(program, np.random.default_rng(0))
                outcome = "ran"
                assert not any(task.op.unknown for task in program.tasks)
            outcomes[outcome] += 1
            values[name] = before

    check()
    assert min(outcomes["ran"], outcomes["refused"]) > 10


@given(testing.programs(max_tasks=2))
def test_run_and_lint_give_the_first_unknown(program):
    from tdtools.programs.lint.rules import partly_checked

    reasons = [task.op.unknown[0].reason for task in program.tasks if task.op.unknown]
    assert {*reasons} <= partly_checked(program).keys()
    with pytest.raises(tdtools.Error, match=re.escape(reasons[0]) if reasons else None):
        tdtools.run(program, {})


def test_the_simulator_and_the_flow_name_no_register():
    names = {
        value.array for target in ("h13", "h19") for value in tdtools.schema(target).values.values()
    }
    for path in (*PROGRAMS.glob("simulator/*.py"), *PROGRAMS.glob("flow/*.py")):
        strings = [
            n.value
            for n in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(n, ast.Constant)
        ]
        assert not names.intersection(re.findall(r"\w+\.\w+", str(strings))), path


def test_no_two_classes_have_one_name():
    sources = (path.read_text("utf-8") for path in PROGRAMS.rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"(?m)^class (\w+)", text))
    assert [name for name, count in names.items() if count > 1] == []
