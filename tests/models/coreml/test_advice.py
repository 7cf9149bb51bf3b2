"""The advice on compiled models, folders and pipelines, with no coremltools and no weights."""

import os
import re
import shutil
import struct
import subprocess
import sys

import pytest

import tdtools
from tdtools import split
from tdtools.models.coreml import protobuf
from tdtools.models.plan import plan
from tests.models.coreml.programs import (
    blob,
    const,
    dense,
    flexible,
    function,
    linear,
    tensor,
    write,
)

MIB = 1 << 20


@pytest.fixture
def model(tmp_path):
    return lambda *functions, **options: write(tmp_path / "a.mlmodelc", *functions, **options)


def test_a_compiled_model_needs_no_extra(model, tmp_path):
    path = model(dense(2048, 4096), weight_bytes=16 * MIB)
    code = (
        "import sys; from tdtools import plan, split;"
        " assert plan(sys.argv[1]).fails and split(*sys.argv[1:]).written;"
        " assert not plan(sys.argv[2]).fails; print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, path, tmp_path / "b.mlmodelc"]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"coremltools", "numpy", "typer"} & set(modules)


@pytest.mark.parametrize(
    ("rows", "severity", "verdict"), [(255, "error", "split"), (256, "note", "clear")]
)
def test_many_rows_gain_nothing(model, rows, severity, verdict):
    path = model(dense(2048, 4096, rows))
    (layer,) = plan(path).layers
    assert (layer.rows, layer.severity, layer.verdict) == (rows, severity, verdict)
    assert bool(layer.lost_us) == bool(split(path, dry_run=True).layers) == (rows < 256)
    for glob in ("op_y", "fc_weight", "fc"):
        assert split(path, dry_run=True, only=glob).layers[0].pieces == (2048, 2048)


@pytest.mark.parametrize(
    ("attributes", "rows"),
    [
        (flexible("RangeDims", [[1, 1], [1, 1500], [2048, 2048]]), 1),
        (flexible("RangeDims", [[1, 1], [300, -1], [2048, 2048]]), 300),
        (flexible("EnumeratedShapes", [[1, 999, 2048], [1, 512, 2048]]), 512),
        (flexible("EnumeratedShapes", [[1, 999, 2048], [1, 8, 2048]]), 8),
        ("", None),
    ],
    ids=range(5),
)
def test_a_flexible_layer_counts_with_its_fewest_rows(model, attributes, rows):
    shape = tensor((1, "?", 2048))
    lines = [
        f"{shape} a = gelu(x = x);",
        f"{tensor(('?', 2048))} b = reshape(shape = tensor<int32, [2]>([-1, 2048]), x = a);",
        const("w", (4096, 2048)),
        linear("y", "b", "w", ("?", 4096)),
    ]
    path = model(function(f"{shape} x", lines, attributes=attributes))
    (layer,) = plan(path).layers
    assert (layer.rows, layer.verdict) == (rows, "clear" if (rows or 0) >= 256 else "split")
    assert plan(path, rows=700).layers[0].rows == (rows or 700)


def test_rows_that_an_operation_may_have_dropped_are_unknown(model):
    shape = tensor((1, "?", 2048))
    lines = [
        f"{shape} a = slice_by_size(begin = n, size = n, x = x);",
        const("w", (4096, 2048)),
        linear("y", "a", "w", (1, "?", 4096)),
    ]
    attributes = flexible("RangeDims", [[1, 1], [512, 999], [2048, 2048]])
    path = model(function(f"tensor<int32, [3]> n, {shape} x", lines, attributes=attributes))
    assert [(each.rows, each.verdict) for each in plan(path).layers] == [(None, "split")]


@pytest.mark.parametrize(
    ("call", "rows"),
    [
        ("concat(axis = int32(1), values = (token, x))", 256),
        ("pad(pad = tensor<int32, [4]>([2, 3, 0, 0]), x = x)", 260),
    ],
)
def test_rows_that_are_added_count(model, call, rows):
    shape = tensor((1, "?", 2048))
    lines = [
        const("token", (1, 1, 2048), offset=128),
        f"{shape} a = {call};",
        const("w", (4096, 2048)),
        linear("y", "a", "w", (1, "?", 4096)),
    ]
    attributes = flexible("RangeDims", [[1, 1], [255, 999], [2048, 2048]])
    (layer,) = plan(model(function(f"{shape} x", lines, attributes=attributes))).layers
    assert (layer.rows, layer.severity) == (rows, "note")


@pytest.mark.parametrize(
    ("pad_type", "dilations", "strides", "rows"),
    [
        # With a dilation of d, a kernel of 3 spans 2d + 1 of the 20 × 24 places.
        ("valid", [1, 1], [1, 1], 18 * 22),
        ("valid", [4, 1], [1, 1], 12 * 22),
        ("valid", [2, 5], [1, 1], 16 * 14),
        ("valid", [2, 5], [2, 3], 8 * 5),
        ("custom", [2, 5], [1, 1], (16 + 1) * (14 + 5)),
        ("same", [2, 5], [1, 1], 20 * 24),
    ],
)
def test_a_convolution_has_a_row_for_each_window(model, pad_type, dilations, strides, rows):
    settings = {"dilations": dilations, "pad": [0, 1, 2, 3], "strides": strides}
    lists = ", ".join(f"{key} = {tensor([len(v)], 'int32')}({v})" for key, v in settings.items())
    call = f'conv({lists}, pad_type = string("{pad_type}"), weight = w, x = x)'
    lines = [const("w", (64, 32, 3, 3)), f"{tensor((1, 64, '?', '?'))} y = {call};"]
    attributes = flexible("EnumeratedShapes", [[1, 32, 20, 24], [1, 32, 40, 48]])
    path = model(function(f"{tensor((1, 32, '?', '?'))} x", lines, attributes=attributes))
    assert [each.rows for each in plan(path).layers] == [rows]


@pytest.mark.parametrize(("fixed", "rows", "severity"), [(1500, 1500, "note"), (64, None, "error")])
def test_a_batch_of_unknown_size_has_at_least_one_item(model, fixed, rows, severity):
    lines = [const("w", (4096, 2048)), linear("y", "x", "w", ("?", fixed, 4096))]
    (layer,) = plan(model(function(f"{tensor(('?', fixed, 2048))} x", lines))).layers
    assert (layer.rows, layer.severity) == (rows, severity)


@pytest.mark.parametrize(("batch", "shapes"), [(1, [(2048, 4096)]), (2, [])])
def test_a_linear_with_a_weight_of_rank_3(model, batch, shapes):
    lines = [const("w", (batch, 4096, 2048)), linear("y", "x", "w", (batch, 1, 4096))]
    result = plan(model(function(f"{tensor((batch, 1, 2048))} x", lines)))
    assert [(each.in_channels, each.out_channels) for each in result.layers] == shapes
    assert len(result.errors) == batch - 1


def test_a_real_encoder_has_the_rows_of_its_smallest_input(corpus):
    result = plan(corpus / "coreml" / "minilm.mlmodelc")
    assert [each.rows for each in result.layers] == [32] * 6 + [1]
    assert result.counts == {None: 37}


def test_a_weight_that_a_function_of_few_rows_shares_is_cut_everywhere(model):
    path = model(dense(2048, 4096, 512, name="a"), dense(2048, 4096, 1, name="b"))
    assert [(each.count, each.rows) for each in plan(path).layers] == [(1, 1)]
    layers = split(path, dry_run=True).layers
    assert [(each.rows, each.pieces) for each in layers] == [(512, (2048, 2048)), (1, (2048, 2048))]
    assert layers[0].piece_names == ("y_piece_0", "y_piece_1")


@pytest.mark.parametrize(("kind", "area"), [("linear", ()), ("conv", (1, 1))])
def test_the_pieces_of_a_cut_of_the_inputs_add_the_bias_once(cli, model, tmp_path, kind, area):
    bias, record = tuple(range(1, 2049)), 128 + 32 * MIB
    lines = [
        const("w", (2048, 8192, *area)),
        const("b", (2048,), record),
        f"{tensor((1, 2048, *area))} y = {kind}(bias = b, weight = w, x = x);",
    ]
    path = model(function(f"{tensor((1, 8192, *area))} x", lines), weight_bytes=32 * MIB)
    with (path / "weights" / "weight.bin").open("r+b") as file:
        file.write(struct.pack("<I", 2))  # the number of blobs
        file.seek(record)
        file.write(struct.pack("<IIQQ40x2048e", 0xDEADBEEF, 1, 4096, record + 64, *bias))
    output = tmp_path / "b.mlmodelc"
    assert cli("split", path, "--axis", "in", "-o", output).status == 0
    text, weights = (output / "model.mil").read_text(), (output / "weights/weight.bin").read_bytes()

    def stored(name):
        offset = int(re.search(rf" {name} = const.*offset = uint64\((\d+)", text)[1])
        return struct.unpack_from("<2048e", weights, *struct.unpack_from("<16xQ", weights, offset))

    assert (text.count(f"= {kind}("), text.count("= add(")) == (3, 2)
    biases = map(stored, re.findall(r"\bbias = (\w+)", text))
    assert tuple(map(sum, zip(*biases, strict=True))) == bias


def compressed(inputs, outputs, call):
    lines = [f"{tensor((outputs, inputs))} w = {call};", linear("y", "x", "w", (1, outputs))]
    return function(f"{tensor((1, inputs))} x", lines)


def quantised(inputs, outputs, element, blocks):
    data, scale = blob((outputs, inputs), 64, element), blob((outputs, blocks), 128)
    return compressed(
        inputs, outputs, f"constexpr_blockwise_shift_scale(data = {data}, scale = {scale})"
    )


def palettised(inputs, outputs, bits, groups):
    indices, lut = blob((outputs, inputs), 64, f"uint{bits}"), blob((groups, 1, 1 << bits, 1), 128)
    return compressed(inputs, outputs, f"constexpr_lut_to_dense(indices = {indices}, lut = {lut})")


@pytest.mark.parametrize(
    ("layer", "severity", "pieces"),
    [
        # Halves have 512 KiB per lane, which is 1 MiB at 8 bits.
        (quantised(4096, 8192, "int4", 1), "error", (2816, 2816, 2560)),
        (palettised(4096, 8192, 4, 1), "error", (4096, 4096)),
        (quantised(2048, 8192, "int8", 1), "error", (4096, 4096)),
        (quantised(2048, 8192, "int8", 64), "error", (2816, 2816, 2560)),
        (quantised(2048, 8192, "int4", 1), "note", None),
        (palettised(2048, 8192, 4, 1), None, None),
        # 992 KiB of indices per lane, and 64 palettes of 512 bytes.
        (palettised(1984, 8192, 8, 1024), "warning", (4096, 4096)),
        # 1 MiB of indices, and 32 KiB of palettes.
        (palettised(2048, 8192, 8, 1024), "warning", (4096, 4096)),
        (palettised(1984, 8192, 8, 1), None, None),
    ],
    ids=range(9),
)
def test_every_size_that_a_compressed_lane_may_have(model, layer, severity, pieces):
    result = plan(model(layer))
    assert [(each.severity, each.pieces) for each in result.layers] == [(severity, pieces)]
    assert ("clear as stored" in " ".join(result.notes)) == (severity == "note")


def test_a_palettised_layer_that_may_be_clear_is_given_its_sizes(cli, model):
    result = cli("plan", model(palettised(2048, 8192, 8, 1024)))
    words = " ".join(result.out.split())
    assert result.status == 1 and "warning: at risk" in words and "on it" not in words
    assert "0x100000 bytes, in the notch" in words and "0x108000 bytes, clear" in words


def test_a_layer_with_too_many_outputs_gets_a_note(model):
    result = plan(model(dense(64, 70_000)))
    assert result.counts == {"note": 1} and "65,536 outputs" in result.notes[0]


def test_a_layer_that_leaves_the_engine_is_a_warning_until_it_is_cut(cli, model):
    path = model(dense(17_408, 64))
    result = cli("plan", path)
    assert result.status == 1 and "warning: leaves the engine" in result.out
    assert [each.verdict for each in plan(path).layers] == ["unsplittable"]
    assert cli("split", path, "--dry-run").status == 1
    assert split(path, dry_run=True, axis="in").layers[0].pieces == (8704, 8704)
    assert cli("plan", path, "--chip", "m4").status == 0


@pytest.mark.parametrize("outputs", [64, 256], ids=["clear lane", "lane on the notch"])
@pytest.mark.parametrize("rows", [1, 512])
def test_no_lane_or_rows_change_that_a_layer_leaves_the_engine(cli, model, outputs, rows):
    path = model(dense(32_768, outputs, rows))
    (layer,) = plan(path).layers
    assert (layer.severity, layer.verdict, layer.lost_us) == ("warning", "unsplittable", 0)
    assert "warning: leaves the engine" in cli("plan", path).out


def test_many_clear_rows_are_folded(cli, tmp_path):
    layers = [dense(64, 64 * n, name=f"f{n}") for n in range(1, 22)]
    few, many = (
        write(tmp_path / f"{n}.mlmodelc", *layers[:n], dense(2048, 4096)) for n in (20, 21)
    )
    assert "--all" not in cli("plan", few).out
    folded, whole = cli("plan", many).out, cli("plan", many, "--all").out
    assert "21 other layers: clear" in folded and "64 → " not in folded and "on it" in folded
    assert whole.count("64 → ") == 21


def test_fp32_gets_a_note_and_is_not_shown_as_clear(cli, model):
    path = model(dense(64, 64, element="fp32"))
    (note,) = plan(path).notes
    assert "runs only fp16" in note
    assert "fp32: leaves the engine" in cli("plan", path).out


def test_a_layer_that_cannot_be_sized_can_be_ignored(cli, model):
    lines = [const("w_all", (2, 4096, 1024)), f"{tensor((1, 8))} y = matmul(x = x, y = w_all);"]
    path = model(function(f"{tensor((1, 8))} x", lines))
    assert "--ignore" in cli("plan", path).err
    statuses = [cli("plan", path, *more).status for more in ([], ["--ignore", "w_*"])]
    assert statuses == [2, 0]
    options = [], ["--ignore", "y"], ["--fail-on", "error"]
    assert [cli("split", path, "--dry-run", *more).status for more in options] == [2, 0, 2]


def test_a_spared_chip_leaves_the_layer_alone(cli, model):
    path = model(dense(2048, 4096))
    result = cli("plan", path, "--chip", "m3-max", "--format", "json")
    (layer,) = result.json["layers"]
    assert (result.status, layer["severity"], layer["lost_us"], layer["split"]) == (
        0,
        "note",
        0,
        None,
    )
    assert cli("plan", path, "--chip", "m3-max", "--fail-on", "note").status == 1
    assert not split(path, dry_run=True, chip="m3-max").layers
    assert split(path, dry_run=True, chip="m3-max", only="fc").layers[0].pieces == (2048, 2048)


@pytest.fixture
def folder(tmp_path):
    """Two chunks, one of them a pipeline, beside what ANEMLL publishes."""
    root = tmp_path / "llm"
    write(root / "chunk2.mlmodelc", dense(2048, 4096), weight_bytes=16 * MIB)
    write(root / "chunk10.mlmodelc" / "model0", dense(64, 2048))
    (root / "chunk10.mlmodelc" / "model1").mkdir()
    (root / "chunk10.mlmodelc/model1/coremldata.bin").write_bytes(struct.pack("<I", 610))  # NMS
    write(root / "chunk10.mlmodelc" / "model2", dense(2048, 4096), weight_bytes=16 * MIB)
    (root / "config.json").write_text('{"model_type": "llama"}')
    (root / "meta.yaml").write_text("model_info: {}\n")
    return root


def test_a_folder_is_planned_and_split_whole(cli, folder, tmp_path):
    before = plan(folder)
    assert [(os.path.relpath(e.path, folder), e.verdict) for e in before.layers] == [
        ("chunk2.mlmodelc", "split"),
        ("chunk10.mlmodelc", "clear"),
        ("chunk10.mlmodelc", "split"),
    ]
    assert "2 errors in 3 layers of 2 models" in cli("plan", folder).out
    seen = []
    result = split(folder, tmp_path / "new", progress=lambda items, n: seen.append(n) or items)
    assert (result.written, seen) == (True, [2, 2])
    assert [each.stage for each in result.layers] == [None, "model2"]
    after = plan(tmp_path / "new")
    assert after.counts == {None: 5}
    assert after.streaming_us.now == pytest.approx(before.streaming_us.split)
    for name in ("meta.yaml", "config.json", "chunk10.mlmodelc/model0/model.mil"):
        assert (tmp_path / "new" / name).read_bytes() == (folder / name).read_bytes()


def test_a_gap_in_a_pipeline_is_not_checked(cli, folder):
    shutil.rmtree(folder / "chunk10.mlmodelc/model1")
    result = cli("plan", folder / "chunk10.mlmodelc")
    assert result.status == 2
    assert "model1" in result.err and "stage of the pipeline is missing" in result.err


def test_without_coremltools_a_package_does_not_hide_the_compiled_models(cli, folder, monkeypatch):
    def missing():
        raise tdtools.errors.UsageError("an .mlpackage needs coremltools")

    monkeypatch.setattr(protobuf, "proto", missing)
    (folder / "head.mlpackage").mkdir()
    result = cli("plan", folder)
    assert result.status == 2 and "Incomplete. 2 errors in 3 layers" in result.out
    assert "head.mlpackage: an .mlpackage needs coremltools" in result.err


def test_a_script_stays_executable(folder, tmp_path):
    (folder / "chat.sh").touch(0o555)
    split(folder, tmp_path / "new")
    assert os.access(tmp_path / "new" / "chat.sh", os.X_OK)
    assert not os.access(tmp_path / "new" / "meta.yaml", os.X_OK)


@pytest.mark.parametrize("output", ["llm", "llm/chunk2.mlmodelc/inner"])
def test_what_a_folder_links_to_is_input_too(folder, tmp_path, output):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.mlmodelc").symlink_to(folder / "chunk2.mlmodelc")
    with pytest.raises(tdtools.Error, match="the output cannot be"):
        split(tmp_path / "links", tmp_path / output)


def test_the_library_raises_for_a_model_that_it_cannot_read(folder):
    (folder / "chunk2.mlmodelc" / "model.mil").write_text("program(")
    with pytest.raises(tdtools.Error, match=r"chunk2.mlmodelc: model.mil: line 1") as caught:
        plan(folder)
    assert len(caught.value.plan.layers) == 2


def test_the_library_names_keywords_and_the_command_names_flags(cli):
    (layer,) = plan(in_channels=1 << 15, out_channels=4096).layers
    assert layer.reason.endswith("try `axis='in'`")
    assert "try --axis in" in " ".join(cli("plan", "--in", 1 << 15, "--out", 4096).out.split())


@pytest.mark.parametrize("litter", [".DS_Store", "chunk2.mlmodelc/weights/._weight.bin"])
def test_what_the_finder_leaves_is_no_difference(folder, tmp_path, litter):
    split(folder, tmp_path / "new")
    (tmp_path / "new" / litter).write_bytes(b"1")
    assert not split(folder, tmp_path / "new").written
    (folder / litter).write_bytes(b"2")
    assert not split(folder, tmp_path / "new").written


@pytest.mark.parametrize("output", ["LLM", "LLM/inner", "Llm/chunk2.mlmodelc/inner"])
def test_the_input_under_another_case_is_refused(folder, tmp_path, monkeypatch, output):
    real = os.stat

    def ignoring_case(path, **options):
        head, found, tail = os.fspath(path).partition(f"{tmp_path}/")
        return real(head + found + tail.lower(), **options)

    monkeypatch.setattr(os, "stat", ignoring_case)
    with pytest.raises(tdtools.Error, match="cannot be the input"):
        split(folder, tmp_path / output)


@pytest.mark.parametrize(
    ("source", "output", "cause"),
    [
        ("llm", ".", "a folder that holds the input"),
        ("llm", "new.mlmodelc", "cannot end in .mlmodelc"),
        ("llm/chunk2.mlmodelc", "new.mlpackage", "must end in .mlmodelc"),
        ("llm/chunk2.mlmodelc/model.mil", "new", "must end in .mlmodelc"),
        ("llm/meta.yaml", "new", "the folder that holds it"),
    ],
)
def test_mistakes(cli, folder, tmp_path, source, output, cause):
    result = cli("split", tmp_path / source, "-o", tmp_path / output)
    assert result.status == 2 and cause in result.err


def test_only_a_dry_run_does_without_weights(cli, model, tmp_path):
    path, output = model(dense(2048, 4096)), tmp_path / "b.mlmodelc"
    assert cli("split", path, "--dry-run").status == 0
    result = cli("split", path, "-o", output)
    assert result.status == 2 and "weight.bin: cannot read it" in result.err
    assert not output.exists()
