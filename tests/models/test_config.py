"""config.json as it really comes."""

import json
from pathlib import Path

import pytest

import tdtools

CONFIGS = Path(__file__).parents[2] / "fixtures" / "configs"
LLAMA = json.loads((CONFIGS / "llama-3.2-1b.json").read_text())


def without(*keys):
    return {key: value for key, value in LLAMA.items() if key not in keys}


@pytest.fixture
def shapes(cli, save):
    def read(config):
        path = save(json.dumps(config) if isinstance(config, dict) else config, "config.json")
        layers = cli("plan", path.parent, "--format", "json").json["layers"]
        return {each["name"]: (each["in_channels"], each["out_channels"]) for each in layers}

    return read


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        without("head_dim"),
        LLAMA | {"head_dim": None, "text_config": None, "num_experts": None},
        LLAMA | {"hidden_size": 2048.0},
        {"model_type": "llava", "hidden_size": 1024, "text_config": LLAMA},
        {"model_type": "llava", "text_config": without("model_type")},
        LLAMA | {"architectures": None, "per_layer_config": {"3": {"sliding_window": 8}}},
        *(json.dumps(LLAMA).encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        json.dumps(LLAMA | {"by": "Zoë"}, ensure_ascii=False).encode(),
    ],
    ids=lambda config: type(config).__name__,
)
def test_llama_however_it_is_written(shapes, config):
    assert shapes(config) == {
        "q_proj": (2048, 2048),
        "k_proj": (2048, 512),
        "v_proj": (2048, 512),
        "o_proj": (2048, 2048),
        "gate_proj": (2048, 8192),
        "up_proj": (2048, 8192),
        "down_proj": (8192, 2048),
        "lm_head": (2048, 128256),
    }


@pytest.mark.parametrize(
    ("config", "name", "shape"),
    [
        (without("num_key_value_heads"), "k_proj", (2048, 2048)),
        (LLAMA | {"model_type": "mistral", "num_key_value_heads": None}, "k_proj", (2048, 2048)),
        (without("num_key_value_heads") | {"model_type": "mistral"}, "k_proj", (2048, 512)),
        (without("head_dim") | {"model_type": "qwen3"}, "o_proj", (4096, 2048)),
        (without("head_dim") | {"model_type": "gemma2"}, "q_proj", (2048, 8192)),
        (without("num_key_value_heads") | {"model_type": "gemma"}, "k_proj", (2048, 1024)),
        (
            without("num_key_value_heads") | {"model_type": "qwen2", "num_attention_heads": 64},
            "k_proj",
            (2048, 2048),
        ),
        ({"vocab_size": 9, "text_config": without("vocab_size")}, "lm_head", (2048, 32000)),
        (
            {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}},
            "up_proj",
            (4096, 11008),
        ),
        (LLAMA | {"model_type": "phi3"}, "qkv_proj", (2048, 3072)),
        (LLAMA | {"model_type": "phi3"}, "gate_up_proj", (2048, 16384)),
    ],
)
def test_what_differs_by_family(shapes, config, name, shape):
    assert shapes(config)[name] == shape


@pytest.mark.parametrize("name", ["LlamaModel", "LlamaForSequenceClassification"])
def test_an_encoder_or_a_classifier_has_no_head(shapes, name):
    assert shapes(LLAMA).keys() - shapes(LLAMA | {"architectures": [name]}).keys() == {"lm_head"}


def test_blocks_may_differ(cli, save):
    narrow = {"intermediate_size": 4096}
    path = save(json.dumps(LLAMA | {"per_layer_config": {"00": narrow, "15": narrow}}), "c.json")
    layers = cli("plan", path, "--format", "json").json["layers"]
    found = [(each["out_channels"], each["count"]) for each in layers if each["name"] == "up_proj"]
    assert found == [(8192, 14), (4096, 2)]


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "to 4 bits with awq"),
        ({"quantization": {"group_size": 64, "bits": 6}}, "to 6 bits"),
        ({"quantization_config": {"quant_method": "fp8"}}, "with fp8"),
    ],
)
def test_quantisation_is_mentioned(cli, save, block, words):
    assert f"quantised {words}" in cli("plan", save(json.dumps(LLAMA | block), "c.json")).out


def head_of(config, **options):
    return [each for each in tdtools.plan(config, **options).layers if each.name == "lm_head"]


def test_a_head_that_only_some_converters_cut_badly_is_a_warning(cli):
    """Gemma 3 4B's lanes are 320 lines past 80 MiB whole, but 80 lines past 5 MiB in 16 shards."""
    gemma = CONFIGS / "gemma-3-4b.json"
    (head,) = head_of(gemma)
    assert head.severity == "warning"
    assert "in 8 shards, in 16 shards and in tiles of 16,384, and clear whole" in head.notes[0]
    options = [], ["--lm-head-shards", 1], ["--lm-head-shards", 16]
    assert [cli("plan", gemma, *more).status for more in options] == [1, 0, 1]


@pytest.mark.parametrize(
    ("width", "vocabulary", "severity"),
    [
        (1152, 262_144, "warning"),  # Gemma 3 1B: 36 MiB whole, and 4.5 or 2.25 MiB in parts
        (2048, 32_768, "warning"),  # 8, 1, 0.5 and 4 MiB
        (2048, 128_256, "note"),  # only tiles, which ANEMLL does not make
        (576, 49_152, None),  # 3.375 MiB, less than half of one, and 1.125 MiB
    ],
)
def test_a_head_is_tried_in_the_usual_cuts(save, width, vocabulary, severity):
    config = save(json.dumps(LLAMA | {"hidden_size": width, "vocab_size": vocabulary}), "c.json")
    assert [head.severity for head in head_of(config)] == [severity]
    assert ("lm_head_shards" in " ".join(tdtools.plan(config).notes)) == bool(severity)


def test_a_lane_past_8_mib_is_a_warning_with_no_loss():
    (confirmed,), (larger,) = (
        tdtools.plan(in_channels=size, out_channels=size).layers for size in (8192, 12288)
    )
    assert confirmed.severity == "error" and confirmed.lost_us
    assert (larger.severity, larger.lost_us) == ("warning", 0) and "8 MiB" in larger.notes[0]


def test_assumptions_are_stated(cli, golden):
    golden(
        "plan_gemma", cli("plan", "fixtures/configs/gemma-3-4b.json", "--lm-head-shards", 16).out
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"model_type": "mixtral", "num_local_experts": 8}, "mixtral is a mixture of"),
        (LLAMA | {"num_experts": 64}, "llama is a mixture of experts"),
        ({"text_config": LLAMA | {"model_type": "llama4_text", "num_local_experts": 16}}, "llama4"),
        (LLAMA | {"model_type": "gpt_neox"}, "cannot derive the layers of gpt_neox"),
        (
            {"model_type": "gpt2", "n_embd": 768},
            "gpt2 from a config; pass the model's .safetensors",
        ),
        (LLAMA | {"per_layer_config": {"16": {}}}, "names layer 16, of 0 to 15"),
        (LLAMA | {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "changes the parts of layer 1"),
        (LLAMA | {"per_layer_config": [1]}, "per_layer_config must map"),
        (
            without("num_key_value_heads") | {"model_type": "qwen2", "num_attention_heads": 14},
            "qwen2's default does not divide",
        ),
        (LLAMA | {"model_type": ["llama"]}, "cannot derive"),
        (without("model_type"), "no model_type"),
        ({"model_type": "llama", "tokenizer_class": "Llama"}, "holds no dimensions; pass the"),
        ({}, "holds no dimensions"),
        (without("intermediate_size", "vocab_size"), "no intermediate_size and vocab_size"),
        (LLAMA | {"hidden_size": None}, "gives no hidden_size"),
        *(
            (LLAMA | {"hidden_size": value}, "hidden_size must be a whole number")
            for value in (0, -1, 2.5, True, "2048", [2048], 10**400, float("nan"))
        ),
        (without("head_dim") | {"num_attention_heads": 24}, "24 heads do not divide"),
        (LLAMA | {"num_key_value_heads": 5}, "must divide"),
        ("[1]", "no JSON object"),
        ('{"hidden_size": ', "line 1 column 17"),
        ("", "the file is empty"),
        ('{"by": "Zoë"}'.encode("latin-1"), "line 1 is not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_derived_is_refused(cli, save, config, cause):
    path = save(json.dumps(config) if isinstance(config, dict) else config, "config.json")
    result = cli("plan", path)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert f"{path}: " in result.err and cause in result.err
