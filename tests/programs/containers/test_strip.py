import struct
import subprocess
import sys

import pytest

import tdtools
from fixtures.build import dense, write_container
from tdtools.programs.containers.image import StreamPlan

WEIGHTS = b"weights!" * 1024


@pytest.fixture
def model(save):
    """Its task is on the notch and reads past its weights; other bytes follow the weights."""
    streams = [StreamPlan("main", [tdtools.build_task("h15", dense("h15", 2048, 4096))])]
    head = write_container(tdtools.schema("h15"), streams, (), len(WEIGHTS), weights_follow=True)
    return save(head + WEIGHTS + b"trailer")


def test_only_the_weights_go(cli, model):
    original, small = model.read_bytes(), model.with_name("small.hwx")
    assert cli("strip", model, "-o", small).status == 0
    assert model.read_bytes() == original
    assert len(small.read_bytes()) == len(original) - len(WEIGHTS)
    assert b"weights!" not in small.read_bytes()
    assert small.read_bytes().endswith(b"trailer")
    assert cli("diff", model, small, "--format=json").json["container"] == []
    assert cli("diff", model, small).status == 0
    before, after = (cli("lint", path) for path in (model, small))
    assert "kernel-dma-out-of-bounds" in before.out
    assert (after.out.replace("small", "model"), after.err) == (before.out, "")
    tdtools.strip(small, model.with_name("again.hwx"))
    assert model.with_name("again.hwx").read_bytes() == small.read_bytes()


def test_tasks_that_lie_after_the_weights_move_up(save):
    data = bytearray(tdtools.build_file("h15", [dense("h15", 64, 64)]))
    text, _ = tdtools.load(data).sections
    for segment, offset in ((0x20, text.offset + len(WEIGHTS)), (0xB8, text.offset)):
        size = text.size if segment == 0x20 else len(WEIGHTS)
        struct.pack_into("<QQ", data, segment + 40, offset, size)
        struct.pack_into("<I", data, segment + 120, offset)
    path = save(bytes(data[: text.offset] + WEIGHTS + data[text.offset :]))
    tdtools.strip(path, path.with_name("small.hwx"))
    small = tdtools.load(path.with_name("small.hwx"))
    assert not tdtools.diff(tdtools.load(path), small)
    assert small.sections[0].offset == text.offset


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_it_never_writes_over_its_input(cli, model, link):
    original, output = model.read_bytes(), model.with_name("link.hwx") if link else model
    if link:
        getattr(output, link)(model)
    result = cli("strip", model, "-o", output)
    assert (result.status, "this is the input" in result.err) == (2, True)
    assert model.read_bytes() == original


def test_a_failure_leaves_the_output_as_it_was(cli, model, save, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    output = save(model.read_bytes() + b"old", "out.hwx")
    monkeypatch.setattr("os.fsync", fail)
    result = cli("strip", model, "-o", output)
    assert (result.status, "No space left" in result.err) == (2, True)
    assert output.read_bytes().endswith(b"old")
    assert sorted(path.name for path in model.parent.iterdir()) == ["model.hwx", "out.hwx"]


@pytest.mark.parametrize("name", ["tasks.bin", "tasks.hwx"])
def test_a_bare_stream_is_refused_without_advice_that_does_not_apply(cli, save, name):
    path = save(tdtools.build_task("h13", dense("h13", 64, 64)), name)
    result = cli("strip", path, "-o", path.with_name("small"))
    assert (result.status, "--raw" in result.err) == (2, False)
    assert "a bare task stream cannot be stripped" in result.err


def strip_from_a_pipe(source, output):
    command = [sys.executable, "-m", "tdtools", "strip", "-", "-o", output]
    return subprocess.run(command, input=source.read_bytes(), capture_output=True)


def test_it_never_writes_over_what_is_piped_in(model):
    original = model.read_bytes()
    result = strip_from_a_pipe(model, model)
    assert (result.returncode, b"same bytes as the input" in result.stderr) == (2, True)
    assert model.read_bytes() == original
    assert list(model.parent.iterdir()) == [model]


def test_a_stripped_copy_can_be_refreshed(model, save):
    small = save(tdtools.build_file("h15", [{}]), "small.hwx")
    assert strip_from_a_pipe(model, small).returncode == 0
    for source in (model, model.read_bytes(), small.read_bytes()):
        tdtools.strip(source, small)
        assert not tdtools.diff(tdtools.load(model), tdtools.load(small))


def test_it_never_writes_over_a_schema(cli, model, save):
    overlay = save('extends = "h15"\n', "mine.toml")
    assert cli("strip", model, "--schema", overlay, "-o", overlay).status == 2
    assert overlay.read_text() == 'extends = "h15"\n'


def test_the_symbol_table_moves_up_with_its_names(save):
    streams = [StreamPlan("prefill", [tdtools.build_task("h19", dense("h19", 64, 64))])]
    head = write_container(tdtools.schema("h19"), streams, (), len(WEIGHTS), weights_follow=True)
    data, table = bytearray(head), head.index(struct.pack("<2I", 2, 24)) + 8
    offset, count, names, size = struct.unpack_from("<4I", head, table)
    moved = len(head) + len(WEIGHTS) - offset
    struct.pack_into("<4I", data, table, offset + moved, count, names + moved, size)
    path = save(bytes(data) + WEIGHTS + head[offset : names + size])
    tdtools.strip(path, path.with_name("small.hwx"))
    assert tdtools.load(path.with_name("small.hwx")).procedures[0].name == "prefill"
