from dataclasses import replace

import pytest
from hypothesis import given

import tdtools
from tdtools import notch, testing
from tdtools.notch import profiles
from tdtools.notch.profiles import PROFILES

MIB = 1 << 20


def lanes(*sizes):
    return tuple(tdtools.Lane(core, 0, size) for core, size in enumerate(sizes))


@pytest.mark.parametrize(
    ("laps", "published"), [(1, 17.3), (2, 18.4), (4, 18.8), (6, 19.0), (8, 19.1)]
)
def test_the_model_gives_the_published_bandwidths(laps, published):
    microseconds = notch.standing(laps * MIB).time_us + notch.M3.call_us
    assert 16 * laps * MIB / microseconds / 1000 == pytest.approx(published, rel=0.02)


@pytest.mark.parametrize(
    ("lines", "severity"),
    [
        (0, "error"),
        (94, "error"),
        (96, "warning"),
        (189, "warning"),
        (192, "note"),
        (255, "note"),
        (256, None),
    ],
)
@pytest.mark.parametrize("side", [-1, 1])
def test_grades(lines, severity, side):
    assert notch.estimate(lanes(MIB + side * 64 * lines)).severity == severity


@given(testing.lane_sizes())
def test_the_rules_follow_the_published_formula(size):
    values = {"kernel_dma.coeff_enable[3]": 1, "kernel_dma.coeff_size[3]": size}
    findings = tdtools.lint(tdtools.load(tdtools.build_file("h16", [values])))
    near = [(k, (size - k * MIB) // 64) for k in range(1, 10) if abs(size - k * MIB) < 256 * 64]
    assert len(findings) == len(near)
    for finding, (laps, lines) in zip(findings, near, strict=True):
        lost = max(0, laps * (866 - 3.18 * abs(lines)) - 16 * size / 64.2e3)
        assert finding.rule == ("kernel-dma-near-notch" if lines else "kernel-dma-notch")
        assert finding.data == {
            "lane_bytes": size,
            "laps": laps,
            "distance_lines": lines,
            "lanes": [3],
            "lost_us": round(lost),
        }


def test_the_worst_lane_speaks_for_the_task():
    estimate = notch.estimate(lanes(64, MIB + 6400, MIB - 640))
    assert (estimate.worst.distance_lines, estimate.cores) == (-10, (1, 2))
    assert notch.estimate(lanes(MIB + 64, MIB)).cores == (1,)


def test_a_much_larger_clear_lane_hides_the_loss():
    estimate = notch.estimate(lanes(MIB + 64, 7 * MIB // 2))
    assert (estimate.lost_us, estimate.severity) == (0, "note")


def test_a_small_lane_and_an_idle_lane_are_clear():
    values = {"kernel_dma.coeff_enable[0]": 1, "kernel_dma.coeff_size[0]": 64}
    values["kernel_dma.coeff_size[1]"] = MIB
    assert tdtools.lint(tdtools.load(tdtools.build_file("h15", [values]))) == []


@pytest.mark.parametrize(
    ("chip", "laps", "weight_bytes", "published_ms"),
    [
        ("m4", 96, 1_946_157_056, 76.12),
        ("m4", 0, 1_946_157_056, 31.65),
        ("m4", 48, 1_204_813_824, 43.1),
        ("m4-max", 48, 1_204_813_824, 40.1),
    ],
)
def test_whole_models_on_other_chips(chip, laps, weight_bytes, published_ms):
    profile = notch.profile_for(chip)
    rest_us = profile.stream_us(weight_bytes // 16 - laps * MIB)
    estimate_us = laps * notch.standing(MIB, profile).time_us + rest_us
    assert estimate_us / 1000 == pytest.approx(published_ms, rel=0.1)


@pytest.mark.parametrize("chip", ["m3", "m4", "m4-max"])
def test_the_loss_ends_where_it_does_on_the_m3(chip):
    profile = notch.profile_for(chip)
    assert notch.standing(MIB + 64 * 180, profile).lost_us > 0
    assert notch.standing(MIB + 64 * 195, profile).lost_us == 0


@pytest.mark.parametrize("chip", ["m2", "m3-pro", "m3-max", "m5-pro", "m5-max"])
def test_a_chip_with_no_dip_has_no_loss(chip):
    standing = notch.standing(2 * MIB, notch.profile_for(chip))
    assert (standing.lost_us, standing.severity) == (0, "note")
    assert notch.profile_for(chip).verdict == "reported unaffected"


@pytest.mark.parametrize("chip", PROFILES)
def test_a_profile_reads_back(save, chip):
    profile = notch.profile_for(chip)
    path = save(profiles.profile_toml(profile), "saved.toml")
    assert profiles.profile_toml(notch.profile_for(path)) == profiles.profile_toml(profile)
    assert notch.profile_for(str(path)).lap_us == profile.lap_us


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('verdict = "affected"', "needs format_version = 1"),
        ('format_version = 2\nverdict = "affected"', "a later tdtools"),
        ('format_version = 1\nverdict = "slow"', "verdict: must be one of"),
        ('format_version = 1\nverdict = "affected"\nlap_ms = 1', "did you mean lap_us"),
        ('format_version = 1\nverdict = "affected"\nbandwidth_gb_s = 0', "must be a number from"),
        ('format_version = 1\nverdict = "affected"\nlap_us = nan', "must be a number from"),
        ('format_version = 1\nverdict = "affected"\nperiod_bytes = 1000001', "multiple of 64"),
        ("in_channels,out_channels,time_us", "not TOML"),
    ],
)
def test_a_bad_profile(save, text, cause):
    with pytest.raises(tdtools.UsageError, match=cause):
        notch.profile_for(save(text, "bad.toml"))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        *((name, 65_536) for name in ("M4 Pro", "Apple M5", "m4max", "M4_Max", "MacBook Air (M4)")),
        *((name, 16_384) for name in ("M3 Max", "team4", "sweep-m32")),
    ],
)
def test_a_profile_has_its_familys_limits(save, name, inputs):
    path = save(f'format_version = 1\nname = "{name}"\nverdict = "affected"', "mine.toml")
    assert notch.profile_for(path).most_in_channels == inputs


def test_auto_is_this_mac(monkeypatch):
    monkeypatch.setattr(profiles.sys, "platform", "linux")
    with pytest.raises(tdtools.UsageError, match="needs a Mac"):
        notch.profile_for("auto")
    monkeypatch.setattr(profiles.sys, "platform", "darwin")
    monkeypatch.setattr(profiles, "sysctl", {"machdep.cpu.brand_string": "Apple M4 Max"}.get)
    assert notch.profile_for("auto").name == "m4-max"


def test_a_misspelt_chip_is_an_error():
    with pytest.raises(ValueError, match="did you mean m4-max"):
        notch.profile_for("m4mx")
    assert (
        notch.profile_for("M2 Ultra").caveat == "The M2 Ultra has no figures, so the M3's are used."
    )


def test_a_standing_belongs_to_its_chip():
    m3, m4 = (notch.standing(MIB, notch.profile_for(chip)) for chip in ("m3", "m4"))
    assert m3 == notch.standing(MIB) != m4
    assert replace(m4, laps=2).time_us == 2 * m4.time_us != 2 * m3.time_us
