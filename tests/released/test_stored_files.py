"""Files that users of the release may have kept. json/ pins more of what commands say of them."""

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


def test_every_lint_setting_has_its_effect(cli, monkeypatch):
    monkeypatch.chdir("settings")
    result = cli("lint", "../mixed.hwx", "--format", "json")
    assert (result.status, result.err) == (0, "")  # by default, a warning fails
    assert {(finding["rule"], finding["severity"]) for finding in result.json["findings"]} == {
        ("kernel-dma-notch", "note"),
        ("unknown-register", "warning"),
    }
    assert cli("lint", "../mixed.hwx", "--chip", "m3").status == 1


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
