"""What the fuzzer does with assembly text."""

from pathlib import Path
from tempfile import TemporaryDirectory

import tdtools


def exercise_assembly(data):
    """Assemble a text. Only FormatError may come, and what was written survives a round trip."""
    with TemporaryDirectory() as folder:
        text, output = (
            Path(folder, "in.tds"),
            Path(folder, "out" + (".hwx", ".anec", "")[len(data) % 3]),
        )
        text.write_bytes(data)
        try:
            first = tdtools.assemble(text, output).program
        except tdtools.FormatError:
            return
        tasks = [task.raw for task in first.tasks]
        tdtools.disassemble(first, text)
        assert [task.raw for task in tdtools.assemble(text, output).program.tasks] == tasks
