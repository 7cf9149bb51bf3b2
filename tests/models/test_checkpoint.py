"""Layers from .safetensors headers."""

import json
from collections import Counter

import pytest

from tdtools import plan
from tdtools.errors import FormatError
from tdtools.models.checkpoint import is_checkpoint, read_checkpoint
from tdtools.models.config import read_config

ARCHITECTURES = [
    *("bert-large", "gemma3-1b", "gpt2", "llama3.2-1b", "llava", "phi", "qwen3-reranker"),
    *("qwen3_5_text", "qwen3_moe", "whisper-large-v3"),
]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
SHARDS = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def read(save, header):
    """Returns the model in a file of tensors, with any keywords in a config.json beside it."""

    def run(tensors, framework="pt", **config):
        if config:
            save(json.dumps(config), "config.json")
        return read_checkpoint(str(save(header(tensors, framework), "model.safetensors")))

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


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_dense_layers_are_those_of_transformers(real, name, as_folder):
    index, linear = real(name)
    model = read_checkpoint(str(index.parent if as_folder else index))
    found = Counter()
    for layer in model.layers:
        if layer.shape.kernel_area == 1 and "experts" not in layer.name:
            found[layer.shape[:2]] += layer.number
    assert sorted([*shape, number] for shape, number in found.items()) == linear
    assert not model.unsized
    is_decoder = name in ("gemma3-1b", "gpt2", "llama3.2-1b", "phi", "qwen3_5_text")
    assert model.has_token_rate == (is_decoder or (as_folder and name == "llava"))


def test_layers_that_a_config_lacks_change_neither_its_rate_nor_its_status(real, header):
    index, _ = real("gemma3-1b")
    files = json.loads(index.read_text())["weight_map"] | {"vision.fc.weight": "vision.safetensors"}
    index.write_text(json.dumps({"weight_map": files}))
    index.with_name("vision.safetensors").write_bytes(header({"vision.fc.weight": [4096, 2048]}))
    paths = index.parent, index.with_name("config.json"), index
    folder, config, headers = (plan(path, lm_head_shards=16) for path in paths)
    assert config.tokens_per_second and folder.tokens_per_second == config.tokens_per_second
    assert (folder.layers[-1].name, folder.layers[-1].severity) == ("vision_fc", "note")
    assert (config.fails, folder.fails, headers.fails) == (False, False, True)


@pytest.mark.parametrize("name", ["llama3.2-1b", "gemma3-1b"])
def test_a_folder_agrees_with_its_config(real, name):
    folder = str(real(name)[0].parent)
    model = read_checkpoint(folder)
    unnamed = [layer._replace(weight=None) for layer in model.layers]
    assert model._replace(layers=unnamed) == read_config(folder)
    assert model.layers[0].weight == "model.layers.*.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("damage", "note"),
    [
        (lambda header: LFS_POINTER.encode(), "git lfs pull"),
        (lambda header: header({"l.0.q_proj.qweight": ("I32", [256, 2048])}), "q_proj.qweight"),
    ],
)
def test_a_config_stands_in_for_headers_that_do_not_help(real, header, damage, note):
    folder = real("llama3.2-1b")[0].parent
    (folder / SHARDS[0]).write_bytes(damage(header))
    model = read_checkpoint(str(folder))
    assert model.layers == read_config(str(folder)).layers
    assert note in model.notes[-1]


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
        ({"lstm.weight_ih_l0": [256, 64]}, "recurrent"),
        ({"up.weight": [64, 32, 4], "up.bias": [32]}, "transposed"),
        ({"attention.q": [1024, 16, 64]}, "how it is used"),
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
    ("architecture", "config", "more", "has_head"),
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
def test_a_tied_head(read, architecture, config, more, has_head):
    tensors = {"wte.weight": [500, 8], "wpe.weight": [1024, 8], "fc.weight": [32, 8]} | more
    model = read(tensors, architectures=[architecture], **config)
    heads = [(layer.weight, *layer.shape[:2]) for layer in model.layers if layer.is_head]
    assert heads == [("wte.weight", 8, 500)] * has_head


def test_a_head_that_is_both_tied_and_stored_counts_once(read):
    tensors = {"wte.weight": [500, 8], "lm_head.weight": [500, 8]}
    model = read(tensors, architectures=["XForCausalLM"], tie_word_embeddings=True)
    assert [(layer.weight, layer.is_head) for layer in model.layers] == [("lm_head.weight", True)]


def test_without_a_config_a_tied_head_is_not_guessed(read):
    model = read({"wte.weight": [500, 8], "fc.weight": [32, 8]})
    assert list(shapes(model)) == ["fc"] and "wte.weight" in model.notes[0]


def test_shards(save, header, tmp_path):
    first = save(header({"l.0.weight": [32, 8]}), SHARDS[0])
    save(b"\0\5\x16\7", "._" + SHARDS[0])
    assert "one shard" in read_checkpoint(str(first)).notes[0]
    with pytest.raises(FormatError, match="only 1 of 2 shards"):
        read_checkpoint(str(tmp_path))
    files = {"l.0.weight": SHARDS[0], "l.1.weight": SHARDS[1]}
    index = save(json.dumps({"weight_map": files}), "model.safetensors.index.json")
    with pytest.raises(FormatError, match=f"download {SHARDS[1]}"):
        read_checkpoint(str(tmp_path))
    save(header({"l.1.weight": [32, 8]}), SHARDS[1])
    save(header({"other.weight": [32, 8]}), "consolidated.safetensors")
    assert shapes(read_checkpoint(str(tmp_path))) == {"l_*": (8, 32, 2)}
    index.unlink()
    assert shapes(read_checkpoint(str(tmp_path))) == {"l_*": (8, 32, 2)}


def test_a_folder_of_several_checkpoints_is_refused(save, header, tmp_path):
    assert not is_checkpoint(str(tmp_path))
    for name in ("a.safetensors", "b.safetensors"):
        assert is_checkpoint(str(save(header({"fc.weight": [32, 8]}), name)))
    assert is_checkpoint(str(tmp_path))
    with pytest.raises(FormatError, match=r"one of them: a\.safetensors and b\.safetensors"):
        read_checkpoint(str(tmp_path))


def framed(text, length=None):
    return (length or len(text)).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"GGUF" + bytes(60), "GGUF"),
        (b"<!doctype html>", "not a .safetensors file"),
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
        read_checkpoint(path)
    assert caught.value.path == path


@pytest.mark.parametrize("files", [None, {}, {"a": 1}, {"a": "../model.safetensors"}])
def test_bad_indexes_are_refused(save, header, files):
    save(header({"fc.weight": [32, 8]}), "model.safetensors")
    index = save(json.dumps({"weight_map": files}), "m/model.safetensors.index.json")
    with pytest.raises(FormatError, match=r"no weight_map|not beside it"):
        read_checkpoint(str(index))
