"""The text and JSON views of `tdtools set`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tdtools import wording
from tdtools.output.terminal import Line, headings, table
from tdtools.programs.edit.patch import Patched
from tdtools.programs.lint.report import finding_json, findings_text
from tdtools.programs.registers.report import value_text
from tdtools.programs.registers.runs import fold


def edits_text(patched: Patched) -> Iterator[Line]:
    """Yield the edits, one row per run of equal lanes, and then the findings that they caused."""
    find, rows = patched.program.schema.find, [headings("task", "value", "before", "after")]
    for task, edits in groupby(patched.edits, key=lambda edit: edit.task):
        for run in fold((ref, (e.before, e.after)) for e in edits if (ref := find(e.name))):
            numbers = (
                run.formula(column) or value_text(run.values[0].field, number or 0)
                for column, number in enumerate(run.rows[0])
            )
            rows.append([str(task), run.name, *numbers])
    yield from table(rows, right=(0,))
    yield ""
    yield from findings_text(patched.findings)
    caused = wording.count(len(patched.findings), "finding") if patched.findings else "no findings"
    yield f"Wrote {patched.program.path}. The edit caused {caused}."


def edits_json(patched: Patched) -> dict[str, Any]:
    """Return the edits and the findings that they caused."""
    return {
        "output": patched.program.path,
        "edits": (
            {"task": edit.task, "name": edit.name, "before": edit.before, "after": edit.after}
            for edit in patched.edits
        ),
        "findings": map(finding_json, patched.findings),
    }
