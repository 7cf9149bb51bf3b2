import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from tdtools.cli import main

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TDTOOLS_EXAMPLES", "40")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process, from the project's root."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("TDTOOLS_TRACEBACK", "1")

    def run(*arguments):
        capsys.readouterr()
        status = main.run([str(argument) for argument in arguments])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def corpus():
    """Real output of Apple's compiler."""
    if not os.environ.get("TDTOOLS_CORPUS"):
        pytest.skip("TDTOOLS_CORPUS does not name a folder of real compiler output")
    folder = (ROOT / os.environ["TDTOOLS_CORPUS"]).resolve()
    assert (folder / "index.tsv").exists(), f"TDTOOLS_CORPUS: {folder} has no index.tsv"
    return folder


@pytest.fixture
def golden():
    """Compares text with tests/golden/NAME.txt, which `make golden` rewrites."""

    def compare(name, text):
        path = ROOT / "tests" / "golden" / f"{name}.txt"
        if os.environ.get("TDTOOLS_UPDATE_GOLDEN"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

    return compare


@pytest.fixture
def save(tmp_path):
    """Writes bytes or text to a temporary file, and returns its path."""

    def write(content, name="model.hwx"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
