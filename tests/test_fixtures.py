from pathlib import Path

import pytest

import tdtools
from fixtures import build

FOLDER = Path(build.__file__).parent
D_FILES = [FOLDER / f"d{d}.hwx" for d in (2044, 2048, 2052)]

# The published diff: TD+ offset, name, and the values at D = 2044, 2048 and 2052.
LANE = (0xFF800, 0x100000, 0x100800)
PUBLISHED = [
    (0x004, "header.exe_cycles", (0x1EA, 0x1EB, 0x1EC)),
    *((0x74 + 4 * i, f"kernel_dma.coeff_base[{i}]", [i * x for x in LANE]) for i in range(1, 16)),
    *((0xB4 + 4 * i, f"kernel_dma.coeff_size[{i}]", LANE) for i in range(16)),
    (0x134, "common.in_channels", (0x7FC, 0x800, 0x804)),
    (0x1F0, "l2.src1_row_stride", (0x7FC0, 0x8000, 0x8040)),
    (0x1F4, "l2.src1_depth_stride", (0x7FC0, 0x8000, 0x8040)),
    (0x214, "l2.result_base", (0x8FC0, 0x9000, 0x9050)),
]


def test_the_fixtures_are_current():
    on_disk = {
        path.name: path.read_bytes() for path in [*FOLDER.glob("*.hwx"), *FOLDER.glob("*.npy")]
    }
    assert on_disk == build.all_fixtures(), "run `make fixtures`"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.hwx")), ids=lambda path: path.name)
def test_a_fixture_says_who_built_it_and_has_no_weights(path):
    program = tdtools.load(path)
    assert "not by Apple" in program.compiler
    stored = [bool(section.offset) for section in program.sections if section.holds_weights]
    assert stored == [path.stem == "xor"]


def test_the_published_words_lie_at_their_offsets():
    for column, path in enumerate(D_FILES):
        (task,) = tdtools.load(path).tasks
        assert task.size == 0x274
        for offset, _, values in PUBLISHED:
            assert int.from_bytes(task.raw[offset : offset + 4], "little") == values[column]


def test_the_diff_is_the_published_table_and_no_more(cli):
    result = cli("diff", *D_FILES, "--format", "json")
    (task,) = result.json["tasks"]
    assert result.status == 1
    assert task["indices"] == [0, 0, 0]
    changes = {change["name"]: change["values"] for change in task["changes"]}
    assert changes == {name: list(values) for _, name, values in PUBLISHED}


def test_the_packets_are_those_of_a_real_task(corpus):
    real, built = (tdtools.load(p).tasks[0] for p in (corpus / "hwx/h13_gemm512.hwx", D_FILES[0]))
    assert [write[:2] for write in built.writes] == [write[:2] for write in real.writes]
