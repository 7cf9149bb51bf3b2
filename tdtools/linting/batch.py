"""Lints many files, on all cores, in a stable order."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from tdtools import notch
from tdtools.errors import FormatError
from tdtools.files import STDIN
from tdtools.linting import builtin
from tdtools.linting.engine import run_rules
from tdtools.linting.rules import Finding
from tdtools.linting.settings import Settings
from tdtools.loading import load_partial
from tdtools.program import Program
from tdtools.program.coverage import check_map_fits
from tdtools.program.signatures import Signature, signature_of
from tdtools.program.tasks import descriptor_of


class LayerKind(NamedTuple):
    """What the tasks of a repeated layer with weights have in common."""

    work: Signature
    lane_count: int
    estimate: notch.Estimate


@dataclass
class Report:
    """One file's results, as plain data. `exposures` are by procedure. `layers` has the indices of
    the tasks of each kind, if they were asked for."""

    path: str
    target: str | None = None
    task_count: int = 0
    findings: list[Finding] = field(default_factory=list)
    exposures: dict[str, notch.Exposure] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layers: dict[LayerKind, list[int]] = field(default_factory=dict)


def lint_file(path: str, settings: Settings, with_layers: bool = False) -> Report:
    try:
        program = load_partial(path, raw=settings.raw, schema=settings.overlays)
    except FormatError as error:
        return Report(path, errors=[error.message])
    with redirect_stdout(sys.stderr):  # a rule's print() must not end up in the JSON
        findings, failures = run_rules(program, settings.rules())
    errors = [error.message for error in program.errors] + list(map(str, failures))
    # Other commands can show unknown registers, but a lint that cannot see lanes has not passed.
    errors += filter(None, [check_map_fits(program.tasks)])
    return Report(
        path,
        program.target,
        len(program.tasks),
        _with_plain_data(findings, errors) if settings.plugins else findings,
        {procedure.name: notch.exposure(procedure.tasks) for procedure in program.procedures},
        errors,
        [warning for warning in program.warnings if warning not in errors],
        _layers(program) if with_layers else {},
    )


def lint_files(
    paths: Sequence[str], settings: Settings, with_layers: bool = False
) -> Iterator[Report]:
    lint_one = partial(lint_file, settings=settings, with_layers=with_layers)
    shared = [path for path in paths if _any_process_can_open(path)]
    workers = min(len(shared), os.cpu_count() or 1)
    if workers < 2:
        yield from map(lint_one, paths)
        return
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    # Ctrl-C reaches every process; only this one should react, by ending the others.
    pool = ProcessPoolExecutor(workers, None, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        pending = {path: pool.submit(lint_one, path) for path in shared}
        for path in paths:
            try:
                yield pending.pop(path).result() if path in pending else lint_one(path)
            except BrokenExecutor:
                # Some worker died, perhaps over another file. Alone, this one shows if it was.
                with ProcessPoolExecutor(1) as alone:
                    attempt = alone.submit(lint_one, path)
                died = Report(path, errors=["the process that was linting it died"])
                yield died if attempt.exception() else attempt.result()
    except BaseException:
        for worker in multiprocessing.active_children():
            worker.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _layers(program: Program) -> dict[LayerKind, list[int]]:
    layers: dict[LayerKind, list[int]] = {}
    for task in program.tasks:
        if estimate := notch.estimate(lanes := task.lanes):
            kind = LayerKind(signature_of(descriptor_of(task)), len(lanes), estimate)
            layers.setdefault(kind, []).append(task.index)
    return layers


def _any_process_can_open(path: str) -> bool:
    return path != STDIN and not path.startswith(("/dev/", "/proc/"))


def _with_plain_data(findings: list[Finding], errors: list[str]) -> list[Finding]:
    """A plugin's data may hold anything, but must cross to another process and into JSON."""
    trusted, broken = {rule.name for rule in builtin.builtin_rules()}, set()

    def plain(finding: Finding) -> Finding:
        try:
            return finding._replace(
                data=json.loads(json.dumps(dict(finding.data), allow_nan=False))
            )
        except (TypeError, ValueError) as error:
            if finding.rule not in broken:
                broken.add(finding.rule)
                place = "the program" if finding.task is None else f"task {finding.task}"
                errors.append(f"rule {finding.rule} failed on {place}: its data: {error}")
            return finding._replace(data={})

    return [finding if finding.rule in trusted else plain(finding) for finding in findings]
