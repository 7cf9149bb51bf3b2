"""`run --expect`, `run --buffers`, and inputs from a pipe."""

import subprocess
import sys

import numpy as np
import pytest

import tdtools
from tdtools.testing.recipes import Data
from tests.conftest import ROOT
from tests.programs.simulator.test_built import recipe_of

XOR = "run", "fixtures/xor.hwx", "--input=x=fixtures/xor_x.npy"
HIDDEN, Y = [[0, 1, 1, 2], [0, 0, 0, 1]], [0, 1, 1, 0]


def slot(*rows):
    return np.frombuffer(b"".join(np.array(e, "f2").tobytes().ljust(64, b"?") for e in rows), "u1")


@pytest.fixture
def expect(cli, tmp_path):
    def run(*options, command=XOR, **arrays):
        np.savez(tmp_path / "e.npz", **arrays)
        return cli(*command, "--expect", tmp_path / "e.npz", *options)

    return run


def test_results_that_agree(expect):
    result = expect(task0=HIDDEN, slot4=np.add(Y, 5e-4), x=0)
    assert result.status == 0 and "No difference in task0 and slot4" in result.out
    assert expect("--atol=1e-4", "--rtol=0", y=np.add(Y, 5e-4)).status == 1
    assert expect(y=Y, slot4=np.add(Y, 1)).status == 1
    assert "the file lacks them: y" in expect(task0=HIDDEN).out


def test_the_first_task_that_differs_is_named(expect):
    result = expect("--format=json", y=[9] * 4, task0=[[0, 1, 1.5, 2], [0, 3, 0, 1]])
    assert result.status == 1
    assert result.json["comparison"]["first_difference"] == {
        "task": 0,
        "array": "task0",
        "differing": 2,
        "size": 8,
        "place": [0, 1, 0, 1],
        "value": 0,
        "expected": 3,
    }
    assert "Task 1 (conv 1x1) is the first" in expect(y=[0, 1, np.nan, 0]).out


def test_an_output_names_the_task_that_wrote_the_wrong_part(expect, save, tmp_path):
    x, y = Data(2, 1, 4, 5), Data(6, 1, 4, 4)
    recipe = recipe_of("h14", y, x)
    for piece in (2, 0, 1):
        recipe.add("copy", [x], x._replace(slot=4, offset=piece * x.size))
    expected = np.tile(np.load(ROOT / "fixtures/xor_x.npy"), (3, 1))
    expected[1, 3] = expected[2, 0] = 7
    command = "run", save(recipe.build()), XOR[2]
    first = expect("--format=json", command=command, y=expected).json["comparison"][
        "first_difference"
    ]
    assert (first["task"], first["differing"], first["size"], first["place"]) == (
        1,
        1,
        8,
        [0, 1, 0, 3],
    )


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"yy": Y}, "no output or task is named yy; did you mean y?"),
        ({"y": Y, "task2": Y}, "named task2"),
        ({"x": Y}, "no output or task's result to compare"),
        ({"y": [1]}, "y has 1 values of int64, but the run gives 4"),
    ],
)
def test_what_cannot_be_compared_is_an_error(expect, arrays, cause):
    result = expect(**arrays)
    assert result.status == 2 and cause in result.err


def test_the_expected_file_is_not_replaced(expect, tmp_path):
    assert "would be lost" in expect("-o", tmp_path / "e.npz", y=Y).err


def test_whole_buffers(cli, save, expect):
    x = slot([0, 0, 1, 1], [0, 1, 0, 1])
    (y,) = tdtools.run(ROOT / XOR[1], {"x": x}, buffers=True).values()
    assert (y.dtype, y.view("f2").tolist()) == (np.uint8, Y + [0] * 28)
    command = *XOR[:2], "--buffers", f"--input=x={save(x.tobytes() + bytes(999), 'x.bin')}"
    assert expect(command=command, y=slot(Y)).status == 0
    assert cli(*command, "--expect", save(slot([0, 1, 1, 1]).tobytes(), "y.bin")).status == 1
    for given, cause in (
        (x[:70], "has 70 bytes, but its slot needs 72"),
        (x.view("f2"), "as uint8"),
    ):
        with pytest.raises(tdtools.UsageError, match=cause):
            tdtools.run(ROOT / XOR[1], {"x": given}, buffers=True)


def test_an_input_from_a_pipe(tmp_path):
    line = [sys.executable, "-m", "tdtools", *XOR[:2], "--input=x=-", "-o", tmp_path / "y.npz"]
    subprocess.run(line, input=(ROOT / "fixtures/xor_x.npy").read_bytes(), cwd=ROOT, check=True)
    assert np.load(tmp_path / "y.npz")["y"].ravel().tolist() == Y
