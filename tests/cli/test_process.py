"""A command as a process: its signals, and output that cannot be written."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures"
TDTOOLS = [sys.executable, "-m", "tdtools"]
LINT = [*TDTOOLS, "lint", FIXTURES / "mlp.hwx"]

needs_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


def redirected(command, redirection):
    return subprocess.run(
        ["sh", "-c", f'exec "$@" {redirection}', "sh", *command], capture_output=True, text=True
    )


def with_default_signals():
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_DFL)


@pytest.mark.parametrize("redirection", [">&-", pytest.param(">/dev/full", marks=needs_full_disk)])
@pytest.mark.parametrize("command", [LINT, [*TDTOOLS, "--help"]], ids=["lint", "help"])
def test_output_that_cannot_be_written_is_trouble(command, redirection):
    result = redirected(command, redirection)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize(
    "redirection", ["2>&-", pytest.param("2>/dev/full", marks=needs_full_disk)]
)
@pytest.mark.parametrize("option", ["--ignore=no-such-rule", "--raw=h99", "--no-such-option"])
def test_a_message_that_cannot_be_written_is_trouble(option, redirection):
    assert redirected([*LINT, option], redirection).returncode == 2


def test_a_closed_stderr_is_no_trouble_if_nothing_is_said_there():
    assert redirected([*LINT, FIXTURES / "h15.hwx"], "2>&-").returncode == 1


def test_a_short_write_is_trouble_without_a_buffer_too(tmp_path):
    with (tmp_path / "page.html").open("wb") as page:
        result = subprocess.run(
            [*TDTOOLS, "lint", FIXTURES / "h15.hwx", "--format=html"],
            stdout=page,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        )
    assert (result.returncode, b"cannot write to standard output" in result.stderr) == (2, True)


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core runs no workers")
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_parent(save, stop):
    plugin = """
import time, tdtools

@tdtools.rule("slow", scope="program")
def slow(program):
    print("started", flush=True)
    time.sleep(600)
"""
    command = [*LINT, FIXTURES / "h15.hwx", "--plugin", save(plugin, "slow.py")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, preexec_fn=with_default_signals, **pipes) as process:
        assert [process.stderr.readline() for _ in range(2)] == [b"started\n"] * 2
        process.send_signal(stop)
        assert process.communicate(timeout=60) == (b"", b"")  # both reach their end
    assert process.returncode == -stop


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core runs no workers")
def test_ctrl_c_is_quiet_while_workers_start_as_on_a_mac(save):
    script = """
import multiprocessing, signal
from tdtools.cli.main import main

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    main()
else:
    signal.raise_signal(signal.SIGINT)
"""
    command = [sys.executable, save(script, "start.py"), *LINT[3:], FIXTURES / "h15.hwx"]
    result = subprocess.run(command, capture_output=True, preexec_fn=with_default_signals)
    assert (result.returncode, result.stderr) == (1, b"")


def test_sigterm_leaves_no_draft(tmp_path):
    code = (
        "import os, time; from tdtools.cli.main import main;"
        " os.fsync = lambda _: time.sleep(600); main()"
    )
    command = [sys.executable, "-c", code, "strip", FIXTURES / "h15.hwx", "-o", tmp_path / "a.hwx"]
    with subprocess.Popen(command, preexec_fn=with_default_signals) as process:
        while not any(each.stat().st_size for each in tmp_path.iterdir()):
            assert process.poll() is None
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, list(tmp_path.iterdir())) == (-signal.SIGTERM, [])


@pytest.mark.parametrize("module", ["typer", "construct", "tdtools.cli.commands.lint"])
def test_ctrl_c_during_start_up_is_quiet(module):
    code = f"""
import signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter())
from tdtools.cli.main import main
main()
"""
    result = subprocess.run(
        [sys.executable, "-c", code, *LINT[3:]],
        capture_output=True,
        preexec_fn=with_default_signals,
    )
    assert (result.returncode, result.stdout, result.stderr) == (130, b"", b"")


@pytest.mark.parametrize(
    "command",
    [LINT, [*TDTOOLS, "--help"], [*TDTOOLS, "disasm", LINT[-1]]],
    ids=["lint", "help", "disasm"],
)
def test_a_closed_pipe_ends_a_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


def test_the_process_ends_in_silence_after_reading_symbols():
    line = [sys.executable, "-m", "tdtools", "info", "--symbols", "fixtures/h19.hwx"]
    result = subprocess.run(line, capture_output=True, cwd=Path(__file__).parents[2], check=True)
    assert result.stderr == b""
