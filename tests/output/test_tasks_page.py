"""What a reader of the page of `tasks` sees."""

import json
import math
import re
import struct
import subprocess
import sys

import pytest

import tdtools
from benchmarks.page import unlike_program
from fixtures.build import dense, relu, residual_block
from tdtools.errors import UsageError
from tdtools.programs.query.conditions import Condition, predicate_for
from tdtools.programs.show import html
from tdtools.programs.show.curves import curve_of
from tdtools.testing.recipes import TANH
from tests.output.test_in_browser import (
    COLOURS,
    MIDDLE,
    OVERFLOW,
    assert_nothing_loaded_or_failed,
    luminance,
)

CELLS = "[...e.cells].map(cell => cell.textContent.trim())"


@pytest.fixture
def block(save):
    """The residual block, with weights and a table of tanh at the start of each of gelu's lanes."""
    recipe = residual_block()
    recipe.weights = bytearray(recipe.weight_bytes)
    for lane in recipe.load().tasks[2].lanes:
        recipe.weights[lane.base : lane.base + len(TANH)] = TANH
    return save(recipe.build())


def title(browser):
    return browser.each("#task h2")[0].partition(":")[0]


def arrives_at(browser, index):
    browser.wait_for(f"#row-{index}[aria-selected=true]")
    assert title(browser) == f"Task {index}"


def is_in_view(browser, selector):
    return browser.each(selector, f"e.contains(document.elementFromPoint(...{MIDDLE}))") == [True]


def listed(browser, query):
    browser.type("#search", query)
    return browser.each("#list a", "+e.firstChild.textContent")


def registers(browser):
    return {row[2]: row for row in browser.each("#fields tr", CELLS)}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_stands_alone_fits_a_phone_and_has_contrast(browser, visit, block, scheme):
    for path in (block, "fixtures/mlp.hwx"):
        assert visit("tasks", path, width=340, scheme=scheme, fragment="#task-2").status == 0
        assert title(browser) == "Task 2"
        assert_nothing_loaded_or_failed(browser)
        assert browser.evaluate(OVERFLOW) <= 0
        for pair in set(map(tuple, browser.each("body *:not(svg, svg *, input)", COLOURS))):
            darker, lighter = sorted(map(luminance, pair))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair


def test_the_overview_leads_to_its_tasks(browser, visit):
    visit("tasks", "fixtures/mlp.hwx")
    # Two tasks of two laps: 866 µs per lap, of which 605 are lost.
    assert browser.each("#overview tbody tr", CELLS)[1][:3] == [
        "conv 1x1, 8192x1x1 → 2048x1x1 2 tasks",
        "64 MiB",
        "3,464 µs, 2,419 µs lost",
    ]
    browser.click("#overview tr:nth-child(2) button")
    arrives_at(browser, 2)
    assert browser.each("#list a", "e.hash") == ["#task-2", "#task-6"]


def test_the_lost_time_leads_to_the_tasks_in_the_notch(browser, visit, save):
    tasks = [dense("h15", d, 4096) for d in (1024, 2048, 2044)]
    visit("tasks", save(tdtools.build_file("h15", tasks)), width=390, height=740)
    assert browser.each(".tiles button") == ["in 2 tasks"]
    browser.click(".tiles button")
    arrives_at(browser, 1)
    assert browser.each("#list a", "e.hash") == ["#task-1", "#task-2"]
    assert is_in_view(browser, "#task h2")


@pytest.mark.parametrize(("width", "height"), [(390, 740), (740, 340), (1100, 400)])
def test_a_link_shows_its_task(browser, visit, width, height):
    visit("tasks", "fixtures/mlp.hwx", width=width, height=height, fragment="#task-7")
    assert title(browser) == "Task 7" and is_in_view(browser, "#task h2")


def test_clearing_a_search_keeps_the_chosen_row_in_view(browser, visit):
    visit("tasks", "fixtures/mlp.hwx", width=390, height=740, fragment="#task-7")
    assert listed(browser, "conv") == [0, 2, 4, 6]
    listed(browser, "")
    assert is_in_view(browser, "#row-7")


def test_keys_links_and_history(browser, visit, block):
    visit("tasks", block)
    browser.press("/", "ArrowDown", "ArrowDown")
    assert (title(browser), browser.evaluate("location.hash")) == ("Task 2", "#task-2")
    flow = [row[-1] for row in browser.each("#buffers tbody tr", CELLS)]
    assert flow == ["from task 0, task 1", "", "feeds task 3"]
    browser.evaluate("document.querySelector('#buffers a').focus()")
    browser.press("Enter")
    arrives_at(browser, 0)
    assert browser.evaluate("document.activeElement.id") == "task"
    for step, index in (("back", 2), ("back", 1), ("forward", 2)):
        browser.evaluate(f"history.{step}()")
        arrives_at(browser, index)
    browser.evaluate("document.getElementById('list').focus()")
    browser.press("End")
    assert title(browser) == "Task 4"
    assert_nothing_loaded_or_failed(browser)


def test_searching(browser, visit, block):
    visit("tasks", block)
    for query, expected in {
        "CONV": [0, 1, 3],
        "conv down": [3],
        "res*al": [4],
        "task 3": [3],
        "up operation=conv 1x1 task>0": [1],
        "in_channels=256": [2, 3],
        "common.in_channels >= 0x100 out_channels<256": [3],
        "nonlinear_mode=lut": [2],
        "coeff_size[15]=128": [2],
        "0x100": [2, 3],
        "pe.scale=1.0 elementwise": [4],
        "in_chanels=1": [],
    }.items():
        assert listed(browser, query) == expected, query
    assert browser.each("#matches") == ["Cannot read in_chanels=1: no field is named in_chanels."]


def searched(browser, conditions):
    """For each condition, the tasks that are listed, or None if the page cannot read it."""
    return browser.evaluate(f"""{json.dumps(conditions)}.map((condition) => {{
      const box = document.getElementById("search");
      box.value = condition;
      box.dispatchEvent(new Event("input"));
      if (document.getElementById("matches").value.startsWith("Cannot read")) return null;
      return [...document.querySelectorAll("#list a")].map((row) => +row.firstChild.textContent);
    }})""")


def queried(program, condition):
    """The tasks of `query --where`, or None if it refuses the condition."""
    try:
        meets = predicate_for(Condition.parse(condition), program.schema)
    except UsageError:
        return None
    return [task.index for task in program.tasks if meets(task)]


def test_a_condition_means_what_it_does_in_query(browser, visit, block):
    visit("tasks", block)
    program = tdtools.load(block)
    readable = [
        *("operation=conv", "operation!=ADD", "operation!=conv 1x1", "operation = lut activation"),
        *("operation=con*", "task>=3", "in_channels==256", "in_channels>-1", "op_mode=CONV"),
        *("coeff_base[2-10]=0x800", "coeff_size!=0x800", "ne.bias_enable=0", "pe.scale>=0.5"),
    ]
    assert searched(browser, readable) == [queried(program, each) for each in readable]
    assert None not in searched(browser, readable)
    unreadable = [
        *("operation<3", "task=x", "in_channels=1.5", "in_channels=", "=3", "in_channels=>3"),
        *("in_*=256", "coeff_size[3-99]=0", "coeff_size[3-1]=0", "op_mode=no", "pe.scale=1"),
        *("pe.scale=1e99", "ne.mac_config=0", "coeff_base=i*0x800", '"task=1"', "bias_enable=0"),
    ]
    assert searched(browser, unreadable) == [None] * len(unreadable)
    assert "bias_enable is ambiguous; write " in browser.each("#matches")[0]


@pytest.mark.parametrize("target", ["h13", "h15", "h19"])
def test_every_name_is_read_as_query_reads_it(browser, visit, target):
    path = f"fixtures/{target}.hwx"
    visit("tasks", path)
    program = tdtools.load(path)
    full = {name for value in program.schema.values.values() for name in (value.name, value.array)}
    names = sorted(full | {name.partition(".")[2] for name in full})
    conditions = [f"{name}>0" for name in names if "[" not in name or "[1]" in name]
    assert searched(browser, conditions) == [queried(program, each) for each in conditions]


@pytest.mark.parametrize("name", ["ne.post_scale", "pe.scale"])  # an fp16 and an fp32
def test_floats_are_rounded_as_in_query(browser, visit, save, name):
    numbers = [1.442, -0.1, 0.0, 1.0, 2048.0, 2052.0, 6e-8, 65504.0, math.inf, math.nan]
    path = save(tdtools.build_file("h15", [{name: number} for number in numbers]))
    visit("tasks", path)
    values = "1.442 1.44238 1.443 -0.1 .1 0 -0.0 2049.0 2051.0 6e-08 1e-9 65519.0 65520.0 0x3c00"
    conditions = [f"{name}{how}{value}" for value in values.split() for how in ("=", "!=", "<")]
    program = tdtools.load(path)
    assert searched(browser, conditions) == [queried(program, each) for each in conditions]


def test_a_float_is_found_as_query_prints_it(browser, visit, corpus):
    visit("tasks", corpus / "built/h14_attention.anec")
    assert listed(browser, "pe.scale=1.442") == [4]


def test_registers_are_found_by_any_of_their_lanes(browser, visit):
    visit("tasks", "fixtures/mlp.hwx")
    for typed in ("coeff_size[3]", "coeff_size[0-15]", "0x55a0", "@0x055ac", "TD+0x144"):
        browser.type("#names", typed)
        assert list(registers(browser)) == ["kernel_dma.coeff_size[0-15]"], typed


def test_a_search_fills_in_defaults(browser, visit, save):
    tasks = [{"common.in_channels": 8}, {"common.out_channels": 8}]
    visit("tasks", save(tdtools.build_file("h15", tasks)))
    assert listed(browser, "in_channels=16") == [1]


@pytest.mark.parametrize("path", ["fixtures/d2048.hwx", "fixtures/h15_d2048.hwx"])
def test_registers_are_those_of_dump(browser, visit, path):
    visit("tasks", path)
    (task,) = tdtools.load(path).tasks
    before = registers(browser)
    assert before["kernel_dma.coeff_size[0-15]"][0].startswith("00100000 TD+0x")
    assert before["common.in_channels"][1:4] == [
        "0-16",
        "common.in_channels",
        "0x800 2,048 elements",
    ]
    assert before["common.in_channels"][4]
    assert "ne.nonlinear_mode" not in before
    browser.evaluate("document.getElementById('defaults').click()")
    shown = registers(browser)
    for name, number in task.fields.items():
        assert "[" in name or int(shown[name][3].split()[0], 0) == number, name
    lines = browser.evaluate("document.getElementById('hex').textContent").splitlines()
    words = [int(line.split()[1], 16) for line in lines]
    assert struct.pack(f"<{len(words)}I", *words) == task.raw
    browser.type("#names", "nonlinear_m")
    assert list(registers(browser)) == ["ne.nonlinear_mode"]


@pytest.mark.parametrize("chip", [[], ["--chip", "m1-max"]])
def test_findings_are_those_of_strict_lint(browser, visit, cli, chip):
    visit("tasks", "fixtures/mlp.hwx", *chip, fragment="#task-2")
    text = cli("lint", "fixtures/mlp.hwx", "--strict", "--format", "json", *chip).json
    expected = {
        f"{each['severity']} {each['rule']}: {each['message']}"
        for each in text["findings"]
        if each["task"] == 2
    }
    assert set(browser.each("#task .finding")) == expected
    assert browser.each("#row-2 b") == ["error"]
    assert listed(browser, "kernel-dma-notch") == [0, 2, 4, 6]
    visit("tasks", "fixtures/h15_d2048.hwx")
    assert browser.each("#task .finding")[-1].startswith("not fully checked: ")


def test_lanes_stand_against_the_band(browser, visit, save):
    values = dense("h15", 2048, 4096) | {"kernel_dma.coeff_size[1]": 1 << 19}
    visit("tasks", save(tdtools.build_file("h15", [values])))
    box = "(r => [r.top, r.height])(e.getBoundingClientRect())"
    [(_, band)], on, [clear] = (
        browser.each("#lanes .band", MIDDLE),
        browser.each("#lanes .on", box),
        browser.each("#lanes .clear", box),
    )
    assert len(on) == 15 and [on[0][0], on[0][1] / 2] == pytest.approx([band, clear[1]], abs=1)


def test_the_table_is_a_curve_unless_it_is_stripped(browser, visit, cli, block, tmp_path):
    visit("tasks", block, fragment="#task-2")
    knots = [float(text.split()[-1]) for text in browser.each("#table circle", "e.textContent")]
    assert knots == pytest.approx([math.tanh(k / 4 - 4) for k in range(33)], abs=1e-3)
    assert browser.each("#table text.x", "e.textContent") == ["-4", "-2", "0", "2", "4"]
    assert cli("strip", block, "-o", tmp_path / "bare.hwx").status == 0
    visit("tasks", tmp_path / "bare.hwx")
    browser.evaluate("location.hash = 'task-2'")
    arrives_at(browser, 2)
    assert "holds no weights" in browser.each("#table")[0] and not browser.each("#table svg")


@pytest.mark.parametrize(
    ("mode", "shift", "argument", "ends", "result"),
    [
        (0x02, 3, "x", ["-4", "0"], "f(x)."),
        (0x60, 3, "|x|", ["0", "4"], "f(|x|)."),
        (0x67, 6, "m, where |x| =", ["0.5", "1"], "f(m) × 2^−e."),
        (0xC9, 6, "m, where x =", ["0.5", "1"], "f(m) + e."),
        (0xC5, 4, "m, where x = m × 4^e", ["0", "2"], "f(m) × 2^e."),
        (0x0A, 5, "r, where", ["0", "1"], "f(r) × 2^⌊x⌋."),
        (0x33, 5, "knot", ["0", "32"], "not understood"),
        (0x01, -30000, "knot", ["0", "32"], "not understood"),
    ],
)
def test_axes_follow_the_mode(mode, shift, argument, ends, result):
    curve = curve_of(TANH[:82] + struct.pack("<hH", shift, mode))
    assert curve["titles"][0].startswith(argument) and curve["ticks"][::4] == ends
    assert result in curve["caption"]
    assert curve["used"][0] == (8 if mode == 0xC5 else 0)  # there, m is at least ½


def test_a_mode_without_knots_draws_none():
    assert "knots" not in curve_of(TANH[:82] + struct.pack("<hH", 0, 0x64))


def test_a_real_softmax_looks_up_powers_of_two(browser, visit, corpus):
    visit("tasks", corpus / "streams/h13_softmax.bin", "--raw", "h13", fragment="#task-2")
    knots = [float(text.split()[-1]) for text in browser.each("#table circle", "e.textContent")]
    assert knots == pytest.approx([2 ** (k / 32) for k in range(33)], abs=1e-3)


def test_the_page_needs_no_numpy(block):
    code = "import sys; sys.modules['numpy'] = None; from tdtools.cli.main import main; main()"
    line = [sys.executable, "-c", code, "tasks", block, "--format", "html"]
    assert '"knots":[-0.99' in subprocess.check_output(line, text=True)


def test_task_narrows_the_page(browser, visit, block):
    visit("tasks", block, "--task", "1-2", fragment="#task-4")
    assert browser.each("h1")[0].startswith("2 of 5 tasks")
    assert title(browser) == "Task 4 is not on this page."
    browser.click("#search")
    assert listed(browser, "lut") == [2]
    browser.press("Enter")
    assert "feeds task 3 (not on this page)" in browser.each("#buffers")[0]


def test_a_file_that_decodes_in_part_says_so(browser, visit, save):
    task = tdtools.build_task("h15", relu("h15", 8) | {"ne.nonlinear_mode": "lut"})
    result = visit("tasks", save(task + bytes(-len(task) % 16) + task[:40]), "--raw", "h15")
    assert result.status == 2 and browser.each(".trouble h1")[0].startswith("Incomplete")
    assert result.err.strip().removeprefix("tdtools: error: ") in browser.each(".message")[0]
    assert "cannot be drawn" in browser.each("#table")[0]


def test_names_stay_text(browser, visit, save):
    name = "</title></script><!--<script>\"'><img src=x onerror=alert(1)>{{7*7}}é\x1b\u202e"
    recipe = residual_block()
    recipe.layers = {0: [f"layer{name}"]}
    recipe.tensors = [
        tdtools.Tensor(f"{t.name}{name}", name, t.direction, t.element_type, t.shape, t.strides)
        for t in recipe.tensors
    ]
    options = {"tensors": recipe.tensors, "layers": recipe.layers}
    visit("tasks", save(tdtools.build_file("h13", {name: recipe.tasks}, **options)), width=340)
    shown = name.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    for before in ("Layer layer", "procedure ", "input x"):
        assert before + shown in browser.each("#task")[0]
    assert browser.evaluate("document.querySelectorAll('img, [onerror]').length") == 0
    assert browser.evaluate(OVERFLOW) <= 0
    assert_nothing_loaded_or_failed(browser)


def test_a_long_program_is_deflated_and_whole(browser, visit, save):
    path = save(unlike_program(700))
    page = visit("tasks", path, fragment="#task-699").out
    assert not re.search(r'text/plain">\{', page)
    arrives_at(browser, 699)
    assert len(browser.each("#list a")) < 50
    browser.press("/", *["PageUp"] * 3, "PageDown")
    [(_, middle)] = browser.each("[aria-selected=true]", MIDDLE)
    assert 0 < middle < browser.evaluate("innerHeight")
    browser.evaluate("location.hash = 'task-699'")
    arrives_at(browser, 699)
    last = tdtools.load(path).tasks[699]
    assert int(registers(browser)["l2.result_base"][3].split()[0], 0) == last["l2.result_base"]
    assert listed(browser, f"op_69 coeff_size[7]={last['kernel_dma.coeff_size[7]']}") == [699]
    assert_nothing_loaded_or_failed(browser)


def test_too_many_tasks_are_refused(cli, monkeypatch):
    monkeypatch.setattr(html, "MAX_TASKS", 4)
    line = "tasks", "fixtures/mlp.hwx", "--format", "html"
    result = cli(*line)
    assert (result.status, result.out) == (2, "") and "--task 0-3" in result.err
    assert cli(*line, "--task", "0-3").status == 0
