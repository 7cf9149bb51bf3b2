"""A run of lint over files and folders, on all cores and in a stable order."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tdtools import notch
from tdtools.errors import UsageError
from tdtools.files import STDIN
from tdtools.linting.discovery import find_programs
from tdtools.linting.reports import Report, lint_file
from tdtools.linting.rules import SEVERITIES, reaches
from tdtools.linting.settings import Settings

# It passes on the reports as they come, and is told how many there will be.
Progress = Callable[[Iterable[Report], int], Iterable[Report]]


@dataclass(frozen=True)
class LintRun:
    """The reports of all files, and their totals. `not_run` names the rules that are turned off."""

    settings: Settings
    files: Sequence[str]
    reports: Sequence[Report]
    warnings: Sequence[str]
    rules: Sequence[str]
    not_run: Sequence[str]

    @cached_property
    def errors(self) -> list[str]:
        return [f"{report.path}: {error}" for report in self.reports for error in report.errors]

    @cached_property
    def counts(self) -> Counter[notch.Severity]:
        return sum((report.counts for report in self.reports), Counter())

    @cached_property
    def exposure(self) -> notch.Exposure:
        return notch.total(report.exposure for report in self.reports)

    @property
    def task_count(self) -> int:
        return sum(report.task_count for report in self.reports)

    @property
    def read_count(self) -> int:
        """The number of files in which tasks were found."""
        return sum(report.task_count > 0 for report in self.reports)

    @property
    def incomplete_count(self) -> int:
        """The number of files that could not be checked in full."""
        return sum(bool(report.errors) for report in self.reports)

    @property
    def partly_checked(self) -> int | None:
        """The number of tasks that the validity rules could not check in full, if they ran."""
        counts = [each.partly_checked for each in self.reports if each.partly_checked is not None]
        return sum(counts) if counts else None

    @property
    def worst_severity(self) -> notch.Severity | None:
        return max(self.counts, key=SEVERITIES.index, default=None)

    @property
    def worst_first(self) -> list[Report]:
        """The reports, ranked by trouble, then by severity, and then by the time lost."""

        def gravity(report: Report) -> tuple[bool, int, float]:
            worst = max(map(SEVERITIES.index, report.counts), default=-1)
            return bool(report.errors), worst, sum(group.lost_us for group in report.groups)

        return sorted(self.reports, key=gravity, reverse=True)

    @property
    def fails(self) -> bool:
        """Whether any finding is as grave as `--fail-on`."""
        return reaches(self.counts, self.settings.fail_on)


def lint_paths(
    paths: Iterable[str], settings: Settings, progress: Progress, *, with_layers: bool = False
) -> LintRun:
    """Lint these files, and the programs in these folders."""
    warnings = settings.check()
    search = find_programs(paths, bare=bool(settings.raw))
    reports = [Report(error.path or "", errors=[error.message]) for error in search.errors]
    lint_one = partial(lint_file, settings=settings, with_layers=with_layers)
    reports += progress(_on_all_cores(lint_one, search.files), len(search.files))
    warnings += search.warnings
    warnings += (f"{report.path}: {each}" for report in reports for each in report.warnings)
    is_strict = settings.strict or any(report.is_strict for report in reports)
    rules = [rule.name for rule in settings.rules(is_strict)]
    if not rules:  # known only now, since an .anec brings rules of its own
        raise UsageError("every rule is ignored, so there is nothing to check")
    not_run = [rule.name for rule in settings.usual_rules(is_strict) if rule.name not in rules]
    return LintRun(settings, search.files, reports, warnings, rules, not_run)


def _on_all_cores(lint_one: Callable[[str], Report], paths: Sequence[str]) -> Iterator[Report]:
    shared = [path for path in paths if _any_process_can_open(path)]
    workers = min(len(shared), os.cpu_count() or 1)
    if workers < 2:
        yield from map(lint_one, paths)
        return
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    pools = [ProcessPoolExecutor(workers, initializer=_start_worker)]
    try:
        with _ctrl_c_held():
            pending = {path: pools[0].submit(lint_one, path) for path in shared}
        for path in paths:
            try:
                yield pending.pop(path).result() if path in pending else lint_one(path)
            except BrokenExecutor:
                # Some worker died, perhaps over another file. Alone, this one shows if it was.
                pools.append(alone := ProcessPoolExecutor(1, initializer=_start_worker))
                attempt = alone.submit(lint_one, path)
                died = Report(path, errors=["the process that was linting it died"])
                yield died if attempt.exception() else attempt.result()
                alone.shutdown()
    except BaseException:
        for worker in multiprocessing.active_children():
            worker.kill()
        raise
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Put off Ctrl-C. Workers inherit that, as on a Mac they are slow to start and ignore it."""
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
