from pathlib import Path
from xml.etree import ElementTree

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
    assert "The tasks are the same" in tdtools.diff(a, a)._repr_html_()


def test_a_diff_shows_a_task_that_one_side_lacks(save):
    a, b = (
        tdtools.load(save(tdtools.build_file("h15", [relu("h15", 8)] * n), f"{n}.hwx"))
        for n in (1, 2)
    )
    assert any(row[1:3] == ["task", "absent"] for row in rows(tdtools.diff(a, b)))


def test_every_completion_is_a_key():
    task = tdtools.load(FIXTURES / "d2048.hwx").tasks[0]
    names = task._ipython_key_completions_()
    assert {name: task[name] for name in names}["common.in_channels"] == 2048
