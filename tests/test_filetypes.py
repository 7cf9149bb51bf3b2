"""What a file is, and what to pass instead."""

import pytest

from tdtools import filetypes
from tdtools.files import reading

JUNK = b"\x08\x01" * 40


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.gguf", JUNK, "GGUF"),
        ("download", b"GGUF\3\0\0\0", "GGUF"),
        ("m.PTE", JUNK, "ExecuTorch"),
        ("download", b"\0\0\0\0ET12", "ExecuTorch"),
        ("m.aimodel", JUNK, "Core AI"),
        ("meta.yaml", b"model_info:\n", "the folder that holds it"),
        ("m.mlmodel", JUNK, "mlprogram"),
        ("model.espresso.net", b"{}", "older kind"),
        ("pytorch_model-00001-of-00002.bin", JUNK, "PyTorch"),
        ("weights.bin", b"PK\3\4" + bytes(26) + b"archive/data.pkl", "PyTorch"),
        ("m.pt", b"PK\3\4" + bytes(26) + b"archive/version", "PyTorch"),
        ("m.onnx", JUNK, "ONNX"),
        ("program", filetypes.HWX_MAGIC, "tdtools lint"),
        ("m.mlmodelc.zip", b"PK\3\4", "unpack it"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model(save, name, content, words):
    assert words in filetypes.not_a_model(str(save(content, name)))


def test_a_folder_that_is_not_a_model(save):
    assert "Core AI" in filetypes.not_a_model(str(save(JUNK, "m.aimodel/main.mlirb").parent))


@pytest.mark.parametrize("name", ["model.mil", "config.json", "model.safetensors"])
def test_models_go_to_plan(save, name):
    path = save(JUNK, f"m.mlmodelc/{name}")
    assert filetypes.not_a_model(str(path)) is filetypes.not_a_model(str(path.parent)) is None
    assert "run `tdtools plan` on it" in filetypes.by_name(str(path.parent))
    with reading(path) as file:
        assert "run `tdtools plan` on it" in str(filetypes.not_a_program(file))


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08\0", b"BZh\0"])
def test_a_header_length_is_not_taken_for_a_magic_number(save, start):
    assert filetypes.not_a_model(str(save(start + bytes(4) + b'{"a', "m.safetensors"))) is None


def test_a_missing_file_is_left_to_the_reader(tmp_path):
    assert filetypes.not_a_model(str(tmp_path / "missing.gguf")) is None
