"""What the pages say, and how large they get. No browser is needed."""

import html
import re

import pytest

import tdtools
from fixtures.build import dense, relu
from tdtools.programs.diff.html import marked_digits
from tdtools.programs.registers.fields import Field

HTML = ("--format", "html")
LIMIT = 2_000_000


def verdict(page):
    mood, text = re.search(r'class="verdict (\w+)".*?<h1>(.*?)</h1>', page, re.S).groups()
    return mood, html.unescape(text)


def left_out(page, noun):
    return int(re.search(rf"page small: ([\d,]+) more {noun}", page)[1].replace(",", ""))


@pytest.fixture(scope="module")
def layers():
    """Of 300 sizes, none near the notch."""
    return [tdtools.build_task("h15", dense("h15", 32 * n, 64)) for n in range(1, 301)]


@pytest.mark.parametrize(
    ("arguments", "status", "mood", "text"),
    [
        ("lint h15", 0, "good", "No findings in 3 tasks of 1 file."),
        ("lint d2048", 1, "error", "1 error in 1 task of 1 file."),
        ("lint h15 missing", 2, "trouble", "Incomplete: 1 file could not be checked in full."),
        ("lint missing", 2, "trouble", "Nothing could be checked."),
        ("diff h15 h15", 0, "good", "No difference, in 3 tasks."),
        ("diff mlp mlp_split", 1, "note", "4 tasks split."),
    ],
)
def test_verdicts(cli, arguments, status, mood, text):
    command, *names = arguments.split()
    result = cli(command, *(f"fixtures/{name}.hwx" for name in names), *HTML)
    assert (result.status, verdict(result.out)[0]) == (status, mood)
    assert verdict(result.out)[1].startswith(text)
    assert result.out.isascii()


@pytest.mark.parametrize("command", [["lint"], ["diff"], ["diff", "--sweep", "D=1,2"]])
def test_what_was_not_decoded_is_neither_clean_nor_the_same(cli, save, layers, command):
    cut = save(layers[0] + bytes(-len(layers[0]) % 16) + layers[0][:40])
    result = cli(*command, cut, cut, "--raw", "h15", *HTML)
    mood, text = verdict(result.out)
    assert (result.status, mood) == (2, "trouble") and text.startswith("Incomplete")
    cause = result.err.splitlines()[0].removeprefix("tdtools: error: ")
    assert cause in html.unescape(result.out)


def test_the_rules_that_ran_are_named(cli):
    page = cli("lint", "fixtures/d2048.hwx", "--select", "kernel-dma-out-of-bounds", *HTML).out
    assert "Rules that ran: kernel-dma-out-of-bounds." in page


def test_100_000_tasks(cli, save, layers):
    tasks = [layers[n * n % 293] for n in range(100_000)]
    tasks[54_321] = tdtools.build_task("h15", dense("h15", 2048, 4096))
    stream = b"".join(task + bytes(-len(task) % 16) for task in tasks)
    page = cli("lint", save(stream), "--raw", "h15", *HTML).out
    assert len(page) < LIMIT
    assert verdict(page)[1] == "1 error in 100,000 tasks of 1 file."
    assert re.findall(r'class="on".*<title>task (\d+)', page) == ["54321"]
    assert f"100,000 points are drawn as {page.count('<title>task'):,} dots" in page


@pytest.mark.parametrize("options", [[], ["--sweep", "D=1,2"]])
def test_tasks_that_do_not_fit_are_counted(cli, save, layers, options):
    others = [dense("h15", 32 * n, 128) | {"header.exe_cycles": n} for n in range(1, 301)]
    paths = [save(tdtools.build_file("h15", t), name) for t, name in ((layers, "a"), (others, "b"))]
    page = cli("diff", *paths, paths[1] if not options else "--all", *options, *HTML).out
    assert len(page) < LIMIT
    assert page.count('<section class="task"') + left_out(page, "differing task") == 300


def test_findings_that_do_not_fit_are_counted(cli, save):
    plugin = save(
        "import tdtools\n"
        "@tdtools.rule('wordy', scope='program')\n"
        "def wordy(program):\n"
        "    yield from (f'{n} ' + '\\U000e0001' * 5000 for n in range(1000))\n",
        "wordy.py",
    )
    paths = [save(tdtools.build_file("h15", [relu("h15", 8)]), f"{n}.hwx") for n in (1, 2)]
    page = cli("lint", *paths, "--plugin", plugin, *HTML).out
    assert len(page) < LIMIT
    assert page.count('class="finding') + 2 * left_out(page, "wordy warning") == 2000
    assert "(4,402 more characters)" in page


def test_long_names_shrink_the_table_not_the_promise(cli, save, layers):
    names = ["'" * 240 + letter for letter in "ab"]
    others = [dense("h15", 32 * n, 128) for n in range(1, 301)]
    paths = map(save, (tdtools.build_file("h15", tasks) for tasks in (layers, others)), names)
    page = cli("diff", *paths, *HTML).out
    assert len(page) < LIMIT
    assert page.count('<section class="task"') + left_out(page, "differing task") == 300


def test_every_finding_of_many_files_comes_before_any_chart(cli, save, layers):
    clean, bad = (
        tdtools.build_file("h15", [each]) for each in (layers[0], dense("h15", 2048, 4096))
    )
    paths = [save(data, f"{n}.hwx") for n, data in enumerate([clean, bad] * 40)]
    page = cli("lint", *paths, "fixtures/mlp.hwx", *HTML).out
    assert re.search(r'<section id="file-1">\s*<h3>(\S+)', page)[1] == "fixtures/mlp.hwx"
    assert page.partition("<article>")[0].count('class="finding') == 42
    assert page.count("<article>") + left_out(page, "charted file") == 41
    assert all(f">{path}<" in page for path in paths)


def test_findings_are_not_left_out_of_a_page_with_room(cli, save):
    plugin = save(
        "import tdtools\n"
        "@tdtools.rule('many', scope='program')\n"
        "def many(program):\n"
        "    yield from map(str, range(3000))\n",
        "many.py",
    )
    page = cli("lint", "fixtures/h15.hwx", "--plugin", plugin, *HTML).out
    assert page.count('class="finding') == 3000


def test_more_findings_rank_higher(cli, corpus):
    page = cli("lint", corpus / "built", "--strict", *HTML).out
    counts = re.findall(r'<span class="\w+">(\d+ \w+)', page)
    assert counts[:5] == ["6 errors", "1 error", "1 error", "2 warnings", "1 warning"]
    assert "<article>" not in page


def test_a_rule_that_is_turned_off_is_named_under_the_verdict(cli):
    page = cli("lint", "fixtures/mlp.hwx", "--ignore", "kernel-dma-notch", *HTML).out
    assert verdict(page)[0] == "note"
    assert "Not run: kernel-dma-notch." in page.partition('<div class="tiles">')[0]


def test_every_piece_of_a_split_is_named_or_counted(cli, save):
    whole, pieces = [dense("h15", 2048, 4096)], [dense("h15", 2048, n) for n in (2560, 1536)]
    paths = [
        save(tdtools.build_file("h15", [*tasks, relu("h15", 8)] * 6), name)
        for tasks, name in ((whole, "a"), (pieces, "b"))
    ]
    assert "and 2 more tasks split in the same way; --all lists them" in cli("diff", *paths).out
    for options in (["--all"], HTML):
        text = re.sub("<.*?>", " ", cli("diff", *paths, *options).out)
        assert re.findall(r" b\s+task (\d+)", text) == [str(n) for n in range(18) if n % 3 < 2]


def test_negative_values_are_in_twos_complement():
    field = Field("offset", 0xF0, unit="signed")
    assert marked_digits(field, [None, -1, 7]) == [
        [],
        [("1", True), ("111", False)],
        [("0", True), ("111", False)],
    ]
