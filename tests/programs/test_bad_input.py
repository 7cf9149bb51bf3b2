import gc
import gzip
import io
import os
import signal
import struct
import subprocess
import sys
import tarfile
import weakref
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tdtools
from fixtures import build
from fuzz.exercise import exercise

FIXTURES = {
    path.name: path.read_bytes() for path in sorted(Path(build.__file__).parent.glob("*.hwx"))
}
COMMANDS = [["info"], ["tasks"], ["dump"], ["lint"], ["diff", "fixtures/h15.hwx"]]
TDTOOLS = [sys.executable, "-m", "tdtools"]

# Offsets in a built file: the size of its first section, and its procedure command.
TEXT_SIZE = 0x90
PROCEDURE = FIXTURES["h15.hwx"].index(struct.pack("<2I", 4, 0x20F)) - 8


def patched(name, offset, value, form="<I"):
    data = bytearray(FIXTURES[name])
    struct.pack_into(form, data, offset, value)
    return bytes(data)


def task_at(name, index):
    return tdtools.load(FIXTURES[name]).tasks[index].offset


@pytest.mark.parametrize("name", FIXTURES)
@given(data=st.data())
def test_a_mutated_fixture_decodes_or_is_refused(name, data):
    content = bytearray(FIXTURES[name])
    places = st.sampled_from([at for at, byte in enumerate(content) if byte])
    for place in data.draw(st.lists(places | st.integers(0, len(content) - 1), max_size=4)):
        content[place] = data.draw(st.integers(0, 255))
    exercise(bytes(content))  # raises on anything else


@pytest.mark.parametrize("name", ["h11.hwx", "h15.hwx", "h19.hwx"])
def test_a_fixture_cut_anywhere_is_refused(name):
    for size in range(len(FIXTURES[name]) - 1, -1, -3):
        with pytest.raises(tdtools.FormatError):
            tdtools.load(FIXTURES[name][:size])


DAMAGE = {
    "count too high": (
        patched("h15.hwx", PROCEDURE + 0x830, 4),
        "task count of 4, but its stream has 3",
        3,
    ),
    "count too low": (
        patched("h13.hwx", PROCEDURE + 0x81C, 2),
        "task count of 2, but its stream has 3",
        3,
    ),
    "list ends early": (
        patched("h13.hwx", task_at("h13.hwx", 1) + 0x1C, 0),
        "no task accounts for",
        2,
    ),
    "list loops": (
        patched("h13.hwx", task_at("h13.hwx", 1) + 0x1C, 0x100),
        "the task list loops",
        2,
    ),
    "link leaves": (patched("h13.hwx", task_at("h13.hwx", 0) + 0x1C, 1 << 30), "cannot be at", 1),
    "stray bytes": (patched("h13.hwx", task_at("h13.hwx", 2) - 4, 7), "no task accounts for", 2),
    "size is zero": (patched("h15.hwx", task_at("h15.hwx", 1), 5), "no task accounts for", 1),
    "packet overruns": (patched("h15.hwx", task_at("h15.hwx", 1) + 32, 63 << 15), "runs past", 1),
    "stream overruns": (patched("h15.hwx", PROCEDURE + 0x824, 1 << 31), "has room for", 3),
    "section lies": (patched("h15.hwx", TEXT_SIZE, 1 << 30, "<Q"), "the file is cut off", 3),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_and_the_tasks_found_are_shown(damage, save, cli):
    data, cause, found = DAMAGE[damage]
    with pytest.raises(tdtools.IncompleteError, match=cause) as raised:
        tdtools.load(data)
    assert tdtools.diff(raised.value.program, raised.value.program)
    path = save(data)
    assert len(cli("tasks", path, "--format", "json").json["tasks"]) == found
    for command in [*COMMANDS, ["diff", path]]:
        result = cli(*command, path)
        assert result.status == 2
        assert f"tdtools: error: {path}: at offset 0x" in result.err
        assert "No findings" not in result.out
        assert cli(*command, path, "--format", "json").json["errors"]


def tar_archive():
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.hwx"))
    return data.getvalue()


MISTAKES = {
    "empty.hwx": (b"", "empty"),
    "lfs.hwx": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "tool": (b"\xcf\xfa\xed\xfe" + bytes(60), "ordinary Mach-O"),
    "model.zip": (b"PK\x03\x04" + bytes(60), "archive (zip)"),
    "model.hwx.gz": (gzip.compress(FIXTURES["h15.hwx"]), "archive (gzip)"),
    "model.tar": (tar_archive(), "archive (tar)"),
    "model.anec": (bytes(64), "Asahi"),
    "model.mlmodel": (b"\x08\x04\x12", "Core ML model"),
    "stream.bin": (b"\x01" + bytes(63), "--raw TARGET"),
    "future.hwx": (patched("h15.hwx", 8, 16), "subtype 16"),
    "commands.hwx": (patched("h15.hwx", 0x10, 2**32 - 1), "the limit is"),
    "command_bytes.hwx": (patched("h15.hwx", 0x14, 1 << 25), "cut off inside its load commands"),
    "zero_command.hwx": (patched("h15.hwx", 0x24, 0), "cannot be 0 bytes long"),
    "sections.hwx": (patched("h15.hwx", 0x60, 2**32 - 1), "cannot have 4294967295 sections"),
    "huge.hwx": (patched("h15.hwx", TEXT_SIZE, 1 << 60, "<Q"), "the limit is 2 GiB"),
    "framing.hwx": (patched("h15.hwx", 8, 4), "packed framing, which h13 has not"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_one_line_that_says_what_it_is(name, save, cli):
    content, advice = MISTAKES[name]
    path = save(content, name)
    for command in COMMANDS:
        result = cli(*command, path)
        assert result.status == 2
        assert result.err.startswith(f"tdtools: error: {path}: at offset 0x")
        assert advice in result.err
        assert result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "advice"), [("m.mlpackage", "tdtools plan"), ("m.mlmodelc", "mil_to_hwx")]
)
def test_a_core_ml_bundle(name, advice, save, cli):
    folder = save(b"{}", f"{name}/Manifest.json").parent
    for command in COMMANDS:
        result = cli(*command, f"{folder}/")
        assert (result.status, advice in result.err) == (2, True)


def test_a_protected_cache(monkeypatch, cli):
    def refuse(path, *_):
        raise PermissionError(1, "Operation not permitted", str(path))

    tdtools.schema("h15")
    monkeypatch.setattr(Path, "open", refuse)
    result = cli("info", "/Library/Caches/com.apple.aned/1/model.hwx")
    assert (result.status, "System Integrity Protection" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("data", "target", "cause"),
    [
        (FIXTURES["h15.hwx"], "h15", "leave out --raw"),
        (bytes(64), "h15", "no task writes any register"),
        (bytes(64), "h13", "no task writes any register"),
        (FIXTURES["h15.hwx"][task_at("h15.hwx", 0) - 16 :], "h14", "addresses are unknown"),
        (FIXTURES["h15.hwx"][task_at("h15.hwx", 0) - 16 :] + b"\x07", "h15", "no task accounts"),
    ],
    ids=range(5),
)
def test_a_wrong_bare_stream(data, target, cause):
    with pytest.raises(tdtools.FormatError, match=cause):
        tdtools.load(data, raw=target)


def test_names_from_a_file_are_never_control_sequences(save, cli):
    name = "\x1b[2J\x9b\u202e\r\n"
    tensor = tdtools.Tensor(name, name, "input", "int8", (1,) * 4, (1,) * 4)
    procedures = {name: [build.dense("h15", 2048, 4096)], "other": [{}]}
    path = save(tdtools.build_file("h15", procedures, tensors=[tensor]), f"{name}.hwx")
    for command in [*COMMANDS, ["lint", "--format=json"], ["info", "--raw=h15"]]:
        result = cli(*command, path)
        text = result.out + result.err
        assert text.replace("\n", "").isprintable()
        assert "[2J" in text


def test_standard_input_and_pipes():
    result = subprocess.run([*TDTOOLS, "lint", "-"], input=FIXTURES["mlp.hwx"], capture_output=True)
    assert (result.returncode, b"4 errors in 8 tasks" in result.stdout) == (1, True)
    read, write = os.pipe()
    os.write(write, FIXTURES["h15.hwx"])
    os.close(write)
    assert len(tdtools.load(f"/dev/fd/{read}").tasks) == 3
    os.close(read)


def test_an_endless_pipe_of_something_else_is_refused_by_its_start():
    class Endless(io.RawIOBase):
        def read(self, size):
            return b"y" * size

    with pytest.raises(tdtools.FormatError, match=r"not a \.hwx"):
        tdtools.load(Endless())


@pytest.mark.parametrize("ending", ["closed pipe", "Ctrl-C"])
def test_it_ends_quietly(ending, save):
    path = save(tdtools.build_file("h15", [tdtools.build_task("h15", build.relu("h15", 1))] * 2000))
    with subprocess.Popen(
        [*TDTOOLS, "dump", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().strip() == b""
        assert process.wait() == (130 if ending == "Ctrl-C" else -signal.SIGPIPE)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_size_that_lies_is_refused_under_a_memory_cap(save):
    import resource

    from fixtures.build import write_container
    from tdtools.programs.containers.image import StreamPlan

    streams = [StreamPlan("main", [tdtools.build_task("h15", {})])]
    head = bytearray(
        write_container(tdtools.schema("h15"), streams, (), 1 << 30, weights_follow=True)
    )
    struct.pack_into("<Q", head, TEXT_SIZE, 1 << 30)
    path = save(bytes(head))
    os.truncate(path, len(head) + (1 << 30))
    result = subprocess.run(
        [*TDTOOLS, "lint", path, save(DAMAGE["section lies"][0], "short.hwx")],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (400 << 20,) * 2),
    )
    assert result.returncode == 2
    assert b"overlaps section __TEXT,__text" in result.stderr
    assert b"the file is cut off" in result.stderr


def test_tasks_that_write_everywhere_are_refused():
    def task(first):
        packets = [word for n in range(7) for word in (63 << 26 | (first + n) << 8, *[0] * 64)]
        return struct.pack("<465I", *[0] * 10, *packets)

    with pytest.raises(tdtools.FormatError, match="more than 65536 addresses"):
        tdtools.load(tdtools.build_file("h13", [task(7 * n) for n in range(150)]))


def test_unknown_addresses_are_not_kept_for_ever():
    word = weakref.ref(tdtools.schema("h13").word_at(0x123450))
    gc.collect()
    assert word() is None
