"""Hypothesis strategies, for the authors of rules and for tdtools' own tests.

They need the `testing` extra.
"""

import textwrap
from collections.abc import Mapping, Sequence

from hypothesis import note
from hypothesis import strategies as st

from tdtools import notch
from tdtools.programs.build import build_file
from tdtools.programs.descriptors.generations import Schema, schema
from tdtools.programs.load import load
from tdtools.programs.program import Program, Task
from tdtools.programs.registers.catalog import catalog
from tdtools.programs.registers.fields import FieldRef
from tdtools.programs.registers.vocabulary import Given, fields_named
from tdtools.testing.valid import valid_recipes

__all__ = [
    "lane_sizes",
    "programs",
    "targets",
    "task_values",
    "tasks",
    "valid_programs",
]

Fixed = Mapping[str, int | str | st.SearchStrategy[int]]

# The builder works these out from the rest.
_FRAMING = ("task_size", "next_size", "next_pointer", "dependency_enable")
_SHAPE = [
    f"common.{side}_{axis}" for side in ("in", "out") for axis in ("channels", "height", "width")
]


def targets() -> st.SearchStrategy[str]:
    """Return a strategy of the shipped generations' names."""
    return st.sampled_from(list(catalog().targets))


def lane_sizes() -> st.SearchStrategy[int]:
    """Return a strategy of sizes in bytes, of which about half are on the notch or near it."""
    lap = notch.M3.period_bytes // notch.LINE_BYTES
    distances = st.just(0) | st.integers(-notch.M3.notch_lines - 1, notch.M3.notch_lines + 1)
    near = st.builds(lambda laps, lines: laps * lap + lines, st.integers(1, 8), distances)
    return (st.integers(1, 8 * lap) | near).map(lambda lines: lines * notch.LINE_BYTES)


@st.composite
def task_values(draw: st.DrawFn, target: str, values: Fixed | None = None) -> dict[str, int | str]:
    """Draw named values for `tdtools.build_task`: shapes, perhaps lanes, and any other fields.

    `values` fixes some of them, each to a value or to a strategy.
    """
    generation = schema(target)
    drawn: dict[str, int | str] = {}
    for value in draw(st.lists(st.sampled_from(_free_values(generation)), max_size=12)):
        drawn[value.name] = draw(_numbers(value))
    if generation.framing == "packed":
        for name in draw(st.lists(st.sampled_from(list(drawn)), max_size=2)) if drawn else ():
            if not (word := generation.values[name].word).in_header:
                drawn[word.slot.name] = draw(_numbers(word.slot))
    drawn |= {name: draw(_numbers(generation.values[name], lowest=1)) for name in _SHAPE}
    size = draw(lane_sizes())
    for core in range(draw(st.sampled_from([0, 1, 2, generation.lane_count]))):
        lane = {"enable": 1, "base": core * size, "size": size}
        drawn |= {f"kernel_dma.coeff_{name}[{core}]": number for name, number in lane.items()}
    for name, given in (values or {}).items():
        drawn[name] = draw(given) if isinstance(given, st.SearchStrategy) else given
    return drawn


@st.composite
def programs(
    draw: st.DrawFn, target: str | None = None, values: Fixed | None = None, max_tasks: int = 5
) -> Program:
    """Draw a program of tasks as `task_values` gives them, built and loaded as any file is."""
    target = target or draw(targets())
    members = draw(st.lists(task_values(target, values), min_size=1, max_size=max_tasks))
    return _noted(load(build_file(target, members)), members)


@st.composite
def tasks(draw: st.DrawFn, target: str | None = None, values: Fixed | None = None) -> Task:
    """Draw a single task of `target`, or of any generation."""
    return draw(programs(target, values, max_tasks=1)).tasks[0]


@st.composite
def valid_programs(draw: st.DrawFn, target: str | None = None, max_tasks: int = 6) -> Program:
    """Draw a program in which no validity rule has anything to find.

    Copies, activations, convolutions, elementwise tasks and reductions lead from the inputs to an
    output. Each passes its result on through scratch memory, L2 or a chain.
    """
    recipe = draw(valid_recipes(target, max_tasks))
    return _noted(recipe.load(), recipe.tasks)


def _noted(program: Program, members: Sequence[Mapping[str, Given]]) -> Program:
    """Return the program, and have Hypothesis print its tasks' values if the example fails."""
    for task, values in zip(program.tasks, members, strict=True):
        blocks: dict[str, str] = {}
        for name, value in values.items():
            block, rest = (
                fields_named(program.schema, name)[0].word.register.block,
                name.split(".", 1)[-1],
            )
            blocks[block] = f"{blocks.get(block, block + ':')} {rest}={value}"
        note(f"{program.target} {task!r}")
        for text in blocks.values():
            note(textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="    "))
    return program


def _free_values(generation: Schema) -> list[FieldRef]:
    return [
        value
        for value in generation.values.values()
        if not (value.word.in_header and value.field.name in _FRAMING)
    ]


def _numbers(value: FieldRef, lowest: int | None = None) -> st.SearchStrategy[int]:
    possible = value.field.values
    start = possible.start // possible.step if lowest is None else lowest
    steps = st.integers(start, possible[-1] // possible.step)
    return steps.map(lambda count: count * possible.step)
