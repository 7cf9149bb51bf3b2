from pathlib import Path
from xml.etree import ElementTree

import pytest

import tdtools
from fixtures.build import relu

FIXTURES = Path(__file__).parents[2] / "fixtures"


def rows(shown):
    tree = ElementTree.fromstring(f"<body>{shown._repr_html_()}</body>")
    return [[cell.text for cell in row] for row in tree.iter("tr")]


def test_a_task_shows_its_lanes_and_values():
    found = dict(rows(tdtools.load(FIXTURES / "d2048.hwx").tasks[0]))
    assert found["lanes"] == "16 × 0x100000"
    assert "in_channels=2048" in found["common"].split()


def test_a_long_program_is_cut_short_and_its_names_stay_text(save):
    name = "<script>&"
    data = tdtools.build_file("h15", [relu("h15", 8)] * 50, layers={0: [name]})
    found = rows(tdtools.load(save(data, "<b>.hwx")))
    assert found[1] == ["0", "relu activation", "8x1x1", "8x1x1", "-", name]
    assert found[21:] == [["and 30 more"]]


def test_a_diff_has_a_column_for_each_program():
    a, b = (tdtools.load(FIXTURES / f"d{d}.hwx") for d in (2044, 2048))
    assert ["0", "kernel_dma.coeff_size[0-15]", "0xff800", "0x100000"] in rows(tdtools.diff(a, b))
    assert "No difference, in 1 task." in tdtools.diff(a, a)._repr_html_()


def test_a_diff_says_what_it_did_not_compare():
    a, b, old, new = (
        tdtools.load(FIXTURES / f"{name}.hwx") for name in ("d2044", "d2048", "h13", "h15")
    )
    for diff, text in (
        (tdtools.diff(a, a), "Weights are not compared"),
        (tdtools.diff(a, b, fields="op_mode"), "No difference in the chosen fields"),
        (tdtools.diff(a, a, weights=True), "Incomplete."),
        (tdtools.diff(a, a, weights=True), "the file holds no weights"),
        (tdtools.diff(old, new), "only some files have or know; everything=True lists"),
    ):
        assert text in diff._repr_html_()


def test_a_partial_program_and_its_diff_say_so(save):
    task = tdtools.build_task("h15", relu("h15", 8))
    with pytest.raises(tdtools.IncompleteError) as caught:
        tdtools.load(save(task + bytes(-len(task) % 16) + task[:40]), raw="h15")
    program = caught.value.program
    assert "Incomplete: " in program._repr_html_()
    assert "Incomplete: " in tdtools.diff(program, program)._repr_html_()


def test_a_diff_shows_a_task_that_one_side_lacks(save):
    a, b = (
        tdtools.load(save(tdtools.build_file("h15", [relu("h15", 8)] * n), f"{n}.hwx"))
        for n in (1, 2)
    )
    assert any(row[1:3] == ["task", "absent"] for row in rows(tdtools.diff(a, b)))


def test_every_completion_is_a_key():
    task = tdtools.load(FIXTURES / "d2048.hwx").tasks[0]
    names = task._ipython_key_completions_()
    values = {name: task[name] for name in names}
    assert values["common.in_channels"] == values["in_channels"] == 2048
