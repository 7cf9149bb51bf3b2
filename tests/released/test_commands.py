"""The released command lines, with their JSON and exit statuses."""

import json
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
GOLDEN = {
    line: case
    for path in sorted((HERE / "json").glob("*.json"))
    for line, case in json.loads(path.read_text(encoding="utf-8")).items()
}
COMMANDS = json.loads((HERE / "commands.json").read_text(encoding="utf-8"))
CALLS = {line: status for each in COMMANDS.values() for line, status in each["calls"].items()}

# For people, so a later release may reword them.
PROSE = {"description", "message", "notes", "operation", "reason", "summary", "weight_format"}

# Release 0.1.0 gave the M3's figures for every chip, and knew nothing of the M2.
CORRECTED = {
    "lint d2044.hwx d2048.hwx stripped.hwx --chip m4": {"estimates_for", "lost_us", "time_us"},
    "lint d2048.hwx --chip m2 --fail-on never": {
        *("estimates_for", "lost_us", "time_us"),
        *("affected_bytes", "severity", "verdict"),
    },
}


def assert_kept(released, current, loose, where="$"):
    """Objects may gain keys, and `loose` keys keep only their type. All else is as it was."""
    assert type(current) is type(released), where
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in current, f"{where}.{key} is gone"
            if key in loose:
                assert type(current[key]) is type(value), f"{where}.{key}"
            else:
                assert_kept(value, current[key], loose, f"{where}.{key}")
    elif isinstance(released, list):
        assert len(current) == len(released), where
        for index, pair in enumerate(zip(released, current, strict=True)):
            assert_kept(*pair, loose, f"{where}[{index}]")
    else:
        assert current == released, where


def arguments(line):
    if ".mlpackage" in line:
        pytest.importorskip("coremltools")
    return line.split()


@pytest.mark.parametrize("line", GOLDEN)
def test_json(cli, line):
    result = cli(*arguments(line), "--format", "json")
    assert result.status == GOLDEN[line]["status"], result.err
    released, current = GOLDEN[line]["json"], result.json
    if line.startswith("rules"):  # the one list that may grow
        names = {rule["name"] for rule in released["rules"]}
        current["rules"] = [rule for rule in current["rules"] if rule["name"] in names]
    assert_kept(released, current, PROSE | CORRECTED.get(line, set()))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_lists_every_flag(cli, command):
    result = cli(*command.split()[1:], "--help")
    listed = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", result.out)
    assert result.status == 0
    assert set(COMMANDS[command]["flags"]) <= set(listed)


@pytest.mark.parametrize("line", CALLS)
def test_flags_and_arguments_are_accepted(cli, tmp_path, line):
    result = cli(*(word.replace("TMP", str(tmp_path)) for word in arguments(line)))
    assert result.status == CALLS[line], result.err
    assert result.out


def test_the_text_of_info_has_the_cycles(cli):
    assert re.search(r"cycles\W+491\b", cli("info", "d2048.hwx").out)


def test_the_gravest_and_costliest_findings_come_first(cli):
    text = cli("lint", "mixed.hwx", "--all").out
    severities = re.findall(r"^\s*(error|warning|note)\b.*kernel-dma", text, re.MULTILINE)
    assert severities == ["error", "error", "error", "warning", "note"]
    assert text.index("0x200000") < text.index("0x100000 ")
