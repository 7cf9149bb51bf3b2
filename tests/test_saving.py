"""No command replaces a file of another kind, or gives its output another kind's name."""

import numpy as np
import pytest

import tdtools
from tdtools.programs.containers.hwx.write import BUILDER
from tests.conftest import ROOT

RELU = ROOT / "fixtures/relu.hwx"
XOR = ["fixtures/xor.hwx", "--input", "x=fixtures/xor_x.npy"]


@pytest.fixture
def commands(tmp_path):
    """Each command that writes a file, by the suffix of that file."""
    text = tmp_path / "source.tds"
    tdtools.disassemble(RELU, text)
    return {
        ".npz": [["run", *XOR], ["weights", XOR[0]]],
        ".tds": [["disasm", RELU]],
        ".hwx": [["asm", text], ["strip", RELU], ["set", RELU, "exe_cycles=1"]],
        ".anec": [["asm", text], ["convert", RELU]],
        ".bin": [["asm", text]],
        ".toml": [["fit", "fixtures/timings/simulated.csv"]],
    }


@pytest.mark.parametrize("suffix", [".npz", ".tds", ".hwx", ".anec", ".bin", ".toml"])
def test_only_an_output_of_the_same_kind_is_replaced(cli, commands, tmp_path, suffix):
    output = tmp_path / f"out{suffix}"
    others = {"notes": b"my notes\n", "zeros": bytes(4096)}
    for other, (command, *_) in commands.items():
        if other not in (suffix, ".toml"):
            assert cli(*command, "-o", tmp_path / f"other{other}").status == 0
            others[other] = (tmp_path / f"other{other}").read_bytes()
    for command in commands[suffix]:
        output.write_bytes(b"")
        output.chmod(0o600)
        assert [cli(*command, "-o", output).err for _ in range(2)] == ["", ""]
        assert output.stat().st_size and output.stat().st_mode & 0o777 == 0o600
        for content in others.values():
            output.write_bytes(content)
            assert "so it is kept" in cli(*command, "-o", output).err
            assert output.read_bytes() == content


@pytest.mark.parametrize(
    ("suffix", "name"), [(".npz", "y.npy"), (".npz", "y.hwx"), (".bin", "y.tds"), (".tds", "y.ane")]
)
def test_another_kinds_name_is_refused(cli, commands, tmp_path, suffix, name):
    result = cli(*commands[suffix][0], "-o", tmp_path / name)
    assert result.status == 2 and f"out{suffix}" in result.err and not (tmp_path / name).exists()


def test_asm_keeps_a_program_from_another_compiler(cli, commands, save):
    theirs = RELU.read_bytes().replace(BUILDER.encode(), b"zin".ljust(len(BUILDER)))
    output = save(theirs)
    assert "that tdtools wrote" in cli(*commands[".hwx"][0], "-o", output).err
    assert output.read_bytes() == theirs


def test_each_text_keeps_its_own_weights(cli, save, tmp_path):
    task = tdtools.load(RELU).tasks[0].raw
    old, new = (tdtools.build_file("h14", [task], weights=each * 64) for each in (b"a", b"b"))
    tdtools.disassemble(old, tmp_path / "m.tds")
    (weights,) = tmp_path.glob("*.bin")
    edited = save((tmp_path / "m.tds").read_text(), "edited.tds")
    tdtools.disassemble(new, tmp_path / "m.tds")
    result = cli("asm", edited, "-o", tmp_path / "out.hwx")
    assert f"Embedded {weights}" in result.out
    assert (tmp_path / "out.hwx").read_bytes().endswith(b"a" * 64)

    weights.write_bytes(b"c" * 64)
    assert "sha256" in cli("asm", edited, "-o", tmp_path / "out.hwx").err
    with pytest.raises(tdtools.UsageError, match="so it is kept"):
        tdtools.disassemble(old, tmp_path / "m.tds")
    weights.unlink()
    weights.symlink_to("elsewhere")
    with pytest.raises(tdtools.UsageError, match="it is a link"):
        tdtools.disassemble(old, tmp_path / "m.tds")
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("../../x", "slot4"),
        ("/x", "slot4"),
        ("task0", "slot4"),
        ("a/b:0",) * 2,
        ("onnx::x[0]",) * 2,
    ],
)
def test_a_tensors_name_is_no_path_and_hides_no_trace(cli, tmp_path, name, saved):
    text = tmp_path / "xor.tds"
    tdtools.disassemble(ROOT / XOR[0], text)
    text.write_text(text.read_text().replace("output y", f'output "{name}"'))
    tdtools.assemble(text, tmp_path / "x.hwx")
    assert cli("run", tmp_path / "x.hwx", *XOR[1:], "--trace", "-o", tmp_path / "y.npz").status == 0
    with np.load(tmp_path / "y.npz") as arrays:
        assert arrays.files == ["task0", "task1", saved]
