"""What `split` and `plan` do with files, and with layers that they cannot handle."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

ct = pytest.importorskip("coremltools")

import numpy as np

import tdtools
from tdtools.models.coreml.save import BlobWriter
from tests.models.coreml import models
from tests.models.coreml.evaluation import DATA, assert_same_results, evaluate, size_of, spec_of
from tests.models.coreml.models import build, fp16, mb, tensor

WEIGHTS = DATA / "weights" / "weight.bin"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def body(x):
        return mb.linear(x=x, weight=fp16(4096, 2048), name="wide")

    return build(tmp_path_factory.mktemp("one") / "one.mlpackage", body, tensor(1, 2048))


@pytest.fixture
def package(original, tmp_path):
    return shutil.copytree(original, tmp_path / "in.mlpackage")


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def times(folder):
    return {file: file.stat().st_mtime_ns for file in [folder, *folder.rglob("*")]}


def assert_refused(result, cause):
    assert result.status == 2
    assert cause in result.err and result.err.count("\n") == 1


def test_the_input_is_never_touched(cli, split, package):
    before = contents(package), times(package)
    assert (cli("plan", package).status, split(package)[0].status) == (1, 0)
    assert (contents(package), times(package)) == before


def test_a_dry_run_writes_nothing(split, package, tmp_path):
    result, _ = split(package, "--dry-run", "--format", "json")
    assert (result.status, result.json["written"]) == (0, False)
    (layer,) = result.json["layers"]
    assert (layer["name"], layer["function"]) == ("wide", "main")
    assert layer["split"] == {"axis": "out", "pieces": [2048, 2048]}
    assert list(tmp_path.iterdir()) == [package]


def test_a_second_run_changes_nothing(cli, split, package, tmp_path):
    _, output = split(package)
    before = times(output)
    # In a process of its own, where protobuf orders its maps otherwise.
    command = [sys.executable, "-m", "tdtools", "split", package, "-o", output]
    again = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "up to date" in " ".join(again.stdout.split()) and not again.stderr
    assert times(output) == before
    further = cli("split", output, "-o", tmp_path / "further.mlpackage")
    assert further.status == 0 and "No layer needs splitting" in further.out
    assert contents(tmp_path / "further.mlpackage") == contents(output)


def test_another_output_is_not_replaced(split, package):
    _, output = split(package)
    before = contents(output)
    assert_refused(split(package, "--axis", "in")[0], "exists and differs")
    assert contents(output) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("in.mlpackage", "cannot be the input"),
        ("link.mlpackage", "cannot be the input"),
        ("in.mlpackage/Data/out.mlpackage", "or inside it"),
        ("out", "must end in .mlpackage"),
        ("absent/out.mlpackage", "cannot write it: No such file"),
    ],
)
def test_bad_outputs(cli, package, original, tmp_path, name, cause):
    (tmp_path / "link.mlpackage").symlink_to(package)
    assert_refused(cli("split", package, "-o", tmp_path / name), cause)
    assert contents(package) == contents(original)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_run_leaves_nothing(split, package, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    monkeypatch.setattr(BlobWriter, "add", fail)
    assert split(package)[0].status not in (0, 1)
    assert list(tmp_path.iterdir()) == [package]


def test_a_package_of_links_as_a_download_cache_has(split, original, tmp_path):
    blobs = shutil.copytree(original, tmp_path / "models--a--b/blobs")
    links = shutil.copytree(
        blobs, blobs.parent / "snapshots/1/m.mlpackage", copy_function=os.symlink
    )
    before = contents(original)
    result, output = split(links)
    assert result.status == 0 and contents(original) == before
    assert not any(file.is_symlink() for file in output.rglob("*"))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (WEIGHTS, lambda data: data[: len(data) // 2], "cut off"),
        (WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, lambda data: data[:75] + b"\0" + data[76:], "do not have their layer's size"),
        (DATA / "model.mlmodel", lambda data: data[:-20], "damaged"),
        (DATA / "model.mlmodel", lambda data: b"", "holds no program"),
        (
            DATA / "model.mlmodel",
            lambda data: data.replace(b"/weights/", b"/../../x/"),
            "not inside",
        ),
        ("Manifest.json", lambda data: b"[]", "names no model"),
    ],
)
def test_damaged_packages(split, package, file, damage, cause):
    (package / file).write_bytes(damage((package / file).read_bytes()))
    result, output = split(package)
    assert_refused(result, cause)
    assert not output.exists()


@pytest.mark.parametrize("kind", ["neuralNetwork", "glmRegressor"])
def test_other_kinds_of_model(cli, package, kind):
    spec = spec_of(package)
    getattr(spec, kind).SetInParent()
    (package / DATA / "model.mlmodel").write_bytes(spec.SerializeToString())
    result = cli("plan", package)
    assert_refused(result, f"a {kind} model")
    assert 'convert_to="mlprogram"' in result.err


@pytest.mark.parametrize("axis", ["out", "in"])
def test_a_program_whose_types_are_damaged(split, package, axis):
    spec = spec_of(package)
    main = spec.mlProgram.functions["main"]
    layer = main.block_specializations[main.opset].operations[-1]
    for variable in (main.inputs[0], layer.outputs[0]):
        variable.type.tensorType.ClearField("dimensions")
    (package / DATA / "model.mlmodel").write_bytes(spec.SerializeToString())
    assert_refused(split(package, "--axis", axis)[0], "its program is malformed")


def test_the_copy_of_a_package_without_weights_still_opens(split, tmp_path):
    package = build(tmp_path / "in.mlpackage", lambda x: mb.silu(x=x), tensor(1, 4))
    assert not any((package / WEIGHTS.parent).iterdir())
    result, output = split(package)
    assert result.status == 0
    assert ct.utils.load_spec(str(output)) == spec_of(package)


def test_plan_goes_on_past_a_bad_package(cli, package, original):
    result = cli("plan", package, "absent.mlpackage", original, "--format", "json")
    assert_refused(result, "absent.mlpackage: cannot read it")
    assert [each["path"] for each in result.json["layers"]] == [str(package), str(original)]
    assert [each["path"] for each in result.json["errors"]] == ["absent.mlpackage"]
    assert result.json["tokens_per_second"] is None


def tied(x):
    table = mb.const(val=fp16(4096, 2048))
    rows = mb.gather(x=table, indices=mb.cast(x=mb.greater(x=x, y=np.float16(0)), dtype="int32"))
    return mb.linear(x=x, weight=table, name="stuck"), rows


def both_ways(x):
    weight = mb.const(val=fp16(4096, 2048))
    return mb.matmul(x=mb.linear(x=x, weight=weight, name="stuck"), y=weight)


def grouped(x):
    x = mb.reshape(x=x, shape=[1, 2048, 1, 1])
    return mb.conv(x=x, weight=fp16(8192, 1024, 1, 1), groups=2, name="stuck")


def transposed(x):
    x = mb.reshape(x=x, shape=[1, 2048, 1, 1])
    return mb.conv_transpose(x=x, weight=fp16(2048, 4096, 1, 1), name="stuck")


def computed(x):
    weight = mb.reshape(x=models.blockwise("int8", 4096, 4096), shape=[2048, 8192])
    return mb.matmul(x=x, y=weight, name="stuck")


def batched(x):
    return mb.matmul(x=x, y=fp16(2, 2048, 2048), name="stuck")


def sparse(x, *, channels=4096):
    mask = models.integers("uint1", channels, 2048)
    weight = mb.constexpr_sparse_to_dense(nonzero_data=fp16(int(mask.sum())), mask=mask)
    return mb.linear(x=x, weight=weight, name="stuck")


@pytest.mark.parametrize(
    ("body", "reason", "plan_status"),
    [
        (tied, "shares its weights with the operation gather", 1),
        (both_ways, "a layer that needs other pieces", 1),
        (grouped, "2 groups", 1),
        (transposed, "conv_transpose", 1),
        (computed, "come from the operation reshape", 1),
        (batched, "a batched matmul", 2),
        (sparse, "sparse weights", 2),
    ],
)
def test_a_layer_that_cannot_be_rewritten(cli, split, tmp_path, body, reason, plan_status):
    package = build(tmp_path / "in.mlpackage", body, tensor(1, 2048))
    result, output = split(package)
    assert result.status == plan_status
    lines = (result.out + result.err).splitlines()
    assert any("stuck in main" in line and reason in line for line in lines)
    assert contents(output) == contents(package)
    plan = cli("plan", package, "--format", "json")
    assert plan.status == plan_status and reason in plan.out


def test_the_other_layers_are_split_all_the_same(cli, split, tmp_path):
    def body(x):
        return *tied(x), mb.linear(x=x, weight=fp16(4096, 2048, seed=1), name="free")

    package = build(tmp_path / "in.mlpackage", body, tensor(1, 2048))
    result, output = split(package)
    assert result.status == 1 and size_of(output) < 1.01 * size_of(package)
    assert_same_results(evaluate(package), evaluate(output), "out")
    verdicts = {
        e["name"]: e["verdict"] for e in cli("plan", output, "--format", "json").json["layers"]
    }
    assert verdicts == {"stuck": "unsplittable", "free_piece_*": "clear"}


def test_sparse_weights_too_few_for_the_notch_are_no_trouble(cli, split, tmp_path):
    # 12 MiB in all, but a lane has at most 192 × 2048 × 17 / 8 bytes, which is 816 KiB.
    package = build(tmp_path / "in.mlpackage", lambda x: sparse(x, channels=3072), tensor(1, 2048))
    plan = cli("plan", package)
    assert (plan.status, split(package)[0].status) == (0, 0)
    assert "that could meet the notch" in plan.out


def test_a_transposed_vector_palette_keeps_its_bits(cli, split, tmp_path):
    def body(x):
        weight = models.palette(8, 8192, 4096, group=(), vector=2)
        return mb.matmul(x=x, y=mb.transpose(x=weight, perm=[1, 0]))

    result, _ = split(build(tmp_path / "in.mlpackage", body, tensor(1, 4096)), "--dry-run")
    # 8 bits for two weights make lanes of 1 MiB, so halves do. At 8 bits each, it takes thirds.
    assert "out: 4096 + 4096" in result.out
    assert "out: 4096 + 4096" in result.out


def test_what_was_set_in_memory_is_kept(original, tmp_path):
    model = ct.models.MLModel(str(original), skip_model_load=True)
    model.author, model.version, model.user_defined_metadata["k"] = "me", "2", "v"
    for name, chip in (("cut", "m3"), ("copied", "m2")):
        output = tmp_path / f"{name}.mlpackage"
        assert bool(tdtools.split(model, output, chip=chip).layers) == (name == "cut")
        saved = ct.models.MLModel(str(output), skip_model_load=True)
        assert (saved.author, saved.version, saved.user_defined_metadata["k"]) == ("me", "2", "v")
