"""Finds the programs in files and folders, and works through them on all cores."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tdtools import filetypes
from tdtools.errors import FormatError
from tdtools.files import STDIN, Input, unreadable, walk
from tdtools.programs import containers

Result = TypeVar("Result")

_SUFFIXES = {suffix for container in containers.CONTAINERS for suffix in container.SUFFIXES}


@dataclass
class Search:
    """The programs that were found, and what went wrong on the way."""

    files: list[str] = field(default_factory=list)
    errors: list[FormatError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_programs(paths: Iterable[str], *, bare: bool = False) -> Search:
    """Return the files as given, and each folder's programs in the order of their names."""
    search, empty = Search(), []
    for path in dict.fromkeys(paths):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises if it is hidden)
        if is_folder and bare:
            cause = "a bare stream has no magic number to find it by; with --raw, name the files"
            search.errors.append(FormatError(cause, path=path))
            continue
        found = list(_programs_in(path, search)) if is_folder else [path]
        search.files += found
        if not found and (mistake := filetypes.by_name(path)):
            search.errors.append(FormatError(mistake, path=path))
        elif not found and not any(error.path == path for error in search.errors):
            empty.append(FormatError(_empty_folder_message(path), path=path))
    search.files = list(dict.fromkeys(search.files))
    if search.files:
        search.warnings += map(str, empty)
    else:
        search.errors += empty
    return search


def _empty_folder_message(folder: str) -> str:
    tree = walk(Path(folder), on_error=lambda _: None)  # the search has reported them
    inside = (name for _, folders, files in tree for name in sorted(folders + files))
    hints = (f"; as for {name}, {what}" for name in inside if (what := filetypes.by_name(name)))
    return f"no .hwx file is in this folder, under any name, and no .anec or .ane{next(hints, '')}"


def _programs_in(top: str, search: Search) -> Iterator[str]:
    for folder, _, names in walk(Path(top), search.errors.append):
        for path in (folder / name for name in names):
            try:
                if _is_program(path):
                    yield str(path)
            except OSError as error:
                search.errors.append(unreadable(str(path), error))


def _is_program(path: Path) -> bool:
    # By its name too, so that an LFS pointer or an empty model.hwx is reported, not passed over.
    # "._model.hwx" holds the Finder's attributes.
    is_named = path.suffix.lower() in _SUFFIXES and not path.name.startswith("._")
    if not path.is_file():
        return is_named and not path.exists()
    with path.open("rb") as opened:
        file = Input(str(path), opened, None)
        # Adobe AIR's extensions are zip files that are also named .ane.
        is_extension = path.suffix.lower() == ".ane" and file.read(0, 2) == b"PK"
        return (is_named and not is_extension) or containers.recognise(file) is not None


def on_all_cores(
    work: Callable[[str], Result], paths: Sequence[str], died: Callable[[str], Result]
) -> Iterator[Result]:
    """Yield the result of `work` for each path in order, or that of `died` if its process did."""
    shared = [path for path in paths if _any_process_can_open(path)]
    workers = min(len(shared), os.cpu_count() or 1)
    if workers < 2:
        yield from map(work, paths)
        return
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    pools = [ProcessPoolExecutor(workers, initializer=_start_worker)]
    try:
        with _sigint_blocked():
            pending = {path: pools[0].submit(work, path) for path in shared}
        for path in paths:
            try:
                yield pending.pop(path).result() if path in pending else work(path)
            except BrokenExecutor:
                # Some worker died, perhaps over another file. Alone, this one shows if it was.
                pools.append(alone := ProcessPoolExecutor(1, initializer=_start_worker))
                attempt = alone.submit(work, path)
                yield died(path) if attempt.exception() else attempt.result()
                alone.shutdown()
    except BaseException:
        for worker in multiprocessing.active_children():
            worker.kill()
        raise
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """Block Ctrl-C, so that new workers inherit the block until they can ignore the signal."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _start_worker() -> None:
    """Make this worker end with its parent, even if that is killed and cannot end it."""
    import multiprocessing
    import threading

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    # Ctrl-C reaches every process, and only the parent should react.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _any_process_can_open(path: str) -> bool:
    return path != STDIN and not path.startswith(("/dev/", "/proc/"))
