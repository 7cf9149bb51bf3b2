"""What a folder holds: every layer is planned or named, and `plan` and `split` agree on it."""

import json
import os
import shutil
import stat
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from tests.models.coreml.programs import dense, program, write

MIB = 1 << 20
LLAMA = (Path(__file__).parents[2] / "fixtures/configs/llama-3.2-1b.json").read_text()
SLOW, CLEAR = (2048, 4096), (64, 64)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def text(content):
    return lambda path: path.write_text(content)


def link(target):
    return lambda path: path.symlink_to(target)


def compiled(shape, *, whole=False):
    return lambda path: write(path, dense(*shape), weight_bytes=whole and 2 * shape[0] * shape[1])


def checkpoint(shape, *names):
    entry = {"dtype": "F16", "shape": shape[::-1], "data_offsets": [0, 0]}
    header = json.dumps(dict.fromkeys(names or ["fc.weight"], entry)).encode()
    return lambda path: path.write_bytes(len(header).to_bytes(8, "little") + header)


def lay_out(root, entries):
    for name, make in entries.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        make(root / name)
    return root


@pytest.fixture
def folder(tmp_path):
    return lambda entries: lay_out(tmp_path / "in", entries)


CONFIG, FINE = {"config.json": text(LLAMA)}, {"A.mlmodelc": compiled(CLEAR)}
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
WEIGHTS = {"model.safetensors": checkpoint(CLEAR)}
# Each has one layer on the notch, and no other.
ONE_SLOW_LAYER = {
    "beside a config": CONFIG | {"M.mlmodelc": compiled(SLOW)},
    "below a config": CONFIG | {"coreml/M.mlmodelc": compiled(SLOW)},
    "against a config": CONFIG | {"model.safetensors": checkpoint(SLOW)},
    "second checkpoint": WEIGHTS | {"decoder.safetensors": checkpoint(SLOW)},
    "nested checkpoint": WEIGHTS
    | {"2_Dense/model.safetensors": checkpoint(SLOW), "2_Dense/config.json": text("{}")},
    "another model's checkpoint": FINE | {"model.safetensors": checkpoint(SLOW)},
    "its own checkpoint": {"M.mlmodelc": compiled(SLOW), "model.safetensors": checkpoint(SLOW)},
    "a tower of the converted layer's shape": {
        "M.mlmodelc": lambda path: write(path, dense(*SLOW, rows=512)),
        "model.safetensors": checkpoint(SLOW, "a.weight", "b.weight"),
    },
    "a convolution of the converted layer's channels": {
        "M.mlmodelc": compiled((1024, 2048)),
        "model.safetensors": checkpoint((4, 1024, 2048), "downsample.weight"),
    },
    "a checkpoint of another name": CONFIG | {"mine.safetensors": checkpoint((2048, 8192))},
    "an output embedding": {"model.safetensors": checkpoint(SLOW, "output_embeddings.weight")},
    "an embedder of vectors": {"model.safetensors": checkpoint(SLOW, "context_embedder.weight")},
    "beside voices": {"M.mlmodelc": compiled(SLOW), "voices.safetensors": checkpoint((1, 8), "a")},
    "hidden": FINE | {".old/M.mlmodelc": compiled(SLOW)},
    "under a loose program": {
        "a/model.mil": text(program(dense(*CLEAR))),
        "a/b/M.mlmodelc": compiled(SLOW),
    },
    "a loose program": FINE | {"b.mil": text(program(dense(*SLOW)))},
    "inside a model": FINE | {"A.mlmodelc/weights/M.mlmodelc": compiled(SLOW)},
    "linked": {
        "v1/M.mlmodelc": compiled(SLOW),
        "latest": link("v1"),
        "N.mlmodelc": link("v1/M.mlmodelc"),
    },
    "in loops": {"a/M.mlmodelc": compiled(SLOW), "a/x": link("."), "a/y": link("../..")},
    "among records": {
        "M.mlmodelc": compiled(SLOW),
        "__MACOSX/M.mlmodelc/._model.mil": text("x"),
        ".cache/huggingface/download/M.mlmodelc/model.mil.metadata": text("x"),
    },
    "with its exports": {
        "config.json": text('{"model_type": "bert"}'),
        "model.safetensors": checkpoint(SLOW),
        "pytorch_model.bin": text("x"),
        "64-fp16.tflite": text("x"),
        "optimizer.pt": text("x"),
        "original/consolidated.00.pth": text("x"),
        "onnx/decoder.onnx": text("x"),
        "onnx/config.json": text('{"model_type": "bert"}'),
    },
}
# Each has something that may hold a layer, and the first name is what must be reported.
UNCHECKED = {
    "dangling link": {"latest": link("v2")} | FINE,
    "link to itself": {"a": link("a")} | FINE,
    "chunk without a program": {"B.mlmodelc/coremldata.bin": text("x")} | FINE,
    "stage without a program": {"P.mlmodelc/model1/coremldata.bin": text(LFS)}
    | {"P.mlmodelc/model0": compiled(CLEAR)},
    "stages in a loop": {"P.mlmodelc/model1": link("."), "P.mlmodelc/model0": compiled(CLEAR)},
    "older network": {"B.mlmodelc/model.espresso.net": text("{}")} | FINE,
    "zipped namesake": {"A.mlmodelc.zip": text("PK")} | FINE,
    "damaged namesake": {"A.mlpackage/Manifest.json": text("{")} | FINE,
    "zeroed shard": {SHARDS[1]: text("\0" * 99), SHARDS[0]: checkpoint(CLEAR)} | CONFIG | FINE,
    "other format": {"decoder.onnx": text("x")} | FINE,
    "pickled module": {"2_Dense/pytorch_model.bin": text("x")} | CONFIG | WEIGHTS | FINE,
    "another part's export": {"vocoder/hifigan.onnx": text("x")} | CONFIG | WEIGHTS | FINE,
    "another part's pickle": {"vocoder_pytorch_model.bin": text("x")} | WEIGHTS | FINE,
    "beside an adapter": {"pytorch_model.bin": text("x")}
    | {"adapter_model.safetensors": checkpoint(CLEAR)}
    | FINE,
    "whisper.cpp's decoder": {"ggml-base.bin": text("x")} | FINE,
    "too many shards": {"model-00001-of-999999.safetensors": checkpoint(CLEAR)} | FINE,
    "pipe": {"model.safetensors": os.mkfifo} | FINE,
    "too deep": {"d/" * 70 + "x": text("")} | FINE,
}


@pytest.mark.parametrize("case", ONE_SLOW_LAYER)
def test_a_slow_layer_is_found_once(cli, folder, case):
    root = folder(ONE_SLOW_LAYER[case])
    result = tdtools.plan(root)
    assert (result.counts.get("error"), result.errors) == (1, ())
    assert cli("plan", root).status == 1


@pytest.mark.parametrize("case", UNCHECKED)
def test_what_is_not_checked_is_named(cli, folder, tmp_path, case):
    root, output = folder(UNCHECKED[case]), tmp_path / "out"
    name = next(iter(UNCHECKED[case])).partition("/")[0]
    for command in (["plan"], ["split", "--dry-run"], ["split", "-o", output]):
        result = cli(*command, root, "--only", "*", "--fail-on", "never")
        assert result.status == 2 and f"in/{name}" in result.err
    assert not output.exists()


def test_what_cannot_be_read_can_be_ignored_and_is_then_copied(cli, folder, tmp_path):
    root = folder(UNCHECKED["older network"])
    assert cli("plan", root, "--ignore", "B.mlmodelc").status == 0
    assert cli("split", root, "--ignore", "B.*", "-o", tmp_path / "out").status == 0
    assert (tmp_path / "out/B.mlmodelc/model.espresso.net").read_text() == "{}"


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "heads/value.safetensors"])
def test_a_small_checkpoint_does_not_hide_the_model_that_a_config_describes(folder, name):
    assert tdtools.plan(folder(CONFIG | {name: checkpoint(CLEAR)})).counts["error"] == 48


def test_the_other_shards_are_planned_though_one_is_missing(cli, folder):
    result = cli("plan", folder({SHARDS[0]: checkpoint(SLOW)}))
    assert result.status == 2 and "1 error" in result.out and SHARDS[1] in result.err


def test_a_model_that_is_named_twice_counts_once(folder):
    root = folder(ONE_SLOW_LAYER["linked"])
    paths = [root / name for name in ("latest/M.mlmodelc", "v1/M.mlmodelc/model.mil", "v1", ".")]
    assert tdtools.plan(paths).counts == {"error": 1}


def test_a_note_names_its_model(folder):
    root = folder(FINE | {"B.mlmodelc": lambda path: write(path, dense(*SLOW, rows=512))})
    (note,) = tdtools.plan(root).notes
    assert note.startswith(f"fc in {root}/B.mlmodelc: from 256 rows")


def test_twins_have_the_same_layers(corpus, tmp_path):
    pytest.importorskip("coremltools")
    shutil.copytree(corpus / "coreml/silero_fp16.mlmodelc", tmp_path / "M.mlmodelc")
    alone = sum(tdtools.plan(tmp_path).counts.values())
    (tmp_path / "M.mlpackage").symlink_to(corpus / "coreml/silero_fp16.mlpackage")
    assert sum(tdtools.plan(tmp_path).counts.values()) == alone
    (tmp_path / "M.mlpackage").unlink()
    (tmp_path / "M.mlpackage").symlink_to(corpus / "coreml/anemll_llama_fp16.mlpackage")
    assert tdtools.plan(tmp_path).counts["error"] == 6  # two blocks of three feed-forward layers


def test_a_model_object_is_read_through_its_package(folder):
    model = SimpleNamespace(package_path=str(folder(FINE) / "A.mlmodelc"))
    assert tdtools.plan(model).counts == {None: 1}
    assert tdtools.split(model, dry_run=True).layer_count == 1
    with pytest.raises(tdtools.UsageError, match="save it first"):
        tdtools.plan(SimpleNamespace(package_path=None))


def test_the_output_of_split_is_clear_whatever_it_was_made_from(cli, folder, tmp_path):
    entries = {"v1/M.mlmodelc": compiled(SLOW, whole=True), "latest": link("v1")}
    root = folder(entries | CONFIG | {"model.safetensors": checkpoint(SLOW)})
    result = cli("split", root, "-o", tmp_path / "out")
    assert result.status == 0 and "No one has timed this form" in result.out
    assert (tmp_path / "out/latest").readlink() == Path("v1")
    assert cli("plan", tmp_path / "out").status == 0
    assert "up to date" in cli("split", root, "-o", tmp_path / "out").out


def test_only_a_models_own_files_are_copied_through_links(folder, tmp_path):
    home = lay_out(
        tmp_path / "home", {"key": text("secret"), "M.mlmodelc": compiled(SLOW, whole=True)}
    )
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("secret")
    root = folder(
        {
            "data": link("../private"),
            "home": link(home),
            "B.mlmodelc/model.mil": link(home / "M.mlmodelc/model.mil"),
            "B.mlmodelc/weights": link(home / "M.mlmodelc/weights"),
            "B.mlmodelc/notes.txt": link("../../private/key"),
        }
    )
    (tmp_path / "deep").mkdir()
    output = tmp_path / "deep/out"
    tdtools.split(root, output)
    real = [Path(top, name) for top, _, names in os.walk(output) for name in names]
    copied = {str(path.relative_to(output)) for path in real if not path.is_symlink()}
    models = "B.mlmodelc", "home/M.mlmodelc"
    assert copied == {f"{m}/{f}" for m in models for f in ("model.mil", "weights/weight.bin")}
    for name in ("data/key", "home/key", "B.mlmodelc/notes.txt"):
        assert (output / name).read_text() == "secret"
    assert not tdtools.plan(output).fails


def test_modes_are_kept(folder, tmp_path):
    root = folder({"M.mlmodelc": compiled(SLOW, whole=True), "own/token": text("x")})
    modes = {".": 0o750, "own": 0o700, "own/token": 0o600, "M.mlmodelc": 0o555}
    modes |= {"M.mlmodelc/model.mil": 0o400, "M.mlmodelc/weights/weight.bin": 0o640}
    for name, mode in modes.items():
        (root / name).chmod(mode)
    tdtools.split(root, tmp_path / "out")
    assert {n: stat.S_IMODE((tmp_path / "out" / n).stat().st_mode) for n in modes} == modes


@pytest.mark.parametrize("content", [LFS, "\n<!DOCTYPE html><html>", "Entry not found", ""])
@pytest.mark.parametrize("name", ["coremldata.bin", "analytics/coremldata.bin"])
def test_a_failed_download_is_not_written(cli, folder, tmp_path, name, content):
    root = folder({"M.mlmodelc": compiled(SLOW, whole=True), f"M.mlmodelc/{name}": text(content)})
    for more in ([], ["--dry-run"]):
        result = cli("split", root, "-o", tmp_path / "out", *more)
        assert result.status == 2 and name in result.err
    assert not (tmp_path / "out").exists()
    assert "must be whole" in cli("split", root, "--dry-run").out


def test_a_model_with_a_dangling_link_for_a_file_is_not_written(cli, folder, tmp_path):
    root = folder(
        {"M.mlmodelc": compiled(SLOW, whole=True), "M.mlmodelc/coremldata.bin": link("x")}
    )
    result = cli("split", root, "-o", tmp_path / "out")
    assert result.status == 2 and "coremldata.bin" in result.err
    assert not (tmp_path / "out").exists()


def test_a_pipe_does_not_stop_the_copy(cli, folder, tmp_path):
    root = folder({"M.mlmodelc": compiled(SLOW, whole=True), ".git/daemon.ipc": os.mkfifo})
    assert cli("split", root, "-o", tmp_path / "out").status == 0
    assert not any((tmp_path / "out/.git").iterdir())


def test_programs_that_share_a_file_of_weights_both_keep_theirs(folder, tmp_path):
    root = folder({"m": compiled(SLOW, whole=True)})
    (root / "m/prefill.mil").write_text(program(dense(*SLOW, rows=512)))
    tdtools.split(root, tmp_path / "out")
    offset = int((tmp_path / "out/m/prefill.mil").read_text().split("uint64(")[1].split(")")[0])
    record = (tmp_path / "out/m/weights/weight.bin").read_bytes()[offset : offset + 16]
    assert int.from_bytes(record[8:], "little") == 16 * MIB


def test_the_root_is_no_output(cli, folder):
    result = cli("split", folder(FINE), "-o", "/")
    assert result.status == 2 and "holds the input" in result.err


ENTRIES = st.one_of(
    st.tuples(st.sampled_from(["M.mlmodelc", "N.mlmodelc", "plain"]), st.just(compiled(CLEAR))),
    st.tuples(st.sampled_from(["M.mlmodelc", "N.mlmodelc", "plain"]), st.just(compiled(SLOW))),
    st.tuples(st.just("config.json"), st.sampled_from([LLAMA, "{}", "{"]).map(text)),
    st.tuples(
        st.sampled_from(["model.safetensors", "decoder.safetensors", *SHARDS]),
        st.sampled_from([checkpoint(CLEAR), checkpoint((4096, 2048)), text(LFS)]),
    ),
    st.tuples(
        st.sampled_from(["latest", "L.mlmodelc"]),
        st.sampled_from([".", "..", "a", "../b", "M.mlmodelc", "latest"]).map(link),
    ),
)


@given(st.lists(st.tuples(st.sampled_from(["", "a/", "a/c/", "b/", ".h/"]), ENTRIES), max_size=6))
def test_plan_and_split_agree_on_any_folder(places):
    def outcome(call, attribute):
        try:
            return call(), False
        except tdtools.FormatError as error:
            return getattr(error, attribute), True

    entries = FINE | {place + name: make for place, (name, make) in places}
    with TemporaryDirectory() as scratch:
        root = lay_out(Path(scratch, "in"), entries)
        plan, plan_raised = outcome(lambda: tdtools.plan(root), "plan")
        split, split_raised = outcome(lambda: tdtools.split(root, dry_run=True), "split")
        slow = sum(
            "4096, 2048" in each.read_text()
            for each in root.rglob("model.mil")
            if each.resolve() == each
        )
    assert plan_raised == split_raised
    assert [each.path for each in plan.errors] == [each.path for each in split.unchecked]
    found = {
        (e.path, e.name, e.severity) for e in plan.layers if e.severity in ("warning", "error")
    }
    assert found == {(each.path, each.label, each.severity) for each in split.layers}
    assert sum(bool(each.pieces) for each in split.layers) == slow
