"""The text and JSON views of what `asm` and `convert` wrote."""

from collections.abc import Iterator
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line
from tdtools.programs.assembly.save import Written
from tdtools.programs.lint.report import finding_json, findings_text

_KINDS = {"hwx": "a .hwx", "anec": "an .anec", "bare": "a bare stream"}


def written_text(written: Written) -> Iterator[Line]:
    program, findings = written.program, written.findings
    yield from findings_text(findings, written.lines)
    yield from (f"Embedded {path}." for path in written.embedded)
    what = f"{_KINDS[program.container]} of {wording.count(len(program.tasks), 'task')}"
    found = wording.count(len(findings), "finding") if findings else "no findings"
    yield f"Wrote {program.path}: {what} for {program.target}, with {found}."


def written_json(written: Written) -> dict[str, Any]:
    program = written.program
    return {
        "output": program.path,
        "container": program.container,
        "target": program.target,
        "task_count": len(program.tasks),
        "embedded": map(str, written.embedded),
        "findings": map(finding_json, written.findings),
    }
