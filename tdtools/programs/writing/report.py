"""The text and JSON views of what `asm` and `convert` wrote."""

from collections.abc import Iterator
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, headings, paragraph, table
from tdtools.programs.lint.report import finding_json, findings_text, unchecked_text
from tdtools.programs.writing.ports import Port
from tdtools.programs.writing.save import Written

_KINDS = {"hwx": "a .hwx", "anec": "an .anec", "bare": "a bare stream"}


def written_text(written: Written) -> Iterator[Line]:
    program, findings, by_reason = written.program, written.findings, written.not_fully_checked
    yield from findings_text(findings, written.lines)
    yield from unchecked_text(by_reason)
    yield from (f"Embedded {path}." for path in written.embedded)
    what = f"{_KINDS[program.container]} of {wording.count(len(program.tasks), 'task')}"
    found = [wording.count(len(findings), "finding")] if findings else []
    if unchecked := sum(map(len, by_reason.values())):
        found.append(f"{wording.count(unchecked, 'task')} that could not be fully checked")
    summary = wording.listing(found) or "no findings"
    yield f"Wrote {program.path}: {what} for {program.target}, with {summary}."
    yield from _ports_text(written)


def _ports_text(written: Written) -> Iterator[Line]:
    if written.needs_ports:
        yield from paragraph(
            "The M2's loader needs this table of ports, passed to ane_m2_init_ports. Without one"
            f" it {written.needs_ports}."
        )
    elif written.ports:
        yield "The M2's loader binds it as meant, with or without this table of ports."
    if written.ports:
        rows = [[name, *map(str, numbers), f"{size:#x}"] for name, *numbers, size in written.ports]
        yield from table([headings(*Port._fields), *rows], right=range(1, 5), indent="  ")


def written_json(written: Written) -> dict[str, Any]:
    program = written.program
    return {
        "output": program.path,
        "container": program.container,
        "target": program.target,
        "task_count": len(program.tasks),
        "embedded": map(str, written.embedded),
        "findings": map(finding_json, written.findings),
        "not_fully_checked": (
            {"task": index, "reason": reason}
            for reason, indices in written.not_fully_checked.items()
            for index in indices
        ),
        "warnings": written.warnings,
        "ports": [port._asdict() for port in written.ports],
        "needs_ports": bool(written.needs_ports),
    }
