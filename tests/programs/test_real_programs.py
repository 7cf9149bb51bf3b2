"""The programs whose results are known: what tdtools says that they do, read and write."""

import json

import pytest

import tdtools


@pytest.fixture(scope="module")
def programs(corpus):
    entries = json.loads((corpus / "programs.json").read_text())
    raw = [None if entry["file"].endswith(".hwx") else entry["target"] for entry in entries]
    return [
        (entry, tdtools.load(corpus / entry["file"], raw=target))
        for entry, target in zip(entries, raw, strict=True)
    ]


def test_none_breaks_a_validity_rule(programs):
    for entry, program in programs:
        rules = {finding.rule for finding in tdtools.lint(program, strict=True)}
        assert rules <= {"kernel-dma-notch", "kernel-dma-near-notch"}, entry["file"]


def test_reads_and_writes_lie_within_the_listed_tensors(programs):
    for entry, program in programs:
        tensors = entry["inputs"] + entry["outputs"]
        sizes = {each["slot"]: each["shape"][0] * each["strides"][0] for each in tensors}
        unused, sizes = set(sizes), {3: entry["scratch_bytes"]} | sizes
        for task in program.tasks:
            for access in (*task.sources, task.result):
                unused.discard(access.slot)
                if access.slot in sizes:
                    end = access.offset + access.size
                    assert end <= sizes[access.slot], (entry["file"], task.index, access.port)
        assert not unused, entry["file"]


def test_every_task_is_put_into_words(programs):
    for entry, program in programs:
        for task in program.tasks:
            assert "?" not in repr(task), entry["file"]
            assert "unknown" not in repr(task), entry["file"]


@pytest.mark.parametrize(
    ("name", "index", "operation", "result"),
    [
        ("depthwise_3x3_c64_s64", 0, "depthwise conv 3x3", "64x64x64"),
        ("conv1x1_c1024_n1024_g4", 0, "grouped conv 1x1, 4 groups", "256x16x16"),
        ("reduce_mean_c64_8x8_axes23", 0, "mean reduce", "64x1x1"),
        ("h13_softmax", 3, "sum reduce + reciprocal, 2560 groups", "1x1x1"),
        ("layernorm_c128_16x16", 1, "mean reduce of squared differences + rsqrt", "1x1x1"),
        ("layernorm_c128_16x16", 2, "gain and offset", "128x16x16"),
        ("reduce_max_c128_8x8_axis1", 0, "channel max", "1x8x8"),
    ],
)
def test_the_words(programs, name, index, operation, result):
    task = next(program for entry, program in programs if name in entry["file"]).tasks[index]
    assert (task.operation, str(task.output_shape)) == (operation, result)


def test_strided_lanes_read_the_whole_operand(programs):
    """The second operand has 8 batches of 47 tiles, each of 8 × 128 values."""
    task = next(program for entry, program in programs if "bmm" in entry["file"]).tasks[1]
    assert task.sources[-1].size == 8 * 47 * 8 * 128 * 2


@pytest.mark.parametrize("name", ["unicast_enable", "unicast_channels"])
def test_what_h14_leaves_out_is_what_its_h13_twin_writes(corpus, name):
    old, new = (
        tdtools.load(corpus / f"streams/{target}_matmul_m1_k2048_n4096.bin", raw=target).tasks[1]
        for target in ("h13", "h14")
    )
    assert f"common.{name}" not in new.fields
    assert new[name] == old[name]
