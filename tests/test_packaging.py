"""What a development install would hide: undeclared imports, and a lost symlink."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_a_dependency_or_in_an_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {
        re.match(r"[\w-]+", requirement)[0].replace("-", "_")
        for requirements in (project["dependencies"], *extras)
        for requirement in requirements
    }
    imported = {name for path in ROOT.glob("tdtools/**/*.py") for name in imported_packages(path)}
    assert "construct" in imported
    assert imported - sys.stdlib_module_names - declared == {"tdtools"}


def test_a_clone_without_symlinks_finds_its_register_maps(tmp_path):
    left_out = shutil.ignore_patterns("schemas")
    shutil.copytree(ROOT / "tdtools", tmp_path / "tdtools", ignore=left_out)
    shutil.copytree(ROOT / "schemas", tmp_path / "schemas")
    (tmp_path / "tdtools/schemas").write_text("../schemas")
    code = "import tdtools; print(tdtools.schema('h15').target, tdtools.__file__)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.startswith(f"h15 {tmp_path.resolve()}")
