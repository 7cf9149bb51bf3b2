"""The entry point, and the process around a command: signals, standard streams and the exit.

It imports little, so that Ctrl-C is quiet from the first moment.
"""

import gc
import os
import signal
import sys

_TROUBLE = 2
_INTERRUPTED = 128 + signal.SIGINT


def run(arguments: list[str]) -> int:
    """Run a command line in this process, and return its exit status."""
    from tdtools.cli.dispatch import execute, make_app

    return execute(make_app(arguments), arguments)


def main() -> None:
    """Run the command line of this process, and exit."""
    # A shell has a background job ignore some of these, and then so do we.
    stops = [
        each
        for each in signal.Signals
        if each.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(each) != signal.SIG_IGN
    ]
    if signal.SIGINT in stops:  # an exception in the middle of an import can turn into another
        signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    _reopen_output()
    # Tasks are many small objects without cycles, which the collector would visit again and again.
    gc.set_threshold(1_000_000, 50, 100)

    from tdtools.cli.dispatch import execute, make_app

    app = make_app(sys.argv[1:])
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        """Stop by an exception, so that drafts are removed and workers are ended."""
        received.append(number)
        raise KeyboardInterrupt

    try:
        for each in stops:
            signal.signal(each, unwind)
        status = execute(app, sys.argv[1:])
        for each in stops:
            signal.signal(each, signal.SIG_DFL)
    except BrokenPipeError:  # end quietly under `| head`, as other tools do
        status = _TROUBLE
        received += [each for each in signal.Signals if each.name == "SIGPIPE"]
    except (OSError, KeyboardInterrupt):  # not even the message could be written, or a signal came
        status = _TROUBLE
    if received and received[0] != signal.SIGINT:
        signal.signal(received[0], signal.SIG_DFL)
        signal.raise_signal(received[0])
    if received:
        os._exit(_INTERRUPTED)
    # Freeing a large program object by object would only delay the exit. LIEF, though, reports each
    # of its objects that is not freed.
    if "lief" not in sys.modules:
        gc.freeze()
    sys.exit(status if _flush_output() else _TROUBLE)


def _reopen_output() -> None:
    """Make every failed write raise OSError.

    An unbuffered stream, as under PYTHONUNBUFFERED, drops the rest of a short write without a word.
    Python leaves a closed stream None, and the next file to be opened would take its number.
    """
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)
        buffering, encoding = 1 if name == "stderr" else -1, stream and stream.encoding
        reopened = open(number, "w", buffering, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, reopened)


def _flush_output() -> bool:
    """Flush both streams, and say whether that worked."""
    is_flushed = True
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python must not try again as it exits, which would give status 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            is_flushed = False
    return is_flushed
