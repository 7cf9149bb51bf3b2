import dataclasses
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tdtools
from fixtures import build
from fixtures.build import dense

FIXTURES = Path(build.__file__).parent
PLUGIN = '''
import tdtools

@tdtools.rule("wide", severity="note")
def wide(task):
    """Too wide."""
    print("debugging")
    if task["common.out_channels"] > 100:
        yield tdtools.Problem("wide", data={"channels": task["common.out_channels"]})

@tdtools.rule("long", scope="program")
def long(program):
    yield f"{len(program.tasks)} tasks"

@tdtools.rule("broken", default=False)
def broken(task):
    yield str(1 // (1 - task.index))

@tdtools.rule("odd-data", default=False)
def odd_data(task):
    yield tdtools.Problem("odd", data={"task": task})

@tdtools.rule("fatal", default=False, scope="program")
def fatal(program):
    if program.target == "h14":
        import os
        os._exit(3)
    yield "survived"
'''


def found(result):
    return [(each["rule"], each["severity"], each["task"]) for each in result.json["findings"]]


def test_the_json_of_a_finding(cli):
    result = cli("lint", "fixtures/h15_d2048.hwx", "--format", "json")
    (finding,) = result.json["findings"]
    message = finding.pop("message")
    assert (result.status, result.json["format_version"], result.json["estimates_for"]) == (
        1,
        1,
        "m3",
    )
    assert all(part in message for part in ("2048 → 4096", "0x100000", "605 µs", "2048 + 2048"))
    assert finding == {
        "rule": "kernel-dma-notch",
        "severity": "error",
        "path": "fixtures/h15_d2048.hwx",
        "procedure": "main",
        "task": 0,
        "layers": [],
        "data": {
            "lane_bytes": 1 << 20,
            "laps": 1,
            "distance_lines": 0,
            "lanes": list(range(16)),
            "lost_us": 605,
        },
    }


@pytest.mark.parametrize(
    ("chip", "severity", "status", "words"),
    [
        ("m1", "note", 0, "M1 is reported unaffected"),
        ("M5 Max", "note", 0, "M5 Max is reported unaffected"),
        ("m4", "error", 1, "M4 is known to be affected"),
        ("m1-pro", "error", 1, "unknown whether the M1 Pro"),
    ],
)
def test_chips(cli, chip, severity, status, words):
    arguments = "lint", "fixtures/d2048.hwx", "--chip", chip
    assert found(cli(*arguments, "--format=json")) == [("kernel-dma-notch", severity, 0)]
    assert (cli(*arguments).status, words in cli(*arguments).out) == (status, True)


@pytest.mark.parametrize(
    ("chip", "figures_of", "time_us", "lost_us", "words"),
    [
        ("m3-max", "m3-max", 143, 0, "No loss is estimated on an M3 Max"),  # 16 MiB at 117 GB/s
        ("m4-max", "m4-max", 761, 611, "Estimated loss on an M4 Max: 611 µs"),
        ("m1", "m3", 866, 605, "The M1 has no figures, so the M3's are used."),
        ("m4-pro", "m3", 866, 605, "The M4 Pro has no figures, so the M3's are used."),
    ],
)
def test_a_chip_brings_its_figures(cli, chip, figures_of, time_us, lost_us, words):
    arguments = "lint", "fixtures/d2048.hwx", "--chip", chip
    document = cli(*arguments, "--format=json").json
    (procedure,) = document["procedures"]
    assert document["estimates_for"] == figures_of
    assert (procedure["time_us"], procedure["lost_us"]) == (time_us, lost_us)
    assert words in " ".join(cli(*arguments).out.split())
    assert (
        words.replace("µ", "&#181;").replace("'", "&#39;") in cli(*arguments, "--format=html").out
    )


def test_a_profile_may_move_the_notch(cli, save):
    path = save('format_version = 1\nverdict = "affected"\nperiod_bytes = 0x200000\n', "own.toml")
    assert cli("lint", "fixtures/d2048.hwx", "--chip", path).status == 0
    findings = tdtools.lint(tdtools.load(FIXTURES / "mlp.hwx"), chip=path)
    assert {(each.data["lane_bytes"], each.data["laps"]) for each in findings} == {(2 << 20, 1)}


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_a_lane_outside_its_section(target):
    def rules(values, size):
        program = tdtools.load(tdtools.build_file(target, [values], weight_bytes=size))
        return [
            (finding.rule, finding.data["lanes"]) for finding in tdtools.lint(program, chip="m1")
        ]

    layer, needed = dense(target, 64, 128, 0x1000), 0x1000 + 64 * 128 * 2
    assert rules(layer, needed) == []
    assert rules(layer, needed - 1) == [("kernel-dma-out-of-bounds", [15])]
    slot = "header.kernel0_slot" if target == "h13" else "kernel_dma.kernel_base.slot"
    assert rules(layer | {slot: 5}, 64) == []


def test_unknown_registers_only_when_selected(cli, save):
    path = save(tdtools.build_file("h13", [dense("h13", 64, 64) | {"unknown.0x30000": 1}]))
    assert cli("lint", path).status == 0
    result = cli("lint", path, "--select", "unknown-*", "--format=json")
    assert found(result) == [("unknown-register", "warning", 0)]


def test_a_plugin(cli, save):
    plugin = save(PLUGIN, "mine.py")
    result = cli("lint", "fixtures/h15.hwx", "--plugin", plugin, "--format=json")
    assert found(result) == [("wide", "note", 0), ("wide", "note", 1), ("long", "warning", None)]
    assert result.status == 1
    assert "Too wide." in cli("rules", "--plugin", plugin).out
    assert "Too wide." in cli("explain", "wide", "--plugin", plugin).out
    for level, status in {"note": 1, "warning": 0, "never": 0}.items():
        options = "--plugin", plugin, "--ignore", "long", "--fail-on", level
        assert cli("lint", "fixtures/h15.hwx", *options).status == status


def test_a_plugin_by_module_name(cli, save, monkeypatch):
    monkeypatch.syspath_prepend(save(PLUGIN, "my_rules.py").parent)
    assert "wide" in [
        each["name"] for each in cli("rules", "--plugin=my_rules", "--format=json").json["rules"]
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("broken", "rule broken failed on task 1: ZeroDivisionError"),
        ("odd-data", "rule odd-data failed on task 0"),
    ],
)
def test_a_rule_that_fails_is_named_and_the_others_go_on(cli, save, rule, message):
    options = "--plugin", save(PLUGIN, "mine.py"), "--select", f"{rule},long", "--format=json"
    result = cli("lint", "fixtures/h15.hwx", "fixtures/h16.hwx", *options)
    assert result.status == 2
    assert message in result.err
    assert found(result).count(("long", "warning", None)) == 2


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core runs no workers")
def test_a_worker_that_dies_takes_no_other_file_with_it(cli, save):
    options = "--plugin", save(PLUGIN, "mine.py"), "--select=fatal", "--format=json"
    result = cli("lint", *(f"fixtures/h{n}.hwx" for n in (13, 14, 15, 16)), *options)
    assert [error["path"] for error in result.json["errors"]] == ["fixtures/h14.hwx"]
    assert (result.status, len(found(result))) == (2, 3)


def test_the_library_raises_for_a_failing_rule():
    @tdtools.rule("broken")
    def broken(task):
        yield task["no.such"]

    with pytest.raises(tdtools.RuleError, match="broken failed on task 0: KeyError"):
        tdtools.lint(tdtools.load(FIXTURES / "h15.hwx"), [broken])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--select", "kernel-dma-noch"], "did you mean kernel-dma-notch"),
        (["--ignore", "*"], "nothing to check"),
        (["--plugin", "missing.py"], "plugin missing.py"),
        (["--plugin", "json"], "no function marked"),
        (["--raw", "m3"], "h15 (A16, M3)"),
    ],
)
def test_bad_options(cli, options, message):
    result = cli("lint", "fixtures/h15.hwx", *options)
    assert (result.status, message in result.err) == (2, True)


def test_settings_in_pyproject(cli, save, monkeypatch):
    marker = save("", "marker")
    plugin = save(f"open({str(marker)!r}, 'w').write('ran')", "plugin.py")
    settings = (
        f'select = ["kernel-*"]\nignore = ["*near*"]\nfail-on = "error"\nplugins = ["{plugin}"]'
    )
    save(f"[tool.tdtools.lint]\n{settings}\n", "pyproject.toml")
    monkeypatch.chdir(save("", "below/keep").parent)
    near = FIXTURES / "d2044.hwx"
    result = cli("lint", near)
    assert (result.status, "never load" in result.err, marker.read_text()) == (0, True, "")
    assert cli("lint", near, "--select", "kernel-dma-near-notch").status == 1
    save('[tool.tdtools.lint]\nchip = "m1"', "pyproject.toml")
    assert (cli("lint", near).status, cli("lint", near, "--chip=m3").status) == (0, 1)


@pytest.mark.parametrize(
    "line", ["selcet = []", 'select = "x"', 'fail-on = "often"', "chip = 3", "= ="]
)
def test_bad_settings(cli, save, monkeypatch, line):
    path = save(f"[tool.tdtools.lint]\n{line}", "pyproject.toml")
    monkeypatch.chdir(path.parent)
    result = cli("lint", FIXTURES / "h15.hwx")
    assert (result.status, str(path) in result.err) == (2, True)


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        ('[tool.tdtools]\nchip = "m1"', "tool.tdtools.chip"),
        ('[tool.tdtools]\nchip = "m1"\n[tool.tdtools.lint]', "tool.tdtools.chip"),
        ('[tool.tdtools.lints]\nchip = "m1"', "tool.tdtools.lints"),
        ('[tool.tdtool.lint]\nchip = "m1"', "tool.tdtool"),
        ('[tool.ane-tdtools.lint]\nchip = "m1"', "tool.ane-tdtools"),
        ('[tools.tdtools.lint]\nchip = "m1"', "tools.tdtools"),
        ('[tdtools.lint]\nchip = "m1"', "tdtools"),
    ],
)
def test_settings_in_the_wrong_place_are_named(cli, save, monkeypatch, text, entry):
    path = save(text, "pyproject.toml")
    monkeypatch.chdir(path.parent)
    result = cli("lint", FIXTURES / "d2048.hwx")
    assert (result.status, f"{path}: {entry} is ignored" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('[tool.tdtools.lint]\nchip = "m1"'.encode("utf-16"), "not UTF-8"),
        ("# café\n[tool.tdtools.lint]".encode("latin-1"), "not UTF-8"),
        (b"[tool.tdtools.lint]\nselect = " + b"[" * 5000 + b"]" * 5000, "nested too deeply"),
        (b"[tool.tdtools.lint]\nchip = " + b"9" * 5000, "digits"),
    ],
    ids=["utf-16", "latin-1", "nested", "digits"],
)
def test_settings_that_cannot_be_read(cli, save, monkeypatch, data, cause):
    monkeypatch.chdir(save(data, "pyproject.toml").parent)
    result = cli("lint", FIXTURES / "h15.hwx")
    assert (result.status, cause in result.err) == (2, True)


def test_the_broken_settings_of_another_project_are_passed_over(cli, save, monkeypatch):
    monkeypatch.chdir(save("[tool.other", "pyproject.toml").parent)
    assert cli("lint", FIXTURES / "h15.hwx")[::2] == (0, "")


def test_a_profile_in_the_settings_is_found_from_their_folder(cli, save, monkeypatch):
    save('format_version = 1\nverdict = "affected"\nlap_us = 500\n', "mine.toml")
    save('[tool.tdtools.lint]\nchip = "mine.toml"', "pyproject.toml")
    monkeypatch.chdir(save("", "below/keep").parent)
    document = cli("lint", FIXTURES / "d2048.hwx", "--format=json").json
    assert (document["estimates_for"], document["procedures"][0]["time_us"]) == ("mine", 500)


def test_folders_are_searched_by_magic_number(cli, save, tmp_path):
    for name in ("b.app/Resources/net.espresso", "a/model.hwx", "c"):
        shutil.copy(FIXTURES / "d2048.hwx", save("", name))
    save("text", "a/readme.txt")
    save("finder", "a/._model.hwx")
    pointer = save("version https://git-lfs.github.com/spec/v1", "a/lfs.hwx")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "fifo")
    result = cli("lint", tmp_path, "--format=json")
    paths = [os.path.relpath(each["path"], tmp_path) for each in result.json["findings"]]
    assert paths == ["c", "a/model.hwx", "b.app/Resources/net.espresso"]
    assert (result.status, [e["path"] for e in result.json["errors"]]) == (2, [str(pointer)])


def test_finding_no_file_is_trouble(cli, tmp_path):
    result = cli("lint", tmp_path)
    assert (result.status, "no .hwx file" in result.err) == (2, True)


def test_a_large_model_fits_on_a_screen(cli, save):
    layers = [tdtools.build_task("h15", dense("h15", d, 4096)) for d in range(2020, 2076)]
    path = save(tdtools.build_file("h15", {f"f{n}": layers for n in range(20)}))
    assert len(cli("lint", path).out.splitlines()) <= 40
    assert cli("lint", path, "--all").out.count(" → 4096 channels") == 56


@pytest.mark.parametrize("plain", ["", "1"])
def test_colour_and_progress_on_a_terminal(plain):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tdtools", "lint", *map(str, FIXTURES.glob("d20*.hwx"))]
    environment = os.environ | {"NO_COLOR": plain, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        text = b""
        while b"--chip" not in text:
            text += os.read(ours, 4096)
    os.close(ours)
    assert b"3/3" in text
    assert (b"\x1b[1;31merror" in text) == (not plain)


def test_a_map_that_does_not_fit_is_not_clean(cli, save):
    data = bytearray(tdtools.build_file("h14", [dense("h14", 2048, 4096)]))
    data[8] = tdtools.schema("h15").subtype
    result, shown = (cli(command, save(bytes(data))) for command in ("lint", "dump"))
    assert (result.status, result.err.count("does not fit")) == (2, 1)
    assert (shown.status, "does not fit" in shown.err) == (0, True)
    (finding,) = tdtools.lint(tdtools.load(data))
    assert (finding.rule, finding.severity, finding.task) == ("incomplete", "error", None)
    assert "does not fit" in finding.message


def test_the_library_does_not_call_a_cut_off_file_clean():
    with pytest.raises(tdtools.IncompleteError) as raised:
        tdtools.load((FIXTURES / "h15.hwx").read_bytes()[:-8])
    assert {finding.rule for finding in tdtools.lint(raised.value.program)} == {"incomplete"}


def test_a_page_shows_one_figure_for_one_sum(cli, save):
    # Each loses 2 × (866 − 16 MiB / 64.2 GB/s) = 1,209.3 µs.
    path = save(tdtools.build_file("h15", [dense("h15", 2048, 8192)] * 2))
    page = cli("lint", path, "--format=html").out
    assert (page.count("2,419"), page.count("2,418")) == (3, 0)


def test_rules_that_a_config_file_switches_off_are_named(cli, save, monkeypatch):
    path = save('[tool.tdtools.lint]\nignore = ["*notch"]', "pyproject.toml")
    monkeypatch.chdir(path.parent)
    text = " ".join(cli("lint", FIXTURES / "mlp.hwx").out.split())
    assert (
        f"Not run: kernel-dma-notch and kernel-dma-near-notch. Settings were read from {path}"
        in text
    )


def test_advice_for_folders(cli, save):
    folder = save("", "app/net.mlmodelc/model.mil").parent.parent
    assert "mil_to_hwx" in cli("lint", folder).err
    assert "name the files" in cli("lint", "--raw=h14", folder).err


@pytest.fixture
def unended(save):
    """A file whose only fault is one that a validity rule finds."""
    path = save(b"")
    last = len(tdtools.load(FIXTURES / "flow.hwx").tasks) - 1
    tdtools.patch(FIXTURES / "flow.hwx", path, {last: {"header.end_of_network": 0}})
    return path


@pytest.mark.parametrize(
    ("options", "rules"),
    [
        (["--select=*"], []),
        (["--select=*", "--strict"], ["end-of-network"]),
        (["--select=end-*"], ["end-of-network"]),
        (["--select=bad-slot", "--strict"], []),
    ],
)
def test_selecting_validity_rules(cli, unended, options, rules):
    assert [each[0] for each in found(cli("lint", unended, *options, "--format=json"))] == rules


def test_the_strict_flag_adds_to_a_selection_in_the_settings(cli, save, unended, monkeypatch):
    monkeypatch.chdir(save('[tool.tdtools.lint]\nselect = ["kernel-*"]', "pyproject.toml").parent)
    assert (cli("lint", unended).status, cli("lint", unended, "--strict").status) == (0, 1)


def test_an_anec_is_checked_with_the_default_rules_ignored(cli, corpus):
    assert cli("lint", corpus / "anec/h13_add.anec", "--ignore=kernel-*").status == 0
    assert "nothing to check" in cli("lint", "fixtures/h13.hwx", "--ignore=kernel-*").err


def test_a_plugin_may_have_the_name_of_a_validity_rule_but_no_other(cli, save):
    plugin = save(PLUGIN.replace('"long"', '"bad-shape"'), "older.py")
    result = cli("lint", "fixtures/h15.hwx", "--plugin", plugin, "--format=json")
    assert ("bad-shape", "warning", None) in found(result)
    plugin = save(PLUGIN.replace('"long"', '"kernel-dma-notch"'), "clash.py")
    assert "already a rule named" in cli("lint", "fixtures/h15.hwx", "--plugin", plugin).err


def test_the_layers_of_a_finding_are_copied_and_compared():
    data = tdtools.build_file("h15", [dense("h15", 2048, 4096)], layers={0: ["up"]})
    (finding,) = tdtools.lint(tdtools.load(data))
    assert dataclasses.replace(finding, severity="note").layers == ("up",)
    assert dataclasses.replace(finding) == finding
    assert dataclasses.replace(finding, layers=("down",)) != finding
