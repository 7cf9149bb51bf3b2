"""`plan` and `split` on PyTorch modules."""

import json
import os
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn

import tdtools
from tdtools.extras import quietly

# With a notch at every 128 KiB, a layer of 2^20 weights meets it.
SHORT = replace(tdtools.notch.profile_for("m3"), period_bytes=1 << 17, lap_us=100)
LAYERS = {
    "linear": (lambda: nn.Linear(1024, 1024), (2, 3, 1024)),
    "conv1d": (lambda: nn.Conv1d(512, 1024, 2, padding=1, padding_mode="reflect"), (512, 9)),
    "conv2d": (lambda: nn.Conv2d(256, 1024, 2, stride=2, bias=False), (1, 256, 6, 6)),
    "conv3d": (lambda: nn.Conv3d(1024, 1024, 1), (1, 1024, 2, 2, 2)),
    "transposed": (lambda: nn.ConvTranspose2d(256, 1024, 2, stride=2), (1, 256, 3, 3)),
    "grouped": (lambda: nn.Conv1d(4096, 1024, 1, groups=4), (1, 4096, 5)),
    "grouped transposed": (lambda: nn.ConvTranspose1d(2048, 1024, 2, groups=4), (1, 2048, 5)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def storages(module):
    return {each.untyped_storage().data_ptr() for each in module.parameters()}


@pytest.mark.parametrize("axis", ["out", "in"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name, axis):
    make, shape = LAYERS[name]
    old, x = nn.Sequential(make(), nn.ReLU()).double().eval(), torch.randn(shape).double()
    assert tdtools.plan(old, chip=SHORT).counts == {"error": 1}
    result = tdtools.split(old, chip=SHORT, axis=axis)
    new = result.model
    torch.testing.assert_close(new(x), old(x))
    if axis == "in" and "grouped" in name:
        assert result.fails and "it has groups" in result.layers[0].reason
        return
    assert not result.fails and not tdtools.plan(new, chip=SHORT).fails
    assert type(old[0]) is type(make()) and storages(new) == storages(old)
    assert (
        not any(each.training for each in new.modules()) and (new[0].weight == old[0].weight).all()
    )
    assert all(type(new.get_submodule(n)) is type(old[0]) for n in result.layers[0].piece_names)
    with quietly():
        torch.testing.assert_close(torch.jit.trace(new, x)(x), old(x))
        torch.testing.assert_close(torch.export.export(new, (x,)).module()(x), old(x))


def test_a_layer_alone_on_another_device():
    old = nn.Linear(2048, 8192, device="meta", dtype=torch.float16).requires_grad_(False)
    new = tdtools.split(old).model
    assert [each.out_features for each in new.pieces] == [2816, 2816, 2560] and new.training
    assert {(p.device.type, p.dtype, p.requires_grad) for p in new.parameters()} == {
        ("meta", torch.float16, False)
    }
    assert tdtools.split(old, dry_run=True).model is None


def test_tied_weights():
    first, second, table = nn.Linear(512, 2048), nn.Linear(512, 2048), nn.Embedding(2048, 512)
    second.weight = first.weight
    new = tdtools.split(nn.ModuleList([first, second, first]), chip=SHORT).model
    assert new[0] is new[2] and new[0].pieces[1].weight is new[1].pieces[1].weight
    table.weight = first.weight
    old = nn.ModuleDict({"table": table, "head": first})
    result = tdtools.split(old, chip=SHORT)
    assert result.fails and "shares its weights with table" in result.layers[0].reason
    assert result.model.head.weight is result.model.table.weight
    assert tdtools.split(old, chip=SHORT, copy_shared=True).layers[0].is_copied


def test_a_parent_that_reads_a_weight():
    old = nn.TransformerEncoderLayer(1024, 2, 1024, batch_first=True).eval()
    result, x = tdtools.split(old, chip=SHORT), torch.randn(1, 4, 1024)
    reasons = {each.name: each.reason for each in result.layers}
    assert "never calls it" in reasons.pop("self_attn.out_proj")
    assert reasons == {"linear1": None, "linear2": None}
    assert [each.name for each in result.unchecked] == ["self_attn"] and result.fails
    torch.testing.assert_close(result.model(x), old(x))
    with torch.no_grad(), quietly():  # where a fused kernel would read linear1.weight
        torch.testing.assert_close(result.model(x), old(x))
        assert "encoder_layer_fwd" not in str(torch.jit.trace(result.model, x).inlined_graph)


def test_an_encoder_with_padding():
    old = nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 2, 1024, batch_first=True), 2)
    new, x = tdtools.split(old.eval(), chip=SHORT).model, torch.randn(2, 4, 1024)
    mask = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
    with torch.no_grad(), quietly():
        torch.testing.assert_close(new(x, **mask), old(x, **mask), atol=1e-4, rtol=0)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(1024, 1024), nn.Linear(1024, 1024)
        self.listed = nn.ModuleList([nn.Linear(1024, 1024)])

    def reset(self):
        nn.init.zeros_(self.called.weight[: self.read.out_features])

    def forward(self, x):
        x = getattr(self, "called")(x @ self.read.weight)  # noqa: B009
        return x @ self.listed[0].weight


def test_a_weight_that_is_read_whole_is_refused_or_warned_of():
    result = tdtools.split(Reader(), chip=SHORT)
    assert [each.name for each in result.layers if each.reason] == ["read"]
    with pytest.warns(UserWarning, match="read whole"):
        torch.export.export(result.model, (torch.randn(1, 1024),))


def test_converting_the_new_module_leaves_the_old_one():
    old = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 8))
    tdtools.split(old, chip=SHORT).model.half()
    assert {each.dtype for each in old.state_dict().values()} == {torch.float32, torch.int64}


def test_unusual_modules():
    with torch.inference_mode():
        frozen = nn.Linear(1024, 1024)
    resized, patched, holder = nn.Linear(1024, 8, bias=False), nn.Linear(1024, 1024), nn.Module()
    resized.weight = nn.Parameter(torch.randn(1024, 1024))
    patched.forward = partial(nn.Linear.forward, patched)
    holder.register_buffer("matrix", torch.zeros(1024, 1024))
    old, x = nn.ModuleList([frozen, resized, patched, holder]), torch.randn(1024)
    result = tdtools.split(old, chip=SHORT)
    assert [bool(each.pieces) for each in result.layers] == [True, True, False]
    assert [each.name for each in result.unchecked] == ["3"]
    torch.testing.assert_close(result.model[1](x), resized(x))
    holder.lock = threading.Lock()
    with pytest.raises(tdtools.UsageError, match="cannot be copied"):
        tdtools.split(old, chip=SHORT)


def test_layers_that_may_compute_something_else():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, normed = (
        nn.Linear(512, 2048),
        nn.utils.parametrizations.weight_norm(nn.Linear(512, 2048)),
    )
    hooked.register_forward_hook(lambda *_: None)
    result = tdtools.split(nn.ModuleList([Doubled(512, 2048), hooked, normed]), chip=SHORT)
    assert [bool(each.reason) for each in result.layers] == [True] * 3 and not result.unchecked


def test_the_pieces_survive_coremltools(tmp_path):
    with quietly():
        coremltools = pytest.importorskip("coremltools")
        x = torch.randn(1, 2048)
        old = nn.Sequential(nn.Linear(2048, 4096), nn.ReLU()).eval()
        for name, module in {"old": old, "new": tdtools.split(old).model}.items():
            inputs = [coremltools.TensorType(shape=x.shape)]
            converted = coremltools.convert(torch.jit.trace(module, x), inputs=inputs)
            converted.save(tmp_path / f"{name}.mlpackage")
    assert tdtools.plan(tmp_path / "old.mlpackage").counts == {"error": 1}
    assert tdtools.plan(tmp_path / "new.mlpackage").counts == {None: 2}


def test_a_llama_is_planned_as_its_config_is():
    transformers, path = pytest.importorskip("transformers"), "fixtures/configs/llama-3.2-1b.json"
    with torch.device("meta"):
        config = transformers.LlamaConfig(**json.loads(Path(path).read_text()))
        llama = transformers.LlamaForCausalLM(config)
    assert tdtools.plan(llama).counts == tdtools.plan(path).counts
    result = tdtools.split(llama)
    assert (len(result.layers), result.fails) == (48, False)
    assert "error" not in tdtools.plan(result.model).counts


@pytest.mark.skipif(not os.environ.get("TDTOOLS_HUB_TESTS"), reason="TDTOOLS_HUB_TESTS is not set")
def test_whisper():
    transformers = pytest.importorskip("transformers")
    old = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    # Its layers of 384 × 1536 have lanes of 72 KiB.
    result = tdtools.split(old, chip=replace(SHORT, period_bytes=72 << 10))
    assert sum(bool(each.pieces) for each in result.layers) >= 16
    inputs = {
        "input_features": torch.randn(1, 80, 3000),
        "decoder_input_ids": torch.tensor([[1, 2]]),
    }
    with torch.no_grad():
        torch.testing.assert_close(
            result.model(**inputs).logits, old(**inputs).logits, atol=1e-3, rtol=0
        )
