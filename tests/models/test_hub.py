"""hf:// on a loopback server that stands in for the Hub, and on real repositories."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import tdtools
from tdtools.errors import Error
from tdtools.models import hub
from tdtools.models.other_files import lfs_pointer
from tdtools.models.read import read
from tests.models.coreml.programs import dense, program

constants = pytest.importorskip("huggingface_hub.constants")

ROOT = Path(__file__).parents[2]
LLAMA = (ROOT / "fixtures" / "configs" / "llama-3.2-1b.json").read_bytes()
WEIGHTS = bytes(1 << 20)
NOTCH = program(dense(2048, 4096)).encode()
CLEAR = program(dense(64, 64)).encode()
TIED = b'{"architectures": ["XForCausalLM"], "tie_word_embeddings": true}'
COMMIT = "a" * 40
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
INDEX = "model.safetensors.index.json"


class Handler(BaseHTTPRequestHandler):
    """Serves `files` as org/m. `faults` gives a file's first answers, and "" is the listing."""

    def do_GET(self):
        server, path = self.server, urlsplit(self.path).path.removeprefix("/api/models")
        route = re.fullmatch(r"/(\w+/\w+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?", path)
        repo, action, revision, name = (unquote(each or "") for each in route.groups())
        server.asked[name] += 1
        server.tokens.add(self.headers.get("Authorization"))
        if repo != "org/m":
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        if fault := server.faults.get(name) and server.faults[name].pop(0):
            return fault(self)
        if revision not in (
            [COMMIT] if action != "revision" else ["main", "v1", "refs/pr/1", "fix/it"]
        ):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return self.answer(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        if action == "tree":  # in pages of two, as the Hub gives a long listing in pages
            page = int(parse_qs(urlsplit(self.path).query).get("cursor", ["0"])[0])
            files = [
                {"type": "file", "path": name, "size": len(body), "oid": COMMIT}
                for name, body in server.files.items()
            ]
            more = f"<http://{self.headers['Host']}/api/models{path}?cursor={page + 2}>; rel=next"
            links = {"Link": more} if files[page + 2 :] else {}
            return self.answer(200, json.dumps(files[page : page + 2]).encode(), links)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        body = server.files[name][start : last + 1]
        server.sent[name] += len(body)
        return self.answer(206 if body else 416, body)

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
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


@contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.tokens = {}, {}, set()
        server.sent, server.asked = Counter(), Counter()
        server.stalled, server.closing = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def server(point_at):
    with serving() as server:
        point_at(server.server_port)
        yield server


def status(code, headers=()):
    return lambda handler: handler.answer(code, headers=headers)


def stall(handler):
    handler.server.stalled.set()
    handler.server.closing.wait()


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def repos(header):
    shards = {name: header({f"l.{i}.weight": [64, 64]}) + WEIGHTS for i, name in enumerate(SHARDS)}
    index = json.dumps({"weight_map": {f"l.{i}.weight": n for i, n in enumerate(SHARDS)}}).encode()
    tied = {"model.embed_tokens.weight": [32768, 2048], "model.fc.weight": [64, 2048]}
    long = {f"{'x' * 200}.{i}.bias": [8] for i in range(600)} | {"fc.weight": [4096, 2048]}
    return {
        "shards": shards | {INDEX: index, "config.json": TIED},
        "one shard": {SHARDS[0]: shards[SHARDS[0]], INDEX: index},
        "zeroed": shards | {SHARDS[1]: WEIGHTS, "config.json": LLAMA},
        "empty": {"model.safetensors": b"", "config.json": LLAMA},
        "tied": {"a b/model.safetensors": header(tied), "a b/config.json": TIED},
        "long header": {"model.safetensors": header(long) + WEIGHTS},
        "config": {"config.json": LLAMA, "draft.json": LLAMA},
        "voices": {"voices.safetensors": header({"v": [4]}), "x/m.mlmodelc/model.mil": NOTCH},
        "chunks": {
            "a.mlmodelc/model.mil": CLEAR,
            "a.mlmodelc/weights/weight.bin": WEIGHTS,
            "b.mlmodelc/weights/weight.bin": WEIGHTS,
        },
        "pipeline": {".p/coremldata.bin": WEIGHTS, ".p/model0/model.mil": NOTCH},
        "others": {"a.mlmodelc/model.mil": b"program(", "b.zip": WEIGHTS, "m.gguf": WEIGHTS},
        "large": {"a.mlmodelc/model.mil": CLEAR, "model.bin": WEIGHTS * 16},
        "small": {"a.mlmodelc/model.mil": CLEAR, "model.bin": WEIGHTS},
    }


@pytest.mark.parametrize(
    ("repo", "inside", "expected"),
    [
        ("shards", "", 0),
        ("shards", f"/{INDEX}", 0),
        ("shards", f"/{SHARDS[1]}", 0),
        ("one shard", "", 2),
        ("one shard", f"/{INDEX}", 2),
        ("zeroed", "", 2),
        ("empty", "", 2),
        ("tied", "", 1),
        ("tied", "/a b/model.safetensors", 1),
        ("long header", "", 1),
        ("config", "", 1),
        ("config", "/draft.json", 1),
        ("voices", "", 1),
        ("voices", "/x/m.mlmodelc/model.mil", 1),
        ("chunks", "", 2),
        ("chunks", "/a.mlmodelc", 0),
        ("pipeline", "", 1),
        ("large", "", 2),
        ("small", "", 0),
        ("others", "", 2),
        ("others", "/m.gguf", 2),
    ],
)
def test_the_hub_and_the_disk_agree(cli, server, repos, tmp_path, repo, inside, expected):
    server.files, top = repos[repo], tmp_path / "m"
    for name, data in server.files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data)
    local, remote = (cli("plan", f"{at}{inside}", "--format", "json") for at in (top, "hf://org/m"))
    assert (local.status, remote.status) == (expected, expected)
    assert remote.out + remote.err == (local.out + local.err).replace(str(top), "hf://org/m")
    assert all(size < len(WEIGHTS) / 3 for size in server.sent.values())


def test_a_mirror_has_placeholders_and_headers_and_is_removed(server, header):
    start = header({"fc.weight": [8, 8]})
    server.files = {"a/m.safetensors": start + WEIGHTS, "a/w.bin": WEIGHTS, "b.safetensors": start}
    with hub.mirror("hf://org/m/a", lambda path: path.suffix != ".bin") as mirror:
        assert files_in(mirror.root) == {"m.safetensors": start, "w.bin": lfs_pointer(len(WEIGHTS))}
    assert not mirror.root.exists() and set(server.sent) == {"a/m.safetensors"}


@pytest.mark.parametrize(
    ("url", "revision"),
    [
        ("hf://models/org/m/a b/", ""),
        ("hf://org/m@v1/a b", "@v1"),
        ("hf://org/m/a b@v1", "@v1"),
        ("hf://org/m@refs/pr/1/a b", "@refs/pr/1"),
        ("hf://org/m@refs%2Fpr%2F1", "@refs/pr/1"),
        ("hf://org/m@fix/it", "@fix/it"),
        ("hf://org/m/a b@fix/it", "@fix/it"),
        ("https://huggingface.co/org/m/?library=coreml#use", ""),
        ("https://hf.co/org/m/tree/refs%2Fpr%2F1/a%20b", "@refs/pr/1"),
        ("https://huggingface.co/org/m/blob/main/a%20b/config.json", "@main"),
        ("https://huggingface.co/org/m/resolve/v1/a%20b/config.json?download=true", "@v1"),
    ],
)
def test_ways_to_write_a_url(server, url, revision):
    server.files = {"a b/config.json": LLAMA}
    assert list(read([url]).unconverted) == [f"hf://org/m{revision}/a b/config.json"]


@pytest.mark.parametrize(
    ("repo", "inside", "name"),
    [
        ("shards", "", SHARDS[1]),
        ("shards", "", INDEX),
        ("shards", f"/{INDEX}", "config.json"),
        ("chunks", "/a.mlmodelc", "a.mlmodelc/model.mil"),
        ("pipeline", "", ".p/model0/model.mil"),
    ],
)
def test_a_forbidden_file_is_named(cli, server, repos, repo, inside, name):
    server.files, server.faults = repos[repo], {name: [status(403)]}
    result = cli("plan", f"hf://org/m{inside}")
    assert result.status == 2 and "status 403" in result.err and Path(name).name in result.err


def test_a_forbidden_config_beside_a_clear_model_is_named(cli, server):
    server.files = {"a.mlmodelc/model.mil": CLEAR, "b/config.json": LLAMA}
    server.faults = {"b/config.json": [status(403)]}
    result = cli("plan", "hf://org/m")
    assert result.status == 2 and "status 403" in result.err


def test_a_missing_repository_does_not_hide_another(cli, server):
    server.files = {"a.mlmodelc/model.mil": NOTCH}
    result = cli("plan", "hf://org/missing", "hf://org/m", "--format", "json")
    assert (result.status, len(result.json["layers"]), len(result.json["errors"])) == (2, 1, 1)


def test_a_busy_server_is_asked_again_a_few_times(server, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    server.files = {"config.json": LLAMA}
    limited = status(429, {"RateLimit": '"api";r=0;t=55'})
    server.faults = {"": [limited], "config.json": [status(503), limited]}
    assert tdtools.plan("hf://org/m").layers and waits == [56, 1, 56]
    server.faults = {"config.json": [status(500)] * 4}
    with pytest.raises(Error, match="status 500"):
        tdtools.plan("hf://org/m")


def test_a_stalled_server_is_given_up(cli, server, monkeypatch):
    monkeypatch.setattr(hub, "_TIMEOUT_SECONDS", 0.5)
    server.files = {f"{i}.safetensors": WEIGHTS for i in range(40)}
    server.faults = {name: [stall] for name in server.files}
    result = cli("plan", "hf://org/m")
    assert result.status == 2 and "timed out" in result.err and len(server.asked) < 20


def test_ctrl_c_does_not_wait_for_a_stalled_request(server, tmp_path):
    server.files, server.faults = {"m.safetensors": WEIGHTS}, {"m.safetensors": [stall]}
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    env = os.environ | settings | {"HF_HUB_OFFLINE": "0", "TMPDIR": str(tmp_path)}
    code = (
        "import signal, tdtools; signal.signal(signal.SIGINT, signal.default_int_handler);"
        " tdtools.plan('hf://org/m')"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=env) as process:
        assert server.stalled.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(hub._TIMEOUT_SECONDS / 2) == -signal.SIGINT
    assert not list(tmp_path.glob("tdtools-*"))


@pytest.mark.parametrize(("name", "expected"), [("m.safetensors", 1), ("config.json", 2)])
def test_a_server_that_ignores_range_is_not_read_whole(
    cli, server, header, monkeypatch, name, expected
):
    def flood(handler):
        handler.answer(200, start, {"Content-Length": len(start) + 256 * len(WEIGHTS)})
        with suppress(ConnectionError):
            for _ in range(256):
                handler.wfile.write(WEIGHTS)
                server.sent[name] += 1

    monkeypatch.setattr(hub, "MAX_DESCRIPTION_BYTES", 1024)
    start = header({"fc.weight": [4096, 2048]})
    server.files, server.faults = {name: start}, {name: [flood]}
    assert cli("plan", "hf://org/m").status == expected and server.sent[name] < 64


def test_the_token_does_not_follow_a_redirect_to_another_host(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    with serving() as other:
        server.files = other.files = {"config.json": LLAMA}
        there = f"http://localhost:{other.server_port}/org/m/resolve/{COMMIT}/config.json"
        server.faults = {"config.json": [status(302, {"Location": there})]}
        assert tdtools.plan("hf://org/m").layers
    assert (server.tokens, other.tokens) == ({"Bearer hf_test"}, {None})


@pytest.mark.parametrize("name", ["../../../out/config.json", "{}/out/config.json"])
def test_a_name_cannot_leave_the_temporary_folder(server, tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    server.files = {name.format(tmp_path): LLAMA, "config.json": LLAMA}
    with pytest.raises(Error, match="not inside it"):
        tdtools.plan("hf://org/m")
    assert not (tmp_path / "out").exists()


def test_plan_gives_a_real_pair_on_the_hub_its_local_answer(cli, server, corpus):
    pytest.importorskip("coremltools")
    files = files_in(corpus / "coreml")
    server.files = {n: b for n, b in files.items() if n.startswith("silero_int8.")}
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
    server.files = {"a.mlmodelc/model.mil": WEIGHTS}
    with pytest.raises(Error, match="no file over 1 KiB is fetched"):
        tdtools.plan("hf://org/m")
    assert not server.sent


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("hf://org/missing", "no such repository"),
        ("hf://org/m/config.json", "gated; accept its terms"),
        ("hf://org/m@v2/a/b", "no such revision"),
        ("hf://gpt2", "hf://ORG/NAME"),
        ("https://huggingface.co/org/m/discussions/1", "hf://ORG/NAME"),
        ("hf://datasets/org/m", "not its datasets"),
        ("https://huggingface.co/spaces/org/m", "not its spaces"),
        ("hf://org/m/nothing", "no files there"),
        ("hf://org/m/..", "no files there"),
        ("hf://org/m/docs", "no Core ML model"),
    ],
)
def test_what_cannot_be_read_is_explained(server, url, cause):
    server.files = {"config.json": LLAMA, "docs/README.md": b""}
    server.faults = {"config.json": [status(401, {"X-Error-Code": "GatedRepo"})]}
    with pytest.raises(Error, match=cause) as caught:
        tdtools.plan(url)
    assert str(caught.value).startswith(f"{url}: ") and "\n" not in str(caught.value)


def test_an_unreachable_hub(point_at):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1])
        with pytest.raises(Error, match=r"cannot reach .*127\.0\.0\.1"):
            tdtools.plan("hf://org/m")


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Error, match=r"pip install '\.\[hub\]'"):
        tdtools.plan("hf://org/m")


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
    held, found = read([f"hf://{repo}"]), Counter()
    (model,) = held.unconverted.values()
    for layer in model.layers:
        found[layer.shape[:2]] += layer.number
    assert (found, list(model.unsized), held.unread) == (REAL[repo], [], [])


@pytest.mark.skipif(not os.environ.get("TDTOOLS_HUB_TESTS"), reason="TDTOOLS_HUB_TESTS is not set")
@pytest.mark.parametrize("repo", ["openai/whisper-base", "google-t5/t5-small"])
def test_a_head_that_only_some_tiling_would_slow_is_a_note(repo):
    plan = tdtools.plan(f"hf://{repo}")
    assert not plan.fails and plan.counts["note"] == 1
