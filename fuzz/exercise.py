"""What the fuzzer does with each input. The tests replay its findings through this too."""

import io
import zlib
from pathlib import Path

import tdtools
from tdtools.containers.hwx.stripping import copy_without_weights
from tdtools.files import reading
from tdtools.linting.builtin import builtin_rules
from tdtools.registers.catalog import catalog
from tdtools.render import dump, info, tasks
from tdtools.render.diff import diff_text
from tdtools.render.terminal import write_lines

FIXTURES = Path(__file__).parent.parent / "fixtures"
TARGETS = list(catalog().targets)
REFERENCES = {target: tdtools.load(FIXTURES / f"{target}.hwx") for target in TARGETS}


def exercise(data):
    """A file, or a byte that picks a target and then a bare stream. Only FormatError may come."""
    bare = bool(data) and data[0] < len(TARGETS)
    try:
        program = tdtools.load(data[1:], raw=TARGETS[data[0]]) if bare else tdtools.load(data)
    except tdtools.IncompleteError as error:
        program = error.program
    except tdtools.FormatError:
        return
    tdtools.lint(program, builtin_rules())
    if not bare and not program.errors:
        check_strip(data, program)
    result = tdtools.diff(REFERENCES[program.target], program, program)
    assert result or not program.errors
    if zlib.crc32(data) % 8 == 0:  # the views take longer than all the rest
        check_views(program, result)


def check_views(program, result):
    some, out = program.tasks[:2], io.StringIO()
    views = diff_text(result), info.info_text(program), tasks.tasks_text(program, some)
    for lines in (*views, dump.fields_text(program, some, None)):
        write_lines(lines, out)
    assert out.getvalue().replace("\n", "").isprintable()


def check_strip(data, program):
    copy = io.BytesIO()
    try:
        with reading(data) as file:
            copy_without_weights(file, copy)
    except tdtools.FormatError:
        return
    stripped = tdtools.load(copy.getvalue())
    assert [task.raw for task in stripped.tasks] == [task.raw for task in program.tasks]
