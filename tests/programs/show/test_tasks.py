"""`tdtools tasks --chip`."""

import pytest

import tdtools
from fixtures.build import dense

# A lane of these layers is 512 bytes per input: 0.5 MiB, just under 1 MiB, 1 MiB and 1.25 MiB.
INPUTS = 1024, 2044, 2048, 2560
FILLS = {"error": "#fecaca", "warning": "#fef3c7", "note": "#f3f4f6"}


@pytest.fixture
def model(save):
    return save(tdtools.build_file("h15", [dense("h15", n, 4096) for n in INPUTS]), "model.hwx")


@pytest.fixture
def half_mib(save):
    figures = "period_bytes = 0x80000\nbandwidth_gb_s = 100\nlap_us = 400\ncall_us = 50"
    return save(f'format_version = 1\nverdict = "affected"\n{figures}\n', "mine.toml")


@pytest.mark.parametrize("chip", ["m3", "m4-max", "m2", "profile"])
def test_the_notch_is_where_lint_finds_it(cli, model, half_mib, chip):
    chip, in_notch = (half_mib, {0, 1, 2}) if chip == "profile" else (chip, {1, 2})
    lint = cli("lint", model, "--chip", chip, "--format=json").json
    findings = tdtools.lint(tdtools.load(model), chip=chip)
    findings = {each.task: each for each in findings if each.rule.endswith("notch")}
    listed = cli("tasks", model, "--chip", chip, "--format=json").json
    standings = {task["index"]: task["notch"] for task in listed["tasks"] if task["notch"]}
    assert listed["chip"] == lint["chip"]
    assert set(standings) == set(findings) == in_notch
    graph = cli("tasks", model, "--chip", chip, "--format=dot").out.splitlines()
    for index, finding in findings.items():
        assert standings[index].items() <= finding.data.items()
        [node] = [line for line in graph if line.startswith(f"  task_{index} [")]
        assert "notch: " in node and FILLS[finding.severity] in node


@pytest.mark.parametrize("output", ["text", "dot"])
def test_the_words_are_the_chips(cli, model, half_mib, output):
    own = cli("tasks", model, "--chip", half_mib, "--format", output).out
    assert "0.5 MiB notch" in own and "1 MiB notch" not in own and own.count("on it") == 2
    assert "reported unaffected" in cli("tasks", model, "--chip=m2", "--format", output).out


def test_a_missing_profile_is_refused(cli, model):
    status, out, err = cli("tasks", model, "--chip", "nowhere.toml")
    assert (status, out) == (2, "") and "nowhere.toml: cannot read it" in err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "channel sum"),
        ({"ne.nonlinear_mode": "lut"}, "channel sum + lut"),
        ({"ne.post_scale": 1 / 12}, "channel mean"),
        (
            {"common.unicast_enable": 1, "common.out_channels": 3, "ne.post_scale": 0.25},
            "channel mean",
        ),
        ({"common.unicast_enable": 1, "common.out_channels": 12}, "unity conv"),
        ({"common.kernel_width": 3}, "unity conv"),
    ],
)
def test_weights_of_one_add_channels_up(changes, words):
    values = {"common.in_channels": 12, "common.out_channels": 1, "ne.kernel_mode": "unity"}
    assert tdtools.load(tdtools.build_file("h14", [values | changes])).tasks[0].operation == words
