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
    "explain_chip": "explain m4-max",
    "explain_chips": "explain chips",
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
