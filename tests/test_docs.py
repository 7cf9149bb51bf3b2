"""The examples in the docs run, and print what the docs say."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import tdtools
from fixtures.build import dense, relu

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "fixtures/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def prose(page):
    """A page without its code blocks, whose comments look like headings."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", ["docs/library.md", "docs/programs/rules.md", "docs/models/pytorch.md"]
)
def test_python_examples(page, monkeypatch):
    if "pytorch" in page:
        pytest.importorskip("torch")
    monkeypatch.chdir(ROOT)
    source, names = "\n".join(blocks(page, "python")), {}
    assert "assert" in source
    exec(source, names)
    for test in [value for name, value in names.items() if name.startswith("test_")]:
        test()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name
)
def test_console_examples(page, cli, tmp_path, monkeypatch):
    """A page's commands run in turn, in a copy of the fixtures, as they may write files."""
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)
    for example in blocks(page, "console"):
        check_transcript(example.splitlines(), cli)


def check_transcript(example, cli):
    assert example[0].startswith("$ ")
    for line in example:
        if line.startswith("$ "):
            program, *arguments = shlex.split(line[2:], comments=True)
            assert program == "tdtools"
            result = cli(*(path for each in arguments for path in expanded(each)))
            printed = (result.out + result.err).splitlines()
        elif line.strip() not in ("...", ""):
            assert line in printed


def expanded(argument):
    """The files that a shell would put in place of a pattern."""
    matches = Path().glob(argument) if argument.startswith("fixtures/") else ()
    return sorted(matches) or [argument]


def test_a_layer_in_three_lines(cli, tmp_path, monkeypatch):
    page = "docs/programs/assembly.md"
    layer, two_tasks = blocks(page, "tds")
    monkeypatch.chdir(tmp_path)
    exec(blocks(page, "python")[0])
    Path("layer.tds").write_text(layer)
    check_transcript(blocks(page, "text")[0].splitlines(), cli)
    (task,) = tdtools.assemble(f"{layer}common.active_cores=3", "eight.anec").program.tasks
    assert [lane.size for lane in task.lanes] == [2 << 20] * 8
    np.save("w1.npy", np.eye(64))
    np.save("b1.npy", np.zeros(64))
    assert not tdtools.assemble(two_tasks, "two.anec").findings


def test_the_example_profile(save):
    (text,) = blocks("docs/notch.md", "toml")
    assert tdtools.notch.profile_for(save(text, "profile.toml")).lap_us == 740


def test_schema_examples(save):
    overlay, generation = blocks("docs/programs/schemas.md", "toml")
    assert "ne.picker" in tdtools.schema("h15", save(overlay, "mine.toml")).values
    assert tdtools.schema("h20", save(generation, "h20.toml")).subtype == 12


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r'(?:\]\(|src=")(?!http)([^)"#]*)#?([^)"]*)', prose(page))
    for target, anchor in links:
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_a_rule_in_the_library():
    @tdtools.rule("wide-output", severity="warning")
    def wide_output(task):
        if task["common.out_channels"] > 2048:
            yield f"{task['common.out_channels']} output channels"

    program = tdtools.load(tdtools.build_file("h15", [relu("h15", 8), dense("h15", 2048, 4096)]))
    findings = tdtools.lint(program, rules=[wide_output])
    assert [(f.rule, f.task, f.message) for f in findings] == [
        ("wide-output", 1, "4096 output channels")
    ]
