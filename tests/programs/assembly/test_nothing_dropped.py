"""What is typed is kept, or refused with its line. And the M2's loader binds a file as meant."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

import tdtools

ENDS = "input x shape=1x1x1x8\noutput y shape=1x1x1x8\n"
COPY = "task src1=x dst=y\n"


@pytest.fixture
def asm(cli, tmp_path):
    def asm(lines, *options, target="h14", name="out.anec"):
        (tmp_path / "in.tds").write_text(f"format_version 1\ntarget {target}\n{lines}")
        return cli("asm", tmp_path / "in.tds", "-o", tmp_path / name, *options)

    return asm


@pytest.mark.parametrize(
    ("target", "lines", "cause"),
    [
        ("h14", f"{ENDS}{COPY}task_size=9", "line 6: header.task_size must be 0x"),
        (
            "h13",
            f"{ENDS}{COPY}next_pointer=0x400\n{COPY}",
            "line 6: header.next_pointer must be 0x300",
        ),
        ("h13", f"{ENDS}{COPY}next_size=3\n{COPY}", "line 6: header.next_size must be"),
        ("h14", "task\npackets 0\npackets 1", "line 5: this task has a packets line already"),
        ("h14", "task a\ntask A:", "line 4: a task has the label a already"),
        ("h14", "compiler a\ncompiler b", "line 4: the text has a compiler line already"),
        ("h14", "layout gap=4\nlayout gap=8", "line 4: layout has gap already"),
        ("h14", "input 'x' shape=1x1x1x1", "line 3: 'x' has a stray quote"),
        ("h14", 'input a"b c" shape=1x1x1x1', 'line 3: a"b c" has a stray quote'),
        ("h14", "task layer=\u201cup\u201d", "line 3: \u201cup\u201d has a stray quote"),
        ("h14", "input size=64 shape=1x1x1x1", "line 3: shape= needs a name"),
        ("h14", "weights size=64 start=64", "line 3: start= needs a file"),
        ("h14", f"{ENDS}input z shape=1x1x1x8 type=int8\n{COPY}", "line 5: an .anec has no types"),
        ("h13", f"{ENDS}input z shape=1x1x1x8 strides=64,64,64,4\n{COPY}", "steps of 4 bytes"),
        ("h14", "".join(f"input x{n} shape=1x1x1x1\n" for n in range(10_000)), "line 255: no slot"),
    ],
    ids=lambda each: each[-30:],
)
def test_refusals(asm, tmp_path, target, lines, cause):
    result = asm(lines, target=target)
    assert (result.status, cause in result.err) == (2, True), result.err
    assert not (tmp_path / "out.anec").exists()


def test_a_link_that_is_right_is_taken(asm):
    assert asm(f"{ENDS}{COPY}next_pointer=0x300\n{COPY}", target="h13").status == 0


def test_a_type_that_the_tasks_use_is_kept(asm, tmp_path):
    assert asm(f"input x shape=1x1x1x8 type=int8\noutput y shape=1x1x1x8\n{COPY}").status == 0
    x = np.arange(-4, 4, dtype="int8")
    assert (tdtools.run(tmp_path / "out.anec", {"slot5": x})["slot4"] == x).all()


def test_convert_does_not_lose_a_type(asm, cli, tmp_path):
    asm(f"{ENDS}input z shape=1x1x1x8 type=float\n{COPY}", name="out.hwx")
    result = cli("convert", tmp_path / "out.hwx", "-o", tmp_path / "out.anec")
    assert (result.status, "z, which is float in steps of 4 bytes" in result.err) == (2, True)


def test_new_weights_for_a_disassembled_task_are_said_to_move(cli, tmp_path):
    cli("disasm", "fixtures/xor.hwx", "-o", text := tmp_path / "xor.tds")
    np.save(tmp_path / "w.npy", [[1, -1]])
    text.write_text(f"{text.read_text()}kernel w.npy\n")
    result = cli("asm", text, "-o", tmp_path / "new.hwx")
    assert (result.status, "kernel_dma.kernel_base is typed" in result.err) == (0, True)
    text.write_text(text.read_text().replace("kernel w.npy", "kernel w.npy table=gelu"))
    assert "must be lut" in cli("asm", text, "-o", tmp_path / "new.hwx").err


def test_a_task_that_was_not_fully_checked_is_not_called_clean(asm):
    result = asm(f"{ENDS}{COPY}ne.post_scale_shift=1")
    assert "no findings" not in result.out
    assert "with 1 task that could not be fully checked" in result.out
    report = json.loads(asm(f"{ENDS}{COPY}ne.post_scale_shift=1", "--format=json").out)
    assert "post_scale_shift" in report["not_fully_checked"][0]["reason"]


def test_the_table_of_ports(asm, tmp_path):
    """The rows and the header's word are as libane's ane_m2.c checks them."""
    lines = f"{ENDS}output z shape=1x300x1x8\ntensor t shape=1x1x1x8\ntask src1=x dst=t\n"
    lines += "task src1=t dst=y\ntask src1=t src2=z dst=z"
    report = json.loads(asm(lines, "--format=json").out)
    assert [list(port.values()) for port in report["ports"]] == [
        ["x", 0, 6, 6, 0x4000],
        ["y", 1, 4, 4, 0x4000],
        ["z", 1, 5, 5, 0x8000],
        ["scratch", 2, 0x40, 3, 0x4000],
    ]
    assert list(report["ports"][0]) == ["name", "dir", "buffer_id", "bar_slot", "tile_bytes"]
    assert report["needs_ports"] and "needs this table of ports" in asm(lines).out
    assert struct.unpack_from("<2I", (tmp_path / "out.anec").read_bytes(), 0x20) == (1, 1)
    early = asm(f"layout body=0x800\n{ENDS}{COPY}")
    assert "as meant" not in early.out and "reads the body at 0x1000" in early.err
    assert "header-mismatch" in asm(f"layout output_count=2\n{lines}").out
    assert json.loads(asm(lines, "--format=json", target="h13").out)["ports"] == []


@pytest.mark.parametrize(
    ("tasks", "needs"),
    [
        (COPY, False),
        ("task src1=x src2=x dst=y\ntask src1=x dst=y\ntable gelu", False),
        ("input b shape=1x1x1x8\ntask src1=x src2=b dst=y", False),
        ("input b shape=1x1x1x8\ntask src1=b dst=y", True),
        (f"{COPY}task src1=y dst=y", True),
        ("tensor t shape=1x1x1x8\ntask src1=x dst=t\ntask src1=t dst=y", True),
        (COPY * 129, True),
    ],
    ids=range(7),
)
def test_when_the_loader_needs_its_table(asm, tasks, needs):
    assert json.loads(asm(ENDS + tasks, "--format=json").out)["needs_ports"] == needs


def test_apples_matmul_needs_the_table(corpus, tmp_path):
    written = tdtools.convert(corpus / "hwx/h14_matmul.hwx", tmp_path / "m.anec")
    assert "kernel_base" in written.needs_ports
    (warning,) = tdtools.convert(corpus / "hwx/h15_matmul.hwx", tmp_path / "m.anec").warnings[-1:]
    assert "would refuse" in warning


@pytest.mark.parametrize("target", ["h13", "h14"])
def test_a_prefix_is_a_whole_program(asm, cli, tmp_path, target):
    doubling = "task src1=y dst=y\npe.scale=2.0\n"
    asm(ENDS + COPY + doubling * 3, target=target)
    result = cli("disasm", tmp_path / "out.anec", "--task=0-1", "-o", tmp_path / "prefix.tds")
    assert "2 tasks" in result.out
    asm(ENDS + COPY + doubling, target=target)
    assert cli("asm", tmp_path / "prefix.tds", "-o", tmp_path / "prefix.anec").status == 0
    assert (tmp_path / "prefix.anec").read_bytes() == Path(tmp_path / "out.anec").read_bytes()
