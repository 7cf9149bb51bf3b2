"""The recipe for `git diff` in docs/programs/diff.md, run as it is written, with real git."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git on PATH")
def test_the_recipe(tmp_path):
    section = (
        (ROOT / "docs/programs/diff.md")
        .read_text(encoding="utf-8")
        .partition("## With `git diff`")[2]
    )
    repository = tmp_path / "my models"
    (repository / "sub").mkdir(parents=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "FIXTURES": str(ROOT / "fixtures"),
    }

    def shell(script):
        result = subprocess.run(
            ["sh", "-ec", script], cwd=repository, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result

    shell("git init -q; git config user.name test; git config user.email test@example.com")
    shell(re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1])
    shell(
        """
        cp "$FIXTURES/d2044.hwx" "sub/my model.hwx"; cp "$FIXTURES/h11.hwx" gone.hwx
        cp "$FIXTURES/h15.hwx" broken.hwx; git add .; git commit -qm first
        cp "$FIXTURES/d2048.hwx" "sub/my model.hwx"; echo text > broken.hwx
        """
    )
    changed = shell("cd sub; git diff")
    assert re.search(r"== sub/my model.hwx\ntask 0 .* old +new\n", changed.stdout)
    assert re.search(r"common.in_channels +0x7fc \(2044\) +0x800 \(2048\)", changed.stdout)
    assert "== broken.hwx" in changed.stdout and changed.stderr.count("tdtools: error") == 1

    shell('cp "$FIXTURES/mlp.hwx" added.hwx; rm gone.hwx; git add -A; git commit -qm second')
    shown = shell("git show --ext-diff --no-renames").stdout
    parts = dict(part.split("\n", 1) for part in shown.split("== ")[1:])
    assert parts["added.hwx"].startswith("Added") and "8192x1x1" in parts["added.hwx"]
    assert parts["gone.hwx"].startswith("Deleted") and "conv" in parts["gone.hwx"]
    assert "1 of 1 task changed" in parts["sub/my model.hwx"]

    renamed = shell("git mv added.hwx moved.hwx; git diff HEAD").stdout
    assert renamed.startswith("== added.hwx, renamed to moved.hwx\nNo difference")
