import shutil
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ANY = "…"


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


def losses(released, current, where="$"):
    """Yields each place where `current` no longer holds `released`. README.md has the notation."""
    if released == ANY:
        return
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from losses(value, current[key], f"{where}.{key}")
            else:
                yield f"{where}.{key} is gone"
    elif isinstance(released, list) and isinstance(current, list) and ANY in released:
        for item in released[:-1]:
            if all(any(losses(item, other)) for other in current):
                yield f"{where} lacks {item}"
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, pair in enumerate(zip(released, current, strict=True)):
            yield from losses(*pair, f"{where}[{index}]")
    elif released != current:
        yield f"{where} was {released!r}, and is {current!r}"


@pytest.fixture
def assert_kept():
    def check(released, current):
        assert list(losses(released, current)) == []

    return check
