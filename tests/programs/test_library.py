"""The contracts of the library: every function takes every source, and none needs a file."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

import tdtools

FIXTURES = Path(__file__).parents[2] / "fixtures"
SWEPT = [FIXTURES / f"d{d}.hwx" for d in (2052, 2044, 2048)]
SOURCES = {
    "str": str,
    "path": Path,
    "bytes": Path.read_bytes,
    "file": lambda path: io.BytesIO(path.read_bytes()),
    "program": tdtools.load,
}
# Each of 16 cores gets 256 × 2048 × 2 bytes, which is 1 MiB.
SLOW = """format_version 1
target h14
input x shape=1x2048x1x1
output y shape=1x4096x1x1
task src1=x dst=y
  kernel w.npy
"""


@pytest.fixture(params=SOURCES.values(), ids=SOURCES)
def source(request):
    return request.param


def test_every_function_takes_every_source(source):
    xor, mlp = FIXTURES / "xor.hwx", FIXTURES / "mlp.hwx"
    assert [each.task for each in tdtools.lint(source(mlp))] == [0, 2, 4, 6]
    assert len(tdtools.diff(source(mlp), source(FIXTURES / "mlp_split.hwx")).splits) == 4
    assert tdtools.sweep(map(source, SWEPT), [2052, 2044, 2048]).values == (2044, 2048, 2052)
    assert len(tdtools.query(source(mlp))) == len(tdtools.query([source(mlp)])) == 8
    assert tdtools.patch(source(xor), values={}).data == xor.read_bytes()
    assert len(tdtools.strip(source(xor)).data) < xor.stat().st_size
    assert tdtools.convert(source(xor), container="anec").program.container == "anec"
    assert tdtools.disassemble(source(mlp)).count("\ntask") == 8
    assert len(tdtools.split(source(mlp), dry_run=True).layers) == 4
    assert "task0.weight" in tdtools.weights(source(xor))


@pytest.mark.parametrize("given", [None, 42, [b""]])
@pytest.mark.parametrize("call", [tdtools.lint, tdtools.strip, tdtools.weights])
def test_what_is_no_source_is_refused(call, given):
    with pytest.raises(tdtools.UsageError, match="a path"):
        call(given)


def test_a_program_is_built_linted_split_and_run_without_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    w = random.integers(-1, 2, (4096, 2048)).astype(np.float16)
    x = random.integers(-1, 2, (1, 2048, 1, 1)).astype(np.float16)
    expected = w.astype(np.float32) @ x.ravel().astype(np.float32)

    slow = tdtools.assemble(SLOW, arrays={"w.npy": w}).program
    assert [each.rule for each in tdtools.lint(slow, strict=True)] == ["kernel-dma-notch"]
    fast = tdtools.split(slow).program
    assert tdtools.lint(fast, strict=True) == []
    assert np.array_equal(tdtools.run(fast, {"x": x})["y"].ravel(), expected)

    relu = {task.index: {"ne.nonlinear_mode": "relu"} for task in fast.tasks}
    edited = tdtools.patch(fast, values=relu).program
    assert np.array_equal(tdtools.run(edited, {"x": x})["y"].ravel(), expected.clip(0))
    assert not list(tmp_path.iterdir())


def test_a_cut_file_is_never_clean_or_the_same():
    cut = (FIXTURES / "mlp.hwx").read_bytes()[: tdtools.load(FIXTURES / "mlp.hwx").tasks[1].offset]
    assert "incomplete" in [each.rule for each in tdtools.lint(cut)]
    assert tdtools.diff(cut, cut).errors
    with pytest.raises(tdtools.IncompleteError):
        tdtools.query(cut)


@pytest.mark.parametrize("values", [[2052, 2044, 2048], np.array([2052, 2044, 2048])])
def test_a_sweep_gives_the_published_lane_size(values):
    swept = tdtools.sweep(SWEPT, values)
    assert swept.formulas[0, "kernel_dma.coeff_size[0]"] == (512, 0, 1)
    assert swept.formulas[0, "l2.result_base"] is None
    assert swept.notches[0][0].on == range(2048, 2049)


def test_a_sweep_and_a_diff_print_as_the_command_does(cli):
    paths = list(map(str, SWEPT))
    swept = tdtools.sweep(paths, "common.in_channels")
    assert f"{swept}\n" == cli("diff", *paths, "--sweep", "common.in_channels").out
    named = tdtools.sweep(paths, [3, 1, 2], "N")
    assert f"{named}\n" == cli("diff", *paths, "--sweep", "N=3,1,2").out
    assert f"{tdtools.diff(*paths)}\n" == cli("diff", *paths).out


@pytest.mark.parametrize(
    ("values", "message"),
    [([1, 2], "2 values for 3"), ([1, 2, 2.5], "2.5 is not"), ([1, 2, -1], "-1 is not")],
)
def test_bad_sizes_of_a_sweep_are_refused(values, message):
    with pytest.raises(tdtools.UsageError, match=message):
        tdtools.sweep(SWEPT, values)


def assert_rows_are_the_csv(cli, folder, fields=(), where=()):
    options = [*(f"--field={each}" for each in fields), *(f"--where={each}" for each in where)]
    printed = cli("query", str(folder), *options, "--format", "csv").out
    rows = [
        {name: "" if value is None else str(value) for name, value in row.items()}
        for row in tdtools.query(folder, fields, where)
    ]
    expected = list(csv.DictReader(io.StringIO(printed)))
    assert rows
    assert rows == expected
    assert list(rows[0]) == list(expected[0])


@pytest.mark.parametrize(
    ("fields", "where"), [((), ()), (["coeff_size*", "in_channels"], ["in_channels>=2048"])]
)
def test_a_query_gives_the_rows_of_the_csv(cli, fields, where):
    assert_rows_are_the_csv(cli, FIXTURES, fields, where)


def test_a_query_of_real_files_gives_the_rows_of_the_csv(cli, corpus):
    assert_rows_are_the_csv(cli, corpus / "hwx")


def test_a_query_raises_for_a_file_that_is_missing():
    with pytest.raises(tdtools.FormatError, match="absent"):
        tdtools.query([FIXTURES / "mlp.hwx", FIXTURES / "absent.hwx"])


def test_overlays_have_one_keyword():
    overlay = Path(__file__).parents[1] / "released/inputs/custom.toml"
    target = tdtools.schema("h15", schema=overlay).catalog.targets.keys()
    assert target > tdtools.schema("h15").catalog.targets.keys()
