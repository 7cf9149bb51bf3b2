import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tdtools
from fixtures.build import dense, relu
from tdtools import testing
from tdtools.programs.diff.report import file_labels


def program(tasks, target="h15"):
    return tdtools.load(tdtools.build_file(target, tasks))


def model(layers, target="h15"):
    """(in, out) is a dense layer, whose weights follow the last one's; a number is a relu."""
    tasks, address = [], 0
    for layer in layers:
        is_dense = isinstance(layer, tuple)
        tasks.append(dense(target, *layer, address) if is_dense else relu(target, layer))
        address += 2 * layer[0] * layer[1] if is_dense else 0
    return program(tasks, target)


def indices(result):
    return [entry.indices for entry in result.tasks]


@given(target=testing.targets(), data=st.data())
def test_a_diff_shows_exactly_what_was_changed(target, data):
    before = data.draw(testing.task_values(target))
    schema, after = tdtools.schema(target), dict(before)
    for name in data.draw(st.sets(st.sampled_from(sorted(before)))):
        after[name] = data.draw(st.sampled_from(schema.find(name).field.values))
    result = tdtools.diff(program([before], target), program([after], target))
    expected = {name: (before[name], after[name]) for name in before if before[name] != after[name]}
    assert {name: values for entry in result.tasks for name, values in entry.changes} == expected
    assert bool(result) == bool(expected)


# Few kinds, several of them pieces of another, so that pairs and splits compete.
KINDS = [tdtools.build_task("h15", dense("h15", d, n)) for d in (64, 128) for n in (64, 128, 256)]
KINDS += [tdtools.build_task("h15", relu("h15", n)) for n in (64, 128)]


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(KINDS), min_size=1, max_size=14), min_size=2, max_size=3))
def test_no_task_is_lost_or_listed_twice(files):
    programs = [program(tasks) for tasks in files]
    result = tdtools.diff(*programs)
    listed = [
        [row[n] for row in indices(result) if row[n] is not None] for n in range(len(programs))
    ]
    assert all(column == sorted(set(column)) for column in listed)
    unlisted = [
        [raw for index, raw in enumerate(tasks) if index not in column]
        for tasks, column in zip(files, listed, strict=True)
    ]
    assert all(each == unlisted[0] for each in unlisted)


def test_a_written_default_is_no_change_and_an_unknown_one_is_none():
    a, b = program([{"common.in_depth": 1}]), program([{"l2.result_row_stride": 0}])
    assert tdtools.diff(a, b).tasks[0].changes == (("l2.result_row_stride", (None, 0)),)


@pytest.mark.parametrize(
    "name",
    ["unknown.0x7000", "common.in_channels.unnamed", "l2.src1_base.slot", "l2.src1_base.head_bits"],
)
def test_what_has_no_name_is_not_the_same(name):
    values = {"unknown.0x7000": 0, "common.in_channels": 1, "l2.src1_base": 0}
    result = tdtools.diff(
        program([values]), program([values | {name: 1 if "slot" in name else 1 << 30}])
    )
    assert [change.name for change in result.tasks[0].changes] == [name]


BLOCK = [8, (256, 256), 256, (256, 1024), (256, 1024), 1024, (1024, 256)]


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_one_inserted_task_shows_as_just_that(target):
    layers = BLOCK * 4
    before, after = model(layers, target), model([*layers[:9], (64, 64), *layers[9:]], target)
    result = tdtools.diff(before, after)
    assert (indices(result), result.positional_left_out) == ([(None, 9)], True)
    assert indices(tdtools.diff(after, before)) == [(9, None)]
    everything = tdtools.diff(before, after, everything=True)
    moved = {change.name for entry in everything.tasks for change in entry.changes}
    assert "header.task_id" in moved
    assert ("kernel_dma.coeff_base[0]" if target == "h13" else "kernel_dma.kernel_base") in moved


@pytest.mark.parametrize("which", [3, 4])
@pytest.mark.parametrize(
    ("axis", "pieces"),
    [("out", [(256, 512), (256, 256), (256, 256)]), ("in", [(128, 1024), 1024, (128, 1024)])],
)
def test_a_split_layer_shows_as_just_that(which, axis, pieces):
    before, after = model(BLOCK * 3), model([*BLOCK[:which], *pieces, *BLOCK[which + 1 :]] * 3)
    for result in (tdtools.diff(before, after), tdtools.diff(after, before)):
        assert [
            (s.whole.index, s.pieces[0].index, s.pieces[-1].index, s.axis) for s in result.splits
        ] == [(7 * n + which, 9 * n + which, 9 * n + which + 2, axis) for n in range(3)]
        assert len(result.tasks) == 3 * 4
        assert not any(entry.changes for entry in result.tasks)


def test_a_change_among_equal_tasks_stays_in_its_place():
    result = tdtools.diff(model([5] * 9), model([5] * 4 + [6] + [5] * 4))
    assert indices(result) == [(4, 4)]


def test_equal_tasks_pair_before_all_else():
    result = tdtools.diff(model([1, 2, 3, 9]), model([9, 4, 5, 6]))
    assert all(None in row for row in indices(result))
    assert (3, None) not in indices(result)


def test_procedures_pair_by_name():
    a = program({"one": [relu("h15", 1)], "two": [relu("h15", 2)], "gone": [relu("h15", 4)]})
    b = program({"two": [relu("h15", 3)], "one": [relu("h15", 1)]})
    assert indices(tdtools.diff(a, b)) == [(1, 0), (2, None)]
    assert not tdtools.diff(*(program({"init": [{}], name: [{}]}) for name in ("net", "main")))


def test_three_files_of_which_one_lacks_a_task():
    (entry,) = tdtools.diff(model([1, 2]), model([1, (32, 32), 2]), model([1, (64, 32), 2])).tasks
    assert entry.indices == (None, 1, 1)
    assert ("common.in_channels", (None, 32, 64)) in entry.changes


@pytest.mark.parametrize("target", ["h13", "h15"])
def test_equal_changes_fold_into_one_though_they_move_the_weights(cli, save, target):
    files = [
        save(
            tdtools.build_file(target, [t.raw for t in model([(d, 64)] * 40, target).tasks]),
            f"{d}.hwx",
        )
        for d in (64, 128)
    ]
    text = cli("diff", *files).out
    assert text.startswith("40 tasks (0-39)")
    assert text.count("common.in_channels") == text.count("coeff_base[1-15]") == 1
    assert "weight addresses that differ in 39 tasks" in text


UP, HALF, DOWN, PART = (256, 512), (256, 256), (512, 256), (512, 128)


@pytest.mark.parametrize(
    ("before", "after", "wholes", "others"),
    [
        ([UP, HALF, DOWN] * 3, [HALF, HALF, HALF, PART, PART] * 3, [0, 2, 3, 5, 6, 8], 0),
        ([HALF, UP] * 3, [HALF, HALF, HALF] * 3, [1, 3, 5], 0),
        ([UP, 9, DOWN], [HALF, HALF, DOWN], [0], 1),
        ([(64, 64), UP, DOWN], [(64, 128), HALF, HALF, DOWN], [1], 1),
        ([UP], [HALF, HALF, UP], [], 2),
        ([UP, UP], [HALF, HALF], [], 2),
    ],
    ids=["pieces like the next", "like the last", "fused", "after a change", "inserted", "halved"],
)
def test_what_is_a_split_and_what_is_not(before, after, wholes, others):
    result = tdtools.diff(model(before), model(after))
    assert [split.whole.index for split in result.splits] == wholes
    assert len(result.tasks) == 3 * len(wholes) + others


def test_pieces_in_another_format_are_no_split():
    pieces = [dense("h15", *HALF) | {"ne.kernel_format": "int8"}] * 2
    assert tdtools.diff(model([UP]), program(pieces)).splits == ()


def test_shifted_weights_do_not_bury_the_change(cli, save):
    files = []
    for first in (64, 128):
        tasks = [task.raw for task in model([(first, 64)] + [(64, 64)] * 30).tasks]
        files.append(save(tdtools.build_file("h15", tasks), f"{first}.hwx"))
    assert "weight addresses that differ in 30 tasks" in cli("diff", *files).out
    assert cli("diff", *files, "--all").out.count("kernel_dma.kernel_base ") == 30


def test_field_and_ignore(cli):
    def names(*options):
        result = cli("diff", "fixtures/d2044.hwx", "fixtures/d2048.hwx", "--format=json", *options)
        return result.status, [c["name"] for task in result.json["tasks"] for c in task["changes"]]

    assert names("--field", "kernel_dma.coeff_size[1]") == (1, ["kernel_dma.coeff_size[1]"])
    assert names("--field", "l2.*", "--ignore", "*stride") == (1, ["l2.result_base"])
    assert names("--field", "coeff_size[1-2]") == (
        1,
        [f"kernel_dma.coeff_size[{i}]" for i in (1, 2)],
    )
    assert names("--field", "header.timing") == (1, ["header.exe_cycles"])
    assert names("--ignore", "kernel_dma,l2,header") == (1, ["common.in_channels"])
    assert cli("diff", *["fixtures/d2044.hwx"] * 2, "--field", "unknown.foo").status == 2
    assert "no value named cyles" in cli("diff", *["fixtures/d2044.hwx"] * 2, "--ignore=cyles").err
    assert names("--field", "out_channel?") == (0, [])
    typo = cli("diff", "fixtures/d2044.hwx", "fixtures/d2048.hwx", "--field", "common.in_chanels")
    assert (typo.status, "did you mean common.in_channels" in typo.err) == (2, True)


def test_only_tasks_set_the_exit_status(cli, save):
    files = [
        save(tdtools.build_file("h15", [{}], weight_bytes=n), f"{n}/model.hwx") for n in (64, 128)
    ]
    result = cli("diff", *files)
    assert result.status == 0
    assert "weight bytes" in result.out
    assert "Weights are not compared" in result.out


def test_one_sided_values_alone_are_a_difference():
    a, b = program([{"unknown.0x7000": 1}], "h18"), program([{"unknown.0x7004": 1}], "h19")
    (entry,) = tdtools.diff(a, b).tasks
    listed = dict(tdtools.diff(a, b, everything=True).tasks[0].changes)
    assert (entry.changes, entry.one_sided) == ((), len(listed))
    assert listed["unknown.0x7000"] == (1, None)
    assert listed["common.in_width"] == (256, None)  # neither writes it, but h18 has a default


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        (["x/a.hwx", "y/b.hwx"], ["a", "b"]),
        (["out/d1/h15/model.hwx", "out/d2/h15/model.hwx"], ["d1", "d2"]),
        (["a/x/model.hwx", "b/x/model.hwx", "b/y/model.hwx"], ["a/x", "b/x", "b/y"]),
        (["model.hwx", "old/model.hwx"], ["model.hwx", "old/model.hwx"]),
        (["a.hwx", "a.hwx"], ["a#1", "a#2"]),
    ],
)
def test_labels(paths, labels):
    assert file_labels(paths) == labels
