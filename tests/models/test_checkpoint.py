"""Layers from .safetensors headers."""

import json
from collections import Counter

import pytest

from tdtools import plan
from tdtools.errors import FormatError
from tdtools.models import checkpoint, config

ARCHITECTURES = [
    *("bert-large", "gemma3-1b", "gpt2", "llama3.2-1b", "llava", "phi", "qwen3-reranker"),
    *("qwen3_5_text", "qwen3_moe", "whisper-large-v3"),
]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def read(save, header):
    """Returns the model in a file of tensors, with any keywords in a config.json beside it."""

    def run(tensors, framework="pt", **settings):
        if settings:
            save(json.dumps(settings), "config.json")
        return checkpoint.read(save(header(tensors, framework), "model.safetensors"))

    return run


@pytest.fixture
def real(corpus, save, header):
    """Saves one of the corpus's architectures in two shards, and returns the index and answer."""

    def write(name):
        sample = json.loads((corpus / "checkpoints" / f"{name}.json").read_text())
        tensors = [
            (pattern.format(*index if isinstance(index, list) else [index]), shape)
            for pattern, shape, indices in sample["tensors"]
            for index in indices
        ]
        files = {}
        for number, shard in enumerate(SHARDS):
            save(header(dict(tensors[number::2])), shard)
            files |= dict.fromkeys(dict(tensors[number::2]), shard)
        save(json.dumps(sample["config"]), "config.json")
        index = save(json.dumps({"weight_map": files}), "model.safetensors.index.json")
        return index, sample["linear"]

    return write


def shapes(model):
    return {layer.name: (*layer.shape[:2], layer.number) for layer in model.layers}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_dense_layers_are_those_of_transformers(real, name):
    index, linear = real(name)
    model = checkpoint.read(index)
    found = Counter()
    for layer in model.layers:
        if layer.shape.kernel_area == 1 and "experts" not in layer.name:
            found[layer.shape[:2]] += layer.number
    assert sorted([*shape, number] for shape, number in found.items()) == linear
    assert not model.unsized
    is_decoder = name in ("gemma3-1b", "gpt2", "llama3.2-1b", "llava", "phi", "qwen3_5_text")
    assert model.has_token_rate == is_decoder


def test_a_further_tower_keeps_its_severity_but_is_not_in_the_rate(real, header):
    index, _ = real("gemma3-1b")
    files = json.loads(index.read_text())["weight_map"] | {"vision.fc.weight": "vision.safetensors"}
    index.write_text(json.dumps({"weight_map": files}))
    index.with_name("vision.safetensors").write_bytes(header({"vision.fc.weight": [4096, 2048]}))
    paths = index.parent, index.with_name("config.json"), index
    folder, alone, headers = (plan(path, lm_head_shards=16) for path in paths)
    assert alone.tokens_per_second and folder.tokens_per_second == alone.tokens_per_second
    assert (folder.layers[-1].name, folder.layers[-1].severity) == ("vision_fc", "error")
    assert (alone.fails, folder.fails, headers.fails) == (False, True, True)


@pytest.mark.parametrize("name", ["llama3.2-1b", "gemma3-1b"])
def test_a_checkpoint_agrees_with_its_config(real, name):
    index, _ = real(name)
    model = checkpoint.read(index)
    unnamed = [layer._replace(weight=None) for layer in model.layers]
    assert unnamed == config.read(index.with_name("config.json")).layers and not model.notes
    assert model.layers[0].weight == "model.layers.*.self_attn.q_proj.weight"


@pytest.mark.parametrize("key", ["intermediate_size", "vocab_size", "num_hidden_layers"])
def test_tensors_outrank_a_config_that_contradicts_them(real, key):
    index, _ = real("llama3.2-1b")
    truth, path = checkpoint.read(index), index.with_name("config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: 1000}))
    model = checkpoint.read(index)
    assert sorted(shapes(model).values()) == sorted(shapes(truth).values())
    assert "differ from what config.json describes" in model.notes[0]


def test_a_config_does_not_stand_in_for_a_damaged_shard(real, cli):
    folder = real("gemma3-1b")[0].parent
    (folder / SHARDS[0]).write_text(LFS_POINTER)
    result = cli("plan", folder)
    assert result.status == 2 and "git lfs pull" in result.err


@pytest.mark.parametrize(
    "name",
    [
        *("attn.W_query", "attn.W_query.weight", "mlp.upscale_weight", "unembed.weight"),
        *("token_mixer.weight", "embed_gate.weight", "mlp.shared.weight", "h.0.w.weight"),
        *("compose.weight", "member.weight", "mix_tokens.weight", "ada_norm.weight"),
        *("mask_weights", "lstm.weight_ih_l0", "gru.weight_hh_l1_reverse", "lstm.Wx"),
    ],
)
def test_a_layer_on_the_notch_is_found_under_any_name(save, header, name):
    (layer,) = plan(save(header({name: [4096, 2048]}), "model.safetensors")).layers
    assert (layer.in_channels, layer.out_channels, layer.severity) == (2048, 4096, "error")


@pytest.mark.parametrize("name", ["attn.query", "transpose", "scale_mixer", "norm.mixing"])
def test_a_large_tensor_of_unknown_use_is_not_checked(cli, save, header, name):
    result = cli("plan", save(header({name: [4096, 2048]}), "model.safetensors"))
    assert result.status == 2 and f"{name} was not checked" in result.err


def test_recurrent_weights_are_dense_layers_by_assumption(read):
    model = read({"rnn.weight_ih_l0": [256, 40], "rnn.weight_hh_l0": [256, 64]})
    assert shapes(model) == {"rnn_weight_ih_l0": (40, 256, 1), "rnn_weight_hh_l0": (64, 256, 1)}
    assert not model.unsized and "assumed" in model.notes[0]


def test_a_bias_shows_that_a_convolution_is_transposed(read):
    model = read({"a.weight": [2048, 1024, 4], "a.bias": [1024]})
    assert shapes(model) == {"a": (2048, 1024, 1)}


@pytest.mark.parametrize("own", [{"bits": 6, "group_size": 32}, True, None])
def test_mlx_weights_are_unpacked(read, own):
    packed, groups = (48, 8) if isinstance(own, dict) else (32, 4)
    tensors = {"wte.weight": ("U32", [500, 32]), "wte.scales": [500, 4], "wte.biases": [500, 4]}
    tensors |= {"a.weight": ("U32", [96, packed]), "a.scales": [96, groups]}
    block = {"bits": 4, "group_size": 64} | ({"a": own} if own else {})
    model = read(tensors, "mlx", quantization=block, architectures=["XForCausalLM"])
    assert (shapes(model), model.unsized) == ({"a": (256, 96, 1), "lm_head": (256, 500, 1)}, [])
    assert read(tensors, "mlx", quantization={"bits": 8, "group_size": 64}).unsized


@pytest.mark.parametrize(
    "tensors",
    [
        {"qweight": ("I32", [8, 256]), "qzeros": ("I32", [2, 32]), "scales": [2, 256]},
        {"qweight": ("I32", [64, 32]), "qzeros": ("I32", [2, 32]), "scales": [2, 256]},
        {"weight": ("U8", [8192, 1]), "weight.absmax": [256]},
        {"weight_packed": ("I32", [256, 8]), "weight_scale": [256, 2]},
    ],
    ids=["gptq", "awq", "bitsandbytes", "compressed-tensors"],
)
def test_a_config_gives_the_shapes_of_packed_weights(read, tensors):
    tensors = {f"up_proj.{name}": tensor for name, tensor in tensors.items()}
    llama = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 9}
    llama |= {"num_hidden_layers": 1, "quantization_config": {"bits": 4}}
    model = read(tensors, **llama, intermediate_size=256)
    assert (shapes(model), model.unsized) == ({"up_proj": (64, 256, 1)}, [])
    contradicted = read(tensors, **llama, intermediate_size=512)
    assert contradicted.unsized or contradicted.layers == model.layers


def test_layers_are_grouped_and_named_by_their_weights(read):
    tensors = {f"model.layers.{i}.mlp.gate_proj.weight": [96, 32] for i in range(12)}
    tensors |= {f"model.layers.{i}.ff.{j}.weight": [8 + j, 32] for i in (0, 1) for j in (0, 2)}
    model = read(tensors)
    assert shapes(model) == {
        "layers_*_mlp_gate_proj": (32, 96, 12),
        "layers_*_ff_0": (32, 8, 2),
        "layers_*_ff_2": (32, 10, 2),
    }
    assert model.layers[-1].weight == "model.layers.*.mlp.gate_proj.weight"


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"h.0.mlp.c_fc.weight": [8, 32], "h.0.mlp.c_proj.weight": [32, 8]}, [(8, 32), (32, 8)]),
        ({"h.0.mlp.c_fc.weight": [32, 8], "h.0.mlp.c_proj.weight": [8, 32]}, [(8, 32), (32, 8)]),
        ({"a.weight": [8, 32], "a.bias": [32]}, [(8, 32)]),
        ({"attn.in_proj_weight": [24, 8]}, [(8, 24)]),
        ({"text_projection": [8, 32]}, [(8, 32)]),
        ({"time_embed.0.weight": [32, 8], "time_embed.0.bias": [32]}, [(8, 32)]),
        ({"embed_in.weight": [99, 8], "embed_out.weight": [99, 8]}, [(8, 99)]),
        ({"a.weight": ("F8_E4M3", [32, 8]), "a.weight_scale_inv": [4, 2]}, [(8, 32)]),
    ],
    ids=lambda value: str(next(iter(value))),
)
def test_which_side_of_a_matrix_is_the_input(read, tensors, expected):
    assert [layer.shape[:2] for layer in read(tensors).layers] == expected


@pytest.mark.parametrize(
    ("tensors", "framework"),
    [
        ({"conv.weight": [64, 32, 3, 3]}, "pt"),
        ({"conv.weight": [64, 3, 3, 32]}, "mlx"),
        ({"conv.weight_v": [64, 32, 9], "conv.weight_g": [64, 1, 1]}, "pt"),
        ({"conv.parametrizations.weight.original1": [64, 32, 9]}, "pt"),
    ],
)
def test_convolutions(read, tensors, framework):
    ((name, shape, *_),) = read(tensors, framework).layers
    assert (name, shape.in_channels, shape.out_channels, shape.kernel_area) == ("conv", 32, 64, 9)


def test_tables_and_buffers_are_not_layers(read):
    model = read(
        {
            "fc.weight": [32, 8],
            "h.0.attn.bias": [1, 1, 1024, 1024],
            "wpe.weight": [1024, 768],
            "embed_audio_tokens.weight": [65536, 2048],
            "block.0.relative_attention_bias.weight": [32, 8],
            "embeddings.position_ids": ("I64", [1, 512]),
            "embeddings.cls_token": [1, 1, 768],
            "mixer.A_log": [1536, 16],
            "q_norm.weight": [64, 128],
        }
    )
    assert (list(shapes(model)), model.unsized) == (["fc"], [])


@pytest.mark.parametrize("order", [1, -1])
def test_stacked_experts_are_sized_per_expert(read, order):
    tensors = {
        "mlp.experts.gate_up_proj": [16, *[96, 64][::order]],
        "mlp.experts.down_proj": [16, *[64, 48][::order]],
        "mlp.experts.down_proj_bias": [16, 64],
    }
    assert shapes(read(tensors, hidden_size=64)) == {
        "mlp_experts_gate_up_proj": (64, 96, 16),
        "mlp_experts_down_proj": (48, 64, 16),
    }


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({"a.qweight": ("I32", [8, 64]), "a.qzeros": ("I32", [2, 8]), "a.scales": [2, 64]}, "I32"),
        ({"a.weight": ("U32", [64, 8]), "a.scales": [64, 2], "a.biases": [64, 2]}, "U32"),
        ({"a.weight": ("BF16", [512, 1]), "a.weight.absmax": [32]}, "quantised"),
        ({"a.weight": ("I8", [64, 32])}, "I8"),
        ({"a.codes": ("I16", [64, 8, 1])}, "I16"),
        ({"experts.down_proj_blocks": ("U8", [4, 64, 2, 16])}, "U8"),
        ({"experts.down_proj": [4, 64, 32]}, "which side"),
        ({"decoder.3.weight": [2048, 1024, 4]}, "transposed"),
        ({"upsample.conv.weight": [2048, 1024, 3, 3]}, "transposed"),
        ({"deconv.weight": [4096, 2048, 1]}, "transposed"),
        ({"grouped.weight": [4096, 512, 4], "grouped.bias": [1024]}, "transposed"),
        ({"attention.q": [4096, 32, 64]}, "how it is used"),
    ],
    ids=lambda value: str(next(iter(value))),
)
def test_what_cannot_be_sized_is_named(read, tensors, reason):
    model = read(tensors)
    ((name, why),) = model.unsized
    assert (model.layers, name) == ([], next(iter(tensors))) and reason in why


def test_a_small_parameter_of_unknown_use_is_only_noted(read):
    model = read({"fc.weight": [32, 8], "prompt": [10, 768]})
    assert not model.unsized and "prompt" in model.notes[0]


def test_int8_is_sized_if_the_config_says_that_it_is_not_packed(read):
    model = read({"a.weight": ("I8", [64, 32])}, quantization_config={"load_in_8bit": True})
    assert shapes(model) == {"a": (32, 64, 1)} and "quantised to 8 bits" in model.notes[0]


@pytest.mark.parametrize(
    ("architecture", "settings", "more", "has_head"),
    [
        ("XForCausalLM", {}, {}, True),
        ("XForCausalLM", {"tie_word_embeddings": False}, {}, False),
        ("XForConditionalGeneration", {"transformers_version": "5.1.0"}, {}, False),
        ("XForSequenceClassification", {"tie_word_embeddings": True}, {}, False),
        ("XModel", {"tie_word_embeddings": True}, {}, False),
        ("XForMaskedLM", {}, {"cls.predictions.bias": [500]}, True),
        ("XForMaskedLM", {}, {}, False),
        ("VisionEncoderDecoderModel", {"decoder": {"tie_word_embeddings": True}}, {}, True),
    ],
)
def test_a_tied_head(read, architecture, settings, more, has_head):
    tensors = {"wte.weight": [500, 8], "wpe.weight": [1024, 8], "fc.weight": [32, 8]} | more
    model = read(tensors, architectures=[architecture], **settings)
    heads = [(layer.weight, *layer.shape[:2]) for layer in model.layers if layer.is_head]
    assert heads == [("wte.weight", 8, 500)] * has_head


def test_a_head_that_is_both_tied_and_stored_counts_once(read):
    tensors = {"wte.weight": [500, 8], "lm_head.weight": [500, 8]}
    model = read(tensors, architectures=["XForCausalLM"], tie_word_embeddings=True)
    assert [(layer.weight, layer.is_head) for layer in model.layers] == [("lm_head.weight", True)]


def test_without_a_config_a_tied_head_is_not_guessed(read):
    model = read({"wte.weight": [500, 8], "fc.weight": [32, 8]})
    assert list(shapes(model)) == ["fc"] and "wte.weight" in model.notes[0]


def test_shards(save, header):
    first = save(header({"l.0.weight": [32, 8]}), SHARDS[0])
    assert "one shard" in checkpoint.read_shard(first).notes[0]
    assert "only 1 of 2 shards" in checkpoint.read(first).unread[0].message
    save(header({"l.1.weight": [32, 8]}), SHARDS[1])
    assert shapes(checkpoint.read(first)) == {"l_*": (8, 32, 2)}


def framed(text, length=None):
    return (length or len(text)).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"GGUF" + bytes(60), "GGUF"),
        (b"<!doctype html>", "a web page"),
        (bytes(64), "not a .safetensors file"),
        (framed(b'{"a": ', 500), "cut off after 6 of its header's 500 bytes"),
        (framed(b"{}", 1 << 60), "the limit is 100,000,000"),
        (framed(b'{"a": \xff}'), "header is damaged"),
        (framed(b'{"a":' * 100_000), "header is damaged"),
        (framed(b'{"a": 1}'), "a lacks a type or a shape"),
        (framed(b'{"a": {"dtype": "F16", "shape": [2, -1]}}'), "a lacks a type or a shape"),
        (framed(b'{"a": {"dtype": "F16", "shape": [2, 9999999999]}}'), "past the limit"),
        (framed(b"{}"), "the weights of no layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(save, content, cause):
    path = str(save(content, "model.safetensors"))
    with pytest.raises(FormatError, match=cause) as caught:
        plan(path)
    assert caught.value.path == path


@pytest.mark.parametrize("files", [None, {}, {"a": 1}, {"a": "../model.safetensors"}])
def test_bad_indexes_are_refused(save, header, files):
    save(header({"fc.weight": [32, 8]}), "model.safetensors")
    index = save(json.dumps({"weight_map": files}), "m/model.safetensors.index.json")
    with pytest.raises(FormatError, match=r"no weight_map|not beside it"):
        plan(index)
