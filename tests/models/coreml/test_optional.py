"""coremltools is an extra: these run with it or without."""

import subprocess
import sys

import pytest


def run(prelude, *arguments):
    code = f"import sys; {prelude}; from tdtools.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", [["plan"], ["split", "--dry-run"]])
def test_one_line_says_how_to_install_it(tmp_path, command):
    (tmp_path / "a.mlpackage").mkdir()
    result = run("sys.modules['coremltools'] = None", *command, tmp_path / "a.mlpackage")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "pip install '.[coreml]'" in result.stderr
    assert "pipx install --force '.[coreml]'" in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "--in", "64", "--out", "64"]])
def test_nothing_else_imports_it(arguments):
    report = "import atexit; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    result = run(report, *arguments)
    modules = set(result.stderr.split())
    assert result.returncode == 0 and "tdtools.models.coreml.protobuf" in modules
    assert not modules & {"coremltools", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.mlpackage"], "pass -o OUT.mlpackage, or --dry-run"),
        (["hf://org/name", "--dry-run"], "download it first"),
        (["absent.mlpackage", "--dry-run"], "No such file"),
        (["README.md", "--dry-run"], "not an .mlpackage"),
    ],
)
def test_mistakes_are_named_before_it_is_needed(cli, arguments, cause):
    result = cli("split", *arguments)
    assert result.status == 2 and cause in result.err
