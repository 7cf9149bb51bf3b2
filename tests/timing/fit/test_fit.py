"""`tdtools fit` on real tables, on simulated sweeps, and on what misleads a fit."""

import random
import re
import statistics
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from fixtures.timings.simulate import MIB, as_csv, sweep, task_us
from tdtools import notch
from tdtools.timing.fit import fit as fit_csv
from tdtools.timing.shapes import sweep_shapes

ROOT = Path(__file__).parents[3]
SIMULATED = "fixtures/timings/simulated.csv"
ARTICLE = range(1536, 2561, 32)
EXACT = {"noise": 0, "outliers": 0, "drift": 0, "step": 0}


def fit(rows):
    return fit_csv(as_csv(rows).encode())


def slowed(rows, sizes, factor=3):
    return [(*row[:3], row[3] * (factor if row[1] in sizes else 1)) for row in rows]


def renamed(rows, series):
    return [(series, *row[1:]) for row in rows]


@pytest.mark.parametrize(
    ("chip", "verdict", "bandwidth"),
    [
        ("m3", "affected", 64),
        ("m4", "affected", 66),
        ("m4-max", "affected", 112),
        ("m2", "no dip", 56),
        ("m3-pro", "no dip", 61),
        ("m3-max", "no dip", 117),
        ("m5-pro", "no dip", 159),
        ("m5-max", "no dip", 150),
    ],
)
def test_real_tables(cli, corpus, chip, verdict, bandwidth):
    path = corpus / "timings" / f"{chip}.csv"
    result = cli("fit", path, "--format", "json")
    found = result.json
    assert (found["verdict"], result.status) == (verdict, verdict == "affected")
    assert found["bandwidth_gb_s"] == pytest.approx(bandwidth, rel=0.1)
    assert found["median_error"] < 0.08
    assert found["recovery_us_per_line"] is None  # no public table has a size on the slope
    assert found["points"] + len(found["left_out"]) == len(path.read_text().splitlines()) - 1


SQUARES = (256, 512, 1024, 2048, 3072, 4096)


@pytest.mark.parametrize(
    ("chip", "series", "verdict"),
    [
        ("m4-max", "sram_probe", "affected"),
        ("m4-max", "sram_bench", "affected"),
        ("m4-max", "sram_", "affected"),
        ("m5-max", "sram_bench", "no dip"),
        ("m2", "inmem_bench", "no dip"),
    ],
)
def test_six_square_sizes(corpus, chip, series, verdict):
    header, *rows = (corpus / "timings" / f"{chip}.csv").read_text().splitlines()
    rows = [row for row in rows if row.startswith(series) and int(row.split(",")[1]) in SQUARES]
    found = fit_csv("\n".join([header, *rows]).encode())
    assert found.verdict == verdict
    assert not [row for row in found.left_out if "outlier" in row.reason]


@pytest.mark.parametrize("noise", [0.02, 0.05, 0.1])
def test_noise_in_six_square_sizes_is_no_notch(noise):
    for seed in range(30):
        rows = sweep([n * n / 4096 for n in SQUARES], seed, noise=noise, outliers=0, period=None)
        squares = [("", n, n, row[3]) for n, row in zip(SQUARES, rows, strict=True)]
        assert fit(squares).verdict != "affected"


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("time", [200, 371, 440, 950])
@pytest.mark.parametrize(("factor", "verdict"), [(1.7, "affected"), (1.01, "no dip")])
def test_two_sizes_repeated(time, noise, factor, verdict):
    chance = random.Random(0)
    pairs = [(2016, time), (2048, time * factor)] * 20
    rows = [("", size, 4096, round(us * chance.gauss(1, noise), 1)) for size, us in pairs]
    assert fit(rows).verdict == verdict


def test_a_step_between_two_sizes_is_no_notch():
    assert fit(flat([2016, 2048] * 20, bandwidth=47.6, call=70, step=195)).verdict == "unknown"


def test_a_slow_call_does_not_hide_the_notch(corpus):
    found = fit_csv(corpus / "built/slow_call.csv")
    assert (found.verdict, found.periods) == ("affected", [MIB // 2, MIB])
    assert (found.call_us, found.bandwidth_gb_s) == pytest.approx((700, 66), rel=0.05)


@pytest.mark.parametrize("call", [700, 2000])
def test_slow_calls(call):
    steady = EXACT | {"noise": 0.01, "call": call}
    assert fit(sweep([*ARTICLE] * 10, lap=533, **steady)).periods == [MIB // 2, MIB]
    assert fit(flat([*ARTICLE] * 10, **steady)).verdict == "no dip"
    for seed in range(10):
        assert fit(sweep(ARTICLE, seed, call=call, lap=533)).verdict != "no dip"


@pytest.mark.parametrize("call", [110, 700, 2000])
@pytest.mark.parametrize("sizes", [[n * n // 4096 for n in SQUARES], [2016, 2048] * 20, ARTICLE])
def test_the_mildest_notch_on_a_fast_engine_is_never_no_dip(sizes, call):
    # A lap of 175 µs is 1.56 times the 112 µs that 16 MiB take at 150 GB/s.
    assert fit(sweep(sizes, call=call, bandwidth=150, lap=175, **EXACT)).verdict != "no dip"


@pytest.mark.parametrize(
    "chip", [{"bandwidth": 600}, {"bandwidth": 1e9, "call": 300}, {"bandwidth": 0.06, "call": 1e5}]
)
def test_a_bandwidth_beyond_any_engine(chip):
    found = fit(flat(range(1024, 6400, 256), **chip))
    assert (found.verdict, found.profile(), found.bandwidth_gb_s) == ("unknown", None, None)


@pytest.mark.parametrize("time", ["1e308", "1e-320", "1e9", "1", "5000"])
@pytest.mark.parametrize("outputs", [1, 4096, 1 << 20, 10**30])
def test_extreme_timings(cli, save, time, outputs):
    rows = [("", size, outputs, time) for size in (1, 1920, 2048, 4096, 5000, 1 << 20)]
    result = cli("fit", save(as_csv(rows), "t.csv"))
    assert (result.status, result.err) == (2, "")
    assert "left out" in result.out


def test_blank_rows_change_nothing():
    lines = (ROOT / SIMULATED).read_text().splitlines()
    tidy, spaced = (
        fit_csv("\n".join([*lines[:30], *[""] * blanks, *lines[30:]]).encode())
        for blanks in (0, 99)
    )
    assert replace(spaced, left_out=()) == replace(tidy, left_out=())


def test_the_published_m3_figures(corpus):
    found = fit_csv(corpus / "timings/m3.csv")
    assert found.period_bytes == MIB
    assert (found.lap_us, found.call_us) == (pytest.approx(866, 0.02), pytest.approx(110, 0.1))


def test_dips_at_2_and_8_mib_do_not_tell_the_period(corpus):
    found = fit_csv(corpus / "timings/m4-max.csv")
    assert (found.period_bytes, found.lap_us, found.periods) == (None, None, [MIB, 2 * MIB])
    assert 2048 in found.next_in_channels
    assert [row.line for row in found.left_out if "start" in row.reason][:5] == [2, 3, 4, 5, 6]
    assert found.profile().period_bytes == MIB
    assert "period_bytes" not in found.profile().measured


@pytest.mark.parametrize(
    "command",
    [
        ["lint", "fixtures/d2048.hwx"],
        ["diff", "fixtures/d2044.hwx", "fixtures/d2048.hwx"],
        ["plan", "fixtures/configs/llama-3.2-1b.json"],
    ],
)
def test_estimates_say_what_a_fitted_profile_rests_on(cli, corpus, tmp_path, command):
    cli("fit", corpus / "timings/m4-max.csv", "-o", tmp_path / "mine.toml")
    text = " ".join(cli(*command, "--chip", tmp_path / "mine.toml").out.split())
    assert "fitted to the single layers of m4-max.csv, and a whole model can lose more" in text
    assert "assumes a period of 1 MiB" in text


@pytest.mark.parametrize("mib", [0.5, 1, 2, 0.75])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_dense_sweeps(mib, is_shuffled):
    sizes = [*range(512, 12_400, 8)] * 4
    if is_shuffled:
        random.Random(0).shuffle(sizes)
    found = fit(sweep(sizes, seed=3, period=int(mib * MIB), lap=866 * mib, recovery=3.18 * mib))
    assert (found.verdict, found.period_bytes) == ("affected", mib * MIB)
    figures = found.bandwidth_gb_s, found.call_us, found.lap_us, found.recovery_us_per_line
    assert figures == pytest.approx((64.2, 110, 866 * mib, 3.18 * mib), rel=0.1)
    assert found.step == pytest.approx((120, 350), rel=0.15)


def test_one_steady_time_per_size_as_in_the_article():
    found = fit(sweep(ARTICLE, **EXACT | {"noise": 0.01}))
    assert (found.verdict, found.period_bytes) == ("affected", None)
    assert "rests on one row" in found.evidence
    assert 2048 in found.next_in_channels


def around_notches(period):
    centres = range(period // 512, 4 * period // 512 + 1, period // 512)
    slopes = [centre + by for centre in centres for by in range(-40, 41, 4)]
    return sorted({*range(512, centres[-1] + 513, 128), *slopes})


@pytest.mark.parametrize("seed", range(3))
def test_a_slope_that_is_cut_off_at_256_lines(seed):
    rows = sweep(around_notches(2 * MIB) * 3, seed, period=2 * MIB, lap=1732, cutoff=256)
    found = fit(rows)
    assert (found.lap_us, found.recovery_us_per_line) == pytest.approx((1732, 3.18), rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_step_that_most_sizes_are_beyond(seed):
    chip = {"period": 2 * MIB, "lap": 1732, "recovery": 6.36}
    found = fit(sweep(around_notches(2 * MIB) * 3, seed, call=70, step=195, **chip))
    assert (found.call_us, found.step.added_us) == pytest.approx((70, 195), rel=0.1)


def test_a_step_partway_through_the_run():
    sizes = random.Random(0).sample(range(1024, 6400, 16), 336)
    rows = sweep(sizes, step=0, drift=0)
    found = fit([*rows[:168], *((*row[:3], row[3] + 120) for row in rows[168:])])
    assert found.step == (pytest.approx(120, rel=0.15), None)


def test_repeats_show_the_drift():
    found = fit(sweep([*range(1024, 6400, 256)] * 20, drift=0.25, step=0))
    assert (found.bandwidth_gb_s, found.lap_us) == pytest.approx((64.2, 866), rel=0.04)


def test_standard_errors_match_the_real_ones():
    fits = [fit(sweep(range(1024, 6400, 16), seed)) for seed in range(12)]
    scores = [(each.lap_us / 866 - 1) / each.errors["lap_us"] for each in fits]
    assert 0.5 < statistics.pstdev(scores, 0) < 1.6


def test_a_period_that_is_not_round():
    found = fit(sweep(range(1024, 10_000, 8), period=1_294_400, lap=1070))
    assert found.period_bytes == pytest.approx(1_294_400, rel=0.001)


@pytest.mark.parametrize("seed", range(4))
def test_an_outlier_at_the_centre_of_a_notch(seed):
    rows = sweep(range(1024, 8700, 8), seed, period=2 * MIB, lap=1600, recovery=6, bandwidth=100)
    assert fit(slowed(rows, {8192}, 4)).lap_us == pytest.approx(1600, rel=0.15)


def test_sweeps_with_no_notch():
    spacings = [128, 256, 64, 192]
    verdicts = Counter(
        fit(sweep(range(1024, 6400, spacings[seed % 4]), seed, period=None)).verdict
        for seed in range(200)
    )
    assert verdicts["affected"] <= 1
    assert verdicts["no dip"] >= 185  # an outlier at the only multiple of a period leaves doubt


def flat(sizes, **options):
    return sweep(sizes, period=None, **EXACT | options)


TRAPS = {
    "a lone outlier among single calls": slowed(flat(ARTICLE, noise=0.05), {2048}),
    "one of two outliers": slowed(flat(ARTICLE), {2048, 2400}),
    "a lone outlier at 2 MiB": slowed(flat(range(1536, 5000, 64)), {4096}),
    "a lone outlier at the end": slowed(flat(range(1024, 4097, 512)), {4096}),
    "slow first sizes": slowed(flat(range(2048, 2200)), range(2048, 2060)),
    "two slow first sizes": slowed(flat([2048, 4096, 2560, 3584, 4608]), {2048, 4096}),
    "a large step": flat([1536, 2560, 4096, 8192], step=195, call=70),
    "heavy drift": flat([1536, 2560, 3584, 4608, 2048, 4096, 8192], drift=0.25),
    "a slower series": [
        *flat([1536, 2560, 3584, 4608]),
        *renamed(flat([2048, 4096, 6144, 8192], bandwidth=25, call=400), "other"),
    ],
    "a fast outlier": slowed(flat(range(1536, 2561, 8)), {2096}, 0.3),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_traps(trap):
    assert fit(TRAPS[trap]).verdict != "affected"


@pytest.mark.parametrize(("more", "verdict"), [([], "affected"), ([3072], "unknown")])
def test_a_notch_needs_odds_of_25_to_1(more, verdict):
    """A slow row gives 20 to 1, and one that starts the series 4 to 1.

    Periods of 0.5 and 1 MiB each start at 0.22, so together they reach 35 to 1. A fast row at
    1.5 MiB rules out the shorter, which leaves 18 to 1.
    """
    found = fit(slowed(flat([4096, 1536, 1792, 2048, 2304, 2560, 3584, 4608, *more]), {2048, 4096}))
    assert found.verdict == verdict
    assert ("chance could explain it" in found.evidence) == (verdict == "unknown")


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("device", "CPU", "ran on the CPU"),
        ("device", "gpu", "ran on the GPU"),
        ("device", "unknown", 'device is "unknown"'),
        ("rows", "1024", "1,024 rows"),
        ("bits", "8", "8-bit"),
    ],
)
def test_rows_that_cannot_show_the_notch(column, value, reason):
    rows = sweep(range(1024, 6400, 256), **EXACT)
    lines = [f"{d},{n},{time},{'' if d % 2048 else value}" for _, d, n, time in rows]
    found = fit_csv("\n".join([f"in_channels,out_channels,time_us,{column}", *lines]).encode())
    assert found.verdict == "unknown"
    assert [row.line for row in found.left_out if reason in row.reason] == [6, 14, 22]


@pytest.mark.parametrize("period", [None, MIB, MIB // 2])
@pytest.mark.parametrize(
    "sizes", [range(1100, 8000, 700), [2048, 4096, 8192], [2048], range(64, 900, 64)]
)
def test_sizes_that_cannot_tell(sizes, period):
    found = fit(sweep(sizes, period=period, **EXACT))
    assert (found.verdict, found.period_bytes, found.lap_us) == ("unknown", None, None)
    settled = fit(sweep(found.next_in_channels * 3, period=period, **EXACT))
    assert settled.verdict == ("affected" if period else "no dip")


def test_sizes_all_on_the_notch_give_no_bandwidth():
    assert fit(sweep([2048, 4096, 8192], **EXACT)).bandwidth_gb_s is None


@pytest.mark.parametrize("period", [MIB // 2, MIB])
def test_the_suggested_sizes_tell_the_rest(period):
    first = sweep([*range(1536, 2561, 32)] * 5, period=period, noise=0.02)
    found = fit(first)
    assert (found.verdict, found.periods) == ("affected", [MIB // 2, MIB])
    assert found.recovery_us_per_line is None
    more = sweep(found.next_in_channels * 5, period=period, noise=0.02, step=0)
    found = fit(first + renamed(more, "second"))
    assert found.period_bytes == period
    assert found.recovery_us_per_line == pytest.approx(3.18, rel=0.15)


@pytest.mark.parametrize("mib", [0.5, 1, 2])
def test_the_usual_sizes_of_bench_tell_the_period(mib):
    sizes = [shape.inputs for shape in sweep_shapes(None, 4096)] * 40
    found = fit(sweep(sizes, period=int(mib * MIB), lap=866 * mib, recovery=3.18 * mib))
    assert (found.period_bytes, found.lap_us) == (mib * MIB, pytest.approx(866 * mib, rel=0.1))


def test_offsets_between_series_do_not_hide_a_notch():
    quick = sweep(range(1536, 4700, 512), **EXACT)
    slow = renamed(sweep(range(3584, 8800, 512), call=250, **EXACT), "slow")
    found = fit(quick + slow)
    assert found.period_bytes == MIB
    assert (found.bandwidth_gb_s, found.lap_us) == pytest.approx((64.2, 866), rel=0.1)


def test_a_profile_for_chip(cli, tmp_path):
    path = tmp_path / "mine.toml"
    assert cli("fit", SIMULATED, "-o", path).status == 1
    profile = notch.profile_for(path)
    assert (profile.name, profile.verdict) == ("simulated", "affected")
    for lane in (MIB, MIB + 4096, 3 * MIB // 2):
        assert notch.standing(lane, profile).time_us == pytest.approx(task_us(lane), rel=0.05)
    linted = cli("lint", "fixtures/d2048.hwx", "--chip", path, "--format", "json")
    assert linted.json["estimates_for"] == "simulated"
    assert 'on the chip "simulated"' in cli("lint", "fixtures/d2048.hwx", "--chip", path).out


def test_no_dip_is_reported_unaffected(cli, save, tmp_path):
    table, path = save(as_csv(flat(range(1024, 5000, 256))), "t.csv"), tmp_path / "mine.toml"
    assert cli("fit", table, "-o", path).status == 0
    profile = notch.profile_for(path)
    assert (profile.verdict, profile.lap_us) == ("reported unaffected", None)
    assert profile.bandwidth_gb_s == pytest.approx(64.2, rel=0.01)


def test_an_unknown_verdict_writes_no_profile(cli, save, tmp_path):
    result = cli("fit", save(as_csv(flat([3000])), "t.csv"), "-o", tmp_path / "mine.toml")
    assert (result.status, (tmp_path / "mine.toml").exists()) == (2, False)
    assert "tdtools bench --sweep 1920,2048,2176" in result.out
    assert "was not written" in result.err


def test_the_input_is_never_overwritten(cli, save):
    text = (ROOT / SIMULATED).read_text()
    table = save(text, "t.csv")
    assert cli("fit", table, "-o", table).status == 2
    assert table.read_text() == text


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("is_piped", [False, True])
def test_standard_input_is_never_overwritten(save, link, is_piped):
    data = (ROOT / SIMULATED).read_bytes()
    target = table = save(data, "t.csv")
    if link:
        link(target := table.with_name("other"), table)
    command = [sys.executable, "-m", "tdtools", "fit", "-", "-o", target]
    with table.open("rb") as file:
        source = {"input": data} if is_piped else {"stdin": file}
        done = subprocess.run(command, capture_output=True, cwd=ROOT, **source)
    assert (done.returncode, target.read_bytes()) == (2, data)
    assert b"give the output another name" in done.stderr


@pytest.mark.parametrize("target", ["/", ".", ""])
def test_a_folder_as_the_output(cli, target):
    result = cli("fit", SIMULATED, "-o", target)
    assert (result.status, "not a regular file" in result.err) == (2, True)


def test_the_page(cli, save):
    rows = renamed(sweep(range(1024, 6400, 256), **EXACT), "<script>x")
    page = cli("fit", save(as_csv(rows), "t.csv"), "--format", "html").out
    assert len(re.findall(r'<circle class="on"[^>]*><title>', page)) == 3
    assert page.count("<title>&lt;script&gt;x") == len(rows)
    assert "<polyline" in page
    assert "<script" not in page


@pytest.mark.parametrize("output", ["text", "json", "html"])
def test_a_table_with_no_usable_row(cli, save, output):
    table = save("in_channels,out_channels,time_us,device\n2048,4096,900,cpu\n", "t.csv")
    result = cli("fit", table, "--format", output)
    assert (result.status, result.err) == (2, "")
    assert "ran on the CPU" in result.out


def test_without_scipy():
    script = (
        "import sys; sys.modules['numpy'] = sys.modules['scipy'] = None\n"
        "from tdtools.cli.main import run\n"
        f"assert run(['--help']) == 0; sys.exit(run(['fit', '{SIMULATED}']))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install '.[fit]'" in done.stderr
