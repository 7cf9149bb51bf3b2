import csv
import io
from pathlib import Path

import pytest

import tdtools
from fixtures.build import dense, relu
from tdtools.programs.query import collect

SWEEP = [f"fixtures/d{d}.hwx" for d in (2044, 2048, 2052)]


@pytest.fixture
def table(cli):
    def run(*arguments):
        result = cli("query", "--format=csv", *arguments)
        assert (result.status, result.err) == (0, "")
        return list(csv.DictReader(io.StringIO(result.out)))

    return run


def test_without_fields_the_columns_are_what_differs(table, cli):
    rows = table(*SWEEP)
    assert list(rows[0])[:3] == ["path", "task", "operation"]
    changes = tdtools.diff(*map(tdtools.load, SWEEP)).tasks[0].changes
    assert set(list(rows[0])[3:]) == {change.name for change in changes}
    # A lane holds 256 channels of fp16.
    assert [row["kernel_dma.coeff_size[15]"] for row in rows] == [
        str(d * 256 * 2) for d in (2044, 2048, 2052)
    ]
    assert cli("query", *SWEEP).out.splitlines()[2].split()[-2:] == ["i*0x100000", "0x100000"]


@pytest.mark.parametrize("channels", [(8, 12), (12, 8), (8, 12, 12), (12, 8, 8)])
def test_a_column_differs_whichever_file_has_the_other_value(table, tmp_path, channels):
    for number, count in enumerate(channels):
        (tmp_path / f"{number}.hwx").write_bytes(tdtools.build_file("h15", [relu("h15", count)]))
    assert [int(row["common.in_channels"]) for row in table(tmp_path)] == list(channels)


def test_only_the_tasks_that_match_decide_what_differs(table):
    rows = table("fixtures/mlp.hwx", "--where", "in_channels=2048", "--where", "operation=conv")
    assert [row["task"] for row in rows] == ["0", "4"]
    assert "common.in_channels" not in rows[0]
    assert "header.task_id" in rows[0]


def test_a_written_default_is_no_difference(table, save):
    plain = relu("h15", 8)
    tasks = [plain, plain | {"num_groups": 1}, plain | {"num_groups": 1, "in_depth": 3}]
    path = save(tdtools.build_file("h15", tasks))
    assert [row["common.num_groups"] for row in table(path, "--field=num_groups")] == ["1"] * 3
    assert "common.num_groups" not in table(path)[0]
    assert [row["common.in_depth"] for row in table(path)] == ["1", "1", "3"]


def test_an_unknown_word_that_some_tasks_write_is_a_difference(table, save):
    plain = relu("h15", 8)
    path = save(tdtools.build_file("h15", [plain, plain | {"unknown.0x3000": 7}]))
    assert [row["unknown.0x3000"] for row in table(path)] == ["", "7"]


@pytest.mark.parametrize(
    ("condition", "tasks"),
    [
        ("in_channels=2048", [0, 3, 4, 7]),
        (" common.in_channels != 0x800 ", [1, 2, 5, 6]),
        ("in_channels<8192", [0, 3, 4, 7]),
        ("in_channels<=2047", []),
        ("in_channels<=2048", [0, 3, 4, 7]),
        ("in_channels>2048", [1, 2, 5, 6]),
        ("in_channels>=8192", [1, 2, 5, 6]),
        ("in_channels<99999999", list(range(8))),
        ("nonlinear_mode=relu", [1, 3, 5, 7]),
        ("coeff_size=0x200000", [0, 2, 4, 6]),
        ("coeff_base>=0x1e00000", [0, 2, 4, 6]),
        ("coeff_base[0-14]>=0x1e00000", []),
        ("task>=6", [6, 7]),
        ("operation=conv 1x1", [0, 2, 4, 6]),
        ("operation=CONV", [0, 2, 4, 6]),
        ("operation!=conv", [1, 3, 5, 7]),
        ("operation=add", []),
    ],
)
def test_conditions(table, condition, tasks):
    assert [int(row["task"]) for row in table("fixtures/mlp.hwx", "--where", condition)] == tasks


def test_floats_compare_as_floats(table, save):
    tasks = [relu("h15", 8) | {"ne.post_scale": scale} for scale in (-2.0, 0.5, 3.0)]
    path = save(tdtools.build_file("h15", tasks))
    assert [row["task"] for row in table(path, "--where=ne.post_scale<1.0")] == ["0", "1"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--where=in_channels", "quote it"),
        ("--where=in_channels=>3", "one of = != < <= > >="),
        ("--where=in_chanels=3", "did you mean common.in_channels"),
        ("--where=in_channels=many", "must be an integer"),
        ("--where=task=first", "whole number"),
        ("--where=operation<3", "only = or !="),
        ("--field=unknownx", "no value named unknownx"),
        ("--field=in_chanels", "did you mean common.in_channels"),
    ],
)
def test_mistakes_are_named(cli, option, cause):
    result = cli("query", *SWEEP, option)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err


def test_generations_mix(table):
    files = "fixtures/h13.hwx", "fixtures/h15.hwx"
    old, new = (tdtools.load(path).tasks[0] for path in files)
    rows = table(*files, "--field=in_channels,next_pointer", "--where=task=0")
    assert [row["common.in_channels"] for row in rows] == [
        str(task["in_channels"]) for task in (old, new)
    ]
    assert [row["header.next_pointer"] for row in rows] == [str(old["next_pointer"]), ""]
    assert {row["path"] for row in table(*files, "--where=next_pointer>=0")} == {files[0]}


def assert_columns_are_what_differs(cli, paths):
    tasks = [task for path in paths for task in tdtools.load(path).tasks]
    names = {name for task in tasks for name in task.fields}
    names.update(*(tdtools.load(path).schema.values for path in paths))
    differing = {name for name in names if len({t[name] for t in tasks if name in t}) > 1}
    assert set(cli("query", *paths, "--format=json").json["columns"]) == differing
    return differing


def test_a_value_that_is_constant_in_each_generation_can_differ(cli, save):
    extras = {"h14": {}, "h15": {"unknown.0x3000": 7, "header.log_events.unnamed": 1 << 26}}
    paths = [
        save(tdtools.build_file(target, [relu(target, 8) | extra]), f"{target}.hwx")
        for target, extra in extras.items()
    ]
    assert assert_columns_are_what_differs(cli, paths) >= set(extras["h15"])


def test_the_columns_of_real_generations_are_what_differs(cli, corpus):
    assert_columns_are_what_differs(cli, sorted(corpus.glob("programs/*.hwx")))


def test_an_overlay_names_columns_and_conditions(table, save):
    overlay = 'extends = "h15"\n[mine]\nbase = 0x3000\nknob = { at = 0, bits = "0-7" }\n'
    tasks = [relu("h15", 8) | {"unknown.0x3000": number} for number in (5, 6, 7)]
    paths = [save(tdtools.build_file("h15", tasks), name) for name in ("a.hwx", "b.hwx")]
    rows = table(*paths, "--schema", save(overlay, "mine.toml"), "--where=knob>5")
    assert [row["mine.knob"] for row in rows] == ["6", "7"] * 2


def test_a_bad_file_does_not_stop_the_rest(cli, save, tmp_path):
    save(b"", "a.hwx")
    save(Path(SWEEP[0]).read_bytes(), "b.hwx")
    result = cli("query", tmp_path, "--field=in_channels", "--format=json")
    assert result.status == 2
    assert [error["path"] for error in result.json["errors"]] == [str(tmp_path / "a.hwx")]
    assert [task["values"] for task in result.json["tasks"]] == [{"common.in_channels": 2044}]
    assert "a.hwx" in result.err


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", '="a",b'])
def test_no_cell_is_a_formula(table, save, tmp_path, monkeypatch, name):
    save(tdtools.build_file("h15", [relu("h15", 8)], layers={0: [name]}), name)
    monkeypatch.chdir(tmp_path)
    (row,) = table("--", name)
    assert (row["path"], row["layers"]) == (f"./{name}", f"'{name}")


def test_rows_keep_their_order_across_chunks(table, save, monkeypatch):
    monkeypatch.setattr(collect, "_ROWS_AT_ONCE", 3)
    tasks = [relu("h15", n) if n % 3 else dense("h15", n, 16) for n in range(32, 352, 32)]
    rows = table(save(tdtools.build_file("h15", tasks)))
    assert [int(row["common.in_channels"]) for row in rows] == list(range(32, 352, 32))


def test_real_files_agree_with_the_library(cli, corpus):
    result = cli("query", corpus / "programs", corpus / "anec", "--field=*", "--format=json")
    assert result.status == 0
    assert len({task["path"] for task in result.json["tasks"]}) > 4
    for row in result.json["tasks"]:
        task = tdtools.load(row["path"]).tasks[row["task"]]
        assert row["values"].items() >= task.fields.items()
        assert all(task.get(name) == n for name, n in row["values"].items() if name in task)


def test_real_bare_streams(table, corpus):
    paths = sorted((corpus / "streams").glob("h14*.bin"))
    tasks = [task for path in paths for task in tdtools.load(path, raw="h14").tasks]
    rows = table("--raw=h14", "--field=out_channels", *paths)
    assert [int(row["common.out_channels"]) for row in rows] == [t["out_channels"] for t in tasks]
    assert rows
