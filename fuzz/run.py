"""Coverage-guided fuzzing with atheris. `make fuzz` runs it; arguments go to libFuzzer.

Inputs and crashes are kept in build/fuzz. With TDTOOLS_CORPUS set, real files are seeds too.
"""

import os
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tdtools"]):
    import tdtools
    from fuzz.assembly import exercise_assembly
    from fuzz.exercise import FIXTURES, TARGETS, anec_of, exercise
    from fuzz.mil import exercise_mil
    from tests.models.coreml import programs

WORK = Path("build/fuzz")
LONGEST = 0x7000  # real files have their tasks at 0x4000, and the shortest real MIL fits too


def exercise_any(data):
    texts = {b"program(": exercise_mil, b"format_v": exercise_assembly}
    texts.get(data[:8], exercise)(data)


def mil_seeds():
    yield programs.program(programs.dense(2048, 4096)).encode()
    if corpus := os.environ.get("TDTOOLS_CORPUS"):
        texts = (path.read_bytes() for path in Path(corpus).glob("coreml/**/model.mil"))
        yield from (text for text in texts if len(text) <= LONGEST)


def seeds():
    yield from mil_seeds()
    yield anec_of((FIXTURES / "h13.hwx").read_bytes())[:LONGEST]
    paths = list(FIXTURES.glob("*.hwx"))
    if corpus := os.environ.get("TDTOOLS_CORPUS"):
        paths += Path(corpus).glob("hwx/*.hwx")
        yield from (path.read_bytes() for path in Path(corpus).glob("anec/*.anec"))
    for path in paths:
        data, program = path.read_bytes(), tdtools.load(path)
        section = next(each for each in program.sections if each.holds_tasks)
        yield data[:LONGEST]
        yield tdtools.disassemble(data).encode()[:LONGEST]
        yield bytes([TARGETS.index(program.target)]) + data[section.offset :][: section.size]


if __name__ == "__main__":
    inputs = WORK / "inputs"
    inputs.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        (inputs / f"seed{number}").write_bytes(seed)
    limits = [f"-max_len={LONGEST}", "-timeout=10", "-rss_limit_mb=2048"]
    atheris.Setup([*sys.argv, *limits, f"-artifact_prefix={WORK}/", str(inputs)], exercise_any)
    atheris.Fuzz()
