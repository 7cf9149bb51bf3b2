"""`tdtools diff --chip`, with and without a sweep."""

import html

import pytest

import tdtools

MLP = ["fixtures/mlp.hwx", "fixtures/mlp_split.hwx"]
SWEEP = [*(f"fixtures/d{d}.hwx" for d in (2044, 2048, 2052)), "--sweep", "common.in_channels"]
# mlp.hwx has four tasks whose 16 lanes are 2 MiB each.
LAPS, BYTES = 8, 4 * 16 * (2 << 20)


@pytest.fixture
def half_mib(save):
    figures = "period_bytes = 0x80000\nbandwidth_gb_s = 100\nlap_us = 400\ncall_us = 50"
    return save(f'format_version = 1\nverdict = "affected"\n{figures}\n', "mine.toml")


def prose(result):
    return " ".join(html.unescape(result.out).split())


@pytest.mark.parametrize(
    ("chip", "estimates_for", "time_us", "gb_s"),
    [
        (None, "m3", LAPS * 866, 64.2),
        ("M4 Max", "m4-max", LAPS * 761, 112),
        ("m3-max", "m3-max", BYTES / 117e3, 117),
        ("m9", "m3", LAPS * 866, 64.2),
    ],
)
def test_the_figures_are_the_chips(cli, chip, estimates_for, time_us, gb_s):
    result = cli("diff", *MLP, *(["--chip", chip] if chip else []), "--format=json")
    assert (result.status, result.json["estimates_for"]) == (1, estimates_for)
    assert (result.json["chip"] is None) == (chip is None)
    whole = tdtools.diff(*map(tdtools.load, MLP), chip=chip).estimates[0]
    assert whole.time_us == pytest.approx(time_us)
    assert result.json["estimates"][0]["lost_us"] == round(time_us - BYTES / gb_s / 1000)


@pytest.mark.parametrize("output", ["text", "html"])
@pytest.mark.parametrize("files", [MLP, SWEEP], ids=["diff", "sweep"])
def test_the_words_are_the_chips(cli, half_mib, files, output):
    def said(chip):
        return prose(cli("diff", *files, "--chip", chip, "--format", output))

    assert "an M3" not in said("m4-max") and "M4 Max is known to be affected" in said("m4-max")
    assert "The M5 Max is reported unaffected" in said("m5-max")
    assert "The M9 has no figures, so the M3's are used." in said("m9")
    assert "0.5 MiB notch" in said(half_mib) and "1 MiB notch" not in said(half_mib)


@pytest.mark.parametrize(("chip", "severity"), [("m4", "error"), ("m2", "note")])
def test_the_severity_is_the_chips(cli, chip, severity):
    page = cli("diff", *SWEEP[:2], "--chip", chip, "--format=html").out
    assert f'<span class="{severity}">on it</span>' in page


def test_a_sweep_follows_the_profiles_period(cli, half_mib):
    [prediction] = cli("diff", *SWEEP, "--chip", half_mib, "--format=json").json["predictions"]
    # A lane is 512·D bytes, so a lap is 1024 of D, and 256 lines are 32.
    assert prediction["period"] == {"first": 1024, "step": 1024}
    assert [(each["laps"], each["on"], each["inside"]) for each in prediction["notches"]] == [
        (2, [2048, 2048], [2017, 2079]),
        (3, [3072, 3072], [3041, 3103]),
    ]


def test_a_chip_without_a_dip_has_none_in_its_chart(cli):
    # 16 MiB at 117 GB/s, and 110 µs for the call.
    speed = (16 << 20) / ((16 << 20) / 117e3 + 110) / 1000
    assert (
        f"D = 2048: est. {speed:.1f} GB/s"
        in cli("diff", *SWEEP, "--chip=m3-max", "--format=html").out
    )


def test_a_missing_profile_is_refused(cli):
    status, out, err = cli("diff", *MLP, "--chip", "nowhere.toml")
    assert (status, out) == (2, "") and "nowhere.toml: cannot read it" in err
