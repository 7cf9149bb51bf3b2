"""Infinities, NaNs and subnormals, as sbryngelson/ane-guide measured them on an M1."""

import warnings

import numpy as np
import pytest

import tdtools
from tests.programs.simulator.test_features import K, single, through_table, with_lanes

INF, NAN = np.inf, np.nan


def run(recipe, **inputs):
    """Return the one output as a list, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        y = tdtools.run(recipe.load(), inputs)["y"]
    return y.ravel().tolist(), [str(each.message) for each in caught]


def dot(weights, target="h13", options=None):
    recipe = single("conv", options or {}, (len(weights), 1, 1), (1, 1, 1), target=target)
    return with_lanes(recipe, np.array(weights, "f2").tobytes())


@pytest.mark.parametrize(
    ("weights", "x", "y"),
    [
        ([1, 1], [16384, 16368], 32752),
        ([1, 1], [16384, 16384], INF),
        ([-1, -1], [16384, 16384], -INF),
        ([2], [32752], 65504),
        ([1, 1], [NAN, 1], INF),
        ([1, -2], [INF, INF], 0),
        ([0, 2], [INF, 3], 6),
        ([INF, 2], [0, 3], 6),
        ([2**-10, 0], [2**-10, 0], 0),
    ],
)
def test_a_convolution(weights, x, y):
    assert run(dot(weights), x=x)[0] == [y]


def test_an_m5_keeps_a_subnormal():
    assert run(dot([2**-10, 0], "h17"), x=[2**-10, 0])[0] == [2**-20]


@pytest.mark.parametrize(
    ("operation", "x", "z", "y"),
    [
        ("add", 32752, 32752, 65504),
        ("add", INF, -INF, 0),
        ("add", NAN, 1, INF),
        ("mul", 0, INF, 0),
        ("mul", 2**-10, 2**-10, 2**-20),
        ("add", 2048, 1, 2048),
        ("add", 2050, 1, 2052),
    ],
)
def test_an_elementwise_task(operation, x, z, y):
    assert run(single("add", {"pe.operation": operation}, *[(1, 1, 1)] * 3), x=[x], z=[z])[0] == [y]


@pytest.mark.parametrize("function", ["sqrt", "rsqrt"])
def test_the_root_of_a_negative_sum(function):
    recipe = single("reduce", {"pe.post_function": function}, (1, 1, 2), (1, 1, 1))
    assert run(recipe, x=[-2, 1]) == ([0], [])


@pytest.mark.parametrize("mode", [0xC5, 0xC6, 0xC9])
def test_a_tables_root_or_logarithm_of_a_negative_number(mode):
    assert through_table([-1], mode, 4, K, limits=(0, INF)).tolist() == [0]


def test_an_overflow_is_named_though_relu_hides_it():
    y, (warning,) = run(dot([-1, -1], options={"ne.nonlinear_mode": "relu"}), x=[2e4, 2e4])
    assert y == [0] and "task 0 (conv 1x1 + relu) is the first to overflow, in 1 value" in warning


def test_only_the_first_overflow_is_named():
    recipe = single("add", {"pe.scale": 4.0}, (1, 1, 2), (1, 1, 2))
    recipe.tasks = [recipe.tasks[0] | {"pe.scale": 1.0}, *recipe.tasks * 2]
    y, (warning,) = run(recipe, x=[1, 2e4])
    assert y == [4, INF] and "task 1 (elementwise scale) is the first" in warning


def test_an_infinite_input_does_not_hide_an_overflow_elsewhere():
    y, (warning,) = run(single("add", {"pe.scale": 4.0}, (1, 1, 2), (1, 1, 2)), x=[-INF, 2e4])
    assert y == [-INF, INF] and "in 1 value" in warning


@pytest.mark.parametrize("value", [1e5, NAN])
def test_an_input_that_fp16_cannot_hold(value):
    y, (warning,) = run(single("copy", {}, (1, 1, 2), (1, 1, 2)), x=[1, value])
    assert y == [1, INF] and "x has 1 value that the engine's float16 cannot hold" in warning
