"""What the commands print."""

import pytest

D_FILES = "fixtures/d2044.hwx fixtures/d2048.hwx fixtures/d2052.hwx"
GOLDEN = {
    "info": "info fixtures/h19.hwx --symbols",
    "tasks": "tasks fixtures/mlp.hwx",
    "dump": "dump fixtures/h15_d2048.hwx",
    "dump_fields": "dump fixtures/h15.hwx --task 1- --field coeff_size,num_groups,l2.result_base",
    "dump_packets": "dump fixtures/h15.hwx --task 0 --packets",
    "diff": f"diff {D_FILES}",
    "diff_generations": "diff fixtures/d2048.hwx fixtures/h15_d2052.hwx",
    "diff_split": "diff fixtures/mlp.hwx fixtures/mlp_split.hwx",
    "diff_unequal": "diff fixtures/h15_d2048.hwx fixtures/h15.hwx",
    "lint": "lint fixtures/mlp.hwx fixtures/d2044.hwx fixtures/h15.hwx",
    "rules": "rules",
    "explain_register": "explain ne.mac_config",
    "explain_offset": "explain TD+0x1f0 fixtures/d2048.hwx",
}


@pytest.mark.parametrize("name", GOLDEN)
def test_text(cli, golden, name):
    result = cli(*GOLDEN[name].split())
    assert result.err == ""
    golden(name, result.out)


@pytest.mark.parametrize("name", GOLDEN)
def test_json_has_a_version_and_the_same_status(cli, name):
    result = cli(*GOLDEN[name].split(), "--format", "json")
    assert result.json["format_version"] == 1
    assert result.status == cli(*GOLDEN[name].split()).status


def test_dump_as_json(cli):
    document = cli("dump", "fixtures/d2048.hwx", "--format", "json").json
    (task,) = document["tasks"]
    assert (document["target"], task["index"], task["procedure"], task["size"]) == (
        "h13",
        0,
        "main",
        0x274,
    )
    assert {"offset": 0xB4, "address": 0x1F888, "value": 1 << 20} in task["registers"]
    assert task["fields"]["header.exe_cycles"] == 0x1EB
    assert task["fields"]["unknown.0x13840"] == 0
    assert (task["fields"]["ne.op_mode"], task["labels"]["ne.op_mode"]) == (0, "conv")


def test_dump_narrowed(cli):
    options = "--task", "0,2", "--field", "coeff_size[1]", "--format", "json"
    tasks = cli("dump", "fixtures/h15.hwx", *options).json["tasks"]
    assert [(task["index"], task["fields"]) for task in tasks] == [
        (0, {"kernel_dma.coeff_size[1]": 64 * 8 * 2}),
        (2, {"kernel_dma.coeff_size[1]": 128 * 2 * 2}),
    ]


@pytest.mark.parametrize("choice", ["3", "2-1", "x", "-1", ""])
def test_a_task_that_is_not_there(cli, choice):
    result = cli("dump", "fixtures/h15.hwx", f"--task={choice}")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
