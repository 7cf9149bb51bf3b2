import pytest
from hypothesis import given

import tdtools
from tdtools import notch, testing

MIB = 1 << 20


def lanes(*sizes):
    return tuple(tdtools.Lane(core, 0, size) for core, size in enumerate(sizes))


@pytest.mark.parametrize(
    ("laps", "published"), [(1, 17.3), (2, 18.4), (4, 18.8), (6, 19.0), (8, 19.1)]
)
def test_the_model_gives_the_published_bandwidths(laps, published):
    microseconds = notch.standing(laps * MIB).time_us + notch.CALL_US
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
    values = {"kernel_dma.coeff_enable[0]": 1, "kernel_dma.coeff_size[0]": 0}
    values["kernel_dma.coeff_size[1]"] = MIB
    assert tdtools.lint(tdtools.load(tdtools.build_file("h15", [values]))) == []
