"""The documented commands and flags, with their JSON and exit statuses."""

import json
import re
from pathlib import Path

import pytest

JSON = {
    line: case
    for path in sorted(Path(__file__).with_name("json").glob("*.json"))
    for line, case in json.loads(path.read_text(encoding="utf-8")).items()
}

BARE = "bare.bin --raw h15 --schema overlay.toml --schema custom.toml"
LAYERS = "--chip m4 --rows 1 --only f* --ignore other --axis out"

# These use the flags and choices that json/ does not.
STATUSES = {
    f"info {BARE} --format text": 0,
    f"tasks {BARE} --task 0,0-": 0,
    "tasks flow.hwx --format dot": 0,
    f"dump {BARE}": 0,
    f"explain op_mode {BARE} --task 0": 0,
    "explain wide-output --plugin plugin.py": 0,
    "explain 0x55a0 --target h15": 0,
    "explain l2.*stride": 0,
    "explain m4-max": 0,
    "explain chips": 0,
    "schema custom --schema custom.toml": 0,
    "schema h13 --format c": 0,
    "rules": 0,
    f"lint {BARE} --select kernel-* --ignore kernel-dma-notch --all --no-strict": 0,
    "lint d2048.hwx --chip m1 --fail-on note --format html": 1,
    "lint d2048.hwx --fail-on warning": 1,
    "lint d2048.hwx --fail-on error": 1,
    "lint d2048.hwx --fail-on never": 0,
    f"diff bare.bin {BARE} --field ne --ignore op_mode --all": 0,
    "diff d2044.hwx d2048.hwx d2052.hwx --sweep D=2044,2048,2052 --task 0 --format html": 1,
    f"set {BARE} ne.nonlinear_mode=relu -o TMP/new.bin": 0,
    "set flow.hwx ne.nonlinear_mode=relu -o TMP/new.hwx": 2,
    "strip custom.hwx -o TMP/new.hwx --schema custom.toml": 0,
    f"plan model.mlmodelc {LAYERS} --fail-on never": 0,
    "plan --in 1024 --out 151936 --lm-head-tile 16384 --bits 16": 1,
    **{f"plan --in 64 --out 64 --bits {bits}": 0 for bits in (8, 6, 4)},
    "plan missing.mlmodelc": 2,
    f"split model.mlmodelc --dry-run {LAYERS} --copy-shared --fail-on error": 0,
    "split model.mlpackage -o TMP/new.mlpackage": 0,
    "split missing.mlmodelc --dry-run": 2,
    "fit timings.csv --format html": 1,
    "recover accessors.dylib --td-version 17 --schema overlay.toml --format toml": 1,
}


def arguments(line):
    if ".mlpackage" in line:
        pytest.importorskip("coremltools")
    if line.startswith("fit"):
        pytest.importorskip("scipy")
    return line.split()


@pytest.mark.parametrize("line", JSON)
def test_json(cli, assert_kept, line):
    result = cli(*arguments(line), "--format", "json")
    assert result.status == JSON[line]["status"], result.err
    assert_kept(JSON[line]["json"], result.json)


@pytest.mark.parametrize("line", STATUSES)
def test_exit_status(cli, tmp_path, line):
    result = cli(*(word.replace("TMP", str(tmp_path)) for word in arguments(line)))
    assert result.status == STATUSES[line], result.err
    assert result.err if result.status == 2 else result.out


def test_bench_has_its_flags(cli):
    """Timing needs a Mac, so only the help can show them."""
    flags = "--sweep --out-channels -o --rounds --timeout --format --build-only --function"
    listed = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", cli("bench", "--help").out)
    assert set(flags.split()) <= set(listed)
