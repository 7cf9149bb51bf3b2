"""The contracts of the library: every function takes every source, and none needs a file."""

import csv
import gzip
import io
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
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
    assert len(tdtools.load(source(mlp)).tasks) == 8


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


def test_text_keeps_the_weights_of_a_program_without_a_file():
    w = np.arange(32, dtype=np.float16).reshape(4, 8)
    text = SLOW.replace("2048", "8").replace("4096", "4")
    written, arrays, file = tdtools.assemble(text, arrays={"w.npy": w}), {}, io.BytesIO()
    text = tdtools.disassemble(written.program, file, arrays=arrays)
    assert file.getvalue().decode() == text
    again = tdtools.assemble(text, arrays=arrays)
    assert not tdtools.diff(again.program, written.program, weights=True)
    assert np.array_equal(tdtools.weights(again.program)["task0.weight"].reshape(4, 8), w)
    with pytest.warns(RuntimeWarning, match="constants were not saved.*`arrays`"):
        tdtools.disassemble(written.program)


def test_threads_may_share_a_program():
    class Slow(io.BytesIO):
        def read(self, size=-1):
            time.sleep(0.001)  # another thread gets its turn between the seek and the read
            return super().read(size)

    xor = FIXTURES / "xor.hwx"
    program, x = tdtools.load(Slow(xor.read_bytes())), np.load(FIXTURES / "xor_x.npy")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: tdtools.run(program, {"x": x})["y"].ravel(), range(16))
        assert [each.tolist() for each in results] == [[0, 1, 1, 0]] * 16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="only a fork shares open files")
def test_a_forked_process_reads_memory_but_no_file_that_is_shared():
    data = (FIXTURES / "xor.hwx").read_bytes()
    in_memory = tdtools.patch(data, values={}).program
    streamed = tdtools.load(gzip.open(io.BytesIO(gzip.compress(data))))  # noqa: SIM115

    def child():
        assert in_memory.data == data
        with pytest.raises(tdtools.UsageError, match="another process"):
            tdtools.weights(streamed)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_program_outlives_the_buffer_that_it_came_from():
    data = (FIXTURES / "xor.hwx").read_bytes()
    with io.BytesIO(data) as file:
        program = tdtools.load(file)
        file.write(bytes(len(data)))
    assert program.data == data


def test_a_file_that_is_gone_is_named_as_the_cause(tmp_path):
    path = tmp_path / "xor.anec"
    on_disk = tdtools.convert(FIXTURES / "xor.hwx", path).program
    with gzip.open(io.BytesIO(gzip.compress(path.read_bytes()))) as file:
        unpacked = tdtools.load(file)
        assert tdtools.lint(unpacked) == tdtools.lint(on_disk) == []
    path.unlink()
    for program, cause in ((on_disk, "No such file"), (unpacked, "has been closed")):
        with pytest.raises(tdtools.Error, match=cause):
            tdtools.weights(program)
        (finding,) = tdtools.lint(program)
        assert "not searched" in finding.message
        assert cause in finding.message


def test_an_open_file_is_not_both_input_and_output(tmp_path):
    path, data = tmp_path / "xor.hwx", (FIXTURES / "xor.hwx").read_bytes()
    path.write_bytes(data)
    buffer = io.BytesIO(data)
    with path.open("r+b") as file:
        for source, output in ((path, file), (file, file), (buffer, buffer)):
            with pytest.raises(tdtools.UsageError, match="this is the input"):
                tdtools.strip(source, output)
    assert path.read_bytes() == buffer.getvalue() == data


def test_an_open_file_has_the_output_at_once(tmp_path):
    with (tmp_path / "out").open("w+b") as file:
        stripped = tdtools.strip(FIXTURES / "xor.hwx", file)
        assert (tmp_path / "out").read_bytes() == stripped.data
        with pytest.raises(tdtools.FormatError, match=r"at its end; call seek\(0\)"):
            tdtools.load(file)
    with (tmp_path / "out").open("rb") as file, pytest.raises(tdtools.UsageError, match="writing"):
        tdtools.strip(FIXTURES / "xor.hwx", file)


def test_a_bare_stream_is_run_and_read():
    text = SLOW.replace("h14", "h13").replace("2048", "8").replace("4096", "8")
    data = tdtools.assemble(text, arrays={"w.npy": 2 * np.eye(8)}, container="raw").data
    assert tdtools.weights(data, raw="h13")["task0.weight"].sum() == 16
    (y,) = tdtools.run(data, {"slot5": np.ones(8)}, raw="h13").values()
    assert y.sum() == 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda xor: tdtools.lint(tdtools.strip(xor)), "pass its `program`"),
        (lambda xor: tdtools.run(xor, np.ones(8)), "inputs by name"),
        (lambda xor: tdtools.patch(xor, values={0: "a=1"}), "patch needs values"),
        (lambda xor: tdtools.diff([xor, xor]), "its own argument"),
        (lambda xor: tdtools.plan(xor.read_bytes()), "not a bytes"),
        (lambda xor: tdtools.split("absent"), "absent is no compiled program"),
        (lambda xor: tdtools.sweep(SWEPT, "coeff_size[0-3]"), "several values"),
    ],
)
def test_a_mistake_in_a_call_is_named(call, message):
    with pytest.raises(tdtools.UsageError, match=message):
        call(FIXTURES / "xor.hwx")


def test_programs_without_a_name_are_numbered_in_a_query():
    rows = tdtools.query([path.read_bytes() for path in SWEPT])
    assert [row["path"] for row in rows] == ["<bytes>#1", "<bytes>#2", "<bytes>#3"]


def test_a_cut_file_is_never_clean_or_the_same():
    cut = (FIXTURES / "mlp.hwx").read_bytes()[: tdtools.load(FIXTURES / "mlp.hwx").tasks[1].offset]
    assert "incomplete" in [each.rule for each in tdtools.lint(cut)]
    assert tdtools.diff(cut, cut).errors
    with pytest.raises(tdtools.IncompleteError):
        tdtools.query(cut)


@pytest.mark.parametrize(
    "values", [[2052, 2044, 2048], np.array([2052, 2044, 2048]), "in_channels"]
)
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
