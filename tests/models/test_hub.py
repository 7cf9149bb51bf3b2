"""hf:// on a loopback server that stands in for the Hub, and on real repositories."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tdtools.errors import Error
from tdtools.models import hub
from tests.models.coreml.programs import dense, program

constants = pytest.importorskip("huggingface_hub.constants")

ROOT = Path(__file__).parents[2]
LLAMA = (ROOT / "fixtures" / "configs" / "llama-3.2-1b.json").read_bytes()
WEIGHTS = bytes(1 << 20)
SPECIFICATION = "Data/com.apple.CoreML/model.mlmodel"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        route = re.fullmatch(r"/(\w+/\w+)(?:/(revision|resolve)/(\w+)/?(.*))?", path)
        repo, action, revision, name = route.groups() if route else [None] * 4
        if repo == "org/broken":
            return self.answer(418)
        if repo not in self.server.repos:
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", "v1"):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.server.repos[repo]
        if action != "resolve":
            siblings = [{"rfilename": name, "size": len(body)} for name, body in files.items()]
            return self.answer(200, json.dumps({"id": repo, "siblings": siblings}).encode())
        if repo == "org/gated":
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        body, status = files[name], 200
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": "a" * 40}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body, status = body[int(wanted[1]) : int(wanted[2]) + 1], 206
        self.server.sent[name] += len(body) if self.command == "GET" else 0
        return self.answer(status, body, headers)

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Sends the client, with no token, to a port of this machine."""

    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return point


@pytest.fixture
def server(point_at):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.sent = {"org/gated": {"config.json": LLAMA}}, Counter()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


def fetched(url):
    with hub.fetch(url) as model:
        return model


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_only_the_headers_of_shards_are_fetched(server, header, capfd):
    shards = {f"l.{i}.weight": f"model-0000{i}-of-00002.safetensors" for i in (1, 2)}
    files = {file: header({name: [1024, 512]}) + WEIGHTS for name, file in shards.items()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    server.repos["org/m"] = files
    model = fetched("hf://org/m@v1")
    assert [(each.name, *each.shape[:2], each.number) for each in model.layers] == [
        ("l_*", 512, 1024, 2)
    ]
    assert model.path == "hf://org/m@v1"
    assert max(server.sent.values()) < len(WEIGHTS) / 8
    assert capfd.readouterr() == ("", "")


def test_core_ml_models_are_mirrored_without_weights(server):
    descriptions = {
        "a.mlmodelc/model.mil": b"a",
        "pipe.mlmodelc/model0/model.mil": b"stage",
        "b.mlpackage/Manifest.json": b"{}",
        f"b.mlpackage/{SPECIFICATION}": b"b",
    }
    server.repos["org/m"] = descriptions | {
        "a.mlmodelc/weights/weight.bin": WEIGHTS,
        "b.mlpackage/Data/com.apple.CoreML/weights/weight.bin": WEIGHTS,
        "older.mlmodel": WEIGHTS,
        "config.json": LLAMA,
    }
    with hub.fetch("hf://org/m") as folder:
        assert files_in(folder) == descriptions | {"older.mlmodel": b""}
    assert not folder.exists() and set(server.sent) == set(descriptions)
    with hub.fetch("hf://org/m/a.mlmodelc") as folder:
        assert (folder.name, files_in(folder)) == ("a.mlmodelc", {"model.mil": b"a"})


@pytest.fixture
def chunks(server):
    """A repository as ANEMLL publishes one, with a pipeline among its models."""
    text = program(dense(2048, 4096)).encode()
    server.repos["org/m"] = files = {
        "config.json": b'{"model_type": "llama"}',
        "meta.yaml": b"model_info: {}",
        "chunk.mlmodelc/model.mil": text,
        "chunk.mlmodelc/weights/weight.bin": WEIGHTS,
        "chunk.mlmodelc.zip": WEIGHTS,
        "more/pipe.mlmodelc/coremldata.bin": WEIGHTS,
        "more/pipe.mlmodelc/model0/model.mil": text,
    }
    return files


def test_plan_reads_a_core_ml_repository(cli, server, chunks):
    result = cli("plan", "hf://org/m@v1", "--format", "json")
    assert (result.status, result.err) == (1, "")
    assert [(each["path"], each["split"]["pieces"]) for each in result.json["layers"]] == [
        ("hf://org/m/chunk.mlmodelc@v1", [2048, 2048]),
        ("hf://org/m/more/pipe.mlmodelc@v1", [2048, 2048]),
    ]
    assert all(name.endswith("model.mil") for name in server.sent)
    for url in ("hf://org/m/chunk.mlmodelc", "hf://org/m/chunk.mlmodelc/model.mil"):
        assert cli("plan", url).out.startswith(f"{url}\n")


def test_plan_names_what_it_cannot_read_in_a_repository(cli, chunks):
    chunks |= {"chunk.mlmodelc/model.mil": b"program(", "head.mlmodelc.zip": WEIGHTS}
    result = cli("plan", "hf://org/m")
    assert result.status == 2 and "Incomplete. 1 error" in result.out
    assert "hf://org/m/chunk.mlmodelc: model.mil: line 1" in result.err
    assert "hf://org/m/head.mlmodelc.zip: head.mlmodelc.zip was not checked" in result.err


def test_plan_gives_a_real_pair_on_the_hub_its_local_answer(cli, server, corpus):
    pytest.importorskip("coremltools")
    files = files_in(corpus / "coreml")
    server.repos["org/m"] = {n: b for n, b in files.items() if n.startswith("silero_int8.")}
    local, *remote = (
        [each | {"path": None} for each in cli("plan", path, "--format", "json").json["layers"]]
        for path in (
            corpus / "coreml" / "silero_int8.mlmodelc",
            "hf://org/m",
            "hf://org/m/silero_int8.mlpackage",
        )
    )
    assert local and remote == [local, local]
    assert not any(name.endswith(".bin") for name in server.sent)


def test_a_description_large_enough_to_hold_weights_is_not_fetched(server, monkeypatch):
    monkeypatch.setattr(hub, "MAX_DESCRIPTION_BYTES", 1024)
    server.repos["org/m"] = {f"b.mlpackage/{SPECIFICATION}": WEIGHTS}
    with pytest.raises(Error, match="no file over 1 KiB is fetched"):
        fetched("hf://org/m")
    assert not server.sent


def test_a_checkpoint_comes_before_a_core_ml_model(server, header):
    server.repos["org/m"] = {
        "model.safetensors": header({"fc.weight": [32, 8]}),
        "coreml/a.mlmodelc/model.mil": b"a",
    }
    assert "hf://org/m/coreml" in fetched("hf://org/m").notes[0]


def test_a_config_is_the_last_resort(server):
    server.repos["org/m"] = {"config.json": LLAMA, "pytorch_model.bin": WEIGHTS}
    assert fetched("hf://org/m").layers[0].name == "q_proj"
    assert set(server.sent) == {"config.json"}


@pytest.mark.parametrize(
    ("url", "files", "cause"),
    [
        ("hf://org/missing", {}, "no such repository"),
        ("hf://org/gated", {}, "gated; accept its terms"),
        ("hf://org/broken", {}, "status 418"),
        ("hf://org/m@v2", {}, "no such revision"),
        ("hf://gpt2", {}, "hf://ORG/NAME"),
        ("hf://org/m/nothing", {"README.md": b""}, "no files there"),
        ("hf://org/m", {"README.md": b""}, "no Core ML model"),
        ("hf://org/m", {"m.gguf": WEIGHTS}, "a GGUF model"),
        ("hf://org/m", {"unet/m.safetensors": WEIGHTS}, "pass one of them: hf://org/m/unet"),
        ("hf://org/m", {"model.safetensors": WEIGHTS}, "header is damaged"),
        ("hf://org/m", {"config.json": b"{"}, "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_explained(server, url, files, cause):
    server.repos["org/m"] = files
    with pytest.raises(Error, match=cause) as caught:
        fetched(url)
    assert str(caught.value).startswith(url.partition("@")[0]) and "\n" not in str(caught.value)


def test_an_unreachable_hub(point_at):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        with pytest.raises(Error, match=r"cannot reach .*127\.0\.0\.1"):
            fetched("hf://org/m")


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Error, match=r"pip install '\.\[hub\]'"):
        fetched("hf://org/m")


def test_the_client_is_imported_late():
    code = "import sys, tdtools.models.hub; sys.exit('huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


# These are the nn.Linear, Conv1D and nn.Conv1d modules of each model as transformers builds it.
REAL = {
    "openai-community/gpt2": {
        **dict.fromkeys([(768, 2304), (768, 768), (768, 3072), (3072, 768)], 12),
        (768, 50257): 1,
    },
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        **dict.fromkeys([(576, 576), (576, 192), (576, 1536)], 60),
        (1536, 576): 30,
        (576, 49152): 1,
    },
    "openai/whisper-tiny": {
        (80, 384): 1,
        (384, 384): 49,
        (384, 1536): 8,
        (1536, 384): 8,
        (384, 51865): 1,
    },
}


@pytest.mark.skipif(not os.environ.get("TDTOOLS_HUB_TESTS"), reason="TDTOOLS_HUB_TESTS is not set")
@pytest.mark.parametrize("repo", REAL)
def test_real_repositories(repo):
    model, found = fetched(f"hf://{repo}"), Counter()
    for layer in model.layers:
        found[layer.shape[:2]] += layer.number
    assert (found, list(model.unsized)) == (REAL[repo], [])
