"""`tdtools plan` on shapes and configs, and the published figures that it must reproduce."""

import csv
import json

import pytest

from tdtools.models.plan import plan

LLAMA, QWEN = "fixtures/configs/llama-3.2-1b.json", "fixtures/configs/qwen3-8b.json"


@pytest.fixture
def plans(cli, corpus, save):
    """Each row of the table of language models, with its plan."""
    table = corpus.parent / "llm_shapes.tsv"
    if not table.exists():
        pytest.skip("there is no llm_shapes.tsv beside TDTOOLS_CORPUS")

    def run(bits):
        for row in csv.DictReader(table.read_text().splitlines(), delimiter="\t"):
            config = {key: int(text) if text.isdigit() else text for key, text in row.items()}
            options = "--bits", bits, "--lm-head-shards", row["lm_head_shards"], "--format", "json"
            yield row, cli("plan", save(json.dumps(config), "config.json"), *options)

    return run


def test_the_table_of_language_models(plans):
    results = list(plans(16))
    for row, result in results:
        layers = [each for each in result.json["layers"] if each["severity"]]
        on = [f"{e['name']}={e['laps']}" for e in layers if not e["distance_lines"]]
        near = [
            f"{e['name']}={e['laps']}{e['distance_lines']:+}" for e in layers if e["distance_lines"]
        ]
        assert (" ".join(on) or "-", " ".join(near) or "-") == (
            row["fp16_on_notch"],
            row["fp16_near_notch"],
        )
        assert result.status == bool(on)
    assert (len(results), sum(result.status for _, result in results)) == (16, 7)


@pytest.mark.parametrize(("bits", "expected"), [(8, 5), (6, 0), (4, 0)])
def test_fewer_are_on_the_notch_when_quantised(plans, bits, expected):
    results = [result.json for _, result in plans(bits)]
    assert sum(any(not e["distance_lines"] for e in each["layers"]) for each in results) == expected
    assert all(each["tokens_per_second"] is None for each in results)


@pytest.mark.parametrize(
    ("config", "shards", "speed"),
    [(LLAMA, 8, {"now": 10.4, "split": 26.0}), (QWEN, 16, {"now": 1.40, "split": 4.24})],
)
def test_tokens_per_second(cli, config, shards, speed):
    result = cli("plan", config, "--lm-head-shards", shards, "--format", "json")
    assert result.json["tokens_per_second"] == speed


@pytest.mark.parametrize(
    ("config", "modelled", "measured"),
    [(LLAMA, 26.0, (10.0, 24.3)), (QWEN, 3.10, (1.36, 2.97))],
)
def test_within_7_percent_of_the_published_speeds(pytestconfig, config, modelled, measured):
    """Eileen Yoon split the feed-forward layers only."""
    result = plan(pytestconfig.rootpath / config)
    split_us = sum(
        each.count * (each.time_us if each.name in ("q_proj", "o_proj") else each.split_us)
        for each in result.layers
    )
    assert 1e6 / split_us == pytest.approx(modelled, rel=0.002)
    assert (result.tokens_per_second.now, 1e6 / split_us) == pytest.approx(measured, rel=0.07)


def test_the_json_of_a_shape(cli):
    result = cli("plan", "--in", 2048, "--out", 8192, "--format", "json")
    assert result.status == 1
    assert result.json == {
        "format_version": 1,
        "estimates_for": "m3",
        "errors": [],
        "notes": [],
        "layers": [
            {
                "name": "layer",
                "weight": None,
                "rows": 1,
                "path": None,
                "count": 1,
                "in_channels": 2048,
                "out_channels": 8192,
                "bits": 16,
                "kernel_area": 1,
                "lane_bytes": 2097152,
                "laps": 2,
                "distance_lines": 0,
                "severity": "error",
                "lost_us": 1209,
                "verdict": "split",
                "reason": None,
                "notes": [],
                "split": {"axis": "out", "pieces": [2816, 2816, 2560]},
            }
        ],
        "streaming_us": {"now": 1732, "split": 523},
        "tokens_per_second": None,
    }


@pytest.mark.parametrize(
    ("inputs", "severity", "verdict", "status"),
    [  # At 4096 outputs, a channel is 8 lines.
        (2048, "error", "split", 1),
        (2044, "error", "split", 1),
        (2064, "warning", "split", 1),
        (2076, "note", "clear", 0),
        (2016, None, "clear", 0),
    ],
)
def test_a_layer_with_no_loss_is_left_alone(cli, inputs, severity, verdict, status):
    result = cli("plan", "--in", inputs, "--out", 4096, "--format", "json")
    (layer,) = result.json["layers"]
    assert (layer["severity"], layer["verdict"], result.status) == (severity, verdict, status)
    assert (layer["split"] is None) == (verdict == "clear")


def test_an_unsplittable_layer_points_to_the_other_axis(cli):
    result = cli("plan", "--in", 1 << 19, "--out", 16, "--format", "json")
    (layer,) = result.json["layers"]
    assert (result.status, layer["verdict"], layer["split"]) == (1, "unsplittable", None)
    assert "--axis in" in layer["reason"]


def test_uneven_shards(cli):
    result = cli("plan", "--in", 64, "--out", 1003, "--lm-head-shards", 4, "--format", "json")
    assert [(e["count"], e["out_channels"]) for e in result.json["layers"]] == [(3, 251), (1, 250)]


def test_what_users_read(cli, golden):
    golden("plan_llama", cli("plan", LLAMA, "--lm-head-shards", 8).out)
    golden("plan_4_bits", cli("plan", "--in", 4096, "--out", 8192, "--bits", 4, "--axis", "in").out)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "pass one of"),
        (["--in", 8], "both --in and --out"),
        ([LLAMA, "--in", 8, "--out", 8], "pass one of"),
        (["--in", 0, "--out", 8], "--in: must be an integer from 1"),
        (["--in", 8, "--out", 10**400], "--out: must be an integer from 1"),
        ([LLAMA, "--lm-head-shards", 200_000], "cannot cut 128256 output channels"),
        (["a.mlpackage", "--bits", 4], "a package holds its own"),
        ([LLAMA, "--lm-head-shards", 2, "--lm-head-tile", 64], "not both"),
        ([LLAMA, "--rows", 0], "--rows: must be an integer from 1"),
        ([LLAMA, "--only", "gate"], "--only names no layer with 'gate'; did you mean '*gate*'?"),
        (["schemas"], "has no Core ML model"),
        (["fixtures/mlp.hwx"], "run `tdtools lint`"),
        (["absent.json"], "No such file"),
    ],
)
def test_mistakes(cli, arguments, cause):
    result = cli("plan", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


@pytest.mark.parametrize("chip", ["m4", "m4-max"])
def test_whole_models_on_the_m4_and_the_m4_max(pytestconfig, save, chip):
    """ANEForge's decoder has 8 layers of 2048 and 8192, no grouping, and 32,000 tokens."""
    config = json.loads((pytestconfig.rootpath / LLAMA).read_text())
    config |= {"num_hidden_layers": 8, "num_key_value_heads": 32, "vocab_size": 32000}
    result = plan(save(json.dumps(config), "config.json"), chip=chip)
    assert sum(16 * each.lane_bytes * each.count for each in result.layers) == 1_204_813_824
    measured_ms = {"m4": 43.1, "m4-max": 40.1}[chip]
    assert 1000 / result.tokens_per_second.now == pytest.approx(measured_ms, rel=0.1)


def test_llama_without_its_head_on_the_m4(pytestconfig):
    """stablehlo-coreml measured 76.12 ms per token, and 31.65 ms once split."""
    result = plan(pytestconfig.rootpath / LLAMA, chip="m4", ignore="lm_head")
    assert sum(16 * each.lane_bytes * each.count for each in result.layers) == 1_946_157_056
    assert result.streaming_us == pytest.approx((76_120, 31_650), rel=0.1)
    assert result.tokens_per_second is None


def test_a_chip_changes_the_wording(cli):
    assert "tokens per second on an M4 Max" in cli("plan", LLAMA, "--chip", "m4-max").out
    unknown = cli("plan", LLAMA, "--chip", "m4-pro")
    assert "The M4 Pro has no figures" in " ".join(unknown.out.split()) and unknown.status == 1
    assert cli("plan", LLAMA, "--chip", "m4", "--format", "json").json["estimates_for"] == "m4"


def test_a_head_in_tiles():
    layers = plan(in_channels=1024, out_channels=151_936, lm_head_tile=16_384).layers
    assert [(each.count, each.out_channels, each.severity) for each in layers] == [
        (9, 16_384, "error"),
        (1, 4480, None),
    ]


def test_pieces_stay_within_the_limits():
    (layer,) = plan(in_channels=2048, out_channels=262_144).layers
    assert sum(layer.pieces) == 262_144 and max(layer.pieces) <= 65_536


INPUT_LIMITS = pytest.mark.parametrize(("chip", "limit"), [("m3", 16_384), ("m4", 65_536)])


def planned(inputs, outputs, **options):
    (layer,) = plan(in_channels=inputs, out_channels=outputs, **options).layers
    return layer


@INPUT_LIMITS
def test_a_layer_with_the_most_inputs_stays_on_the_engine(chip, limit):
    at, past = (planned(inputs, 64, chip=chip) for inputs in (limit, limit + 1))
    assert (at.severity, at.notes) == (None, ()) and at.time_us > 0
    assert (past.severity, past.time_us) == ("note", None)


@INPUT_LIMITS
def test_a_piece_may_have_the_most_inputs(chip, limit):
    """With 16 outputs, no lane is anywhere near 1 MiB, so only the limit calls for a cut."""
    at, past = (
        planned(inputs, 16, chip=chip, axis="in", only="*").pieces
        for inputs in (2 * limit, 2 * limit + 256)
    )
    assert (at, len(past)) == ((limit, limit), 3)


@INPUT_LIMITS
def test_the_outputs_are_cut_only_if_the_inputs_are_within_the_limit(chip, limit):
    outputs = 16 * (1 << 20) // (2 * limit)  # lanes of 1 MiB
    at, past = (planned(inputs, outputs, chip=chip) for inputs in (limit, limit + 1))
    assert (at.pieces, past.pieces) == ((outputs // 2, outputs // 2), None)
    assert f"more than {limit:,} input channels" in past.reason


@pytest.mark.parametrize(("inputs", "is_suggested"), [(16_384, True), (16_385, False)])
def test_the_other_axis_is_suggested_only_if_its_pieces_would_fit(inputs, is_suggested):
    reason = planned(inputs, 131_072, axis="in", only="*").reason
    assert "more than 65,536 output channels" in reason
    assert ("try `axis='out'`" in reason) == is_suggested


def test_a_layer_or_a_piece_may_have_the_most_outputs():
    assert [bool(planned(64, outputs).notes) for outputs in (65_536, 65_537)] == [False, True]
    assert planned(64, 131_072).pieces == (65_536, 65_536)
    pieces = [planned(128, outputs, axis="in").pieces for outputs in (65_536, 65_537)]
    assert pieces == [(64, 64), None]


def test_a_layer_that_leaves_the_engine_has_no_time(cli):
    arguments = "plan", "--in", 17_408, "--out", 5120
    assert "Estimated" not in (text := cli(*arguments).out) and "16,384 inputs" in text
    assert "Estimated" in (text := cli(*arguments, "--chip", "m4").out) and "16,384" not in text
    (layer,) = plan(in_channels=17_408, out_channels=5120, axis="in", only="*").layers
    assert layer.pieces == (8704, 8704)


def test_rows_of_a_config(pytestconfig):
    result = plan(pytestconfig.rootpath / LLAMA, rows=512)
    assert (result.counts["note"], result.fails, result.tokens_per_second) == (48, False, None)


def test_4_bits_may_be_widened(pytestconfig):
    result = plan(pytestconfig.rootpath / LLAMA, bits=4, lm_head_shards=8)
    (note,) = result.notes
    assert note.startswith("gate_proj, up_proj") and "widens" in note and not result.fails
    assert not plan(pytestconfig.rootpath / LLAMA, bits=4, lm_head_shards=8, chip="m4").notes


@pytest.mark.parametrize(
    ("shape", "remark"),
    [
        ([17_408, 5120, 16], "16,384 inputs"),
        ([1024, 151_936, 16], "65,536 outputs"),
        ([2048, 8192, 4], "widens"),
    ],
)
def test_a_shape_that_is_at_risk_is_a_note(cli, shape, remark):
    arguments = "--in", shape[0], "--out", shape[1], "--bits", shape[2], "--format", "json"
    result = cli("plan", *arguments)
    (layer,) = result.json["layers"]
    assert (result.status, layer["severity"], layer["verdict"]) == (0, "note", "clear")
    assert remark in layer["notes"][0] and "`" not in layer["notes"][0]


def test_a_config_keeps_its_severities_and_its_layers_carry_the_remarks(cli):
    layers = cli("plan", LLAMA, "--bits", 4, "--lm-head-shards", 1, "--format=json").json["layers"]
    assert not any(layer["severity"] for layer in layers)
    remarked = [layer["name"] for layer in layers if layer["notes"]]
    assert remarked == ["gate_proj", "up_proj", "down_proj", "lm_head"]


def test_ignoring_every_layer_is_not_called_clear(cli):
    assert "No layer is left to check." in cli("plan", LLAMA, "--ignore", "*").out
