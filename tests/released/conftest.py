import shutil
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = shutil.copytree(HERE / "inputs", tmp_path_factory.mktemp("released") / "inputs")
    with tarfile.open(folder / "large.tar.xz") as archive:
        for member in archive:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(autouse=True)
def among_the_inputs(cli, unpacked, monkeypatch):
    """Runs each test in a copy of inputs/. It asks for `cli`, which changes the folder first."""
    monkeypatch.chdir(unpacked)
