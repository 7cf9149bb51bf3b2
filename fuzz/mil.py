"""What the fuzzer does with MIL text."""

from pathlib import Path

from tdtools import FormatError
from tdtools.models.advice import make_options
from tdtools.models.coreml import text
from tdtools.models.coreml.layers import find_layers
from tdtools.models.coreml.load import CoreMLModel, ProgramFile, interpreting
from tdtools.models.coreml.rewrite import rewrite
from tdtools.models.survey import survey_coreml

PATH = Path("model.mil")


def exercise_mil(data):
    """Parse, plan and rewrite a program. Only FormatError may come, and what is printed parses."""
    axis = "in" if len(data) % 2 else "out"
    options = make_options(None, axis, None, None, None, "warning")
    try:
        program, style = text.parse(data)
        printed = text.unparse(program, style, {})
        model = CoreMLModel(PATH, [ProgramFile(PATH, {"": program}, bytes)])
        operations = survey_coreml(model, str(PATH), options).operations
        with interpreting(PATH):
            rewrite({op.layer: op.advice.pieces for op in operations if op.advice.pieces}, axis)
    except FormatError:
        return
    assert text.unparse(*text.parse(printed), {}) == printed
    rewritten, _ = text.parse(text.unparse(program, style, {}))
    assert len(find_layers(rewritten).layers) >= len(operations)
