"""One stored file of each format, which every later release must open whole."""

import json
import tomllib
from pathlib import Path

import pytest

import tdtools


def test_an_overlay_names_and_moves_fields():
    (task,) = tdtools.load("overlaid.hwx", schema=["overlay.toml"]).tasks
    assert task.unknown_addresses == ()
    assert (task["ne.mystery"], task["ne.binary_point"], task["ne.rcas_mode"]) == (5, 20, 1)
    assert task["ne.picker"] == task["ne.arg_select"] == 3
    assert (task["extra.whole"], task["extra.table[1]"]) == (0xFFFFFFFF, 0x1000)
    assert "ne.round_mode" not in task
    assert tdtools.load("overlaid.hwx").tasks[0].unknown_addresses


def test_an_overlay_gives_and_takes_defaults():
    (task,) = tdtools.load("overlaid.hwx", schema=["overlay.toml"]).tasks
    assert (task["extra.table[0]"], task["extra.shift"], task["extra.delay"]) == (128, -1, 1)
    assert task.label("extra.mode") == "fast"
    assert task["kernel_dma.coeff_size[0]"] is None


def test_an_overlay_describes_fields():
    registers = tdtools.schema("h15", ["overlay.toml"]).registers
    fields = {field.name: field for field in registers["ne.mac_config"].fields}
    assert fields["picker"].description == "Picks an argument"
    assert (fields["op_mode"].evidence, fields["binary_point"].width) == ("disputed", 6)


def test_an_overlay_says_what_follows_from_position():
    schema = tdtools.schema("h15", ["overlay.toml"])

    def program(*tasks):
        return tdtools.load(tdtools.build_file(schema, tasks), schema=["overlay.toml"])

    def layer(place):
        return {"common.in_channels": 8, "extra.whole": place}

    result = tdtools.diff(program(layer(1)), program({"common.in_channels": 4}, layer(2)))
    assert [entry.indices for entry in result.tasks] == [(None, 0)]


def test_an_overlay_adds_a_generation():
    schema = tdtools.schema("bespoke", ["custom.toml"])
    assert (schema.target, schema.subtype, list(schema.chips)) == ("custom", 0x7001, ["Z1"])
    assert schema.registers["ne.mac_config"].address == 0x7104
    (task,) = tdtools.load("custom.hwx", schema=["custom.toml"]).tasks
    assert task.label("ne.nonlinear_mode") == "relu"


def test_an_overlay_with_also_unnamed_opens(save):
    text = """
        extends = "h15"
        [ne.riddle]
        at = 0x80
        low = { bits = "0-3" }
        mystery = { bits = "4-7", also_unnamed = true }
    """
    (task,) = tdtools.load("overlaid.hwx", schema=[save(text, "overlay.toml")]).tasks
    assert task["ne.mystery"] == 5


def test_an_overlay_may_name_a_bit_that_a_later_map_names(save):
    text = 'extends = "h15"\n[kernel_dma.master_config]\nours = { bits = "9" }\n'
    schema = tdtools.schema("h15", [save(text, "overlay.toml")])
    fields = schema.registers["kernel_dma.master_config"].fields
    assert [field.lsb for field in fields if field.name == "ours"] == [9]


def test_a_stored_report_reads_as_a_new_one(cli, assert_kept):
    stored = json.loads(Path("lint.json").read_text(encoding="utf-8"))
    stored["findings"][0]["message"] = "…"
    assert_kept(stored, cli("lint", "d2048.hwx", "--format", "json").json)


def test_every_lint_setting_has_its_effect(cli, monkeypatch):
    monkeypatch.chdir("settings")
    result = cli("lint", "../mixed.hwx", "--format", "json")
    assert (result.status, result.err) == (0, "")  # by default, a warning fails
    assert {(finding["rule"], finding["severity"]) for finding in result.json["findings"]} == {
        ("kernel-dma-notch", "note"),
        ("unknown-register", "warning"),
    }
    assert cli("lint", "../mixed.hwx", "--chip", "m3").status == 1


def test_the_strict_setting_has_its_effect(cli, save, unpacked, monkeypatch):
    monkeypatch.chdir(save("[tool.tdtools.lint]\nstrict = true\n", "pyproject.toml").parent)
    result = cli("lint", unpacked / "flow.hwx", "--format", "json")
    assert result.json["tasks_not_fully_checked"] is not None


@pytest.fixture(params=["stored", "new"])
def stripped(request, cli, tmp_path):
    """A copy of weights.hwx, whose symbols and relocations lie behind its weights."""
    if request.param == "stored":
        return Path("stripped.hwx")
    assert cli("strip", "weights.hwx", "-o", tmp_path / "new.hwx").status == 0
    return tmp_path / "new.hwx"


def test_a_stripped_file_stands_for_its_original(cli, stripped):
    assert b"weights!" in Path("weights.hwx").read_bytes()
    assert b"weights!" not in stripped.read_bytes()
    assert cli("diff", "weights.hwx", stripped).status == 0
    for command, status in ((["info", "--symbols"], 0), (["lint"], 1)):
        before, after = (cli(*command, f, "--format=json") for f in ("weights.hwx", stripped))
        assert (after.status, after.err) == (status, "")
        assert after.out.replace(str(stripped), "weights.hwx") == before.out


def test_a_stripped_anec_keeps_its_tasks_and_tensors():
    program = tdtools.load("stripped.anec")
    assert (program.container, program.target) == ("anec", "h13")
    channels = [(task.input_shape.channels, task.output_shape.channels) for task in program.tasks]
    assert channels == [(64, 128), (128, 32)]
    assert program.weight_bytes == 2 * (64 * 128 + 128 * 32)
    assert {tensor.direction: tensor.shape for tensor in program.tensors} == {
        "input": (1, 64, 1, 32),
        "output": (1, 32, 1, 32),
    }
    assert not program.warnings


def test_every_key_of_a_profile_is_read(cli):
    stored = tomllib.loads(Path("profile.toml").read_text(encoding="utf-8"))
    (chip,) = cli("explain", "profile.toml", "--format", "json").json["chips"]
    assert all(chip[key] == stored[key] for key in stored.keys() - {"format_version", "note"})
    result = cli("plan", "--in", 2048, "--out", 8192, "--chip", "profile.toml")
    assert stored["note"] in " ".join(result.out.split())
    assert "1,081 µs" in result.out  # a lap of 1,500 µs, less 32 MiB at 80 GB/s


def test_every_column_of_a_timing_table_is_read(cli, tmp_path):
    """The table is simulated from the M3's figures, and ends with rows that vary one column."""
    pytest.importorskip("scipy")
    fit = cli("fit", "timings.csv", "-o", tmp_path / "chip.toml", "--format", "json").json
    assert (fit["bandwidth_gb_s"], fit["lap_us"]) == pytest.approx((64.2, 866), rel=0.05)
    assert fit["points"] + len(fit["left_out"]) == 113
    # Many rows per call, 8 bits and the CPU are left out. A split layer is fast, and no outlier.
    assert [row["line"] for row in fit["left_out"] if row["line"] > 111] == [112, 113, 114]
    assert tomllib.loads((tmp_path / "chip.toml").read_text("utf-8"))["name"] == "simulated"


@pytest.mark.parametrize("target", ["h13", "h16"])
def test_assembly_text(target, tmp_path):
    """A new default in a map would change what stored text means, and so needs a new version."""
    inputs = Path(__file__).with_name("inputs")
    tdtools.assemble(inputs / f"version1_{target}.tds", tmp_path / "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == (inputs / f"version1_{target}.bin").read_bytes()
