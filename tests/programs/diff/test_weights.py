"""`tdtools diff --weights`, layer names, and diffs of different containers."""

import gc
import gzip
import html
import io
import subprocess
import sys
from itertools import product
from random import Random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tdtools
from fixtures.build import dense, relu, write_container
from tdtools.programs.containers.image import StreamPlan
from tdtools.testing.recipes import Data, Recipe

# Two layers of 16 lanes, with 64 / 16 × 32 × 2 bytes in each.
LANE = 256
WEIGHTS = bytes(n % 251 for n in range(2 * 16 * LANE))


def build(weights=WEIGHTS, target="h15", tasks=None, size=None, **options):
    tasks = tasks or [dense(target, 32, 64), relu(target, 64), dense(target, 32, 64, 16 * LANE)]
    plan = StreamPlan("main", [tdtools.build_task(target, task) for task in tasks])
    size = size or len(weights)
    head = write_container(tdtools.schema(target), [plan], (), size, weights_follow=True, **options)
    return head + weights


def flipped(data, *offsets):
    changed = bytearray(data)
    for offset in offsets:
        changed[offset] ^= 0x10
    return bytes(changed)


def compare(*sources):
    return tdtools.diff(*map(tdtools.load, sources), weights=True)


def prose(result):
    return " ".join(html.unescape(result.out).split())


@pytest.mark.parametrize("target", ["h13", "h15", "h18"])
def test_a_changed_byte_is_found_in_its_task_and_lane(target):
    edited = flipped(WEIGHTS, 19 * LANE + 7, 19 * LANE + 9, len(WEIGHTS) - 1)
    files = build(target=target), build(edited, target)
    result = compare(*files)
    [entry] = result.weights.tasks
    assert (entry.indices, entry.differing) == ((2, 2), (3, 15))
    assert (entry.first_difference, entry.differing_bytes) == (7, 3)
    assert (result.weights.same, result.weights.compared_bytes) == (1, len(WEIGHTS))
    assert result and not result.tasks
    assert not compare(files[0], files[0])
    assert not tdtools.diff(*map(tdtools.load, files))


def test_weights_that_moved_are_the_same():
    tasks = [dense("h15", 64, 16, 0x10000), dense("h15", 32, 64, 1024), relu("h15", 64)]
    moved = bytes(1024) + WEIGHTS[: 16 * LANE] + bytes(0x10800)
    before = build(WEIGHTS[: 16 * LANE], tasks=[dense("h15", 32, 64), tasks[2]])
    weights = compare(before, build(moved, tasks=tasks)).weights
    assert (weights.same, weights.unpaired, weights.tasks, weights.errors) == (1, 1, (), ())


@given(st.sets(st.integers(0, (5 << 19) - 1), min_size=1, max_size=3))
@example({(1 << 20) - 1, 1 << 20, (5 << 19) - 1})
def test_a_lane_of_several_chunks(offsets):
    lane = 5 << 19
    tasks = [dense("h15", 32, 16) | {"kernel_dma.coeff_size[15]": lane}]
    zeros = bytes(15 * 64 + lane + (1 << 20))
    # The byte just behind the lane is in the same chunk, but is not the lane's.
    edited = flipped(zeros, *(15 * 64 + offset for offset in (*offsets, lane)))
    [entry] = compare(build(zeros, tasks=tasks), build(edited, tasks=tasks)).weights.tasks
    assert entry.differing == (15,)
    assert (entry.first_difference, entry.differing_bytes) == (min(offsets), len(offsets))


def test_lanes_of_other_sizes_differ_even_if_their_registers_are_ignored():
    programs = (tdtools.load(tdtools.build_file("h15", [dense("h15", d, 64)])) for d in (32, 64))
    result = tdtools.diff(*programs, fields="common.out_channels", weights=True)
    assert result and not result.tasks and not result.errors
    assert result.weights.tasks[0].resized == tuple(range(16))


@pytest.mark.parametrize("output", ["text", "html"])
@pytest.mark.parametrize("sweep", [[], ["--sweep", "D=1,2"]])
def test_every_view_shows_the_difference_and_the_layer(cli, save, output, sweep):
    layers = {"main": {2: ("<up>\x1b",)}}
    files = save(build(), "a.hwx"), save(build(flipped(WEIGHTS, -1), layers=layers), "b.hwx")
    result = cli("diff", *files, *sweep, "--weights", "--format", output)
    assert (result.status, result.err) == (1, "")
    assert "task 2, layer <up>\\x1b" in prose(result)
    assert "Lane 15: 1 of 4,096 bytes differs, starting at byte 0xff." in prose(result)
    assert "The weights differ in 1 task and are the same in 1 task." in prose(result)
    assert "No difference" not in result.out and "not compared" not in result.out
    assert output == "text" or "<up>" not in result.out


def test_json(cli, save):
    layers = {"main": {2: ("up", "gate")}}
    files = save(build(), "a.hwx"), save(build(flipped(WEIGHTS, -1), layers=layers), "b.hwx")
    assert cli("diff", *files, "--format=json").json["weights"] is None
    document = cli("diff", *files, "--weights", "--format=json").json
    assert document["weights"] == {
        "same": 1,
        "differing": 1,
        "not_compared": 0,
        "unpaired": 0,
        "compared_bytes": 8192,
        "tasks": [
            {
                "indices": [2, 2],
                "layers": [[], ["up", "gate"]],
                "differing": [15],
                "resized": [],
                "not_compared": [],
                "reasons": [None, None],
                "compared_bytes": 4096,
                "differing_bytes": 1,
                "first_difference": 255,
            }
        ],
    }


def test_layers_name_groups_and_splits(cli, save):
    def file(name, layers):
        names = {"main": {n: (f"{name}{n}",) for n in range(len(layers))}}
        return save(build(tasks=[dense("h15", *each) for each in layers], layers=names), name)

    changed = file("a", [(32, 64)] * 3), file("b", [(64, 64)] * 3)
    assert "3 tasks (0-2), layers a0, b0 and 4 more" in cli("diff", *changed).out
    assert cli("diff", *changed, "--format=json").json["tasks"][1]["layers"] == [["a1"], ["b1"]]
    split = changed[0], file("c", [(32, 64)] * 2 + [(32, 32)] * 2)
    for output in ("text", "html"):
        assert ", layer c3" in cli("diff", *split, "--format", output).out
    assert cli("diff", *split, "--format=json").json["splits"][0]["whole"]["layers"] == ["a2"]


def stripped(data, folder):
    tdtools.strip(data, folder / "stripped.hwx")
    return (folder / "stripped.hwx").read_bytes()


@pytest.mark.parametrize(
    ("damage", "reason", "cores"),
    [
        (stripped, "stripped", range(16)),
        (lambda data, _: data[: -LANE - 1], "cut off", (14, 15)),
        (lambda *_: build(size=len(WEIGHTS) - 64), "out of bounds", (15,)),
    ],
)
def test_what_a_file_lacks_is_never_the_same(cli, save, tmp_path, damage, reason, cores):
    whole, lacking = save(build(), "a.hwx"), save(damage(build(), tmp_path), "b.hwx")
    entry = compare(whole, lacking).weights.tasks[-1]
    assert (entry.not_compared, entry.reasons) == (tuple(cores), (None, reason))
    assert compare(lacking, lacking) and not entry.differing
    for output in ("text", "html"):
        result = cli("diff", whole, lacking, "--weights", "--format", output)
        assert result.status == 2 and "b.hwx: the weights of" in result.err
        assert "Incomplete" in result.out and "not compared. In b, " in prose(result)
        assert "No difference" not in result.out
    errors = cli("diff", whole, lacking, "--weights", "--format=json").json["errors"]
    assert [error["path"] for error in errors] == [str(lacking)]


def test_the_files_that_have_weights_are_compared_though_a_third_has_none(tmp_path):
    files = build(), stripped(build(), tmp_path), build(flipped(WEIGHTS, 0))
    entry = compare(*files).weights.tasks[0]
    assert (entry.differing, entry.reasons) == ((0,), (None, "stripped", None))


def test_every_kind_of_source(save):
    data = build(flipped(WEIGHTS, 5))
    path, packed = save(data), save(gzip.compress(data), "model.gz")
    with path.open("rb") as file:
        programs = [tdtools.load(file)]
    programs += map(tdtools.load, (path, bytearray(data), io.BytesIO(data)))
    with gzip.open(packed) as unpacked, save(b"junk" + data, "later").open("rb") as later:
        later.seek(4)
        programs += map(tdtools.load, (unpacked, later))
        gc.collect()
        for program in programs * 2:
            result = tdtools.diff(tdtools.load(build()), program, weights=True)
            assert result.weights.tasks[0].first_difference == 5
    with pytest.raises(tdtools.UsageError, match="has been closed"):
        tdtools.diff(programs[0], programs[-2], weights=True)


def test_a_file_is_found_from_another_folder_but_not_after_it_changed(save, monkeypatch):
    path = save(build())
    monkeypatch.chdir(path.parent)
    program = tdtools.load(path.name)
    monkeypatch.chdir("/")
    assert not tdtools.diff(program, program, weights=True)
    path.write_bytes(build() + b"more")
    with pytest.raises(tdtools.FormatError, match="has changed since it was loaded"):
        tdtools.diff(program, program, weights=True)


@pytest.mark.parametrize("files", ['- <(cat "$2") < "$1"', '- "$2" < <(cat "$1")'])
def test_pipes_and_standard_input(save, files):
    paths = save(build(), "a.hwx"), save(build(flipped(WEIGHTS, -1)), "b.hwx")
    script = f'"$0" -m tdtools diff --weights {files}'
    result = subprocess.run(["bash", "-c", script, sys.executable, *paths], capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"")
    assert b"Lane 15: 1 of 4,096 bytes differs" in result.stdout


def test_real_tables_that_differ(cli, corpus):
    paths = [corpus / f"kernels/h13_{name}.bin" for name in ("tanh", "gelu")]
    assert cli("diff", "--raw", "h13", *paths).status == 0
    result = cli("diff", "--raw", "h13", *paths, "--weights", "--format=json")
    expected = sum(a != b for a, b in zip(*(path.read_bytes() for path in paths), strict=True))
    [entry] = result.json["weights"]["tasks"]
    assert (result.status, entry["differing_bytes"]) == (1, expected)


@pytest.mark.parametrize("name", ["add", "concat", "conv", "sigmoid"])
def test_one_real_program_in_three_containers(cli, corpus, save, name):
    hwx, anec = corpus / f"hwx/h13_{name}.hwx", corpus / f"anec/h13_{name}.anec"
    files = [hwx, anec, save(anec.read_bytes()[0x1000:], "bare.bin"), "--raw", "h13", "--weights"]
    result = cli("diff", *files)
    assert (result.status, result.err, result.out.count("\n")) == (0, "", 1)
    assert ("are the same in 1 task" in result.out) == (name in ("conv", "sigmoid"))


def test_different_containers_still_show_what_both_state(corpus):
    result = compare(corpus / "hwx/h13_conv.hwx", corpus / "anec/h13_sigmoid.anec")
    assert dict(result.container)["weight bytes"] == (0xC0, 0x80)
    assert "compiler" not in dict(result.container)


@pytest.mark.parametrize(
    "name", ["hwx/h13_matmul.hwx", "programs/h14_bmm_b8_m375_k128_n375.stream"]
)
def test_real_run_time_weights_are_not_compared_and_are_no_error(cli, corpus, name):
    result = cli("diff", *[corpus / name] * 2, "--weights", "--raw=h14")
    assert (result.status, result.err) == (0, "")
    assert "at run time" in prose(result) and "were not compared in 1 task" in prose(result)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("h13_matmul_m1_k2048_n4096", "stripped"),
        ("h14_matmul_m1_k2048_n4096", "unknown slot"),
    ],
)
def test_real_bare_streams_without_their_weights(corpus, name, reason):
    program = tdtools.load(corpus / f"streams/{name}.bin", raw=name[:3])
    result = tdtools.diff(program, program, weights=True)
    assert result and not result.weights.same
    assert {entry.reasons for entry in result.weights.tasks} == {(reason, reason)}


def test_constants_begin_at_the_next_multiple_of_16():
    task = tdtools.build_task("h13", dense("h13", 32, 64))
    assert -len(task) % 16 != -len(task) % 64
    whole, other = (
        tdtools.load(task + bytes(-len(task) % 16) + weights, raw="h13")
        for weights in (WEIGHTS, flipped(WEIGHTS, 0))
    )
    [entry] = tdtools.diff(whole, other, weights=True).weights.tasks
    assert (entry.differing, entry.first_difference) == ((0,), 0)


def test_weights_directly_behind_a_bare_task_are_read_as_the_driver_reads_them(corpus):
    data = (corpus / "kernels/h13_tanh.bin").read_bytes()
    joined = data[:0x274] + data[0x280:] + bytes(64)
    usual, direct, edited = (
        tdtools.load(each, raw="h13") for each in (data, joined, flipped(joined, 0x274 + 5))
    )
    [entry] = tdtools.diff(usual, direct, weights=True).weights.tasks
    assert entry.differing_bytes == sum(map(int.__ne__, data[0x280:], joined[0x280:]))
    assert tdtools.diff(direct, edited, weights=True).errors
    assert not tdtools.diff(direct, direct, weights=True)


@pytest.fixture
def adds_a_constant(corpus, tmp_path):
    """The real addition of 64 channels, 64 bytes apart, with its second source in the weights."""
    path = tmp_path / "add.anec"
    values = {"src2_slot": 1, "tile_dma_src.src2_base": 0x100}
    tdtools.patch(corpus / "anec/h13_add.anec", path, {0: values})
    return path


def test_a_source_among_the_weights_is_compared(adds_a_constant, cli, save):
    data, constant = adds_a_constant.read_bytes(), 0x1280 + 0x100
    beside = compare(data, flipped(data, constant - 1, constant + 63 * 64 + 2))
    assert (beside.weights.same, len(beside.errors)) == (1, 1)
    result = cli("diff", "--weights", adds_a_constant, save(flipped(data, constant + 64)))
    assert result.status == 1
    assert "Constant src2: 1 of 4,034 bytes differs, starting at byte 0x40." in result.out


def test_a_constant_of_unknown_size_is_the_same_only_if_all_are(adds_a_constant, cli, save):
    path = adds_a_constant.with_name("pool.anec")
    tdtools.patch(adds_a_constant, path, {0: {"task_type": "pool"}})
    result = cli("diff", "--weights", path, path)
    assert (result.status, "The weights are the same in 1 task" in result.out) == (0, True)
    result = cli("diff", "--weights", path, save(flipped(path.read_bytes(), -1), "b.anec"))
    assert (result.status, "cannot be worked out" in result.err) == (2, True)


def test_lanes_that_the_map_may_miss_are_the_same_only_if_everything_is(tmp_path):
    tasks = [{f"unknown.{0x7000 + 4 * n:#x}": 1 for n in range(40)}]
    data = build(tasks=tasks)
    small = stripped(data, tmp_path)
    assert not compare(data, data)
    for pair in ((data, build(flipped(WEIGHTS, 0), tasks=tasks)), (small, small)):
        assert not tdtools.diff(*map(tdtools.load, pair))
        assert "register map does not fit" in str(compare(*pair).errors[0])


def adds(target, slot=1, offset=0):
    """An addition of 4 channels, 64 bytes apart, whose second source is in a slot."""
    recipe = Recipe(target)
    recipe.add("add", [Data(4, 1, 32, 4), Data(4, 1, 32, slot, offset)], Data(4, 1, 32, 5))
    return recipe.tasks[0]


def looks_up(target, offset=0):
    table = {"lut_enable": 1, "lut_base": offset, "lut_base.slot": 1}
    return relu(target, 64) | {"ne.nonlinear_mode": "lut"} | table


def foreign_h19(weights=WEIGHTS, **options):
    """An h19 file whose slots are not known, as they are in one that tdtools built."""
    return build(weights, "h19", **options).replace(b"built by tdtools", b"built by another")


@pytest.mark.parametrize("tasks", [None, [adds("h19")], [adds("h19", 8)], [looks_up("h19")]])
def test_without_a_slot_table_only_equal_sections_are_the_same(cli, save, tmp_path, tasks):
    data = foreign_h19(tasks=tasks)
    ours, small = save(data, "a.hwx"), save(stripped(data, tmp_path), "small.hwx")
    renamed = foreign_h19(tasks=tasks, layers={"main": {0: ("up",)}})
    assert cli("diff", "--weights", ours, save(renamed)).status == 0
    for theirs in (bytes(byte ^ 0xFF for byte in WEIGHTS), flipped(WEIGHTS, -1)):
        result = cli("diff", "--weights", ours, save(foreign_h19(theirs, tasks=tasks)))
        assert (result.status, "does not say where" in result.err) == (2, True)
    assert cli("diff", "--weights", small, small).status == 2


def test_equal_sections_do_not_make_other_addresses_the_same():
    files = (foreign_h19(tasks=[dense("h19", 32, 64, at)]) for at in (0, 16 * LANE))
    assert tdtools.diff(*map(tdtools.load, files), ignore="kernel_base", weights=True).errors


def test_a_slot_that_points_into_a_section_of_unknown_kind():
    files = [build(each, weight_section=("__NEW", "__new")) for each in (WEIGHTS, WEIGHTS[::-1])]
    assert not compare(files[0], files[0])
    assert compare(*files).weights.differing == 2


@pytest.mark.parametrize("target", ["h14", "h16"])
def test_a_table_with_its_own_transfer(cli, save, target):
    weights = bytes(256) + WEIGHTS[:128]
    files = [
        save(build(each, target, [looks_up(target, 256)]), name)
        for name, each in (("a", weights), ("b", flipped(weights, 256 + 127)))
    ]
    result = cli("diff", "--weights", *files)
    assert result.status == 1
    assert "Look-up table: 1 of 128 bytes differs, starting at byte 0x7f." in result.out


@pytest.mark.parametrize(("at", "readers"), [(0, ("src2",)), (512 + 127, ("table",))])
def test_the_real_gains_and_table_of_an_rms_norm(corpus, at, readers):
    stream = tdtools.load(corpus / "programs/h14_rmsnorm_c128_gamma.stream", raw="h14")
    plan = StreamPlan("main", [task.raw for task in stream.tasks])
    head = write_container(stream.schema, [plan], (), 640, weights_follow=True)
    result = compare(head + WEIGHTS[:640], head + flipped(WEIGHTS[:640], at))
    assert ({entry.differing for entry in result.weights.tasks}, result.errors) == ({readers}, [])


def test_the_later_tiles_of_a_strided_lane():
    # Each of 16 cores has two tiles of 2 channels. The second round lies 16 tiles further on.
    tiled = {
        "ocg_size": 1,
        "kernel_ocg_stride": 16 * 128,
        "active_cores": 4,
        "kernel_format": "fp16",
    }
    task = dense("h15", 32, 32) | {"common.out_channels": 64, "kernel_height": 1} | tiled
    weights = WEIGHTS[: 32 * 128]
    result = compare(*(build(each, tasks=[task]) for each in (weights, flipped(weights, -1))))
    assert (result.weights.tasks[0].differing, result.errors) == ((15,), [])
    task |= {"ne.palette_enable": 1}
    result = compare(*(build(each, tasks=[task]) for each in (weights, flipped(weights, -1))))
    assert result.weights.tasks[0].reasons == ("unknown size", "unknown size")


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        (b"bias", b"bias", 0),
        (b"bias", b"bias" + bytes(64), 0),
        (b"bias", b"Bias", 2),
        (b"bias", b"\0bias", 2),
        (b"", b"bias", 2),
    ],
)
def test_bytes_that_no_task_was_seen_to_read(cli, save, ours, theirs, status):
    files = save(build(WEIGHTS + ours), "a.hwx"), save(build(WEIGHTS + theirs), "b.hwx")
    result = cli("diff", "--weights", *files)
    assert (result.status, "no task was seen to read" in result.err) == (status, bool(status))
    assert ("No difference" in result.out) == (not status)


@pytest.mark.parametrize("target", ["h11", "h13", "h15"])
def test_any_change_behind_a_bare_stream_is_noticed(cli, save, target):
    stream = tdtools.build_task(target, relu(target, 64))
    stream = bytes([1, *[0] * 15]) * (target == "h15") + stream
    stream += bytes(-len(stream) % 64 + 64)
    for tail in (b"constant" * 8, bytes(8) + b"constant"):
        files = save(stream + tail, "a.bin"), save(stream + flipped(tail, -1), "b.bin")
        assert cli("diff", "--weights", "--raw", target, *files).status == 2


LAYERS = {
    "lanes": (lambda target, at: dense(target, 32, 64, at), 16 * LANE),
    "table": (looks_up, 128),
    "constant": (lambda target, at: adds(target, 1, at), 256),
}


def stack(kind, seeds, target="h15"):
    """A file of equal layers, each with the weights that its seed gives, and each with a ReLU."""
    layer, size = LAYERS[kind]
    tasks = [t for n in range(len(seeds)) for t in (layer(target, n * size), relu(target, 64))]
    return build(b"".join(Random(seed).randbytes(size) for seed in seeds), target, tasks)


@pytest.mark.parametrize(("kind", "target"), [*product(LAYERS, ["h14", "h15"]), ("lanes", "h13")])
@pytest.mark.parametrize("seeds", ["Xabca", "aXbca", "abcXa", "abcaX", "abbca"])
def test_an_inserted_layer_leaves_its_neighbours_the_same(kind, target, seeds):
    before, after = stack(kind, "abca", target), stack(kind, seeds, target)
    for files in ((before, after), (after, before), (before, after, before)):
        result = compare(*files)
        assert (result.weights.same, result.weights.unpaired, result.weights.tasks) == (4, 1, ())
        assert (result.summary.changed, result.summary.unpaired, result.errors) == (0, 2, [])


def test_a_changed_layer_beside_an_inserted_one_still_differs():
    weights = compare(stack("lanes", "abc"), stack("lanes", "XaBc")).weights
    assert ([entry.indices for entry in weights.tasks], weights.same) == ([(2, 4)], 2)


def test_an_inserted_layer_as_wide_as_its_neighbours_together_is_no_split():
    narrow, wide = (
        [dense("h15", 32, 64, n * 16 * LANE) for n in (0, 1)],
        dense("h15", 32, 128, 8192),
    )
    result = compare(build(tasks=narrow), build(WEIGHTS + WEIGHTS[::-1], tasks=[wide, *narrow]))
    assert (result.splits, result.weights.same, result.weights.unpaired) == ((), 2, 1)


def test_the_body_of_an_anec_behind_its_weights_is_not_passed_over(cli, corpus, save):
    path = corpus / "built/h13_whole_segment.anec"
    changed = save(flipped(path.read_bytes(), 0x2000), "changed.anec")
    assert cli("diff", "--weights", path, corpus / "anec/h13_conv.anec").status == 0
    assert cli("diff", "--weights", changed, changed).status == 0
    result = cli("diff", "--weights", path, changed)
    assert (result.status, "no task was seen to read" in result.err) == (2, True)
