"""Measures the page of `tasks --format html` for a program the size of a speech encoder."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tdtools
from benchmarks.speed import command, report
from fixtures.build import dense, whole_h13_blocks, write_container
from tdtools.programs.containers.image import StreamPlan
from tests.output.browser import PROGRAMS, Browser, missing_programs

TASKS, MEBIBYTES = 14_000, 10
SECONDS = {"chromium": 2, "webkit": 6}
# Each task draws a number of its own for every field whose name has one of these.
VARIED = ("stride", "_base", "coeff_size", "_channels", "_width", "_height", "exe_cycles")


def unlike_program(count):
    """Return an h13 program of tasks as long as real ones, with random shapes, strides and lanes.

    Such tasks are not valid, so they have many findings too.
    """
    schema, draw = tdtools.schema("h13"), random.Random(0).randrange
    values = whole_h13_blocks() | dense("h13", 64, 64)
    (template,) = tdtools.load(tdtools.build_file("h13", [values])).tasks
    places = {write.address: write.offset // 4 for write in template.writes}
    varied = [
        (value, value.word.address // 4 if value.word.in_header else places[value.word.address])
        for value in map(schema.values.get, template.fields)
        if value and any(part in value.name for part in VARIED)
    ]
    tasks = []
    for _ in range(count):
        words = memoryview(bytearray(template.raw)).cast("I")
        for value, at in varied:
            numbers = value.field.values
            words[at] = value.replace(words[at], numbers[draw(1, min(len(numbers), 1 << 14))])
        tasks.append(words.tobytes())
    layers = {"main": {n: [f"encoder.layers.{n // 600}.op_{n}"] for n in range(count)}}
    return write_container(schema, [StreamPlan("main", tasks)], (), 1 << 30, layers=layers)


def measurements(folder):
    """Yield rows of what was done, its cost, and a figure with its unit and target."""
    model = folder / "unlike.hwx"
    model.write_bytes(unlike_program(TASKS))
    line, name = ["tasks", model, "--format=html"], "tasks --format=html, no two tasks alike"
    page = subprocess.check_output([sys.executable, "-m", "tdtools", *line], text=True)
    cost = command(*line)()
    yield name, cost, len(page) / 2**20, " MiB of page", MEBIBYTES
    for engine in PROGRAMS:
        if not missing_programs(engine):
            with Browser(engine, folder) as browser:
                browser.open("")  # so that the browser's own start is not timed
                start = time.perf_counter()
                browser.open(page)
                seconds = time.perf_counter() - start
                yield name, cost, seconds, f" s to open in {engine}", SECONDS[engine]


def main():
    with tempfile.TemporaryDirectory() as folder:
        return report(measurements(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
