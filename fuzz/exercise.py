"""What the fuzzer does with each input. The tests replay its findings through this too."""

import io
import struct
import zlib
from pathlib import Path

import tdtools
from tdtools.files import reading
from tdtools.output.terminal import write_lines
from tdtools.programs.containers import container_of, recognise
from tdtools.programs.diff.report import diff_text
from tdtools.programs.lint.rules import builtin_rules
from tdtools.programs.program import totals_of
from tdtools.programs.registers.catalog import catalog
from tdtools.programs.show import dump, info, tasks
from tdtools.programs.show.listing import Listing

FIXTURES = Path(__file__).parent.parent / "fixtures"
TARGETS = list(catalog().targets)
REFERENCES = {target: tdtools.load(FIXTURES / f"{target}.hwx") for target in TARGETS}


def anec_of(hwx):
    """An h13 .hwx in Asahi's container, with weights of zeros, one output and one input."""
    program = tdtools.load(hwx)
    first, last, weights = program.tasks[0], program.tasks[-1], program.weight_bytes
    tasks = hwx[first.offset : last.offset + last.size]
    body = tasks + bytes(-len(tasks) % 16 + weights)
    sizes = len(body), first.size, len(program.tasks), len(tasks), weights
    tiles = -(-len(body) // 0x4000), 0, 0, 0, 1, 1
    return struct.pack("<QIIQQII6I", *sizes, 1, 1, *tiles).ljust(0x1000, b"\0") + body


def exercise(data):
    """Use a container, or a byte that picks a target and then a bare stream, in every way.

    Nothing but a FormatError may come of it.
    """
    with reading(data) as file:
        bare = bool(data) and data[0] < len(TARGETS) and not recognise(file)
    try:
        program = tdtools.load(data[1:], raw=TARGETS[data[0]]) if bare else tdtools.load(data)
    except tdtools.IncompleteError as error:
        program = error.program
    except tdtools.FormatError:
        return
    tdtools.lint(program, builtin_rules())
    if not bare and not program.errors:
        check_strip(data, program)
    result = tdtools.diff(REFERENCES[program.target], program, program, weights=True)
    assert result or not program.errors
    if zlib.crc32(data) % 8 == 0:  # the views take longer than all the rest
        check_views(program, result)


def check_views(program, result):
    some, out = program.tasks[:2], io.StringIO()
    views = (
        diff_text(result),
        info.info_text(totals_of(program)),
        tasks.tasks_text(Listing(program, some), flow=True),
    )
    for lines in (*views, dump.fields_text(program, some, None)):
        write_lines(lines, out)
    assert out.getvalue().replace("\n", "").isprintable()


def check_strip(data, program):
    copy = io.BytesIO()
    try:
        with reading(data) as file:
            container_of(file).copy_without_weights(file, copy)
    except tdtools.FormatError:
        return
    stripped = tdtools.load(copy.getvalue())
    assert [task.raw for task in stripped.tasks] == [task.raw for task in program.tasks]
