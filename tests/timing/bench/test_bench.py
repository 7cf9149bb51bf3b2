"""`tdtools bench`, end to end through coremltools' real wrappers over a fake native class."""

import csv
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

ct = pytest.importorskip("coremltools")

import numpy as np
from coremltools.converters.mil import Builder
from coremltools.converters.mil.mil import types

from tdtools.timing.bench import compare, mac
from tdtools.timing.bench import sweep as sweeps
from tests.timing.bench import fake_native

HERE = Path(__file__).parent
QUICK = "--rounds", "8"
BRAND = "machdep.cpu.brand_string"


@pytest.fixture
def fake_mac(monkeypatch, tmp_path):
    """Make this machine pass for a Mac. The returned function sets the fake's behaviour."""
    kernel = {BRAND: "Apple M4 Pro"}
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(mac, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(mac, "sysctl", lambda key: kernel.get(key, ""))
    monkeypatch.setattr(ct.models.utils, "_macos_version", lambda: (15, 3))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", fake_native)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [HERE / "child", HERE.parents[2]])))

    def behave(**settings):
        monkeypatch.setenv("FAKE_CORE_ML", json.dumps(settings))

    behave()
    behave.kernel, behave.scratch = kernel, scratch
    yield behave
    assert not multiprocessing.active_children()
    assert not list(scratch.iterdir())


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_an_affected_chip(cli, fake_mac, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("bench", *QUICK, "--format", "json")
    found = result.json
    assert (result.status, found["verdict"], found["period_bytes"]) == (1, "affected", 1 << 20)
    figures = [
        found[key] for key in ("bandwidth_gb_s", "call_us", "lap_us", "recovery_us_per_line")
    ]
    assert figures == pytest.approx([64.2, 110, 866, 3.18], rel=0.1)
    assert found["time_next"] == []
    rows = rows_of(tmp_path / "timings-m4-pro.csv")
    assert {(row["chip"], row["system"], row["device"]) for row in rows} == {
        ("Apple M4 Pro", "macOS 15.3", "ane")
    }
    rounds = [[row["in_channels"] for row in rows[n : n + 13]] for n in range(0, len(rows), 13)]
    assert [len(set(each)) for each in rounds] == [13] * 8
    assert rounds[0] != rounds[1]


def test_an_unaffected_chip_in_batches(cli, fake_mac, tmp_path, monkeypatch):
    fake_mac(period=None)
    monkeypatch.setattr(sweeps, "BATCH_BYTES", 55_000_000)
    prepare, on_disk = sweeps._prepare, []

    def watched(*arguments):
        prepared = prepare(*arguments)
        on_disk.append(sum(each.stat().st_size for each in fake_mac.scratch.rglob("*.bin")))
        return prepared

    monkeypatch.setattr(sweeps, "_prepare", watched)
    sweep = "--sweep", "3584:4608:256", "--out-channels", "2048"
    result = cli("bench", *QUICK, *sweep, "-o", tmp_path / "t.csv")
    assert (result.status, result.out.splitlines()[0]) == (0, f"{tmp_path / 't.csv'}: no dip")
    assert len(on_disk) == 5
    assert 16_000_000 < max(on_disk) < 55_000_000


def test_a_fall_to_the_cpu_is_not_taken_for_no_dip(cli, fake_mac, tmp_path):
    fake_mac(cpu=r"\(4096, 2048,")
    result = cli("bench", *QUICK, "--sweep", "1920,2048,2176", "-o", tmp_path / "t.csv")
    assert result.status == 2
    assert "ran on the CPU" in result.out
    assert "kept 1 of 3 sizes off the Neural Engine (D = 2048)" in result.err
    devices = {(row["in_channels"], row["device"]) for row in rows_of(tmp_path / "t.csv")}
    assert devices == {("1920", "ane"), ("2048", "cpu"), ("2176", "ane")}


def test_a_crash_loses_no_sample_and_the_next_run_appends(cli, fake_mac, tmp_path):
    table = tmp_path / "t.csv"
    fake_mac(crash="predict", after=10)
    result = cli("bench", *QUICK, "--sweep", "64", "-o", table)
    assert (result.status, result.out) == (2, "")
    assert "the layer of 64 → 4096 channels: Core ML crashed when asked to time it" in result.err
    assert len(rows_of(table)) == 5
    fake_mac()
    table.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(table.read_bytes().splitlines()))
    cli("bench", *QUICK, "--sweep", "64", "-o", table)
    assert (len(rows_of(table)), len({row["series"] for row in rows_of(table)})) == (13, 2)
    fake_mac.kernel[BRAND] = "Apple M2"
    assert "holds the timings of m4-pro" in cli("bench", "-o", table).err


def test_another_file_is_not_appended_to(cli, fake_mac, save):
    notes = save("my notes", "notes.csv")
    assert "bench did not write it" in cli("bench", "-o", notes).err
    assert notes.read_text() == "my notes"


@pytest.mark.parametrize("table", ["/", "-", "missing/t.csv", "x" * 300], ids=lambda name: name[:9])
def test_a_table_that_cannot_be_written(cli, fake_mac, tmp_path, monkeypatch, table):
    monkeypatch.chdir(tmp_path)
    result = cli("bench", "--sweep", "64", "-o", table)
    assert result.status == 2
    assert ("must be a file" if table == "-" else "cannot write it") in result.err


def test_a_table_that_is_not_text(cli, fake_mac, tmp_path):
    (tmp_path / "t.csv").write_bytes(b"caf\xe9\n")
    assert "line 1 is not UTF-8" in cli("bench", "-o", tmp_path / "t.csv").err


def test_build_only_without_native_parts_until_a_write_fails(tmp_path):
    script = """if True:
        import resource, runpy, sys
        for name in ("libcoremlpython", "libmilstoragepython", "libmodelpackage"):
            sys.modules[f"coremltools.{name}"] = None
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        runpy.run_module("tdtools", run_name="__main__")"""
    command = [sys.executable, "-Bc", script, "bench", "--sweep", "64,2048", "--build-only"]
    result = subprocess.run([*command, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "d2048.mlpackage: cannot write it: File too large" in result.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["d64.mlpackage"]


def test_a_full_disk_is_seen_first(cli, fake_mac, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    for options in (["-o", tmp_path / "t.csv"], ["--build-only", tmp_path]):
        assert "1 MiB is free" in cli("bench", *options).err


def test_build_only(cli, tmp_path):
    result = cli("bench", "--build-only", tmp_path / "out", "--sweep", "2016:2080:32")
    assert (result.status, result.err) == (0, "")
    packages = sorted((tmp_path / "out").iterdir())
    assert [each.name for each in packages] == [f"d{d}.mlpackage" for d in (2016, 2048, 2080)]
    assert [cli("plan", each).status for each in packages] == [0, 1, 0]
    model = ct.models.MLModel(str(packages[1]), skip_model_load=True)
    (source,), (product,) = model.get_spec().description.input, model.get_spec().description.output
    arrays = source.type.multiArrayType, product.type.multiArrayType
    assert [list(each.shape) for each in arrays] == [[1, 2048, 1, 32], [1, 4096, 1, 32]]
    assert {each.dataType for each in arrays} == {arrays[0].FLOAT16}
    (weight,) = ct.optimize.coreml.get_weights_metadata(model).values()
    assert (weight.val.shape, weight.sparsity) == ((4096, 2048, 1, 1), 0)
    assert "it exists" in cli("bench", "--build-only", tmp_path / "out", "--sweep", "2048").err


def test_build_only_holds_less_than_a_layer(cli, tmp_path):
    cli("bench", "--build-only", tmp_path, "--sweep", "64")  # so that imports are not counted
    tracemalloc.start()
    result = cli("bench", "--build-only", tmp_path, "--sweep", "4096")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.status == 0
    assert peak < 4096 * 4096 * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sweep 2560:1536:32", "FIRST:LAST:STEP"),
        ("--sweep 1:2", "FIRST:LAST:STEP"),
        ("--sweep 1:65536:1", "the limit is 1,024"),
        ("--sweep 65536 --out-channels 65536", "past the limit of 1 GiB"),
        ("--out-channels 16", "too few"),
        ("a.mlpackage", "pass two models"),
        ("a b --sweep 64", "do not go with two models"),
        ("--function main", "needs two models"),
    ],
)
def test_arguments(cli, arguments, cause):
    result = cli("bench", *arguments.split())
    assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ("linux", "timing needs a Mac"),
        ("virtual", "a virtual machine has no Neural Engine"),
        ("rosetta", "arm64 Python"),
        ("intel", "this Mac has no Neural Engine"),
        ("no native parts", "Python 3.11 to 3.13"),
        ("old", "macOS 13.6 cannot tell where a layer runs"),
    ],
)
def test_where_it_cannot_time(cli, fake_mac, monkeypatch, tmp_path, machine, cause):
    brands = {"virtual": "Apple M1 (Virtual)", "intel": "Intel(R) Core(TM) i9"}
    fake_mac.kernel[BRAND] = brands.get(machine, "Apple M1")
    fake_mac.kernel["sysctl.proc_translated"] = str(int(machine == "rosetta"))
    mac.sys.platform = "linux" if machine == "linux" else "darwin"
    if machine == "no native parts":
        monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", None)
    if machine == "old":
        monkeypatch.setattr(ct.models.utils, "_macos_version", lambda: (13, 6))
    for arguments in (["-o", tmp_path / "t.csv"], ["a.mlpackage", "b.mlpackage"]):
        result = cli("bench", *arguments)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
        assert cause in result.err
    assert not (tmp_path / "t.csv").exists()


def build(path, rows=1, seed=0):
    """Write a package with a layer on the notch, whose result is added to a state."""
    weight = np.float16(np.random.default_rng(seed).random((4096, 2048), np.float32) / 32 - 1 / 64)
    inputs = [
        Builder.TensorSpec((rows, 2048), types.fp16),
        Builder.StateTensorSpec((rows, 4096), types.fp16),
    ]

    @Builder.program(inputs, opset_version=ct.target.iOS18)
    def program(x, cache):
        product = Builder.linear(x=x, weight=weight, name="up")
        total = Builder.add(x=product, y=Builder.read_state(input=cache))
        return Builder.add(
            x=Builder.coreml_update_state(state=cache, value=total), y=product, name="y"
        )

    ct.convert(
        program,
        minimum_deployment_target=ct.target.iOS18,
        pass_pipeline=ct.PassPipeline.EMPTY,
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
        package_dir=str(path),
    )
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(tmp_path_factory.mktemp("models") / "Model.mlpackage")


@pytest.fixture
def split(cli, tmp_path):
    def run(source, *options):
        target = tmp_path / f"Fixed{source.suffix}"
        assert cli("split", source, "-o", target, *options).status == 0
        return target

    return run


def test_a_model_and_its_split(cli, fake_mac, model, split):
    before = {each: each.read_bytes() for each in model.rglob("*.json")}
    result = cli("bench", model, split(model), *QUICK, "--format", "json")
    (found,) = result.json["functions"]
    assert (result.status, result.json["verdict"], result.err) == (0, "better", "")
    low, high = found["interval"]
    assert 2.3 < low < (110 + 866) / (110 + 261.3) < high < 3
    assert (found["speed"], found["stayed"], found["moved"]) == ("faster", True, [])
    assert found["outputs"] in ("identical", "close")
    assert (found["a"]["layers"], found["b"]["layers"]) == ({"ane": 1}, {"ane": 2})
    assert before == {each: each.read_bytes() for each in before}


def test_a_piece_that_falls_to_the_cpu(cli, fake_mac, model, split):
    fake_mac(cpu="up_piece_1")
    result = cli("bench", model, split(model, "--axis", "in"), *QUICK)
    assert result.status == 1
    assert "1 layer on the Neural Engine and 1 layer on the CPU" in result.out
    assert "not all on the engine" in result.out
    assert "yes  but for rounding: y differs by" in result.out
    assert "up_piece_1, a part of up, runs on the CPU" in result.out


def test_a_join_that_falls_to_the_cpu(cli, fake_mac, model, split):
    fake_mac(cpu="main up None")
    result = cli("bench", model, split(model), *QUICK, "--format", "json")
    (found,) = result.json["functions"]
    assert found["moved"] == [{"layer": "up", "operation": "up", "device": "cpu"}]
    assert "not all on the engine" in cli("bench", model, result.json["b"], *QUICK).out


def test_other_weights_on_the_cpu(cli, fake_mac, model, tmp_path):
    fake_mac(cpu=".")
    other = build(tmp_path / "Other.mlpackage", seed=1)
    result = cli("bench", model, other, *QUICK, "--format", "json")
    (found,) = result.json["functions"]
    assert (result.status, found["outputs"], found["speed"]) == (1, "different", "no difference")
    assert (found["a"]["device"], found["stayed"]) == ("cpu", None)


def test_several_functions(cli, fake_mac, model, split, tmp_path):
    descriptor = ct.utils.MultiFunctionDescriptor()
    descriptor.add_function(str(model), "main", "infer")
    descriptor.add_function(str(build(tmp_path / "wide.mlpackage", rows=4)), "main", "prefill")
    descriptor.default_function_name = "prefill"
    both = tmp_path / "Both.mlpackage"
    with pytest.MonkeyPatch.context() as patch:  # coremltools leaves files until Python exits
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        ct.utils.save_multifunction(descriptor, str(both))
    result = cli("bench", both, split(both), *QUICK, "--format", "json")
    found = [
        (f["name"], f["speed"], f["b"]["device"], f["stayed"]) for f in result.json["functions"]
    ]
    assert found == [("infer", "faster", "unknown", None), ("prefill", "faster", "ane", True)]
    assert "Model.mlpackage has no function infer, only main" in cli("bench", both, model).err


def compiled(folder, *pieces):
    """Write a compiled model whose layers have these names and numbers of outputs."""
    blob = 'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64))'
    lines = []
    for name, size in pieces:
        kind = f"tensor<fp16, [{size}, 2048]>"
        lines.append(f"{kind} {name}_w = const()[val = {kind}({blob})];")
        lines.append(f"tensor<fp16, [1, {size}]> {name} = linear(weight = {name}_w, x = x);")
    folder.mkdir()
    (folder / "model.mil").write_text(
        "program(1.3)\n{\n"
        + "func main<ios18>(tensor<int32, [1]> position, tensor<fp16, [1, 2048]> x) {\n"
        + "\n".join(lines)
        + "\ntensor<fp16, [1, 2048]> y = relu(x = x);\n} -> (y);\n}\n"
    )
    return folder


@pytest.mark.parametrize(("cpu", "status"), [(None, 0), ("second", 1)])
def test_compiled_models_whose_layers_were_renamed(cli, fake_mac, tmp_path, cpu, status):
    fake_mac(cpu=cpu)
    a = compiled(tmp_path / "A.mlmodelc", ("whole", 4096))
    b = compiled(tmp_path / "B.mlmodelc", ("first", 2048), ("second", 2048))
    result = cli("bench", a, b, *QUICK)
    assert (result.status, "second runs on the CPU" in result.out) == (status, bool(cpu))


@pytest.mark.parametrize("is_package", [False, True])
def test_models_of_links_or_without_a_suffix(cli, fake_mac, model, tmp_path, is_package):
    real = model if is_package else compiled(tmp_path / "A.mlmodelc", ("up", 4096))
    bare = shutil.copytree(real, tmp_path / "bare")
    linked = shutil.copytree(real, tmp_path / f"Linked{real.suffix}", copy_function=os.symlink)
    (linked / "LICENSE").symlink_to(__file__)
    (linked / "loop").symlink_to(linked)
    if is_package:
        shutil.rmtree(linked / "Data")
        (linked / "Data").symlink_to(real / "Data")
    result = cli("bench", linked, bare, *QUICK)
    assert (result.err, "identical" in result.out) == ("", True)


def test_what_is_not_one_whole_model(cli, fake_mac, tmp_path):
    a, b = (compiled(tmp_path / f"{name}.mlmodelc", ("up", 4096)) for name in "AB")
    (b / "model0").mkdir()
    (tmp_path / "link").symlink_to(a)
    for other, cause in {
        b: "model0: it has no model.mil",
        a / "model.mil": "bench takes the folder of one",
        tmp_path / "link": "are the same model",
        tmp_path / "missing.mlmodelc": "No such file",
    }.items():
        result = cli("bench", a, other)
        assert (result.status, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("label", "probabilities", "verdict"),
    [
        ("cat", {"dog": 0.499, "cat": 0.501}, "identical"),
        ("dog", {"cat": 0.499, "dog": 0.501}, "close"),
        ("cat", {"cat": 0.6, "dog": 0.4}, "different"),
        ("dog", {"cat": 0.501, "dog": 0.499}, "different"),
        ("cat", {"cat": 0.501, "cow": 0.499}, "different"),
    ],
)
def test_a_classifier(label, probabilities, verdict):
    a = {"label": "cat", "p": {"cat": 0.501, "dog": 0.499}}
    assert compare._compare_outputs([(a, {"label": label, "p": probabilities})])[0] == verdict


@pytest.mark.parametrize("name", ["stateful", "two_functions", "silero_fp16"])
def test_real_compiled_models_get_their_inputs(cli, fake_mac, corpus, tmp_path, name):
    source = corpus / "coreml" / f"{name}.mlmodelc"
    copy = tmp_path / "Copy.mlmodelc"
    copy.mkdir()
    shutil.copyfile(source / "model.mil", copy / "model.mil")
    result = cli("bench", source, copy, *QUICK, "--format", "json")
    assert {(f["speed"], f["outputs"]) for f in result.json["functions"]} == {
        ("no difference", "identical")
    }
    assert result.status != 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fail": "load B"}, "failed to load it: Failed to build the model execution plan"),
        ({"crash": "predict B"}, "crashed when asked to run it (Killed"),
        ({"hang": "predict B"}, "hung for 3 s when asked to run it"),
    ],
)
def test_trouble_names_the_model(cli, fake_mac, tmp_path, settings, message):
    fake_mac(**settings)
    a, b = (compiled(tmp_path / f"{name}.mlmodelc", ("up", 4096)) for name in "AB")
    result = cli("bench", a, b, "--timeout", "3")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert f"{b}: Core ML {message}" in result.err
