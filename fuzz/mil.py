"""What the fuzzer does with MIL text."""

from pathlib import Path

from tdtools import FormatError
from tdtools.models.advice import make_options
from tdtools.models.coreml import text
from tdtools.models.coreml.layers import find_layers
from tdtools.models.coreml.load import CoreMLModel, ProgramFile, interpreting
from tdtools.models.coreml.rewrite import rewrite
from tdtools.models.read import Found
from tdtools.models.survey import Survey

PATH = Path("model.mil")


def exercise_mil(data):
    """Parse, plan and rewrite a program. Only FormatError may come, and what is printed parses."""
    axis = "in" if len(data) % 2 else "out"
    options = make_options(None, None, None, axis=axis, rows=None, fail_on="warning")
    try:
        program, style = text.parse(data)
        printed = text.unparse(program, style, {})
        with interpreting(PATH):
            layers = {"": find_layers(program)}
        model = CoreMLModel(PATH, [ProgramFile(PATH, {"": program}, bytes)], [], layers, False)
        operations = Survey(Found({"": model}), options).operations.get("", [])
        with interpreting(PATH):
            rewrite({op.layer: op.advice.pieces for op in operations if op.advice.pieces}, axis)
    except FormatError:
        return
    assert text.unparse(*text.parse(printed), {}) == printed
    rewritten, _ = text.parse(text.unparse(program, style, {}))
    assert len(find_layers(rewritten).layers) >= len(operations)
