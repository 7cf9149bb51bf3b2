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


def large(size=16 * MIB, start=b""):
    def make(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return make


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
BERT = {"config.json": text('{"model_type": "bert", "hidden_size": 2048, "ffn": 4096}')}
LORA = {"adapter_model.safetensors": checkpoint((2048, 8), "q.lora_A.weight", "q.lora_B.weight")}
PIPELINE = json.dumps([{"modelType": {"structure": [{"name": "MLModelType_mlProgram"}] * 2}}])
INDEX = json.dumps({"weight_map": dict.fromkeys(["fc.weight", "b.weight"], "model.safetensors")})
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
WEIGHTS = {"model.safetensors": checkpoint(CLEAR)}
# Each has one layer on the notch, and no other.
ONE_SLOW_LAYER = {
    "beside its config": BERT | {"M.mlmodelc": compiled(SLOW)},
    "below its config": BERT | {"coreml/M.mlmodelc": compiled(SLOW)},
    "in the Hub's cache": {
        "models--a--b/blobs/0": large(),
        "models--a--b/snapshots/1/demo.mp4": link("../../blobs/0"),
        "models--a--b/snapshots/1/model.safetensors": checkpoint(SLOW),
    },
    "beside a stub": {"config.json": text('{"model_type": "llama"}'), "M.mlmodelc": compiled(SLOW)},
    "among other files": {
        "M.mlmodelc": compiled(SLOW),
        "mel_filters.npz": large(MIB),
        "small.onnx": text(LFS),
        "demo.mp4": large(),
        "tokenizer.model": large(),
        "tool": large(start=b"\x7fELF"),
        "NOTES": text("some words\n" * MIB),
        "env/pyvenv.cfg": text(""),
        "env/lib/x.pth": large(),
        "env/lib/N.mlmodelc": compiled(SLOW),
    },
    "with weights of any name": {
        "M.mlmodelc/model.mil": text(program(dense(*SLOW)).replace("weight.bin", "w.dat")),
        "M.mlmodelc/weights/w.dat": large(),
    },
    "in both chunks": {"m4_chunk_01of02.mlmodelc": compiled(SLOW)}
    | {"m6_chunk_02of02.mlmodelc": compiled(CLEAR)},
    "with an adapter": {"M.mlmodelc": compiled(SLOW), "model.safetensors": checkpoint((2048, 2048))}
    | LORA,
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
    "a checkpoint of another name": BERT | {"mine.safetensors": checkpoint(SLOW)},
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
        "pytorch_model.bin": large(),
        "64-fp16.tflite": large(),
        "optimizer.pt": large(),
        "original/consolidated.00.pth": large(),
        "onnx/decoder_model.onnx": large(),
        "onnx/model.onnx_data": large(),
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
    "zipped namesake": {"A.mlmodelc.zip": large()} | FINE,
    "damaged namesake": {"A.mlpackage/Manifest.json": text("{")} | FINE,
    "zeroed shard": {SHARDS[1]: text("\0" * 99), SHARDS[0]: checkpoint(CLEAR)} | CONFIG | FINE,
    "other format": {"decoder.onnx": large()} | FINE,
    "pickled module": {"2_Dense/pytorch_model.bin": large()} | CONFIG | WEIGHTS | FINE,
    "another part's export": {"vocoder/hifigan.onnx": large()} | CONFIG | WEIGHTS | FINE,
    "another part's pickle": {"vocoder_pytorch_model.bin": large()} | WEIGHTS | FINE,
    "beside an adapter": {"pytorch_model.bin": large()}
    | {"adapter_model.safetensors": checkpoint(CLEAR)}
    | FINE,
    "whisper.cpp's decoder": {"ggml-base.bin": large()} | FINE,
    "too many shards": {"model-00001-of-999999.safetensors": checkpoint(CLEAR)} | FINE,
    "unknown format": {"model.bin": large()}
    | {"model.safetensors": checkpoint((2000, 4000))}
    | FINE,
    "partial download": {"model.safetensors.part": large()} | FINE,
    "pointer": {"model.dat": text(LFS.replace("size 1", f"size {16 * MIB}"))} | FINE,
    "vocoder": {"onnx/vocoder.onnx": large(), "model.safetensors": checkpoint((2000, 4000))} | FINE,
    "too large for a copy": {"model.onnx": large()} | WEIGHTS | FINE,
    "config of another model": BERT | FINE | {"x/model.safetensors": checkpoint((512, 2048))},
    "named as a part": {
        "model_vocoder.onnx": large(),
        "model.safetensors": checkpoint((2000, 4000)),
    }
    | FINE,
    "last stage": {
        "P.mlmodelc/metadata.json": text(PIPELINE),
        "P.mlmodelc/model0": compiled(CLEAR),
    },
    "absent tensor": WEIGHTS | {"model.safetensors.index.json": text(INDEX)} | FINE,
    "lone adapter": {"lora/" + name: make for name, make in LORA.items()} | FINE,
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


@pytest.mark.parametrize(
    "other",
    [
        LORA,
        WEIGHTS,
        {"speech/model.safetensors": checkpoint(CLEAR)},
        {"vad/A.mlmodelc": compiled(CLEAR)},
    ],
)
def test_another_model_does_not_hide_the_one_that_a_config_describes(folder, other):
    assert tdtools.plan(folder(CONFIG | other)).counts["error"] == 48


def test_a_config_loses_only_the_shapes_that_a_model_has(folder):
    plan = tdtools.plan(folder(CONFIG | {"M.mlmodelc": compiled((2048, 8192))}))
    assert {each.name for each in plan.layers if each.pieces} == {"fc", "down_proj"}
    assert "same shapes: 32 layers of" in plan.notes[-1]
    # What is left of the config is no whole decoder.
    assert tdtools.plan(folder(CONFIG) / "config.json").tokens_per_second
    assert plan.tokens_per_second is None


def test_a_lone_chunk_is_an_error_unless_it_is_named(cli, folder):
    root = folder({"m_chunk_01of02.mlmodelc": compiled(CLEAR)})
    result = cli("plan", root)
    assert result.status == 2 and "m_chunk_02of02.mlmodelc" in result.err
    assert cli("plan", root / "m_chunk_01of02.mlmodelc").status == 0


def test_a_plan_that_left_a_layer_unchecked_fails(folder):
    plan = tdtools.plan(
        folder({"m.safetensors": checkpoint((4096, 4096), "thing")}), fail_on="never"
    )
    assert plan.errors and plan.fails


@pytest.mark.parametrize(("name", "status"), [("old", 0), ("a/old/", 0), ("*l*", 2)])
def test_only_a_whole_name_ignores_a_folder(cli, folder, name, status):
    root = folder(FINE | {"a/old/M.mlmodelc": compiled(SLOW), "a/old/x.bin": large()})
    result = cli("plan", root, "--ignore", name)
    assert (result.status > 0, "1 error" in result.out) == (status > 0, status > 0)


def test_a_twin_of_many_rows_is_cut_alike(folder):
    prefill = {"prefill.mlmodelc": lambda path: write(path, dense(*SLOW, rows=512))}
    root = folder({"decode.mlmodelc": compiled(SLOW)} | prefill)
    assert [each.pieces for each in tdtools.split(root, dry_run=True).layers] == [(2048, 2048)] * 2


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
    root = folder(entries | BERT | {"model.safetensors": checkpoint(SLOW)})
    result = cli("split", root, "-o", tmp_path / "out")
    assert result.status == 0
    assert (tmp_path / "out/latest").readlink() == Path("v1")
    assert cli("plan", tmp_path / "out").status == 0
    assert "up to date" in cli("split", root, "-o", tmp_path / "out").out


@pytest.mark.parametrize("name", ["metadata.json", "weights/other.bin", "coremldata.bin"])
def test_a_models_file_that_links_out_of_the_input_is_refused(cli, folder, save, tmp_path, name):
    secret = save("secret", "key")
    root = folder({"M.mlmodelc": compiled(SLOW, whole=True), f"M.mlmodelc/{name}": link(secret)})
    result = cli("split", root, "-o", tmp_path / "out")
    assert result.status == 2 and "leads out of the input" in result.err
    assert not (tmp_path / "out").exists()


def test_other_links_stay_links(folder, save, tmp_path):
    save("secret", "private/key")
    links = {"data": link("../private"), "M.mlmodelc/notes.txt": link("../../private/key")}
    (tmp_path / "deep").mkdir()
    tdtools.split(folder({"M.mlmodelc": compiled(SLOW, whole=True)} | links), tmp_path / "deep/out")
    assert all((tmp_path / "deep/out" / name).is_symlink() for name in links)
    assert (tmp_path / "deep/out/data/key").read_text() == "secret"


def test_links_are_followed_in_the_hubs_cache(tmp_path):
    model = write(
        tmp_path / "models--a--b/snapshots/1/M.mlmodelc", dense(*SLOW), weight_bytes=16 * MIB
    )
    for name, blobs in (("model.mil", "models--a--b/blobs"), ("weights/weight.bin", "blobs")):
        (tmp_path / blobs).mkdir()
        (model / name).symlink_to((model / name).rename(tmp_path / blobs / "0"))
    tdtools.split(model, tmp_path / "out.mlmodelc")
    assert not any(path.is_symlink() for path in (tmp_path / "out.mlmodelc").rglob("*"))


@pytest.mark.parametrize("name", ["weights", "weights/weight.bin"])
def test_an_ignored_model_keeps_the_weights_that_it_links_to(folder, tmp_path, name):
    root = folder({"M.mlmodelc": compiled(SLOW, whole=True), "N.mlmodelc": compiled(SLOW)})
    lay_out(root, {f"N.mlmodelc/{name}": link(root / "M.mlmodelc" / name)})
    tdtools.split(root, tmp_path / "out", ignore="N.mlmodelc")
    weights = [(top / "N.mlmodelc/weights/weight.bin") for top in (root, tmp_path / "out")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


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
    (root / "m/prefill.mil").write_text(program(dense(*SLOW, rows=512)).replace("fc_", "up_"))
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
