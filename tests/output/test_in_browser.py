"""What a reader of the pages sees."""

import re

import pytest

import tdtools
from fixtures.build import dense, relu

PUBLISHED = [f"fixtures/d{d}.hwx" for d in (2044, 2048, 2052)]
PAGES = {
    "lint": ["lint", "fixtures/mlp.hwx", "fixtures/d2044.hwx"],
    "diff": ["diff", *PUBLISHED],
    "split": ["diff", "fixtures/mlp.hwx", "fixtures/mlp_split.hwx"],
    "many": ["diff", *(f"fixtures/h{n}.hwx" for n in range(13, 20))],
    "sweep": ["diff", *PUBLISHED, "--sweep", "common.in_channels"],
}
each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
MIDDLE = "(r => [r.x + r.width / 2, r.y + r.height / 2])(e.getBoundingClientRect())"
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"

# Each text's colour, and the nearest background behind it.
COLOURS = """(() => {
  let behind = e;
  while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentNode;
  return [getComputedStyle(e).color, getComputedStyle(behind).backgroundColor];
})()"""

BROKEN_NUMBERS = r"""(() => {
  const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    if (!node.parentNode.checkVisibility()) continue;
    for (const number of node.data.matchAll(/0x[\da-f]+|\d[\d,.]*\d/g)) {
      const range = new Range();
      range.setStart(node, number.index);
      range.setEnd(node, number.index + number[0].length);
      const lines = [...range.getClientRects()].filter((box) => box.width).map((box) => box.top);
      if (new Set(lines).size > 1) broken.push(number[0]);
    }
  }
  return broken;
})()"""


def luminance(colour):
    """As WCAG 2 defines it."""
    parts = (int(part) / 255 for part in re.findall(r"\d+", colour))
    red, green, blue = (c / 12.92 if c < 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def assert_nothing_loaded_or_failed(browser):
    assert browser.evaluate("problems") == []


@each_page
def test_a_page_stands_alone_and_fits_a_phone(browser, visit, page):
    assert visit(*page, width=340).status == 1
    assert_nothing_loaded_or_failed(browser)
    assert browser.evaluate("document.compatMode") == "CSS1Compat"
    assert browser.evaluate(OVERFLOW) <= 0
    assert min(browser.each("svg text, h1", "e.getBoundingClientRect().height")) >= 11


@pytest.mark.parametrize("name", ["lint", "sweep"])
@pytest.mark.parametrize(
    ("scheme", "media", "dark"),
    [("light", "screen", False), ("dark", "screen", True), ("dark", "print", False)],
)
def test_text_has_contrast(browser, visit, name, scheme, media, dark):
    visit(*PAGES[name], scheme=scheme, media=media)
    [(_, paper)] = browser.each("body", COLOURS)
    assert (luminance(paper) < 0.5) == dark
    for pair in browser.each("body *:not(svg, svg *)", COLOURS):
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair


@each_page
def test_a_page_prints(browser, visit, page):
    visit(*page, width=688, media="print")  # A4, less the margins
    assert browser.evaluate(OVERFLOW) <= 0
    assert not browser.each("input")
    assert 1 <= len(re.findall(rb"/Type /Page\b", browser.pdf())) <= 6


def test_lint_leads_with_its_verdict(browser, visit):
    visit("lint", "fixtures/mlp.hwx")
    assert browser.each("h1, h2, article h3") == [
        "4 errors in 8 tasks of 1 file.",
        "Findings",
        "Charts fixtures/mlp.hwx",
        "Lane size by task",
        "Where the estimated time goes",
    ]
    # Four tasks of two laps: 866 µs per lap, of which 605 are lost.
    assert browser.each(".tiles b")[:3] == ["4 tasks", "0 tasks", "6,928 µs"]
    floor, lost = browser.each(".bar rect", "e.getBoundingClientRect().width")[:2]
    assert lost / (floor + lost) == pytest.approx(605 / 866, abs=0.01)
    first, second = browser.each(".finding")
    assert "2 tasks (0, 4)" in first and "2 tasks (2, 6)" in second


def test_lanes_are_drawn_against_the_bands(browser, visit, save):
    tasks = [dense("h15", d, 4096) for d in (1024, 2048, 4092)] + [relu("h15", 64)]
    visit("lint", save(tdtools.build_file("h15", tasks)))
    plot = "figure:first-of-type .plot"
    (_, one_mib), (_, two_mib) = browser.each(f"{plot} .band", MIDDLE)
    [clear], [on], [near] = (browser.each(f"{plot} .{s}", MIDDLE) for s in ("clear", "on", "near"))
    assert clear[0] < on[0] < near[0]
    expected = [one_mib + (one_mib - two_mib) / 2, one_mib, two_mib]
    assert [clear[1], on[1], near[1]] == pytest.approx(expected, abs=1)
    assert "(3 of 4)" in browser.each("figcaption")[0]


def test_changed_bits_are_marked(browser, visit):
    visit(*PAGES["diff"])
    bits = browser.each('[data-row^="header.exe_cycles"] code', "e.innerHTML")
    # 0x1ea, 0x1eb and 0x1ec
    assert bits == [
        "0001 1110 1<mark>010</mark>",
        "0001 1110 101<mark>1</mark>",
        "0001 1110 1<mark>10</mark>0",
    ]


@pytest.mark.parametrize("name", ["diff", "sweep"])
def test_the_filter(browser, visit, name):
    visit(*PAGES[name])

    def rows_for(text):
        browser.type("#filter input", text)
        return browser.each("section tbody th", "e.textContent.replace(/ (TD.*)?$/, '')")

    everything = rows_for(" ")
    assert rows_for("L2 stride") == ["l2.src1_row_stride", "l2.src1_depth_stride"]
    assert browser.each("output") == [f'2 of {len(everything)} rows match "L2 stride"']
    assert len(browser.each(".multiples figure")) == (2 if name == "sweep" else 0)
    assert rows_for("coeff_*[0") == ["kernel_dma.coeff_size[0-15]"]
    assert rows_for("td+0x214") == ["l2.result_base"]
    for typed in ("coeff_size[3]", "coeff_size[0-15]", "coeff_size[2-5]", "0x0b8", "TD+0xb8"):
        assert rows_for(typed) == ["kernel_dma.coeff_size[0-15]"], typed
    assert rows_for("@0x1f88c") == rows_for("TD+0x0b4-0x0f0") == ["kernel_dma.coeff_size[0-15]"]
    assert rows_for("coeff_size[16]") == []
    assert rows_for("task 1") == browser.each("section") == []
    assert rows_for("task 0") == rows_for("task 0 conv") != []
    assert rows_for("") == everything
    assert_nothing_loaded_or_failed(browser)


def test_the_filter_finds_any_task_of_a_group(browser, visit, save):
    visit(*PAGES["split"])
    assert len(browser.each(".split tr")) == 16
    browser.type("#filter input", "task 9")
    assert browser.each(".split td")[:2] == ["mlp_split", "task 9"]
    browser.type("#filter input", "task 0")
    assert browser.each(".split td:first-child") == ["mlp", "mlp_split"]
    paths = [
        save(tdtools.build_file("h15", [dense("h15", d, 64), relu("h15", 8)] * 400), f"{d}.hwx")
        for d in (64, 128)
    ]
    visit("diff", *paths)
    for index, sections in ((798, 1), (799, 0)):
        browser.type("#filter input", f"task {index}")
        assert len(browser.each("section")) == sections


def test_lint_filters_its_findings_and_links_to_them(browser, visit):
    visit("lint", "fixtures/h15.hwx", *PUBLISHED, "fixtures/mlp.hwx", height=400)
    browser.type("#filter input", "task 6")
    [finding] = browser.each(".finding")
    assert "2 tasks (2, 6)" in finding
    assert browser.each("#files a")[:2] == ["fixtures/mlp.hwx", "fixtures/d2048.hwx"]
    browser.click("#files tr:nth-child(2) a")
    [(_, middle)] = browser.each(":target h3", MIDDLE)
    assert 50 < middle < 400 and "d2048.hwx" in browser.each(":target h3")[0]
    assert not any("h15.hwx" in heading for heading in browser.each("article h2"))


@pytest.mark.parametrize("width", [320, 720])
def test_numbers_do_not_break(browser, visit, width):
    five = ["diff", *(f"fixtures/h{n}.hwx" for n in range(13, 18))]
    for page in (
        five,
        PAGES["lint"],
        PAGES["split"],
        PAGES["sweep"],
        ["tasks", "fixtures/mlp.hwx"],
    ):
        visit(*page, width=width)
        assert browser.evaluate(BROKEN_NUMBERS) == [], page
        assert browser.evaluate(OVERFLOW) <= 0, page


def test_the_files_lie_on_the_estimated_curve(browser, visit):
    visit(*PAGES["sweep"])
    assert "a model's estimate" in browser.each("figure h3")[0]
    # 16 MiB in 866 µs and a call's 110; 16.93 GB/s was measured.
    assert browser.each(".plot .on", "e.textContent") == ["D = 2048: est. 17.2 GB/s"]
    plot = "main > figure .plot"
    [curve] = browser.each(f"{plot} .curve", "e.getAttribute('points').split(' ')")
    dots = browser.each(f"{plot} circle", "`${e.getAttribute('cx')},${e.getAttribute('cy')}`")
    assert len(dots) == 3 and {dot.replace("%", "") for dot in dots} <= set(curve)
    cells = browser.each(".notches tbody td")[:5]
    assert [cell.strip() for cell in cells] == ["1 MiB", "2048", "2017–2079", "2016", "2080"]
    assert len(browser.each(".multiples figure")) == 7
    assert len(browser.each(".multiples .curve")) == 6  # l2.result_base has no line


@pytest.mark.parametrize("command", [["lint"], ["diff"], ["diff", "--sweep", "D=1,2,3"]])
def test_names_stay_text(browser, visit, save, command):
    name = "</title></script>\"'><img src=x onerror=alert(1)>{{7*7}}é\x1b\u202e" + "w" * 200
    paths = [
        save(
            tdtools.build_file("h15", {name: [dense("h15", d, 4096)], "b": [relu("h15", 8)]}),
            f'<img src=x onerror="alert({d})">.hwx',
        )
        for d in (2044, 2048, 2052)
    ]
    visit(*command, *paths, width=340)
    [text] = browser.each("body")
    assert name.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e") in text
    assert paths[0].name in text
    assert browser.evaluate("document.querySelectorAll('img, [onerror]').length") == 0
    assert browser.evaluate(OVERFLOW) <= 0
    assert_nothing_loaded_or_failed(browser)
